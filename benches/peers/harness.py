"""Helpers for all benchmark areas: timing a peer, timing axtree, and comparing results."""

import functools
import json
import os
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).parents[2]
SECONDS = {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0}


@dataclass
class Row:
    """One comparison between axtree and a peer. Lower values are better."""

    work: str
    ours: float
    peer: str
    theirs: float
    unit: str = "s"


def show(value: float, unit: str) -> str:
    if unit == "s":
        unit = next((name for name in ("s", "ms") if value >= SECONDS[name]), "µs")
        value /= SECONDS[unit]
    return f"{value:.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def median_time(work: Callable[[], object], runs: int = 10, at_least: float = 0.5) -> float:
    """Times `work`, which must wait for its results, after one run to warm up."""
    work()
    times: list[float] = []
    while len(times) < runs or sum(times) < at_least:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@functools.cache
def bench_binary() -> str:
    command = ["cargo", "bench", "--quiet", "--bench", "speed", "--no-run", "--message-format", "json"]
    lines = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    messages = map(json.loads, lines)
    return str(next(m["executable"] for m in messages if m.get("executable") and m["target"]["name"] == "speed"))


def ours(path: str) -> float:
    """The median time of one divan benchmark, such as `trees::flatten::32`."""
    command = [bench_binary(), "--bench", "--color", "never", "--exact", f"speed::{path}"]
    run = subprocess.run(command, check=False, cwd=ROOT, capture_output=True, text=True)
    table = run.stdout
    # The columns are fastest, slowest, median and mean.
    times = re.findall(r"([\d.]+) (ns|µs|ms|s|m)\b", table)
    if run.returncode != 0 or len(times) != 4:
        raise RuntimeError(f"expected one result for {path}:\n{table}{run.stderr}")
    return float(times[2][0]) * SECONDS[times[2][1]]


def check(name: str, arrays: Iterable[Any], rtol: float = 1e-5, atol: float = 1e-5) -> None:
    """Fails unless the leaves that our benchmark recorded as `name` are close to the peer's `arrays`."""
    path = Path(os.environ["AXTREE_BENCH_RESULTS"]) / name
    theirs = np.concatenate([np.asarray(array, dtype=np.float32).ravel() for array in arrays])
    np.testing.assert_allclose(np.fromfile(path, dtype=np.float32), theirs, rtol=rtol, atol=atol, err_msg=name)
    path.unlink()
