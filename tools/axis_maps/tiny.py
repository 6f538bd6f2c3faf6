"""Shrinking a default config to one whose model runs in milliseconds."""

import copy
import dataclasses
import inspect
import re
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedConfig

from .corrections import CONVENTIONS
from .document import Table

SIZES = {"vocab": 101, "position": 44, "layer": 4, "mlp": 40, "head": 6, "embed": 96, "expert": 6, "token_type": 2}
OTHER_MLP_SIZES = {"expert_mlp": 24, "shared_mlp": 56, "dense_mlp": 72}
# Ids that a config names are moved here, and the inputs' ordinary tokens come after them.
FIRST_SPECIAL_ID, FIRST_PLAIN_ID = 10, 40
COMMON_KEYS = set(PreTrainedConfig().to_dict()) | {"num_labels", "transformers_version"}


def role(axis: str) -> str:
    """`vision.layer` and `decoder_layer` are layers."""
    name = axis.rpartition(".")[2]
    return next((own for own in ("kv_head", "head_dim", "token_type") if name.endswith(own)), name.rpartition("_")[2])


def is_count(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def get(settings: Table, key: str) -> Any:
    value: Any = settings
    for part in key.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value


def edited(settings: Table, changes: Table) -> Table:
    """A copy with these dotted keys set. TOML has no null, so "null" stands for it."""
    settings = copy.deepcopy(settings)
    for key, value in changes.items():
        *path, last = key.split(".")
        table = settings
        for part in path:
            table = table.setdefault(part, {})
        table[last] = None if value == "null" else copy.deepcopy(value)
    return settings


def declared_defaults(kind: Any) -> Table:
    """What the config class takes each of its arguments to be, before it computes any."""
    declared = {name: own.default for name, own in inspect.signature(kind.__init__).parameters.items()}
    declared |= {own.name: own.default for own in dataclasses.fields(kind)}
    missing = (dataclasses.MISSING, inspect.Parameter.empty)
    return {name: None if any(value is own for own in missing) else value for name, value in declared.items()}


def sub_configs(config: Any) -> dict[str, Any]:
    return {key: value for key, value in vars(config).items() if isinstance(value, PreTrainedConfig)}


def axis_keys(config: Any, given: Table) -> dict[str, str]:
    """The config key of each axis: the given one, or the first usual spelling that the config has."""
    declared, settings = declared_defaults(type(config)), config.to_dict()
    keys: Table = {}
    for axis, spellings in CONVENTIONS["keys"].items():
        known = [key for key in spellings if key in settings and key not in (*keys.values(), *given.values())]
        known.sort(key=lambda key: key not in declared)
        if known:
            keys[axis] = known[0]
    if "qk_rope_head_dim" in settings:
        # In latent attention it is only the rotary part of a head.
        keys["head_dim"] = ""
    if "expert_mlp" in keys and settings.get(keys.get("expert", "")):
        # The experts hold nearly all of such a model, so `mlp` is their width.
        keys |= {"dense_mlp": keys.get("dense_mlp", keys.get("mlp")), "mlp": keys.pop("expert_mlp")}
    return {axis: key for axis, key in (keys | given).items() if key}


def layers_of_each_kind(lists: list[Any], count: int) -> list[int]:
    """A few layers that show each kind, beginning with the first and ending with the last."""
    first_of_kind: dict[str, int] = {}
    for layer in range(count):
        first_of_kind.setdefault(repr([items[layer] for items in lists]), layer)
    chosen = {*list(first_of_kind.values())[:5], count - 1}
    spare = (layer for layer in range(count) if layer not in chosen)
    layers = sorted([*chosen, *list(spare)[: max(0, SIZES["layer"] - len(chosen))]])
    return layers + [count - 1] * (SIZES["layer"] - len(layers))


def smaller(key: str, value: Any, width: Any, vocab: Any) -> Any:
    """A small value for a key that is no axis's, or the same value."""
    if value is not None and key in CONVENTIONS["tiny"]:
        return CONVENTIONS["tiny"][key]
    if isinstance(value, float) and "eps" in key:
        # No two are equal, and none is a round number, so a norm's epsilon shows which key it came from.
        return float(f"{value * (1 + sum(key.encode()) % 499 / 1000):.4g}")
    if not is_count(value):
        return value
    if "vocab" in key and value > SIZES["vocab"]:
        return SIZES["vocab"]
    if value > 32 and re.search("dim|size|rank|width|channels|d_", key):
        return SIZES["embed"] if value == width else SIZES["vocab"] if value == vocab else 32
    if value > 4 and key.endswith(("heads", "layers")):
        return 4 if key.endswith("heads") else 2
    return value


def shrunk(config: Any, given: Table, shared_heads: bool, free_head_dim: bool, ids: Iterator[int]) -> Table:
    """The arguments for a tiny config of the same class. What the class computes by itself is left to it."""
    declared, settings, keys = declared_defaults(type(config)), config.to_dict(), axis_keys(config, given)
    usual = type(config)().to_dict()
    tiny = {key: value for key, value in settings.items() if value != usual.get(key)}
    width, vocab, depth = (get(settings, keys.get(axis, "")) for axis in ("embed", "vocab", "layer"))
    for key, value in settings.items():
        if key in COMMON_KEYS:
            continue
        if re.search(r"token_(id|index)$|^(pad|bos|eos|unk|mask)_index$", key):
            usual_id = {"pad": 0, "bos": 1, "eos": 2}.get(key.partition("_")[0])
            tiny[key] = usual_id if usual_id is not None else None if value is None else next(ids)
            continue
        is_argument = declared.get(key) is not None or key in tiny or key in CONVENTIONS["tiny"]
        if is_argument and (small := smaller(key, value, width, vocab)) != value:
            tiny[key] = small

    sizes = SIZES | {"kv_head": 2 if shared_heads else 6, "head_dim": 32 if free_head_dim else 16}
    lists = {key: value for key, value in settings.items() if isinstance(value, list | tuple) and len(value) == depth}
    lists = {key: list(value) for key, value in lists.items() if key not in CONVENTIONS["tiny"] and depth > 1}
    if lists:
        layers = layers_of_each_kind(list(lists.values()), depth)
        tiny |= {key: [items[layer] for layer in layers] for key, items in lists.items()}
        sizes["layer"] = len(layers)
    for axis, key in keys.items():
        is_off = axis in ("expert", "token_type") and not get(settings, key)
        if not is_off and not (axis in OTHER_MLP_SIZES and get(settings, key) == 0):
            tiny = edited(tiny, {key: OTHER_MLP_SIZES.get(axis, sizes[role(axis)])})
    for key, sub_config in sub_configs(config).items():
        stated = {name: value for name, value in tiny.get(key, {}).items() if value != settings[key].get(name)}
        tiny[key] = shrunk(sub_config, {}, shared_heads, free_head_dim, ids) | stated
        if sub_config.model_type:
            tiny[key]["model_type"] = sub_config.model_type
    return tiny


def attempts(config: Any, given: Table) -> Iterator[Table]:
    """Tiny configs to try, the most telling first: many models need heads that fill the width, or that share nothing."""
    for shared_heads, free_head_dim in [(True, True), (True, False), (False, True), (False, False)]:
        ids = iter(range(FIRST_SPECIAL_ID, FIRST_PLAIN_ID))
        yield shrunk(config, given, shared_heads, free_head_dim, ids)
