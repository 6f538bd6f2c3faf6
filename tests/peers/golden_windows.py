"""Writes tests/data/golden/windows.json from Haliax and JAX: golden_windows.py FILE."""

import math
import sys

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from golden_files import encode, named, write

RNG = np.random.default_rng(0)
CASES = []


def floats(**sizes):
    """Sixteenths, which are short to write and exact in bf16."""
    return named(RNG.integers(-16, 17, math.prod(sizes.values())) / 16, **sizes)


def distinct(**sizes):
    count = math.prod(sizes.values())
    return named((RNG.permutation(count) - count // 2) / 16, **sizes)


def case(name, op, inputs, function, **args):
    def loss(inputs):
        return jnp.sin(function(*inputs).array).sum()

    def squared_slopes(inputs):
        return sum((leaf**2).sum() for leaf in jax.tree.leaves(eqx.filter_grad(loss)(inputs))) / 16

    def everything(inputs):
        return function(*inputs), eqx.filter_grad(loss)(inputs), eqx.filter_grad(squared_slopes)(inputs)

    result, first, second = eqx.filter_jit(everything)(inputs)
    entry = {"name": name, "op": op, "args": args, "inputs": [encode(x) for x in inputs], "result": encode(result)}
    for key, slopes in [("gradient", first), ("second_gradient", second)]:
        entry[key] = [encode(slope) for slope, x in zip(slopes, inputs, strict=True) if x.dtype == np.float32]
    CASES.append(entry)


def each(value, count):
    return tuple(value) if isinstance(value, list) else (value,) * count


def pairs(args, count):
    before, after = args.get("padding", [0, 0])
    return tuple(zip(each(before, count), each(after, count), strict=True))


def like(x, values):
    """`values` under the names of `x`."""
    return hax.named(values, tuple(axis.resize(size) for axis, size in zip(x.axes, values.shape, strict=True)))


def convolutions():
    def by_lax(x, kernel, args):
        """For [batch, channel, spatial…] and [out, channel, spatial…]."""
        count = x.ndim - 2
        return jax.lax.conv_general_dilated(
            x,
            kernel,
            each(args.get("stride", 1), count),
            "SAME" if args.get("same") else pairs(args, count),
            rhs_dilation=each(args.get("dilation", 1), count),
            feature_group_count=args.get("groups", 1),
        )

    def by_haliax(layer, x, kernel, spatial, args):
        count, groups = len(spatial), args.get("groups", 1)
        module = layer.init(
            tuple(spatial),
            x.resolve_axis("channel"),
            kernel.resolve_axis("out"),
            tuple(kernel.axis_size(name) for name in spatial),
            stride=each(args.get("stride", 1), count),
            padding=pairs(args, count),
            dilation=each(args.get("dilation", 1), count),
            groups=groups,
            use_bias=False,
            key=jax.random.key(0),
        )
        weight = kernel.rearrange([axis.name for axis in module.weight.axes])
        return eqx.tree_at(lambda module: module.weight, module, weight)(x)

    def forward(name, x, kernel, spatial, **args):
        def function(x, kernel):
            return by_haliax(hax.nn.Conv, x, kernel, spatial, args)

        case(name, "conv", [x, kernel], function, spatial=spatial, **args)

    forward("conv_1d", floats(channel=2, t=6), floats(out=3, channel=2, t=3), ["t"])
    forward(
        "conv_causal", floats(n=2, t=6, channel=2), floats(t=3, channel=2, out=2), ["t"], dilation=2, padding=[4, 0]
    )
    image, yx = floats(n=2, y=4, x=5, channel=2), ["y", "x"]
    forward("conv_2d", image, floats(out=2, channel=2, y=3, x=3), yx, stride=2, padding=[1, 1])
    forward("conv_pointwise", image, floats(out=3, channel=2, y=1, x=1), yx, stride=2)
    uneven = {"stride": [1, 3], "dilation": [2, 1], "padding": [[2, 0], [0, 3]]}
    forward("conv_uneven", image, floats(x=2, out=2, y=2, channel=2), yx, **uneven)
    forward("conv_two_batch_axes", floats(a=2, channel=2, b=2, t=4), floats(out=2, channel=2, t=2), ["t"], stride=2)
    forward("conv_groups", floats(n=2, channel=4, t=5), floats(out=6, channel=2, t=2), ["t"], groups=2, stride=2)
    forward("conv_depthwise", image, floats(out=2, channel=1, y=3, x=3), yx, groups=2, padding=[1, 1])
    volume, zyx = floats(n=1, z=3, y=3, x=4, channel=2), ["z", "y", "x"]
    forward("conv_3d", volume, floats(out=2, channel=2, z=2, y=2, x=2), zyx, stride=[1, 2, 2], padding=[0, 1])

    def same(x, kernel):
        return like(x.rename({"channel": "out"}), by_lax(x.array, kernel.array, {"same": True, "stride": 2}))

    inputs = [floats(n=1, channel=2, y=4, x=5), floats(out=2, channel=2, y=3, x=4)]
    case("conv_same", "conv", inputs, same, spatial=yx, same=True, stride=2)

    def transposed(name, x, kernel, sizes, **args):
        def function(x, kernel):
            shape = (x.axis_size("n"), kernel.axis_size("out") * args.get("groups", 1), *sizes.values())
            transpose = jax.linear_transpose(lambda v: by_lax(v, kernel.array, args), jnp.zeros(shape))
            return like(x.rename({"channel": "out"}), transpose(x.array)[0])

        case(name, "conv_transpose", [x, kernel], function, spatial=list(sizes), **args)

    line, image = floats(n=2, channel=4, t=3), floats(n=1, channel=2, y=2, x=3)
    transposed("transpose_groups", line, floats(channel=4, out=3, t=2), {"t": 7}, groups=2, stride=2, dilation=2)
    kernel = floats(channel=2, out=2, y=3, x=3)
    transposed("transpose_2d", image, kernel, {"y": 4, "x": 5}, stride=2, padding=[1, 1], output_padding=[1, 0])
    transposed("transpose_same", image, kernel, {"y": 4, "x": 12}, stride=[2, 4], same=True)
    transposed("transpose_cropped", line, floats(channel=4, out=1, t=2), {"t": 5}, stride=3, padding=[3, 0])
    volume = floats(n=1, channel=1, z=2, y=2, x=1)
    transposed("transpose_3d", volume, floats(channel=1, out=2, z=2, y=1, x=2), {"z": 4, "y": 3, "x": 2}, stride=2)

    def flipped(x, kernel):
        backwards = hax.named(kernel.array[..., ::-1], kernel.axes)
        return by_haliax(hax.nn.ConvTranspose, x, backwards, ["t"], {"stride": 2, "padding": [1, 0]})

    inputs = [line, floats(out=2, channel=4, t=3)]
    case("transpose_haliax", "conv_transpose", inputs, flipped, spatial=["t"], stride=2, padding=[1, 0])


def pooling():
    def pool(name, op, x, window, **args):
        def function(x):
            padding = "SAME" if args.get("same") else pairs(args, len(window))
            axes = tuple(hax.Axis(*axis) for axis in window.items())
            return getattr(hax.nn, op)(axes, x, stride=each(args.get("stride", 1), len(window)), padding=padding)

        case(f"{op}_{name}", op, [x], function, window=list(window.items()), **args)

    for op in ["max_pool", "mean_pool"]:
        pool("1d", op, distinct(t=7, channel=2), {"t": 2}, stride=3)
        pool("2d", op, distinct(n=1, y=4, x=5, channel=2), {"y": 3, "x": 3}, stride=2, padding=[1, 1])
        pool("3d", op, distinct(z=3, y=3, x=3), {"z": 2, "y": 3, "x": 2}, stride=[2, 1, 1], same=True)
    pool("ties", "max_pool", named([1.0, 1, 0, 1, 1, 1, 0, 0, 1], y=3, x=3), {"y": 2, "x": 2}, padding=[1, 0])


def indexing():
    table = named([0.5, 0.25, 1, 0.5, -1, 0, 0.75, 2], v=4, e=2)
    # Position 0 ties with its old entry, position 2 has two equal updates, and 9 is out of range.
    index, updates = named([0, 2, 9, 2, 0, 3], i=6), named([0.5, 1, -2, 3, 7, 7, -2, 3, 0.5, 0, 1, 1], i=6, e=2)
    for mode in ["set", "min", "max"]:

        def scatter(x, index, updates, mode=mode):
            return like(x, getattr(x.array.at[index.array], mode)(updates.array, mode="drop"))

        def by_row(x, index, updates, mode=mode):
            return like(x, jax.vmap(lambda x, i, u: getattr(x.at[i], mode)(u))(x.array, index.array, updates.array))

        case(f"scatter_{mode}", f"scatter_{mode}", [table, index, updates], scatter, axis="v")
        inputs = [floats(n=2, v=3), named([0, 2, 0, 1, 1, 1], n=2, i=3), floats(n=2, i=3)]
        case(f"scatter_{mode}_by_row", f"scatter_{mode}", inputs, by_row, axis="v")

    def update(x, starts, new):
        return hax.updated_slice(x, {"t": starts}, new).rearrange(x.axes)

    def read(x, starts):
        return like(x, jax.vmap(lambda x, start: jax.lax.dynamic_slice_in_dim(x, start, 2, 1))(x.array, starts.array))

    cache, starts = floats(n=3, head=2, t=4), named([0, 3, 1], n=3)
    case("update_slice_by_row", "update_slice", [cache, starts, floats(n=3, head=2, t=2)], update, axis="t")
    case("dynamic_slice_by_row", "dynamic_slice", [cache, starts], read, axis="t", size=2)
    case("strided_slice", "strided_slice", [floats(t=9, e=2)], lambda x: x["t", 1:8:3], start=1, end=8, step=3)
    for mode, size, before, after in [
        ("edge", 3, 2, 1),
        ("reflect", 4, 3, 1),
        ("reflect", 3, 7, 5),
        ("reflect", 1, 1, 2),
    ]:

        def pad(x, mode=mode, margins=(before, after)):
            return like(x, jnp.pad(x.array, ((0, 0), margins), mode=mode))

        case(f"pad_{mode}_{size}", f"pad_{mode}", [floats(e=2, t=size)], pad, before=before, after=after)


def functions():
    factors = named([0.5, -2, 1.5, 0.75, 1, 0, 3, 0.5, -1, 2, 0, 0, 2, 1, 0.5], e=3, t=5)
    case("prod_with_zeros", "prod", [factors], lambda x: hax.prod(x, "t"), axis=["t"])
    case("prod_of_two_axes", "prod", [floats(t=3, n=2, e=2)], lambda x: hax.prod(x, ("e", "t")), axis=["e", "t"])
    case("cummax", "cummax", [distinct(t=7, e=2)], lambda x: like(x, jax.lax.cummax(x.array, 0)))
    case("top_k", "top_k", [named([1.0, 3, 3, 2, 1, 3, 3, 0], t=4, e=2)], lambda x: hax.top_k(x, "t", 3)[0], k=3)
    case("tan", "tan", [floats(t=6)], hax.tan)
    case("atan2", "atan2", [named([1.0, 1, -1, -2, 0, 0, 3], t=7), named([2.0, -1, -3, 1, -1, 1, 0], t=7)], hax.arctan2)


def permutations():
    # JAX sorts twice from 1,626 entries on. Of a long permutation, the start is enough.
    for seed, size in [(0, 0), (0, 1), (1, 10), (2, 1625), (2, 1626), (3, 100_000)]:
        start = jax.random.permutation(jax.random.key(seed), size)[:16].tolist()
        yield {"name": f"permutation_{size}", "seed": seed, "size": size, "start": start}


for group in [convolutions, pooling, indexing, functions]:
    group()
write(sys.argv[1], cases=CASES, permutations=permutations())
