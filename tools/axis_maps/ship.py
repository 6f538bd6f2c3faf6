"""Writing a derived map to a folder, and revising it until it passes its proof."""

from pathlib import Path

from .catalog import PARENTS
from .command import Command
from .demote import demote
from .derive import corrected
from .document import SHIPPED, Table, resolved
from .prove import Outcome, prove
from .render import render
from .subject import Subject

MAX_ROUNDS = 3


def write(model_type: str, document: Table, folder: Path) -> None:
    """Writes the map to `folder`, as an extension of an earlier parent if that is shorter."""
    earlier = PARENTS[: PARENTS.index(model_type)] if model_type in PARENTS else PARENTS
    present = [name for name in earlier if any((location / f"{name}.toml").exists() for location in (folder, SHIPPED))]
    text = render(document, {name: resolved(name, [folder, SHIPPED]) for name in present})
    (folder / f"{model_type}.toml").write_text(text)


def ship(subject: Subject, derived: Table, executable: str, folder: Path) -> tuple[Table, list[Outcome]]:
    """Writes and proves the map, and repeats with failed claims withdrawn. Returns the final map and its outcomes."""
    document = corrected(subject, derived)
    for rounds_left in reversed(range(MAX_ROUNDS)):
        write(subject.model_type, document, folder)
        outcomes = prove(subject, Command(executable, subject.model_type, folder), stop_early=rounds_left > 0)
        if not rounds_left or not demote(document, subject, outcomes):
            break
    return document, outcomes
