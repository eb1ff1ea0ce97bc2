"""The outputs of `Model.map` as they come in, each row in its place."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from .. import tensors
from ..errors import ModelError
from ..tensors.values import Column
from ..wire.seam import Arrays
from .witnesses import Witnesses


class Answers:
    """The outputs so far. Each is one array while its rows agree in shape, and an object array of rows after that."""

    def __init__(self, count: int, first: int = 0) -> None:
        """`first` is the number of the first of these rows in the whole data set."""
        self.first = first
        self.done = np.zeros(count, bool)
        self.finished = 0  # rows
        self.outputs: Arrays = {}
        self.version: str | None = None  # of the model that gave them
        self.witnesses = Witnesses()
        self._ragged: set[str] = set()

    def put(self, index: np.ndarray, outputs: Mapping[str, Column]) -> None:
        """Store the rows whose numbers are in `index`."""
        if self.outputs and self.outputs.keys() != outputs.keys():
            raise ModelError(f"one reply has the outputs {list(self.outputs)}, and another {list(outputs)}.")
        places = index - self.first
        for name, rows in outputs.items():
            self._put(name, places, tensors.stacked(rows))
        self.done[places] = True
        self.finished += len(places)

    def _put(self, name: str, places: np.ndarray, rows: Column) -> None:
        if isinstance(rows, np.ndarray) and name not in self._ragged:
            if name not in self.outputs:
                self.outputs[name] = np.empty((len(self.done), *rows.shape[1:]), rows.dtype)
            store = self.outputs[name]
            if rows.shape[1:] == store.shape[1:] and rows.dtype == store.dtype:
                store[places] = rows
                return
        if name not in self._ragged:
            self._make_ragged(name)
        if isinstance(rows, np.ndarray):
            rows = [rows[place, ...] for place in range(len(rows))]
        self.outputs[name][places] = tensors.objects(rows)

    def _make_ragged(self, name: str) -> None:
        ragged = np.empty(len(self.done), object)
        for place in np.flatnonzero(self.done):
            ragged[place] = self.outputs[name][place, ...].copy()
        self.outputs[name] = ragged
        self._ragged.add(name)

    def finished_rows(self) -> tuple[np.ndarray, dict[str, Column]]:
        """What `put` takes, for the rows that are done."""
        outputs: dict[str, Column] = {}
        for name, array in self.outputs.items():
            outputs[name] = list(array[self.done]) if name in self._ragged else array[self.done]
        return np.flatnonzero(self.done) + self.first, outputs
