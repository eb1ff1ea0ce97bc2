"""Model files: one module for each framework, each of which is a `Runtime`."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol, cast

import numpy as np

from ..._helpers.files import StrPath, local_path
from ...errors import ConfigError, FileError, ModelError, WorkbenchError, unknown
from ...tensors.specs import TensorSpec

Arrays = dict[str, np.ndarray]
Predictor = Callable[[Arrays], Arrays]
DynamicAxes = Mapping[str, Sequence[int]]  # by input name, the axes that vary in size


class Backend(NamedTuple):
    module: str  # ours, in this package
    platform: str  # Triton's
    file_names: tuple[str, ...]  # what Triton looks for in a version folder


BACKENDS = {
    "onnxruntime": Backend("onnx", "onnxruntime_onnx", ("model.onnx",)),
    "pytorch": Backend("torch", "pytorch_libtorch", ("model.pt",)),
    "paddle": Backend("paddle", "", ("model.json", "model.pdmodel")),
}
SUFFIXES = {
    ".onnx": "onnxruntime",
    ".pt": "pytorch",
    ".pth": "pytorch",
    ".ts": "pytorch",
    ".torchscript": "pytorch",
    ".json": "paddle",
    ".pdmodel": "paddle",
}


@dataclass
class Graph:
    """The tensors of a model file, with whole shapes. A tensor whose rank the file does not state is in `unranked`."""

    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    unranked: frozenset[str] = frozenset()
    defaults: Sequence[TensorSpec] = ()  # inputs that have a value in the file, and so are not in `inputs`
    unknown_operators: Sequence[str] = ()
    counts_other: str = ""  # how the file itself shows that axis 0 does not count the same rows in every tensor
    words: Sequence[str] = ()  # texts that the model knows, such as the names of categories
    example: Arrays = field(default_factory=dict)  # the user's batch of input

    @property
    def can_batch(self) -> bool:
        """Whether every tensor has an open first axis."""
        return all(spec.shape[:1] == (-1,) for spec in self.inputs + self.outputs)


class Runtime(Protocol):
    """What each framework's module offers."""

    def files(self, path: Path) -> dict[str, Path]:
        """Everything that the model needs, by its name in a version folder."""

    def graph(self, path: Path, example: object = None, dynamic_axes: DynamicAxes | None = None) -> Graph:
        """Its inputs and outputs."""

    def load(
        self, path: Path, inputs: Sequence[str], outputs: Sequence[str], threads: int, gpu: int | None
    ) -> Predictor:
        """A function that runs one batch."""

    def needs_own_process(self, path: Path) -> bool:
        """Whether made-up data could crash or hang the process that runs it."""

    def has_gpu(self) -> bool: ...


def name_example(example: object, names: Sequence[str]) -> dict[str, object]:
    """The values of `example=`, which is an array, a tuple of them or a dict, by input name in the model's order."""
    if isinstance(example, Mapping):
        strange = [name for name in example if name not in names]
        if strange:
            raise unknown("input", strange[0], names).about("example=")
        return {name: example[name] for name in names if name in example}
    values = [example]
    if isinstance(example, tuple) or (isinstance(example, list) and example and hasattr(example[0], "shape")):
        values = list(example)
    if len(values) > len(names):
        raise ConfigError(f"example= has {len(values)} inputs, but the model takes {list(names)}.")
    return dict(zip(names, values, strict=False))


def failure(error: Exception) -> WorkbenchError:
    """A framework's or a model's own exception as one of ours."""
    return error if isinstance(error, WorkbenchError) else ModelError(f"{type(error).__name__}: {error}")


def last_line(error: Exception) -> str:
    """The gist of a framework's error, which may begin with a long trace."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1].strip()[-200:].rstrip(".")


def runtime(backend: str) -> Runtime:
    return cast(Runtime, importlib.import_module(f"{__name__}.{BACKENDS[backend].module}"))


def load(backend: str, file: Path, inputs: Sequence[str], outputs: Sequence[str], threads: int) -> Predictor:
    """A function that runs one batch on the CPU."""
    return runtime(backend).load(file, inputs, outputs, threads, None)


def _candidates(path: Path) -> list[Path]:
    if path.is_dir():
        return sorted(path.glob("[!.]*"))
    if path.is_file() and path.suffix != ".pdiparams":
        return [path]
    prefix = path.name.removesuffix(".pdiparams")
    programs = [path.parent / f"{prefix}{suffix}" for suffix in (".json", ".pdmodel")]
    found = [file for file in programs if file.is_file()]
    if not found and not path.exists():
        raise FileError(f"there is no model file {path}.")
    return found


def identify(path: StrPath) -> tuple[str, Path]:
    """The backend and the main file of a model, given that file, a folder with one, or Paddle's path prefix."""
    path = local_path(path)
    found = [file for file in _candidates(path) if file.suffix.lower() in SUFFIXES]
    if len(found) > 1:  # a JSON file is a Paddle program only beside its weights
        found = [file for file in found if file.suffix != ".json" or file.with_suffix(".pdiparams").exists()]
    if len(found) != 1:
        raise ConfigError(
            f"{path}: expected one ONNX (.onnx), TorchScript (.pt) or Paddle (.json, .pdmodel) model, "
            f"found {len(found)}. Name the file or, for another backend, use Config.from_specs."
        )
    return SUFFIXES[found[0].suffix.lower()], found[0]


def model_file(folder: Path, backend: str, filename: str = "") -> Path:
    """The file that Triton would open in a version folder."""
    names = (filename,) if filename else BACKENDS[backend].file_names
    for name in names:
        if (folder / name).is_dir():
            return model_file(folder / name, backend)
        if (folder / name).exists():
            return folder / name
    raise FileError(f"{folder} holds no {' or '.join(names)}.")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
