"""Finding inputs that a model accepts, and comparing what it gives."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from .document import Table
from .tiny import FIRST_PLAIN_ID, SIZES

# Longer than the tiny sliding window. The last id of the vocabulary is there because CLIP pools at the largest.
TEXT = [1, *(FIRST_PLAIN_ID + step * 7 for step in range(8)), SIZES["vocab"] - 1, 2]
IMAGE_TOKEN_COUNTS = (4, 16, 1)


def noise(*shape: int) -> Any:
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def image(config: Any, accepted: set[str]) -> Table:
    channels = getattr(config, "num_channels", getattr(config, "in_channels", 3))
    if "image_grid_thw" in accepted:
        patch = channels * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
        return {"pixel_values": noise(16, patch), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    side = getattr(config, "image_size", 32)
    # Only Pixtral takes images of any size.
    sizes = {"image_sizes": torch.tensor([[side, side]])} if config.model_type == "pixtral" else {}
    return {"pixel_values": noise(1, channels, side, side), **sizes}


def candidates(model: Any) -> Iterator[Table]:
    """Inputs to try, first those that reach most of the model."""
    config, accepted = model.config, set(inspect.signature(model.forward).parameters)
    plain: Table = {}
    if "input_ids" in accepted or "inputs" in accepted:
        plain["input_ids"] = torch.tensor([TEXT])
    elif "input_features" in accepted:
        plain["input_features"] = noise(1, config.num_mel_bins, 2 * config.max_source_positions)
    elif "input_values" in accepted:
        plain["input_values"] = noise(1, 2000)
    if "decoder_input_ids" in accepted and "Classification" not in type(model).__name__:
        plain["decoder_input_ids"] = torch.tensor([TEXT[:7]])

    vision = getattr(config, "vision_config", None) or config
    if "pixel_values" in accepted and isinstance(getattr(vision, "patch_size", 0), int):
        try:
            pixels = image(vision, accepted)
        except (AttributeError, TypeError):
            pixels = {}
        token = getattr(config, "image_token_id", None)
        for count in IMAGE_TOKEN_COUNTS if token is not None and pixels else ():
            ids = torch.tensor([[*TEXT[:2], *[token] * count, *TEXT[2:]]])
            kinds = {"mm_token_type_ids": (ids == token).int()} if "mm_token_type_ids" in accepted else {}
            yield plain | pixels | kinds | {"input_ids": ids}
        if token is None:
            yield plain | pixels
    if "encoder_hidden_states" in accepted and hasattr(config, "hidden_size"):
        yield plain | {"encoder_hidden_states": noise(1, 5, config.hidden_size)}
    yield plain
    yield plain | {"use_cache": False}


def run(model: Any, inputs: Table) -> Table:
    """The float tensors among the model's outputs."""
    torch.manual_seed(0)
    with torch.no_grad():
        outputs = model(**inputs)
    if not hasattr(outputs, "items"):
        outputs = dict(enumerate(outputs if isinstance(outputs, tuple) else [outputs]))
    tensors = {name: value for name, value in outputs.items() if torch.is_tensor(value) and value.is_floating_point()}
    return {name: value for name, value in tensors.items() if value.numel() and "loss" not in str(name)}


def find(model: Any) -> Table:
    failure: Exception = ValueError("its outputs are not finite")
    for inputs in candidates(model):
        try:
            outputs = run(model, inputs)
        except Exception as error:  # Models refuse inputs with every kind of error.
            failure = error
            continue
        if outputs and all(value.isfinite().all() for value in outputs.values()):
            return inputs
    raise failure


def distance(old: Table, new: Table) -> float:
    """The largest change among the entries that both have, relative to the largest old one."""
    largest = 0.0
    for name, before in old.items():
        shared = tuple(slice(min(sizes)) for sizes in zip(before.shape, new[name].shape, strict=True))
        change = (new[name][shared] - before[shared]).abs().max() / before.abs().max().clamp(min=1e-12)
        largest = max(largest, float(change.nan_to_num(nan=1.0)))
    return largest
