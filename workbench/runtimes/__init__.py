"""Model files: one module per framework, each with the same three verbs.

- `files(path)`: everything the model needs, by its name in a version folder.
- `graph(path, example, dynamic_axes)`: its inputs and outputs.
- `load(path, inputs, outputs, threads, gpu)`: a function that runs one batch.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import ConfigError, FileError
from ..files import StrPath
from ..signature import TensorSpec

Arrays = dict[str, np.ndarray]
Predictor = Callable[[Arrays], Arrays]

# Triton's backend: our module, Triton's platform, and the file names that it looks for.
BACKENDS = {
    "onnxruntime": ("onnx", "onnxruntime_onnx", ("model.onnx",)),
    "pytorch": ("torch", "pytorch_libtorch", ("model.pt",)),
    "paddle": ("paddle", "", ("model.json", "model.pdmodel")),
}
SUFFIXES = {Path(name).suffix: backend for backend, (*_, names) in BACKENDS.items() for name in names}
SUFFIXES |= {".pth": "pytorch", ".ts": "pytorch", ".torchscript": "pytorch"}


@dataclass
class Graph:
    """The tensors of a model file, with whole shapes. A tensor whose rank the file does not state is in `unranked`."""

    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    batches: bool  # whether axis 0 of every tensor counts the same rows
    unranked: frozenset[str] = frozenset()
    defaults: frozenset[str] = frozenset()  # inputs that have a value in the file, and so are not in `inputs`


def runtime(backend: str) -> Any:
    return importlib.import_module(f"{__name__}.{BACKENDS[backend][0]}")


def identify(path: StrPath) -> tuple[str, Path]:
    """The backend and the main file of a model, given that file, a folder with one, or Paddle's path prefix."""
    path = Path(path).expanduser()
    if path.is_file() and path.suffix != ".pdiparams":
        found = [path]
    else:
        stem = path.name.removesuffix(".pdiparams")
        beside = [path.with_name(stem + suffix) for suffix in (".json", ".pdmodel")] if stem else []
        found = sorted(path.iterdir()) if path.is_dir() else [file for file in beside if file.is_file()]
        if not found and not path.exists():
            raise FileError(f"there is no model file {path}.")
    found = [file for file in found if file.suffix.lower() in SUFFIXES]
    if len(found) > 1:  # a JSON file is a Paddle program only beside its weights
        found = [file for file in found if file.suffix != ".json" or file.with_suffix(".pdiparams").exists()]
    if len(found) != 1:
        raise ConfigError(
            f"{path}: expected one ONNX (.onnx), TorchScript (.pt) or Paddle (.json, .pdmodel) model, "
            f"found {len(found)}. Name the file or, for another backend, use Config.from_specs."
        )
    return SUFFIXES[found[0].suffix.lower()], found[0]


def backend_of(config: Any) -> str:
    """The backend that a configuration in JSON form names, directly or through its platform."""
    by_platform = {platform: backend for backend, (_, platform, _) in BACKENDS.items() if platform}
    return config.get("backend") or by_platform.get(config.get("platform"), config.get("platform", ""))


def model_file(folder: Path, backend: str, filename: str = "") -> Path:
    """The file that Triton would open in a version folder."""
    names = (filename,) if filename else BACKENDS[backend][2]
    for name in names:
        if (folder / name).is_dir():
            return model_file(folder / name, backend)
        if (folder / name).exists():
            return folder / name
    raise FileError(f"{folder} holds no {' or '.join(names)}.")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
