"""Finding the values that a config class assumes for the keys that a config omits."""

import inspect
import re
from typing import Any

from . import tiny
from .corrections import CONVENTIONS
from .document import Table, merge
from .subject import Scope
from .survey import Survey

# The numbers of layers at which per-layer lists are sampled.
DEPTHS = (13, 26)


def evaluate(formula: str, names: Table) -> Any:
    """Evaluates a map's formula as Python. The formulas come from this tool, and never from a checkpoint."""
    try:
        return eval(formula, {"__builtins__": {}, "null": None}, names)
    except (NameError, TypeError, ZeroDivisionError):
        return None


def initializer(scope: Scope) -> str:
    """The source code of the method that computes the config's values, or "" if it is unavailable."""
    config_class = type(scope.default)
    try:
        return inspect.getsource(vars(config_class).get("__post_init__") or config_class.__init__)
    except (OSError, TypeError):
        return ""


def assumed(scope: Scope) -> Table:
    """The config class's defaults, including those of legacy keys that it only reads from `kwargs`."""
    legacy = re.findall(r'kwargs\.(?:get|pop)\(\s*"(\w+)"(?:,\s*(\d+))?', initializer(scope))
    return {key: int(value) if value else None for key, value in legacy} | tiny.declared_defaults(type(scope.default))


def size_formula(survey: Survey, scope: Scope, name: str) -> str | None:
    """The formula for an axis's size when its config key is null, or is absent and has no default."""
    axis = scope.axis(name)
    sizes = {
        axis_name: survey.sizes[scope.axis(axis_name)]
        for axis_name in (*scope.keys, "head_dim")
        if scope.axis(axis_name) in survey.sizes
    }
    formulas = {candidate: evaluate(candidate, sizes) for candidate in CONVENTIONS["size_formulas"].get(name, [])}
    settings = tiny.edited(survey.settings, {survey.keys[axis]: None})
    key = survey.keys[axis].removeprefix(scope.path(""))
    if "." not in key and assumed(scope).get(key) is None:
        del scope.within(settings)[key]
    shapes_without_key = survey.try_shapes(settings) if formulas else None
    if not shapes_without_key:
        return None
    for formula, size in formulas.items():
        if size and survey.try_shapes(survey.with_sizes({axis: int(size)})) == shapes_without_key:
            return str(formula)
    return None


def pinned_sizes(survey: Survey, scope: Scope, arguments: Table) -> Table:
    """`[settings]` entries for config keys that are not axes, but shape a tensor and default to the size of an axis."""
    settings, stated, entries = scope.within(survey.settings), scope.within(arguments), {}
    for name, axis_key in scope.keys.items():
        size = survey.sizes.get(scope.axis(name))
        if not size or tiny.role(name) not in ("embed", "vocab", "position", "mlp"):
            continue
        equal_keys = [
            key for key, value in settings.items() if value == size and key not in (*stated, *scope.keys.values())
        ]
        for key in equal_keys:
            try:
                larger = type(scope.default).from_dict(tiny.edited(stated, {axis_key: 2 * settings[key]}))
            except Exception:  # A config may reject a size with any type of exception.
                continue
            if getattr(larger, key, None) == 2 * settings[key] and survey.dims_depending_on([scope.path(key)]):
                entries[key] = {"default": name}
    return entries


def observed_lists(scope: Scope, depth_key: str, key: str) -> list[tuple[Table, list[Any]]]:
    """Samples of the per-layer list `key` that the config class computes, each with the config values behind it.

    The samples cover two depths, and a change to each key that the class's initializer mentions.
    """
    defaults, source = assumed(scope), initializer(scope)
    changes: list[Table] = [{}]
    for name, value in defaults.items():
        if re.search(rf"\b{name}\b", source) and name not in (key, depth_key):
            if isinstance(value, bool):
                changes.append({name: not value})
            elif value is None or tiny.is_count(value):
                changes += [{name: 3}, {name: 5}]
    switches = [change for change in changes if any(isinstance(value, bool) for value in change.values())]
    changes += [switch | change for switch in switches for change in changes if change not in switches]
    samples = []
    for change, depth in [({}, DEPTHS[1]), *((change, DEPTHS[0]) for change in changes)]:
        try:
            items = list(getattr(type(scope.default)(**change, **{depth_key: depth}), key))
        except Exception:
            if not change:
                return []
            continue
        if len(items) != depth:
            return []
        samples.append((defaults | change | {"layer": depth}, items))
    return samples


def item_formula(samples: list[tuple[Table, list[Any]]], numbers: list[str]) -> str | None:
    """A formula of the layer index `i` that reproduces every sample. `numbers` are keys that may hold its period."""
    kinds = list(dict.fromkeys(repr(item) for _, items in samples for item in items))
    if len(kinds) != 2:
        return None
    periods = [*numbers, *map(str, range(1, 9))]
    tests = dict.fromkeys(test.replace("N", period) for test in CONVENTIONS["layer_tests"] for period in periods)
    for test in tests:
        for first, second in (kinds, kinds[::-1]):
            formula = f"{first} if {test} else {second}"
            pairs = ((names | {"i": i}, item) for names, items in samples for i, item in enumerate(items))
            if all(evaluate(formula, names) == item for names, item in pairs):
                return re.sub(r"\b(True|False|None)\b", lambda word: word[0].lower().replace("none", "null"), formula)
    return None


def attention_needed(settings: Table, part: Table) -> Table:
    """An invariant that keeps at least one attention layer, for a hybrid model with one kind of attention layer."""
    kinds = {*(settings.get("layer_types") or ())}
    attention_kinds = kinds - {"linear_attention", "conv"}
    if len(attention_kinds) != 1 or attention_kinds == kinds:
        return {}
    reason = "transformers cannot run this model without a layer that has attention"
    period = re.search(r"\(i \+ 1\) % (\w+)", part.get("settings", {}).get("layer_types", {}).get("default", ""))
    # A config without the list has an attention layer if it is at least one period deep.
    without_list = f"layer >= {period[1]}" if period else "true"
    value = f"'{attention_kinds.pop()}' in layer_types if layer_types else {without_list}"
    return {"invariants": {"attention": {"value": value, "refuse": reason}}}


def layer_settings(survey: Survey, scope: Scope) -> Table:
    """The settings and invariants that keep a config's per-layer lists and layer counts correct after a resize."""
    document: Table = {"settings": {}, "invariants": {}}
    settings, defaults = scope.within(survey.settings), scope.default.to_dict()
    for key, fragment in CONVENTIONS["implies"].items():
        if key in settings:
            merge(document, fragment)
    depth_key = scope.keys.get("layer", "")
    if not depth_key or scope.axis("layer") not in survey.sizes:
        return document
    for key, items in settings.items():
        lengths = [len(value) if isinstance(value, list | tuple) else None for value in (items, defaults.get(key))]
        is_known = key in document["settings"] or key in scope.keys.values()
        if is_known or lengths != [settings[depth_key], defaults[depth_key]]:
            continue
        document["settings"][key] = {"per": "layer"}
        samples = observed_lists(scope, depth_key, key)
        if len({repr(item) for _, sample in samples for item in sample}) == 1:
            continue
        numbers = [
            name for name, value in assumed(scope).items() if tiny.is_count(value) and name in initializer(scope)
        ]
        if formula := item_formula(samples, numbers):
            document["settings"][key]["default"] = formula
        else:
            reason = f"the config must list `{key}`; save it again with transformers"
            document["invariants"][key] = {"per": "layer", "value": f"0 if {key} else i", "refuse": reason}
    return document
