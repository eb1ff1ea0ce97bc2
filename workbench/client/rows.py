"""A data set, cut into batches a window at a time, so that memory does not grow with it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np

from .. import tensors
from ..errors import InputError, RaggedError, WorkbenchError, positive, unknown
from ..tensors import repeats
from ..tensors.shapes import Shape, fit_row, misfit
from ..tensors.signature import Signature
from ..tensors.specs import TensorSpec
from ..tensors.values import Column
from . import datasets, padding
from .batch import Batch
from .row_index import shared_index

_WINDOW_ROWS, _WINDOW_BYTES = 2**14, 2**25
_REQUEST_COST = 512  # about how many bytes of text a transformer on a CPU reads in the time that a request adds
_LONGEST_TEXT = 2**13  # bytes; longer values are files, or are cut by the model
REQUEST_BYTES = 2**24  # what a batch stays within, unless the caller chooses its size


class Rows:
    """Data whose axis 0 counts rows, bound to a model's inputs. `first` is the number of its first row."""

    def __init__(
        self,
        signature: Signature,
        values: Sequence[object],
        pad: object = None,
        first: int = 0,
        keywords: Mapping[str, object] | None = None,
    ) -> None:
        given = [*values, keywords]
        values = datasets.as_values(signature.inputs, values)
        self.signature = signature = signature.for_values(values, rows=True)
        self.first = first
        pairs = signature.bind(values, keywords, rows=True, padded=pad is not None)
        self.columns = {spec: datasets.as_column(column) for spec, column in pairs}
        if signature.unknown_limit and all(repeats.has_axes(column, len(spec.shape) + 1) for spec, column in pairs):
            self.signature = signature.unbatched()  # each row fills the open axis by itself
        self.count = self._count()
        self.index = shared_index(given, self.count)
        if isinstance(pad, Mapping):
            self.pad = dict(pad)
        else:
            self.pad = {} if pad is None else {spec.name: pad for spec in self.columns}
        strangers = [name for name in self.pad if name not in signature.datatypes]
        if strangers:
            raise unknown("input", strangers[0], signature.datatypes).about("pad=")
        self.row_bytes = sum(_row_bytes(spec, self._convert(spec, 0, 1)) for spec in self.columns) or 1  # of row 0

    def _count(self) -> int:
        """The number of rows. An input that was given one value beside them gets that value in each."""
        shared = [spec for spec, column in self.columns.items() if self._is_one_value(spec, column)]
        if len(shared) == len(self.columns):  # no rows to stand beside
            shared = [spec for spec in shared if spec.name in self.signature.shape_inputs]
        counts = {
            spec.name: datasets.count(spec, column) for spec, column in self.columns.items() if spec not in shared
        }
        if len(set(counts.values())) > 1:
            raise InputError(f"the inputs have different numbers of rows: {counts}. {repeats.ADVICE}")
        count = max(counts.values(), default=1 if shared else 0)
        if not count:
            raise InputError("the data is empty; give at least one row.")
        for spec in shared:
            self.columns[spec] = self._repeated(spec, count)
        return count

    def _is_one_value(self, spec: TensorSpec, column: object) -> bool:
        if spec.name in self.signature.shape_inputs:
            return _is_one_shape(spec, column)
        return repeats.is_one_value(column, self.signature.dims(spec))

    def _repeated(self, spec: TensorSpec, count: int) -> np.ndarray:
        """A view, which takes the memory of one row."""
        read = tensors.convert if spec.datatype == "BYTES" else tensors.as_array  # text is encoded only once
        try:
            value = read(self.columns[spec], spec.datatype)
        except InputError as error:
            raise error.about(f"input {spec.name!r}") from None
        return np.broadcast_to(value, (count, *value.shape))

    def part(self, places: slice | np.ndarray) -> dict[str, object]:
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
                steps = max(most_bytes // max(fixed, 1) // step, 1)
                sizes = np.full(min(steps * step, stop - start), fixed)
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
            lengths = self._lengths(window, len(sizes)) if sort and size > 1 else np.zeros(len(sizes), np.int64)
            # Rows of like length meet, so that a batch has little padding and no one long text.
            order = np.argsort(-lengths, kind="stable").tolist() if lengths.any() else range(len(sizes))
            for group in self._groups(window, order):
                for rows in _cut(group, size, sizes, lengths, most_bytes):
                    yield self._batch(window, rows, self.first + span.start)

    def _convert(self, spec: TensorSpec, start: int, stop: int) -> Column:
        """Some rows of one input, in its datatype and with the axes that it needs."""
        part = datasets.take(self.columns[spec], slice(start, stop))
        try:
            array = self.signature.convert(spec, part)
            shape = self._fit(spec, array.shape[1:])
        except RaggedError:
            values = part.to_numpy() if hasattr(part, "iloc") else part
            return [self._convert_row(spec, value, start + place) for place, value in enumerate(values)]
        except InputError as error:
            raise self._located(error, spec, start + (error.row or 0)) from None
        array = array.reshape(len(array), *shape)
        needs_padding = fit_row(shape, self.signature.dims(spec)) is None
        return list(array) if needs_padding else array

    def _convert_row(self, spec: TensorSpec, value: object, place: int) -> np.ndarray:
        try:
            array = self.signature.convert(spec, value)
            return array.reshape(self._fit(spec, array.shape))
        except InputError as error:
            raise self._located(error, spec, place) from None

    def _located(self, error: InputError, spec: TensorSpec, place: int) -> WorkbenchError:
        error.row = self.first + place
        return error.about(f"input {spec.name!r}, row {error.row}")

    def _fit(self, spec: TensorSpec, shape: Shape) -> Shape:
        dims = self.signature.dims(spec)
        fitted = fit_row(shape, dims)
        if fitted is None and spec.name in self.pad:
            fitted = padding.fit_short_row(shape, dims)
        if fitted is None:
            raise misfit(shape, dims, "axis 0 to count rows, each of shape")
        return fitted

    def _lengths(self, window: dict[TensorSpec, Column], count: int) -> np.ndarray:
        """For each row, the elements of its padded inputs and the bytes of its texts."""
        lengths = np.zeros(count, np.int64)
        for spec, column in window.items():
            if isinstance(column, list) and spec.name in self.pad:
                lengths += [row.size for row in column]
            elif isinstance(column, np.ndarray) and spec.datatype == "BYTES":
                lengths += np.fromiter(map(len, column.flat), np.int64, column.size).reshape(count, -1).sum(axis=1)
        return lengths

    def _groups(self, window: dict[TensorSpec, Column], order: Sequence[int]) -> list[Sequence[int]]:
        """The rows that can share a batch: they agree in each shape that is not padded, and in each shape input."""
        unpadded = [column for spec, column in window.items() if isinstance(column, list) and spec.name not in self.pad]
        shape_inputs = [column for spec, column in window.items() if spec.name in self.signature.shape_inputs]
        if not unpadded and not shape_inputs:
            return [order]
        groups: dict[Hashable, list[int]] = {}
        for row in order:
            shapes = tuple(column[row].shape for column in unpadded)
            values = tuple(column[row].tobytes() for column in shape_inputs)
            groups.setdefault((shapes, values), []).append(row)
        return list(groups.values())

    def _batch(self, window: dict[TensorSpec, Column], rows: Sequence[int], offset: int) -> Batch:
        batch = Batch(np.asarray(rows) + offset, {}, {})
        for spec, column in window.items():
            if isinstance(column, np.ndarray):
                batch.arrays[spec.name] = column[_as_index(rows)]
                continue
            chosen = [column[row] for row in rows]
            if spec.name in self.pad:
                batch.shapes[spec.name] = [row.shape for row in chosen]
                batch.arrays[spec.name] = padding.padded(chosen, spec, self.signature.dims(spec), self.pad[spec.name])
            else:
                batch.arrays[spec.name] = np.stack(chosen)
        return batch


def _is_one_shape(spec: TensorSpec, column: object) -> bool:
    """Whether what was given for a shape input is one shape, and not a shape for each row."""
    if not isinstance(column, list | tuple | np.ndarray) or not len(column):
        return False
    return np.ndim(column[0]) == 0 and spec.shape in ((len(column),), (-1,))


def _as_index(rows: Sequence[int]) -> slice | Sequence[int]:
    """A slice where one will do, since that copies nothing."""
    return slice(rows.start, rows.stop) if isinstance(rows, range) else rows


def _cut(
    group: Sequence[int], size: int, row_bytes: np.ndarray, lengths: np.ndarray, most_bytes: int | None
) -> Iterator[Sequence[int]]:
    """A group's rows, `size` at a time, or fewer where they would pass `most_bytes` or be mostly padding."""
    start = 0
    while start < len(group):
        rows = group[start : start + size]
        if most_bytes:
            largest = max(int(row_bytes[_as_index(rows)].max()), 1)
            rows = rows[: max(most_bytes // largest, 1)]
            if 0 < lengths[rows[0]] < _LONGEST_TEXT:
                rows = rows[: _before_the_drop(lengths[_as_index(rows)])]
        yield rows
        start += len(rows)


def _before_the_drop(lengths: np.ndarray) -> int:
    """How many of a batch's rows, the longest first, to send: the rest may be better off with less padding."""
    saved = (lengths[0] - lengths) * np.arange(len(lengths), 0, -1)
    is_worth_it = saved.max() > max(_REQUEST_COST, lengths[0] * len(lengths) / 8)
    return int(saved.argmax()) if is_worth_it else len(lengths)


def _within(sizes: Iterator[int], most_bytes: int, step: int) -> np.ndarray:
    """The first sizes, up to the multiple of `step` at which their sum reaches `most_bytes`."""
    taken = []
    total = 0
    for size in sizes:
        taken.append(size)
        total += size
        if total >= most_bytes and len(taken) % step == 0:
            break
    return np.array(taken)


def _row_bytes(spec: TensorSpec, column: Column) -> int:
    return tensors.wire_size(column[:1] if isinstance(column, np.ndarray) else column[0], spec.datatype)
