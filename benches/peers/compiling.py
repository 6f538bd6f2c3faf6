"""Times the first call of large jitted programs, which traces and compiles them, against JAX."""

import os
import subprocess
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax

from peers.harness import Row, bench_binary, check


def numbers(shape: tuple[int, ...], seed: int) -> Any:
    """The same values as `numbers` in `benches/speed/compiling.rs`."""
    index = np.arange(seed, seed + np.prod(shape)).reshape(shape)
    return jax.device_put((index * 389 % 101).astype(np.float32) / 1000 - 0.05)


def forward(block: Any, x: Any) -> Any:
    def norm(x: Any, scale: Any) -> Any:
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scale

    scales, (query, key, value, out, up, down) = block
    h = norm(x, scales[0])
    x = x + jax.nn.softmax((h @ query) @ (h @ key).T) @ (h @ value) @ out.T
    return x + jax.nn.gelu(norm(x, scales[1]) @ up) @ down.T


def adam_step(layers: int) -> Callable[[], Any]:
    model = [
        ([numbers((64,), seed) + 1 for _ in range(2)], [numbers((64, 64), seed + index) for index in range(6)])
        for seed in range(layers)
    ]
    optimizer = optax.adam(1e-3)

    def loss_of(model: Any, x: Any) -> Any:
        for block in model:
            x = forward(block, x)
        return (x * x).mean()

    def step(model: Any, state: Any, x: Any) -> Any:
        loss, grads = jax.value_and_grad(loss_of)(model, x)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(model, updates), state, loss

    arguments = model, optimizer.init(model), numbers((32, 64), 0)
    return lambda: [jax.jit(step, donate_argnums=(0, 1))(*arguments)[2]]


def jitted_map(leaves: int) -> Callable[[], Any]:
    tree = [numbers((8, 8), seed) for seed in range(leaves)]
    return lambda: jax.jit(lambda tree: jax.tree.map(lambda x: x * 2, tree))(tree)


def row(title: str, work: str, count: int, first_call: Callable[[], Any]) -> Row:
    command = [bench_binary(), "--compile", work, str(count)]
    ours = float(subprocess.check_output(command, env=os.environ | {"AXTREE_DISK_CACHE": "0"}))
    start = time.perf_counter()
    results = jax.block_until_ready(first_call())
    theirs = time.perf_counter() - start
    check("compiled", results, rtol=1e-3)
    return Row(title, ours, "JAX", theirs)


def rows() -> Iterator[Row]:
    for layers in (5, 48):
        yield row(f"compiling an Adam step, {layers} unrolled layers", "adam", layers, adam_step(layers))
    for leaves in (2000, 20_000):
        yield row(f"compiling a map over {leaves} leaves", "map", leaves, jitted_map(leaves))
