"""What `Repository.package` and `Repository.push` return."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from pathlib import Path

from .._helpers.display import Part, Shown, Table


@dataclass(repr=False)
class Package(Shown):
    """A folder from which Docker builds and starts a server."""

    path: Path
    models: list[str]
    image: str
    gpus: bool
    requirements: dict[str, str]  # each line of requirements.txt, and what needs it
    warnings: list[str]

    def __fspath__(self) -> str:
        return str(self.path)

    def _view(self) -> tuple[Part, ...]:
        device = "with the host's GPUs" if self.gpus else "without a GPU; gpus=True (--gpus) asks for them"
        return (
            f"Package {self.path}: {', '.join(self.models)}",
            f"It runs on {self.image}, {device}.",
            Table(["requirement", "needed by"], list(self.requirements.items())),
            *(f"Warning: {warning}" for warning in self.warnings),
            f"To start it: docker compose -f {shlex.quote(str(self.path / 'compose.yaml'))} up --build",
        )


@dataclass(repr=False)
class Push(Shown):
    """What went to a store. Files are named by their paths in the repository."""

    url: str  # without credentials
    sent: list[str]
    replaced: list[str]  # those of `sent` that the store had, with other content
    sent_bytes: int
    versions: dict[str, list[int]]  # by model, those that a server loads from the store
    warnings: list[str]

    def _view(self) -> tuple[Part, ...]:
        def of(model: str, names: list[str]) -> list[str]:
            return [name.partition("/")[2] for name in names if name.startswith(f"{model}/")]

        rows = [
            (model, ", ".join(map(str, versions)), len(of(model, self.sent)), ", ".join(of(model, self.replaced)))
            for model, versions in self.versions.items()
        ]
        title = f"Pushed {len(self.sent)} file(s), {self.sent_bytes / 1e6:,.1f} MB, to {self.url}"
        return (
            title if self.sent else f"{self.url} is up to date",
            Table(["model", "serves versions", "files sent", "replaced"], rows),
            *(f"Warning: {warning}" for warning in self.warnings),
        )
