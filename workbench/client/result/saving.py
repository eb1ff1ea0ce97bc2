"""Writing a model's outputs in the format that a file's ending names."""

from __future__ import annotations

import csv
import json
import math
import re
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ... import tensors
from ..._helpers import files
from ..._helpers.files import StrPath
from ...errors import InputError

# NumPy pads every string to the longest, at four bytes a character. Past both limits, text is stored unpadded.
_PADDED_BYTES, _PADDED_RATIO = 2**22, 64
# What a spreadsheet would run, also after apostrophes, so that removing one apostrophe always undoes the guard.
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")
_CSV_CELLS = 2**16  # held as Python objects at one time
_USE_NPZ = "Save it as .npz, which holds any result."


@dataclass
class Content:
    outputs: Mapping[str, np.ndarray]
    rows: np.ndarray | None  # of a partial result
    datatypes: Mapping[str, str]  # Triton's, by output name, where they are known

    def with_row_numbers(self) -> dict[str, np.ndarray]:
        """The outputs and, before them, a partial result's row numbers under a name that no output has."""
        if self.rows is None:
            return dict(self.outputs)
        name = "rows"
        while name in self.outputs:
            name = f"_{name}"
        return {name: np.asarray(self.rows), **self.outputs}

    def refuse_partial(self) -> None:
        if self.rows is not None:
            raise InputError("the result is partial, and this format has no place for its row numbers. " + _USE_NPZ)


def is_ragged(array: np.ndarray) -> bool:
    """Whether an output is an object array of rows of several shapes."""
    return array.dtype == object and array.size > 0 and isinstance(array.flat[0], np.ndarray)


def check_path(path: StrPath) -> Path:
    local = files.file_path(path)
    if _ending(local) not in _WRITERS:
        raise InputError(
            f"{local}: a result cannot be saved as {_ending(local)}. "
            "Name the file .npz, .npy, .csv or .json, or .bin for raw bytes."
        )
    return local


def _ending(path: Path) -> str:
    _, dot, ending = path.name.rpartition(".")
    return f".{ending.lower()}" if dot else ""


def save(content: Content, path: Path, overwrite: bool) -> None:
    with files.atomic(path, overwrite) as scratch:
        _WRITERS[_ending(path)](content, scratch)


def _write_raw(content: Content, path: Path) -> None:
    content.refuse_partial()
    with path.open("wb") as file:
        for name, array in content.outputs.items():
            for piece in array.flat if is_ragged(array) else [array]:
                is_bf16 = piece.dtype == np.float32 and content.datatypes.get(name) == "BF16"
                file.write(tensors.encode(piece, "BF16" if is_bf16 else None))


def _write_npy(content: Content, path: Path) -> None:
    content.refuse_partial()
    if len(content.outputs) != 1:
        raise InputError(f".npy holds one array, and the outputs are {list(content.outputs)}. {_USE_NPZ}")
    [(name, array)] = content.outputs.items()
    _refuse_ragged(name, array)
    plain = _as_str(array) if array.dtype == object else array
    if plain is None:
        raise InputError(
            f"output {name!r} has text that is not UTF-8, ends in NUL or is of very uneven length. {_USE_NPZ}"
        )
    with path.open("wb") as file:
        np.save(file, plain)


def _write_npz(content: Content, path: Path) -> None:
    written: set[str] = set()
    with zipfile.ZipFile(path, "w") as archive:  # np.savez cannot take an output named "file"
        for name, output in content.with_row_numbers().items():
            for key, array in _members(name, output):
                if key in written:
                    raise InputError(f"two arrays would be saved as {key!r}. Choose one output with outputs=.")
                written.add(key)
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def _members(name: str, array: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """The arrays, none of them of objects, that stand for an output in an archive."""
    if is_ragged(array):
        for index, row in enumerate(array):
            yield from _members(f"{name}/{index}", row)
        return
    plain = _as_str(array) if array.dtype == object else array
    if plain is None:
        yield f"{name}/bytes", np.frombuffer(tensors.encode_bytes(array), np.uint8)
        yield f"{name}/shape", np.array(array.shape, np.int64)
    else:
        yield name, plain


def _as_str(array: np.ndarray) -> np.ndarray | None:
    """A BYTES output in NumPy's string type, or None if that would lose bytes or be out of all proportion."""
    try:
        texts = [item.decode() for item in array.flat]
    except UnicodeDecodeError:
        return None
    padded = 4 * len(texts) * max(map(len, texts), default=0)
    if padded > max(_PADDED_BYTES, _PADDED_RATIO * tensors.wire_size(array, "BYTES")):
        return None
    if any(text.endswith("\0") for text in texts):
        return None
    return np.array(texts, str).reshape(array.shape)


def _refuse_ragged(name: str, array: np.ndarray) -> None:
    if is_ragged(array):
        raise InputError(f"output {name!r} has rows of several shapes. {_USE_NPZ}")


def _text(name: str, item: bytes) -> str:
    try:
        return item.decode()
    except UnicodeDecodeError:
        raise InputError(f"output {name!r} holds {item[:40]!r}, which is not UTF-8 text. {_USE_NPZ}") from None


def _write_json(content: Content, path: Path) -> None:
    values = {name: _json_values(name, array) for name, array in content.with_row_numbers().items()}
    path.write_text(json.dumps(values, ensure_ascii=False, allow_nan=False) + "\n", encoding="utf-8")


def _json_values(name: str, array: np.ndarray) -> Any:
    if is_ragged(array):
        return [_json_values(name, row) for row in array]
    if array.dtype == object:
        return tensors.objects([_text(name, item) for item in array.flat]).reshape(array.shape).tolist()
    if array.dtype.kind != "f" or np.isfinite(array).all():
        return array.tolist()
    spelled = array.astype(object)  # JSON has no such numbers; these strings are what `float` and NumPy read
    spelled[np.isnan(array)] = "NaN"
    spelled[array == np.inf] = "Infinity"
    spelled[array == -np.inf] = "-Infinity"
    return spelled.tolist()


def _write_csv(content: Content, path: Path) -> None:
    """A line for each place on axis 0, and a column for each value of a row."""
    header: list[str] = []
    tables = {}
    for name, output in content.with_row_numbers().items():
        _refuse_ragged(name, output)
        array = np.atleast_1d(output)
        header += _column_names(name, array.shape[1:])
        tables[name] = array.reshape(len(array), math.prod(array.shape[1:]))
    counts = {name: len(table) for name, table in tables.items()}
    if len(set(counts.values())) > 1:
        raise InputError(f"a table needs outputs with the same number of rows, and these have {counts}. {_USE_NPZ}")

    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_guarded, header))
        step = max(_CSV_CELLS // max(len(header), 1), 1)
        for start in range(0, max(counts.values(), default=0), step):
            blocks = [_cells(name, table[start : start + step]) for name, table in tables.items()]
            for pieces in zip(*blocks, strict=True):
                writer.writerow([cell for piece in pieces for cell in piece])


def _column_names(name: str, row_shape: Collection[int]) -> list[str]:
    if math.prod(row_shape) == 1:
        return [name]
    return [name + "".join(f"[{index}]" for index in place) for place in np.ndindex(*row_shape)]


def _cells(name: str, table: np.ndarray) -> list[list[Any]]:
    if table.dtype != object:
        return table.tolist()
    return [[_guarded(_text(name, item)) for item in row] for row in table]


def _guarded(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


_WRITERS: dict[str, Callable[[Content, Path], None]] = {
    ".npz": _write_npz,
    ".npy": _write_npy,
    ".csv": _write_csv,
    ".json": _write_json,
    ".bin": _write_raw,
    ".raw": _write_raw,
    "": _write_raw,
}
