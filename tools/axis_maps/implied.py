"""What a config class assumes for the keys that a config leaves out."""

import inspect
import re
from typing import Any

from . import tiny
from .corrections import CONVENTIONS
from .document import Table, merge
from .subject import Scope
from .survey import Survey

DEPTHS = (13, 26)


def evaluate(formula: str, names: Table) -> Any:
    """A map's formulas are Python expressions. These are the tool's own, and never come from a checkpoint."""
    try:
        return eval(formula, {"__builtins__": {}, "null": None}, names)
    except (NameError, TypeError, ZeroDivisionError):
        return None


def initializer(scope: Scope) -> str:
    """The source of the code that computes the config's values."""
    kind = type(scope.default)
    try:
        return inspect.getsource(vars(kind).get("__post_init__") or kind.__init__)
    except (OSError, TypeError):
        return ""


def assumed(scope: Scope) -> Table:
    """The class's defaults, with those of the older keys that it only looks for among its other arguments."""
    older = re.findall(r'kwargs\.(?:get|pop)\(\s*"(\w+)"(?:,\s*(\d+))?', initializer(scope))
    return {key: int(value) if value else None for key, value in older} | tiny.declared_defaults(type(scope.default))


def size_formula(survey: Survey, scope: Scope, name: str) -> str | None:
    """What an axis's size is when its key is null, or absent with no default."""
    axis = scope.axis(name)
    sizes = {own: survey.sizes[scope.axis(own)] for own in (*scope.keys, "head_dim") if scope.axis(own) in survey.sizes}
    formulas = {own: evaluate(own, sizes) for own in CONVENTIONS["size_formulas"].get(name, [])}
    settings, key = (
        tiny.edited(survey.settings, {survey.keys[axis]: None}),
        survey.keys[axis].removeprefix(scope.path("")),
    )
    if "." not in key and assumed(scope).get(key) is None:
        del scope.within(settings)[key]
    nulled = survey.attempt(settings) if formulas else None
    for formula, size in formulas.items() if nulled else ():
        if size and survey.attempt(survey.with_sizes({axis: int(size)})) == nulled:
            return str(formula)
    return None


def pinned_sizes(survey: Survey, scope: Scope, arguments: Table) -> Table:
    """Settings for the keys that are no axis, shape a tensor, and equal an axis unless they are stated."""
    settings, stated, found = scope.within(survey.settings), scope.within(arguments), {}
    for name, axis_key in scope.keys.items():
        size = survey.sizes.get(scope.axis(name))
        equal = [key for key, value in settings.items() if value == size and key not in (*stated, *scope.keys.values())]
        for key in equal if size and tiny.role(name) in ("embed", "vocab", "position", "mlp") else ():
            try:
                larger = type(scope.default).from_dict(tiny.edited(stated, {axis_key: 2 * settings[key]}))
            except Exception:  # Configs refuse sizes with every kind of error.
                continue
            if getattr(larger, key, None) == 2 * settings[key] and survey.moved_by([scope.path(key)]):
                found[key] = {"default": name}
    return found


def observed_lists(scope: Scope, depth_key: str, key: str) -> list[tuple[Table, list[Any]]]:
    """The list that the class computes, at two depths and with each key that its code mentions changed."""
    defaults, source = assumed(scope), initializer(scope)
    changes: list[Table] = [{}]
    for name, value in defaults.items():
        if re.search(rf"\b{name}\b", source) and name not in (key, depth_key):
            others = [not value] if isinstance(value, bool) else [3, 5] if value is None or tiny.is_count(value) else []
            changes += [{name: other} for other in others]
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
    """The formula of `i` that gives every observed list."""
    kinds = list(dict.fromkeys(repr(item) for _, items in samples for item in items))
    periods = [*numbers, *map(str, range(1, 9))]
    tests = dict.fromkeys(test.replace("N", period) for test in CONVENTIONS["layer_tests"] for period in periods)
    for test in tests if len(kinds) == 2 else ():
        for first, second in (kinds, kinds[::-1]):
            formula = f"{first} if {test} else {second}"
            pairs = ((names | {"i": i}, item) for names, items in samples for i, item in enumerate(items))
            if all(evaluate(formula, names) == item for names, item in pairs):
                return re.sub(r"\b(True|False|None)\b", lambda word: word[0].lower().replace("none", "null"), formula)
    return None


def attention_needed(settings: Table, part: Table) -> Table:
    """An invariant for a model whose layers are of two kinds, of which only one has attention."""
    kinds = {*(settings.get("layer_types") or ())}
    others = kinds - {"linear_attention", "conv"}
    if len(others) != 1 or others == kinds:
        return {}
    reason = "transformers cannot run this model without a layer that has attention"
    period = re.search(r"\(i \+ 1\) % (\w+)", part.get("settings", {}).get("layer_types", {}).get("default", ""))
    value = f"'{others.pop()}' in layer_types if layer_types else {f'layer >= {period[1]}' if period else 'true'}"
    return {"invariants": {"attention": {"value": value, "refuse": reason}}}


def layer_settings(survey: Survey, scope: Scope) -> Table:
    """The part of a map that keeps the config's lists and numbers of layers true."""
    document: Table = {"settings": {}, "invariants": {}}
    settings, usual = scope.within(survey.settings), scope.default.to_dict()
    for key, fragment in CONVENTIONS["implies"].items():
        if key in settings:
            merge(document, fragment)
    depth_key = scope.keys.get("layer", "")
    for key, items in settings.items() if depth_key and scope.axis("layer") in survey.sizes else ():
        lengths = [len(own) if isinstance(own, list | tuple) else None for own in (items, usual.get(key))]
        is_known = key in document["settings"] or key in scope.keys.values()
        if is_known or lengths != [settings[depth_key], usual[depth_key]]:
            continue
        document["settings"][key] = {"per": "layer"}
        samples = observed_lists(scope, depth_key, key)
        if len({repr(item) for _, own in samples for item in own}) == 1:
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
