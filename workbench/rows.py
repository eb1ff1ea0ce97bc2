"""A data set, cut into batches a window at a time, so that memory does not grow with it."""

from __future__ import annotations

from collections.abc import Iterator, KeysView, Mapping, Sequence, ValuesView
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import tensors
from .errors import InputError, positive, unknown
from .signature import Shape, Signature, TensorSpec, fit_row, misfit

_WINDOW_ROWS, _WINDOW_BYTES = 2**14, 2**25
_REQUEST_BYTES = 2**24

Column = np.ndarray | list[np.ndarray]  # rows of one shape, or of several


@dataclass
class Batch:
    index: np.ndarray  # each row's place in the data
    arrays: dict[str, np.ndarray]  # axis 0 counts rows, also for a model that does not batch
    shapes: dict[str, list[Shape]]  # of each row before padding, for the inputs that were padded

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, part: Any) -> Batch:
        places = np.arange(len(self))[part]
        shapes = {name: [shapes[place] for place in places] for name, shapes in self.shapes.items()}
        return Batch(self.index[part], {name: array[part] for name, array in self.arrays.items()}, shapes)


class Rows:
    """Data whose axis 0 counts rows, bound to a model's inputs. `first` is the number of its first row."""

    def __init__(self, signature: Signature, values: Sequence[Any], pad: Any = None, first: int = 0) -> None:
        values = [list(value) if isinstance(value, Iterator | KeysView | ValuesView) else value for value in values]
        if len(values) == 1 and isinstance(values[0], list | tuple) and values[0] and isinstance(values[0][0], Mapping):
            values = [_columns(values[0])]
        self.signature = signature = signature.for_values(values, rows=True)
        self.first = first
        self.columns = dict(signature.bind(values))
        counts = {spec.name: _count(spec, column) for spec, column in self.columns.items()}
        if len(set(counts.values())) > 1:
            raise InputError(f"the inputs have different numbers of rows: {counts}. Make them equal.")
        self.count = max(counts.values(), default=0)
        if not self.count:
            raise InputError("the data is empty; give at least one row.")
        self.pad = dict(pad) if isinstance(pad, Mapping) else {} if pad is None else dict.fromkeys(counts, pad)
        for name in self.pad.keys() - signature.datatypes.keys():
            raise unknown("input", name, signature.datatypes).about("pad=")
        self.row_bytes = sum(_row_bytes(spec, self._convert(spec, 0, 1)) for spec in self.columns) or 1

    def part(self, places: Any) -> dict[str, Any]:
        """Some rows as they were given, chosen by a slice or by an array of places."""
        return {spec.name: _take(column, places) for spec, column in self.columns.items()}

    def batch_size(self, asked: int | None, usual: int | None = None) -> int:
        limit = self.signature.max_batch_size
        positive(whole=True, batch_size=asked)
        if asked is not None and asked > max(limit, 1):
            raise InputError(
                f"batch_size={asked} is more than the max_batch_size of {limit}. Use at most {max(limit, 1)}."
            )
        return asked or max(min(usual or limit, limit, _REQUEST_BYTES // self.row_bytes), 1)

    def batches(self, size: int, sort: bool = True) -> Iterator[Batch]:
        """Batches of at most `size` rows. Rows of one batch have equal shapes, or are padded to them."""
        step = max(min(_WINDOW_ROWS, _WINDOW_BYTES // self.row_bytes) // size, 1) * size
        for start in range(0, self.count, step):
            count = min(step, self.count - start)
            window = {spec: self._convert(spec, start, start + count) for spec in self.columns}
            for group in self._groups(window, count, sort and size > 1):
                for at in range(0, len(group), size):
                    yield self._batch(window, group[at : at + size], self.first + start)

    def _convert(self, spec: TensorSpec, start: int, stop: int) -> Column:
        part, dims, row = _take(self.columns[spec], slice(start, stop)), self.signature.dims(spec), 0
        try:
            try:
                dense = self.signature.convert(spec, part)
            except InputError as error:
                if "ragged" not in str(error):
                    row = error.row or 0
                    raise
            else:
                shape = self._fit(spec, dense.shape[1:], dims)
                dense = dense.reshape(len(dense), *shape)
                return list(dense) if fit_row(shape, dims) is None else dense
            rows = []
            for row, value in enumerate(part.to_numpy() if hasattr(part, "iloc") else part):  # noqa: B007
                array = self.signature.convert(spec, value)
                rows.append(array.reshape(self._fit(spec, array.shape, dims)))
            return rows
        except InputError as error:
            error.row = self.first + start + row
            raise error.about(f"input {spec.name!r}, row {error.row}") from None

    def _fit(self, spec: TensorSpec, shape: Shape, dims: Shape) -> Shape:
        fitted = fit_row(shape, dims)
        if fitted is None and spec.name in self.pad:  # padding can fill up a fixed size too
            fitted = fit_row(shape, tuple(1 if dim == 1 else -1 for dim in dims))
            fitted = (
                None if fitted is None or any(0 < d < size for size, d in zip(fitted, dims, strict=True)) else fitted
            )
        if fitted is None:
            raise misfit(shape, dims, "axis 0 to count rows, each of shape")
        return fitted

    def _groups(self, window: dict[TensorSpec, Column], count: int, sort: bool) -> list[Sequence[int]]:
        """The rows that can share a batch, longest first where length costs time."""
        ragged = {spec: column for spec, column in window.items() if isinstance(column, list)}
        lengths = np.zeros(count, np.int64)
        for spec, column in window.items() if sort else ():
            if spec in ragged and spec.name in self.pad:
                lengths += [row.size for row in column]
            elif spec.datatype == "BYTES" and isinstance(column, np.ndarray):
                lengths += np.fromiter(map(len, column.flat), np.int64, column.size).reshape(count, -1).sum(axis=1)
        order = np.argsort(-lengths, kind="stable").tolist() if lengths.any() else range(count)
        exact = [column for spec, column in ragged.items() if spec.name not in self.pad]
        if not exact:
            return [order]
        groups: dict[Any, list[int]] = {}
        for row in order:
            groups.setdefault(tuple(column[row].shape for column in exact), []).append(row)
        return list(groups.values())

    def _batch(self, window: dict[TensorSpec, Column], rows: Sequence[int], offset: int) -> Batch:
        batch = Batch(np.asarray(rows) + offset, {}, {})
        for spec, column in window.items():
            if isinstance(column, np.ndarray):
                batch.arrays[spec.name] = column[slice(rows.start, rows.stop) if isinstance(rows, range) else rows]
            elif spec.name not in self.pad:
                batch.arrays[spec.name] = np.stack([column[row] for row in rows])
            else:
                batch.shapes[spec.name] = shapes = [column[row].shape for row in rows]
                shape = np.max([*shapes, self.signature.dims(spec)], axis=0)
                try:
                    value = tensors.convert(self.pad[spec.name], spec.datatype)
                except InputError as error:
                    raise error.about(f"pad= for input {spec.name!r}") from None
                batch.arrays[spec.name] = padded = np.full((len(rows), *shape), value, value.dtype)
                for place, row in enumerate(rows):
                    padded[place, ...][tuple(slice(size) for size in column[row].shape)] = column[row]
        return batch


def _take(column: Any, places: Any) -> Any:
    if isinstance(column, list | tuple | range) and not isinstance(places, slice):
        return [column[place] for place in places]
    return getattr(column, "iloc", column)[places]


def _count(spec: TensorSpec, column: Any) -> int:
    if (
        isinstance(column, str | bytes | Mapping | set)
        or not hasattr(column, "__len__")
        or getattr(column, "ndim", 1) == 0
    ):
        raise InputError(f"input {spec.name!r}: expected rows, got one {type(column).__name__}. Put it in a list.")
    return len(column)


def _row_bytes(spec: TensorSpec, column: Column) -> int:
    return tensors.wire_size(column[:1] if isinstance(column, np.ndarray) else column[0], spec.datatype)


def _columns(records: Sequence[Any]) -> dict[str, list[Any]]:
    """One list for each input, from one dict for each row."""
    for row, record in enumerate(records):
        if not isinstance(record, Mapping) or record.keys() != records[0].keys():
            raise InputError(f"row {row} does not have the inputs of row 0, {list(records[0])}.")
    return {name: [record[name] for record in records] for name in records[0]}
