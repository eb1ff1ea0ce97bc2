"""The forms of perf_analyzer's `--input-data`: a JSON file, or a folder with one file for each tensor."""

from __future__ import annotations

import base64
import dataclasses
import json
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ... import tensors
from ..._helpers import files
from ...errors import FormatError, InputError, WorkbenchError, unknown
from ..specs import Specs, TensorSpec
from . import folders, formats, numbers, records
from .target import Column, Part, Target, as_shape, listed

Place = tuple[str | int, ...]  # the keys that lead to a value in a JSON file

_FORM = (
    'expected perf_analyzer\'s form, {"data": [{"INPUT": [values]}, ...]}, with one object for each sample, '
    "or one list of such objects for each sequence."
)


def is_tensor_folder(folder: Path, target: Target) -> bool:
    return any(path.name in target.signature.datatypes and path.is_file() for path in folder.iterdir())


def read_folder(folder: Path, target: Target) -> Part:
    """One file for each input, and perhaps for each output, under the tensor's name."""
    signature = target.signature
    found = folders.entries(folder)
    missing = [spec.name for spec in signature.inputs if spec.name not in found and not spec.optional]
    if missing and len(target.paths) == 1:
        raise unknown("file for the input", missing[0], sorted(found))
    part = Part({})
    for specs, columns in ((signature.inputs, part.columns), (signature.outputs, part.expected)):
        for spec in specs:
            if spec.name in found:
                columns[spec.name] = _tensor_file(found.pop(spec.name), spec, target)
    if part.expected:
        part.notes.append(_expected_note(part))
    part.notes += folders.not_read(found)
    return part


def _tensor_file(path: Path, spec: TensorSpec, target: Target) -> np.ndarray:
    """Raw values, or for BYTES one element a line, blank or not."""
    spec = _fillable(spec, target)
    try:
        formats.check_size(path)
        if spec.datatype == "BYTES":
            return target.row(spec, formats.text_lines(path))[None]
        return formats.raw_rows(files.read_bytes(path), spec, target)
    except WorkbenchError as error:
        raise error.about(str(path)) from None


def _fillable(spec: TensorSpec, target: Target) -> TensorSpec:
    """An output with several open axes is kept flat where the file gives no shape, since `shapes=` is for inputs."""
    if spec in target.signature.inputs or target.dims(spec).count(-1) < 2:
        return spec
    return dataclasses.replace(spec, shape=(-1, -1) if target.signature.batching else (-1,))


def _expected_note(part: Part) -> str:
    return f"the validation data for {listed(list(part.expected))} is in .expected; no reply is checked against it."


def read_json(path: Path, target: Target) -> Part:
    """perf_analyzer's input data. MindSpore's record files are named .json too, and start with a type id."""
    raw = files.read_bytes(path)
    if int.from_bytes(raw[:4], "little") in records.TYPES:
        return formats.read_records(path, target)
    try:
        return _JsonReader(files.decode_text(raw, path), target).read()
    except RecursionError:
        raise FormatError("it is not valid JSON: it is nested too deeply.") from None


class _Digits(str):
    """A JSON number with a fraction or an exponent, as it is written."""


class _JsonReader:
    def __init__(self, text: str, target: Target) -> None:
        self.text = text
        self.target = target
        self.unread_keys: dict[str, None] = {}
        try:
            self.content = json.loads(text, object_pairs_hook=_without_repeats)
        except WorkbenchError:
            raise
        except ValueError as error:
            raise FormatError(f"it is not valid JSON: {error}.") from None

    @cached_property
    def content_as_written(self) -> Any:
        """The content with every digit kept. This is slower, so it is made only when a value is in doubt."""
        return json.loads(self.text, parse_float=_Digits)

    def read(self) -> Part:
        signature = self.target.signature
        places, sequences = self._entries("data")
        part = Part(self._columns(places, signature.inputs, "input"), sequences=sequences)
        if len(self.target.paths) == 1:
            signature.bind([part.columns])  # names any input that is missing
        if sequences:
            part.notes.append(f"its {len(sequences)} sequence(s) follow one another; .sequences has the rows of each.")
        if self.content.get("validation_data"):
            expected_places, _ = self._entries("validation_data")
            if [place[1:] for place in expected_places] != [place[1:] for place in places]:
                raise FormatError('"validation_data" must have one entry for each of "data", in the same sequences.')
            part.expected = self._columns(expected_places, signature.outputs, "output")
            part.notes.append(_expected_note(part))
        self._leave_unread(self.content, ("data", "validation_data"))
        if self.unread_keys:
            part.notes.append(f"keys not read: {listed(list(self.unread_keys))}.")
        return part

    def _leave_unread(self, value: dict[str, Any], known: tuple[str, ...]) -> None:
        self.unread_keys.update((key, None) for key in value if key not in known)

    def _entries(self, key: str) -> tuple[list[Place], list[range]]:
        """Where each sample is, and which samples make up each sequence."""
        items = self.content.get(key) if isinstance(self.content, dict) else None
        if _is_list_of(items, dict):
            return [(key, index) for index in range(len(self.content[key]))], []
        if not _is_list_of(items, list):
            raise FormatError(f'"{key}": {_FORM}')
        places: list[Place] = []
        sequences = []
        for index, steps in enumerate(self.content[key]):
            if not _is_list_of(steps, dict):
                raise FormatError(f"{key}[{index}]: {_FORM}")
            sequences.append(range(len(places), len(places) + len(steps)))
            places += [(key, index, step) for step in range(len(steps))]
        return places, sequences

    def _columns(self, places: list[Place], specs: Specs, side: str) -> dict[str, Column]:
        by_name = {spec.name: spec for spec in specs}
        columns: dict[str, list[np.ndarray]] = {}
        for index, place in enumerate(places):
            entry = _at(self.content, place)
            if "model" in entry and "model" not in by_name:  # perf_analyzer allows this key in any entry
                self.unread_keys["model"] = None
                del entry["model"]
            try:
                if index and entry.keys() != columns.keys():
                    raise InputError(
                        f"it has the {side}s {list(entry)}, where {_label(places[0])} has {list(columns)}. "
                        "Put such entries in a file of their own."
                    )
                for name, value in entry.items():
                    if name not in by_name:
                        raise unknown(side, name, by_name)
                    columns.setdefault(name, []).append(self._tensor(by_name[name], value, (*place, name)))
            except WorkbenchError as error:
                raise error.about(_label(place)) from None
        return dict(columns)

    def _tensor(self, spec: TensorSpec, value: object, place: Place) -> np.ndarray:
        """Values in a list or in Base64, alone or as the "content" beside a "shape"."""
        shape = None
        if isinstance(value, dict) and value.get("shape") is not None:
            shape = as_shape(value["shape"], f'"shape" of {spec.name!r}')
        elif place[0] == "validation_data":
            spec = _fillable(spec, self.target)
        if isinstance(value, dict) and "content" in value:
            if "b64" in value:
                raise FormatError(f'{spec.name!r} has both "content" and "b64". Keep one.')
            self._leave_unread(value, ("content", "shape"))
            value = value["content"]
            place = (*place, "content")
        elif isinstance(value, dict):
            self._leave_unread(value, ("b64", "shape"))
        if isinstance(value, dict):
            if place[-1] == "content":
                self._leave_unread(value, ("b64",))
            return self.target.row(spec, _from_base64(value, spec), shape)

        kind = tensors.DTYPES[spec.datatype].kind
        if kind == "O":
            return self.target.row(spec, value, shape)
        if kind == "f":
            row = self.target.row(spec, value, shape)
            if not np.isinf(row).any():  # else it may be a finite number that is too large for Python
                return row
        else:
            array = tensors.as_array(value)
            if array.dtype.kind in "biu":  # else parsing may have rounded a number to a whole one
                return self.target.row(spec, array, shape)
        return self.target.row(spec, _exact(_at(self.content_as_written, place), spec), shape)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged = dict(pairs)
    if len(merged) < len(pairs):
        key, count = Counter(key for key, _ in pairs).most_common(1)[0]
        raise FormatError(f"one object has the key {key!r} {count} times, so values would be lost. Keep one.")
    return merged


def _is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, list) and len(value) > 0 and all(isinstance(item, kind) for item in value)


def _at(content: Any, place: Place) -> Any:
    for key in place:
        content = content[key]
    return content


def _label(place: Place) -> str:
    return str(place[0]) + "".join(f"[{index}]" for index in place[1:])


def _from_base64(value: dict[str, Any], spec: TensorSpec) -> np.ndarray:
    try:
        raw = base64.b64decode(value["b64"], validate=True)
    except (KeyError, ValueError, TypeError):
        raise FormatError(f'{spec.name!r} needs a list, "content", or valid Base64 in "b64".') from None
    try:
        return formats.raw_values(raw, spec.datatype)
    except FormatError as error:
        raise error.about(f'"b64" of {spec.name!r}') from None


def _exact(value: object, spec: TensorSpec) -> Any:
    if isinstance(value, list):
        return [_exact(item, spec) for item in value]
    try:
        return numbers.parse(value, spec.datatype) if isinstance(value, _Digits) else value
    except InputError as error:
        raise error.about(repr(spec.name)) from None
