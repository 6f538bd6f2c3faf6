"""Runs axtree, JAX and PyTorch in turn on one GPU, checks that they agree, and prints their times.

It downloads nothing: the model has random weights. The active Python needs JAX, safetensors, PyTorch and transformers.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from peers.accelerator.task import FULL, SMALL, Sizes, Task
from peers.harness import ROOT, bench_binary, show


@dataclass(frozen=True)
class Side:
    label: str
    # Either `axtree`, or the name of the peer's module.
    program: str
    variant: str = "usual"


@dataclass
class Work:
    title: str
    # The first side is axtree, and the results of the others are compared with its results.
    sides: list[Side]
    # The largest allowed norm of the difference from axtree's result, relative to the norm of that result.
    tolerance: float
    needs_model: bool = False


OURS, JAX, TORCH = Side("axtree", "axtree"), Side("JAX", "with_jax"), Side("PyTorch", "with_torch")
# The JSON report of each run, by (work, program, variant).
Reports = dict[tuple[str, str, str], Any]


def works(sizes: Sizes, compiles_torch: bool) -> dict[str, Work]:
    models = [JAX, Side("transformers", "with_torch")]
    models += [Side("transformers, compiled", "with_torch", "compiled")] if compiles_torch else []
    trainers = [OURS, Side("axtree, whole logits", "axtree", "whole-logits"), *models]
    loaders = [OURS, Side("safetensors for JAX", "with_jax"), Side("safetensors for PyTorch", "with_torch")]
    short, long = (f"causal attention and its gradient, {length} positions" for length in sizes.attention_lengths)
    mebibytes, plain = sizes.transfer_bytes // 2**20, [OURS, JAX, TORCH]
    return {
        "train": Work(f"training step, {sizes.batch} × {sizes.positions} tokens", trainers, 0.05, needs_model=True),
        "attention": Work(short, plain, 0.03),
        "long-attention": Work(long, plain, 0.03),
        "decode": Work(f"decoding a token, cache of {sizes.prompt + sizes.steps}", [OURS, *models], 0.1, True),
        "load": Work("loading the model in bf16", loaders, 0, needs_model=True),
        "upload": Work(f"uploading {mebibytes} MiB", plain, 0),
        "download": Work(f"downloading {mebibytes} MiB", plain, 0),
    }


def measure(task: Task, chosen: dict[str, Work], speed: str, platform: str) -> Reports:
    """Runs the sides one at a time on the device. axtree runs first, since it writes some of the peers' inputs."""

    def jobs(program: str) -> list[list[str]]:
        return [[name, side.variant] for name in chosen for side in chosen[name].sides if side.program == program]

    folder = str(task.folder)
    commands = [[speed, "--accelerator", folder, *job] for job in jobs("axtree")]
    programs = ["axtree"] * len(commands) + ["with_jax", "with_torch"]
    for peer in programs[-2:]:
        words = [word for job in jobs(peer) for word in job]
        commands.append([sys.executable, "-m", f"peers.accelerator.{peer}", folder, *words])
    variables = {"AXTREE_PLATFORM": platform, "JAX_PLATFORMS": platform, "HF_HUB_OFFLINE": "1"}
    variables |= {"CUDA_VISIBLE_DEVICES": ""} if platform == "cpu" else {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9"}
    reports: Reports = {}
    for program, command in zip(programs, commands, strict=True):
        environment = os.environ | variables
        with subprocess.Popen(command, cwd=ROOT / "benches", env=environment, stdout=subprocess.PIPE, text=True) as run:
            for report in (json.loads(line) for line in run.stdout or [] if line.startswith("{")):
                reports[report["work"], program, report["variant"]] = report
                # Print each time at once, so that an interrupted run still shows its results.
                time = show(statistics.median(report["times"]), "s")
                print(f"{report['work']}, {program}, {report['variant']}: {time}", file=sys.stderr, flush=True)
    return reports


def fault(report: Any, ours: Any, work: Work, platform: str) -> str | None:
    """The reason why a side's time is not valid, or None if it is valid."""
    if report is None:
        return "failed; its error is above"
    if report["platform"] != platform:
        return f"ran on {report['platform']}, not on {platform}"
    if ours is None:
        return "has no result of axtree's to be compared with"
    for name, values in ours["results"].items():
        expected, found = np.array(values, np.float64), np.array(report["results"][name], np.float64)
        distance = np.linalg.norm(found - expected) / np.linalg.norm(expected)
        if not distance <= work.tolerance:
            return f"differs from axtree in the {name} by {distance:.3g}, and at most {work.tolerance} is allowed"
    return None


def print_table(chosen: dict[str, Work], reports: Reports, platform: str) -> list[str]:
    """Prints the times as a Markdown table, and returns a message for each side whose time is not valid."""
    faults = []
    print("| work | by | time | over axtree's |\n|---|---|---|---|")
    for name, work in chosen.items():
        ours = reports.get((name, OURS.program, OURS.variant))
        for side in work.sides:
            report, cells = reports.get((name, side.program, side.variant)), "failed | "
            if reason := fault(report, ours, work, platform):
                faults.append(f"{name}: {side.label} {reason}")
            elif report and ours:
                time = statistics.median(report["times"])
                cells = f"{show(time, 's')} | {time / statistics.median(ours['times']):.2f}"
            print(f"| {work.title if side == OURS else ''} | {side.label} | {cells} |")
    return faults


def main() -> None:
    names = list(works(FULL, True))
    parser = argparse.ArgumentParser(prog="python -m peers.accelerator", description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"some of {', '.join(names)}; by default, all")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to check the benchmark itself")
    parser.add_argument("--platform", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--speed", type=Path, help="the benchmarks' executable; by default, cargo builds it")
    arguments = parser.parse_args()
    if unknown := set(arguments.works) - set(names):
        parser.error(f"there is no work called {', '.join(sorted(unknown))}; choose from {', '.join(names)}")
    sizes = SMALL if arguments.small else FULL
    # On the CPU, `torch.compile` takes minutes even for a tiny model.
    available = works(sizes, compiles_torch=arguments.platform == "cuda")
    chosen = {name: available[name] for name in arguments.works or names}
    speed = str(arguments.speed.resolve()) if arguments.speed else bench_binary()
    with tempfile.TemporaryDirectory() as folder:
        task = Task.create(Path(folder), sizes)
        if any(work.needs_model for work in chosen.values()):
            task.write_model()
        reports = measure(task, chosen, speed, arguments.platform)
    if faults := print_table(chosen, reports, arguments.platform):
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
