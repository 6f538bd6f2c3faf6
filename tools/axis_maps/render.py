"""Writing a map as short TOML."""

import json
import re
from typing import Any

from .document import Table, difference

TABLES = ("axes", "tensors", "norms", "settings", "invariants")
WIDTH = 120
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
    """One name with choices, for names that differ in one segment."""
    columns = zip(*(name.split(".") for name in names), strict=True)
    return ".".join(column[0] if len(set(column)) == 1 else joined_segment(list(column)) for column in columns)


def joined_segment(segments: list[str]) -> str:
    words = [segment.split("_") for segment in segments]
    ending: list[str] = []
    while all(len(own) > 1 and own[-1] == words[0][-1] for own in words):
        ending.insert(0, words[0][-1])
        words = [own[:-1] for own in words]
    return "_".join(["{" + ",".join("_".join(own) for own in words) + "}", *ending])


def folded(entries: Table) -> Table:
    """Equal entries whose names differ in one of the last two segments become one."""
    for place in (-2, -1):
        groups: dict[tuple[str, ...], list[str]] = {}
        for name, entry in entries.items():
            segments = name.split(".")
            if len(segments) >= -place and "{" not in segments[place]:
                segments[place] = "*"
            groups.setdefault((value_text(entry), *segments), []).append(name)
        entries = {joined(names): entries[names[0]] for names in groups.values()}
    return entries


def lines(document: Table, path: str = "") -> list[str]:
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
    """The map as an extension of the parent that leaves least to say, if any helps."""
    if "model_type" in document:
        return document
    if name := document.get("extends"):
        if (own := difference(document, parents[name])) is None:
            raise ValueError(f"the map cannot extend `{name}`, which has an axis, a variant or a default that it lacks")
        return own
    best, least = document, 0.8 * len("".join(lines(document)))
    for name, parent in parents.items():
        own = difference(document, parent) if parent["depth"] < MAX_DEPTH else None
        if own is None:
            continue
        # What is inherited and not needed misleads a reader, and so does a long chain.
        unused = sum(len(set(parent.get(key, {})) - set(document.get(key, {}))) for key in ("tensors", "norms"))
        cost = len("".join(lines(own))) + 12 * unused + 30 * parent["depth"]
        if cost < least:
            best, least = {"extends": name, **own}, cost
    return best


def render(document: Table, parents: dict[str, Table]) -> str:
    components = {name: shortest(own, parents) for name, own in document.get("components", {}).items()}
    document = shortest(document, parents) | {"components": components}
    note = [f"# {line}".rstrip() for line in document.get("note", "").strip().splitlines()]
    return "\n".join([*note, "format = 2", *lines(document)]) + "\n"
