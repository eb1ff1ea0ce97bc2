"""A model on this machine with no server: a pool of engines behind the seam."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Generator, Mapping
from functools import partial
from pathlib import Path

from ..config.generate import DEFAULT_BATCH
from ..config.model_config import Config
from ..errors import DeadlineError, WorkbenchError
from ..tensors.description import Description
from ..tensors.reshapes import reshapes
from ..wire.seam import Arrays, Call, Dispatcher, Endpoint, Reply, refuse_top_k
from .config_json import Fields
from .dispatchers import InlineDispatcher, LocalRequest, Runner, ThreadDispatcher
from .engine import PythonEngine, open_engine
from .frameworks import cores, failure
from .pool import Pool, Ticket
from .resolving import NO_LIMIT, resolve, version_of


class InProcessEndpoint(Endpoint[LocalRequest], Runner):
    """What a model and an ensemble have in common when they run here."""

    remote = False
    version = ""
    management = None

    def __init__(self, config: Fields, url: str, version: str, in_flight: int, timeout: float) -> None:
        """`version` is the one that its replies name."""
        self._description = Description(config, ordered=True)
        signature = self._description.signature
        self.name = signature.name
        self.url = url
        self.timeout = timeout
        self.in_flight = in_flight
        self.batch_rows = DEFAULT_BATCH if signature.max_batch_size == NO_LIMIT else None
        self._version = version
        self._input_reshapes = reshapes(config, "input")
        self._output_reshapes = reshapes(config, "output")

    def describe(self) -> Description:
        return self._description

    def prepare(self, call: Call, arrays: Arrays, datatypes: Mapping[str, str]) -> LocalRequest:
        refuse_top_k(call, "a local model")
        for reshape in self._input_reshapes:
            reshape.apply(arrays)
        return LocalRequest(call, arrays)

    def dispatcher(self, timeout: float, single: bool = False) -> Dispatcher[LocalRequest]:
        return InlineDispatcher(self, timeout) if single else ThreadDispatcher(self, timeout)

    def decode(self, reply: Arrays, call: Call) -> Reply:
        for reshape in self._output_reshapes:
            reshape.apply(reply)
        return Reply(reply, call.id, self._version)


def open_endpoint(
    path: Path,
    version: int | None = None,
    config: Config | None = None,
    options: Mapping[str, object] | None = None,
    workers: int | None = None,
    threads: int | None = None,
    timeout: float = 60,
) -> LocalEndpoint:
    """The arguments are those of `wb.local`, for any model but an ensemble."""
    backend, file, config = resolve(path, version, config, dict(options or {}))
    workers = workers or cores()
    if threads is None:
        threads = 1 if backend == "paddle" else max(cores() // workers, 1)
    return LocalEndpoint(backend, file, config.to_dict(), workers, threads, timeout)


class LocalEndpoint(InProcessEndpoint):
    def __init__(self, backend: str, file: Path, config: Fields, workers: int, threads: int, timeout: float) -> None:
        file = file.absolute()
        super().__init__(config, f"local:{file.name}", version_of(file, config.get("name", "")), workers, timeout)
        self._arguments = (backend, file, config, workers, threads)
        self._streams = backend == "python" and self._description.signature.decoupled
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

    def close(self) -> None:
        self._pool.close()
