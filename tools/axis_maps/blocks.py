"""What one variant shows about its blocks: where the heads are, which fills silence them, and how positions are stored."""

import copy
from typing import Any

import torch

from . import dimensions, norms, silence
from .dimensions import Dimension
from .document import Table
from .specimen import Specimen
from .subject import Scope
from .survey import Rule, Survey
from .tiny import role

UNREACHED = "no proof has reached this part of the model"
# A block's last entry stands for a new one.
LAST = slice(-1, None)


def output_place(specimen: Specimen, rule: Rule) -> int | None:
    """Which dimension of a matrix its results lie along, where its module tells."""
    module = specimen.module(rule.first)
    if type(module).__name__ == "Conv1D" or isinstance(module, torch.nn.Embedding):
        return len(rule.dims) - 1
    return 0 if isinstance(module, torch.nn.Linear | torch.nn.modules.conv._ConvNd) else None


def attention_of(specimen: Specimen, rule: Rule) -> str | None:
    """The outermost attention module that holds a tensor."""
    parts = specimen.origin(rule.first).split(".")
    module = specimen.model
    for depth, part in enumerate(parts[:-1]):
        module = getattr(module, part, None)
        if type(module).__name__.endswith(("Attention", "Attn")):
            return ".".join(parts[: depth + 1])
    return None


def sinusoids(rows: int, width: int) -> Table:
    half, positions = width // 2, torch.arange(rows)[:, None]
    angles, inclusive = (positions / 10000 ** (torch.arange(half) / steps) for steps in (half, half - 1))
    return {
        "sinusoid": torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1),
        "sinusoid_halves": torch.cat([angles.sin(), angles.cos()], dim=1),
        "sinusoid_inclusive": torch.cat([inclusive.sin(), inclusive.cos()], dim=1),
    }


class Blocks:
    """The survey's rules with their fills, the norms, and for each axis the fields that the experiments call for."""

    def __init__(self, specimen: Specimen, survey: Survey) -> None:
        self.specimen, self.survey = specimen, survey
        self.rules = copy.deepcopy(survey.rules)
        self.sizes = survey.all_sizes({})
        self.norms: dict[str, Table] = {}
        self.fields: dict[str, Table] = {axis: {} for axis in (*self.sizes, *survey.stacks.values())}

    def describe_norms(self, scope: Scope, rules: list[Rule]) -> None:
        uses = self.specimen.first_uses
        stacked = [uses[name] for rule in rules for name, own in rule.instances.items() if own and name in uses]
        for rule in rules:
            if entry := norms.describe(self.specimen, rule, scope.within(self.survey.settings)):
                self.norms[rule.unit] = entry
                if rule.dims != [((scope.axis("embed"),),)]:
                    entry["place"] = "inner"
                elif not rule.instances[rule.first] and "emb" in rule.name and rule.first in uses and stacked:
                    entry["place"] = "after"

    def experiment(self, scope: Scope, rules: list[Rule]) -> None:
        for name in scope.keys:
            axis = scope.axis(name)
            if axis not in self.sizes:
                continue
            if role(axis) == "head" and scope in self.survey.implied_head_dim:
                self.split_heads(scope, name, rules)
            elif role(axis) in ("mlp", "head"):
                self.silence_width(axis)
            elif role(axis) == "position":
                self.study_positions(scope, axis)
        for axis in (scope.axis(name) for name in (*scope.keys, *scope.stacks.values()) if role(name) == "layer"):
            if axis not in self.survey.stacks.values():
                continue
            if obstacle := silence.silence_layers(self.specimen, self.rules, axis, self.norms):
                self.fields[axis]["warning"] = f"the whole stream passes through each layer's `{last_parts(obstacle)}`"

    def silence_width(self, axis: str) -> bool:
        chosen, shared = {axis: LAST}, axis.removesuffix("head") + "kv_head"
        if role(axis) == "head" and shared in self.sizes:
            chosen = {axis: slice(-(self.sizes[axis] // self.sizes[shared]), None), shared: LAST}
        width = silence.Width(self.specimen, self.sizes, chosen)
        width.search(self.rules)
        for rule in width.silenced:
            rule.fills[axis if rule.has(axis) else shared] = 0
        for unit, is_fused in width.leaks:
            if is_fused:
                self.fields[axis]["fixed"] = f"the map cannot say where its entries lie in `{last_parts(unit)}`"
            else:
                self.fields[axis].setdefault(
                    "warning", "its entries act on each other, through a norm or a shared value"
                )
        return bool(width.silenced) and not width.leaks

    def split_heads(self, scope: Scope, name: str, rules: list[Rule]) -> None:
        """Where the heads fill the width, no size shows them. They are guessed from the modules, and then tested."""
        head, embed = scope.axis(name), scope.axis("embed")
        head_dim, in_decoder = f"{head}_dim", name.startswith("decoder")
        self.sizes[head_dim] = self.sizes[embed] // self.sizes[head]
        self.fields.setdefault(head_dim, {})
        before = copy.deepcopy([(rule.dims, rule.fills) for rule in rules])

        def split(dimension: Dimension) -> Dimension:
            return tuple((*term[:-1], head, head_dim) if term[-1] == embed else term for term in dimension)

        modules: dict[str, list[Rule]] = {}
        for rule in rules:
            is_own = "decoder_head" not in scope.keys or in_decoder == ("decoder" in rule.name.split("."))
            if is_own and (module := attention_of(self.specimen, rule)):
                modules.setdefault(".".join(part for part in module.split(".") if not part.isdigit()), []).append(rule)
        for members in modules.values():
            units = silence.units_backwards(self.specimen, members)
            for order, unit in enumerate(own for own in units if any(len(rule.dims) == 2 for rule in own)):
                for rule in unit:
                    place = output_place(self.specimen, rule) or 0
                    if rule.dims and (order > 0 or len(rule.dims) == 2):
                        place = place if order > 0 else 1 - place
                        rule.dims[place] = split(rule.dims[place])
        if not self.silence_width(head):
            for rule, (dims, fills) in zip(rules, before, strict=True):
                rule.dims, rule.fills = dims, fills
            self.fields[head] = {"fixed": "the heads fill the width, and the map cannot say where each one lies"}
            self.fields[embed]["fixed"] = "it sets the size of the heads"

    def study_positions(self, scope: Scope, axis: str) -> None:
        for rule in self.rules:
            if (
                len(rule.dims) != 2
                or axis not in dimensions.axes_of(rule.dims[0])
                or rule.first not in self.specimen.places
            ):
                continue
            places = self.specimen.places[rule.first]
            initial = self.specimen.initial[places]
            for fill, table in sinusoids(*initial.shape).items():
                if table.shape == initial.shape and torch.allclose(table[2:], initial[2:], atol=1e-4):
                    self.fields[axis]["fill"] = fill
            if rule.dims[0] == ((axis,),) and (unused := self.unused_rows(places)):
                # The tiny config's padding id is 0.
                has_padding = scope.within(self.survey.settings).get("pad_token_id") == 0
                self.fields[axis]["reserved"] = "pad_token_id + 1" if unused == 1 and has_padding else unused

    def unused_rows(self, places: Any) -> int:
        """How many rows at the start of a position table no input uses."""
        with silence.Bench(self.specimen) as bench:
            return next((row for row in range(3) if bench.shows(places[row])), 0)


def last_parts(name: str) -> str:
    return name.rpartition("}.")[2]
