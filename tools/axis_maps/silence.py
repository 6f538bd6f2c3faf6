"""Finding the output side of each block: the tensors that must be zero for new entries or layers to have no effect.

To "silence" a tensor is to give it such a zero fill. Each search visits the tensors in reverse order of use, and
perturbs each one. If the outputs change, the tensor is silenced. If they do not, its effect is already blocked by a
tensor that was silenced earlier.
"""

from typing import Any, Self

import torch

from . import dimensions, inputs
from .dimensions import Dimension, Sizes
from .document import Table
from .specimen import Specimen
from .survey import Rule

# A tensor whose effect is multiplied by zero changes nothing, so this only allows for a different summation order.
ROUNDING_TOLERANCE = 2e-6


class Experiment:
    """A context in which a specimen's weights can be changed. They are restored on exit."""

    def __init__(self, specimen: Specimen) -> None:
        self.specimen, self.original = specimen, specimen.values.clone()
        self.outputs = specimen.run()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.specimen.values.copy_(self.original)

    def affects_outputs(self, offsets: Any, values: Any = None) -> bool:
        """Whether the outputs change when these elements are perturbed, or set to `values`. The change is undone."""
        before = self.specimen.values[offsets]
        self.specimen.values[offsets] = before + 0.3 * inputs.noise(len(offsets)) if values is None else values
        moved = inputs.distance(self.outputs, self.specimen.run()) > ROUNDING_TOLERANCE
        self.specimen.values[offsets] = before
        return moved

    def set(self, offsets: Any, values: Any) -> None:
        """Sets these elements, and makes the resulting outputs the baseline for later comparisons."""
        self.specimen.values[offsets] = values
        self.outputs = self.specimen.run()


def units_backwards(specimen: Specimen, rules: list[Rule]) -> list[list[Rule]]:
    """The rules that the inputs reach, grouped into units of a weight and its bias, in reverse order of use."""
    units: dict[str, list[Rule]] = {}
    times: dict[str, int] = {}
    for rule in rules:
        if uses := [specimen.first_uses[name] for name in rule.instances if name in specimen.first_uses]:
            units.setdefault(rule.unit, []).append(rule)
            times[rule.unit] = max(*uses, times.get(rule.unit, 0))
    return [units[unit] for unit in sorted(units, key=lambda unit: -times[unit])]


class WidthSearch:
    """The search for the zero fills of an axis such as `mlp` or `head`. The `chosen` entries are treated as new."""

    def __init__(self, specimen: Specimen, sizes: Sizes, chosen: dict[str, slice]) -> None:
        self.specimen, self.sizes, self.chosen = specimen, sizes, chosen
        self.silenced: list[Rule] = []
        # Units that still affect the outputs after their block's output side is zeroed, each with whether it has
        # several possible layouts.
        self.leaks: list[tuple[str, bool]] = []

    def chosen_dim_index(self, rule: Rule) -> int | None:
        """The index of the tensor's first dimension that contains a chosen axis."""
        return next(
            (index for index, dim in enumerate(rule.dims) if self.chosen.keys() & dimensions.axes_of(dim)), None
        )

    def elements(self, unit: list[Rule], layout: Dimension) -> Any:
        """The offsets of a unit's chosen elements, assuming that their dimension has this layout."""
        parts = []
        for rule in unit:
            dim_index = self.chosen_dim_index(rule)
            for offsets in (self.specimen.offsets[name] for name in rule.instances):
                mask = dimensions.mask(layout, offsets.shape[dim_index], self.sizes, self.chosen)
                parts.append(offsets.movedim(dim_index, 0)[mask].flatten())
        return torch.cat(parts)

    def search(self, rules: list[Rule]) -> None:
        """Fills in `silenced` and `leaks`, and updates the rules with the layouts that the experiment confirms."""
        silenced_blocks: set[str] = set()
        with Experiment(self.specimen) as experiment:
            for unit in units_backwards(
                self.specimen, [rule for rule in rules if self.chosen_dim_index(rule) is not None]
            ):
                layouts = dimensions.layouts(unit[0].dims[self.chosen_dim_index(unit[0]) or 0])
                silent_layout = next(
                    (layout for layout in layouts if not experiment.affects_outputs(self.elements(unit, layout))), None
                )
                block = unit[0].unit.rpartition(".")[0]
                if silent_layout is not None:
                    for rule in unit:
                        rule.dims[self.chosen_dim_index(rule) or 0] = silent_layout
                elif block in silenced_blocks:
                    self.leaks.append((unit[0].unit, len(layouts) > 1))
                else:
                    experiment.set(self.elements(unit, layouts[0]), 0.0)
                    self.silenced += unit
                    silenced_blocks.add(block)


def silence_layers(specimen: Specimen, rules: list[Rule], axis: str, norms: dict[str, Table]) -> str | None:
    """Sets the fills that make a new layer of each kind an identity. Returns a unit that prevents this, if any does."""
    layers: dict[int, list[Rule]] = {}
    for rule in rules:
        reached = {
            name: indices for name, indices in rule.instances.items() if axis in indices and name in specimen.first_uses
        }
        for layer in {indices[axis] for indices in reached.values()}:
            instances = {name: indices for name, indices in reached.items() if indices[axis] == layer}
            # The copy shares the rule's `fills` dict, so a fill found for one layer applies to all layers.
            layers.setdefault(layer, []).append(Rule(rule.name, rule.dims, instances, rule.fills))
    finished_kinds, obstacle = set(), None
    for layer in sorted(layers, reverse=True):
        kind = frozenset(rule.name for rule in layers[layer])
        if kind in finished_kinds:
            continue
        start = min(specimen.first_uses[name] for rule in layers[layer] for name in rule.instances)
        earlier = [name for rule in layers.get(layer - 1, []) for name in rule.instances]
        earlier = earlier or [name for name, time in specimen.first_uses.items() if time < start]
        obstacle = silence_layer(specimen, layers[layer], earlier, axis, norms) or obstacle
        # The outputs may be taken from an earlier layer. Then this one yields no fills, and its kind is tried again.
        if any(axis in rule.fills for rule in layers[layer]):
            finished_kinds.add(kind)
        for rule in rules:
            rule.stays_last |= any(
                layer_rule.stays_last and layer_rule.name == rule.name for layer_rule in layers[layer]
            )
    return obstacle


def silence_layer(
    specimen: Specimen, rules: list[Rule], earlier: list[str], axis: str, norms: dict[str, Table]
) -> str | None:
    """Does the work of `silence_layers` for one layer. `earlier` names tensors that are used before this layer.

    If zeroing a unit also cuts off the effect of those tensors, the unit is on the residual stream and not on a branch.
    """

    def elements(names: Any) -> Any:
        return torch.cat([specimen.offsets[name].flatten() for name in names])

    def scaled_by(unit: list[Rule], scale: int) -> tuple[list[int], Any]:
        """The fills that make the unit multiply by `scale`: one for each rule, and the same values for each element."""
        offset = norms.get(unit[0].unit, {}).get("offset", 0)
        fills = [0 if rule.name.endswith("bias") else scale - offset for rule in unit]
        lengths = [len(elements(rule.instances)) for rule in unit]
        return fills, torch.tensor(fills, dtype=torch.float32).repeat_interleave(torch.tensor(lengths))

    silenced: list[tuple[list[Rule], Any]] = []
    is_last = True
    with Experiment(specimen) as experiment:
        units = units_backwards(specimen, rules)
        while units:
            unit = units.pop(0)
            offsets = elements(name for rule in unit for name in rule.instances)
            if not experiment.affects_outputs(offsets):
                continue
            norm = norms.get(unit[0].unit)
            experiment.set(offsets, scaled_by(unit, 0)[1])
            if not earlier or experiment.affects_outputs(elements(earlier)):
                silenced.append((unit, offsets))
            elif any(len(rule.dims) > 1 for rule in unit):
                return unit[0].unit
            else:
                # The entire residual stream passes through this unit, so it needs a scale of 1 and a bias of 0.
                fills, values = scaled_by(unit, 1)
                experiment.set(offsets, values)
                for rule, fill in zip(unit, fills, strict=True):
                    rule.fills[axis], rule.stays_last = fill, is_last and norm is not None
                if norm is not None:
                    norm["place"] = "after"
            is_last = False
            if units and not experiment.affects_outputs(
                elements(name for unit in units for rule in unit for name in rule.instances)
            ):
                break
        for unit, offsets in silenced:
            # A gate that is applied last does not need to be zero if the value that it gates is zero.
            if not experiment.affects_outputs(offsets, experiment.original[offsets]):
                experiment.set(offsets, experiment.original[offsets])
                continue
            for rule, fill in zip(unit, scaled_by(unit, 0)[0], strict=True):
                rule.fills[axis] = fill
            if unit[0].unit in norms:
                norms[unit[0].unit]["place"] = "branch"
    return None
