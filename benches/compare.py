"""Runs the peers and axtree in turn on the same work, checks that their results agree, and prints the time ratios.

Start it with `benches/run [AREA]...`. A peer is another library that does the same work. An area is a file in
`benches/peers` that defines a function `rows`.
"""

import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from peers.harness import Row, show

HERE = Path(__file__).parent
AREAS = sorted(path.stem for path in (HERE / "peers").glob("*.py") if "\ndef rows(" in path.read_text())


def run_area(area: str) -> None:
    with tempfile.TemporaryDirectory() as results:
        os.environ["AXTREE_BENCH_RESULTS"] = results
        row: Row
        for row in importlib.import_module(f"peers.{area}").rows():
            ours, theirs = show(row.ours, row.unit), show(row.theirs, row.unit)
            print(f"| {row.work} | {ours} | {row.peer} | {theirs} | {row.theirs / row.ours:.2f} |", flush=True)


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["--one"]:
        return run_area(arguments[1])
    if unknown := set(arguments) - set(AREAS):
        sys.exit(f"no area {', '.join(sorted(unknown))}; there are {', '.join(AREAS)}")
    print("| work | axtree | peer | peer's | peer's / ours |\n|---|---|---|---|---|", flush=True)
    # Each area runs in its own process, so that one peer's threads and memory are released before the next starts.
    for area in arguments or AREAS:
        subprocess.run([sys.executable, __file__, "--one", area], check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
