"""Filling rows of different lengths up to one shape, and cutting the answers back."""

from __future__ import annotations

import itertools

import numpy as np

from .. import tensors
from ..errors import InputError
from ..tensors.shapes import Shape, fit_row
from ..tensors.signature import Signature
from ..tensors.specs import TensorSpec
from .batch import Batch


def fit_short_row(shape: Shape, dims: Shape) -> Shape | None:
    """As `fit_row`, for a row that padding will fill up to the fixed sizes in `dims`."""
    fitted = fit_row(shape, tuple(1 if dim == 1 else -1 for dim in dims))
    if fitted is None or any(0 < dim < size for size, dim in zip(fitted, dims, strict=True)):
        return None
    return fitted


def padded(rows: list[np.ndarray], spec: TensorSpec, dims: Shape, pad: object) -> np.ndarray:
    try:
        value = tensors.convert(pad, spec.datatype)
    except InputError as error:
        raise error.about(f"pad= for input {spec.name!r}") from None
    shape = np.max([dims, *(row.shape for row in rows)], axis=0)
    array = np.full((len(rows), *shape), value, value.dtype)
    for place, row in enumerate(rows):
        array[place, ...][tuple(map(slice, row.shape))] = row
    return array


def trimmed(signature: Signature, batch: Batch, output: str, array: np.ndarray, source: str | None) -> list[np.ndarray]:
    """An output's rows, each cut back to its size in a padded input: in `source`, or in those that can be meant."""
    sources = _varying_inputs(signature, batch) if source is None else [source]
    found = {name: _row_shapes(signature, batch, output, array.shape[1:], name) for name in sources}
    fitting = {name: shapes for name, shapes in found.items() if shapes is not None}
    if not fitting:
        raise InputError(
            f"trim= cannot cut output {output!r}: its rows have the shape {list(array.shape[1:])}, which does not "
            f"follow the padded shape {list(batch.arrays[sources[0]].shape[1:])} of input {sources[0]!r}. "
            "Leave it out of trim=."
        )
    shapes, *others = fitting.values()
    if any(other != shapes for other in others):
        raise InputError(
            f"trim= cannot tell which input's lengths output {output!r} has, since those of {list(fitting)} differ. "
            f"Name it: trim={{{output!r}: {next(iter(fitting))!r}}}."
        )
    return [row[tuple(map(slice, shape))].copy() for row, shape in zip(array, shapes, strict=True)]


def _varying_inputs(signature: Signature, batch: Batch) -> list[str]:
    """The inputs that were padded, and then the others that have an open axis."""
    others = [name for name in batch.arrays if name not in batch.shapes]
    return [*batch.shapes, *(name for name in others if -1 in signature.dims(signature.inputs[name]))]


def _row_shapes(signature: Signature, batch: Batch, output: str, whole: Shape, source: str) -> list[Shape] | None:
    """The shape of each output row if its open axes follow those of `source`, or None if they cannot."""
    output_axes = _open_axes(signature, signature.outputs[output])
    input_axes = _open_axes(signature, signature.inputs[source])
    follows = dict(zip(output_axes, itertools.cycle(input_axes)))
    sent = batch.arrays[source].shape[1:]
    if any(whole[axis : axis + 1] != (sent[input_axis],) for axis, input_axis in follows.items()):
        return None
    return [
        tuple(given[follows[axis]] if axis in follows else size for axis, size in enumerate(whole))
        for given in batch.shapes.get(source, [sent] * len(batch))
    ]


def _open_axes(signature: Signature, spec: TensorSpec) -> list[int]:
    """The axes of a row that can have any size, or else its first."""
    dims = spec.shape[1:] if signature.batching else spec.shape
    return [axis for axis, dim in enumerate(dims) if dim == -1] or [0]
