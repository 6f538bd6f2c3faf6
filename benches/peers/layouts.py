"""Ragged lists in Awkward Array, and Adam on many small leaves in Optax."""

from collections.abc import Callable, Iterator
from typing import Any

import awkward as ak
import jax
import numpy as np
import optax

from peers.harness import Row, check, median_time, ours


def noise(count: int, stream: int) -> Any:
    """Numbers in 0..1, the same as `noise` in `benches/speed/layouts.rs`."""
    x = np.arange(count, dtype=np.uint32) + np.uint32(stream << 28)
    for factor in (0x7FEB352D, 0x846CA68B):
        x = (x ^ (x >> 16)) * np.uint32(factor)
    return (x >> 8).astype(np.float32) / np.float32(1 << 24)


def ragged(millions: int) -> Iterator[Row]:
    sizes = (noise(millions * 200_000, 0) * np.float32(11)).astype(np.int64)
    lists = ak.unflatten(noise(int(sizes.sum()), 1) - np.float32(0.5), sizes)
    mask = noise(len(sizes), 2) < 0.5
    cases: list[tuple[str, str, Callable[[], Any]]] = [
        ("filter", "`filter`", lambda: lists[lists > 0]),
        ("select", "`select`", lambda: lists[mask]),
        ("select_packed", "`select`, then `packed`", lambda: ak.to_packed(lists[mask])),
        ("sum", "`sum` of each list", lambda: ak.sum(lists, axis=1)),
    ]
    for name, work, run in cases:
        row = Row(f"{work}, {millions}M elements", ours(f"layouts::{name}::{millions}"), "Awkward", median_time(run))
        result = run()
        check(f"{name}-{millions}", [result] if name == "sum" else [ak.num(result), ak.flatten(result)])
        yield row


def adam(name: str, arrange: Callable[[Any], Any]) -> Row:
    params, grads = (arrange(noise(256 * 64, stream) - np.float32(0.5)) for stream in (3, 4))
    optimizer = optax.adam(1e-2)

    def update(params: Any, state: Any, grads: Any) -> Any:
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state

    step = jax.jit(update, donate_argnums=(0, 1))
    carried = [params, optimizer.init(params)]

    def run() -> None:
        carried[:] = step(*carried, grads)
        jax.block_until_ready(carried[0])

    our_time = ours(f"layouts::adam_{name}")
    for _ in range(3):
        run()
    check(f"adam_{name}", jax.tree.leaves(carried[0]))
    return Row(f"jitted Adam step, 256 leaves of 8 by 8, {name}", our_time, f"Optax, {name}", median_time(run))


def rows() -> Iterator[Row]:
    for millions in (1, 10, 40):
        yield from ragged(millions)
    yield adam("unpacked", lambda flat: [jax.numpy.array(leaf) for leaf in flat.reshape(256, 8, 8)])
    yield adam("packed", jax.numpy.array)
    small, large = (ours(f"layouts::arena_step::{megabytes}") for megabytes in (1, 256))
    yield Row("a jitted step on small entries of a 256 MiB arena", large, "ours, in 1 MiB", small)
