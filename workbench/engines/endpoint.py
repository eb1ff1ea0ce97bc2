"""A model on this machine with no server: a pool of engines behind the seam."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Generator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DeadlineError, WorkbenchError
from ..tensors.description import Description
from ..wire.seam import Arrays, Call, Dispatcher, Endpoint, Reply, refuse_top_k
from .dispatchers import InlineDispatcher, LocalRequest, ThreadDispatcher
from .engine import FileEngine, ProcessEngine, PythonEngine
from .frameworks import failure
from .pool import Pool, Ticket
from .resolving import NO_LIMIT, version_of

_ENGINES = {"python": PythonEngine, "paddle": ProcessEngine}


def _reshape(array: np.ndarray, source: Sequence[Any], target: Sequence[Any], batching: bool) -> np.ndarray:
    """A config's `reshape`, whose open axes pair up in order."""
    sizes = iter([size for size, dim in zip(array.shape[batching:], source, strict=False) if int(dim) == -1])
    return array.reshape(*array.shape[:batching], *(next(sizes) if int(dim) == -1 else int(dim) for dim in target))


class LocalEndpoint(Endpoint[LocalRequest]):
    remote, version, management = False, "", None

    def __init__(
        self, backend: str, file: Path, config: dict[str, Any], workers: int, threads: int, timeout: float
    ) -> None:
        self.url, self.timeout, self.in_flight = f"local:{file.name}", timeout, workers
        self._config, self._backend, self._file, self._threads = config, backend, file.absolute(), threads
        self._description = Description(config, ordered=True)
        signature = self._description.signature
        self.name, self._batching = signature.name, signature.batching
        self._version = version_of(self._file, self.name)
        self._streams = backend == "python" and signature.decoupled
        self.batch_rows = 32 if signature.max_batch_size == NO_LIMIT else None
        self._reshapes = {side: [t for t in config.get(side, ()) if "reshape" in t] for side in ("input", "output")}
        self._pool = Pool(partial(_ENGINES.get(backend, FileEngine), backend, self._file, config, threads), workers)
        weakref.finalize(self, self._pool.close)
        try:
            self._pool.fill(side_by_side=backend != "python")  # a debugger can follow a Python model's setup
        except WorkbenchError:
            raise
        except Exception as error:
            raise failure(error) from error

    def __reduce__(self) -> tuple[object, ...]:
        return LocalEndpoint, (self._backend, self._file, self._config, self.in_flight, self._threads, self.timeout)

    def describe(self) -> Description:
        return self._description

    def prepare(self, call: Call, arrays: Arrays, datatypes: Mapping[str, str]) -> LocalRequest:
        refuse_top_k(call, "a local model")
        for tensor in self._reshapes["input"]:
            name, inner = tensor["name"], tensor["reshape"].get("shape", ())
            if name in arrays:
                arrays[name] = _reshape(arrays[name], tensor["dims"], inner, self._batching)
        return LocalRequest(call, arrays)

    def dispatcher(self, timeout: float, single: bool = False) -> Dispatcher[LocalRequest]:
        return InlineDispatcher(self, timeout) if single else ThreadDispatcher(self, timeout)

    def run(self, request: LocalRequest, timeout: float) -> Arrays:
        call, arrays = request
        deadline, ticket = time.monotonic() + timeout, Ticket()
        try:
            try:
                engine = self._pool.claim(ticket, timeout)
                return engine.run(call, arrays, max(deadline - time.monotonic(), 1e-3))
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
        deadline, ticket = time.monotonic() + timeout, Ticket()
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
        outputs = reply
        for tensor in self._reshapes["output"]:
            name, inner = tensor["name"], tensor["reshape"].get("shape", ())
            if name in outputs:
                outputs[name] = _reshape(outputs[name], inner, tensor["dims"], self._batching)
        return Reply(outputs, call.id, self._version)

    def close(self) -> None:
        self._pool.close()
