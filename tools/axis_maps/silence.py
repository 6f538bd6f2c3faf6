"""Finding the output side of each block: what must be zero for new entries or a new layer to change nothing.

Each search goes backwards through the tensors in the order of their use. One whose disturbance still shows in the
outputs is silenced, and one whose disturbance does not show lies behind something that is silent already.
"""

from typing import Any, Self

import torch

from . import dimensions, inputs
from .dimensions import Dimension, Sizes
from .document import Table
from .specimen import Specimen
from .survey import Rule

# What lies behind a zero has no effect at all, so this is only the noise of sums in another order.
UNMOVED = 2e-6


class Bench:
    """A specimen's weights under experiment. They are put back afterwards."""

    def __init__(self, specimen: Specimen) -> None:
        self.specimen, self.original = specimen, specimen.values.clone()
        self.outputs = specimen.run()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.specimen.values.copy_(self.original)

    def shows(self, places: Any, values: Any = None) -> bool:
        """Whether the outputs move when these elements are disturbed, or are given these values."""
        before = self.specimen.values[places]
        self.specimen.values[places] = before + 0.3 * inputs.noise(len(places)) if values is None else values
        moved = inputs.distance(self.outputs, self.specimen.run()) > UNMOVED
        self.specimen.values[places] = before
        return moved

    def set(self, places: Any, values: Any) -> None:
        self.specimen.values[places] = values
        self.outputs = self.specimen.run()


def units_backwards(specimen: Specimen, rules: list[Rule]) -> list[list[Rule]]:
    """The rules that the inputs reach, with each weight beside its bias, the last used first."""
    units: dict[str, list[Rule]] = {}
    times: dict[str, int] = {}
    for rule in rules:
        if uses := [specimen.first_uses[name] for name in rule.instances if name in specimen.first_uses]:
            units.setdefault(rule.unit, []).append(rule)
            times[rule.unit] = max(*uses, times.get(rule.unit, 0))
    return [units[unit] for unit in sorted(units, key=lambda unit: -times[unit])]


class Width:
    """The search for one axis of dimensions, such as `mlp` or `head`. `chosen` are the entries that stand for new ones."""

    def __init__(self, specimen: Specimen, sizes: Sizes, chosen: dict[str, slice]) -> None:
        self.specimen, self.sizes, self.chosen = specimen, sizes, chosen
        self.silenced: list[Rule] = []
        # Tensors that show though their block's output side is zero, and whether their layout is in doubt.
        self.leaks: list[tuple[str, bool]] = []

    def place_in(self, rule: Rule) -> int | None:
        return next((at for at, dim in enumerate(rule.dims) if self.chosen.keys() & dimensions.axes_of(dim)), None)

    def elements(self, unit: list[Rule], layout: Dimension) -> Any:
        parts = []
        for rule in unit:
            at = self.place_in(rule)
            for place in (self.specimen.places[name] for name in rule.instances):
                mask = dimensions.mask(layout, place.shape[at], self.sizes, self.chosen)
                parts.append(place.movedim(at, 0)[mask].flatten())
        return torch.cat(parts)

    def search(self, rules: list[Rule]) -> None:
        closed: set[str] = set()
        with Bench(self.specimen) as bench:
            for unit in units_backwards(self.specimen, [rule for rule in rules if self.place_in(rule) is not None]):
                layouts = dimensions.layouts(unit[0].dims[self.place_in(unit[0]) or 0])
                silent = next((own for own in layouts if not bench.shows(self.elements(unit, own))), None)
                block = unit[0].unit.rpartition(".")[0]
                if silent is not None:
                    for rule in unit:
                        rule.dims[self.place_in(rule) or 0] = silent
                elif block in closed:
                    self.leaks.append((unit[0].unit, len(layouts) > 1))
                else:
                    bench.set(self.elements(unit, layouts[0]), 0.0)
                    self.silenced += unit
                    closed.add(block)


def silence_layers(specimen: Specimen, rules: list[Rule], axis: str, norms: dict[str, Table]) -> str | None:
    """Sets the fills that make a new layer of each kind do nothing. Gives a tensor that prevents it, if one does."""
    layers: dict[int, list[Rule]] = {}
    for rule in rules:
        reached = {name: own for name, own in rule.instances.items() if axis in own and name in specimen.first_uses}
        for layer in {own[axis] for own in reached.values()}:
            instances = {name: own for name, own in reached.items() if own[axis] == layer}
            # The copy shares the rule's fills, so what is found for one layer is found for all.
            layers.setdefault(layer, []).append(Rule(rule.name, rule.dims, instances, rule.fills))
    done, obstacle = set(), None
    for layer in sorted(layers, reverse=True):
        kind = frozenset(rule.name for rule in layers[layer])
        if kind in done:
            continue
        start = min(specimen.first_uses[name] for rule in layers[layer] for name in rule.instances)
        earlier = [name for rule in layers.get(layer - 1, []) for name in rule.instances]
        earlier = earlier or [name for name, time in specimen.first_uses.items() if time < start]
        obstacle = silence_layer(specimen, layers[layer], earlier, axis, norms) or obstacle
        # A layer after the one that the outputs are taken from shows nothing.
        if any(axis in rule.fills for rule in layers[layer]):
            done.add(kind)
        for rule in rules:
            rule.stays_last |= any(own.stays_last and own.name == rule.name for own in layers[layer])
    return obstacle


def silence_layer(
    specimen: Specimen, rules: list[Rule], earlier: list[str], axis: str, norms: dict[str, Table]
) -> str | None:
    def elements(names: Any) -> Any:
        return torch.cat([specimen.places[name].flatten() for name in names])

    def scaled_by(unit: list[Rule], scale: int) -> tuple[list[int], Any]:
        """The fill of each rule that makes the unit multiply by `scale`, and the same for each element."""
        offset = norms.get(unit[0].unit, {}).get("offset", 0)
        fills = [0 if rule.name.endswith("bias") else scale - offset for rule in unit]
        lengths = [len(elements(rule.instances)) for rule in unit]
        return fills, torch.tensor(fills, dtype=torch.float32).repeat_interleave(torch.tensor(lengths))

    silenced: list[tuple[list[Rule], Any]] = []
    is_last = True
    with Bench(specimen) as bench:
        units = units_backwards(specimen, rules)
        while units:
            unit = units.pop(0)
            places = elements(name for rule in unit for name in rule.instances)
            if not bench.shows(places):
                continue
            norm = norms.get(unit[0].unit)
            bench.set(places, scaled_by(unit, 0)[1])
            if not earlier or bench.shows(elements(earlier)):
                silenced.append((unit, places))
            elif any(len(rule.dims) > 1 for rule in unit):
                return unit[0].unit
            else:
                # The whole stream passes through it, so it must let the stream be.
                fills, values = scaled_by(unit, 1)
                bench.set(places, values)
                for rule, fill in zip(unit, fills, strict=True):
                    rule.fills[axis], rule.stays_last = fill, is_last and norm is not None
                if norm is not None:
                    norm["place"] = "after"
            is_last = False
            if units and not bench.shows(elements(name for unit in units for rule in unit for name in rule.instances)):
                break
        for unit, places in silenced:
            # A gate that is applied last need not be zero once what it gates is.
            if not bench.shows(places, bench.original[places]):
                bench.set(places, bench.original[places])
                continue
            for rule, fill in zip(unit, scaled_by(unit, 0)[0], strict=True):
                rule.fills[axis] = fill
            if unit[0].unit in norms:
                norms[unit[0].unit]["place"] = "branch"
    return None
