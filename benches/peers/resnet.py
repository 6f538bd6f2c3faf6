"""ResNet-50 in PyTorch, with the channels first or last, whichever is faster."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch
import transformers

from peers.harness import Row, check, median_time, ours


def logits(model: Any, images: Any) -> list[Any]:
    with torch.inference_mode():
        return [model.eval()(images).logits]


def gradient(model: Any, images: Any) -> list[Any]:
    loss = model.train()(images, labels=torch.arange(len(images))).loss
    return [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))]


def theirs(work: Callable[[Any, Any], list[Any]], batch: int, runs: int) -> tuple[float, list[Any]]:
    """The best time, and the results."""

    def in_format(memory_format: torch.memory_format) -> tuple[float, list[Any]]:
        model: Any = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
        model.to(memory_format=memory_format)
        # axtree generates the same random numbers as JAX, so both sides get the same inputs.
        pixels = torch.from_numpy(np.array(jax.random.normal(jax.random.key(0), (batch, 224, 224, 3))))
        images = pixels.permute(0, 3, 1, 2).contiguous(memory_format=memory_format)
        return median_time(lambda: work(model, images), runs=runs), work(model, images)

    return min(map(in_format, (torch.contiguous_format, torch.channels_last)), key=lambda timed: timed[0])


def rows() -> Iterator[Row]:
    for batch in (1, 8):
        our_time, (their_time, results) = ours(f"resnet::forward::{batch}"), theirs(logits, batch, runs=10)
        check("resnet_logits", results, rtol=0, atol=1e-4)
        yield Row(f"ResNet-50, forward pass on a batch of {batch}", our_time, "PyTorch", their_time)
    our_time, (their_time, results) = ours("resnet::gradient::8"), theirs(gradient, 8, runs=5)
    check("resnet_norms", [result.norm() for result in results], rtol=2e-2, atol=1e-4)
    yield Row("ResNet-50, gradient on a batch of 8, in training mode", our_time, "PyTorch", their_time)
