"""Writes tests/data/golden/control.json: JAX's results for control flow and derivatives.

tests/golden/control.rs has the same functions, by name. Each takes x[batch, i] and w[i].
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def branch(row, w):
    return lax.cond(row[0] > 0, lambda: jnp.sqrt(row[0]) * w * row, lambda: jnp.log(-row[0]) + jnp.sin(w))


def choose(row, w):
    return lax.switch(jnp.floor(2 * row[1]).astype(jnp.int32), [lambda: row + w, lambda: row * w, lambda: jnp.exp(w)])


def grow(row, w):
    return lax.while_loop(lambda h: jnp.sum(h * h) < 50, lambda h: h * (1.5 + w * w), row)


@jax.custom_vjp
def clipped_product(row, w):
    return row * w


clipped_product.defvjp(
    lambda row, w: (row * w, (row, w)),
    lambda kept, slope: (jnp.clip(slope * kept[1], -0.3, 0.3), jnp.clip(slope * kept[0], -0.3, 0.3)),
)


def backwards(x, w):
    step = jax.checkpoint(
        lambda h, row: (jnp.tanh(h * jnp.dot(row, h)), h * row), policy=jax.checkpoint_policies.dots_saveable
    )
    last, steps = lax.scan(step, w, x, reverse=True, unroll=2)
    return steps + last


def each_row(f):
    return jax.vmap(f, in_axes=(0, None))


def gradient(f):
    return lambda x, w: jax.grad(lambda x, w: jnp.sum(jnp.sin(f(x, w))), argnums=(0, 1))(x, w)


def tangent(f):
    return lambda x, w: jax.jvp(f, (x, w), (jnp.cos(x), w * w))[1]


def pullback(f):
    def run(x, w):
        y, back = jax.vjp(f, x, w)
        return back(y)

    return run


FUNCTIONS = {
    "cond": each_row(branch),
    "cond_gradient": gradient(each_row(branch)),
    "cond_tangent": tangent(each_row(branch)),
    "switch": each_row(choose),
    "switch_gradient": gradient(each_row(choose)),
    "while": each_row(grow),
    "while_tangent": tangent(each_row(grow)),
    "custom_gradient": gradient(each_row(clipped_product)),
    "scan": backwards,
    "scan_pullback": pullback(backwards),
    "scan_tangent": tangent(backwards),
    "hessian_product": tangent(gradient(backwards)),
}


def encode(array):
    names = ["batch", "i"][-array.ndim :]
    return {"dtype": "f32", "axes": list(zip(names, array.shape, strict=True)), "data": [float(f"{v:.9g}") for v in array.ravel()]}


rng = np.random.default_rng(0)
inputs = rng.normal(size=(5, 3)).astype(np.float32), rng.normal(size=3).astype(np.float32)
cases = [
    {"name": name, "results": [encode(np.asarray(leaf)) for leaf in jax.tree.leaves(f(*inputs))]}
    for name, f in FUNCTIONS.items()
]
golden = {"jax": jax.__version__, "inputs": [encode(array) for array in inputs], "cases": cases}
(Path(__file__).parents[1] / "data/golden/control.json").write_text(json.dumps(golden) + "\n")
