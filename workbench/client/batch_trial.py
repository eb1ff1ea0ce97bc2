"""Finding a batch size for a model whose server states none.

An open first axis need not count rows: it may be time, or the model may mix its rows. So rows share a request only
once some of them have had the same answers together as alone.
"""

from __future__ import annotations

import contextlib
import time
from typing import NamedTuple

import numpy as np

from .. import tensors
from ..errors import WorkbenchError
from ..wire.seam import Arrays, Call
from .caller import Caller
from .reloads import alike
from .rows import REQUEST_BYTES, Rows

FEW_ROWS = 16  # a trial would take more requests than it saves
_LONE_ROWS = 8
_MOST_ROWS = 512
_LONG_SECONDS = 0.2  # a request that takes this long gains little from more rows
_TOLERANCE = 1e-4  # of a column's largest value


class Sizes(NamedTuple):
    accepted: int  # the most rows that the server has taken in one request
    safe: int  # that number if batches left the answers as they were, and otherwise 1


def find_sizes(caller: Caller, call: Call, rows: Rows, timeout: float) -> Sizes:
    """Send some rows alone, and then in batches of 2, 4, 8 and so on, until one is refused or is slow."""
    arrays, different = _sample(rows)
    count = len(next(iter(arrays.values())))

    def send(start: int, stop: int) -> Arrays:
        request = caller.endpoint.prepare(call, _part(arrays, start, stop), rows.signature.datatypes)
        return caller.decode(caller.send(request, timeout), call, None).outputs

    accepted = 1
    same = different > 1  # rows that are all alike would hide any mixing
    with contextlib.suppress(WorkbenchError):  # if it is a row's fault or the server's, the call itself will meet it
        alone = [send(place, place + 1) for place in range(different)]
        while accepted < count:
            size = min(2 * accepted, count)
            started = time.perf_counter()
            together = send(0, size)
            accepted = size
            same = same and _same_answers(alone, together, size)
            if size >= different and time.perf_counter() - started > _LONG_SECONDS:
                break
    return Sizes(accepted, accepted if same else 1)


def _sample(rows: Rows) -> tuple[Arrays, int]:
    """A batch of rows from all over the data, and how many at its start are known to differ from each other."""
    wanted = min(max(rows.count // 8, FEW_ROWS), _MOST_ROWS, max(REQUEST_BYTES // rows.row_bytes, 1), rows.count)
    places = np.sort(np.random.default_rng(0).choice(rows.count, wanted, replace=False))
    try:
        batch = max(Rows(rows.signature, [rows.part(places)], rows.pad).batches(wanted, sort=False), key=len)
    except WorkbenchError:  # a bad row, which only the whole data can give its right number
        batch = next(rows.batches(wanted, sort=False))
    first_places: dict[tuple[bytes, ...], int] = {}
    for place in range(len(batch)):
        row = _part(batch.arrays, place, place + 1)
        content = tuple(bytes(tensors.to_wire(array, rows.signature.datatypes[name])) for name, array in row.items())
        first_places.setdefault(content, place)
        if len(first_places) == _LONE_ROWS:
            break
    order = list(dict.fromkeys([*first_places.values(), *range(len(batch))]))
    return {name: array[order] for name, array in batch.arrays.items()}, len(first_places)


def _part(arrays: Arrays, start: int, stop: int) -> Arrays:
    return {name: array[start:stop] for name, array in arrays.items()}


def _same_answers(alone: list[Arrays], together: Arrays, size: int) -> bool:
    if any(array.shape[:1] != (size,) for array in together.values()):
        return False
    if any(row.keys() != together.keys() for row in alone):
        return False
    if any(row[name].shape != (1, *array.shape[1:]) for row in alone for name, array in together.items()):
        return False
    # The rows that this batch lacks stand in for themselves, and help to give each column its scale.
    lone = {name: np.concatenate([row[name] for row in alone]) for name in together}
    joined = {name: np.concatenate([together[name][: len(alone)], lone[name][size:]]) for name in together}
    return alike(lone, joined, _TOLERANCE)
