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
    """The result of a command that writes a checkpoint. `refusal` is its error message, or None if it succeeded."""

    refusal: str | None
    warnings: list[str]


@dataclass(frozen=True)
class Command:
    """The axtree executable, the map to use, and an optional folder of maps that override the built-in ones."""

    executable: str
    # Always passed as `--map`. Otherwise the command would pick a map itself, and carry on without it if it did not
    # fit.
    model_type: str
    maps: Path | None

    def run(self, *arguments: str | Path) -> "subprocess.CompletedProcess[str]":
        """Runs the command. Exit code 1 is a refusal, which the caller handles. Any other failure raises an error."""
        environment = os.environ | ({"AXTREE_MAPS": str(self.maps)} if self.maps else {})
        process = subprocess.run(
            [self.executable, *arguments, "--map", self.model_type],
            capture_output=True,
            text=True,
            env=environment,
            check=False,
        )
        if process.returncode not in (0, 1):
            raise RuntimeError(
                f"axtree {' '.join(map(str, arguments))} exited with code {process.returncode}: {process.stderr}"
            )
        return process

    def inspect(self, source: Path) -> Table:
        process = self.run("inspect", source, "--json")
        if process.returncode:
            raise ValueError(process.stderr.strip())
        report: Table = json.loads(process.stdout)
        return report

    def sizes(self, source: Path) -> dict[str, int]:
        return {axis["name"]: axis["size"] for axis in self.inspect(source)["axes"]}

    def write(self, action: str, source: Path, output: Path, arguments: list[str]) -> Reply:
        """Runs a subcommand that writes a checkpoint to `output`, after deleting any earlier output."""
        shutil.rmtree(output, ignore_errors=True)
        ended = self.run(action, source, "-o", output, *arguments)
        lines = (ended.stdout + ended.stderr).splitlines()
        warnings = [line.removeprefix("warning: ") for line in lines if line.startswith("warning")]
        return Reply(ended.stderr.strip().removeprefix("error: ") if ended.returncode else None, warnings)
