"""A few of a `map`'s batches with their answers, kept so that a reloaded model can be held to them."""

from __future__ import annotations

import math

import numpy as np

from .. import tensors
from ..wire.seam import Arrays
from .batch import Batch

_MOST_BYTES = 2**24


class Witnesses:
    """The first batch, and others at growing distances: at most one in four.

    However early a reload comes and however late it is noticed, some of them are from before it.
    """

    def __init__(self) -> None:
        self.kept: list[tuple[Batch, Arrays]] = []
        self._batches = 0
        self._candidates = 0
        self._next = 1  # the number of the next candidate to keep
        self._sizes: list[int] = []

    def offer(self, batch: Batch, outputs: Arrays) -> None:
        """Take note of any batch that was answered."""
        if self._batches % 4 == 0:
            self.consider(batch, outputs)
        self._batches += 1

    def consider(self, batch: Batch, outputs: Arrays) -> None:
        """Take note of a batch that was picked already, as by a shard's worker."""
        self._candidates += 1
        if self._candidates < self._next:
            return
        self._next = math.ceil(1.5 * self._candidates)
        # A view would keep the whole window of rows that it was cut from.
        arrays = {name: array.copy() for name, array in batch.arrays.items()}
        self.kept.append((Batch(batch.index, arrays, batch.shapes), outputs))
        self._sizes.append(_size(batch, outputs))
        if sum(self._sizes) > _MOST_BYTES:
            del self.kept[1::2], self._sizes[1::2]


def _size(batch: Batch, outputs: Arrays) -> int:
    return sum(map(_bytes, batch.arrays.values())) + sum(map(_bytes, outputs.values()))


def _bytes(array: np.ndarray) -> int:
    return tensors.wire_size(array, "BYTES") if array.dtype == object else array.nbytes
