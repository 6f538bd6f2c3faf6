"""Writing golden files in the encoding of tests/data/golden/README.md."""

import json
from importlib.metadata import version
from pathlib import Path

import haliax as hax
import numpy as np


def named(values, **sizes):
    values = np.asarray(values)
    values = values.astype({"f": np.float32, "b": bool}.get(values.dtype.kind, np.int32))
    return hax.named(values.reshape(tuple(sizes.values())), tuple(hax.Axis(*axis) for axis in sizes.items()))


def encode(array):
    values = np.asarray(array.array).ravel()
    dtype = {"float32": "f32", "int32": "i32", "bool": "bool"}[values.dtype.name]
    data = [float(str(x)) if np.isfinite(x) else str(x) for x in values] if dtype == "f32" else values.tolist()
    return {"axes": [[axis.name, axis.size] for axis in array.axes], "dtype": dtype, "data": data}


def write(path, **lists):
    """Each list has one case on each line."""
    parts = ['"meta": ' + json.dumps({package: version(package) for package in ["jax", "marin-haliax"]})]
    for name, cases in lists.items():
        lines = ",\n".join(json.dumps(case, separators=(",", ":"), default=encode) for case in cases)
        parts.append(f'"{name}": [\n{lines}\n]')
    Path(path).write_text("{" + ",\n".join(parts) + "}\n")
