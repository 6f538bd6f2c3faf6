"""A tuned PyTorch baseline: transformers with fused attention and fused AdamW, both eager and with `torch.compile`."""

import time
from typing import Any

import safetensors.torch
import torch
import transformers
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from peers.accelerator.task import (
    ATTENTION_RESULTS,
    TABLE,
    WEIGHT_DECAY,
    Measured,
    Task,
    sample,
    serve,
    training_results,
)

PLATFORM = "cuda" if torch.cuda.is_available() else "cpu"


def ready(result: Any) -> Any:
    if PLATFORM == "cuda":
        torch.cuda.synchronize()
    return result


def sampled(tensor: Any) -> Any:
    return sample(tensor.detach().float().cpu())


def llama(task: Task, dtype: Any) -> Any:
    return transformers.LlamaForCausalLM.from_pretrained(task.model, dtype=dtype).to(PLATFORM)


def train(task: Task, work: str, variant: str) -> Measured:
    sizes, model = task.sizes, llama(task, torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), sizes.learning_rate, weight_decay=WEIGHT_DECAY, fused=True)
    ids, losses = torch.tensor(task.tokens(sizes.batch, sizes.positions + 1), device=PLATFORM), []

    def eager_loss(ids: Any) -> Any:
        with torch.autocast(PLATFORM, torch.bfloat16):
            logits = model(ids[:, :-1], use_cache=False).logits
        return functional.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten())

    loss = torch.compile(eager_loss) if variant == "compiled" else eager_loss

    def step() -> None:
        value = loss(ids)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(ready(value).item())

    return task.times(step), training_results(losses)


def attention(task: Task, work: str, variant: str) -> Measured:
    tensors = safetensors.torch.load_file(task.folder / f"{work}.safetensors", device=PLATFORM)
    query, key, value = (tensor.transpose(1, 2).requires_grad_() for _, tensor in sorted(tensors.items()))

    def both_passes() -> Any:
        # By default PyTorch may choose FlashAttention 2, which is slower than cuDNN on Hopper.
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
            out = functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return ready((out, *torch.autograd.grad(out, (query, key, value), query.detach())))

    results = [sampled(tensor.transpose(1, 2)) for tensor in both_passes()]
    return task.times(both_passes), dict(zip(ATTENTION_RESULTS, results, strict=True))


class Arrivals:
    """A streamer for `generate`. It receives the prompt and then each new token, on the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, ids: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]


def decode(task: Task, work: str, variant: str) -> Measured:
    model = llama(task, torch.bfloat16).requires_grad_(False)
    model.generation_config.eos_token_id = None
    prompt = torch.tensor(task.tokens(1, task.sizes.prompt), device=PLATFORM)
    # With a static cache, transformers compiles the step, and replays it as a CUDA graph.
    options: dict[str, Any] = {"cache_implementation": "static"} if variant == "compiled" else {}
    options |= {"attention_mask": torch.ones_like(prompt), "max_new_tokens": task.sizes.steps + 1, "do_sample": False}

    def generate() -> list[float]:
        arrivals = Arrivals()
        model.generate(prompt, streamer=arrivals, **options)
        return arrivals.times

    text = torch.cat([prompt, torch.tensor([task.chosen_tokens()], device=PLATFORM)], 1)
    return task.token_times(generate), {"last logits": sampled(model(text).logits[0, -1])}


def load(task: Task, work: str, variant: str) -> Measured:
    def load_file() -> Any:
        return ready(safetensors.torch.load_file(task.weights, device=PLATFORM))

    return task.times(load_file), {"table": sampled(load_file()[TABLE])}


def transfer(task: Task, work: str, variant: str) -> Measured:
    on_host = torch.from_numpy(task.transfer_values())
    on_device = on_host.to(PLATFORM)
    source, destination = (on_host, PLATFORM) if work == "upload" else (on_device, "cpu")
    return task.times(lambda: ready(source.to(destination, copy=True))), {"values": sample(on_device.cpu())}


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    paired = {"attention": attention, "long-attention": attention, "upload": transfer, "download": transfer}
    serve(PLATFORM, {"train": train, "decode": decode, "load": load, **paired})
