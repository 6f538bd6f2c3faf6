"""The model type being studied: its classes, the config keys of its axes, and the variants of its tiny config."""

import importlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from . import inputs, tiny
from .corrections import CONVENTIONS, Correction
from .document import Table
from .specimen import Specimen

# A type's first class becomes its main class, so the tasks whose classes contain most of the model come first.
TASKS = (
    "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT", "MASKED_LM", "CAUSAL_LM", "CTC", "",
    "PRETRAINING", "SEQUENCE_CLASSIFICATION", "TOKEN_CLASSIFICATION", "QUESTION_ANSWERING", "IMAGE_CLASSIFICATION",
    "AUDIO_CLASSIFICATION",
)  # fmt: skip
LABELS = {"id2label": {"0": "a", "1": "b", "2": "c"}, "label2id": {"a": 0, "b": 1, "c": 2}}


@dataclass(frozen=True)
class Scope:
    """A config that has its own layers: either the top-level config, or the nested config of a component."""

    component: str
    # The key of the nested config, such as `vision_config`. It is empty for the top-level config.
    key: str
    is_main: bool
    # The config object with its default values.
    default: Any
    # The config key of each axis.
    keys: dict[str, str]
    # For stacks whose length is not given by a single config key: the name before the index, and its axis.
    stacks: dict[str, str] = field(default_factory=dict)

    def axis(self, name: str) -> str:
        """The axis's name in the complete map, such as `vision.layer`."""
        return name if self.is_main or not self.key else f"{self.component}.{name}"

    def path(self, key: str) -> str:
        """The dotted path of one of this scope's keys in the top-level config."""
        return f"{self.key}.{key}" if self.key else key

    def within(self, settings: Table) -> Table:
        """This scope's part of the top-level settings."""
        nested: Table = settings[self.key] if self.key else settings
        return nested


@dataclass
class Variant:
    """A model class with a tiny config. `when` is the map formula that selects it, in the config that `scope` names."""

    name: str
    model_class: Any
    arguments: Table
    when: str | None = None
    scope: str = ""
    # The saved config has only the arguments and no computed values, as older and nested configs do.
    is_sparse: bool = False
    # The variant is listed in a correction.
    is_from_correction: bool = False
    # Its blocks may compute differently from the main variant's, even if they have the same tensors.
    rewires: bool = False
    settings: Table = field(init=False)
    specimen: Specimen = field(init=False)

    def __post_init__(self) -> None:
        self.settings = self.model_class.config_class.from_dict(tiny.edited(self.arguments, {})).to_dict()
        self.specimen = Specimen(self.model_class, self.settings)


def names_for(task: str) -> Table:
    """transformers' table of class names by model type, for one task. The empty task means the base models."""
    names: Table = getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES" if task else "MODEL_MAPPING_NAMES")
    return names


def language_model_types() -> list[str]:
    return sorted({*names_for("CAUSAL_LM"), *names_for("MASKED_LM")})


def is_numbered(name: str) -> bool:
    """Whether a tensor's name contains an index, such as that of a layer."""
    return any(segment.isdigit() for segment in name.split("."))


def is_plain(key: str) -> bool:
    """Whether a switch only adds a bias, ties tensors or scales a value. See conventions.toml."""
    return any(re.search(CONVENTIONS[category], key) for category in ("adding", "plain"))


def load_class(name: str) -> Any:
    """Imports `MODULE:CLASS`. A name without a module refers to a class of transformers."""
    module, _, class_name = name.rpartition(":")
    return getattr(importlib.import_module(module) if module else transformers, class_name)


class Subject:
    """A model type with its corrections. Its variants are built on first use."""

    def __init__(self, model_type: str, correction: Correction, mapped: set[str]) -> None:
        """`mapped` lists the model types that have their own maps, which a component can mount."""
        self.model_type, self.correction, self.mapped = model_type, correction, mapped
        listed = [names_for(task).get(model_type, ()) for task in TASKS]
        names = correction.classes or [
            name for entry in listed for name in ([entry] if isinstance(entry, str) else entry)
        ]
        if not names:
            raise ValueError(f"transformers has no model class for `{model_type}`; name one with --class")
        model_classes = [load_class(name) for name in dict.fromkeys(names) if name not in correction.ignore]
        # A multimodal type also lists the classes of its language model, which take a different config. Skip them.
        self.model_classes = [
            model_class for model_class in model_classes if model_class.config_class is model_classes[0].config_class
        ]
        self.default = self.model_classes[0].config_class()
        self.skipped: list[str] = []

    @cached_property
    def scopes(self) -> list[Scope]:
        """The top-level scope, followed by one for each nested config that has layers or handles images or audio."""
        text, nested = self.default.get_text_config(), []
        for key, config in tiny.sub_configs(self.default).items():
            keys = tiny.axis_keys(config, {})
            if "layer" in keys or "vision" in key or "audio" in key:
                nested.append(Scope(key.removesuffix("_config"), key, config is text, config, keys))
        is_main = not any(scope.is_main for scope in nested)
        keys = tiny.axis_keys(self.default, self.correction.keys) if is_main else {}
        return [Scope("", "", is_main, self.default, keys, self.correction.stacks), *nested]

    @cached_property
    def main(self) -> Variant:
        """The first tiny config that runs with the main class, with biases and tied weights turned on if possible."""
        failures = []
        switches = [scope.path(key) for scope in self.scopes for key in self.switch_keys(scope)]
        adding = {key: True for key in switches if re.search(CONVENTIONS["adding"], key.rpartition(".")[2])}
        untied = {key: value for key, value in adding.items() if "tie" not in key}
        attempts = list(tiny.attempts(self.default, self.correction.keys))
        for switches_on, arguments in itertools.product([adding, untied, {}], attempts):
            try:
                return self.of_class(
                    self.model_classes[0], tiny.edited(arguments, switches_on | self.correction.config)
                )
            except Exception as error:  # A config or model may reject a size with any type of exception.
                failures.append(error)
        reasons = dict.fromkeys(f"{type(error).__name__}: {str(error).strip()[:200]}" for error in failures)
        raise ValueError(
            f"none of the tiny configs runs; set `config` in the corrections. The errors were: {'; '.join(reasons)}"
        ) from failures[0]

    @staticmethod
    def of_class(model_class: Any, arguments: Table) -> Variant:
        unlabelled = {key: value for key, value in arguments.items() if key not in LABELS}
        return Variant(
            model_class.__name__,
            model_class,
            unlabelled | LABELS if "Classification" in model_class.__name__ else unlabelled,
        )

    def switch_keys(self, scope: Scope) -> list[str]:
        """The scope's switches: its boolean config fields that may affect the meaning of the weights."""
        declared = tiny.declared_defaults(type(scope.default))
        keys = [key for key, value in scope.default.to_dict().items() if isinstance(value, bool) and key in declared]
        keys = [key for key in keys if key not in tiny.COMMON_KEYS and scope.path(key) not in self.correction.ignore]
        return [key for key in keys if not re.search(CONVENTIONS["inert"], key)]

    def switches(self, scope: Scope) -> Iterator[tuple[str | None, Table]]:
        """The config changes to try in a scope, each with the map formula that detects it, if there is one."""
        settings = scope.within(self.main.settings)
        for key in (key for key in self.switch_keys(scope) if not is_plain(key)):
            needed = {} if settings[key] else CONVENTIONS["switches"].get(key, {})
            changes = {key: not settings[key]} | {name: value for name, value in needed.items() if name in settings}
            yield f"not {key}" if settings[key] else key, changes
        # A new layer is modelled on the last layer, so try each kind of layer in the last position.
        depth = settings.get(scope.keys.get("layer", ""))
        for key, items in settings.items():
            if isinstance(items, list) and len(items) == depth and all(isinstance(item, str) for item in items):
                for item in dict.fromkeys(item for item in items if item != items[-1]):
                    yield None, {key: [*items[:-2], items[-1], item]}

    def switched(self, changes: Table, when: str | None, scope: str = "") -> Variant:
        """The main variant with these changes to its config."""
        # Use a causal class for cross-attention, since a masked language model may not accept an encoder's states.
        decoders = [
            model_class
            for model_class in self.model_classes
            if "add_cross_attention" in changes and "CausalLM" in model_class.__name__
        ]
        name = " ".join(f"{key}={value}" for key, value in changes.items())
        variant = Variant(
            name, [*decoders, self.main.model_class][0], tiny.edited(self.main.arguments, changes), when, scope
        )
        variant.rewires = not all(is_plain(key.rpartition(".")[2]) for key in changes)
        return variant

    @cached_property
    def variants(self) -> list[Variant]:
        """The main variant, followed by every other variant that builds, runs and differs from it."""
        return list(self.each_variant())

    def each_variant(self) -> Iterator[Variant]:
        main = self.main
        yield main
        for listed in self.correction.variants:
            variant = self.switched(listed["config"], listed.get("when"))
            variant.is_from_correction = True
            yield variant
        plain_switches = [scope.path(key) for scope in self.scopes for key in self.switch_keys(scope) if is_plain(key)]
        changes: list[tuple[str | None, str, Table]] = [
            (None, "", {key: not tiny.get(main.settings, key) for key in plain_switches})
        ]
        for scope in self.scopes:
            if not self.is_reached(scope) or self.is_mounted(scope):
                continue
            for when, edits in self.switches(scope):
                changes.append((when, scope.key, {scope.path(key): value for key, value in edits.items()}))
        outputs = main.specimen.run()
        for when, key, edits in changes:
            try:
                variant = self.switched(edits, when, key)
            except Exception:  # Many switches only work with other switches, or with other inputs.
                self.skipped.append(", ".join(edits))
                continue
            has_same_shapes = variant.specimen.shapes == main.specimen.shapes
            has_same_weights = has_same_shapes and variant.specimen.initial.equal(main.specimen.initial)
            if not has_same_weights or inputs.distance(outputs, variant.specimen.run()):
                yield variant
        for model_class in self.model_classes[1:]:
            try:
                yield self.of_class(model_class, main.arguments)
            except Exception:
                self.skipped.append(model_class.__name__)

    @cached_property
    def sparse(self) -> Variant | None:
        """The main variant without the sizes and lists that its config class can compute. None if that does not run."""
        arguments = tiny.edited(self.main.arguments, {})
        for scope in self.scopes:
            scope_arguments, declared = scope.within(arguments), tiny.declared_defaults(type(scope.default))
            optional = {scope.keys.get(axis) for axis in ("kv_head", "head_dim", "mlp", "decoder_layer")}
            for key, value in list(scope_arguments.items()):
                is_optional = key in optional or isinstance(value, list) or value == tiny.SIZES["vocab"]
                if is_optional and key in declared and declared[key] is None and key not in self.correction.config:
                    del scope_arguments[key]
        try:
            return Variant("a config without computed values", self.main.model_class, arguments, is_sparse=True)
        except Exception:
            self.skipped.append("a config without computed values")
            return None

    def only_adds_head(self, variant: Variant) -> bool:
        """Whether the variant is a different class with the same layers as the main variant."""
        names = [name for name in variant.specimen.shapes if is_numbered(name)]
        bare = (name.removeprefix(f"{variant.model_class.base_model_prefix}.") for name in names)
        known = {name.removeprefix(f"{self.main.model_class.base_model_prefix}.") for name in self.main.specimen.shapes}
        return variant.model_class is not self.main.model_class and not variant.rewires and known.issuperset(bare)

    def is_mounted(self, scope: Scope) -> bool:
        """Whether this component uses the existing map of its own model type."""
        return bool(scope.key) and scope.default.model_type in self.mapped

    def is_reached(self, scope: Scope) -> bool:
        """Whether the inputs pass through this component."""
        specimen = self.main.specimen
        return not scope.key or any(self.scope_of(specimen, name) is scope for name in specimen.first_uses)

    def scope_of(self, specimen: Specimen, saved: str) -> Scope:
        """The scope that a tensor belongs to: that of the outermost submodel that was built from a nested config."""
        if len(self.scopes) == 1:
            return self.scopes[0]
        module = specimen.model
        for part in specimen.origin(saved).split(".")[:-1]:
            module = getattr(module, part, None)
            for scope in self.scopes[1:]:
                is_stack = isinstance(module, transformers.PreTrainedModel) or hasattr(module, "encoder")
                if is_stack and getattr(module, "config", None) is getattr(specimen.model.config, scope.key):
                    return scope
        return self.scopes[0]
