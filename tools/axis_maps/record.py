"""Reading and writing proved.tsv, which records the verdicts of each built-in map. Later proofs must match it."""

from pathlib import Path

from .prove import ADD_TOKENS, KEPT, REFUSED, WARNED, Outcome

PATH = Path(__file__).parent / "proved.tsv"
COLUMNS = ("vocab", ADD_TOKENS, "layer", "mlp", "position", "label", "head", "expert", "embed")
ABSENT, WRONG, UNPROVED = "-", "WRONG", "no map"

Row = list[str]


def row(outcomes: list[Outcome]) -> Row:
    """One cell per request: `WRONG` if any variant went wrong, or else the verdict of the first that has the axis."""
    cells = []
    for request in COLUMNS:
        matching = [outcome for outcome in outcomes if outcome.request == request]
        if any(outcome.is_wrong for outcome in matching):
            cells.append(WRONG)
        else:
            cells.append(matching[0].verdict if matching else ABSENT)
    return cells


def read() -> dict[str, Row]:
    lines = [line.split("\t") for line in PATH.read_text().splitlines()[1:]]
    return {name: cells for name, *cells in lines}


def write(rows: dict[str, Row]) -> None:
    lines = [("model_type", *COLUMNS), *((name, *cells) for name, cells in sorted(rows.items()))]
    PATH.write_text("".join("\t".join(line) + "\n" for line in lines))


def differences(recorded: Row, proved: Row) -> list[str]:
    cells = zip(COLUMNS, recorded, proved, strict=True)
    return [f"`{request}` is now `{new}`, but {PATH.name} records `{old}`" for request, old, new in cells if old != new]


def summary(rows: dict[str, Row]) -> str:
    """A Markdown table of how many types got each verdict."""
    verdicts = (KEPT, WARNED, REFUSED, ABSENT, UNPROVED, WRONG)
    lines = [["", *verdicts], ["---"] * (len(verdicts) + 1)]
    for column, request in enumerate(COLUMNS):
        lines.append(
            [f"`{request}`", *(str(sum(cells[column] == verdict for cells in rows.values())) for verdict in verdicts)]
        )
    core_verdicts = [
        [cells[COLUMNS.index(request)] for request in ("vocab", "layer", "mlp")] for cells in rows.values()
    ]
    grown, kept = (sum({*cells} <= allowed for cells in core_verdicts) for allowed in ({KEPT, WARNED}, {KEPT}))
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return f"{table}\nOf {len(rows)} types, {grown} grow `vocab`, `layer` and `mlp`, and {kept} keep their outputs on all three."
