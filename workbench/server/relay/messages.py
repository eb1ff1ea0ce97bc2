"""What passes between a stub and its worker. It is plain data, since one numpy cannot read the other's pickles."""

from __future__ import annotations

import os
import pickle
from pathlib import Path
from typing import NamedTuple

import numpy as np

Packed = tuple[str, tuple[int, ...], list[bytes] | pickle.PickleBuffer]  # an array's dtype, shape and values
Tensors = dict[str, Packed]
Request = tuple[Tensors, str, str, int | str, int]  # inputs, parameters as JSON, id, correlation id, flags
Response = tuple[Tensors, tuple[str, bool] | None]  # outputs; an error's text, and whether the request is at fault


class RelayedError(Exception):
    """A model's exception as text: its type, its message and where it arose."""


class Source(NamedTuple):
    """Where a stub finds the code that it is to run."""

    file: str  # the one that defines TritonPythonModel
    version_folder: str
    triton_folder: str  # that of triton_python_backend_utils.py
    is_backend: bool  # whether it is one of the local backends, and no Python model

    @classmethod
    def of_stub(cls, command_line: bytes) -> Source:
        arguments = os.fsdecode(command_line).split("\0")
        is_backend = arguments[9] != "DEFAULT"
        file = f"{arguments[9]}/model.py" if is_backend else arguments[1]
        return cls(file, str(Path(arguments[1]).parent), arguments[6], is_backend)

    @property
    def module(self) -> str:
        """The name under which Triton imports the file."""
        file = Path(self.file)
        return file.stem if self.is_backend else f"{file.parent.name}.{file.stem}"


def pack(array: np.ndarray) -> Packed:
    if array.dtype.kind in "OS":
        items = [bytes(item) if isinstance(item, bytes) else str(item).encode() for item in array.flat]
        return "O", array.shape, items
    return array.dtype.str, array.shape, pickle.PickleBuffer(np.ascontiguousarray(array))


def unpack(packed: Packed) -> np.ndarray:
    dtype, shape, values = packed
    if isinstance(values, list):
        return np.array(values, object).reshape(shape)
    return np.ndarray(shape, dtype, values)
