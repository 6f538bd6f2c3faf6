"""A tuned JAX baseline: cuDNN attention, unrolled layers, no rematerialization, and decoding one step ahead."""

import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
import safetensors.flax

from peers.accelerator.task import (
    ATTENTION_RESULTS,
    NORM_EPS,
    ROPE_BASE,
    TABLE,
    WEIGHT_DECAY,
    Measured,
    Sizes,
    Task,
    sample,
    serve,
    training_results,
)

PLATFORM = jax.default_backend().replace("gpu", "cuda")
Weights = dict[str, Any]


def causal_attention(query: Any, key: Any, value: Any) -> Any:
    implementation = "cudnn" if PLATFORM == "cuda" else "xla"
    return jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation=implementation)


def normalize(x: Any, weight: Any) -> Any:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + NORM_EPS)).astype(x.dtype) * weight


def rotate(x: Any, positions: Any) -> Any:
    pairs = x.shape[-1] // 2
    angles = positions[:, None, None] * ROPE_BASE ** (-jnp.arange(pairs) / pairs)
    cos, sin, first, second = jnp.cos(angles), jnp.sin(angles), x[..., :pairs], x[..., pairs:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def hidden_states(sizes: Sizes, weights: Weights, ids: Any, start: Any = 0, cache: Any = None) -> Any:
    """`cache` is a list of each layer's keys and values. Its entries are replaced in place."""
    x, positions = weights[TABLE][ids], start + jnp.arange(ids.shape[1])
    for layer in range(sizes.layers):
        prefix = f"model.layers.{layer}."
        block = {name.split(".")[-2]: weight for name, weight in weights.items() if name.startswith(prefix)}
        h = normalize(x, block["input_layernorm"])
        by_head = (*ids.shape, -1, sizes.width // sizes.heads)
        query, key, value = ((h @ block[f"{name}_proj"].T).reshape(by_head) for name in "qkv")
        query, key = rotate(query, positions), rotate(key, positions)
        if cache is None:
            attended = causal_attention(query, key, value)
        else:
            pairs = zip(cache[layer], (key, value), strict=True)
            cache[layer] = keys, values = [jax.lax.dynamic_update_slice_in_dim(*pair, start, 1) for pair in pairs]
            visible = jnp.arange(keys.shape[1]) <= positions[:, None]
            attended = jax.nn.dot_product_attention(query, keys, values, mask=visible)
        x += attended.reshape(x.shape) @ block["o_proj"].T
        h = normalize(x, block["post_attention_layernorm"])
        x += (jax.nn.silu(h @ block["gate_proj"].T) * (h @ block["up_proj"].T)) @ block["down_proj"].T
    return normalize(x, weights["model.norm.weight"])


def load_weights(task: Task) -> Any:
    return jax.block_until_ready(safetensors.flax.load_file(task.weights))


def train(task: Task, work: str, variant: str) -> Measured:
    sizes = task.sizes

    def loss(weights: Weights, ids: Any) -> Any:
        weights = jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), weights)
        logits = (hidden_states(sizes, weights, ids[:, :-1]) @ weights[TABLE].T).astype(jnp.float32)
        return jnp.mean(jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, ids[:, 1:, None], -1)[..., 0])

    # AdamW is implemented here, so that the GPU machine does not need Optax.
    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Any, ids: Any) -> Any:
        weights, means, squares, count = state
        value, grads = jax.value_and_grad(loss)(weights, ids)
        means = jax.tree.map(lambda mean, grad: 0.9 * mean + 0.1 * grad, means, grads)
        squares = jax.tree.map(lambda square, grad: 0.999 * square + 0.001 * grad * grad, squares, grads)

        def update(weight: Any, mean: Any, square: Any) -> Any:
            direction = mean / (1 - 0.9**count) / (jnp.sqrt(square / (1 - 0.999**count)) + 1e-8)
            return weight - sizes.learning_rate * (direction + WEIGHT_DECAY * weight)

        return (jax.tree.map(update, weights, means, squares), means, squares, count + 1), value

    weights = jax.tree.map(lambda weight: weight.astype(jnp.float32), load_weights(task))
    state = (weights, jax.tree.map(jnp.zeros_like, weights), jax.tree.map(jnp.zeros_like, weights), jnp.float32(1))
    ids, losses = jnp.asarray(task.tokens(sizes.batch, sizes.positions + 1)), []

    def run() -> None:
        nonlocal state
        state, value = jax.block_until_ready(step(state, ids))
        losses.append(float(value))

    return task.times(run), training_results(losses)


def attention(task: Task, work: str, variant: str) -> Measured:
    operands = [x for _, x in sorted(safetensors.flax.load_file(task.folder / f"{work}.safetensors").items())]

    @jax.jit
    def both_passes(query: Any, key: Any, value: Any) -> Any:
        out, pullback = jax.vjp(causal_attention, query, key, value)
        return out, *pullback(query)

    times = task.times(lambda: jax.block_until_ready(both_passes(*operands)))
    return times, dict(zip(ATTENTION_RESULTS, map(sample, both_passes(*operands)), strict=True))


def decode(task: Task, work: str, variant: str) -> Measured:
    sizes, weights = task.sizes, load_weights(task)

    @functools.partial(jax.jit, donate_argnums=1)
    def step(weights: Weights, state: Any, ids: Any) -> Any:
        cache, filled = state
        hidden = hidden_states(sizes, weights, ids, filled, cache)[0, -1]
        logits = jnp.matmul(weights[TABLE], hidden, preferred_element_type=jnp.float32)
        return (cache, filled + ids.shape[1]), jnp.argmax(logits).reshape(1, 1), logits

    def after_prompt() -> Any:
        shape = (1, sizes.prompt + sizes.steps, sizes.kv_heads, sizes.width // sizes.heads)
        cache = [[jnp.zeros(shape, jnp.bfloat16) for _ in range(2)] for _ in range(sizes.layers)]
        return step(weights, (cache, jnp.int32(0)), task.tokens(1, sizes.prompt))

    def generate() -> list[float]:
        (state, ids, _), arrivals = after_prompt(), []
        for left in range(sizes.steps, -1, -1):
            ready = ids
            if left > 0:
                state, ids, _ = step(weights, state, ids)
            ready.item()
            arrivals.append(time.perf_counter())
        return arrivals

    state, _, logits = after_prompt()
    for token in task.chosen_tokens():
        state, _, logits = step(weights, state, jnp.array([[token]]))
    return task.token_times(generate), {"last logits": sample(logits)}


def load(task: Task, work: str, variant: str) -> Measured:
    return task.times(lambda: load_weights(task)), {"table": sample(load_weights(task)[TABLE])}


def transfer(task: Task, work: str, variant: str) -> Measured:
    values = task.transfer_values()

    def upload() -> Any:
        return jax.device_put(values, may_alias=False).block_until_ready()

    # A JAX array caches its host copy, so each download needs a new array.
    times = task.times(upload) if work == "upload" else task.times(jax.device_get, lambda: (upload(),))
    return times, {"values": sample(upload())}


if __name__ == "__main__":
    paired = {"attention": attention, "long-attention": attention, "upload": transfer, "download": transfer}
    serve(PLATFORM, {"train": train, "decode": decode, "load": load, **paired})
