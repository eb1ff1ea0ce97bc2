"""Choosing the rows of a load test, so that any stretch of its requests is a fair sample of the data."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .. import tensors
from ..client.rows import Batch, Rows
from ..errors import InputError

_MOST_REQUESTS = 2048
_MOST_BYTES = 2**25
_MOST_ROWS = 2**18
_STRATA = 16  # each run of this many rows has one from each sixteenth of the data
_MOST_BYTES_OF_LARGE_REQUESTS = 2**27
_MOST_BATCH_ROWS = 2**20

_Shapes = tuple[tuple[int, ...], ...]


class Request(NamedTuple):
    source: Rows  # what the batch was cut from
    batch: Batch
    rows: np.ndarray  # the number of each of its rows in the sample


class Sample:
    """Requests of `size` rows each, in the order in which to send them. The same data gives the same sample.

    Only rows of one shape can share a request, so each shape gets as large a share of the requests as it has of
    the rows, and its rows take turns.
    """

    def __init__(self, data: Rows, size: int) -> None:
        check_request(size, row_bytes=0)
        places = _fair_order(data.count, _requests_that_fit(size, row_bytes=0) * size)
        shapes, row_bytes = _survey(data, places, size)
        count = _requests_that_fit(size, row_bytes)
        shapes = shapes[: count * size]
        self.places = places[: len(shapes)]  # for each row of the sample, its number in the data
        self.rows = _select(data, self.places)

        members: dict[_Shapes, list[int]] = defaultdict(list)
        for row, shape in enumerate(shapes):
            members[shape].append(row)
        turns = shapes[:count]
        groups = {shape: self._requests(members[shape], size, share) for shape, share in Counter(turns).items()}
        cycles = {shape: itertools.cycle(requests) for shape, requests in groups.items()}
        self.requests = [next(cycles[shape]) for shape in turns]
        self.distinct = list(itertools.chain.from_iterable(groups.values()))

    def _requests(self, members: list[int], size: int, most: int) -> list[Request]:
        """Full batches of these rows, going round them until a batch would repeat."""
        numbers = np.resize(members, min(math.lcm(len(members), size), most * size))
        source = _select(self.rows, numbers)
        return [Request(source, batch, numbers[batch.index]) for batch in source.batches(size, sort=False)]

    def fingerprint(self) -> str:
        """A digest of the names, shapes and values that the requests hold."""
        digest = hashlib.sha256()
        for request in self.distinct:
            datatypes = request.source.signature.datatypes
            for name, array in sorted(request.batch.arrays.items()):
                digest.update(f"{name} {array.shape}".encode())
                digest.update(tensors.to_wire(array, datatypes[name]))
        return digest.hexdigest()[:16]


def check_request(size: int, row_bytes: float) -> None:
    """Refuse a request that could not be sent, before any memory is spent on it."""
    if size > _MOST_BATCH_ROWS:
        raise InputError(f"batch_size={size} is more than a load test can send. Use at most {_MOST_BATCH_ROWS}.")
    if size * row_bytes > tensors.MAX_BYTES:
        raise InputError(
            f"a request of {size} row(s) would take {size * row_bytes / 2**30:,.1f} GiB, past Triton's limit of 2 GiB. "
            "Use a smaller batch_size= or smaller shapes."
        )


def _requests_that_fit(size: int, row_bytes: float) -> int:
    """How many requests of `size` rows to hold in memory. Large ones get more room, to reach every stratum."""
    request_bytes = max(size * row_bytes, 1)
    usual = min(_MOST_REQUESTS, _MOST_BYTES // request_bytes, _MOST_ROWS // size)
    least = min(_STRATA, _MOST_BYTES_OF_LARGE_REQUESTS // request_bytes)
    return int(max(usual, least, 1))


def _fair_order(count: int, most: int) -> np.ndarray:
    """At most `most` of `count` places, spread over all of them, in a random order that stays spread."""
    random = np.random.RandomState(0)  # its numbers are the same in every numpy, so saved fingerprints stay valid
    kept = min(count, most)
    edges = np.arange(kept + 1) * count // kept
    places = edges[:-1] + (random.random_sample(kept) * np.diff(edges)).astype(np.int64)
    rounds = np.concatenate([random.permutation(len(part)) for part in np.array_split(places, _STRATA)])
    return places[np.lexsort((random.random_sample(kept), rounds))]


def _select(data: Rows, places: np.ndarray) -> Rows:
    """The rows at these places, in that order."""
    if len(places) == data.count and np.array_equal(places, np.arange(data.count)):
        return data
    ascending, back = np.unique(places, return_inverse=True)  # arrays on disk, such as HDF5's, are read in order
    part = Rows(data.signature, [data.part(ascending)], data.pad)
    return Rows(data.signature, [part.part(back)], data.pad)


def _survey(data: Rows, places: np.ndarray, size: int) -> tuple[list[_Shapes], float]:
    """The shapes of the rows at the first places, as many as fit in memory, and the mean bytes of a row."""
    shapes: list[_Shapes] = []
    total_bytes = 0
    wanted = min(_STRATA, len(places))
    while len(shapes) < wanted:
        done = len(shapes)
        chunk = places[done : min(wanted, 2 * done + 1)]
        shapes.extend([()] * len(chunk))
        for batch in _batches(data, chunk, size):
            shape = shapes_of(data, batch)
            for row in batch.index.tolist():
                shapes[done + row] = shape
            for name, array in batch.arrays.items():
                total_bytes += tensors.wire_size(array, data.signature.datatypes[name])
        row_bytes = total_bytes / len(shapes)
        check_request(size, row_bytes)
        wanted = min(_requests_that_fit(size, row_bytes) * size, len(places))
    return shapes, total_bytes / len(shapes)


def array_shapes(batch: Batch) -> _Shapes:
    return tuple(array.shape for array in batch.arrays.values())


def shapes_of(data: Rows, batch: Batch) -> _Shapes:
    """What rows must have in common to share a batch: their unpadded shapes, and the values of any shape input."""
    return (
        *(array.shape[1:] for name, array in batch.arrays.items() if name not in data.pad),
        *(tuple(array[:1].flat) for name, array in batch.arrays.items() if name in data.signature.shape_inputs),
    )


def _batches(data: Rows, places: np.ndarray, size: int) -> Iterator[Batch]:
    """The rows at these places in batches. A bad row is named by its number in the data, not in the sample."""
    try:
        yield from _select(data, places).batches(size, sort=False)
    except InputError:
        for place in sorted(places.tolist()):
            list(Rows(data.signature, [data.part(slice(place, place + 1))], data.pad, first=place).batches(1))
        raise
