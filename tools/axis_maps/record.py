"""The record of what each shipped map was proved to do, which a later proof must match."""

from pathlib import Path

from .prove import ADD_TOKENS, KEPT, REFUSED, WARNED, Outcome

PATH = Path(__file__).parent / "proved.tsv"
COLUMNS = ("vocab", ADD_TOKENS, "layer", "mlp", "position", "label", "head", "expert", "embed")
ABSENT, WRONG, UNPROVED = "-", "WRONG", "no map"

Row = list[str]


def row(outcomes: list[Outcome]) -> Row:
    """For each request, its verdict on the first variant that has the axis, or that some variant went wrong."""
    cells = []
    for request in COLUMNS:
        own = [outcome for outcome in outcomes if outcome.request == request]
        cells.append(WRONG if any(outcome.is_wrong for outcome in own) else own[0].verdict if own else ABSENT)
    return cells


def read() -> dict[str, Row]:
    lines = [line.split("\t") for line in PATH.read_text().splitlines()[1:]]
    return {name: cells for name, *cells in lines}


def write(rows: dict[str, Row]) -> None:
    lines = [("model_type", *COLUMNS), *((name, *cells) for name, cells in sorted(rows.items()))]
    PATH.write_text("".join("\t".join(line) + "\n" for line in lines))


def differences(recorded: Row, found: Row) -> list[str]:
    cells = zip(COLUMNS, recorded, found, strict=True)
    return [f"`{request}` is {new}, and {PATH.name} says {old}" for request, old, new in cells if old != new]


def summary(rows: dict[str, Row]) -> str:
    """A Markdown table of how many types got each verdict."""
    verdicts = (KEPT, WARNED, REFUSED, ABSENT, UNPROVED, WRONG)
    lines = [["", *verdicts], ["---"] * (len(verdicts) + 1)]
    for place, request in enumerate(COLUMNS):
        lines.append(
            [f"`{request}`", *(str(sum(own[place] == verdict for own in rows.values())) for verdict in verdicts)]
        )
    main = [[own[COLUMNS.index(request)] for request in ("vocab", "layer", "mlp")] for own in rows.values()]
    grown, kept = (sum({*own} <= allowed for own in main) for allowed in ({KEPT, WARNED}, {KEPT}))
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return f"{table}\nOf {len(rows)} types, {grown} grow `vocab`, `layer` and `mlp`, and {kept} keep their outputs on all three."
