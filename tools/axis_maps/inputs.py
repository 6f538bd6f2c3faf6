"""Finding inputs that a model accepts, running the model, and comparing outputs."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from .document import Table
from .tiny import FIRST_PLAIN_ID, SIZES

# The text is longer than the tiny sliding window. It includes the last token id because CLIP pools at the largest id.
TEXT = [1, *(FIRST_PLAIN_ID + step * 7 for step in range(8)), SIZES["vocab"] - 1, 2]
# The numbers of placeholder tokens to try for one image.
IMAGE_TOKEN_COUNTS = (4, 16, 1)


def noise(*shape: int) -> Any:
    """Standard normal values, the same on every call."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def image(config: Any, accepted: set[str]) -> Table:
    """The inputs for one random image. `accepted` names the parameters of the model's `forward`."""
    channels = getattr(config, "num_channels", getattr(config, "in_channels", 3))
    if "image_grid_thw" in accepted:
        patch = channels * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
        return {"pixel_values": noise(16, patch), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    side = getattr(config, "image_size", 32)
    # Only Pixtral takes images of any size.
    sizes = {"image_sizes": torch.tensor([[side, side]])} if config.model_type == "pixtral" else {}
    return {"pixel_values": noise(1, channels, side, side), **sizes}


def candidates(model: Any) -> Iterator[Table]:
    """Inputs to try, starting with those that reach the most parts of the model."""
    config, accepted = model.config, set(inspect.signature(model.forward).parameters)
    base_inputs: Table = {}
    if "input_ids" in accepted or "inputs" in accepted:
        base_inputs["input_ids"] = torch.tensor([TEXT])
    elif "input_features" in accepted:
        base_inputs["input_features"] = noise(1, config.num_mel_bins, 2 * config.max_source_positions)
    elif "input_values" in accepted:
        base_inputs["input_values"] = noise(1, 2000)
    if "decoder_input_ids" in accepted and "Classification" not in type(model).__name__:
        base_inputs["decoder_input_ids"] = torch.tensor([TEXT[:7]])

    vision = getattr(config, "vision_config", None) or config
    if "pixel_values" in accepted and isinstance(getattr(vision, "patch_size", 0), int):
        try:
            pixels = image(vision, accepted)
        except (AttributeError, TypeError):
            pixels = {}
        image_token = getattr(config, "image_token_id", None)
        if image_token is None:
            yield base_inputs | pixels
        elif pixels:
            for count in IMAGE_TOKEN_COUNTS:
                ids = torch.tensor([[*TEXT[:2], *[image_token] * count, *TEXT[2:]]])
                token_types = (
                    {"mm_token_type_ids": (ids == image_token).int()} if "mm_token_type_ids" in accepted else {}
                )
                yield base_inputs | pixels | token_types | {"input_ids": ids}
    if "encoder_hidden_states" in accepted and hasattr(config, "hidden_size"):
        yield base_inputs | {"encoder_hidden_states": noise(1, 5, config.hidden_size)}
    yield base_inputs
    yield base_inputs | {"use_cache": False}


def run(model: Any, inputs: Table) -> Table:
    """Runs the model, and returns its floating-point outputs other than losses."""
    torch.manual_seed(0)
    with torch.no_grad():
        outputs = model(**inputs)
    if not hasattr(outputs, "items"):
        outputs = dict(enumerate(outputs if isinstance(outputs, tuple) else [outputs]))
    tensors = {name: value for name, value in outputs.items() if torch.is_tensor(value) and value.is_floating_point()}
    return {name: value for name, value in tensors.items() if value.numel() and "loss" not in str(name)}


def find(model: Any) -> Table:
    """The first candidate inputs for which the model runs and returns finite outputs."""
    failure: Exception = ValueError("the model returned no outputs, or outputs that are not finite")
    for inputs in candidates(model):
        try:
            outputs = run(model, inputs)
        except Exception as error:  # A model may reject inputs with any type of exception.
            failure = error
            continue
        if outputs and all(value.isfinite().all() for value in outputs.values()):
            return inputs
    raise failure


def distance(old: Table, new: Table) -> float:
    """The largest difference in any output, relative to its largest old value, over the entries that both have."""
    largest = 0.0
    for name, before in old.items():
        overlap = tuple(slice(min(sizes)) for sizes in zip(before.shape, new[name].shape, strict=True))
        change = (new[name][overlap] - before[overlap]).abs().max() / before.abs().max().clamp(min=1e-12)
        largest = max(largest, float(change.nan_to_num(nan=1.0)))
    return largest
