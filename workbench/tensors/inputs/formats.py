"""Readers for NumPy files, lines of text, raw values and MindSpore's records."""

from __future__ import annotations

import math
import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np

from ... import tensors
from ..._helpers import files
from ...errors import FileError, FormatError, InputError, WorkbenchError, unknown
from ..shapes import fit_row, misfit
from ..specs import TensorSpec
from . import numbers, records
from .target import Part, Target, listed, unstated_input

MAX_BYTES = 2**33
_NUMPY_ERRORS = (ValueError, EOFError, MemoryError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)


def check_size(path: Path) -> None:
    if path.stat().st_size > MAX_BYTES:
        raise FileError(f"it is past the limit of {MAX_BYTES // 2**30} GiB. Pass map() a memory-mapped array instead.")


def read_numpy(path: Path, target: Target) -> Part:
    """One array, or an archive of them."""
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)  # mapping it holds the header to the file's size
        if isinstance(loaded, np.memmap):
            extra = path.stat().st_size - loaded.offset - loaded.nbytes
            if extra:
                raise FormatError(
                    f"{extra} more bytes follow its array, as when np.save is called several times on one open "
                    "file. Save one array with all the rows."
                )
            spec = target.one()
            return Part({spec.name: target.rows(spec, np.array(loaded))})
        with loaded:
            return _read_archive(loaded, target)
    except WorkbenchError:
        raise
    except _NUMPY_ERRORS as error:
        if "bject" in str(error):
            raise FormatError(
                "it holds pickled Python objects, which are never loaded. Save numbers, or dtype=str."
            ) from None
        raise FormatError(f"it is not a NumPy file, or it is cut short ({str(error).partition('.')[0]}).") from None


def _read_archive(archive: np.lib.npyio.NpzFile, target: Target) -> Part:
    entries = archive.zip.infolist() if archive.zip else []
    if sum(entry.file_size for entry in entries) > MAX_BYTES:
        raise FileError(f"it unpacks to more than the limit of {MAX_BYTES // 2**30} GiB.")
    members = _members(archive.files, target)
    part = Part({})
    for key, spec in members.items():
        array = archive[key]
        if not isinstance(array, np.ndarray):
            raise FormatError(f"its member {key!r} is not a NumPy array.")
        part.columns[spec.name] = target.rows(spec, array)
    others = [key for key in archive.files if key not in members]
    if others:
        part.notes.append(f"arrays not read: {listed(others)}.")
    return part


def _members(keys: list[str], target: Target) -> dict[str, TensorSpec]:
    """The input that each array of an archive is for. Others, such as labels, are left."""
    specs = [target.chosen] if target.chosen else list(target.signature.inputs)
    if not specs:
        return {key: unstated_input(key) for key in keys}
    named = {spec.name: spec for spec in specs if spec.name in keys}
    if not named and len(keys) == 1:
        return {keys[0]: target.one()}
    if not named and len(keys) == len(specs) and keys == [f"arr_{index}" for index in range(len(keys))]:
        return dict(zip(keys, target.by_place(len(keys)), strict=True))
    missing = [spec.name for spec in specs if spec.name not in keys and not spec.optional]
    if not named or (missing and len(target.paths) == 1):
        raise unknown("array for the input", missing[0] if missing else specs[0].name, keys)
    return named


def read_text(path: Path, target: Target) -> Part:
    """One sample a line: text, or numbers between spaces. Blank lines are not samples."""
    spec = target.one()
    lines = text_lines(path)
    samples = list(filter(str.strip, lines))
    part = Part({}, line_count=len(lines))
    if len(samples) < len(lines):
        part.blank_lines = [number for number, line in enumerate(lines, 1) if not line.strip()]
        part.notes.append(f"skipped {len(part.blank_lines)} blank line(s): line {listed(part.blank_lines)}.")
    if spec.datatype == "BYTES":
        shape = fit_row((), target.dims(spec))
        if shape is None:
            raise misfit((), target.dims(spec), "lines of text to fit the shape").about(f"input {spec.name!r}")
        part.columns[spec.name] = tensors.convert(samples, "BYTES").reshape(len(samples), *shape)
    else:
        numbered = enumerate(lines, 1)
        part.columns[spec.name] = [_numbers(line, number, spec, target) for number, line in numbered if line.strip()]
    return part


def text_lines(path: Path) -> list[str]:
    lines = files.read_text(path).split("\n")
    if not lines[-1]:  # the end of the last line begins no other
        lines.pop()
    return lines


def _numbers(line: str, number: int, spec: TensorSpec, target: Target) -> np.ndarray:
    try:
        return target.row(spec, numbers.parse_line(line.strip(), spec.datatype))
    except InputError as error:
        raise error.about(f"input {spec.name!r}").about(f"line {number}") from None
    except ValueError:
        raise FormatError(
            f"line {number}: input {spec.name!r} takes plain numbers, such as -1234.5, with spaces between them, "
            f"got {line[:40]!r}. Read tables with pandas."
        ) from None


def read_binary(path: Path, target: Target) -> Part:
    spec = target.one()
    return Part({spec.name: raw_rows(files.read_bytes(path), spec, target)})


def raw_rows(raw: bytes, spec: TensorSpec, target: Target) -> np.ndarray:
    """Values in the tensor's datatype with no header: whole rows, or one row if an axis is open."""
    if raw.startswith(np.lib.format.MAGIC_PREFIX):
        raise FormatError('it is a NumPy file, whose header would be read as values. Pass format="npy".')
    dims = target.dims(spec)
    row_size = max(abs(math.prod(dims)), 1)
    if spec.datatype != "BYTES":
        unit = tensors.item_size(spec.datatype) * row_size
        if not raw or len(raw) % unit:
            raise FormatError(
                f"{len(raw)} bytes are not a whole number of {spec.datatype} {list(dims)} samples of {unit} bytes."
            )
    values = raw_values(raw, spec.datatype)
    if -1 in dims or 0 in dims or values.size % row_size:
        return target.row(spec, values)[None]
    return values.reshape(-1, *dims)


def raw_values(raw: bytes, datatype: str) -> np.ndarray:
    """The flat array that some bytes hold in Triton's wire format."""
    if datatype == "BYTES":
        return tensors.decode_bytes(raw)
    return tensors.decode(raw, datatype, [len(raw) // tensors.item_size(datatype)])


def read_records(path: Path, target: Target) -> Part:
    """One tensor for each input, in order."""
    arrays = records.read_records(path)
    inputs = target.signature.inputs
    if not arrays or len(arrays) > len(inputs) > 0:
        raise InputError(f"it holds {len(arrays)} tensor(s), and the model takes {inputs.names or 'at least one'}.")
    is_one_of_several = len(arrays) == 1 and (target.chosen is not None or len(target.paths) > 1)
    specs = [target.one()] if is_one_of_several else target.by_place(len(arrays))
    return Part({spec.name: target.rows(spec, array) for spec, array in zip(specs, arrays, strict=True)})
