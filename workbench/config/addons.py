"""What `Config` and `Repository` need of the add-ons. Each is loaded only when a user's call needs it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from .._helpers import addons
from .._helpers.files import StrPath
from .faults import Fault

ExtraFiles = StrPath | Iterable[StrPath] | Mapping[str, StrPath]


class Engines(Protocol):
    def from_file(
        self, path: Path, example: object, dynamic_axes: Mapping[str, Sequence[int]] | None, max_batch_size: int | None
    ) -> tuple[dict[str, Any], Path]:
        """The config of a model file in JSON form, and the file itself if `path` was its folder."""


class Importers(Protocol):
    def add(
        self,
        folder: Path,
        model: StrPath | None,
        config: Any,
        files: ExtraFiles | None,
        overwrite: bool,
        options: dict[str, Any],
    ) -> tuple[Path, list[str]]:
        """The folder of the version that answers now, and what the user should be warned of."""

    def remove(self, folder: Path, version: int | None) -> None: ...


class Lint(Protocol):
    def ensemble_faults(self, c: Any, models: Mapping[str, Any]) -> Iterator[Fault]:
        """Where an ensemble's ModelConfig does not fit those of its steps."""


class Plot(Protocol):
    def pipeline(
        self,
        inputs: Sequence[str],
        steps: Sequence[tuple[str, Sequence[str], Sequence[str]]],
        outputs: Sequence[str],
        *,
        title: str,
        ax: Any,
    ) -> Any: ...


def engines() -> Engines:
    loaded: Engines = addons.load("engines.from_files")
    return loaded


def importers() -> Importers:
    loaded: Importers = addons.load("importers.changes")
    return loaded


def lint() -> Lint:
    loaded: Lint = addons.load("lint.repository_rules")
    return loaded


def plot() -> Plot:
    loaded: Plot = addons.load("plot")
    return loaded
