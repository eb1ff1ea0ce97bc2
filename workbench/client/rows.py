"""A data set, cut into batches a window at a time, so that memory does not grow with it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import tensors
from ..errors import InputError, RaggedError, positive, unknown
from ..tensors.shapes import Shape, fit_row, misfit
from ..tensors.signature import Signature
from ..tensors.specs import TensorSpec
from . import datasets

_WINDOW_ROWS, _WINDOW_BYTES = 2**14, 2**25
REQUEST_BYTES = 2**24  # what a batch stays within, unless the caller chooses its size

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

    def __init__(
        self,
        signature: Signature,
        values: Sequence[Any],
        pad: Any = None,
        first: int = 0,
        keywords: Mapping[str, Any] | None = None,
    ) -> None:
        values = datasets.as_values(signature.inputs, values)
        self.signature = signature = signature.for_values(values, rows=True)
        self.first = first
        pairs = signature.bind(values, keywords, rows=True, padded=pad is not None)
        self.columns = {spec: datasets.as_column(column) for spec, column in pairs}
        self.count = self._count()
        if isinstance(pad, Mapping):
            self.pad = dict(pad)
        else:
            self.pad = {} if pad is None else {spec.name: pad for spec in self.columns}
        strangers = [name for name in self.pad if name not in signature.datatypes]
        if strangers:
            raise unknown("input", strangers[0], signature.datatypes).about("pad=")
        self.row_bytes = sum(_row_bytes(spec, self._convert(spec, 0, 1)) for spec in self.columns) or 1  # of row 0

    def _count(self) -> int:
        """The number of rows. A shape input may be given once, and is then repeated for each."""
        shared = [
            spec
            for spec, column in self.columns.items()
            if spec.name in self.signature.shape_inputs and _is_one_value(spec, column)
        ]
        counts = {
            spec.name: datasets.count(spec, column) for spec, column in self.columns.items() if spec not in shared
        }
        if len(set(counts.values())) > 1:
            raise InputError(f"the inputs have different numbers of rows: {counts}. Make them equal.")
        count = max(counts.values(), default=1 if shared else 0)
        if not count:
            raise InputError("the data is empty; give at least one row.")
        for spec in shared:
            value = tensors.as_array(self.columns[spec])
            self.columns[spec] = np.broadcast_to(value, (count, *value.shape))
        return count

    def part(self, places: Any) -> dict[str, Any]:
        """Some rows as they were given, chosen by a slice or by an array of places."""
        part = {spec.name: datasets.take(column, places) for spec, column in self.columns.items()}
        self._forget()
        return part

    def request_arrays(self, batch: Batch) -> dict[str, np.ndarray]:
        """A batch as the model takes it: an input with no batch axis has one row's value."""
        is_batched = self.signature.is_batched
        return {name: array if is_batched(name) else array[0, ...] for name, array in batch.arrays.items()}

    def _forget(self) -> None:
        for column in self.columns.values():
            datasets.forget(column)

    def batch_size(self, asked: int | None, usual: int | None = None) -> int:
        limit = max(self.signature.max_batch_size, 1)
        positive(whole=True, batch_size=asked)
        if asked is not None and asked > limit:
            raise InputError(
                f"batch_size={asked} is more than the max_batch_size of {self.signature.max_batch_size}. "
                f"Use at most {limit}."
            )
        return asked or min(usual or limit, limit)

    def spans(self, most_rows: int, most_bytes: int, step: int = 1) -> Iterator[tuple[slice, np.ndarray]]:
        """The data in stretches within both limits, with the bytes of each row.

        All but the last have a multiple of `step` rows, whatever the limits.
        """
        most_rows = max(most_rows // step, 1) * step
        varying = [spec for spec in self.columns if self._varies(spec)]
        fixed = sum(self._fixed_size(spec) for spec in self.columns if spec not in varying)
        start = 0
        while start < self.count:
            stop = min(start + most_rows, self.count)
            if varying:
                columns = [datasets.row_sizes(self.columns[spec], spec.datatype, start, stop) for spec in varying]
                sizes = _within((fixed + sum(row) for row in zip(*columns, strict=True)), most_bytes, step)
            else:
                sizes = np.full(min(max(most_bytes // max(fixed, 1) // step, 1) * step, stop - start), fixed)
            yield slice(start, start + len(sizes)), sizes
            start += len(sizes)

    def _varies(self, spec: TensorSpec) -> bool:
        """Whether the rows of an input can differ in size."""
        column = self.columns[spec]
        if hasattr(column, "dtype") and hasattr(column, "ndim") and column.ndim > 1 and column.dtype != object:
            return spec.datatype == "BYTES"
        return spec.datatype == "BYTES" or -1 in self.signature.dims(spec)

    def _fixed_size(self, spec: TensorSpec) -> int:
        dims = self.signature.dims(spec)
        return math.prod(self.columns[spec].shape[1:] if -1 in dims else dims) * tensors.item_size(spec.datatype)

    def batches(self, size: int, sort: bool = True, most_bytes: int | None = None) -> Iterator[Batch]:
        """Batches of at most `size` rows, and of fewer where they would pass `most_bytes`.

        Rows of one batch have equal shapes, or are padded to them.
        """
        most_rows = max(_WINDOW_ROWS // size, 1) * size
        for span, sizes in self.spans(most_rows, _WINDOW_BYTES, 1 if most_bytes else size):
            window = {spec: self._convert(spec, span.start, span.stop) for spec in self.columns}
            self._forget()
            roomy = most_bytes is None or int(sizes.max()) * size <= most_bytes
            for group in self._groups(window, len(sizes), sort and size > 1):
                at = 0
                while at < len(group):
                    rows = group[at : at + size]
                    if most_bytes and not roomy:
                        rows = rows[: max(most_bytes // max(int(sizes[rows].max()), 1), 1)]
                    yield self._batch(window, rows, self.first + span.start)
                    at += len(rows)

    def _convert(self, spec: TensorSpec, start: int, stop: int) -> Column:
        part, dims, row = datasets.take(self.columns[spec], slice(start, stop)), self.signature.dims(spec), 0
        try:
            try:
                dense = self.signature.convert(spec, part)
            except RaggedError:
                pass
            except InputError as error:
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
        alike = [column for spec, column in window.items() if spec.name in self.signature.shape_inputs]
        if not exact and not alike:
            return [order]
        groups: dict[Any, list[int]] = {}
        for row in order:
            key = (*(column[row].shape for column in exact), *(column[row].tobytes() for column in alike))
            groups.setdefault(key, []).append(row)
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


def _is_one_value(spec: TensorSpec, column: Any) -> bool:
    """Whether what was given for a shape input is one shape, and not a shape for each row."""
    if not isinstance(column, list | tuple | np.ndarray) or not len(column):
        return False
    return np.ndim(column[0]) == 0 and spec.shape in ((len(column),), (-1,))


def _within(sizes: Iterator[int], most_bytes: int, step: int) -> np.ndarray:
    """The first sizes, up to the multiple of `step` at which their sum reaches `most_bytes`."""
    taken, total = [], 0
    for size in sizes:
        taken.append(size)
        total += size
        if total >= most_bytes and len(taken) % step == 0:
            break
    return np.array(taken)


def _row_bytes(spec: TensorSpec, column: Column) -> int:
    return tensors.wire_size(column[:1] if isinstance(column, np.ndarray) else column[0], spec.datatype)
