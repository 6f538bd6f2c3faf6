"""Tiny models whose tensors are accessed by the names and shapes that `save_pretrained` writes."""

import copy
import math
from functools import cached_property
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion
from transformers.initialization import no_init_weights

from . import inputs
from .document import Table

Shapes = dict[str, tuple[int, ...]]

MAX_ELEMENTS = 30_000_000
# The fused kernels need sizes that are multiples of 8, or a GPU.
PLAIN_KERNELS = {"attn_implementation": "eager", "experts_implementation": "eager"}


def build(model_class: Any, settings: Table) -> Any:
    config = model_class.config_class.from_dict(copy.deepcopy(settings))
    torch.manual_seed(0)
    return model_class._from_config(config, dtype=torch.float32, **PLAIN_KERNELS).eval()


def saved_shapes(model_class: Any, settings: Table) -> Shapes:
    """The shapes of all tensors that a checkpoint may have, including tied ones. No weights are allocated."""
    with torch.device("meta"), no_init_weights():
        model = build(model_class, settings)
    return {name: tuple(value.shape) for name, value in revert_weight_conversion(model, model.state_dict()).items()}


class FirstUses(torch.overrides.TorchFunctionMode):
    """Records the order in which stored tensors are first used in a computation."""

    def __init__(self) -> None:
        super().__init__()
        self.order: dict[int, int] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        # Reading a shape or a dtype does not count as a use.
        if isinstance(result[0] if isinstance(result, tuple) and result else result, torch.Tensor):
            for argument in (*args, *(kwargs or {}).values()):
                for value in argument if isinstance(argument, list | tuple) else [argument]:
                    if isinstance(value, torch.nn.Parameter) or getattr(value, "is_stored", False):
                        self.order.setdefault(id(value), len(self.order))
        return result


class Specimen:
    """A model with random weights (none left at 0 or 1), whose tensors are read and written by their saved names.

    All float tensors are views of one vector, `values`. Saving only rearranges elements, so applying the same
    conversion to their offsets shows where each saved element is in that vector.
    """

    def __init__(self, model_class: Any, settings: Table) -> None:
        self.shapes = saved_shapes(model_class, settings)
        if (count := sum(map(math.prod, self.shapes.values()))) > MAX_ELEMENTS:
            largest = max(self.shapes, key=lambda name: math.prod(self.shapes[name]))
            raise ValueError(
                f"the tiny model has {count} elements, but the limit is {MAX_ELEMENTS}; its largest tensor is "
                f"`{largest}`, of shape {self.shapes[largest]}; shrink it with `config` in the corrections"
            )
        self.model = build(model_class, settings)
        self.state = self.model.state_dict(keep_vars=True)
        floats = {id(value): value for value in self.state.values() if value.dtype == torch.float32}
        self.initial = torch.cat([value.detach().flatten() for value in floats.values()])
        self.values = self.initial.clone()
        unsaved = [self.state.get(name) for name in self.model._keys_to_ignore_on_save or ()]
        generator, start = torch.Generator().manual_seed(0), 0
        self.spans: dict[int, range] = {}
        for key, value in floats.items():
            self.spans[key] = range(start, start + value.numel())
            value.data = self.values[start : start + value.numel()].view(value.shape)
            value.is_stored = True
            start += value.numel()
            if any(value is tensor for tensor in unsaved):
                continue
            if sum(size > 1 for size in value.shape) > 1:
                value.data.normal_(std=0.1, generator=generator)
            else:
                value.data += torch.rand(value.shape, generator=generator) * 0.6 - 0.3
        self.inputs = inputs.find(self.model)

    def run(self) -> Table:
        return inputs.run(self.model, self.inputs)

    @cached_property
    def offsets(self) -> Table:
        """For each saved float tensor, the offset of each of its elements in `values`."""
        positions = {
            name: torch.arange(span.start, span.stop, dtype=torch.float64).view(value.shape)
            for name, value in self.state.items()
            if (span := self.spans.get(id(value)))
        }
        return {name: value.long() for name, value in revert_weight_conversion(self.model, positions).items()}

    @cached_property
    def origins(self) -> dict[str, list[str]]:
        """For each saved tensor, its names in the model's state dict. A tied tensor has several."""
        spans = {name: span for name, value in self.state.items() if (span := self.spans.get(id(value)))}
        first_offsets = {name: int(offsets.flatten()[0]) for name, offsets in self.offsets.items()}
        return {
            saved: [name for name, span in spans.items() if first in span] for saved, first in first_offsets.items()
        }

    @cached_property
    def first_uses(self) -> dict[str, int]:
        """For each saved tensor that the inputs reach, its rank in the order of first use."""
        with FirstUses() as uses:
            self.run()
        times = {saved: uses.order.get(id(self.state[names[0]])) for saved, names in self.origins.items()}
        return {saved: time for saved, time in times.items() if time is not None}

    def origin(self, saved: str) -> str:
        """The name in the model's state dict that best matches a saved tensor's name."""
        names = self.origins.get(saved, [saved])
        ending = saved.split(".")[-2:]
        return saved if saved in names else next((name for name in names if name.split(".")[-2:] == ending), names[0])

    def module(self, saved: str) -> Any:
        """The module that holds a saved tensor."""
        try:
            return self.model.get_submodule(self.origin(saved).rpartition(".")[0])
        except AttributeError:
            return self.model
