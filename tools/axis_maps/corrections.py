"""The inputs that are not derived: conventions that many configs share, and corrections for single model types."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from .document import Table

HERE = Path(__file__).parent
CONVENTIONS: Table = tomllib.loads((HERE / "conventions.toml").read_text())
WIDTHS: Table = tomllib.loads((HERE / "widths.toml").read_text())


@dataclass(frozen=True)
class Correction:
    """One model type's table in corrections.toml. docs/deriving-maps.md explains each field."""

    extends: str | None = None
    classes: list[str] = field(default_factory=list)
    keys: Table = field(default_factory=dict)
    stacks: Table = field(default_factory=dict)
    config: Table = field(default_factory=dict)
    variants: list[Table] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)
    map: Table = field(default_factory=dict)


def read(extra: Path | None) -> dict[str, Correction]:
    """The corrections by model type, with `like` resolved. Tables in the file `extra` replace the built-in ones."""
    tables: Table = tomllib.loads((HERE / "corrections.toml").read_text())
    if extra:
        tables |= tomllib.loads(extra.read_text())
    return {name: Correction(**(tables.get(table.pop("like", None), {}) | table)) for name, table in tables.items()}
