"""Compares GPT-2 with the same model in Haliax and PyTorch, and decoding with transformers and llama.cpp.

Memory is the peak of a process that runs only that benchmark, minus its usage before the weights were loaded.

llama.cpp is optional. For its row, put `llama-bench` on the path; conda-forge's package is `llama.cpp`.
"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from peers import llama_cpp
from peers.harness import ROOT, Row, bench_binary, check, median_time

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"


def figures(command: list[str], **variables: str) -> dict[str, float]:
    return dict(json.loads(subprocess.check_output(command, cwd=ROOT / "benches", env=os.environ | variables)))


def ours(work: str, **variables: str) -> dict[str, float]:
    return figures([bench_binary(), "--model", work], **variables)


def haliax(work: str, **variables: str) -> dict[str, float]:
    return figures([sys.executable, "-m", "peers.haliax_gpt2", work], **variables)


def distilgpt2(work: str, title: str) -> Iterator[Row]:
    for peer, module in (("Haliax", "haliax_gpt2"), ("PyTorch", "torch_gpt2")):
        our, their = ours(work), figures([sys.executable, "-m", f"peers.{module}", work])
        check(work, [np.load(Path(os.environ["AXTREE_BENCH_RESULTS"]) / f"{work}.npy")], rtol=1e-4, atol=1e-3)
        yield Row(f"distilgpt2, {title}", our["time"], peer, their["time"])
        if "memory" in their:
            yield Row("its peak memory", our["memory"], peer, their["memory"], "MiB")


def transformers_model(name: str) -> Any:
    import torch
    import transformers

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    return model.requires_grad_(False)


def prompt() -> Any:
    import torch

    return torch.arange(8)[None] * 389


def continuation(model: Any) -> Any:
    ids = prompt()
    return model.generate(ids, attention_mask=ids.new_ones(ids.shape), max_new_tokens=64, do_sample=False)[0, 8:]


def token_time(model: Any) -> float:
    return median_time(lambda: continuation(model), runs=5) / 64


def decode_gpt2() -> Row:
    our, model = ours("decode"), transformers_model(GPT2)
    check("decode", [continuation(model)], rtol=0, atol=0)
    return Row("GPT-2 decoding, a token", our["time"], "transformers", token_time(model))


def decode_smollm2() -> Iterator[Row]:
    model, times = transformers_model(SMOLLM2), {}
    for dtype, tolerance in (("f32", 1e-4), ("bf16", 0.05)):
        times[dtype] = ours(f"decode-smollm2-{dtype}")["time"]
        check("probabilities", [model(prompt()).logits.softmax(-1)], rtol=0, atol=tolerance)
    work = "SmolLM2-135M decoding in {}, a token"
    yield Row(work.format("f32"), times["f32"], "transformers", token_time(model))
    yield Row(work.format("bf16"), times["bf16"], "axtree in f32", times["f32"])
    if shutil.which("llama-bench"):
        yield Row(work.format("bf16"), times["bf16"], "llama.cpp in 8 bits", llama_cpp.token_time(model))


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
    yield decode_gpt2()
    yield from decode_smollm2()
