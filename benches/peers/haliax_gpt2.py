"""GPT-2 in Haliax, with the same structure as `examples/models/gpt2.rs`: stacked blocks, fused qkv and a tied head.

`python -m peers.haliax_gpt2 WORK` runs one benchmark in a separate process, and prints its measurements.
"""

import gc
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors import safe_open

from peers.harness import median_time

WIDTH = int(os.environ.get("GPT2_WIDTH", "768"))
VOCAB, POSITIONS, EMBED = hax.Axis("vocab", 50_257), hax.Axis("positions", 1024), hax.Axis("embed", WIDTH)
QKV, HEAD, MLP = hax.Axis("qkv", 3), hax.Axis("head", 12), hax.Axis("mlp", 4 * WIDTH)
HEAD_DIM = hax.Axis("head_dim", WIDTH // HEAD.size)
POSITION = hax.Axis("position", 128)
KEY = POSITION.alias("key")


class Block(eqx.Module):
    ln_1: Any
    c_attn: Any
    attn_proj: Any
    ln_2: Any
    c_fc: Any
    mlp_proj: Any

    @staticmethod
    def init(key: Any) -> "Block":
        def linear(inputs: Any, outputs: Any) -> Any:
            return hax.nn.Linear.init(inputs, outputs, key=key, out_first=False)

        norm = hax.nn.LayerNorm.init(EMBED)
        attention = linear(EMBED, (QKV, HEAD, HEAD_DIM)), linear((HEAD, HEAD_DIM), EMBED)
        return Block(norm, *attention, norm, linear(EMBED, MLP), linear(MLP, EMBED))

    def __call__(self, x: Any) -> Any:
        query, keys, values = self.c_attn(self.ln_1(x)).unbind(QKV)
        keys, values = keys.rename({"position": "key"}), values.rename({"position": "key"})
        mask = hax.nn.attention.causal_mask(POSITION, KEY)
        x = x + self.attn_proj(hax.nn.attention.dot_product_attention(KEY, HEAD_DIM, query, keys, values, mask=mask))
        return x + self.mlp_proj(hax.nn.gelu(self.c_fc(self.ln_2(x)), approximate=True))


class Gpt2(eqx.Module):
    wte: Any
    wpe: Any
    h: Any
    ln_f: Any

    @staticmethod
    def init(layers: int) -> "Gpt2":
        keys = jax.random.split(jax.random.key(0), layers)
        blocks = hax.nn.Stacked.init(hax.Axis("layer", layers), Block, gradient_checkpointing=False)(key=keys)
        return Gpt2(hax.zeros((VOCAB, EMBED)), hax.zeros((POSITIONS, EMBED)), blocks, hax.nn.LayerNorm.init(EMBED))

    def logits(self, ids: Any) -> Any:
        x = self.wte.take(VOCAB, ids) + self.wpe.take(POSITIONS, hax.arange(POSITION))
        return hax.dot(self.ln_f(self.h.fold(x)), self.wte, axis=EMBED)

    def loss(self, ids: Any, targets: Any) -> Any:
        logits = self.logits(ids)
        return hax.mean(hax.nn.logsumexp(logits, VOCAB) - logits.take(VOCAB, targets)).scalar()


def distilgpt2() -> Any:
    shapes, structure = jax.tree.flatten(eqx.filter_eval_shape(Gpt2.init, 6))
    layers = ["ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"]
    names = [f"h.{{}}.{layer}.{part}" for layer in layers for part in ("weight", "bias")]
    with safe_open(hf_hub_download("distilbert/distilgpt2", "model.safetensors"), "np") as file:

        def read(name: str, shape: Any) -> Any:
            copies = range(6 if "{}" in name else 1)
            return jnp.array(
                np.stack([file.get_tensor(f"transformer.{name.format(n)}") for n in copies]).reshape(shape)
            )

        names = ["wte.weight", "wpe.weight", *names, "ln_f.weight", "ln_f.bias"]
        return jax.tree.unflatten(structure, [read(name, leaf.shape) for name, leaf in zip(names, shapes, strict=True)])


TOKENS: Any = np.arange(129, dtype=np.int32) * 389 % 50_257
OPTIMIZER = optax.adamw(1e-4, weight_decay=0.01)


def batch() -> tuple[Any, Any]:
    return hax.named(jnp.array(TOKENS[:-1]), POSITION), hax.named(jnp.array(TOKENS[1:]), POSITION)


def step(model: Any, state: Any, ids: Any, targets: Any) -> Any:
    loss, grads = jax.value_and_grad(Gpt2.loss)(model, ids, targets)
    updates, state = OPTIMIZER.update(grads, state, model)
    return optax.apply_updates(model, updates), state, loss


def forward() -> tuple[Callable[[], Any], Any]:
    """The work to time, and the result to compare."""
    model, ids, logits = distilgpt2(), batch()[0], jax.jit(Gpt2.logits)
    return lambda: jax.block_until_ready(logits(model, ids)), logits(model, ids).array


def train() -> tuple[Callable[[], Any], Any]:
    model, data, jitted = distilgpt2(), batch(), jax.jit(step, donate_argnums=(0, 1))
    state = OPTIMIZER.init(model)

    def run() -> Any:
        nonlocal model, state
        model, state, loss = jax.block_until_ready(jitted(model, state, *data))
        return loss

    return run, [run() for _ in range(3)]


def compile_time(layers: int) -> float:
    """Times tracing and compiling the training step, from shapes alone."""
    model = eqx.filter_eval_shape(Gpt2.init, layers)
    state, data = jax.eval_shape(OPTIMIZER.init, model), batch()
    start = time.perf_counter()
    jax.jit(step, donate_argnums=(0, 1)).lower(model, state, *data).compile()
    return time.perf_counter() - start


def megabytes(field: str) -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def main(work: str) -> None:
    jax.block_until_ready(jnp.ones(2) + 1)
    if work.isdigit():
        return print(json.dumps({"time": compile_time(int(work))}))
    idle = megabytes("VmRSS")
    run, result = {"forward": forward, "train": train}[work]()
    np.save(Path(os.environ["AXTREE_BENCH_RESULTS"]) / f"{work}.npy", result)
    del result
    gc.collect()
    # Reset the peak memory counter, so that loading is not counted.
    Path("/proc/self/clear_refs").write_text("5")
    print(json.dumps({"time": median_time(run), "memory": megabytes("VmHWM") - idle}))


if __name__ == "__main__":
    main(sys.argv[1])
