"""A few of a `map`'s batches with their answers, kept so that a reloaded model can be held to them."""

from __future__ import annotations

import numpy as np

from .. import tensors
from ..wire.seam import Arrays
from .batch import Batch

_MOST_BATCHES = 16
_MOST_BYTES = 2**24


class Witnesses:
    """The first batch, and others spread evenly over the run: at most one in four."""

    def __init__(self) -> None:
        self.kept: list[tuple[Batch, Arrays]] = []
        self._batches = 0
        self._candidates = 0
        self._sizes: list[int] = []
        self._stride = 1

    def offer(self, batch: Batch, outputs: Arrays) -> None:
        """Take note of any batch that was answered."""
        if self._batches % 4 == 0:
            self.consider(batch, outputs)
        self._batches += 1

    def consider(self, batch: Batch, outputs: Arrays) -> None:
        """Take note of a batch that was picked already, as by a shard's worker."""
        self._candidates += 1
        if (self._candidates - 1) % self._stride:
            return
        # A view would keep the whole window of rows that it was cut from.
        arrays = {name: array.copy() for name, array in batch.arrays.items()}
        self.kept.append((Batch(batch.index, arrays, batch.shapes), outputs))
        self._sizes.append(_size(batch, outputs))
        if len(self.kept) > _MOST_BATCHES or sum(self._sizes) > _MOST_BYTES:
            del self.kept[1::2], self._sizes[1::2]
            self._stride *= 2


def _size(batch: Batch, outputs: Arrays) -> int:
    return sum(map(_bytes, batch.arrays.values())) + sum(map(_bytes, outputs.values()))


def _bytes(array: np.ndarray) -> int:
    return tensors.wire_size(array, "BYTES") if array.dtype == object else array.nbytes
