"""Tree functions on many small leaves, in Haliax and JAX."""

from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np

from peers.harness import Row, check, median_time, ours

IN, OUT = hax.Axis("in", 8), hax.Axis("out", 8)


class Linear(eqx.Module):
    weight: hax.NamedArray
    bias: hax.NamedArray


def leaf(index: int, *axes: Any) -> Any:
    values = np.arange(index, index + 8 ** len(axes), dtype=np.float32)
    return hax.named(jnp.asarray(values.reshape([8] * len(axes))), axes)


def double(tree: Any) -> Any:
    return hax.tree_util.tree_map(lambda x: x * 2.0, tree)


def compare(blocks: int) -> Iterator[Row]:
    layers = [Linear(leaf(2 * i, IN, OUT), leaf(2 * i + 1, OUT)) for i in range(4 * blocks)]
    model = [layers[i : i + 4] for i in range(0, len(layers), 4)]
    jitted, named = jax.jit(double), hax.named_jit(double)
    cases: list[tuple[str, str, str, Callable[[], object]]] = [
        ("flatten", "flatten", "Haliax", lambda: hax.tree_util.tree_flatten(model)[0]),
        ("identity_map", "identity `tree_map`", "Haliax", lambda: hax.tree_util.tree_map(lambda x: x, model)),
        ("eager_map", "eager `tree_map(x * 2)`", "Haliax", lambda: jax.block_until_ready(double(model))),
        ("jitted_map", "the same, jitted", "`jax.jit`", lambda: jax.block_until_ready(jitted(model))),
        ("jitted_map", "the same, jitted", "`named_jit`", lambda: jax.block_until_ready(named(model))),
    ]
    for name, work, peer, run in cases:
        row = Row(f"{work}, {8 * blocks} leaves", ours(f"trees::{name}::{blocks}"), peer, median_time(run))
        check(f"{name}-{blocks}", jax.tree.leaves(run()))
        yield row


def rows() -> Iterator[Row]:
    yield from compare(32)
    yield from compare(320)
