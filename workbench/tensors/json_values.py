"""A tensor's values in JSON, which has no datatypes. A value that would change on the way is refused."""

from __future__ import annotations

import itertools
import json
from typing import Any

import numpy as np

from ..errors import FormatError, InputError, ModelError
from .datatypes import DTYPES
from .values import convert, objects

USE_GRPC = "Connect to the server's gRPC port: wb.connect('grpc://host:port')."
EXACT_WHOLE = 2**53  # below this, a double holds every whole number
_KINDS: dict[str, set[type]] = {"BYTES": {str}, "BOOL": {bool, int}}  # the other datatypes take numbers


def dumps(fields: object) -> bytes:
    """Bytes that are not UTF-8, which `to_values` lets through only if asked, are written as they are."""
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode(errors="surrogateescape")


def loads(text: bytes) -> Any:
    """Triton writes a string's bytes as they are, even half a character. `from_values` gives them back."""
    return json.loads(text.decode(errors="surrogateescape"))


def to_values(array: np.ndarray, datatype: str, strict: bool = True) -> list[Any]:
    """The flat values of a converted array. Without `strict`, also those that only Triton's kind of JSON has."""
    values: list[Any] = array.ravel().tolist()
    if datatype == "BYTES":
        try:
            return [value.decode(errors="strict" if strict else "surrogateescape") for value in values]
        except UnicodeDecodeError as error:
            raise InputError(f"JSON carries only UTF-8 text, got {error.object[:20]!r}. {USE_GRPC}") from None
    if strict and array.dtype.kind == "f" and not np.isfinite(array).all():
        raise InputError(f"JSON carries only finite numbers, got {array[~np.isfinite(array)].flat[0]}. {USE_GRPC}")
    return values


def from_values(data: object, datatype: str, exact: bool = False) -> np.ndarray:
    """The flat array of one value, or of lists of any depth. With `exact`, a float may not be rounded to its type."""
    values: list[Any] = data if isinstance(data, list) else [data]
    kinds = set(map(type, values))
    while kinds == {list}:
        values = list(itertools.chain.from_iterable(values))
        kinds = set(map(type, values))
    if type(None) in kinds:
        raise ModelError(f"it has a null, which in JSON may stand for NaN or for either infinity. {USE_GRPC}")
    allowed = _KINDS.get(datatype, {int, float})
    if not kinds <= allowed:
        stranger = next(value for value in values if type(value) not in allowed)
        raise FormatError(f"expected {datatype} values, got {stranger!r:.40}.")
    try:
        if datatype == "BYTES":
            return objects([value.encode(errors="surrogateescape") for value in values])
        if DTYPES[datatype].kind == "f":
            return _floats(values, datatype, exact)
        if float in kinds:
            values = list(map(_whole, values))
        if datatype == "BOOL" and not set(values) <= {0, 1}:
            raise ValueError("only 0 and 1 are truth values")
        return np.array(values, DTYPES[datatype])
    except (ValueError, OverflowError) as error:
        raise FormatError(f"a value does not fit {datatype} ({str(error).rstrip('.')}).") from None


def _floats(values: list[float], datatype: str, exact: bool) -> np.ndarray:
    doubles = np.array(values, np.float64)
    array = convert(doubles, datatype)
    if exact and not np.array_equal(array, doubles, equal_nan=True):
        raise ValueError("it has more digits, so the model gives another datatype than it states")
    return array


def _whole(value: float) -> int:
    if isinstance(value, float) and not (value.is_integer() and abs(value) < EXACT_WHOLE):
        raise ValueError(f"{value} is not an exact whole number")
    return int(value)
