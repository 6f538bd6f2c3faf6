"""Drafting a map from a single variant."""

import math
import os
import re
from collections.abc import Callable

import torch

from . import dimensions, implied, tiny
from .blocks import UNREACHED, Blocks, name_within_layer, output_dim_index
from .document import Table, merge
from .subject import Scope, Subject, Variant
from .survey import Rule, Survey
from .tiny import role

# The default fill of an axis, by role.
FILLS = {"position": "copy", "layer": "last", "mlp": "normal", "head": "normal", "kv_head": "normal", "embed": "normal"}
# The roles whose growth is assumed to keep the outputs, until an experiment or the proof shows otherwise.
OUTPUT_KEEPING_ROLES = ("vocab", "position", "layer", "mlp", "label", "head", "kv_head", "token_type")
OLD_NORM_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
# Marks an entry whose tensor the inputs did not reach. The mark is removed after the variants are combined.
NOT_REACHED = "not_reached"


def shared_prefix(names: list[str]) -> str:
    """The module path that all these names start with, up to the first placeholder."""
    segments = os.path.commonprefix([name.split(".")[:-1] for name in names])
    return "".join(f"{segment}." for segment in segments).partition("{")[0]


class Draft:
    """Runs the experiments on one variant, and turns the results into a map."""

    def __init__(self, subject: Subject, variant: Variant, survey: Survey, known: set[str]) -> None:
        """`known` names the tensors of earlier variants. Experiments are skipped for a class that only adds a head."""
        self.subject, self.variant, self.survey, self.specimen = subject, variant, survey, variant.specimen
        self.blocks = Blocks(self.specimen, survey)
        self.rules_by_scope: dict[str, list[Rule]] = {scope.key: [] for scope in subject.scopes}
        uses = self.specimen.first_uses

        def order_of_use(rule: Rule) -> tuple[bool, float]:
            return self.rank_among_tied(rule)[0], min(
                (uses[name] for name in rule.instances if name in uses), default=math.inf
            )

        for rule in sorted(self.blocks.rules, key=order_of_use):
            self.rules_by_scope[subject.scope_of(self.specimen, rule.first_tensor).key].append(rule)
        self.scopes = [scope for scope in subject.scopes if subject.is_reached(scope)]
        self.prefix = f"{variant.model_class.base_model_prefix}." if len(self.scopes) == 1 else ""

        def is_in_block(rule: Rule) -> bool:
            axes = [axis for dim in rule.dims for axis in dimensions.axes_of(dim)]
            return "{" in rule.name or any(role(axis) in ("mlp", "head") for axis in axes)

        new = [rule for rule in self.blocks.rules if rule.name.removeprefix(self.prefix) not in known]
        self.is_tested = (
            variant is subject.main or variant.rewires or (len(self.scopes) == 1 and any(map(is_in_block, new)))
        )
        for scope in self.scopes:
            self.blocks.describe_norms(scope, self.rules_by_scope[scope.key])
            if self.is_tested and not subject.is_mounted(scope):
                self.blocks.experiment(scope, self.rules_by_scope[scope.key])

    def document(self) -> Table:
        """The complete map, with a component for each nested config that the inputs reach."""
        document: Table = {"tensors": {}, "components": {}}
        outer_rules = self.rules_by_scope[""]
        for scope in self.subject.scopes[1:]:
            rules = self.rules_by_scope[scope.key]
            if not rules:
                continue
            under = shared_prefix([rule.name for rule in rules])
            if scope not in self.scopes:
                document.setdefault("copied", []).append(under.removeprefix(self.prefix))
                outer_rules = outer_rules + [rule for rule in rules if any(map(dimensions.axes_of, rule.dims))]
                continue
            lm_heads = [rule for rule in outer_rules if scope.is_main and rule.name.endswith("lm_head.weight")]
            outer_rules = [rule for rule in outer_rules if rule not in lm_heads]
            prefixes = [under, *(rule.name.removesuffix("lm_head.weight") for rule in lm_heads)]
            component: Table = {"main": True} if scope.is_main else {}
            component |= {"under": list(dict.fromkeys(prefixes)), "scope": scope.key}
            if self.subject.is_mounted(scope):
                component["model_type"] = scope.default.model_type
            else:
                component |= self.part(scope, rules + lm_heads, prefixes)
            document["components"][scope.component] = component
        merge(document, self.part(self.scopes[0], outer_rules, [self.prefix]))
        if self.prefix and any(rule.name.startswith(self.prefix) for rule in outer_rules):
            document["prefixes"] = [self.prefix]
        return document

    def part(self, scope: Scope, rules: list[Rule], prefixes: list[str]) -> Table:
        """The map of one scope. Tensor names lose their `prefixes`, and axis names lose the component's qualifier."""

        def bare(name: str) -> str:
            return local(name.removeprefix(next((prefix for prefix in prefixes if name.startswith(prefix)), "")))

        def local(text: str) -> str:
            qualifier = scope.axis("")
            return re.sub(rf"(?<![\w.]){re.escape(qualifier)}", "", text) if qualifier else text

        part: Table = {"axes": self.axes(scope), "tensors": {}, "norms": {}}
        for rule in rules:
            dims = [local(text) for text in self.dimension_texts(rule, part["axes"], local)]
            entry: Table = {"axes": dims}
            if tied_to := self.tied_to(rule, rules):
                entry["tied"] = bare(tied_to.name)
            if rule.fills:
                order = sorted(rule.fills, key=lambda axis: role(axis) == "layer")
                entry["fill"] = {local(axis): rule.fills[axis] for axis in order}
            if rule.stays_last:
                entry["stays_last"] = True
            if not tied_to and self.writes_stream(scope, rule, dims):
                entry["writes"] = "embed"
            norm = self.blocks.norms.get(rule.unit)
            is_reached = self.is_tested and any(name in self.specimen.first_uses for name in rule.instances)
            mark = {} if is_reached else {NOT_REACHED: True}
            if norm:
                part["norms"][bare(rule.unit)] = norm | ({} if dims == ["embed"] else {"axes": dims}) | mark
            part["tensors"][bare(rule.name)] = entry | mark
        if any("LayerNorm." in name for name in part["tensors"]):
            part["aliases"] = OLD_NORM_NAMES
        part["tensors"] |= self.old_buffers(scope, part)
        if self.variant is self.subject.main:
            merge(part, implied.layer_settings(self.survey, scope))
            part["settings"] |= implied.pinned_sizes(self.survey, scope, self.variant.arguments)
        return part

    def dimension_texts(self, rule: Rule, axes: Table, local: Callable[[str], str]) -> list[str]:
        """A tensor's dimensions as the map writes them.

        An axis may appear in only one dimension of a tensor, so the output dimension of a square matrix gets an alias,
        such as `embed_out`. The alias is added to `axes`.
        """
        texts = [dimensions.text(dim) for dim in rule.dims]
        weight = next((candidate for candidate in self.blocks.rules if candidate.name == f"{rule.unit}.weight"), rule)
        output_dim = output_dim_index(self.specimen, weight) or 0
        for axis in {axis for dim in weight.dims for axis in dimensions.axes_of(dim)}:
            dim_indices = [index for index, dim in enumerate(weight.dims) if axis in dimensions.axes_of(dim)]
            if len(dim_indices) > 1 and rule.has_axis(axis):
                if rule is not weight:
                    index = 0
                else:
                    index = output_dim if output_dim in dim_indices else dim_indices[0]
                texts[index] = re.sub(rf"{re.escape(axis)}\b", f"{axis}_out", texts[index])
                name = local(axis)
                axes[f"{name.replace('.', '_')}_out"] = {"same_as": name}
                texts[index] = texts[index].replace(f"{axis}_out", f"{name.replace('.', '_')}_out")
        return texts

    def rank_among_tied(self, rule: Rule) -> tuple[bool, int]:
        """A sort key for tied tensors, which puts an embedding before the output head that shares its weights."""
        names = self.specimen.origins.get(rule.first_tensor, [])
        if len(names) < 2:
            return False, 0
        is_head = not isinstance(self.specimen.module(rule.first_tensor), torch.nn.Embedding)
        return is_head, names.index(self.specimen.origin(rule.first_tensor))

    def tied_to(self, rule: Rule, rules: list[Rule]) -> Rule | None:
        """The first of the tensors that this one is tied to. Returns None if it is not tied, or is itself the first."""
        origins = self.specimen.origins
        if len(origins.get(rule.first_tensor, [])) < 2 or "{" in rule.name:
            return None
        tied = [
            candidate
            for candidate in rules
            if origins.get(candidate.first_tensor) == origins[rule.first_tensor] and candidate.dims == rule.dims
        ]
        first = min(tied, key=self.rank_among_tied)
        return first if first is not rule else None

    def writes_stream(self, scope: Scope, rule: Rule, dims: list[str]) -> bool:
        """Whether the tensor writes to the residual stream."""
        if "embed" not in dims or rule.unit in self.blocks.norms or not (scope.key or scope.is_main):
            return False
        module, output_dim = self.specimen.module(rule.first_tensor), output_dim_index(self.specimen, rule)
        if isinstance(module, torch.nn.Embedding):
            return True
        if output_dim is not None and len(dims) > 1:
            return dims[output_dim] == "embed"
        if len(dims) == 1:
            return rule.name.endswith("bias") and "norm" not in type(module).__name__.lower()
        return bool(rule.fills) or "emb" in rule.name

    def old_buffers(self, scope: Scope, part: Table) -> Table:
        """Entries for the position and token type ids, which older versions of transformers saved in checkpoints."""
        size, entries = self.survey.sizes.get(scope.axis("position")), {}
        buffer_names = [name for name, value in self.specimen.model.named_buffers() if value.shape == (1, size)]
        for table in (name for name, entry in part["tensors"].items() if "position" in str(entry["axes"][:1])):
            module = table.rsplit(".", 2)[0]
            for name, buffer in [("position_ids", "arange"), ("token_type_ids", "zeros")]:
                if any(buffer_name.endswith(f"{module}.{name}") for buffer_name in buffer_names):
                    entries[f"{module}.{name}"] = {"axes": ["1", "position"], "buffer": buffer}
        return entries

    def axes(self, scope: Scope) -> Table:
        """The `[axes]` table of one scope."""
        sizes, axes = self.blocks.sizes, {}
        for name in dict.fromkeys([*scope.keys, *(f"{key}_dim" for key in scope.keys if role(key) == "head")]):
            axis = scope.axis(name)
            has_tensors = axis in self.survey.stacks.values() or any(rule.has_axis(axis) for rule in self.blocks.rules)
            if axis in sizes and (has_tensors or name in ("position", "head", "kv_head")):
                axes[name] = self.axis_fields(scope, name, has_tensors)
        for name in scope.stacks.values():
            growing = {"fill": "last", "keeps_outputs": True} | self.blocks.fields[name]
            axes[name] = growing if role(name) == "layer" else {"fixed": "no single key of the config states it"}
        if "label" in sizes and not scope.key:
            axes["label"] = {"config": "id2label", "also": ["num_labels", "_num_labels"], "keeps_outputs": True}
        for name, fields in axes.items():
            leader = role(name)
            if name != leader and leader in axes and name.startswith(("decoder", "per_layer")) and "config" in fields:
                fields["follows"] = leader
        if "vocab" in axes and "decoder_vocab" in scope.keys and "decoder_vocab" not in axes:
            axes["vocab"]["also"] = [scope.keys["decoder_vocab"]]
        if "head" in axes and "kv_head" in axes:
            axes["head"]["groups"] = "kv_head"
        return axes

    def axis_fields(self, scope: Scope, name: str, has_tensors: bool) -> Table:
        """The entry of one axis in `[axes]`."""
        axis, axis_role, survey = scope.axis(name), role(name), self.survey
        if axis not in survey.keys:
            return {"default": f"embed / {name.removesuffix('_dim')}"}
        key = survey.keys[axis].removeprefix(scope.path(""))
        spellings = [key, *(alias for alias, target in scope.default.attribute_map.items() if target == key)]
        fields: Table = {"config": spellings if len(spellings) > 1 else key}
        if name != axis_role:
            fields["role"] = axis_role
        if self.variant is self.subject.main and (formula := implied.size_formula(survey, scope, name)):
            fields["default"] = formula
        if axis_role == "position" and not has_tensors:
            fields["config_only"] = True
        elif axis_role in FILLS:
            fields["fill"] = FILLS[axis_role]
        if axis_role in OUTPUT_KEEPING_ROLES:
            fields["keeps_outputs"] = True
        has_free_head_dim = scope.axis("head") in survey.sizes and scope not in survey.implied_head_dim
        is_width = axis_role == "embed" and has_free_head_dim and self.variant is self.subject.main
        if is_width and not survey.try_shapes(survey.with_sizes({axis: survey.sizes[axis] + 4})):
            fields["multiple_of"] = "head"
        if axis_role == "expert":
            fields |= {"fill": "copy", "warning": "the router chooses among all experts"}
        has_findings = self.blocks.fields[axis] or any(axis in rule.fills for rule in self.blocks.rules)
        if axis_role == "head_dim":
            is_rotary = tiny.get(survey.settings, scope.path("rope_parameters"))
            fields["fixed"] = "it sets the rotary frequencies" if is_rotary else "attention is scaled by it"
        elif axis in survey.unexplained:
            fields["fixed"] = f"the map cannot say how `{name_within_layer(survey.unexplained[axis])}` depends on it"
        elif axis_role in ("layer", "mlp", "head") and self.is_tested and has_tensors and not has_findings:
            fields["fixed"] = UNREACHED
        return fields | self.blocks.fields.get(axis, {})
