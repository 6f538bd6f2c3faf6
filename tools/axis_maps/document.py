"""An axis map as plain data: reading one, merging two, and saying one as an extension of another."""

import copy
import itertools
import re
import tomllib
from pathlib import Path
from typing import Any

Table = dict[str, Any]

# Tables whose entries are replaced whole by an extension. Axes and components are merged field by field.
WHOLE_ENTRIES = ("aliases", "defaults", "tensors", "norms", "settings", "invariants")
SHIPPED = Path(__file__).resolve().parents[2] / "src/axis_map/shipped"
CHOICES = re.compile(r"\{([^{}]*,[^{}]*)\}")


def expanded(name: str) -> list[str]:
    """The names that `a.{b,c}` stands for."""
    parts = CHOICES.split(name)
    options = [part.split(",") if position % 2 else [part] for position, part in enumerate(parts)]
    return ["".join(choice) for choice in itertools.product(*options)]


def merge(document: Table, extension: Table) -> None:
    """Merges as the command does, except that variants are collected and not applied."""
    for key, value in copy.deepcopy(extension).items():
        if key == "variants":
            document[key] = [*document.get(key, []), *value] if value else []
        elif key == "components":
            for name, component in value.items():
                merge(document.setdefault(key, {}).setdefault(name, {}), component)
        elif key == "axes":
            for name, fields in value.items():
                axis = document.setdefault(key, {}).setdefault(name, {})
                if fields is False:
                    del document[key][name]
                    continue
                axis.update(fields)
                for field in [field for field, held in axis.items() if held is False]:
                    del axis[field]
        elif key in WHOLE_ENTRIES:
            table = document.setdefault(key, {})
            for pattern, entry in value.items():
                for name in expanded(pattern):
                    if entry is False and key != "defaults":
                        table.pop(name, None)
                    else:
                        table[name] = {"axes": entry} if key == "tensors" and isinstance(entry, list) else entry
        else:
            document[key] = value


def variant_of(document: Table, when: str) -> Table:
    """The variant for this formula, which is added if there is none."""
    variants: list[Table] = document.setdefault("variants", [])
    if not any(variant["when"] == when for variant in variants):
        variants.append({"when": when})
    return next(variant for variant in variants if variant["when"] == when)


def resolved(name: str, folders: list[Path]) -> Table:
    """The map with all that it extends, from the first folder that has it."""
    path = next(path for folder in folders if (path := folder / f"{name}.toml").exists())
    own = tomllib.loads(path.read_text())
    parents = own.pop("extends", [])
    document: Table = {}
    depth = 0
    for parent in [parents] if isinstance(parents, str) else parents:
        merge(document, resolved(parent, folders))
        depth = max(depth, document["depth"] + 1)
    merge(document, own)
    document["depth"] = depth
    return document


def mentions(document: Table) -> set[str]:
    return set(
        re.findall(r"\w+", repr({key: document.get(key) for key in ("axes", "settings", "invariants", "variants")}))
    )


def difference(document: Table, parent: Table) -> Table | None:
    """What a map that extends `parent` must say to become `document`, or None if it cannot."""
    axes, inherited_axes = document.get("axes", {}), parent.get("axes", {})
    variants, inherited_variants = document.get("variants", []), parent.get("variants", [])
    if parent.get("aliases", {}).keys() & document.get("aliases", {}).values():
        return None
    if parent.get("components") or (variants and any(variant not in variants for variant in inherited_variants)):
        return None
    # An axis of buffers alone, or a second name, does no harm where nothing has it.
    if any(name not in axes and "config" in fields for name, fields in inherited_axes.items()):
        return None
    if any(fields.get("same_as", name) not in axes for name, fields in inherited_axes.items() if "same_as" in fields):
        return None
    # A default cannot be taken back.
    if (set(parent.get("defaults", {})) - set(document.get("defaults", {}))) & mentions(document):
        return None

    own = {key: value for key, value in document.items() if key not in (*WHOLE_ENTRIES, "axes", "variants")}
    for key in ("prefixes", "copied"):
        if {*document.get(key, [])} <= {*parent.get(key, [])} and (key == "prefixes" or not parent.get(key)):
            own.pop(key, None)
        else:
            own.setdefault(key, [])
    added = [variant for variant in variants if variant not in inherited_variants]
    if added or (inherited_variants and not variants):
        own["variants"] = added
    own["axes"] = {}
    for name, fields in axes.items():
        inherited = inherited_axes.get(name, {})
        changed = {field: value for field, value in fields.items() if inherited.get(field) != value}
        changed |= {field: False for field in inherited if field not in fields}
        if changed.get("default") is False and str(fields.get("config")) in document.get("defaults", {}):
            del changed["default"]
        if changed or name not in inherited_axes:
            own["axes"][name] = changed
    for key in WHOLE_ENTRIES:
        entries, inherited = document.get(key, {}), parent.get(key, {})
        own[key] = {name: entry for name, entry in entries.items() if entry != inherited.get(name)}
        if key in ("settings", "invariants"):
            own[key] |= {name: False for name in inherited if name not in entries}
    own["tensors"] |= dict.fromkeys(misleading_tensors(document, parent), False)

    # An inherited variant comes before this file, which would undo it.
    for variant in inherited_variants if variants else ():
        for key in ("tensors", "norms", "settings", "invariants", "axes"):
            if any(name in own[key] for pattern in variant.get(key, {}) for name in expanded(pattern)):
                return None
    return own


def misleading_tensors(document: Table, parent: Table) -> list[str]:
    """The parent's tensors that would overrule a norm of this map, or be tied to a tensor of another shape."""
    tensors, inherited = document.get("tensors", {}), parent.get("tensors", {})
    names = []
    for name, entry in inherited.items():
        if name in tensors:
            continue
        twin = tensors.get(entry.get("tied"))
        if name.rpartition(".")[0] in document.get("norms", {}) or (
            twin and (twin["axes"] != entry["axes"] or "tied" in twin)
        ):
            names.append(name)
    return names
