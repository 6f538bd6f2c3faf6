"""Shrinking a default config so that its model runs in milliseconds."""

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
# Special token ids in a config are renumbered from the first value. The inputs' ordinary tokens start at the second.
FIRST_SPECIAL_ID, FIRST_PLAIN_ID = 10, 40
COMMON_KEYS = set(PreTrainedConfig().to_dict()) | {"num_labels", "transformers_version"}


def role(axis: str) -> str:
    """The role of an axis. For example, `vision.layer` and `decoder_layer` both have the role `layer`."""
    name = axis.rpartition(".")[2]
    return next(
        (compound for compound in ("kv_head", "head_dim", "token_type") if name.endswith(compound)),
        name.rpartition("_")[2],
    )


def is_count(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def get(settings: Table, key: str) -> Any:
    """The value at a dotted key, or None if it is missing."""
    value: Any = settings
    for part in key.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value


def edited(settings: Table, changes: Table) -> Table:
    """A copy of `settings` with these dotted keys set. TOML has no null, so the string "null" means None."""
    settings = copy.deepcopy(settings)
    for key, value in changes.items():
        *path, last = key.split(".")
        table = settings
        for part in path:
            table = table.setdefault(part, {})
        table[last] = None if value == "null" else copy.deepcopy(value)
    return settings


def declared_defaults(config_class: Any) -> Table:
    """The declared default of each argument of a config class, before the class computes any values."""
    declared = {
        name: parameter.default for name, parameter in inspect.signature(config_class.__init__).parameters.items()
    }
    declared |= {field.name: field.default for field in dataclasses.fields(config_class)}
    missing = (dataclasses.MISSING, inspect.Parameter.empty)
    return {name: None if any(value is marker for marker in missing) else value for name, value in declared.items()}


def sub_configs(config: Any) -> dict[str, Any]:
    return {key: value for key, value in vars(config).items() if isinstance(value, PreTrainedConfig)}


def axis_keys(config: Any, overrides: Table) -> dict[str, str]:
    """The config key of each axis: the one in `overrides`, or else the first usual spelling that the config has."""
    declared, settings = declared_defaults(type(config)), config.to_dict()
    keys: Table = {}
    for axis, spellings in CONVENTIONS["keys"].items():
        present = [key for key in spellings if key in settings and key not in (*keys.values(), *overrides.values())]
        present.sort(key=lambda key: key not in declared)
        if present:
            keys[axis] = present[0]
    if "qk_rope_head_dim" in settings:
        # In latent attention, `head_dim` is only the rotary part of a head, so it is not an axis.
        keys["head_dim"] = ""
    if "expert_mlp" in keys and settings.get(keys.get("expert", "")):
        # The experts hold nearly all the weights of such a model, so `mlp` refers to their width.
        keys |= {"dense_mlp": keys.get("dense_mlp", keys.get("mlp")), "mlp": keys.pop("expert_mlp")}
    return {axis: key for axis, key in (keys | overrides).items() if key}


def layers_of_each_kind(lists: list[Any], count: int) -> list[int]:
    """The indices of a few layers that cover each kind in the per-layer `lists`, including the first and last layer."""
    first_of_kind: dict[str, int] = {}
    for layer in range(count):
        first_of_kind.setdefault(repr([items[layer] for items in lists]), layer)
    chosen = {*list(first_of_kind.values())[:5], count - 1}
    spare = (layer for layer in range(count) if layer not in chosen)
    layers = sorted([*chosen, *list(spare)[: max(0, SIZES["layer"] - len(chosen))]])
    return layers + [count - 1] * (SIZES["layer"] - len(layers))


def smaller(key: str, value: Any, width: Any, vocab: Any) -> Any:
    """A small value for a config key that is not an axis, or the same value if it needs no shrinking."""
    if value is not None and key in CONVENTIONS["tiny"]:
        return CONVENTIONS["tiny"][key]
    if isinstance(value, float) and "eps" in key:
        # Give each epsilon key a distinct, non-round value, so that a norm's epsilon identifies its key.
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


def shrunk(config: Any, key_overrides: Table, shared_heads: bool, free_head_dim: bool, ids: Iterator[int]) -> Table:
    """The arguments for a tiny config of the same class. Values that the class computes are mostly left to it.

    `shared_heads` asks for fewer KV heads than query heads, and `free_head_dim` for a head size other than the width
    divided by the number of heads. `ids` supplies special token ids.
    """
    declared, settings, keys = declared_defaults(type(config)), config.to_dict(), axis_keys(config, key_overrides)
    defaults = type(config)().to_dict()
    tiny = {key: value for key, value in settings.items() if value != defaults.get(key)}
    width, vocab, depth = (get(settings, keys.get(axis, "")) for axis in ("embed", "vocab", "layer"))
    for key, value in settings.items():
        if key in COMMON_KEYS:
            continue
        if re.search(r"token_(id|index)$|^(pad|bos|eos|unk|mask)_index$", key):
            usual_id = {"pad": 0, "bos": 1, "eos": 2}.get(key.partition("_")[0])
            if usual_id is not None:
                tiny[key] = usual_id
            else:
                tiny[key] = None if value is None else next(ids)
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


def attempts(config: Any, key_overrides: Table) -> Iterator[Table]:
    """Tiny configs to try, the most informative first.

    Many models need the later ones, in which `head * head_dim` equals the width or each head has its own KV head.
    """
    for shared_heads, free_head_dim in [(True, True), (True, False), (False, True), (False, False)]:
        ids = iter(range(FIRST_SPECIAL_ID, FIRST_PLAIN_ID))
        yield shrunk(config, key_overrides, shared_heads, free_head_dim, ids)
