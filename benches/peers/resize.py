"""`resize_axis` and the stack-aware map on leaves of GPT-2's sizes, in Haliax."""

import functools
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import haliax as hax
import jax
import numpy as np

from peers.harness import ROOT, Row, bench_binary, check, median_time, ours

LAYER = hax.Axis("layer", 12)

FIRST_RESIZE = """
import sys, haliax as hax, jax
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
table = hax.random.normal(jax.random.key(0), (hax.Axis("vocab", 8), hax.Axis("embed", 4)))
grown = hax.tree_util.resize_axis(table, hax.Axis("vocab", 8), 10, key=jax.random.key(1))
print(*grown.array.ravel().tolist())
"""


class Block(eqx.Module):
    leaves: list[hax.NamedArray]


def uniform(seed: int, *axes: Any) -> Any:
    return hax.random.uniform(jax.random.key(seed), axes)


def resize_vocab() -> Row:
    vocab = hax.Axis("vocab", 50_257)
    table = uniform(0, vocab, hax.Axis("embed", 768))

    def run() -> Any:
        return jax.block_until_ready(hax.tree_util.resize_axis(table, vocab, 50_304, key=jax.random.key(1)))

    row = Row(
        "`resize_axis` with a key, [50257, 768] to 50304", ours("resize::resize_vocab"), "Haliax", median_time(run)
    )
    check("resize_vocab", [run().array])
    return row


def stacked_normalize() -> Iterator[Row]:
    shapes: list[list[Any]] = []
    for inputs, outputs in [(768, 2304), (768, 768), (768, 3072), (3072, 768)]:
        shapes += [[hax.Axis("in", inputs), hax.Axis("out", outputs)], [hax.Axis("out", outputs)]]
    shapes += [[hax.Axis("embed", 768)]] * 4
    block = Block([uniform(seed, LAYER, *axes) for seed, axes in enumerate(shapes)])
    blocks = hax.nn.Stacked(block, LAYER, hax.nn.ScanCheckpointPolicy.from_bool_or_str(False))

    def normalize(tree: Any) -> Any:
        return hax.tree_util.scan_aware_tree_map(lambda x: x / hax.sqrt(hax.sum(x * x)), tree)

    for peer, function in [("Haliax, eager", normalize), ("Haliax, jitted", jax.jit(normalize))]:

        def run(function: Any = function) -> Any:
            return jax.block_until_ready(function(blocks))

        row = Row(
            "`stacked_map`, normalising GPT-2's blocks", ours("resize::stacked_normalize"), peer, median_time(run)
        )
        check("stacked_normalize", jax.tree.leaves(run()), rtol=1e-4, atol=1e-9)
        yield row


def first_resize() -> Row:
    commands = [
        [bench_binary(), "--first-resize"],
        [sys.executable, "-c", FIRST_RESIZE, str(ROOT / "target" / "jax-cache")],
    ]
    printed = [np.array(subprocess.check_output(command).split(), dtype=float) for command in commands]
    np.testing.assert_allclose(printed[0], printed[1], rtol=1e-5, atol=1e-5)
    our_time, their_time = (
        median_time(functools.partial(subprocess.check_output, command), runs=5) for command in commands
    )
    return Row("process start to first resized array, disk cache warm", our_time, "Haliax", their_time)


def rows() -> Iterator[Row]:
    yield resize_vocab()
    yield from stacked_normalize()
    yield first_resize()
