"""Writes tests/data/golden/departures.json from Haliax: golden_departures.py FILE."""

import math
import sys

import haliax as hax
import haliax.nn as hnn
import haliax.state_dict
import jax
import jax.numpy as jnp
import numpy as np
from golden_files import named, write

RNG = np.random.default_rng(0)
KEY = jax.random.key(0)
V, E = hax.Axis("v", 5), hax.Axis("e", 3)


def floats(**sizes):
    return named(RNG.integers(-16, 17, math.prod(sizes.values())) / 16, **sizes)


def case(name, function, *inputs):
    return {"name": name, "inputs": inputs, "result": function(*inputs)}


def attention(query, key, value, mask=None):
    return hnn.attention.dot_product_attention("key", "d", query, key, value, mask=mask)


def arrays():
    x, counts = named([1.0, 2, 3, 4, 5], v=5), named([1, 2, 3, 4, 9], v=5)
    index, pair = named([-1, 7, 2, -5], i=4), named([8.0, 9.0], v=2)
    yield case("function_of_integers", hax.sqrt, counts)
    yield case("quotient", lambda x: x / 2, counts)
    yield case("remainder", lambda x: x % 3, index)
    yield case("sum_of_booleans", lambda x: (x > 2) + (x < 2), x)
    yield case("cumsum_of_bytes", lambda x: hax.cumsum(x.astype(jnp.int8), "v").astype(jnp.int32), counts * 12)
    yield case("rename_missing", lambda x: x.rename({"absent": "new"}), x)
    yield case("negative_host_index", lambda x: x["v", -1], x)
    yield case("host_range", lambda x: x["v", -2:9], x)
    yield case("take", lambda x, index: x["v", index], x, index)
    yield case("scatter_add", lambda x, index: x.at["v", index].add(10.0), x, index)
    yield case("negative_start", lambda x, start: hax.slice(x, {"v": start.array}, {"v": 2}), x, named(-3))
    yield case("negative_update", lambda x, start, new: hax.updated_slice(x, {"v": start}, new), x, named(-3), pair)
    yield case("read_past_end", lambda x, start: x["v", hax.ds(start.array, 2)], x, named(4))
    yield case("write_past_end", lambda x, start, new: x.at["v", hax.ds(start.array, 2)].set(new), x, named(4), pair)
    yield case("index_order", lambda x, index: x["v", index], floats(a=2, v=5, b=2), named([4, 0, 1, 3], i=2, b=2))
    yield case("broadcast_order", lambda x: x.broadcast_axis((E, V)), floats(a=2, e=3))
    logits = floats(n=12, v=5)
    yield case("categorical", lambda logits: hax.random.categorical(KEY, logits.astype(jnp.bfloat16), "v"), logits)
    yield case("large_seed", lambda: hax.random.uniform(jax.random.key(2**33 + 1), V))


def layers():
    x, counts = floats(v=5), named([1, 2, 3, 4, 9], v=5)
    yield case("gelu", hnn.gelu, x * 3)
    yield case("linear_init", lambda: hnn.Linear.init(V, E, key=KEY).weight)
    yield case("embedding_init", lambda: hnn.Embedding.init(V, E, key=KEY).weight)
    yield case(
        "embedding_lookup", lambda table, ids: hnn.Embedding(table, V, E)(ids), floats(v=5, e=3), named([7], i=1)
    )
    yield case("rms_norm", lambda x, weight, bias: hnn.RmsNorm(V, weight, bias)(x), x, floats(v=5), floats(v=5))
    yield case("norm_of_bf16", lambda x: hnn.LayerNorm.init(V)(x.astype(jnp.bfloat16)).astype(jnp.float32), x * 0 + 1)
    yield case("norm_of_integers", hnn.LayerNorm.init(V), counts)
    classes = named([4, 0], n=2)
    yield case("cross_entropy", lambda x, y: hnn.cross_entropy_loss(x, V, hnn.one_hot(y, V)), floats(n=2, v=5), classes)

    query, key, value = floats(position=2, d=2), floats(key=3, d=2), floats(key=3, d=2)
    yield case("masked_row", attention, query, key, value, named([False] * 4 + [True] * 2, position=2, key=3))
    yield case("batched_mask", attention, query, key, value, named([True, False, True] * 4, n=2, position=2, key=3))
    yield case("attention_order", attention, floats(d=2, position=2), key, value)

    outputs = (hax.Axis("head", 2), hax.Axis("d", 2))
    layer = hnn.Linear(floats(head=2, d=2, v=5), floats(head=2, d=2), V, outputs)
    stored = haliax.state_dict.to_torch_compatible_state_dict(layer)
    weight, bias = named(stored["weight"], out=4, v=5), named(stored["bias"], out=4)
    yield case("state_dict", lambda x, _weight, _bias: layer(x), x, weight, bias)

    layer = hnn.Linear(floats(e=3, v=5), None, V, E)
    yield case("linear_matches_output", lambda x, _weight: layer(x), floats(v=5, e=3), layer.weight)
    query, key = floats(position=2, head=2, d=2), floats(key=3, kv_head=2, d=2)
    yield case("heads_under_two_names", attention, query, key, key)


def agreements():
    counts = named([1, 2, 3, 4, 9], v=5)
    yield case("standardize_integers", lambda x: hnn.standardize(x, V), counts)
    yield case("standardize_booleans", lambda x: hnn.standardize(x, V), counts > 2)
    query, key = floats(position=2, head=2, d=2), floats(batch=2, key=3, head=2, d=2)
    yield case("batched_keys", attention, query, key, floats(key=3, head=2, d=2))
    mask = named([True, False, True, True, True, False], batch=2, key=3)
    yield case("batched_keys_values_and_mask", attention, query, key, floats(batch=2, key=3, head=2, d=2), mask)


write(sys.argv[1], departures=[*arrays(), *layers()], agreements=agreements())
