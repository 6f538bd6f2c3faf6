"""Experiments on one variant's blocks: where the heads are, which fills silence a block, how positions are stored."""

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
# The experiments treat the last existing entry of an axis as if it were a new one.
LAST = slice(-1, None)


def output_dim_index(specimen: Specimen, rule: Rule) -> int | None:
    """The index of a weight's output dimension, or None if the type of its module does not determine it."""
    module = specimen.module(rule.first_tensor)
    if type(module).__name__ == "Conv1D" or isinstance(module, torch.nn.Embedding):
        return len(rule.dims) - 1
    return 0 if isinstance(module, torch.nn.Linear | torch.nn.modules.conv._ConvNd) else None


def attention_of(specimen: Specimen, rule: Rule) -> str | None:
    """The name of the outermost attention module that contains a tensor, if there is one."""
    parts = specimen.origin(rule.first_tensor).split(".")
    module = specimen.model
    for depth, part in enumerate(parts[:-1]):
        module = getattr(module, part, None)
        if type(module).__name__.endswith(("Attention", "Attn")):
            return ".".join(parts[: depth + 1])
    return None


def sinusoids(rows: int, width: int) -> Table:
    """The sinusoidal position table that each of the map's fills would compute, by the name of the fill."""
    half, positions = width // 2, torch.arange(rows)[:, None]
    angles, inclusive = (positions / 10000 ** (torch.arange(half) / steps) for steps in (half, half - 1))
    return {
        "sinusoid": torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1),
        "sinusoid_halves": torch.cat([angles.sin(), angles.cos()], dim=1),
        "sinusoid_inclusive": torch.cat([inclusive.sin(), inclusive.cos()], dim=1),
    }


class Blocks:
    """The results of the experiments: the survey's rules with fills added, the norms, and extra fields by axis."""

    def __init__(self, specimen: Specimen, survey: Survey) -> None:
        self.specimen, self.survey = specimen, survey
        self.rules = copy.deepcopy(survey.rules)
        self.sizes = survey.all_sizes({})
        self.norms: dict[str, Table] = {}
        self.fields: dict[str, Table] = {axis: {} for axis in (*self.sizes, *survey.stacks.values())}

    def describe_norms(self, scope: Scope, rules: list[Rule]) -> None:
        """Adds the norms among `rules` to `self.norms`, and marks inner norms and norms that follow an embedding."""
        first_uses = self.specimen.first_uses
        uses_in_layers = [
            first_uses[name]
            for rule in rules
            for name, indices in rule.instances.items()
            if indices and name in first_uses
        ]
        for rule in rules:
            if entry := norms.describe(self.specimen, rule, scope.within(self.survey.settings)):
                self.norms[rule.unit] = entry
                if rule.dims != [((scope.axis("embed"),),)]:
                    entry["place"] = "inner"
                elif (
                    not rule.instances[rule.first_tensor]
                    and "emb" in rule.name
                    and rule.first_tensor in first_uses
                    and uses_in_layers
                ):
                    entry["place"] = "after"

    def experiment(self, scope: Scope, rules: list[Rule]) -> None:
        """Runs the experiment that suits each axis of a scope."""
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
                self.fields[axis]["warning"] = (
                    f"the whole stream passes through each layer's `{name_within_layer(obstacle)}`"
                )

    def silence_width(self, axis: str) -> bool:
        """Finds the zero fills with which new MLP units or heads have no effect. Returns whether that succeeded."""
        chosen, kv_head = {axis: LAST}, axis.removesuffix("head") + "kv_head"
        if role(axis) == "head" and kv_head in self.sizes:
            chosen = {axis: slice(-(self.sizes[axis] // self.sizes[kv_head]), None), kv_head: LAST}
        width_search = silence.WidthSearch(self.specimen, self.sizes, chosen)
        width_search.search(self.rules)
        for rule in width_search.silenced:
            rule.fills[axis if rule.has_axis(axis) else kv_head] = 0
        for unit, is_fused in width_search.leaks:
            if is_fused:
                self.fields[axis]["fixed"] = f"the map cannot say where its entries lie in `{name_within_layer(unit)}`"
            else:
                self.fields[axis].setdefault(
                    "warning", "its entries act on each other, through a norm or a shared value"
                )
        return bool(width_search.silenced) and not width_search.leaks

    def split_heads(self, scope: Scope, name: str, rules: list[Rule]) -> None:
        """Finds the dimensions that hold the heads, in a model where `head * head_dim` always equals the width.

        Changing the number of heads changes no shape in such a model, so the survey cannot find them. This guesses the
        dimensions from the attention modules, tests the guess, and undoes it if the test fails.
        """
        head, embed = scope.axis(name), scope.axis("embed")
        head_dim, in_decoder = f"{head}_dim", name.startswith("decoder")
        self.sizes[head_dim] = self.sizes[embed] // self.sizes[head]
        self.fields.setdefault(head_dim, {})
        original = copy.deepcopy([(rule.dims, rule.fills) for rule in rules])

        def split(dimension: Dimension) -> Dimension:
            return tuple((*term[:-1], head, head_dim) if term[-1] == embed else term for term in dimension)

        modules: dict[str, list[Rule]] = {}
        for rule in rules:
            is_in_this_stack = "decoder_head" not in scope.keys or in_decoder == ("decoder" in rule.name.split("."))
            if is_in_this_stack and (module := attention_of(self.specimen, rule)):
                modules.setdefault(".".join(part for part in module.split(".") if not part.isdigit()), []).append(rule)
        for members in modules.values():
            units = silence.units_backwards(self.specimen, members)
            projections = [unit for unit in units if any(len(rule.dims) == 2 for rule in unit)]
            # The output projection, which comes first here, has the heads in its input dimension. The other
            # projections have them in their output dimension.
            for order, unit in enumerate(projections):
                for rule in unit:
                    place = output_dim_index(self.specimen, rule) or 0
                    if rule.dims and (order > 0 or len(rule.dims) == 2):
                        place = place if order > 0 else 1 - place
                        rule.dims[place] = split(rule.dims[place])
        if not self.silence_width(head):
            for rule, (dims, fills) in zip(rules, original, strict=True):
                rule.dims, rule.fills = dims, fills
            self.fields[head] = {"fixed": "the heads fill the width, and the map cannot say where each one lies"}
            self.fields[embed]["fixed"] = "it sets the size of the heads"

    def study_positions(self, scope: Scope, axis: str) -> None:
        """Finds out whether each position table is sinusoidal, and how many of its first rows are reserved."""
        for rule in self.rules:
            if (
                len(rule.dims) != 2
                or axis not in dimensions.axes_of(rule.dims[0])
                or rule.first_tensor not in self.specimen.offsets
            ):
                continue
            offsets = self.specimen.offsets[rule.first_tensor]
            initial = self.specimen.initial[offsets]
            for fill, table in sinusoids(*initial.shape).items():
                if table.shape == initial.shape and torch.allclose(table[2:], initial[2:], atol=1e-4):
                    self.fields[axis]["fill"] = fill
            if rule.dims[0] == ((axis,),) and (unused := self.unused_rows(offsets)):
                # The tiny config's padding id is 0.
                has_padding = scope.within(self.survey.settings).get("pad_token_id") == 0
                self.fields[axis]["reserved"] = "pad_token_id + 1" if unused == 1 and has_padding else unused

    def unused_rows(self, offsets: Any) -> int:
        """The number of rows at the start of a position table that no input uses."""
        with silence.Experiment(self.specimen) as experiment:
            return next((row for row in range(3) if experiment.affects_outputs(offsets[row])), 0)


def name_within_layer(name: str) -> str:
    """The part of a tensor's name after its last placeholder, such as `mlp.up` for `layers.{layer}.mlp.up`."""
    return name.rpartition("}.")[2]
