"""System shared memory around either protocol: only the headers cross the socket."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .. import tensors
from ..errors import ModelError, NotFoundError, RegionError, WorkbenchError
from ..tensors import check_size
from .kserve import KServe, assemble
from .management import Management
from .regions import Region, Regions
from .seam import Arrays, Call, Dispatcher, Event, Reply


class _Prepared(NamedTuple):
    call: Call
    arrays: Arrays
    datatypes: Mapping[str, str]
    sizes: dict[str, int]

    @property
    def key(self) -> tuple[object, ...]:
        """What decides the sizes of the outputs, for most models."""
        call = self.call
        shapes = tuple((name, array.shape) for name, array in self.arrays.items())
        return call.model, call.version, call.outputs or call.all_outputs, shapes


class SharedMemory:
    """Inputs always go through memory. Outputs do once a first reply to inputs of these shapes has shown their size."""

    def __init__(self, wire: KServe) -> None:
        self.wire = wire
        self.regions = Regions(Management(wire), wire.close)
        self.output_sizes: dict[tuple[object, ...], dict[str, int]] = {}

    def prepare(self, call: Call, arrays: Arrays, datatypes: Mapping[str, str]) -> _Prepared:
        sizes = {name: tensors.wire_size(array, datatypes[name]) for name, array in arrays.items()}
        check_size(sum(sizes.values()))
        if call.streams:
            self.wire.prepare(
                call, arrays, datatypes
            )  # HTTP refuses what it cannot carry now, and not once it is started
        return _Prepared(call, arrays, datatypes, sizes)

    def dispatcher(self, timeout: float) -> Dispatcher[_Prepared]:
        return _Dispatcher(self, timeout)

    def decode(self, raw: object, call: Call) -> Reply:
        """A plain reply was read when it came, so that its region was free again at once."""
        return raw if isinstance(raw, Reply) else self.wire.decode(raw, call)

    def note_sizes(self, prepared: _Prepared, outputs: Arrays) -> None:
        """A request that places its outputs gets no others, so that is done only if the reply has them all."""
        call = prepared.call
        whole = outputs.keys() == set(call.outputs or call.all_outputs)
        if whole and not call.top_k and all(array.dtype != object for array in outputs.values()):
            if len(self.output_sizes) > 1024:
                self.output_sizes.clear()
            known = self.output_sizes.get(prepared.key, {})
            sizes = {name: max(array.nbytes, known.get(name, 1)) for name, array in outputs.items()}
            self.output_sizes[prepared.key] = sizes

    def close(self) -> None:
        self.regions.close()
        self.wire.close()


@dataclass(eq=False)
class _Placed:
    """A request in flight, and where its tensors lie."""

    prepared: _Prepared
    token: object
    first_try: bool
    region: Region | None = None
    outputs: dict[str, slice] | None = None


class _Dispatcher(Dispatcher[_Prepared]):
    def __init__(self, memory: SharedMemory, timeout: float) -> None:
        self.pending = 0
        self._memory = memory
        self._wire = memory.wire
        self._regions = memory.regions
        self._inner = memory.wire.dispatcher(timeout)
        self._placed: set[_Placed] = set()
        self._events: list[Event] = []

    def start(self, request: _Prepared, token: object) -> None:
        self.pending += 1
        placed = _Placed(request, token, first_try=True)
        if request.call.streams:  # its replies would overwrite one another, so they go through the socket
            self._inner.start(self._wire.prepare(request.call, request.arrays, request.datatypes), placed)
        else:
            self._send(placed)

    def _send(self, placed: _Placed) -> None:
        self._placed.add(placed)
        try:
            call = self._place(placed)
        except WorkbenchError as error:
            self._placed.remove(placed)
            self._events.append(Event(placed.token, time.perf_counter(), None, error))
            return
        self._inner.start(self._wire.prepare(call, placed.prepared.arrays, placed.prepared.datatypes), placed)

    def _place(self, placed: _Placed) -> Call:
        """Copy the inputs into a region, and return the call that points to it."""
        call, arrays, datatypes, input_sizes = placed.prepared
        if 0 in input_sizes.values():  # Triton refuses an empty stretch of a region
            return call
        output_sizes = {}
        if placed.first_try and call.repeatable and not call.top_k:  # an output that has grown needs a second try
            output_sizes = self._memory.output_sizes.get(placed.prepared.key, {})
        places = {}
        end = 0
        for side, sizes in (("input", input_sizes), ("output", output_sizes)):
            for name, size in sizes.items():
                places[side, name] = slice(end, end + size)
                end += size + -size % 64
        region = placed.region = self._regions.take(max(end, 1))
        if region is None:
            return call
        for name, array in arrays.items():
            region.memory[places["input", name]] = np.frombuffer(tensors.to_wire(array, datatypes[name]), np.uint8)
        placed.outputs = {name: places["output", name] for name in output_sizes}
        locations = tuple((*key, region.name, at.start, at.stop - at.start) for key, at in places.items())
        return call._replace(placed=locations, outputs=tuple(output_sizes) or call.outputs)

    def wait(self, seconds: float) -> list[Event]:
        for event in self._inner.wait(0 if self._events else seconds):
            placed = event.token
            if placed.prepared.call.streams:
                self._events.append(event._replace(token=placed.token))
                continue
            reply = self._collect(placed, event)
            if isinstance(reply, RegionError) and placed.first_try and placed.prepared.call.repeatable:
                self._send(_Placed(placed.prepared, placed.token, first_try=False))
            elif isinstance(reply, WorkbenchError):
                self._events.append(Event(placed.token, time.perf_counter(), None, reply))
            else:
                self._events.append(Event(placed.token, time.perf_counter(), reply))
        events = self._events
        self._events = []
        self.pending -= sum(event.last for event in events)
        return events

    def _collect(self, placed: _Placed, event: Event) -> Reply | WorkbenchError:
        try:
            reply = event.error or self._read(placed, event.reply)
        except WorkbenchError as error:
            reply = error
        self._placed.remove(placed)
        if placed.region is None:
            return reply
        if isinstance(reply, RegionError):  # an output has grown, or the server has restarted and knows no region
            self._regions.retire(placed.region)
            self._regions.retire_idle()
        elif isinstance(reply, Reply | ModelError | NotFoundError):
            self._regions.give_back(placed.region)
        else:
            self._regions.retire(placed.region)
        return reply

    def _read(self, placed: _Placed, raw: object) -> Reply:
        head, buffers = self._wire.unpack(raw, placed.prepared.call)
        if placed.region is not None and placed.outputs:
            buffers = [
                placed.region.read(placed.outputs[name], math.prod(shape) * tensors.item_size(datatype))
                for name, datatype, shape in head.outputs
            ]
        reply = assemble(head, buffers)
        self._memory.note_sizes(placed.prepared, reply.outputs)
        return reply

    def close(self) -> None:
        self._inner.close()
        while self._placed:
            region = self._placed.pop().region
            if region is not None:
                self._regions.retire(region)
