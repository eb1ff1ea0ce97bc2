"""One reader for each kind of file. Each returns rows by input name."""

from __future__ import annotations

import base64
import json
import math
import tokenize
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .. import files, tensors
from ..errors import FileError, FormatError, InputError, WorkbenchError, unknown
from ..mindspore import records
from ..signature import Shape, Signature, TensorSpec, fit_request, fit_row, misfit

MAX_BYTES = 2**33
Columns = dict[str, Any]


@dataclass
class Target:
    """What a file is read for: one input or, with `chosen` None, all of the model's."""

    signature: Signature
    chosen: TensorSpec | None
    place: int = 0  # among the inputs of a model that states none

    def one(self) -> TensorSpec:
        if self.chosen is None and self.signature.inputs:
            required = [spec for spec in self.signature.inputs if not spec.optional]
            if len(required) != 1:
                raise InputError(
                    f"it holds one tensor, and the model takes {self.signature.inputs.names}. Give a file for each."
                )
            return required[0]
        return self.chosen or TensorSpec(f"input_{self.place}", "FP32", (-1,))

    def dims(self, spec: TensorSpec) -> Shape:
        return self.signature.dims(spec)

    def rows(self, spec: TensorSpec, array: np.ndarray) -> np.ndarray:
        """An array that is one sample or many, with axis 0 counting them."""
        if not self.signature.inputs:
            return array[None]
        try:
            shape = fit_request(array.shape, (-1, *self.dims(spec)), True)
            if shape is None:
                raise misfit(array.shape, self.dims(spec), "one or more rows of shape")
            return self.signature.convert(spec, array).reshape(shape)
        except InputError as error:
            raise error.about(f"input {spec.name!r}" + ("" if error.row is None else f", row {error.row}")) from None

    def row(self, spec: TensorSpec, values: Any, shape: Any = None) -> np.ndarray:
        """One sample from its flat values."""
        array, dims = self.signature.convert(spec, values), self.dims(spec)
        try:
            array = array.reshape(dims if shape is None else shape)
        except (ValueError, TypeError):
            raise InputError(
                f"{array.size} values do not fill the shape {shape or list(dims)} of input {spec.name!r}."
            ) from None
        if (fitted := fit_row(array.shape, dims)) is None:
            raise misfit(array.shape, dims).about(f"input {spec.name!r}")
        return array.reshape(fitted)


def _numpy(path: Path, target: Target) -> Columns:
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)  # mapping it holds the header to the file's size
        if isinstance(loaded, np.ndarray):
            return {target.one().name: target.rows(target.one(), np.array(loaded))}
        with loaded:
            if sum(entry.file_size for entry in loaded.zip.infolist()) > MAX_BYTES:
                raise FileError(f"it unpacks to more than the limit of {MAX_BYTES // 2**30} GiB.")
            return {spec.name: target.rows(spec, loaded[key]) for key, spec in _members(loaded.files, target).items()}
    except WorkbenchError:
        raise
    except (
        ValueError,
        EOFError,
        MemoryError,
        SyntaxError,
        tokenize.TokenError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        if "bject" in str(error):
            raise FormatError(
                "it holds pickled Python objects, which are never loaded. Save numbers, or dtype=str."
            ) from None
        raise FormatError(f"it is not a NumPy file, or it is cut short ({str(error).partition('.')[0]}).") from None


def _members(keys: list[str], target: Target) -> dict[str, TensorSpec]:
    """The input that each array of an archive is for. Others, such as labels, are left."""
    specs = [target.chosen] if target.chosen else list(target.signature.inputs)
    if not specs:
        return {key: TensorSpec(key, "FP32", ()) for key in keys}
    if len(keys) == len(specs) and (len(keys) == 1 or keys == [f"arr_{index}" for index in range(len(keys))]):
        return dict(zip(keys, specs, strict=True))
    for spec in specs:
        if spec.name not in keys and not spec.optional:
            raise unknown("array for the input", spec.name, keys)
    return {spec.name: spec for spec in specs if spec.name in keys}


def _text(path: Path, target: Target) -> Columns:
    """One sample a line: text, or numbers between spaces. Blank lines are not samples."""
    spec = target.one()
    lines = {number: line for number, line in enumerate(files.read_text(path).split("\n"), 1) if line.strip()}
    if spec.datatype == "BYTES":
        if (shape := fit_row((), target.dims(spec))) is None:
            raise misfit((), target.dims(spec), "lines of text to fit the shape")
        return {spec.name: tensors.convert(list(lines.values()), "BYTES").reshape(len(lines), *shape)}
    rows, whole = [], tensors.DTYPES[spec.datatype].kind != "f"
    for number, line in lines.items():
        try:
            rows.append(
                target.row(spec, [int(x) if whole and x.lstrip("+-").isdigit() else float(x) for x in line.split()])
            )
        except InputError as error:
            raise error.about(f"line {number}") from None
        except ValueError:
            raise FormatError(
                f"line {number}: input {spec.name!r} takes numbers with spaces between them, got {line[:40]!r}. "
                "Read tables with pandas."
            ) from None
    return {spec.name: rows}


def _binary(path: Path, target: Target) -> Columns:
    """Values in the input's datatype with no header: whole rows, or one row if an axis is open."""
    spec, raw = target.one(), files.read_bytes(path)
    dims = target.dims(spec)
    if spec.datatype == "BYTES":
        values = tensors.decode_bytes(raw)
    else:
        unit = tensors.item_size(spec.datatype) * abs(math.prod(dims))
        if not raw or len(raw) % unit:
            raise FormatError(
                f"{len(raw)} bytes are not a whole number of {spec.datatype} {list(dims)} samples of {unit} bytes."
            )
        values = tensors.decode(raw, spec.datatype, [len(raw) // tensors.item_size(spec.datatype)])
    if -1 in dims or values.size % math.prod(dims):
        return {spec.name: target.row(spec, values)[None]}
    return {spec.name: values.reshape(-1, *dims)}


def _records(path: Path, target: Target) -> Columns:
    arrays, specs = records.read_records(path), target.signature.inputs
    if not arrays or len(arrays) > len(specs) > 0:
        raise InputError(f"it holds {len(arrays)} tensor(s), and the model takes {specs.names or 'at least one'}.")
    named = specs or [TensorSpec(f"input_{target.place + index}", "FP32", ()) for index in range(len(arrays))]
    return {spec.name: target.rows(spec, array) for spec, array in zip(named, arrays, strict=False)}


def _json(path: Path, target: Target) -> Columns:
    """perf_analyzer's input data. MindSpore's record files are named .json too, and start with a type id."""
    raw = files.read_bytes(path)
    if int.from_bytes(raw[:4], "little") in records.TYPES:
        return _records(path, target)
    try:
        content = json.loads(files.decode_text(raw, path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise FormatError(f"it is not valid JSON: {error}.") from None
    entries = content.get("data") if isinstance(content, dict) else None
    if not isinstance(entries, list) or not entries or not all(isinstance(entry, dict) for entry in entries):
        raise FormatError(
            'expected perf_analyzer\'s form, {"data": [{"INPUT": [values]}, ...]}, with one object for each sample.'
        )
    columns: dict[str, list[np.ndarray]] = {name: [] for name in entries[0]}
    for index, entry in enumerate(entries):
        try:
            if entry.keys() != columns.keys():
                raise InputError(f"it has the inputs {list(entry)}, where data[0] has {list(columns)}.")
            for spec, value in target.signature.bind([entry]):
                columns[spec.name].append(_json_tensor(target, spec, value))
        except WorkbenchError as error:
            raise error.about(f"data[{index}]") from None
    return columns


def _json_tensor(target: Target, spec: TensorSpec, value: Any) -> np.ndarray:
    shape = value.get("shape") if isinstance(value, dict) else None
    value = value.get("content", value) if isinstance(value, dict) else value
    if isinstance(value, dict):
        try:
            raw = base64.b64decode(value["b64"], validate=True)
        except (KeyError, ValueError, TypeError):
            raise FormatError(f'input {spec.name!r} needs a list, "content", or valid Base64 in "b64".') from None
        count = [len(raw) // tensors.item_size(spec.datatype)]
        value = tensors.decode_bytes(raw) if spec.datatype == "BYTES" else tensors.decode(raw, spec.datatype, count)
    return target.row(spec, value, shape)


READERS: dict[str, Callable[[Path, Target], Columns]] = {
    **{"npy": _numpy, "npz": _numpy, "txt": _text, "bin": _binary, "raw": _binary, "json": _json, "records": _records},
}
