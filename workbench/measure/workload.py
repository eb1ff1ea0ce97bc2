"""The requests of a load test, prepared ahead so that encoding is not what gets measured."""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .. import mapping, tensors
from ..errors import InputError, positive, unknown
from ..model import Model, sequence_id
from ..rows import Batch, Rows
from ..signature import Signature
from ..transports.base import Flight, ThreadFlight

_MOST_REQUESTS, _MOST_BYTES = 2048, 2**25
_TOKENS = 128


def positional(model: Model, data: Any) -> Sequence[Any]:
    """`data` as `map` would take it: a list or tuple with one entry for each of several inputs is spread."""
    if isinstance(data, list | tuple) and data and not isinstance(data[0], Mapping):
        inputs = len(model.inputs)
        if (inputs > 1 and len(data) <= inputs) or (not inputs and isinstance(data, tuple)):
            return data
    return [data]


def made_up(signature: Signature, shapes: Mapping[str, Sequence[int]], count: int) -> dict[str, np.ndarray]:
    """Valid input for most models: floats from 0 to 1, and integers that are 0 or 1, so that they index any table."""
    specs = [spec for spec in signature.inputs if not spec.optional or spec.name in shapes]
    if not specs:
        raise InputError("it states no inputs, so none can be made up. Pass data.")
    for name in shapes.keys() - signature.datatypes.keys():
        raise unknown("input", name, signature.datatypes).about("shapes=")
    dims = {spec.name: tuple(shapes.get(spec.name, signature.dims(spec))) for spec in specs}
    if "input_ids" in dims:  # a transformer, whose inputs all have the length of its token ids
        length = dims["input_ids"][-1] if dims["input_ids"][-1] > 0 else _TOKENS
        dims = {name: (length,) if shape == (-1,) else shape for name, shape in dims.items()}
    if opened := {name: list(shape) for name, shape in dims.items() if -1 in shape}:
        axes = ", ".join(
            f"axis {i} of {name!r} {shape}" for name, shape in opened.items() for i, n in enumerate(shape) if n < 0
        )
        example = {name: [16 if size < 0 else size for size in shape] for name, shape in opened.items()}
        raise InputError(f"input cannot be made up while these are open: {axes}. Pass data, or shapes={example}.")
    random, data = np.random.default_rng(0), {}
    for spec in specs:
        shape, dtype = (count, *dims[spec.name]), tensors.DTYPES[spec.datatype]
        if spec.datatype == "BYTES":
            data[spec.name] = np.full(shape, b"a few words of made-up text", object)
        elif "mask" in spec.name:
            data[spec.name] = np.ones(shape, dtype)
        else:
            data[spec.name] = (
                random.random(shape, np.float32) if dtype.kind == "f" else random.integers(0, 2, shape)
            ).astype(dtype)
    return data


class Workload:
    """Requests of `batch_size` rows each, to be sent round and round. Large data is sampled at random."""

    def __init__(
        self,
        model: Model,
        data: Any,
        batch_size: int = 1,
        shapes: Any = None,
        pad: Any = None,
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        for name in options.keys() - {"outputs", "parameters", "priority"}:
            raise InputError(f"there is no option {name!r} here.")
        positive(timeout=timeout)
        model.refresh()
        self.model, self.timeout, self.call = model, timeout or model.transport.timeout, model.call(**options)
        signature, invented = model.signature, data is None
        if invented:
            data = made_up(signature, shapes or {}, max(int(batch_size), 1))
        elif shapes:
            raise InputError("shapes= is for made-up input. Pass either it or data.")
        rows = Rows(signature, positional(model, data), pad)
        self.size = rows.batch_size(batch_size)
        shown = ", ".join(f"{name} {list(array.shape[1:])}" for name, array in data.items()) if invented else ""
        self.description = f"made-up input ({shown})" if invented else f"{rows.count} rows of your data"
        keep = max(min(_MOST_REQUESTS, _MOST_BYTES // (rows.row_bytes * self.size)), 1) * self.size
        if rows.count > keep:
            places = np.sort(np.random.default_rng(0).choice(rows.count, keep, replace=False))
            self.description = f"a sample of {keep} of your {rows.count} rows"
            rows = Rows(signature, [rows.part(places)], pad)
        self._rows, self.data, self.streams = rows, rows.part(slice(None)), signature.decoupled
        batches = [
            b if len(b) == self.size else b[np.arange(self.size) % len(b)] for b in rows.batches(self.size, sort=False)
        ]
        # Rows come grouped by shape, and a short run must not see one shape only.
        self._batches = sorted(batches, key=lambda batch: batch.index[0])
        self.shapes = len({tuple(array.shape for array in batch.arrays.values()) for batch in batches})
        if not signature.stateful:
            self._prepared = [mapping.prepare(model, self.call, rows, batch) for batch in self._batches]
            self._batches = []
        self.rewind(0)
        self._count = self.size if signature.batching else None

    def rewind(self, place: int) -> None:
        """Go on from request number `place`."""
        items = self._batches or self._prepared
        cycle = itertools.islice(itertools.cycle(items), place % len(items), None)
        self.requests: Iterator[Any] = map(self._whole_sequence, cycle) if self._batches else cycle

    def _whole_sequence(self, batch: Batch) -> Any:
        flags = {"sequence_id": sequence_id(self.model), "sequence_start": True, "sequence_end": True}
        call = self.model.call(self.call.outputs, parameters=json.loads(self.call.parameters) | flags)
        return mapping.prepare(self.model, call, self._rows, batch)

    def flight(self) -> Flight:
        return ThreadFlight(self._drain) if self.streams else self.model.transport.flight(self.timeout)

    def _drain(self, prepared: Any) -> tuple[float, float, int]:
        """When a stream's first and last replies came, and how many there were."""
        first = last = float("nan")
        count = 0
        for raw in self.model.transport.stream(prepared, self.timeout):
            last, count = time.perf_counter(), count + 1
            first = last if count == 1 else first
            self.model.decode(raw, self.call, None)
        return first, last, count

    def check(self, raw: Any) -> None:
        """Raise if a reply is not a sound answer: a fast wrong one must not count as throughput."""
        self.model.decode(raw, self.call, self._count)
