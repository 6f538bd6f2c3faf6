"""An axis map as plain data: reading a map, merging two maps, and expressing one map as an extension of another."""

import copy
import itertools
import re
import tomllib
from pathlib import Path
from typing import Any

Table = dict[str, Any]

# In these tables, an extension replaces an entry entirely. Axes and components are merged field by field.
WHOLE_ENTRIES = ("aliases", "defaults", "tensors", "norms", "settings", "invariants")
SHIPPED = Path(__file__).resolve().parents[2] / "src/axis_map/shipped"
CHOICES = re.compile(r"\{([^{}]*,[^{}]*)\}")


def expanded(name: str) -> list[str]:
    """Expands the choices in a name: `a.{b,c}` becomes `a.b` and `a.c`."""
    parts = CHOICES.split(name)
    options = [part.split(",") if position % 2 else [part] for position, part in enumerate(parts)]
    return ["".join(choice) for choice in itertools.product(*options)]


def merge(document: Table, extension: Table) -> None:
    """Merges `extension` into `document` as the command does, except that variants are collected and not applied."""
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
                for field in [field for field, field_value in axis.items() if field_value is False]:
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
    """The variant with the condition `when`. It is added to the document if it does not exist yet."""
    variants: list[Table] = document.setdefault("variants", [])
    if not any(variant["when"] == when for variant in variants):
        variants.append({"when": when})
    return next(variant for variant in variants if variant["when"] == when)


def resolved(name: str, folders: list[Path]) -> Table:
    """Reads a map from the first folder that has it, and merges it over the maps that it extends.

    The extra key `depth` is the length of its longest chain of parents.
    """
    path = next(path for folder in folders if (path := folder / f"{name}.toml").exists())
    contents = tomllib.loads(path.read_text())
    parents = contents.pop("extends", [])
    document: Table = {}
    depth = 0
    for parent in [parents] if isinstance(parents, str) else parents:
        merge(document, resolved(parent, folders))
        depth = max(depth, document["depth"] + 1)
    merge(document, contents)
    document["depth"] = depth
    return document


def mentions(document: Table) -> set[str]:
    """Every word in a map's axes, settings, invariants and variants. This includes all config keys that they use."""
    return set(
        re.findall(r"\w+", repr({key: document.get(key) for key in ("axes", "settings", "invariants", "variants")}))
    )


def difference(document: Table, parent: Table) -> Table | None:
    """The map that, by extending `parent`, becomes `document`. Returns None if no such map exists."""
    axes, inherited_axes = document.get("axes", {}), parent.get("axes", {})
    variants, inherited_variants = document.get("variants", []), parent.get("variants", [])
    if parent.get("aliases", {}).keys() & document.get("aliases", {}).values():
        return None
    if parent.get("components") or (variants and any(variant not in variants for variant in inherited_variants)):
        return None
    # An extra inherited axis is harmless only if it has no config key: an axis of buffers, or a `same_as` of an axis
    # that the document has.
    if any(name not in axes and "config" in fields for name, fields in inherited_axes.items()):
        return None
    if any(fields.get("same_as", name) not in axes for name, fields in inherited_axes.items() if "same_as" in fields):
        return None
    # An extension cannot remove an inherited default.
    if (set(parent.get("defaults", {})) - set(document.get("defaults", {}))) & mentions(document):
        return None

    extension = {key: value for key, value in document.items() if key not in (*WHOLE_ENTRIES, "axes", "variants")}
    for key in ("prefixes", "copied"):
        if {*document.get(key, [])} <= {*parent.get(key, [])} and (key == "prefixes" or not parent.get(key)):
            extension.pop(key, None)
        else:
            extension.setdefault(key, [])
    added = [variant for variant in variants if variant not in inherited_variants]
    if added or (inherited_variants and not variants):
        extension["variants"] = added
    extension["axes"] = {}
    for name, fields in axes.items():
        inherited = inherited_axes.get(name, {})
        changed = {field: value for field, value in fields.items() if inherited.get(field) != value}
        changed |= {field: False for field in inherited if field not in fields}
        if changed.get("default") is False and str(fields.get("config")) in document.get("defaults", {}):
            del changed["default"]
        if changed or name not in inherited_axes:
            extension["axes"][name] = changed
    for key in WHOLE_ENTRIES:
        entries, inherited = document.get(key, {}), parent.get(key, {})
        extension[key] = {name: entry for name, entry in entries.items() if entry != inherited.get(name)}
        if key in ("settings", "invariants"):
            extension[key] |= {name: False for name in inherited if name not in entries}
    extension["tensors"] |= dict.fromkeys(misleading_tensors(document, parent), False)

    # An inherited variant is applied before the extension, so the extension must not overwrite any of its entries.
    for variant in inherited_variants if variants else ():
        for key in ("tensors", "norms", "settings", "invariants", "axes"):
            if any(name in extension[key] for pattern in variant.get(key, {}) for name in expanded(pattern)):
                return None
    return extension


def misleading_tensors(document: Table, parent: Table) -> list[str]:
    """The parent's tensors that would override a norm of this map, or be tied to a tensor of a different shape."""
    tensors, inherited = document.get("tensors", {}), parent.get("tensors", {})
    names = []
    for name, entry in inherited.items():
        if name in tensors:
            continue
        tied_to = tensors.get(entry.get("tied"))
        if name.rpartition(".")[0] in document.get("norms", {}) or (
            tied_to and (tied_to["axes"] != entry["axes"] or "tied" in tied_to)
        ):
            names.append(name)
    return names
