"""Times the `axtree resize` process against a plain copy, a NumPy script and transformers, and on a 4 GB checkpoint."""

import json
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from safetensors import safe_open

from peers.harness import ROOT, Row

AXTREE = ROOT / "target" / "release" / "axtree"
MODEL = "openai-community/gpt2"

# Each script takes the source and output folders as arguments, and ends with a sync, as axtree does.
COPY = 'cp -rL "$0" "$1" && sync "$1"/* "$1"'
NUMPY = """
import json, os, pathlib, shutil, sys
import numpy as np
from safetensors.numpy import load_file, save_file
source, out = map(pathlib.Path, sys.argv[1:])
shutil.copytree(source, out, ignore=shutil.ignore_patterns("*.safetensors"))
tensors = load_file(source / "model.safetensors")
table = tensors["wte.weight"]
tensors["wte.weight"] = np.concatenate([table, np.tile(table.mean(0), (50304 - len(table), 1))])
save_file(tensors, out / "model.safetensors", {"format": "pt"})
(out / "config.json").write_text(json.dumps({**json.loads((source / "config.json").read_text()), "vocab_size": 50304}))
for path in [*out.iterdir(), out]:
    os.fsync(os.open(path, os.O_RDONLY))
"""
TRANSFORMERS = """
import os, pathlib, sys
import transformers
source, out = map(pathlib.Path, sys.argv[1:])
model = transformers.AutoModelForCausalLM.from_pretrained(source)
model.resize_token_embeddings(50304)
model.save_pretrained(out)
transformers.AutoTokenizer.from_pretrained(source).save_pretrained(out)
for path in [*out.iterdir(), out]:
    os.fsync(os.open(path, os.O_RDONLY))
"""
# A child's peak memory includes that of the process that started it, so commands are started from this small launcher.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""

Command = Sequence[str | Path]


def measure(commands: dict[Path, Command], runs: int) -> list[tuple[float, float]]:
    """The median seconds and peak MiB of each command, keyed by its output. Commands alternate, after a warm-up."""
    results: dict[Path, list[list[float]]] = {out: [] for out in commands}
    for _ in range(runs + 1):
        for out, command in commands.items():
            shutil.rmtree(out, ignore_errors=True)
            subprocess.run(["sync", "--file-system", out.parent], check=True)
            printed = subprocess.check_output([sys.executable, "-S", "-c", LAUNCHER, *command])
            results[out].append([float(number) for number in printed.split()])
    return [(statistics.median(run[0] for run in own[1:]), max(run[1] for run in own)) for own in results.values()]


def tensor(folder: Path, name: str) -> Any:
    with safe_open(folder / "model.safetensors", "numpy") as file:
        return file.get_tensor(name)


def gpt2(scratch: Path) -> Iterator[Row]:
    # Use a separate folder, since the hub cache may hold more of the model's files than these.
    source = scratch / "gpt2"
    needed = [
        "model.safetensors",
        "config.json",
        "generation_config.json",
        "tokenizer*.json",
        "vocab.json",
        "merges.txt",
    ]
    cached = Path(snapshot_download(MODEL, allow_patterns=needed))
    source.mkdir()
    for path in (path for pattern in needed for path in cached.glob(pattern)):
        shutil.copyfile(path, source / path.name)

    ours, copy, numpy, transformers = (scratch / name for name in ("axtree", "copy", "numpy", "transformers"))
    commands: dict[Path, Command] = {
        ours: [AXTREE, "resize", source, "--axis", "vocab=50304", "-o", ours],
        copy: ["sh", "-c", COPY, source, copy],
        numpy: [sys.executable, "-c", NUMPY, source, numpy],
    }
    (our_time, our_peak), *peers = measure(commands, runs=9)
    peers += measure({transformers: [sys.executable, "-c", TRANSFORMERS, source, transformers]}, runs=2)
    table = tensor(ours, "wte.weight")
    np.testing.assert_allclose(table[-1], tensor(source, "wte.weight").mean(0, dtype=np.float64), atol=1e-6)
    # NumPy adds the rows one by one in f32, and so is further from the true mean.
    np.testing.assert_allclose(table, tensor(numpy, "wte.weight"), atol=1e-4)
    # transformers adds a little noise to the mean.
    np.testing.assert_allclose(table, tensor(transformers, "transformer.wte.weight"), atol=1e-3)
    for peer, (seconds, peak) in zip(["`cp` and `sync`", "a NumPy script", "transformers"], peers, strict=True):
        yield Row("`axtree resize` of gpt2", our_time, peer, seconds)
        if not peer.startswith("`cp`"):
            yield Row("the same, peak memory", our_peak, peer, peak, "MiB")


def one_tensor(folder: Path, gigabytes: int) -> int:
    """Writes a model that consists of one embedding table, and returns its number of rows."""
    width = 4096
    block = np.random.default_rng(0).standard_normal((10**9 // (4 * width) // 16, width), dtype=np.float32)
    blocks = 16 * gigabytes
    entry = {"dtype": "F32", "shape": [blocks * len(block), width], "data_offsets": [0, blocks * block.nbytes]}
    header = json.dumps({"wte.weight": entry}).encode()
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2", "vocab_size": blocks * len(block)}))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for _ in range(blocks):
            block.tofile(file)
    np.save(folder / "mean.npy", block.mean(0, dtype=np.float64))
    return blocks * len(block)


def large(scratch: Path) -> Iterator[Row]:
    times = {}
    for gigabytes in (1, 4):
        source, ours, copy = scratch / "table", scratch / "axtree", scratch / "copy"
        rows = one_tensor(source, gigabytes)
        resize: Command = [AXTREE, "resize", source, "-o", ours, "--axis=vocab=+64"]
        (times[gigabytes], peak), (limit, _) = measure({ours: resize, copy: ["sh", "-c", COPY, source, copy]}, runs=3)
        with safe_open(ours / "model.safetensors", "numpy") as file:
            np.testing.assert_allclose(file.get_slice("wte.weight")[rows + 63], np.load(source / "mean.npy"), atol=1e-5)
        yield Row(f"`axtree resize` of one tensor of {gigabytes} GB", times[gigabytes], "`cp` and `sync`", limit)
        yield Row("the same, peak memory", peak, "the bound", 400, "MiB")
        [(_, peak)] = measure({ours: [*resize, "--axis=embed=+64", "--fill=normal"]}, runs=1)
        yield Row("both its axes, with noise, peak memory", peak, "the bound", 400, "MiB")
        for folder in (source, ours, copy):
            shutil.rmtree(folder)
    yield Row("`axtree resize` of 4 GB", times[4], "4 times that of 1 GB", 4 * times[1])


def rows() -> Iterator[Row]:
    for measurement in (gpt2, large):
        # The system's temporary folder may be in memory, where a sync costs nothing.
        with tempfile.TemporaryDirectory(dir=ROOT / "target") as scratch:
            yield from measurement(Path(scratch))
