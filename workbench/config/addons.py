"""What `Config` and `Repository` need of the add-ons. Each is loaded only when a user's call needs it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from tritonclient.grpc.model_config_pb2 import ModelConfig

from .._helpers import addons
from .._helpers.files import StrPath
from .faults import Fault
from .handed_over import Package, Push

if TYPE_CHECKING:
    from matplotlib.axes import Axes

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
        model: object,
        config: Any,  # a Config or its path; Config's module imports this one
        files: ExtraFiles | None,
        overwrite: bool,
        precision: str,
        options: dict[str, Any],
    ) -> tuple[Path, list[str]]:
        """The folder of the version that answers now, and what the user should be warned of."""

    def remove(self, folder: Path, version: int | None) -> None:
        """Delete one version of the model in `folder`, or all of it."""


class Lint(Protocol):
    def ensemble_faults(self, proto: ModelConfig, models: Mapping[str, ModelConfig], /) -> Iterator[Fault]:
        """Where an ensemble's ModelConfig does not fit those of its steps."""


class Packing(Protocol):
    def package(
        self,
        repository: Path,
        folder: Path,
        gpus: bool | None,
        release: str,
        requirements: Sequence[str],
        overwrite: bool,
    ) -> Package:
        """Write the package for operations."""


class Pushing(Protocol):
    def push(
        self, repository: Path, url: StrPath, overwrite: bool, progress: bool | None, storage: Mapping[str, object]
    ) -> Push:
        """Copy a repository to a store."""


class Plot(Protocol):
    def pipeline(
        self,
        inputs: Sequence[str],
        steps: Sequence[tuple[str, Sequence[str], Sequence[str]]],
        outputs: Sequence[str],
        *,
        title: str,
        ax: Axes | None,
    ) -> Axes:
        """A diagram of steps, each given as its name and the tensors that it takes and gives."""


def engines() -> Engines:
    loaded: Engines = addons.load("engines.from_files")
    return loaded


def importers() -> Importers:
    loaded: Importers = addons.load("importers.changes")
    return loaded


def lint() -> Lint:
    loaded: Lint = addons.load("lint.repository_rules")
    return loaded


def packing() -> Packing:
    loaded: Packing = addons.load("server.package.packing")
    return loaded


def pushing() -> Pushing:
    loaded: Pushing = addons.load("server.push.pushing")
    return loaded


def plot() -> Plot:
    loaded: Plot = addons.load("plot")
    return loaded
