"""Times `axtree add-tokens` against loading, resizing and saving with transformers. Both run as separate processes."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors import safe_open
from tokenizers import Tokenizer

from peers.harness import ROOT, Row

MODEL, TOKENS, RUNS = "distilbert/distilgpt2", 1000, 3

WITH_TRANSFORMERS = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer

source, words, output = sys.argv[1:]
tokenizer, model = AutoTokenizer.from_pretrained(source), AutoModelForCausalLM.from_pretrained(source)
tokenizer.add_tokens(open(words).read().splitlines())
model.resize_token_embeddings(len(tokenizer))
tokenizer.save_pretrained(output)
model.save_pretrained(output)
"""


def measure(command: list[str | Path], output: Path) -> tuple[float, float]:
    """The median seconds and peak megabytes of a command, after a run that fills the hub's cache."""
    results = []
    for run in range(RUNS + 1):
        shutil.rmtree(output, ignore_errors=True)
        environment = os.environ | ({"HF_HUB_OFFLINE": "1"} if run else {})
        start = time.perf_counter()
        child = subprocess.Popen(
            [*command, output], env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(child.pid, 0)
        if status != 0:
            raise RuntimeError(f"{command} failed")
        results.append((time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6))
    seconds, megabytes = map(statistics.median, zip(*results[1:], strict=True))
    return seconds, megabytes


def result(folder: Path, text: str) -> tuple[list[int], np.ndarray]:
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    with safe_open(folder / "model.safetensors", "np") as weights:
        return ids, weights.get_tensor("transformer.wte.weight")


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        words, our_output, their_output = (Path(scratch) / name for name in ("words.txt", "ours", "theirs"))
        words.write_text("".join(f"<term_{index}>\n" for index in range(TOKENS)))
        ours = measure([ROOT / "target/release/axtree", "add-tokens", MODEL, "--from", words, "-o"], our_output)
        theirs = measure([sys.executable, "-c", WITH_TRANSFORMERS, MODEL, words], their_output)
        for mine, peers in zip(
            *(result(folder, words.read_text()) for folder in (our_output, their_output)), strict=True
        ):
            # transformers adds a little noise to the mean.
            np.testing.assert_allclose(mine, peers, rtol=0, atol=1e-3)
    work = f"add {TOKENS} tokens to distilgpt2"
    yield Row(work, ours[0], "transformers", theirs[0])
    yield Row(f"{work}, peak memory", ours[1], "transformers", theirs[1], "MB")
