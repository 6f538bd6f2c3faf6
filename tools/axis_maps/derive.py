"""Combining the drafts of all variants into one map."""

import re

from . import implied
from .blocks import name_within_layer
from .corrections import CONVENTIONS, WIDTHS
from .document import Table, mentions, merge, variant_of
from .draft import NOT_REACHED, Draft
from .subject import Subject, is_numbered
from .survey import Survey
from .tiny import role

# The order of the top-level keys in a map's file.
KEY_ORDER = (
    "note",
    "main",
    "under",
    "scope",
    "model_type",
    "extends",
    "prefixes",
    "widens",
    "aliases",
    "copied",
    "defaults",
)
AXIS_ORDER = ("vocab", "position", "layer", "mlp", "label", "head", "kv_head", "embed")
# These fields are only searched for in the main variant, so their absence from another variant is not a conflict.
MAIN_FIELDS = ("default", "multiple_of", "also", "trailing")


def merge_draft(document: Table, draft: Table, when: str | None) -> None:
    """Adds the new entries of a variant's draft to `document`.

    Entries that conflict with the document go into a `[[variants]]` entry with the condition `when`. They are dropped
    if there is no condition.
    """
    conflicts: Table = {}
    for key in ("prefixes", "under", "copied"):
        if key in draft:
            document[key] = list(dict.fromkeys([*document.get(key, []), *draft[key]]))
    for key in ("tensors", "norms"):
        table = document.setdefault(key, {})
        for name, entry in draft.get(key, {}).items():
            # An unreached entry remembers the condition of its variant, so that its warning can be limited to it.
            marked = entry | {NOT_REACHED: when or True} if NOT_REACHED in entry else entry
            existing = table.setdefault(name, marked)
            # If two tensors are tied in any variant, they get the same new entries in every variant.
            if "tied" in existing or "tied" in entry:
                table[name] = existing if "tied" in existing else entry
            elif existing.get("axes") == entry.get("axes") and (NOT_REACHED in existing or NOT_REACHED in entry):
                table[name] = existing if NOT_REACHED in entry else entry
            elif existing != entry:
                conflicts.setdefault(key, {})[name] = entry
    for name, fields in draft.get("axes", {}).items():
        existing = document.setdefault("axes", {}).setdefault(name, fields)
        changed = {
            field: fields.get(field, False) for field in existing | fields if existing.get(field) != fields.get(field)
        }
        if changed := {field: value for field, value in changed.items() if field not in MAIN_FIELDS}:
            conflicts.setdefault("axes", {})[name] = changed
    if conflicts and when:
        document.setdefault("variants", []).append({"when": when, **conflicts})


def bare_shapes(subject: Subject, index: int) -> set[tuple[str, tuple[int, ...]]]:
    """The names and shapes of a variant's tensors, without the base model's prefix."""
    variant = subject.variants[index]
    prefix = f"{variant.model_class.base_model_prefix}." if sum(map(subject.is_reached, subject.scopes)) == 1 else ""
    return {(name.removeprefix(prefix), shape) for name, shape in variant.specimen.shapes.items()}


def derive(subject: Subject) -> Table:
    """The map that the experiments produce, before any correction or proof."""
    scopes = [scope for scope in subject.scopes if subject.is_reached(scope)]
    main_survey = Survey(subject.main, scopes)
    layer_axes = [scope.axis("layer") for scope in scopes if scope.axis("layer") in main_survey.sizes]
    if missing := [axis for axis in layer_axes if axis not in main_survey.stacks.values()]:
        raise ValueError(
            f"increasing `{main_survey.keys[missing[0]]}` adds no tensors; set `keys` and `stacks` in the corrections"
        )
    document = Draft(subject, subject.main, main_survey, set()).document()
    seen = bare_shapes(subject, 0)
    for index, variant in list(enumerate(subject.variants))[1:]:
        new_shapes = bare_shapes(subject, index) - seen
        if not new_shapes and not variant.rewires:
            prefix = f"{variant.model_class.base_model_prefix}."
            if len(scopes) == 1 and any(name.startswith(prefix) for name in variant.specimen.shapes):
                merge_draft(document, {"prefixes": [prefix]}, None)
            continue
        seen |= new_shapes
        only_head = not variant.rewires and not any(map(is_numbered, dict(new_shapes)))
        if variant.specimen.shapes == main_survey.shapes:
            survey = main_survey
        else:
            survey = Survey(variant, scopes, only_head and len(scopes) == 1)
        draft = Draft(subject, variant, survey, set(document["tensors"])).document()
        merge_draft(document, draft, variant.when if not variant.scope else None)
        for name, component in draft.get("components", {}).items():
            when = variant.when if variant.scope == component["scope"] else None
            merge_draft(document["components"][name], component, when)
    for part in (document, *document.get("components", {}).values()):
        finalize(part)
    return document


def finalize(part: Table) -> None:
    """Adds a warning to the axes of tensors that no inputs reached, and drops entries that `[norms]` implies."""
    for name, entry in part.get("tensors", {}).items():
        when = entry.get(NOT_REACHED)
        if not when:
            continue
        placeholders = re.findall(r"(?<=\{)\w+", name)
        for axis in placeholders + re.findall(r"[\w.]+", " ".join(entry["axes"])):
            if role(axis) in ("layer", "mlp", "head") and "fixed" not in part["axes"].get(axis, {"fixed": ""}):
                table = variant_of(part, when) if isinstance(when, str) else part
                fields = table.setdefault("axes", {}).setdefault(axis, {})
                fields.setdefault("warning", f"no proof has reached `{name_within_layer(name)}`")
    for table in (part, *part.get("variants", [])):
        for key in ("tensors", "norms"):
            for entry in table.get(key, {}).values():
                entry.pop(NOT_REACHED, None)
    for name, entry in list(part.get("tensors", {}).items()):
        module, _, leaf = name.rpartition(".")
        if module in part.get("norms", {}) and leaf in ("weight", "bias") and list(entry) == ["axes"]:
            del part["tensors"][name]


def corrected(subject: Subject, derived: Table) -> Table:
    """The derived map plus its corrections, the defaults that its formulas need, and a reason for each missing axis."""
    document: Table = {}
    merge(document, derived)
    merge(document, subject.correction.map)
    merge(document, WIDTHS.get(subject.model_type, {}))
    document["widens"] = [scope.axis("embed") for scope in subject.scopes if "embed" in scope.keys]
    if subject.correction.extends:
        document["extends"] = subject.correction.extends
    for scope in subject.scopes:
        part = document.get("components", {}).get(scope.component) if scope.key else document
        if part is None or "model_type" in part:
            continue
        merge(part, implied.attention_needed(scope.within(subject.main.settings), part))
        for key in ("tensors", "norms"):
            copied = [name for name in part.get(key, {}) if name.startswith(tuple(part.get("copied", ())))]
            for name in copied:
                # A copied tensor needs an entry only if it has a named axis.
                if {*part[key][name].get("axes", ["embed"])} <= {"_"}:
                    del part[key][name]
        axes = part.setdefault("axes", {})
        if scope.is_main and "vocab" in axes:
            for name, reason in CONVENTIONS["missing"].items():
                axes.setdefault(name, {"fixed": reason})
        for fields in axes.values():
            if "warning" in fields or ("fixed" in fields and not part.get("variants")):
                fields.pop("keeps_outputs", None)
        # These axes get their sizes from the config. The sizes of all other axes can be read from the tensors.
        config_axes = [fields for name, fields in axes.items() if "head" in role(name) or fields.get("config_only")]
        formulas = [str(fields.get(field, "")) for fields in axes.values() for field in ("default", "reserved")]
        needed = (
            mentions({**part, "axes": [[fields.get("config") for fields in config_axes], formulas]})
            - {*axes}
            - {"type"}
        )
        needed |= {fields["config"] for fields in config_axes if isinstance(fields.get("config"), str)}
        defaults = {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in implied.assumed(scope).items()
            if key in needed and value is not None
        }
        part["defaults"] = defaults | part.get("defaults", {})
    return ordered(document)


def ordered(part: Table) -> Table:
    """The map or component with its keys, axes and tensors in the order in which they are written."""

    def rank(name: str) -> int:
        return AXIS_ORDER.index(role(name)) if role(name) in AXIS_ORDER else len(AXIS_ORDER)

    part = {key: part[key] for key in KEY_ORDER if key in part} | part
    part["axes"] = {name: part["axes"][name] for name in sorted(part.get("axes", {}), key=rank)}
    # Keep each bias next to its weight, and the layer tensors that a variant adds next to the other layer tensors.
    tensors = part.get("tensors", {})
    units = list(dict.fromkeys(name.rpartition(".")[0] for name in tensors))
    stacks = list(dict.fromkeys(unit.partition("{")[0] for unit in units))
    sort_keys = {unit: (stacks.index(unit.partition("{")[0]), index) for index, unit in enumerate(units)}
    part["tensors"] = {
        name: tensors[name] for name in sorted(tensors, key=lambda name: sort_keys[name.rpartition(".")[0]])
    }
    if part.get("components"):
        part["components"] = {name: ordered(component) for name, component in part["components"].items()}
    return part
