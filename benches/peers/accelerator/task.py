"""The task that all sides run: its sizes, its model, and the format of a side's report."""

import json
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors.numpy

# The seconds that each run took, and named results.
Measured = tuple[list[float], dict[str, Any]]


@dataclass
class Sizes:
    runs: int
    # The model. Its output head is tied to the embedding.
    layers: int
    width: int
    mlp: int
    heads: int
    kv_heads: int
    vocab: int
    # Training.
    batch: int
    positions: int
    learning_rate: float
    # Decoding: the prompt and the steps together fill the cache.
    prompt: int
    steps: int
    # The attention benchmarks: (query heads, KV heads, head size), and the short and the long sequence length.
    attention_heads: tuple[int, int, int]
    attention_lengths: tuple[int, int]
    transfer_bytes: int


# The model has the sizes of Llama 3.2 1B.
FULL = Sizes(
    runs=5, layers=16, width=2048, mlp=8192, heads=32, kv_heads=8, vocab=128_256,
    batch=4, positions=2048, learning_rate=1e-4, prompt=448, steps=64,
    attention_heads=(32, 8, 128), attention_lengths=(8192, 32768), transfer_bytes=2**30,
)  # fmt: skip
SMALL = Sizes(
    runs=1, layers=2, width=64, mlp=128, heads=4, kv_heads=2, vocab=500,
    batch=2, positions=16, learning_rate=1e-3, prompt=8, steps=4,
    attention_heads=(4, 2, 16), attention_lengths=(128, 256), transfer_bytes=2**20,
)  # fmt: skip

ROPE_BASE = 500_000.0
NORM_EPS = 1e-5
WEIGHT_DECAY = 0.01
TABLE = "model.embed_tokens.weight"
ATTENTION_RESULTS = ("output", "query's gradient", "key's gradient", "value's gradient")


def sample(values: Any) -> Any:
    """Selects the same values as `sample` in benches/speed/accelerator.rs."""
    flat = np.asarray(values).ravel()
    return flat[:: (flat.size // 1000) | 1].astype(np.float64).tolist()


def training_results(losses: list[float]) -> dict[str, Any]:
    return {"first loss": losses[:1], "first descent": [losses[0] - losses[1]]}


class Task:
    """A folder that holds the sizes, a model with random weights, and the inputs that axtree's side has made."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.sizes = Sizes(**json.loads((folder / "sizes.json").read_text()))
        self.model = folder / "model"
        self.weights = self.model / "model.safetensors"

    @staticmethod
    def create(folder: Path, sizes: Sizes) -> "Task":
        (folder / "sizes.json").write_text(json.dumps(asdict(sizes)))
        return Task(folder)

    def write_model(self) -> None:
        """Writes a Llama with random bf16 weights, in transformers' format."""
        sizes, rng = self.sizes, np.random.default_rng(0)

        def matrix(rows: int, columns: int) -> Any:
            # The standard deviation is 1 / sqrt(width), so that every layer affects the result at any model size.
            uniform = rng.random((rows, columns), dtype=np.float32) - np.float32(0.5)
            return (uniform * np.float32((12 / sizes.width) ** 0.5)).astype(ml_dtypes.bfloat16)

        width, kv_width = sizes.width, sizes.width // sizes.heads * sizes.kv_heads
        shapes = {
            "self_attn.q_proj": (width, width),
            "self_attn.k_proj": (kv_width, width),
            "self_attn.v_proj": (kv_width, width),
            "self_attn.o_proj": (width, width),
            "mlp.gate_proj": (sizes.mlp, width),
            "mlp.up_proj": (sizes.mlp, width),
            "mlp.down_proj": (width, sizes.mlp),
        }
        ones = np.ones(width, ml_dtypes.bfloat16)
        tensors = {TABLE: matrix(sizes.vocab, width), "model.norm.weight": ones}
        for layer in range(sizes.layers):
            block = {name: matrix(*shape) for name, shape in shapes.items()}
            block |= {"input_layernorm": ones, "post_attention_layernorm": ones}
            tensors |= {f"model.layers.{layer}.{name}.weight": tensor for name, tensor in block.items()}
        config = {
            "model_type": "llama",
            "vocab_size": sizes.vocab,
            "hidden_size": width,
            "intermediate_size": sizes.mlp,
            "num_hidden_layers": sizes.layers,
            "num_attention_heads": sizes.heads,
            "num_key_value_heads": sizes.kv_heads,
            "max_position_embeddings": 4096,
            "rms_norm_eps": NORM_EPS,
            "rope_theta": ROPE_BASE,
            "tie_word_embeddings": True,
        }
        self.model.mkdir()
        (self.model / "config.json").write_text(json.dumps(config))
        safetensors.numpy.save_file(tensors, self.weights, metadata={"format": "pt"})

    def tokens(self, rows: int, columns: int) -> Any:
        return (np.arange(rows * columns) * 389 % self.sizes.vocab).reshape(rows, columns)

    def chosen_tokens(self) -> list[int]:
        """The token that axtree fed to each decoding step."""
        return list(json.loads((self.folder / "chosen.json").read_text()))

    def transfer_values(self) -> Any:
        return np.arange(self.sizes.transfer_bytes // 4, dtype=np.int32)

    def times(self, work: Callable[..., object], prepare: Callable[[], tuple[Any, ...]] = tuple) -> list[float]:
        """Times `work`, which must wait for its result, after one run to warm up.

        Neither preparing its arguments nor dropping its result is timed.
        """
        times = []
        for _ in range(self.sizes.runs + 1):
            arguments = prepare()
            start = time.perf_counter()
            result = work(*arguments)
            times.append(time.perf_counter() - start)
            del result
        return times[1:]

    def token_times(self, generate: Callable[[], list[float]]) -> list[float]:
        """The mean time between tokens in each run after the warm-up. `generate` returns the time at which each token
        reached the host.
        """
        runs = [generate() for _ in range(self.sizes.runs + 1)]
        return [(arrivals[self.sizes.steps] - arrivals[0]) / self.sizes.steps for arrivals in runs[1:]]


def serve(platform: str, works: dict[str, Callable[[Task, str, str], Measured]]) -> None:
    """A peer's `main`. The arguments are FOLDER and then WORK VARIANT pairs, and it prints one JSON line per pair.

    A failing pair does not stop the others, since GPU time is expensive.
    """
    task = Task(Path(sys.argv[1]))
    for work, variant in zip(sys.argv[2::2], sys.argv[3::2], strict=True):
        try:
            times, results = works[work](task, work, variant)
        except Exception:  # noqa: BLE001
            traceback.print_exc()
        else:
            report = {"work": work, "variant": variant, "platform": platform, "times": times, "results": results}
            print(json.dumps(report), flush=True)
