"""The exception and the warning that the functions raise and issue."""

from collections.abc import Mapping
from typing import Any

from .reports import Certainty, ErrorKind, Severity


class AxtreeError(Exception):
    """The command failed.

    Attributes:
        kind: The kind of failure, such as "axis" or "io".
        remedy: The keyword argument that would get past the error, such as "force", if there is one.
        report: The JSON object that the command printed. After `doctor` it also has all that was found.
    """

    def __init__(
        self,
        message: str,
        kind: ErrorKind = "other",
        remedy: str | None = None,
        report: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.remedy = remedy
        self.report = report or {}


class AxtreeWarning(UserWarning):
    """A warning of the command.

    Attributes:
        severity: How much the model's outputs change, or None if the warning is not about them.
        certainty: What that grade is based on.
    """

    def __init__(self, message: str, severity: Severity | None = None, certainty: Certainty | None = None) -> None:
        super().__init__(message)
        self.severity = severity
        self.certainty = certainty

    def __str__(self) -> str:
        grade = f"[severity: {self.severity}] " if self.severity else ""
        return grade + super().__str__()
