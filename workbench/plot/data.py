"""From what users hold (results, pandas objects, tensors, lists) to the arrays that plots draw."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .. import tensors
from ..errors import InputError


def as_rows(value: Any, what: str) -> np.ndarray:
    """An array whose axis 0 counts rows by place, whatever index they had. A `Result` gives its only output."""
    if isinstance(value, Mapping):
        if len(value) != 1:
            raise InputError(f"{what}: expected one tensor, got {list(value)}. Choose one, as in result[name].")
        [value] = value.values()
    if isinstance(value, Iterable) and not hasattr(value, "shape") and not isinstance(value, str | bytes):
        items = [tensors.as_array(item) if hasattr(item, "detach") else item for item in value]
        if not all(isinstance(item, int | float) for item in items):
            return _stack(items)
        value = items
    if isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1:
        return _stack(list(value))
    if hasattr(value, "iloc") and value.ndim == 1 and value.dtype == object:
        return _stack(list(value))
    if isinstance(value, str | bytes):
        return tensors.objects([value])
    return np.atleast_1d(tensors.as_array(value))


def _stack(items: Sequence[object]) -> np.ndarray:
    """One array of vectors that agree in shape, and else an object array of the items. Images are not copied."""
    if items and all(isinstance(item, np.ndarray | list | tuple) for item in items):
        rows = [tensors.as_array(item) for item in items]
        are_vectors = len({row.shape for row in rows}) == 1 and rows[0].squeeze().ndim <= 1
        return np.stack(rows) if are_vectors else tensors.objects(rows)
    return tensors.objects(items)


def aligned(**given: object) -> tuple[dict[str, np.ndarray], str]:
    """Each argument that is not None as rows, all of one length; and what a title should add about a partial result.

    A partial result picks its own rows from the other arguments.
    """
    arrays = {name: as_rows(value, name) for name, value in given.items() if value is not None}
    rows = _shared_partial_rows(given)
    if rows is not None:
        for name, array in arrays.items():
            if len(array) > max(len(rows), np.max(rows, initial=0)):
                arrays[name] = array[rows]
    counts = {name: len(array) for name, array in arrays.items()}
    if len(set(counts.values())) != 1 or 0 in counts.values():
        raise InputError(f"expected one entry for each row, and at least one row, got {counts}. Axis 0 counts rows.")
    return arrays, "" if rows is None else " (partial result)"


def _shared_partial_rows(given: Mapping[str, object]) -> np.ndarray | None:
    partial = {}
    for name, value in given.items():
        rows = partial_rows(value)
        if rows is not None:
            partial[name] = rows
    if not partial:
        return None
    first, *others = partial.values()
    if not all(np.array_equal(first, rows) for rows in others):
        raise InputError(f"{list(partial)} are partial results with different rows. Run map() to its end.")
    return first


def partial_rows(value: object) -> np.ndarray | None:
    """The rows of the data that a partial result answers, or None for any other value."""
    return getattr(value, "rows", None) if isinstance(value, Mapping) else None


class _Output(dict[str, object]):
    """One output of a result, with the row numbers that it has if it is partial."""

    rows: np.ndarray | None = None


def chosen(result: Mapping[str, object], wanted: Sequence[str]) -> Mapping[str, object]:
    """A result with only the first of these outputs that it has. If it has none, it stays whole."""
    name = next((name for name in wanted if name in result), None)
    if name is None:
        return result
    output = _Output({name: result[name]})
    output.rows = partial_rows(result)
    return output


def as_table(array: np.ndarray, what: str, expected: str) -> np.ndarray:
    """Rows of one axis each, without any further axes of size 1."""
    if array.dtype == object and isinstance(array.flat[0], np.ndarray):
        shapes = list(dict.fromkeys(np.shape(row) for row in array.flat))
        raise InputError(f"{what}: expected {expected} for each row, all alike, got the shapes {shapes[:3]}.")
    if sum(size != 1 for size in array.shape[1:]) > 1 or not array.size:
        raise InputError(f"{what}: expected {expected} for each row, got the shape {list(array.shape)}.")
    return array.reshape(len(array), -1)


def as_floats(array: np.ndarray, what: str) -> np.ndarray:
    if array.dtype.kind in "SUT" or (array.dtype == object and isinstance(array.flat[0], str | bytes)):
        raise InputError(f"{what}: expected numbers, got text such as {array.flat[0]!r:.40}.")
    try:
        return array.astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what}: expected numbers ({error}).") from None


def as_text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def as_texts(array: np.ndarray, what: str) -> list[str]:
    table = as_table(array, what, "one entry")
    if table.shape[1] != 1:
        raise InputError(f"{what}: expected one entry for each row, got the shape {list(array.shape)}.")
    return [as_text(item) for item in table.flat]
