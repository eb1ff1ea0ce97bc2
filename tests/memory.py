"""An endpoint with no server, no socket and no thread, for tests of the logic above the seam."""

import heapq
import itertools
import time

import numpy as np

import workbench as wb
from workbench.tensors.description import Description
from workbench.wire.seam import Event, Reply


def config(dims=(4,), datatype="FP32", **fields):
    """A model from x to y, which batches up to 8 rows unless `fields` say otherwise."""
    tensor = {"data_type": f"TYPE_{datatype}", "dims": list(dims)}
    tensors = {"input": [{"name": "x", **tensor}], "output": [{"name": "y", **tensor}]}
    return {"name": "memory", "backend": "python", "max_batch_size": 8, **tensors, **fields}


class MemoryEndpoint:
    """`function(**arrays)` gives the array y, or a generator of them for a stream; it may raise a WorkbenchError.

    One simulated instance works the requests off in turn, and takes `seconds(**arrays)` for each reply. `requests`
    has the arrays of every request that was started.
    """

    version, url, timeout, remote, in_flight, batch_rows, management = "", "memory:", 10, True, 8, None, None

    def __init__(self, function, config, seconds=None):
        self.function, self.config, self.seconds, self.name = function, config, seconds, config["name"]
        self.served_version, self.busy_until, self.requests = "1", 0.0, []

    def describe(self):
        return Description(self.config)

    def prepare(self, call, arrays, datatypes):
        return call, dict(arrays)

    def dispatcher(self, timeout, single=False):
        return MemoryDispatcher(self, timeout)

    def decode(self, reply, call):
        version, y = reply
        return Reply({"y": np.array(y)}, call.id, version)

    def close(self):
        pass


class MemoryDispatcher:
    def __init__(self, endpoint, timeout):
        self.endpoint, self.timeout, self.pending = endpoint, timeout, 0
        self.future, self.order = [], itertools.count()

    def start(self, request, token):
        self.pending += 1
        deadline = time.perf_counter() + self.timeout
        for event in self.events(*request, token):
            if event.time > deadline:
                event = Event(token, deadline, None, wb.DeadlineError(f"no answer within {self.timeout:g} s."))
            heapq.heappush(self.future, (event.time, next(self.order), event))
            if event.last:
                break

    def events(self, call, arrays, token):
        endpoint = self.endpoint
        endpoint.requests.append(arrays)
        endpoint.busy_until = max(endpoint.busy_until, time.perf_counter())
        try:
            answer = endpoint.function(**arrays)
            for y in [answer] if isinstance(answer, np.ndarray) else answer:
                endpoint.busy_until += endpoint.seconds(**arrays) if endpoint.seconds else 0
                yield Event(token, endpoint.busy_until, (endpoint.served_version, y), last=not call.streams)
            yield Event(token, endpoint.busy_until, None)
        except wb.WorkbenchError as error:
            yield Event(token, endpoint.busy_until, None, error)

    def wait(self, seconds):
        until_next = self.future[0][0] - time.perf_counter() if self.future else seconds
        time.sleep(max(min(seconds, until_next), 0))
        events = []
        while self.future and self.future[0][0] <= time.perf_counter():
            events.append(heapq.heappop(self.future)[2])
        self.pending -= sum(event.last for event in events)
        return events

    def close(self):
        self.future.clear()


def model(function, seconds=None, **fields):
    """A `Model` on a new endpoint, and that endpoint. `fields` go to `config`."""
    endpoint = MemoryEndpoint(function, config(**fields), seconds)
    return wb.Model(endpoint), endpoint
