"""Varying each size in a config, to see which dimensions move and which parts of names count layers or experts."""

import re
from dataclasses import dataclass, field
from typing import Any

from . import dimensions, tiny
from .dimensions import UNNAMED, Dimension, Sizes
from .document import Table
from .specimen import Shapes, saved_shapes
from .subject import Scope, Variant, is_numbered
from .tiny import role

STEPS = {"layer": 1, "expert": 2, "head": 6, "embed": 48, "head_dim": 16, "kv_head": 1, "label": 2}


@dataclass
class Rule:
    """The saved tensors that one name with placeholders stands for."""

    name: str
    dims: list[Dimension]
    # The saved names, each with the number in each placeholder.
    instances: dict[str, dict[str, int]]
    fills: dict[str, float] = field(default_factory=dict)
    stays_last: bool = False

    @property
    def unit(self) -> str:
        """A weight and its bias act together."""
        return re.sub(r"\.(weight|bias)$", "", self.name)

    @property
    def first(self) -> str:
        return next(iter(self.instances))

    def has(self, axis: str) -> bool:
        return any(axis in dimensions.axes_of(dim) for dim in self.dims)


class Survey:
    def __init__(self, variant: Variant, scopes: list[Scope], only_head: bool = False) -> None:
        """With `only_head`, the layers are left out, and so are the axes that only they have."""
        self.kind, self.settings, self.only_head = variant.kind, variant.settings, only_head
        self.shapes = self.chosen(variant.specimen.shapes)
        self.keys: dict[str, str] = {}
        self.sizes: Sizes = {}
        self.samples: list[tuple[Sizes, Shapes]] = []
        # The name before each placeholder, and the axis that it counts.
        self.stacks: dict[str, str] = {}
        # Axes that a dimension moves with in a way that no map can say.
        self.unexplained: dict[str, str] = {}
        # Scopes whose head size is no key of the config, but the width over the heads.
        self.implied_head_dim: list[Scope] = []

        for scope in scopes:
            self.find_axes(scope)
            for prefix, axis in scope.stacks.items():
                self.stacks |= {prefix: axis, f"{self.kind.base_model_prefix}.{prefix}": axis}
        if "Classification" in self.kind.__name__:
            self.keys["label"], self.sizes["label"] = "id2label", len(self.settings["id2label"])
        for axis in sorted(self.keys, key=lambda axis: role(axis) != "layer"):
            if not only_head or role(axis) in ("vocab", "embed", "label"):
                self.vary(axis)
        for scope in scopes:
            self.settle_head_dim(scope)
        self.moving = self.moved_by([scope.path(key) for scope in scopes for key in self.other_sizes(scope)])
        self.rules = self.fitted()

    def find_axes(self, scope: Scope) -> None:
        keys = dict(scope.keys)
        own = scope.within(self.settings)
        is_latent = "qk_rope_head_dim" in own
        if (
            "head" in keys
            and "embed" in keys
            and not is_latent
            and own.get(keys.setdefault("head_dim", "head_dim")) is None
        ):
            # Many models read a `head_dim` that their config class does not declare.
            implied = tiny.get(own, keys["embed"]) // tiny.get(own, keys["head"])
            stated = tiny.edited(self.settings, {scope.path(keys["head_dim"]): implied})
            self.settings = stated if self.attempt(stated) == self.shapes else self.settings
        for name, key in keys.items():
            if self.only_head and role(name) not in ("vocab", "embed", "head", "head_dim", "kv_head"):
                continue
            size = tiny.get(self.settings, scope.path(key))
            size = size[0] if isinstance(size, list) and len(set(size)) == 1 else size
            if tiny.is_count(size) and size > 0:
                self.keys[scope.axis(name)], self.sizes[scope.axis(name)] = scope.path(key), size

    def other_sizes(self, scope: Scope) -> list[str]:
        keys = [key for key, value in scope.within(self.settings).items() if tiny.is_count(value) and value > 0]
        return [
            key for key in keys if key not in (*scope.keys.values(), "head_dim") and not re.search(r"_(id|index)$", key)
        ]

    def chosen(self, shapes: Shapes) -> Shapes:
        return {name: shape for name, shape in shapes.items() if not (self.only_head and is_numbered(name))}

    def attempt(self, settings: Table) -> Shapes | None:
        try:
            return self.chosen(saved_shapes(self.kind, settings))
        except Exception:  # Configs and models refuse sizes with every kind of error.
            return None

    def with_sizes(self, sizes: Sizes) -> Table:
        changes: Table = {}
        for axis, size in sizes.items():
            key = self.keys[axis]
            stated = tiny.get(self.settings, key)
            changes[key] = [size] * len(stated) if isinstance(stated, list) else size
            if axis == "label":
                changes |= {key: {str(label): str(label) for label in range(size)}, "label2id": None}
            if role(axis) == "layer":
                path = key.rpartition(".")[0]
                for name, items in (tiny.get(self.settings, path) if path else self.settings).items():
                    if isinstance(items, list | tuple) and len(items) == self.sizes[axis]:
                        changes[f"{path}.{name}".lstrip(".")] = [*items, *[items[-1]] * (size - len(items))]
                    elif isinstance(items, dict) and name == "per_layer_config":
                        own = {int(layer): item for layer, item in items.items()}
                        added = range(self.sizes[axis], size) if self.sizes[axis] - 1 in own else ()
                        changes[f"{path}.{name}".lstrip(".")] = own | dict.fromkeys(
                            added, own.get(self.sizes[axis] - 1)
                        )
        return tiny.edited(self.settings, changes)

    def vary(self, axis: str) -> None:
        """Adds a sample in which the axis is larger: alone if the config allows it, and else with one other."""
        size, qualifier = self.sizes[axis], axis[: axis.rfind(".") + 1]
        alone = {axis: size // 2 if role(axis) == "kv_head" and size > 2 else size + STEPS.get(role(axis), 7)}
        partners = [own for name in ("kv_head", "head_dim", "head", "embed") if (own := qualifier + name) in self.sizes]
        together = [{axis: 2 * size, other: 2 * self.sizes[other]} for other in partners if other != axis]
        for sizes in [alone, {axis: 2 * size}, *together]:
            if (shapes := self.attempt(self.with_sizes(sizes))) is None:
                continue
            if role(axis) in ("layer", "expert"):
                self.find_stacks(axis, shapes)
            self.samples.append((sizes, shapes))
            return

    def find_stacks(self, axis: str, shapes: Shapes) -> None:
        for name in shapes.keys() - self.shapes.keys():
            segments = self.pattern(name)[0].split(".")
            if str(self.sizes[axis]) in segments and f"{{{axis}}}" not in segments:
                self.stacks[".".join(segments[: segments.index(str(self.sizes[axis]))])] = axis

    def pattern(self, name: str) -> tuple[str, dict[str, int]]:
        segments, numbers = name.split("."), {}
        for place, segment in enumerate(segments):
            if segment.isdigit() and (axis := self.stacks.get(".".join(segments[:place]))):
                segments[place], numbers[axis] = f"{{{axis}}}", int(segment)
        return ".".join(segments), numbers

    def moves(self, axis: str) -> bool:
        """Whether a sample of this axis alone changes any shape."""
        alone = [shapes for sizes, shapes in self.samples if list(sizes) == [axis]]
        return not alone or any(shapes.get(name, old) != old for shapes in alone for name, old in self.shapes.items())

    def settle_head_dim(self, scope: Scope) -> None:
        head, head_dim, embed = (scope.axis(name) for name in ("head", "head_dim", "embed"))
        if head_dim in self.sizes and not self.moves(head_dim):
            # The stated one would hide that the head size follows the width.
            del self.sizes[head_dim], self.keys[head_dim]
            self.samples = [sample for sample in self.samples if head_dim not in sample[0]]
        if head in self.sizes and embed in self.sizes and head_dim not in self.sizes:
            wider = [shapes for sizes, shapes in self.samples if head in sizes and embed not in sizes]
            stacked = {name: old for name, old in self.shapes.items() if self.pattern(name)[1] and len(old) > 1}
            if not any(
                min(shapes.get(name, old)) >= 8 and sum(shapes.get(name, old)) > sum(old) + 16
                for shapes in wider
                for name, old in stacked.items()
            ):
                self.implied_head_dim.append(scope)

    def moved_by(self, keys: list[str]) -> set[tuple[str, int]]:
        """The dimensions that move with any of these keys. They are varied all at once where that builds."""
        if not keys:
            return set()
        shapes = self.attempt(tiny.edited(self.settings, {key: 2 * tiny.get(self.settings, key) for key in keys}))
        if len(keys) > 1 and (shapes is None or self.shapes.keys() - shapes.keys()):
            return self.moved_by(keys[::2]) | self.moved_by(keys[1::2])
        pairs = {name: zip(old, (shapes or {}).get(name, old), strict=False) for name, old in self.shapes.items()}
        return {(name, place) for name, own in pairs.items() for place, (old, new) in enumerate(own) if old != new}

    def all_sizes(self, changed: Sizes) -> Sizes:
        sizes = self.sizes | changed
        for scope in self.implied_head_dim:
            sizes[scope.axis("head_dim")] = sizes[scope.axis("embed")] // sizes[scope.axis("head")]
        return sizes

    def fitted(self) -> list[Rule]:
        samples = [({}, self.shapes), *self.samples]
        known: dict[Any, Dimension | None] = {}
        rules: dict[str, Rule] = {}
        found: dict[tuple[str, int], set[Dimension]] = {}
        for name, shape in self.shapes.items():
            pattern, numbers = self.pattern(name)
            rules.setdefault(pattern, Rule(pattern, [], {})).instances[name] = numbers
            usable = [at for at, (_, shapes) in enumerate(samples) if len(shapes.get(name, ())) == len(shape) > 0]
            for place in range(len(shape)):
                observed, moving = [samples[at][1][name][place] for at in usable], (name, place) in self.moving
                if (case := (*usable, *observed, moving)) not in known:
                    known[case] = dimensions.fit([self.all_sizes(samples[at][0]) for at in usable], observed, moving)
                if known[case] is None:
                    causes = [samples[at][0] for at, size in zip(usable, observed, strict=True) if size != observed[0]]
                    self.unexplained |= {axis: pattern for sizes in causes for axis in sizes}
                found.setdefault((pattern, place), set()).add(known[case] or UNNAMED)
        for (pattern, _), own in found.items():
            dimension = dimensions.common(own)
            lost = {axis for other in own for axis in dimensions.axes_of(other)} - {*dimensions.axes_of(dimension)}
            self.unexplained |= dict.fromkeys(lost, pattern)
            rules[pattern].dims.append(dimension)
        return list(rules.values())
