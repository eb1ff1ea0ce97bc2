"""The forms that a data set comes in, each turned into columns that can be counted and sliced."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from .. import tensors
from ..errors import InputError
from ..tensors import binding
from ..tensors.specs import Specs, TensorSpec
from ..tensors.tables import as_pandas
from ..tensors.values import refuse_sparse

_NOT_ROWS = (str, bytes, bytearray, os.PathLike, Mapping, set, frozenset)


class LazyRows:
    """Rows that are fetched one at a time, as from a torch or Hugging Face Dataset.

    A fetched row is kept until `forget`, so that all its fields come from one fetch, even if each fetch is random.
    """

    def __init__(self, source: Any) -> None:
        self._source = source
        self._fetched: dict[int, Any] = {}

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, place: int) -> Any:
        if place not in self._fetched:
            self._fetched[place] = _copy(self._source[place])
        return self._fetched[place]

    def forget(self) -> None:
        self._fetched.clear()


class Field:
    """One key or place of every row."""

    def __init__(self, rows: Sequence[Any] | LazyRows, key: str | int, absent: Sequence[str] = ()) -> None:
        """`absent` are the optional inputs that row 0 lacks, and that every other row must lack too."""
        self._rows = rows
        self._key = key
        self._absent = absent

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, place: int) -> Any:
        row = self._rows[place]
        if isinstance(self._key, str) and hasattr(row, "_asdict"):
            row = row._asdict()
        for name in self._absent:
            if name in row:
                raise InputError(f"row {place} has the input {name!r}, and row 0 has not. Give it in all rows or none.")
        try:
            return row[self._key]
        except (LookupError, TypeError):
            raise InputError(f"row {place} lacks the input {self._key!r}, which row 0 has.") from None

    def forget(self) -> None:
        forget(self._rows)


def forget(column: object) -> None:
    """Let go of the rows that a lazy column has fetched."""
    if isinstance(column, LazyRows | Field):
        column.forget()


def _copy(row: Any) -> Any:
    """A row that stays as it is when its source fills the same buffer again."""
    if isinstance(row, np.ndarray) or hasattr(row, "iloc"):
        return row.copy()
    if isinstance(row, tuple):
        return getattr(row, "_make", tuple)(map(_copy, row))  # a named tuple keeps its names
    if isinstance(row, list):
        flat = not row or isinstance(row[0], str | bytes) or set(map(type, row)) <= {int, float}
        return list(row) if flat else [_copy(item) for item in row]
    if isinstance(row, Mapping):
        return {key: _copy(value) for key, value in row.items()}
    if isinstance(row, bytearray):
        return bytes(row)
    if isinstance(row, memoryview):
        return bytes(row) if row.format == "B" else np.array(row)
    if hasattr(row, "detach"):
        return tensors.as_array(row).copy()
    return np.array(row) if hasattr(row, "buffer_info") else row  # the standard library's array


def as_column(value: object) -> Any:
    """Rows that can be counted and taken by place. What is not rows at all is left for `count` to refuse."""
    if isinstance(value, (list, tuple, range, np.ndarray, LazyRows, Field, *_NOT_ROWS)):
        return value
    if any(kind.__name__ == "DataLoader" for kind in type(value).__mro__):
        raise InputError("a DataLoader gives batches, and this takes rows and batches them itself. Pass its .dataset.")
    refuse_sparse(value)
    value = as_pandas(value)
    if hasattr(value, "__array__"):
        return value
    if _is_indexed(value):
        return LazyRows(value)
    return [_copy(row) for row in value] if isinstance(value, Iterable) else value


def _is_indexed(value: object) -> bool:
    if isinstance(value, Sequence):  # such as a deque, which is slow to index
        return False
    iterates_only = any(kind.__name__ == "IterableDataset" for kind in type(value).__mro__)
    return hasattr(value, "__len__") and hasattr(value, "__getitem__") and not iterates_only


def as_values(inputs: Specs, values: Sequence[object]) -> list[Any]:
    """The values of a call of `map`, with one data set of dicts or tuples taken apart into a column for each input."""
    columns = [as_column(value) for value in values]
    rows = columns[0] if len(columns) == 1 else None
    if not isinstance(rows, list | tuple | LazyRows) or not len(rows) or hasattr(rows, "_fields"):
        return columns
    first = rows[0]
    if hasattr(first, "_fields"):
        if binding.has_names(inputs, first):
            first = first._asdict()
        elif first._fields[0] == "Index":
            raise InputError("each row begins with its index, which is no input. Pass the DataFrame itself.")
    if isinstance(first, Mapping):
        names = binding.input_columns(inputs, list(first)) if inputs else list(first)
        absent = [name for name in inputs.names if name not in names]
        return [{name: Field(rows, name, absent) for name in names}]
    required = sum(not spec.optional for spec in inputs)
    from_dataset = not isinstance(values[0], Sequence | Iterator)
    if isinstance(first, tuple) and (required > 1 or _has_fields(first, from_dataset)):
        return [Field(rows, place) for place in range(_input_fields(inputs, first))]
    if hasattr(first, "_fields") and isinstance(rows, list):
        return [list(map(tuple, rows))]  # pandas' named tuples cannot be pickled for an executor
    return columns


def _has_fields(row: tuple[object, ...], from_dataset: bool) -> bool:
    """For a model with one input: whether a tuple has that input as a field, and is not itself the input's row."""
    if all(isinstance(field, Number) for field in row):
        return False
    return from_dataset or (len(row) == 2 and _kind(row[0]) != _kind(row[1]))


def _input_fields(inputs: Specs, row: tuple[object, ...]) -> int:
    """How many fields of a tuple are inputs. One more may follow them: a label, as in a torch Dataset."""
    required = sum(not spec.optional for spec in inputs)
    if len(row) <= required or not inputs:
        return len(row)
    labelled = len(row) == required + 1 and required == len(inputs)
    if labelled and all(_kind(row[-1]) != _kind(field) for field in row[:-1]):
        return required
    raise InputError(
        f"each row has {len(row)} fields, and it is not clear which of them are the inputs {inputs.names}. "
        "Make each row a dict by input name."
    )


def _kind(field: Any) -> tuple[bool, int]:
    """Whether a field is text, and its number of axes."""
    axes = 0
    while isinstance(field, list | tuple) and field:  # np.ndim would fail on a ragged list
        field = field[0]
        axes += 1
    return isinstance(field, str | bytes), axes + np.ndim(field)


def count(spec: TensorSpec, column: object) -> int:
    if isinstance(column, os.PathLike) or (isinstance(column, str) and spec.datatype != "BYTES"):
        raise InputError(
            f"input {spec.name!r}: expected rows, got {column!r:.60}. For a file, pass wb.read_inputs(path, model)."
        )
    if isinstance(column, _NOT_ROWS) or not hasattr(column, "__len__") or getattr(column, "ndim", 1) == 0:
        raise InputError(f"input {spec.name!r}: expected rows, got one {type(column).__name__}. Put it in a list.")
    try:
        return len(column)
    except TypeError as error:
        raise InputError(f"input {spec.name!r}: its rows cannot be counted ({error}). Pass an array.") from None


def take(column: Any, places: Any) -> Any:
    """Some rows of a column, chosen by a slice or by an array of places."""
    if isinstance(column, LazyRows | Field):
        return [column[int(place)] for place in (range(len(column))[places] if isinstance(places, slice) else places)]
    if isinstance(column, list | tuple | range) and not isinstance(places, slice):
        return [column[place] for place in places]
    return getattr(column, "iloc", column)[places]


def row_sizes(column: object, datatype: str, start: int, stop: int) -> Iterator[int]:
    """Roughly the bytes of each row, found without converting it. Lazy rows are fetched only as they are asked for."""
    if isinstance(column, LazyRows | Field):
        rows: Any = map(column.__getitem__, range(start, stop))
    else:
        rows = take(column, slice(start, stop))
        rows = rows.to_numpy() if hasattr(rows, "columns") else rows  # a DataFrame would give its column names
    unit = 4 if datatype == "BYTES" else tensors.item_size(datatype)
    return (_size(row, unit) for row in rows)


def _size(value: object, unit: int) -> int:
    if isinstance(value, str | bytes | bytearray):
        return unit + len(value)
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.nbytes if value.dtype.kind in "SU" else value.size * unit
    if isinstance(value, np.ndarray):
        value = value.ravel().tolist()
    if isinstance(value, list | tuple):
        numbers = not value or isinstance(value[0], int | float)
        return len(value) * unit if numbers else sum(_size(item, unit) for item in value)
    return int(np.prod(getattr(value, "shape", ()))) * unit
