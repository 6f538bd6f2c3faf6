"""Causal attention and its gradient, in PyTorch."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import torch

from peers.harness import Row, check, median_time, ours


def rows() -> Iterator[Row]:
    # axtree generates the same random numbers as JAX, so both sides get the same inputs.
    arrays = [np.array(jax.random.normal(jax.random.key(seed), (1, 8, 4096, 64))) for seed in range(3)]
    query, key, value = (torch.from_numpy(array).requires_grad_() for array in arrays)

    def run() -> Any:
        attended = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return torch.autograd.grad(attended.square().sum(), (query, key, value))

    work = "causal attention and its gradient, 8 heads of 64, 4096 positions"
    row = Row(work, ours("attention::causal_gradient"), "PyTorch", median_time(run, runs=7))
    check("causal_gradient", run(), rtol=1e-3, atol=1e-3)
    yield row
