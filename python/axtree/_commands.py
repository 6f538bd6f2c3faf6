"""One function for each subcommand. Each keyword argument has the name of the flag that it stands for."""

import json
import operator
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, SupportsIndex, cast

from . import reports
from ._process import StrPath, run

# The indices of some entries of an axis: the command's syntax, as in "0,2,4-7" or "@ids.txt", or any integers.
Entries = str | Iterable[SupportsIndex]


def _as_list(value: StrPath | Iterable[StrPath] | None) -> list[str]:
    """A string or a path counts as one item, and not as a sequence of characters."""
    if value is None:
        return []
    if isinstance(value, str | os.PathLike):
        return [os.fspath(value)]
    items = [os.fspath(item) for item in value]
    # The order of a set of strings differs between runs, and it would decide the ids of tokens and labels.
    return sorted(items) if isinstance(value, set | frozenset) else items


def _token_list(tokens: Iterable[str]) -> list[str]:
    if isinstance(tokens, Mapping):
        raise TypeError('`tokens` is a dict; pass a list, with `special=True` or `role={"pad": "<pad>"}` if needed')
    if isinstance(tokens, os.PathLike):
        raise TypeError("`tokens` is a path; pass a file of tokens as `from_`")
    return _as_list(tokens)


def _assignments(values: Mapping[str, object] | None) -> list[str]:
    if values is not None and not isinstance(values, Mapping):
        raise TypeError(f'found {values!r}; expected a dict, such as {{"vocab": 50304}} or {{"pad": "<pad>"}}')
    assignments = []
    for name, value in (values or {}).items():
        # An unset `tokenizer.pad_token` is None, and would otherwise add the token "None".
        if value is None or isinstance(value, bytes):
            raise TypeError(f"the value for {name!r} is {value!r}; expected a string or an integer")
        assignments.append(f"{name}={value}")
    return assignments


def _indices(entries: Iterable[SupportsIndex]) -> list[int]:
    # The elements of a boolean tensor would pass for 0 and 1, and `tolist` shows them as `bool`.
    items = list(entries.tolist() if hasattr(entries, "tolist") else entries)
    if any(isinstance(item, bool) for item in items):
        raise TypeError("the entries are a boolean mask; pass the indices of its true elements instead")
    return [operator.index(item) for item in items]


def _inline_entries(entries: Entries) -> str:
    return entries if isinstance(entries, str) else ",".join(map(str, _indices(entries)))


def _entries_to_keep(entries: Entries | Mapping[int, Iterable[SupportsIndex]], file: Path) -> str:
    """The value for `--keep`. Integers are passed in `file`, since a list of token ids is too long for an argument."""
    if isinstance(entries, str):
        return entries
    if isinstance(entries, Mapping):
        by_layer = {operator.index(layer): _indices(indices) for layer, indices in entries.items()}
        file.write_text(json.dumps(by_layer))
    else:
        file.write_text(json.dumps(_indices(entries)))
    return f"@{file}"


def _escaped_labels(names: Iterable[str] | None) -> list[str]:
    if isinstance(names, str) and "," in names:
        raise TypeError(f"{names!r} could be one label or several; pass a list of names")
    return [name.replace(",", "\\,") for name in _as_list(names)]


def inspect(source: StrPath, *, map: StrPath | None = None, draft_map: bool = False) -> reports.InspectReport:
    """Describes a checkpoint's axes and tensors, without reading or downloading its weights.

    Args:
        source: A safetensors or PyTorch file, a model folder, or a hub id such as "owner/name@revision".
        map: The axis map that names the axes: a TOML file, or the model type of a built-in map.
        draft_map: Also draft an axis map for the checkpoint.
    """
    return cast(reports.InspectReport, run("inspect", [source], {"map": map, "draft_map": draft_map}))


def resize(
    source: StrPath,
    *,
    output: StrPath | None = None,
    axis: Mapping[str, int | str] | None = None,
    multiple_of: Mapping[str, int] | None = None,
    keep: Mapping[str, Entries | Mapping[int, Iterable[SupportsIndex]]] | None = None,
    insert: Mapping[str, Entries] | None = None,
    by: Literal["magnitude"] | None = None,
    top_k: int | None = None,
    keep_labels: Iterable[str] | None = None,
    add_labels: Iterable[str] | None = None,
    rope: Literal["yarn", "linear", "theta"] | None = None,
    fill: Literal["mean", "normal", "zeros", "copy", "interpolate"] | None = None,
    seed: int = 0,
    map: StrPath | None = None,
    cut_tokens: bool = False,
    mend_tokenizer: bool = False,
    dry_run: bool = False,
    force: bool = False,
    verbose: bool = False,
) -> reports.ResizeReport:
    """Writes a copy of a checkpoint with some of its axes grown or shrunk.

        axtree.resize("distilbert/distilgpt2", axis={"vocab": 50304, "layer": "+2"}, output="larger")

    Args:
        source: A safetensors or PyTorch file, a model folder, or a hub id such as "owner/name@revision".
        output: The folder to write, or the file if the source is one file. Only a dry run can omit it.
        axis: The new size of each axis, or a change such as "+2" or "-256". Shrinking keeps the first entries.
        multiple_of: Grow each of these axes to the next multiple of a number, after any other change to it.
        keep: The entries of each axis to keep, in order: integers, a dict with such a list for each layer, or a
            string such as "0,2,4-7".
        insert: Insert a layer that starts as the identity after each of these, as in `{"layer": [9, 19]}`.
        by: When `mlp`, `head` or `expert` shrinks, keep the entries with the largest weights instead of the first.
        top_k: Route each token to this many experts.
        keep_labels: Keep only the classifier's labels with these names, in this order.
        add_labels: Add labels with these names, after those that are kept.
        rope: Scale the rotary position embeddings to the new size of `position`.
        fill: Initialize all new entries in this way, instead of each axis's default.
        seed: The seed for the random values of new entries.
        map: The axis map that names the axes: a TOML file, or the model type of a built-in map.
        cut_tokens: Allow removing or renumbering token ids that are in use, without updating the tokenizer.
        mend_tokenizer: When `vocab` shrinks, update the tokenizer and the configs to match. The report then also has
            the keys of `reports.TrimReport`.
        dry_run: Run all checks and return the report, but write nothing.
        force: Replace an earlier checkpoint at `output`.
        verbose: Show the command's standard error, which has progress bars on a terminal.
    """
    # Passing no flag for an empty list would keep all labels, which is the opposite of what it asks for.
    labels_to_keep = _escaped_labels(keep_labels)
    if keep_labels is not None and not labels_to_keep:
        raise ValueError("keep_labels is empty; name at least one label, or pass None to keep them all")

    with tempfile.TemporaryDirectory(prefix="axtree-") as folder:
        kept = {
            name: _entries_to_keep(entries, Path(folder, f"keep-{number}.json"))
            for number, (name, entries) in enumerate((keep or {}).items())
        }
        options = {
            "output": output,
            "axis": _assignments(axis),
            "multiple_of": _assignments(multiple_of),
            "keep": _assignments(kept),
            "insert": _assignments({name: _inline_entries(entries) for name, entries in (insert or {}).items()}),
            "by": by,
            "top_k": top_k,
            "keep_labels": labels_to_keep,
            "add_labels": _escaped_labels(add_labels),
            "rope": rope,
            "fill": fill,
            "seed": seed,
            "map": map,
            "cut_tokens": cut_tokens,
            "mend_tokenizer": mend_tokenizer,
            "dry_run": dry_run,
            "force": force,
        }
        return cast(reports.ResizeReport, run("resize", [source], options, verbose))


def add_tokens(
    source: StrPath,
    tokens: Iterable[str] = (),
    *,
    output: StrPath | None = None,
    from_: StrPath | Iterable[StrPath] | None = None,
    special: bool = False,
    words: bool = False,
    role: Mapping[str, str] | None = None,
    init: Literal["mean", "pieces"] | None = None,
    like: str | None = None,
    multiple_of: int | None = None,
    map: StrPath | None = None,
    dry_run: bool = False,
    force: bool = False,
    verbose: bool = False,
) -> reports.AddTokensReport:
    """Writes a copy of a model with new tokens in its tokenizer and its weights.

        axtree.add_tokens("distilbert/distilgpt2", ["<tool>", "</tool>"], special=True, output="with-tools")

    Args:
        source: A model folder, or a hub id such as "owner/name@revision".
        tokens: The tokens to add, exactly as written. A set is sorted.
        output: The folder to write. Only a dry run can omit it.
        from_: Files with more tokens, one per line. After a tab, a line can give a text for its token, like `like`.
        special: Add them as special tokens, which decoding can skip.
        words: Add them to the tokenizer's model, so that spaces and bytes are handled as for any other word.
        role: Make new or existing tokens the "pad", "eos", "bos", "mask" or "unk" token, as in `{"pad": "<pad>"}`.
        init: Initialize each new row to the mean of all old rows ("mean", the default), or of the rows of the tokens
            that its text was split into before ("pieces").
        like: Initialize the new rows to the mean of the rows of this text's tokens.
        multiple_of: Afterwards, pad the vocabulary to a multiple of this number.
        map: The axis map that names the axes: a TOML file, or the model type of a built-in map.
        dry_run: Run all checks and return the report, but write nothing.
        force: Replace an earlier checkpoint at `output`.
        verbose: Show the command's standard error, which has progress bars on a terminal.
    """
    with tempfile.TemporaryDirectory(prefix="axtree-") as folder:
        files = _as_list(from_)
        if token_list := _token_list(tokens):
            # A JSON file holds any number of tokens, and keeps the white space around each. Writing UTF-8 rejects a
            # lone surrogate. Its escape would be invalid JSON to the command, which would read the line as one token.
            token_file = Path(folder, "tokens.json")
            token_file.write_text(json.dumps(token_list, ensure_ascii=False), encoding="utf-8")
            files.insert(0, str(token_file))
        options = {
            "output": output,
            "from": files,
            "special": special,
            "words": words,
            "role": _assignments(role),
            "init": init,
            "like": like,
            "multiple_of": multiple_of,
            "map": map,
            "dry_run": dry_run,
            "force": force,
        }
        return cast(reports.AddTokensReport, run("add-tokens", [source], options, verbose))


def trim(
    source: StrPath,
    *,
    output: StrPath | None = None,
    corpus: StrPath | Iterable[StrPath] | None = None,
    texts: Iterable[str] | None = None,
    field: str | Iterable[str] | None = None,
    size: int | None = None,
    min_count: int = 1,
    multiple_of: int | None = None,
    map: StrPath | None = None,
    dry_run: bool = False,
    force: bool = False,
    verbose: bool = False,
) -> reports.TrimReport:
    """Writes a copy of a model that keeps only the tokens that a corpus uses.

        axtree.trim("FacebookAI/xlm-roberta-base", corpus="german.txt", output="xlm-r-german")

    Args:
        source: A model folder, or a hub id such as "owner/name@revision".
        output: The folder to write. Only a dry run can omit it.
        corpus: The corpus, as plain text files, or as JSON Lines files if `field` is given.
        texts: The corpus as strings, instead of `corpus`. They are written to a temporary file.
        field: The fields of each JSON record that hold the text, such as "text" or "messages.content".
        size: Keep exactly this many tokens: those that the corpus uses most.
        min_count: Drop the tokens that occur fewer times than this in the corpus.
        multiple_of: Afterwards, pad the vocabulary to a multiple of this number.
        map: The axis map that names the axes: a TOML file, or the model type of a built-in map.
        dry_run: Read the corpus and return the report, but write nothing.
        force: Replace an earlier checkpoint at `output`.
        verbose: Show the command's standard error, which has progress bars on a terminal.
    """
    if texts is not None and (corpus is not None or field is not None):
        raise ValueError("`texts` cannot be combined with `corpus` or `field`; pass either strings or files")

    with tempfile.TemporaryDirectory(prefix="axtree-") as folder:
        if texts is not None:
            corpus, field = Path(folder, "texts.jsonl"), "text"
            with open(corpus, "w") as file:
                for text in [texts] if isinstance(texts, str) else texts:
                    if not isinstance(text, str):
                        raise TypeError(f"`texts` holds a {type(text).__name__}; expected only strings")
                    print(json.dumps({"text": text}), file=file)
        options = {
            "output": output,
            "corpus": _as_list(corpus),
            "field": _as_list(field),
            "size": size,
            "min_count": min_count,
            "multiple_of": multiple_of,
            "map": map,
            "dry_run": dry_run,
            "force": force,
        }
        return cast(reports.TrimReport, run("trim", [source], options, verbose))


def merge_adapter(
    base: StrPath,
    adapter: StrPath,
    *,
    output: StrPath | None = None,
    map: StrPath | None = None,
    dry_run: bool = False,
    force: bool = False,
    verbose: bool = False,
) -> reports.ResizeReport:
    """Writes a copy of a model with a LoRA or DoRA adapter merged into it.

    Args:
        base: The model that the adapter was trained on: a folder or a hub id.
        adapter: The adapter, as peft saves it: a folder or a hub id.
        output: The folder to write. Only a dry run can omit it.
        map: The axis map that names the base model's axes: a TOML file, or the model type of a built-in map.
        dry_run: Run all checks and return the report, but write nothing.
        force: Replace an earlier checkpoint at `output`.
        verbose: Show the command's standard error, which has progress bars on a terminal.
    """
    options = {"output": output, "map": map, "dry_run": dry_run, "force": force}
    return cast(reports.ResizeReport, run("merge-adapter", [base, adapter], options, verbose))


def diff(a: StrPath, b: StrPath, *, verbose: bool = False) -> reports.DiffReport:
    """Reports which axes, tensors and config fields differ between two checkpoints.

    Args:
        a: A safetensors or PyTorch file, a model folder, or a hub id such as "owner/name@revision".
        b: The checkpoint to compare it with, in any of the same forms.
        verbose: Show the command's standard error, which has progress bars on a terminal.
    """
    return cast(reports.DiffReport, run("diff", [a, b], {}, verbose))


def models(model_type: StrPath | None = None) -> reports.ModelsReport:
    """Lists the model types that have an axis map, and the axes that each can resize.

    Args:
        model_type: List only this model type, or only the axis map in this TOML file.
    """
    return cast(reports.ModelsReport, run("models", _as_list(model_type), {}))


def doctor(*, attention: bool = False) -> reports.DoctorReport:
    """Describes the hardware, XLA's plugin and the devices, and checks that they work.

    If a check fails, the `report` of the `AxtreeError` has all that was found.

    Args:
        attention: Also compare fused attention with the unfused form. On a GPU this is always done.
    """
    return cast(reports.DoctorReport, run("doctor", [], {"attention": attention}))


def compile_for(target: str) -> reports.CompileReport:
    """Compiles sample programs for devices that this machine need not have, as `axtree doctor --compile-for` does.

    Args:
        target: "cuda:h100", "cuda:h100:HOSTSxGPUS", or a TPU slice such as "tpu:v5e:2x2".
    """
    return cast(reports.CompileReport, run("doctor", [], {"compile_for": target}))


def install(
    platform: Literal["cpu", "cuda", "tpu"], *, compile_only: bool = False, verbose: bool = False
) -> reports.InstallReport:
    """Installs XLA's plugin for a platform into axtree's cache, using pip or uv, or repairs a damaged one.

    Work on checkpoints does not need this: it uses the CPU plugin that was installed with this package.

    Args:
        platform: For "cuda", the version is chosen to match the driver.
        compile_only: Leave out the large libraries that are needed only to run programs.
        verbose: Show the command's standard error, which says what is being downloaded.
    """
    return cast(reports.InstallReport, run("install", [platform], {"compile_only": compile_only}, verbose))


def completions(shell: Literal["bash", "zsh", "fish", "elvish", "powershell"]) -> reports.CompletionsReport:
    """Generates a script that makes `shell` complete axtree's commands and options."""
    return cast(reports.CompletionsReport, run("completions", [shell], {}))
