"""GPT-2 beside the same model in Haliax, and its decoding beside transformers.

Memory is the peak of a process that does only that work, above what it held before the weights came.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from peers.harness import ROOT, Row, bench_binary, check, median_time

GPT2 = "openai-community/gpt2"


def figures(command: list[str], **variables: str) -> dict[str, float]:
    return dict(json.loads(subprocess.check_output(command, cwd=ROOT / "benches", env=os.environ | variables)))


def ours(work: str, **variables: str) -> dict[str, float]:
    return figures([bench_binary(), "--model", work], **variables)


def haliax(work: str, **variables: str) -> dict[str, float]:
    return figures([sys.executable, "-m", "peers.haliax_gpt2", work], **variables)


def distilgpt2(work: str, title: str) -> Iterator[Row]:
    our, their = ours(work), haliax(work)
    check(work, [np.load(Path(os.environ["AXTREE_BENCH_RESULTS"]) / f"{work}.npy")], rtol=1e-4, atol=1e-3)
    yield Row(f"distilgpt2, {title}", our["time"], "Haliax", their["time"])
    yield Row("its peak memory", our["memory"], "Haliax", their["memory"], "MiB")


def decode() -> Row:
    import torch
    import transformers

    our = ours("decode")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(GPT2, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    prompt = torch.arange(8)[None] * 389

    def run() -> Any:
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=64, do_sample=False)

    check("decode", [run()[0, 8:]], rtol=0, atol=0)
    return Row("GPT-2 decoding, a token", our["time"], "transformers", median_time(run, runs=5) / 64)


def compile_step(layers: int) -> Row:
    our, their = ours(str(layers), AXTREE_DISK_CACHE="0"), haliax(str(layers), GPT2_WIDTH="96")
    return Row(f"compiling the AdamW step of a narrow GPT-2, {layers} layers", our["time"], "Haliax", their["time"])


def load() -> Row:
    return Row("peak memory of loading GPT-2", ours("load")["memory"], "its weights", 124_439_808 * 4 / 2**20, "MiB")


def rows() -> Iterator[Row]:
    yield from distilgpt2("forward", "forward pass on 128 tokens")
    yield from distilgpt2("train", "AdamW step on 128 tokens")
    yield from map(compile_step, (4, 40))
    yield load()
    yield decode()
