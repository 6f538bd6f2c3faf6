"""Resize model checkpoints, add tokens, trim vocabularies and merge adapters.

Each function runs the subcommand of `axtree` that has its name, and returns the report as a dict. The types of the
reports are in `axtree.reports`. A failure raises `AxtreeError`, and each warning is issued as an `AxtreeWarning`.

    report = axtree.add_tokens("distilbert/distilgpt2", ["<tool>"], special=True, output="with-tools")
    ids = [token["id"] for token in report["added_tokens"]]
"""

from importlib import metadata as _metadata

from . import reports
from ._commands import (
    add_tokens,
    compile_for,
    completions,
    diff,
    doctor,
    inspect,
    install,
    merge_adapter,
    models,
    resize,
    trim,
)
from ._errors import AxtreeError, AxtreeWarning
from ._process import executable

__version__ = _metadata.version("axtree")

__all__ = [
    "AxtreeError",
    "AxtreeWarning",
    "add_tokens",
    "compile_for",
    "completions",
    "diff",
    "doctor",
    "executable",
    "inspect",
    "install",
    "merge_adapter",
    "models",
    "reports",
    "resize",
    "trim",
]
