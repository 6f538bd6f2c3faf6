"""Writing a map as compact TOML."""

import json
import re
from typing import Any

from .document import Table, difference

TABLES = ("axes", "tensors", "norms", "settings", "invariants")
WIDTH = 120
# The longest chain of parents that a map may have, unless a correction names its parent.
MAX_DEPTH = 3


def key_text(key: str) -> str:
    return key if re.fullmatch(r"[\w-]+", key) else json.dumps(key)


def value_text(value: Any) -> str:
    if isinstance(value, dict):
        fields = ", ".join(f"{key_text(key)} = {value_text(item)}" for key, item in value.items())
        return f"{{ {fields} }}" if fields else "{}"
    if isinstance(value, list):
        return f"[{', '.join(map(value_text, value))}]"
    return json.dumps(value)


def joined(names: list[str]) -> str:
    """Combines names that differ in one segment into one name with choices: `a.b` and `a.c` become `a.{b,c}`."""
    columns = zip(*(name.split(".") for name in names), strict=True)
    return ".".join(column[0] if len(set(column)) == 1 else joined_segment(list(column)) for column in columns)


def joined_segment(segments: list[str]) -> str:
    """Combines segments, keeping their common ending outside the braces: `q_proj` and `k_proj` become `{q,k}_proj`."""
    words = [segment.split("_") for segment in segments]
    ending: list[str] = []
    while all(len(segment_words) > 1 and segment_words[-1] == words[0][-1] for segment_words in words):
        ending.insert(0, words[0][-1])
        words = [segment_words[:-1] for segment_words in words]
    return "_".join(["{" + ",".join("_".join(segment_words) for segment_words in words) + "}", *ending])


def folded(entries: Table) -> Table:
    """Combines equal entries whose names differ only in one of their last two segments."""
    for index in (-2, -1):
        groups: dict[tuple[str, ...], list[str]] = {}
        for name, entry in entries.items():
            segments = name.split(".")
            if len(segments) >= -index and "{" not in segments[index]:
                segments[index] = "*"
            groups.setdefault((value_text(entry), *segments), []).append(name)
        entries = {joined(names): entries[names[0]] for names in groups.values()}
    return entries


def lines(document: Table, path: str = "") -> list[str]:
    """The TOML lines of a map. `path` is the prefix of the table headers inside a variant or component."""
    tables = [key for key in TABLES if document.get(key)]
    out = []
    for key, value in document.items():
        if key in (*TABLES, "components", "note") or value == {} or (key == "variants" and value):
            continue
        line = f"{key} = {value_text(value)}"
        if isinstance(value, dict) and len(line) > WIDTH:
            tables.insert(0, key)
        else:
            out.append(line)
    for key in tables:
        entries = folded(document[key]) if key in ("tensors", "norms") else document[key]
        out += ["", f"[{path}{key}]"]
        for name, entry in entries.items():
            plain = entry["axes"] if key == "tensors" and entry and list(entry) == ["axes"] else entry
            out.append(f"{json.dumps(name) if key in ('tensors', 'norms') else key_text(name)} = {value_text(plain)}")
    for variant in document.get("variants", []):
        out += ["", f"[[{path}variants]]", *lines(variant, f"{path}variants.")]
    for name, component in document.get("components", {}).items():
        out += ["", f"[{path}components.{name}]", *lines(component, f"{path}components.{name}.")]
    return out


def shortest(document: Table, parents: dict[str, Table]) -> Table:
    """The map as an extension of the parent that makes it shortest, or unchanged if no parent saves enough."""
    if "model_type" in document:
        return document
    if name := document.get("extends"):
        if (extension := difference(document, parents[name])) is None:
            raise ValueError(
                f"the map cannot extend `{name}`, which has an axis, a variant or a default that this map lacks; "
                "change `extends` in the corrections"
            )
        return extension
    best, lowest_cost = document, 0.8 * len("".join(lines(document)))
    for name, parent in parents.items():
        extension = difference(document, parent) if parent["depth"] < MAX_DEPTH else None
        if extension is None:
            continue
        # Penalize unused inherited entries and long chains of parents, since both mislead a reader.
        unused = sum(len(set(parent.get(key, {})) - set(document.get(key, {}))) for key in ("tensors", "norms"))
        cost = len("".join(lines(extension))) + 12 * unused + 30 * parent["depth"]
        if cost < lowest_cost:
            best, lowest_cost = {"extends": name, **extension}, cost
    return best


def render(document: Table, parents: dict[str, Table]) -> str:
    """The text of a map's file. `parents` are the resolved maps that it may extend."""
    components = {name: shortest(component, parents) for name, component in document.get("components", {}).items()}
    document = shortest(document, parents) | {"components": components}
    note = [f"# {line}".rstrip() for line in document.get("note", "").strip().splitlines()]
    return "\n".join([*note, "format = 2", *lines(document)]) + "\n"
