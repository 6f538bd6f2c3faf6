"""Writes tests/data/golden/algebra.json from JAX: golden_algebra.py FILE."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from golden_files import named, write

RNG = np.random.default_rng(0)
FLOAT8 = {"f8e4m3fn": jnp.float8_e4m3fn, "f8e5m2": jnp.float8_e5m2}
DTYPES = {"i8": jnp.int8, "i32": jnp.int32, "bf16": jnp.bfloat16, "f16": jnp.float16, "f32": jnp.float32, **FLOAT8}


def sixteenths(*shape):
    return (RNG.integers(-16, 17, shape) / 16).astype(np.float32)


def with_names(array, names):
    return named(array, **dict(zip(names, array.shape, strict=True)))


def decomposition(op, function, inputs, outputs):
    """`inputs` are pairs of an array and a letter for each of its axes; `outputs` has the letters of each result."""
    arrays = [array for array, _ in inputs]

    def loss(arrays):
        return sum(jnp.sin(result).sum() for result in function(*arrays))

    def squared_slopes(arrays):
        return sum((slope**2).sum() for slope in jax.grad(loss)(arrays)) / 16

    def everything(arrays):
        return function(*arrays), jax.grad(loss)(arrays), jax.grad(squared_slopes)(arrays)

    def like_inputs(arrays):
        return [with_names(array, names) for array, (_, names) in zip(arrays, inputs, strict=True)]

    results, first, second = jax.jit(everything)(arrays)
    return {
        "name": "_".join([op, *map(str, arrays[0].shape)]),
        "op": op,
        "inputs": like_inputs(arrays),
        "results": [with_names(result, names) for result, names in zip(results, outputs, strict=True)],
        "gradient": like_inputs(first),
        "second_gradient": like_inputs(second),
    }


def decompositions():
    def dominant(size):
        """Two matrices that are not symmetric, and whose symmetric parts have distinct positive eigenvalues."""
        return sixteenths(2, size, size) + np.diag(np.arange(size, dtype=np.float32) * 2 + 3)

    def eigh(a):
        values, vectors = jnp.linalg.eigh(a)
        return values, vectors * vectors[:, :1]

    yield decomposition("cholesky", lambda a: [jnp.linalg.cholesky(a)], [(dominant(4), "nij")], ["nij"])
    yield decomposition("eigh", eigh, [(dominant(5), "nij")], ["nj", "nij"])
    for shape in [(2, 5, 3), (2, 3, 3), (2, 2, 4)]:
        a = sixteenths(*shape) + 2 * np.eye(*shape[1:], dtype=np.float32)
        yield decomposition("qr", lambda a: list(jnp.linalg.qr(a)), [(a, "nij")], ["nik", "nkj"])
    for op, lower in [("solve_lower", True), ("solve_upper", False)]:

        def solve(a, b, lower=lower):
            return [jax.scipy.linalg.solve_triangular(a, b, lower=lower)]

        yield decomposition(op, solve, [(dominant(4), "nij"), (sixteenths(2, 4, 3), "nik")], ["njk"])


def product(left, right, result):
    dtypes = [DTYPES[left], DTYPES[right]]
    arrays = [RNG.integers(-128, 128, shape) if left == "i8" else sixteenths(*shape) * 7 for shape in [(3, 6), (6, 2)]]

    def multiply(arrays):
        a, b = (jnp.asarray(array).astype(dtype) for array, dtype in zip(arrays, dtypes, strict=True))
        return jax.lax.dot(a, b, preferred_element_type=DTYPES[result])

    case = {"name": f"{left}_{right}", "dtypes": [left, right, result], "result": with_names(multiply(arrays), "ik")}
    case["inputs"] = list(map(with_names, arrays, ["ij", "jk"]))
    if left != "i8":
        slopes = jax.grad(lambda arrays: (multiply(arrays) ** 2).sum() / 64)(arrays)
        case["gradient"] = list(map(with_names, slopes, ["ij", "jk"]))
    return case


def rounding(name):
    """Each number of the format, each tie between two of them, the f32 on either side of it, and what is too large."""
    numbers = np.arange(128, dtype=np.uint8).view(FLOAT8[name]).astype(np.float32)
    numbers = numbers[np.isfinite(numbers)]
    edges = np.append(numbers, 2 * numbers[-1] - numbers[-2])
    ties = (edges[1:] + edges[:-1]) / 2
    values = np.concatenate([numbers, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), -ties[::8]])
    values = np.append(values, [-0.0, 1e-30, 1e30, np.inf, -np.inf, np.nan]).astype(np.float32)
    rounded = values.astype(FLOAT8[name])
    return {"name": name, "input": with_names(values, "i"), "result": with_names(rounded.astype(np.float32), "i")}


PRODUCTS = [
    ("i8", "i8", "i32"),
    ("bf16", "bf16", "f32"),
    ("f16", "f16", "f32"),
    ("f8e4m3fn", "f8e4m3fn", "f32"),
    ("f8e4m3fn", "f8e5m2", "f32"),
]
write(
    sys.argv[1],
    decompositions=decompositions(),
    products=[product(*dtypes) for dtypes in PRODUCTS],
    roundings=map(rounding, FLOAT8),
)
