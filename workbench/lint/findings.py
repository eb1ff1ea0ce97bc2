"""What lint reports."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from .._helpers.display import Shown, Table


@dataclass(frozen=True, repr=False)
class Finding:
    """An "error" is something that Triton would refuse; a "warning" is legal, but probably harmful."""

    severity: str
    file: Path
    line: int
    problem: str
    fix: str

    @property
    def message(self) -> str:
        return f"{self.problem} {self.fix}"

    def __repr__(self) -> str:
        return f"{self.file}:{self.line}: {self.severity}: {self.message}"


class Findings(Shown, list[Finding]):
    """A list of findings, by file and line."""

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self if finding.severity == "error"]

    def _view(self) -> tuple[str, Table]:
        errors = len(self.errors)
        title = f"{errors} error(s), {len(self) - errors} warning(s)" if self else "No findings"
        rows = [(f"{finding.file}:{finding.line}", finding.severity, finding.message) for finding in self]
        return title, Table(["where", "severity", "finding"], rows)
