"""From a model type to a proved map in a folder."""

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
    earlier = PARENTS[: PARENTS.index(model_type)] if model_type in PARENTS else PARENTS
    present = [name for name in earlier if any((own / f"{name}.toml").exists() for own in (folder, SHIPPED))]
    text = render(document, {name: resolved(name, [folder, SHIPPED]) for name in present})
    (folder / f"{model_type}.toml").write_text(text)


def ship(subject: Subject, derived: Table, executable: str, folder: Path) -> tuple[Table, list[Outcome]]:
    """Writes the map and proves it, and again with whatever went wrong taken back. Gives the last of both."""
    document = corrected(subject, derived)
    for rounds_left in reversed(range(MAX_ROUNDS)):
        write(subject.model_type, document, folder)
        outcomes = prove(subject, Command(executable, subject.model_type, folder), stop_early=rounds_left > 0)
        if not rounds_left or not demote(document, subject, outcomes):
            break
    return document, outcomes
