"""The requests of a load test, prepared ahead so that encoding is not what gets measured."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from .. import tensors
from ..client.model import Model, caller_of
from ..client.rows import Rows
from ..client.sequence import sequence_id
from ..errors import InputError, check_options, positive
from ..tensors import repeats
from ..wire.seam import Dispatcher
from . import counters, stats
from .made_up import MadeUp, check_shapes
from .sampling import Request, Sample, array_shapes, check_request

OPTIONS = ("batch_size", "shapes", "pad", "timeout", "outputs", "parameters", "priority")
_MADE_UP_ROWS, _MADE_UP_BYTES = 2048, 2**22
_LARGE_REQUEST_BYTES = 2**25


def positional(model: Model, data: object) -> Sequence[object]:
    """`data` as `map` would take it: a list or tuple with one entry for each of several inputs is spread."""
    if not isinstance(data, list | tuple) or not data or isinstance(data[0], Mapping):
        return [data]
    if not model.inputs:
        return data if isinstance(data, tuple) else [data]
    if len(model.inputs) == 1 or len(data) > len(model.inputs):
        return [data]
    dims = caller_of(model).signature.dims(model.inputs[0])
    are_rows_of_first_input = all(repeats.is_one_value(entry, dims) for entry in data)
    are_records = isinstance(data, list) and all(isinstance(entry, tuple) for entry in data)
    return [data] if are_rows_of_first_input or are_records else data


def by_name(model: Model, data: object, pad: object = None) -> dict[str, object]:
    """The data by input name, in a form that can be read more than once."""
    return Rows(caller_of(model).signature, positional(model, data), pad).part(slice(None))


def for_both(first: Model, second: Model, data: object, pad: object = None) -> tuple[dict[str, object], object]:
    """The same data for two models. Inputs are matched by name or, where no name is shared, in order."""
    named = by_name(first, data, pad)
    return named, for_another(second, named, data)


def for_another(model: Model, named: dict[str, object], data: object) -> object:
    """The data for a second model, given what `by_name` made of it for the first."""
    theirs = set(model.inputs.names)
    if named.keys() <= theirs:
        return named
    if named.keys() & theirs or theirs & set(getattr(data, "columns", ())):  # a table may have columns for both
        return data
    columns = tuple(named.values())
    return columns[0] if len(columns) == len(theirs) == 1 else columns


class Workload:
    """Requests of `batch_size` rows each, to be sent round and round. Any stretch of them is a fair sample.

    Made-up requests to a model with a response cache never come round again: each is made when it is due.
    """

    def __init__(
        self,
        model: Model,
        data: object,
        batch_size: int = 1,
        shapes: Mapping[str, Sequence[int]] | None = None,
        pad: object = None,
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        check_options(options, OPTIONS)
        positive(timeout=timeout)
        positive(whole=True, batch_size=batch_size)
        caller = caller_of(model)
        caller.refresh()
        signature = caller.signature
        check_shapes(signature, shapes)
        self.caller = caller
        self.timeout = caller.timeout(timeout)
        self.streams = signature.decoupled
        self.call = caller.call(options, self.streams)
        self.cached = counters.has_cache(caller)
        self.size = int(batch_size or 1)

        self._made_up = None
        if data is None:
            self._made_up = MadeUp(signature, shapes or {}, unique=self.cached)
            data = self._first_rows(self._made_up, pad)
        elif shapes:
            raise InputError("shapes= is for made-up input. Pass either it or data.")
        rows = Rows(signature, positional(model, data), pad)
        self.size = int(rows.batch_size(batch_size))
        self._total = rows.count
        self.versions: set[str] = set()  # of the model, as the replies name them
        self._sample = Sample(rows, self.size)
        # Two workloads of one source and batch size have the same fingerprint if they draw on the same values.
        self.fingerprint = self._made_up.stated_values if self._made_up else self._sample.fingerprint()
        self._rows_in_reply = self.size if rows.signature.batching and not self.streams else None
        self.shapes = len({array_shapes(request.batch) for request in self._sample.distinct})
        self.places = self._sample.places  # for each of `rows`, its number in the data
        self._first_places = [int(self.places[request.rows[0]]) for request in self._sample.requests]
        self._new_places = itertools.count(0, self.size)  # of made-up rows that never come again
        self._ids: Iterator[str] | None = None
        self._prepared = []
        if not signature.stateful and self.repeats:
            prepared = {id(request): self._prepare(request) for request in self._sample.distinct}
            self._prepared = [prepared[id(request)] for request in self._sample.requests]
        self.rewind(0)

    def _first_rows(self, made_up: MadeUp, pad: object) -> dict[str, np.ndarray]:
        check_request(1, made_up.row_bytes)
        one = Rows(self.caller.signature, [made_up.rows(1)], pad)
        one.batch_size(self.size)
        check_request(self.size, made_up.row_bytes)
        rows_that_fit = min(_MADE_UP_ROWS, _MADE_UP_BYTES // max(made_up.row_bytes, 1))
        fewest = 2 if self.size * made_up.row_bytes <= _LARGE_REQUEST_BYTES else 1
        requests = 1 if self.cached else max(rows_that_fit // self.size, fewest)
        return made_up.rows(requests * self.size)

    @property
    def repeats(self) -> bool:
        """Whether a request may be one that the model has seen before."""
        return self._made_up is None or not self.cached

    @property
    def period(self) -> int:
        """After how many requests they start again."""
        return len(self._sample.requests)

    @property
    def made_up(self) -> bool:
        """Whether the input is made up, and not the user's."""
        return self._made_up is not None

    @property
    def rows(self) -> Rows:
        """The rows that the requests are made of."""
        return self._sample.rows

    @property
    def fair_rows(self) -> int:
        """How many different rows a run must send to meet the rare slow ones. Made-up rows are all alike."""
        return 0 if self._made_up else min(self.rows.count, stats.FAIR_SAMPLE)

    @property
    def full_pass(self) -> int:
        """How many requests it takes to send every row. Made-up rows are all alike."""
        if self._made_up:
            return 1
        return self.period if self.shapes > 1 else math.ceil(self.rows.count / self.size)

    @property
    def data(self) -> dict[str, object] | None:
        """The sampled rows, for a worker to make its requests from; None for made-up input."""
        return None if self._made_up else self._sample.rows.part(slice(None))

    @property
    def source(self) -> str:
        """What the requests were drawn from, however many were sent."""
        if self._made_up:
            return f"made-up input ({self._made_up.layout})"
        return "1 row of your data" if self._total == 1 else f"{self._total} rows of your data"

    def describe(self, rows_sent: int) -> str:
        """What a run was made on, given how many different rows it sent."""
        if self._made_up:
            values = self._made_up.stated_values
            return f"{self.source}, with {values}" if values else self.source
        return self.source if rows_sent == self._total else f"a sample of {rows_sent} of your {self._total} rows"

    def rewind(self, place: int) -> None:
        """Go on from request number `place`. `first_rows` gives the row of the data that each request begins with."""
        self.place = place % self.period
        in_turn = itertools.islice(itertools.cycle(self._first_places), self.place, None)
        self.first_rows: Iterator[int] = in_turn if self.repeats else self._new_places
        self.requests: Iterator[object]
        if self._prepared and not self._ids:
            self.requests = itertools.islice(itertools.cycle(self._prepared), self.place, None)
        elif self._made_up and not self.repeats:
            self.requests = map(self._prepare, self._new_requests(self._made_up))
        else:
            requests = itertools.islice(itertools.cycle(self._sample.requests), self.place, None)
            self.requests = map(self._prepare, requests)

    def give_ids(self, ids: Iterator[str] | None) -> None:
        """From here on, each request is made when it is due, with the next of these ids. None ends that."""
        self._ids = ids
        self.rewind(self.place)

    def place_of(self, row: int) -> int:
        """The number of a request that begins with this row of the data."""
        return self._first_places.index(row)

    @cached_property
    def input_bytes(self) -> dict[int, int]:
        """The size of each request's tensors, by the row that it begins with."""
        datatypes = self.rows.signature.datatypes
        return {
            int(self.places[request.rows[0]]): sum(
                tensors.wire_size(array, datatypes[name]) for name, array in request.batch.arrays.items()
            )
            for request in self._sample.distinct
        }

    def skip(self, count: int) -> None:
        """Note that `count` more requests were taken."""
        self.place = (self.place + count) % self.period

    def rows_in(self, first: int, count: int) -> np.ndarray:
        """The numbers of the different rows in `count` requests, from request number `first` on."""
        sent = np.zeros(self.rows.count, bool)
        for place in range(first, first + min(count, self.period)):
            sent[self._sample.requests[place % self.period].rows] = True
        return np.flatnonzero(sent)

    def _new_requests(self, made_up: MadeUp) -> Iterator[Request]:
        while True:
            rows = Rows(self.caller.signature, [made_up.rows(self.size)], self._sample.rows.pad)
            for batch in rows.batches(self.size, sort=False):
                yield Request(rows, batch, batch.index)

    def _prepare(self, request: Request) -> object:
        call = self.call._replace(id=next(self._ids)) if self._ids else self.call
        if self.caller.signature.stateful:  # each request is a whole sequence
            flags = {"sequence_id": sequence_id(self.caller.description), "sequence_start": True, "sequence_end": True}
            call = call._replace(parameters=json.dumps(json.loads(call.parameters) | flags), repeatable=False)
        return self.caller.prepare_batch(call, request.source, request.batch)

    def dispatcher(self) -> Dispatcher[object]:
        return self.caller.endpoint.dispatcher(self.timeout)

    def check(self, raw: object) -> bool:
        """Raise if a reply is not a sound answer, which must not count as throughput. Says if it has any content."""
        reply = self.caller.decode(raw, self.call, self._rows_in_reply)
        self.versions.add(reply.version)
        return not self.streams or any(map(_has_content, reply.outputs.values()))


def _has_content(array: np.ndarray) -> bool:
    """A stream often ends with a reply of no values, or of empty text."""
    return any(array.flat) if array.dtype == object else array.size > 0
