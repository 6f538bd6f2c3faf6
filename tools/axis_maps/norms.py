"""Finding a norm's kind, epsilon and offset by running it."""

import torch

from .document import Table
from .inputs import noise
from .specimen import Specimen
from .survey import Rule


def describe(specimen: Specimen, rule: Rule, settings: Table) -> Table | None:
    """The `[norms]` entry for the weight of an RMS norm or a layer norm. Returns None for any other tensor."""
    module = specimen.module(rule.first_tensor)
    weight = getattr(module, "weight", None)
    if "norm" not in type(module).__name__.lower() or not rule.name.endswith(".weight") or len(rule.dims) != 1:
        return None
    epsilons = [value for name, value in vars(module).items() if "eps" in name and isinstance(value, float)]
    if weight is None or weight.ndim != 1 or len(epsilons) != 1:
        return None
    shift = module.bias if torch.is_tensor(getattr(module, "bias", None)) else 0
    sample = noise(1, 2, len(weight)) + 1
    try:
        with torch.no_grad():
            output = module(sample) - shift
    except Exception:  # This norm needs a gate input, or a different input layout.
        return None
    nested = {
        f"{path}.{key}": value
        for path, table in settings.items()
        if isinstance(table, dict)
        for key, value in table.items()
    }
    epsilon = next(
        (key for key, value in (settings | nested).items() if value == epsilons[0] and "eps" in key), epsilons[0]
    )
    for kind, centred in [("rms", sample), ("layer", sample - sample.mean(-1, keepdim=True))]:
        normed = centred * (centred.square().mean(-1, keepdim=True) + epsilons[0]).rsqrt()
        for offset in (0, 1):
            if output.shape == sample.shape and torch.allclose(output, normed * (offset + weight), atol=1e-4):
                return {"kind": kind, "epsilon": epsilon} | ({"offset": offset} if offset else {})
    return None
