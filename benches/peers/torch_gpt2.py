"""distilgpt2 in transformers on PyTorch, run as a separate process: `python -m peers.torch_gpt2 forward|train`."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from peers.harness import median_time

TOKENS = torch.arange(129)[None] * 389 % 50_257


def forward(model: Any) -> tuple[Callable[[], Any], Any]:
    """The work to time, and the result to compare."""
    run = torch.inference_mode()(lambda: model(TOKENS[:, :-1], use_cache=False).logits)
    return run, run()


def train(model: Any) -> tuple[Callable[[], Any], Any]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0.01, fused=True)

    def run() -> float:
        loss: Any = torch.nn.functional.cross_entropy(model(TOKENS[:, :-1], use_cache=False).logits[0], TOKENS[0, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    return run, [run() for _ in range(3)]


def main(work: str) -> None:
    # The model is loaded in evaluation mode, so it has no dropout, like the other implementations.
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32)
    run, result = {"forward": forward, "train": train}[work](model)
    np.save(Path(os.environ["AXTREE_BENCH_RESULTS"]) / f"{work}.npy", np.asarray(result))
    print(json.dumps({"time": median_time(run)}))


if __name__ == "__main__":
    main(sys.argv[1])
