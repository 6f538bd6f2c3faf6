"""The types of the reports. Each report is the JSON object that the command prints with `--json`, as a plain dict.

Later versions may add keys, and values to the `Literal` types.
"""

from typing import Any, Literal, TypedDict

Severity = Literal["negligible", "small", "large", "ruinous", "unknown"]
"""How much a change moves the model's outputs, before any further training."""

Certainty = Literal["certain", "estimated", "typical"]
"""Whether a severity follows from the architecture, is estimated from the weights, or is what usually happens."""

ErrorKind = Literal[
    "usage",
    "axis",
    "dtype",
    "invalid_argument",
    "checkpoint",
    "tokenizer",
    "io",
    "plugin",
    "device",
    "xla",
    "out_of_memory",
    "interrupted",
    "crashed",
    "other",
]
"""The kind of a failure. "crashed" means that the command ended without reporting an error, as when it is killed."""


class ReportWarning(TypedDict):
    """A warning. Only those about the model's outputs have a severity and a certainty."""

    message: str
    severity: Severity | None
    certainty: Certainty | None


class Report(TypedDict):
    """The part that all reports have."""

    warnings: list[ReportWarning]


class AxisChange(TypedDict):
    """An axis that was asked to change, or that changed with one."""

    name: str
    old: int
    new: int
    changed: bool
    """Whether any entry was added, dropped or moved."""


class SettingChange(TypedDict):
    """A field of a config or another JSON file. A value is None if the field is absent."""

    file: str
    key: str
    old: Any
    new: Any


class ResizeReport(Report):
    """The report of `resize` and `merge_adapter`."""

    output: str | None
    dry_run: bool
    bytes: int
    """The size of the output."""
    axes: list[AxisChange]
    changed_tensors: list[str]
    added_tensors: list[str]
    removed_tensors: list[str]
    settings: list[SettingChange]
    left_out: list[str]
    """The source's files that were not copied, such as weights in other formats."""
    notes: list[str]


class NewToken(TypedDict):
    """A token that was added."""

    text: str
    id: int
    pieces: list[int]
    """The token ids that the text was split into before."""


class SkippedToken(TypedDict):
    """A text that was not added."""

    text: str
    reason: Literal["blank", "duplicate", "already_a_token", "already_a_piece", "not_one_word", "other"]
    id: int | None
    """The id of the existing token or piece, if that is the reason."""


class RoundTripFailure(TypedDict):
    """A new token for which encoding and decoding `text` gives `decoded` instead."""

    token: str
    text: str
    decoded: str


class AddTokensReport(ResizeReport):
    """The report of `add_tokens`."""

    added_tokens: list[NewToken]
    intermediate_tokens: list[NewToken]
    """The new tokens that BPE's merges pass through on the way to a new word."""
    skipped_tokens: list[SkippedToken]
    round_trip_failures: list[RoundTripFailure]
    tokenizer_files: list[str]


class CorpusTokens(TypedDict):
    """The length of the corpus in tokens, with the old tokenizer and with the new one."""

    old: int
    new: int


class TrimReport(ResizeReport):
    """The report of `trim`."""

    old_bytes: int
    old_token_count: int
    corpus_tokens: CorpusTokens | None
    tokenizer_files: list[str]
    kept_ids: list[int]
    """For each new token id, the id that the token had before."""


class Axis(TypedDict):
    """A named axis and its size."""

    name: str
    size: int


class Tensor(TypedDict):
    """A tensor in a checkpoint."""

    name: str
    dtype: str
    shape: list[int]
    axes: list[list[str]]
    """The axes of each dimension: none if it has no name, and several if it is fused."""
    bytes: int


class InspectReport(Report):
    """The report of `inspect`."""

    model_type: str | None
    named_by: str
    """Where the names of the axes come from, in words."""
    axes: list[Axis]
    roles: dict[str, str]
    """The role of each axis that has one, such as "layer" for `vision.layer`."""
    files: list[str]
    tensors: list[Tensor]
    draft_map: str | None
    """The TOML text of a draft of an axis map, if one was asked for."""


class AxisDifference(TypedDict):
    """An axis whose size differs. A size is None if that checkpoint does not have the axis."""

    name: str
    a: int | None
    b: int | None


class TensorDifference(TypedDict):
    """A tensor whose dtype, shape or values differ."""

    a: Tensor
    b: Tensor
    shared_identical: bool
    """Whether the entries that both tensors have, from the start of each axis, are the same bit for bit."""


class SettingDifference(TypedDict):
    """A field of a config or of the weights' metadata that differs. A value is None if the field is absent."""

    file: str
    key: str
    a: Any
    b: Any


class DiffReport(Report):
    """The report of `diff`."""

    identical: bool
    shared_identical: bool
    """Whether `shared_identical` is true for every tensor that differs."""
    axes: list[AxisDifference]
    tensors: list[TensorDifference]
    identical_tensors: int
    only_in_a: list[str]
    only_in_b: list[str]
    settings: list[SettingDifference]
    files: list[str]
    """The other files that differ, or that only one checkpoint has."""


class ModelAxis(TypedDict):
    """An axis of a model type, and what growing it does."""

    name: str
    role: str | None
    growth: Literal["keeps_outputs", "keeps_outputs_at_multiples", "changes_outputs", "needs_another_axis", "refused"]
    reason: str | None


class ModelType(TypedDict):
    """A model type that has an axis map."""

    model_type: str
    axes: list[ModelAxis]


class ModelsReport(Report):
    """The report of `models`."""

    models: list[ModelType]


class Cpu(TypedDict):
    """The machine's CPU."""

    model: str
    threads: int
    features: list[str]


class Hardware(TypedDict):
    """The accelerators that the machine has."""

    tpu: bool
    gpu: bool
    gpu_driver: int | None


class PluginAttempt(TypedDict):
    """An XLA plugin that was looked for or tried."""

    package: str | None
    library: str | None
    outcome: str
    detail: str


class Plugin(TypedDict):
    """The XLA plugin in use."""

    library: str
    platform: str
    version: str
    api_version: str


class Device(TypedDict):
    """A device of the plugin."""

    name: str
    kind: str


class Cache(TypedDict):
    """A folder in which axtree keeps plugins or executables."""

    path: str
    entries: int
    bytes: int


class TransferSpeeds(TypedDict):
    """The speeds of transfers to and from an accelerator."""

    upload_gb_per_s: float
    download_gb_per_s: float


class DoctorReport(Report):
    """The report of `doctor`."""

    version: str
    system: str
    cpu: Cpu
    hardware: Hardware
    attempts: list[PluginAttempt]
    plugin: Plugin
    devices: list[Device]
    transfers: str | None
    """How large arrays reach an accelerator, in words."""
    plugin_cache: Cache | None
    executable_cache: Cache | None
    error: None
    """Always None, since a failure raises `AxtreeError`."""
    attention_error: float | None
    """The largest relative error of fused attention, if that was checked."""
    round_trip: TransferSpeeds | None


class Collective(TypedDict):
    """The collectives of one kind in a program."""

    kind: str
    count: int
    bytes: int


class Cost(TypedDict):
    """The memory that a program needs on each device, and the work that it does."""

    memory: int
    argument_bytes: int
    result_bytes: int
    temporary_bytes: int
    code_bytes: int
    flops: float
    collectives: list[Collective]


class CompiledProgram(TypedDict):
    """A sample program, with the size of its executable and the time that compiling took."""

    name: str
    bytes: int
    seconds: float
    cost: Cost


class CompileReport(Report):
    """The report of `compile_for`."""

    target: str
    devices: int
    programs: list[CompiledProgram]


class InstallReport(Report):
    """The report of `install`."""

    platform: str
    library: str


class CompletionsReport(Report):
    """The report of `completions`."""

    shell: str
    script: str
