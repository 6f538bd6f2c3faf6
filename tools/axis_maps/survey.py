"""Varying each size in a config, to find which dimensions depend on it and which parts of names are indices."""

import re
from dataclasses import dataclass, field
from typing import Any

from . import dimensions, tiny
from .dimensions import UNNAMED, Dimension, Sizes
from .document import Table
from .specimen import Shapes, saved_shapes
from .subject import Scope, Variant, is_numbered
from .tiny import role

# How much to add to an axis when varying it, by role. Other roles grow by 7.
STEPS = {"layer": 1, "expert": 2, "head": 6, "embed": 48, "head_dim": 16, "kv_head": 1, "label": 2}


@dataclass
class Rule:
    """The saved tensors that match one name with placeholders, such as `layers.{layer}.mlp.up.weight`."""

    name: str
    dims: list[Dimension]
    # The saved names, each with the index that fills each placeholder.
    instances: dict[str, dict[str, int]]
    fills: dict[str, float] = field(default_factory=dict)
    stays_last: bool = False

    @property
    def unit(self) -> str:
        """The name without `.weight` or `.bias`. A weight and its bias form a unit, and are perturbed together."""
        return re.sub(r"\.(weight|bias)$", "", self.name)

    @property
    def first_tensor(self) -> str:
        return next(iter(self.instances))

    def has_axis(self, axis: str) -> bool:
        return any(axis in dimensions.axes_of(dim) for dim in self.dims)


class Survey:
    """Finds a variant's axes and the dimensions of its tensors, by building it at several sizes on the meta device."""

    def __init__(self, variant: Variant, scopes: list[Scope], only_head: bool = False) -> None:
        """With `only_head`, the survey skips the tensors in layers, and the axes that only those tensors have."""
        self.model_class, self.settings, self.only_head = variant.model_class, variant.settings, only_head
        self.shapes = self.covered(variant.specimen.shapes)
        self.keys: dict[str, str] = {}
        self.sizes: Sizes = {}
        # Each change of sizes that was tried, with the shapes that it produced.
        self.samples: list[tuple[Sizes, Shapes]] = []
        # The name before each placeholder, and the axis that it counts.
        self.stacks: dict[str, str] = {}
        # Axes on which a dimension depends in a way that a map cannot express, each with the tensor's name.
        self.unexplained: dict[str, str] = {}
        # Scopes whose head size is not a config key, but the width divided by the number of heads.
        self.implied_head_dim: list[Scope] = []

        for scope in scopes:
            self.find_axes(scope)
            for prefix, axis in scope.stacks.items():
                self.stacks |= {prefix: axis, f"{self.model_class.base_model_prefix}.{prefix}": axis}
        if "Classification" in self.model_class.__name__:
            self.keys["label"], self.sizes["label"] = "id2label", len(self.settings["id2label"])
        for axis in sorted(self.keys, key=lambda axis: role(axis) != "layer"):
            if not only_head or role(axis) in ("vocab", "embed", "label"):
                self.vary(axis)
        for scope in scopes:
            self.classify_head_dim(scope)
        self.dims_of_other_fields = self.dims_depending_on(
            [scope.path(key) for scope in scopes for key in self.other_sizes(scope)]
        )
        self.rules = self.fitted()

    def find_axes(self, scope: Scope) -> None:
        """Records the config key and the size of each axis of a scope."""
        keys = dict(scope.keys)
        scope_settings = scope.within(self.settings)
        is_latent = "qk_rope_head_dim" in scope_settings
        has_plain_heads = "head" in keys and "embed" in keys and not is_latent
        if has_plain_heads and scope_settings.get(keys.setdefault("head_dim", "head_dim")) is None:
            # Many models read a `head_dim` that their config class does not declare.
            implied = tiny.get(scope_settings, keys["embed"]) // tiny.get(scope_settings, keys["head"])
            stated = tiny.edited(self.settings, {scope.path(keys["head_dim"]): implied})
            self.settings = stated if self.try_shapes(stated) == self.shapes else self.settings
        for name, key in keys.items():
            if self.only_head and role(name) not in ("vocab", "embed", "head", "head_dim", "kv_head"):
                continue
            size = tiny.get(self.settings, scope.path(key))
            size = size[0] if isinstance(size, list) and len(set(size)) == 1 else size
            if tiny.is_count(size) and size > 0:
                self.keys[scope.axis(name)], self.sizes[scope.axis(name)] = scope.path(key), size

    def other_sizes(self, scope: Scope) -> list[str]:
        """The scope's config keys that hold a positive integer, and are neither axes nor token ids."""
        keys = [key for key, value in scope.within(self.settings).items() if tiny.is_count(value) and value > 0]
        return [
            key for key in keys if key not in (*scope.keys.values(), "head_dim") and not re.search(r"_(id|index)$", key)
        ]

    def covered(self, shapes: Shapes) -> Shapes:
        """The shapes of the tensors that this survey covers."""
        return {name: shape for name, shape in shapes.items() if not (self.only_head and is_numbered(name))}

    def try_shapes(self, settings: Table) -> Shapes | None:
        """The shapes that these settings produce, or None if the model cannot be built with them."""
        try:
            return self.covered(saved_shapes(self.model_class, settings))
        except Exception:  # A config or model may reject a size with any type of exception.
            return None

    def with_sizes(self, sizes: Sizes) -> Table:
        """The settings with these axis sizes. Per-layer values are extended by repeating the last layer's."""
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
                        by_layer = {int(layer): item for layer, item in items.items()}
                        last = self.sizes[axis] - 1
                        added = {layer: by_layer[last] for layer in range(last + 1, size) if last in by_layer}
                        changes[f"{path}.{name}".lstrip(".")] = by_layer | added
        return tiny.edited(self.settings, changes)

    def vary(self, axis: str) -> None:
        """Adds a sample in which the axis has a different size. If the config requires it, another axis does too."""
        size, qualifier = self.sizes[axis], axis[: axis.rfind(".") + 1]
        single_change = {axis: size // 2 if role(axis) == "kv_head" and size > 2 else size + STEPS.get(role(axis), 7)}
        partners = [
            partner for name in ("kv_head", "head_dim", "head", "embed") if (partner := qualifier + name) in self.sizes
        ]
        paired_changes = [{axis: 2 * size, partner: 2 * self.sizes[partner]} for partner in partners if partner != axis]
        for sizes in [single_change, {axis: 2 * size}, *paired_changes]:
            if (shapes := self.try_shapes(self.with_sizes(sizes))) is None:
                continue
            if role(axis) in ("layer", "expert"):
                self.find_stacks(axis, shapes)
            self.samples.append((sizes, shapes))
            return

    def find_stacks(self, axis: str, shapes: Shapes) -> None:
        """Records which part of a name is an index along `axis`, from the tensors that appear when the axis grows."""
        for name in shapes.keys() - self.shapes.keys():
            segments = self.pattern(name)[0].split(".")
            if str(self.sizes[axis]) in segments and f"{{{axis}}}" not in segments:
                self.stacks[".".join(segments[: segments.index(str(self.sizes[axis]))])] = axis

    def pattern(self, name: str) -> tuple[str, dict[str, int]]:
        """The name with its indices replaced by placeholders, and the index along each axis."""
        segments, indices = name.split("."), {}
        for position, segment in enumerate(segments):
            if segment.isdigit() and (axis := self.stacks.get(".".join(segments[:position]))):
                segments[position], indices[axis] = f"{{{axis}}}", int(segment)
        return ".".join(segments), indices

    def changes_shapes(self, axis: str) -> bool:
        """Whether varying this axis alone changes any shape. True if it could not be varied alone."""
        alone = [shapes for sizes, shapes in self.samples if list(sizes) == [axis]]
        return not alone or any(shapes.get(name, old) != old for shapes in alone for name, old in self.shapes.items())

    def classify_head_dim(self, scope: Scope) -> None:
        """Decides whether the head size is an independent config key, or the width divided by the head count."""
        head, head_dim, embed = (scope.axis(name) for name in ("head", "head_dim", "embed"))
        if head_dim in self.sizes and not self.changes_shapes(head_dim):
            # The model ignores this key. Keeping it would hide that the head size depends on the width.
            del self.sizes[head_dim], self.keys[head_dim]
            self.samples = [sample for sample in self.samples if head_dim not in sample[0]]
        if head in self.sizes and embed in self.sizes and head_dim not in self.sizes:
            with_more_heads = [shapes for sizes, shapes in self.samples if head in sizes and embed not in sizes]
            stacked = {name: old for name, old in self.shapes.items() if self.pattern(name)[1] and len(old) > 1}
            # More heads must enlarge a real weight matrix, and not just a table with one entry for each head.
            grows_with_heads = any(
                min(shapes.get(name, old)) >= 8 and sum(shapes.get(name, old)) > sum(old) + 16
                for shapes in with_more_heads
                for name, old in stacked.items()
            )
            if not grows_with_heads:
                self.implied_head_dim.append(scope)

    def dims_depending_on(self, keys: list[str]) -> set[tuple[str, int]]:
        """The (tensor, dimension index) pairs that depend on any of these keys.

        All keys are doubled at once. If that fails to build or removes tensors, each half of the keys is tried
        separately.
        """
        if not keys:
            return set()
        shapes = self.try_shapes(tiny.edited(self.settings, {key: 2 * tiny.get(self.settings, key) for key in keys}))
        if len(keys) > 1 and (shapes is None or self.shapes.keys() - shapes.keys()):
            return self.dims_depending_on(keys[::2]) | self.dims_depending_on(keys[1::2])
        pairs = {name: zip(old, (shapes or {}).get(name, old), strict=False) for name, old in self.shapes.items()}
        return {
            (name, dim_index)
            for name, size_pairs in pairs.items()
            for dim_index, (old, new) in enumerate(size_pairs)
            if old != new
        }

    def all_sizes(self, changed: Sizes) -> Sizes:
        """The size of every axis after these changes, including implied head sizes."""
        sizes = self.sizes | changed
        for scope in self.implied_head_dim:
            sizes[scope.axis("head_dim")] = sizes[scope.axis("embed")] // sizes[scope.axis("head")]
        return sizes

    def fitted(self) -> list[Rule]:
        """Groups the tensors into rules, and fits each dimension to the samples."""
        samples = [({}, self.shapes), *self.samples]
        fit_cache: dict[Any, Dimension | None] = {}
        rules: dict[str, Rule] = {}
        dims_by_position: dict[tuple[str, int], set[Dimension]] = {}
        for name, shape in self.shapes.items():
            pattern, indices = self.pattern(name)
            rules.setdefault(pattern, Rule(pattern, [], {})).instances[name] = indices
            usable = [
                sample for sample, (_, shapes) in enumerate(samples) if len(shapes.get(name, ())) == len(shape) > 0
            ]
            for dim_index in range(len(shape)):
                observed, depends_on_other_fields = (
                    [samples[sample][1][name][dim_index] for sample in usable],
                    (name, dim_index) in self.dims_of_other_fields,
                )
                if (case := (*usable, *observed, depends_on_other_fields)) not in fit_cache:
                    fit_cache[case] = dimensions.fit(
                        [self.all_sizes(samples[sample][0]) for sample in usable], observed, depends_on_other_fields
                    )
                if fit_cache[case] is None:
                    causes = [
                        samples[sample][0] for sample, size in zip(usable, observed, strict=True) if size != observed[0]
                    ]
                    self.unexplained |= {axis: pattern for sizes in causes for axis in sizes}
                dims_by_position.setdefault((pattern, dim_index), set()).add(fit_cache[case] or UNNAMED)
        for (pattern, _), layer_dims in dims_by_position.items():
            dimension = dimensions.common(layer_dims)
            lost = {axis for layer_dim in layer_dims for axis in dimensions.axes_of(layer_dim)} - {
                *dimensions.axes_of(dimension)
            }
            self.unexplained |= dict.fromkeys(lost, pattern)
            rules[pattern].dims.append(dimension)
        return list(rules.values())
