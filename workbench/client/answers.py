"""The outputs of `Model.map` as they come in, each row in its place."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import tensors
from ..errors import InputError, ModelError
from .rows import Batch, Rows


class Answers:
    """The outputs so far. Each is one array while its rows agree in shape, and an object array of rows after that."""

    def __init__(self, count: int, first: int = 0) -> None:
        self.first, self.done, self.finished = first, np.zeros(count, bool), 0
        self.outputs: dict[str, np.ndarray] = {}
        self.version: str | None = None  # of the model that gave them
        self._ragged: set[str] = set()

    def put(self, index: np.ndarray, outputs: Mapping[str, Any]) -> None:
        """`outputs` has, for each name, an array whose axis 0 counts these rows, or a list of them."""
        places = index - self.first
        if self.outputs and self.outputs.keys() != outputs.keys():
            raise ModelError(f"one reply has the outputs {list(self.outputs)}, and another {list(outputs)}.")
        for name, rows in outputs.items():
            rows = tensors.stacked(rows)
            dense = isinstance(rows, np.ndarray)
            if name not in self.outputs:
                self.outputs[name] = (
                    np.empty((len(self.done), *rows.shape[1:]), rows.dtype)
                    if dense
                    else np.empty(len(self.done), object)
                )
            store = self.outputs[name]
            if name not in self._ragged:
                if dense and (rows.shape[1:], rows.dtype) == (store.shape[1:], store.dtype):
                    store[places] = rows
                    continue
                ragged, earlier = np.empty(len(self.done), object), np.flatnonzero(self.done)
                ragged[earlier] = tensors.objects([store[place, ...].copy() for place in earlier])
                self.outputs[name] = ragged
                self._ragged.add(name)
            self.outputs[name][places] = tensors.objects([rows[k, ...] for k in range(len(rows))] if dense else rows)
        self.done[places] = True
        self.finished += len(places)

    def finished_rows(self) -> tuple[np.ndarray, dict[str, Any]]:
        """What `put` takes, for the rows that are done."""
        outputs = {name: array[self.done] for name, array in self.outputs.items()}
        rows = {name: list(array) if name in self._ragged else array for name, array in outputs.items()}
        return np.flatnonzero(self.done) + self.first, rows


def trimmed(rows: Rows, batch: Batch, name: str, array: np.ndarray) -> list[np.ndarray]:
    """Cut an output's open axes, or else its first, back to each row's size in the first padded input."""
    signature = rows.signature

    def axes(spec: Any) -> list[int]:
        dims = spec.shape[1:] if signature.batching else spec.shape
        return [axis for axis, dim in enumerate(dims) if dim == -1] or [0]

    source, shapes = next(iter(batch.shapes.items()))
    pairs = dict(zip(axes(signature.outputs[name]), itertools.cycle(axes(signature.inputs[source]))))
    padded = batch.arrays[source].shape[1:]
    if any(array.shape[1 + axis : 2 + axis] != (padded[other],) for axis, other in pairs.items()):
        raise InputError(
            f"trim= cannot cut output {name!r}: its rows have the shape {list(array.shape[1:])}, which does not "
            f"follow the padded shape {list(padded)} of input {source!r}. Leave it out of trim=."
        )
    return [
        row[tuple(slice(shape[pairs[axis]] if axis in pairs else None) for axis in range(row.ndim))].copy()
        for row, shape in zip(array, shapes, strict=True)
    ]
