"""A model on this machine with no server: a pool of engines behind the seam."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Generator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..config.generate import DEFAULT_BATCH
from ..errors import DeadlineError, WorkbenchError
from ..tensors.description import Description
from ..wire.seam import Arrays, Call, Dispatcher, Endpoint, Reply, refuse_top_k
from . import config_json
from .config_json import Fields
from .dispatchers import InlineDispatcher, LocalRequest, ThreadDispatcher
from .engine import PythonEngine, open_engine
from .frameworks import failure
from .pool import Pool, Ticket
from .resolving import NO_LIMIT, version_of


class _Reshape(NamedTuple):
    """A config's `reshape` of one tensor, whose open axes pair up in order."""

    name: str
    source: list[int]
    target: list[int]

    def apply(self, array: np.ndarray, batching: bool) -> np.ndarray:
        rows = array.shape[:1] if batching else ()
        row_shape = array.shape[len(rows) :]
        open_sizes = iter([size for size, dim in zip(row_shape, self.source, strict=False) if dim == -1])
        shape = [next(open_sizes) if dim == -1 else dim for dim in self.target]
        return array.reshape(*rows, *shape)


def _reshapes(config: Fields, side: str) -> list[_Reshape]:
    """Inputs go from their `dims` to what the model sees, and outputs the other way."""
    found = []
    for tensor in config.get(side, ()):
        if "reshape" in tensor:
            outer = [int(dim) for dim in tensor["dims"]]
            inner = config_json.model_dims(tensor)
            source, target = (outer, inner) if side == "input" else (inner, outer)
            found.append(_Reshape(tensor["name"], source, target))
    return found


class LocalEndpoint(Endpoint[LocalRequest]):
    remote = False
    version = ""
    management = None

    def __init__(self, backend: str, file: Path, config: Fields, workers: int, threads: int, timeout: float) -> None:
        file = file.absolute()
        self._arguments = (backend, file, config, workers, threads)
        self._description = Description(config, ordered=True)
        signature = self._description.signature
        self.name = signature.name
        self.url = f"local:{file.name}"
        self.timeout = timeout
        self.in_flight = workers
        self.batch_rows = DEFAULT_BATCH if signature.max_batch_size == NO_LIMIT else None
        self._batching = signature.batching
        self._version = version_of(file, self.name)
        self._streams = backend == "python" and signature.decoupled
        self._input_reshapes = _reshapes(config, "input")
        self._output_reshapes = _reshapes(config, "output")
        self._pool = Pool(partial(open_engine, backend, file, config, threads), workers)
        weakref.finalize(self, self._pool.close)
        try:
            self._pool.fill(side_by_side=backend != "python")  # a debugger can follow a Python model's setup
        except WorkbenchError:
            raise
        except Exception as error:
            raise failure(error) from error

    def __reduce__(self) -> tuple[object, ...]:
        return LocalEndpoint, (*self._arguments, self.timeout)

    def describe(self) -> Description:
        return self._description

    def prepare(self, call: Call, arrays: Arrays, datatypes: Mapping[str, str]) -> LocalRequest:
        refuse_top_k(call, "a local model")
        for reshape in self._input_reshapes:
            if reshape.name in arrays:
                arrays[reshape.name] = reshape.apply(arrays[reshape.name], self._batching)
        return LocalRequest(call, arrays)

    def dispatcher(self, timeout: float, single: bool = False) -> Dispatcher[LocalRequest]:
        return InlineDispatcher(self, timeout) if single else ThreadDispatcher(self, timeout)

    def run(self, request: LocalRequest, timeout: float) -> Arrays:
        ticket = Ticket()
        try:
            try:
                engine = self._pool.claim(ticket, timeout)
                if ticket.waited:
                    timeout = max(timeout - ticket.waited, 1e-3)
                return engine.run(request.call, request.arrays, timeout)
            finally:
                self._pool.release(ticket)
        except WorkbenchError:
            raise
        except Exception as error:
            raise failure(error) from error
        except BaseException:
            self._pool.release(ticket)  # the interrupt may have struck the first release
            raise

    def stream(self, request: LocalRequest, timeout: float) -> Generator[Arrays, None, None]:
        if not self._streams:
            yield self.run(request, timeout)
            return
        call, arrays = request
        deadline = time.monotonic() + timeout
        ticket = Ticket()
        try:
            try:
                engine = self._pool.claim(ticket, timeout)
                assert isinstance(engine, PythonEngine)
                with contextlib.closing(engine.replies(call, arrays)) as replies:
                    for reply in replies:
                        if time.monotonic() > deadline:
                            raise DeadlineError(f"the stream has not ended within {timeout:g} s. Raise timeout=.")
                        ticket.paused_in = threading.get_ident()
                        yield reply
                        ticket.paused_in = None
            finally:
                self._pool.release(ticket)
        finally:
            self._pool.release(ticket)  # an interrupt may have struck the first release

    def decode(self, reply: Arrays, call: Call) -> Reply:
        for reshape in self._output_reshapes:
            if reshape.name in reply:
                reply[reshape.name] = reshape.apply(reply[reshape.name], self._batching)
        return Reply(reply, call.id, self._version)

    def close(self) -> None:
        self._pool.close()
