"""Running the axtree command."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from .document import Table


@dataclass(frozen=True)
class Reply:
    refusal: str | None
    warnings: list[str]


@dataclass(frozen=True)
class Command:
    """The executable, the map to use, and a folder of maps that win over the built-in ones."""

    executable: str
    # The map is always named, since the command does without one that it picked itself and that does not fit.
    model_type: str
    maps: Path | None

    def run(self, *arguments: str | Path) -> "subprocess.CompletedProcess[str]":
        environment = os.environ | ({"AXTREE_MAPS": str(self.maps)} if self.maps else {})
        ended = subprocess.run(
            [self.executable, *arguments, "--map", self.model_type],
            capture_output=True,
            text=True,
            env=environment,
            check=False,
        )
        if ended.returncode not in (0, 1):
            raise RuntimeError(f"axtree {' '.join(map(str, arguments))} ended with {ended.returncode}: {ended.stderr}")
        return ended

    def inspect(self, source: Path) -> Table:
        ended = self.run("inspect", source, "--json")
        if ended.returncode:
            raise ValueError(ended.stderr.strip())
        report: Table = json.loads(ended.stdout)
        return report

    def sizes(self, source: Path) -> dict[str, int]:
        return {axis["name"]: axis["size"] for axis in self.inspect(source)["axes"]}

    def write(self, action: str, source: Path, output: Path, arguments: list[str]) -> Reply:
        shutil.rmtree(output, ignore_errors=True)
        ended = self.run(action, source, "-o", output, *arguments)
        lines = (ended.stdout + ended.stderr).splitlines()
        warnings = [line.removeprefix("warning: ") for line in lines if line.startswith("warning")]
        return Reply(ended.stderr.strip().removeprefix("error: ") if ended.returncode else None, warnings)
