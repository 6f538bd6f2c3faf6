"""A model type under study: its classes, its axes' config keys, and the variants of its tiny config."""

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

# The first class that a type has is its main one, so those that hold most of the model come first.
TASKS = (
    "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT", "MASKED_LM", "CAUSAL_LM", "CTC", "",
    "PRETRAINING", "SEQUENCE_CLASSIFICATION", "TOKEN_CLASSIFICATION", "QUESTION_ANSWERING", "IMAGE_CLASSIFICATION",
    "AUDIO_CLASSIFICATION",
)  # fmt: skip
LABELS = {"id2label": {"0": "a", "1": "b", "2": "c"}, "label2id": {"a": 0, "b": 1, "c": 2}}


@dataclass(frozen=True)
class Scope:
    """A config with layers of its own: the whole one, or a component's."""

    component: str
    key: str
    is_main: bool
    default: Any
    keys: dict[str, str]
    # Stacks whose length no single key states: the name before the number, and the axis.
    stacks: dict[str, str] = field(default_factory=dict)

    def axis(self, name: str) -> str:
        return name if self.is_main or not self.key else f"{self.component}.{name}"

    def path(self, key: str) -> str:
        return f"{self.key}.{key}" if self.key else key

    def within(self, settings: Table) -> Table:
        own: Table = settings[self.key] if self.key else settings
        return own


@dataclass
class Variant:
    """A class and a config. `when` is the formula that tells it apart, in the config that `scope` names."""

    name: str
    kind: Any
    arguments: Table
    when: str | None = None
    scope: str = ""
    # The config is saved as its arguments alone, as older and nested configs are.
    is_sparse: bool = False
    # A correction asked for it.
    is_given: bool = False
    # Its blocks may work otherwise than the main variant's, though their tensors are the same.
    rewires: bool = False
    settings: Table = field(init=False)
    specimen: Specimen = field(init=False)

    def __post_init__(self) -> None:
        self.settings = self.kind.config_class.from_dict(tiny.edited(self.arguments, {})).to_dict()
        self.specimen = Specimen(self.kind, self.settings)


def names_for(task: str) -> Table:
    names: Table = getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES" if task else "MODEL_MAPPING_NAMES")
    return names


def language_model_types() -> list[str]:
    return sorted({*names_for("CAUSAL_LM"), *names_for("MASKED_LM")})


def is_numbered(name: str) -> bool:
    return any(segment.isdigit() for segment in name.split("."))


def is_plain(key: str) -> bool:
    return any(re.search(CONVENTIONS[kind], key) for kind in ("adding", "plain"))


def load_class(name: str) -> Any:
    module, _, own = name.rpartition(":")
    return getattr(importlib.import_module(module) if module else transformers, own)


class Subject:
    def __init__(self, model_type: str, correction: Correction, mapped: set[str]) -> None:
        """`mapped` are the model types that have maps of their own, which a component can use."""
        self.model_type, self.correction, self.mapped = model_type, correction, mapped
        listed = [names_for(task).get(model_type, ()) for task in TASKS]
        names = correction.classes or [name for own in listed for name in ([own] if isinstance(own, str) else own)]
        if not names:
            raise ValueError(f"transformers has no model class for `{model_type}`; name one with --class")
        kinds = [load_class(name) for name in dict.fromkeys(names) if name not in correction.ignore]
        # A multimodal type also lists the classes of its language model alone, which have another config.
        self.kinds = [kind for kind in kinds if kind.config_class is kinds[0].config_class]
        self.default = self.kinds[0].config_class()
        self.skipped: list[str] = []

    @cached_property
    def scopes(self) -> list[Scope]:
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
        failures = []
        switches = [scope.path(key) for scope in self.scopes for key in self.switch_keys(scope)]
        adding = {key: True for key in switches if re.search(CONVENTIONS["adding"], key.rpartition(".")[2])}
        untied = {key: value for key, value in adding.items() if "tie" not in key}
        attempts = list(tiny.attempts(self.default, self.correction.keys))
        for switches_on, arguments in itertools.product([adding, untied, {}], attempts):
            try:
                return self.of_class(self.kinds[0], tiny.edited(arguments, switches_on | self.correction.config))
            except Exception as error:  # Configs and models refuse sizes with every kind of error.
                failures.append(error)
        reasons = dict.fromkeys(f"{type(error).__name__}: {str(error).strip()[:200]}" for error in failures)
        raise ValueError(f"no tiny model runs: {'; '.join(reasons)}") from failures[0]

    @staticmethod
    def of_class(kind: Any, arguments: Table) -> Variant:
        plain = {key: value for key, value in arguments.items() if key not in LABELS}
        return Variant(kind.__name__, kind, plain | LABELS if "Classification" in kind.__name__ else plain)

    def switch_keys(self, scope: Scope) -> list[str]:
        declared = tiny.declared_defaults(type(scope.default))
        keys = [key for key, value in scope.default.to_dict().items() if isinstance(value, bool) and key in declared]
        keys = [key for key in keys if key not in tiny.COMMON_KEYS and scope.path(key) not in self.correction.ignore]
        return [key for key in keys if not re.search(CONVENTIONS["inert"], key)]

    def switches(self, scope: Scope) -> Iterator[tuple[str | None, Table]]:
        """Each formula, with the changes to the config that make it true."""
        settings = scope.within(self.main.settings)
        for key in (key for key in self.switch_keys(scope) if not is_plain(key)):
            needed = {} if settings[key] else CONVENTIONS["switches"].get(key, {})
            changes = {key: not settings[key]} | {name: own for name, own in needed.items() if name in settings}
            yield f"not {key}" if settings[key] else key, changes
        # A new layer is modelled on the last, so each kind of layer takes a turn there.
        depth = settings.get(scope.keys.get("layer", ""))
        for key, items in settings.items():
            if isinstance(items, list) and len(items) == depth and all(isinstance(item, str) for item in items):
                for item in dict.fromkeys(item for item in items if item != items[-1]):
                    yield None, {key: [*items[:-2], items[-1], item]}

    def switched(self, changes: Table, when: str | None, scope: str = "") -> Variant:
        # A masked language model may have no way to be given another stack's states.
        decoders = [kind for kind in self.kinds if "add_cross_attention" in changes and "CausalLM" in kind.__name__]
        name = " ".join(f"{key}={value}" for key, value in changes.items())
        variant = Variant(name, [*decoders, self.main.kind][0], tiny.edited(self.main.arguments, changes), when, scope)
        variant.rewires = not all(is_plain(key.rpartition(".")[2]) for key in changes)
        return variant

    @cached_property
    def variants(self) -> list[Variant]:
        """The main variant, then each other one that builds, runs and differs from it."""
        return list(self.each_variant())

    def each_variant(self) -> Iterator[Variant]:
        main = self.main
        yield main
        for given in self.correction.variants:
            variant = self.switched(given["config"], given.get("when"))
            variant.is_given = True
            yield variant
        plain = [scope.path(key) for scope in self.scopes for key in self.switch_keys(scope) if is_plain(key)]
        changes: list[tuple[str | None, str, Table]] = [
            (None, "", {key: not tiny.get(main.settings, key) for key in plain})
        ]
        for scope in self.scopes:
            for when, own in self.switches(scope) if self.is_reached(scope) and not self.is_mounted(scope) else ():
                changes.append((when, scope.key, {scope.path(key): value for key, value in own.items()}))
        outputs = main.specimen.run()
        for when, key, own in changes:
            try:
                variant = self.switched(own, when, key)
            except Exception:  # Many switches need others, or other inputs.
                self.skipped.append(", ".join(own))
                continue
            is_alike = variant.specimen.shapes == main.specimen.shapes and variant.specimen.initial.equal(
                main.specimen.initial
            )
            if not is_alike or inputs.distance(outputs, variant.specimen.run()):
                yield variant
        for kind in self.kinds[1:]:
            try:
                yield self.of_class(kind, main.arguments)
            except Exception:
                self.skipped.append(kind.__name__)

    @cached_property
    def sparse(self) -> Variant | None:
        """The main variant with no list that the config class would compute, if that runs."""
        arguments = tiny.edited(self.main.arguments, {})
        for scope in self.scopes:
            own, declared = scope.within(arguments), tiny.declared_defaults(type(scope.default))
            optional = {scope.keys.get(axis) for axis in ("kv_head", "head_dim", "mlp", "decoder_layer")}
            for key, value in list(own.items()):
                is_optional = key in optional or isinstance(value, list) or value == tiny.SIZES["vocab"]
                if is_optional and key in declared and declared[key] is None and key not in self.correction.config:
                    del own[key]
        try:
            return Variant("a config without what it implies", self.main.kind, arguments, is_sparse=True)
        except Exception:
            self.skipped.append("a config without what it implies")
            return None

    def only_adds_head(self, variant: Variant) -> bool:
        """Whether it is another class that has the main one's layers."""
        names = [name for name in variant.specimen.shapes if is_numbered(name)]
        bare = (name.removeprefix(f"{variant.kind.base_model_prefix}.") for name in names)
        known = {name.removeprefix(f"{self.main.kind.base_model_prefix}.") for name in self.main.specimen.shapes}
        return variant.kind is not self.main.kind and not variant.rewires and known.issuperset(bare)

    def is_mounted(self, scope: Scope) -> bool:
        return bool(scope.key) and scope.default.model_type in self.mapped

    def is_reached(self, scope: Scope) -> bool:
        """Whether the inputs pass through this component."""
        specimen = self.main.specimen
        return not scope.key or any(self.scope_of(specimen, name) is scope for name in specimen.first_uses)

    def scope_of(self, specimen: Specimen, saved: str) -> Scope:
        """The component that a tensor belongs to: that of the outermost model that was built from a nested config."""
        module = specimen.model
        for part in specimen.origin(saved).split(".")[:-1] if len(self.scopes) > 1 else ():
            module = getattr(module, part, None)
            for scope in self.scopes[1:]:
                is_stack = isinstance(module, transformers.PreTrainedModel) or hasattr(module, "encoder")
                if is_stack and getattr(module, "config", None) is getattr(specimen.model.config, scope.key):
                    return scope
        return self.scopes[0]
