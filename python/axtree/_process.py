"""Finding the `axtree` executable, running it, and reading its report."""

import json
import os
import signal
import subprocess
import sysconfig
import warnings
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from ._errors import AxtreeError, AxtreeWarning

StrPath = str | os.PathLike[str]


def _executable_candidates() -> Iterator[Path]:
    site_packages = Path(__file__).parent.parent
    # `pip install --target` puts scripts here, and records a path for them that is wrong.
    yield site_packages / "bin" / "axtree"
    for distribution in metadata.distributions(name="axtree", path=[str(site_packages)]):
        for file in distribution.files or []:
            if file.name == "axtree":
                yield Path(os.path.normpath(site_packages / file))
    # After `maturin develop`, this file is in the source tree and the executable is in the environment.
    yield Path(sysconfig.get_path("scripts")) / "axtree"


def executable() -> Path:
    """Returns the path of the `axtree` executable that was installed with this package. `PATH` is not consulted."""
    searched = []
    for candidate in _executable_candidates():
        if candidate.is_file():
            return candidate
        searched.append(str(candidate))
    raise FileNotFoundError(f"the axtree executable is not at {' or '.join(searched)}; reinstall axtree's wheel")


def environment() -> dict[str, str]:
    """The environment variables for the command: those of this process, and where this process sees XLA's plugin.

    The command finds a plugin in its own environment, but `sys.path` can combine several, as `uv run --with` does.
    """
    variables = dict(os.environ)
    try:
        plugin_folder = metadata.distribution("xla-cpu-pjrt").locate_file("xla_plugins/xla_cpu_pjrt")
    except metadata.PackageNotFoundError:
        return variables
    folders = [variables.get("AXTREE_PLUGIN_PATH"), str(plugin_folder)]
    variables["AXTREE_PLUGIN_PATH"] = os.pathsep.join(folder for folder in folders if folder)
    return variables


def _option_arguments(options: Mapping[str, object]) -> Iterator[str]:
    """Turns `{"dry_run": True, "field": ["a", "b"], "size": None}` into `--dry-run --field=a --field=b`."""
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        for item in value if isinstance(value, list) else [value]:
            if item is True:
                yield flag
            elif item is not None and item is not False:
                # With `=`, a value that starts with a hyphen is not taken for another option.
                yield f"{flag}={os.fsdecode(item) if isinstance(item, bytes | os.PathLike) else item}"


def _run_to_end(command: Sequence[StrPath], show_stderr: bool) -> subprocess.CompletedProcess[bytes]:
    """Runs `command`. If an exception such as KeyboardInterrupt ends the wait, the command is stopped first."""
    # Two interrupts make the command exit without removing its unfinished output. In a session of its own it does not
    # get the terminal's Ctrl-C, so it gets exactly one signal: the one sent below.
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=None if show_stderr else subprocess.PIPE,
        env=environment(),
        start_new_session=True,
    ) as child:
        try:
            stdout, stderr = child.communicate()
        except BaseException:
            try:
                # The group includes the pip that `axtree install` starts.
                if child.poll() is None:
                    os.killpg(child.pid, signal.SIGTERM)
                child.communicate()
            finally:
                # The command is still running only if a second interrupt ended that wait too.
                child.kill()
            raise
    return subprocess.CompletedProcess(command, child.returncode, stdout, stderr)


def _crash(finished: subprocess.CompletedProcess[bytes]) -> AxtreeError:
    """The error for a command that ended without saying why in JSON."""
    code = finished.returncode
    ending = f"was killed by signal {-code}" if code < 0 else f"exited with code {code} and printed no report"
    stderr = (finished.stderr or b"").decode(errors="replace").strip()
    return AxtreeError(f"axtree {ending}: {stderr}" if stderr else f"axtree {ending}", "crashed")


def run(subcommand: str, positionals: Sequence[StrPath], options: Mapping[str, object], verbose: bool = False) -> Any:
    """Runs a subcommand with `--json`, issues its warnings, and returns its report or raises its error.

    Call this directly from a public function, so that the warnings point at the line that called that function.
    """
    command: list[StrPath] = [executable(), subcommand, "--json", *_option_arguments(options), "--", *positionals]
    finished = _run_to_end(command, show_stderr=verbose)
    try:
        report = json.loads(finished.stdout)
    except ValueError:
        raise _crash(finished) from None

    for warning in report["warnings"]:
        warnings.warn(AxtreeWarning(warning["message"], warning["severity"], warning["certainty"]), stacklevel=3)
    if "error_kind" in report:
        keyword = report["remedy"] and report["remedy"].removeprefix("--").replace("-", "_")
        raise AxtreeError(report["error"], report["error_kind"], keyword, report)
    if finished.returncode != 0:
        raise _crash(finished)
    return report
