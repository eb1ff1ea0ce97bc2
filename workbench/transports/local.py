"""A model on this machine with no server: a pool of predictors behind the transport's three steps."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import WorkbenchError
from ..runtimes import failure
from .base import Arrays, Call, Reply, Transport, refuse_extras
from .engine_pool import Pool, Ticket
from .engines import FileEngine, ProcessEngine, PythonEngine
from .local_files import NO_LIMIT, resolve, version_of

__all__ = ["Local", "resolve"]

_ENGINES = {"python": PythonEngine, "paddle": ProcessEngine}


def _reshape(array: np.ndarray, source: Sequence[Any], target: Sequence[Any], batching: bool) -> np.ndarray:
    """A config's `reshape`, whose open axes pair up in order."""
    sizes = iter([size for size, dim in zip(array.shape[batching:], source, strict=False) if int(dim) == -1])
    return array.reshape(*array.shape[:batching], *(next(sizes) if int(dim) == -1 else int(dim) for dim in target))


class Local(Transport):
    remote = False

    def __init__(
        self, backend: str, file: Path, config: dict[str, Any], workers: int, threads: int, timeout: float
    ) -> None:
        self.url, self.timeout, self.in_flight = f"local:{file.name}", timeout, workers
        self.config, self._backend, self._file, self._threads = config, backend, file.absolute(), threads
        self._version = version_of(self._file, config.get("name", ""))
        self._batching = int(config.get("max_batch_size", 0)) > 0
        self._streams = backend == "python" and bool(config.get("model_transaction_policy", {}).get("decoupled"))
        self.batch_rows = 32 if config.get("max_batch_size") == NO_LIMIT else None
        self._reshapes = {side: [t for t in config.get(side, ()) if "reshape" in t] for side in ("input", "output")}
        self._pool = Pool(partial(_ENGINES.get(backend, FileEngine), backend, self._file, config, threads), workers)
        weakref.finalize(self, self._pool.close)
        try:
            self._pool.fill(side_by_side=backend != "python")  # a debugger can follow a Python model's setup
        except WorkbenchError:
            raise
        except Exception as error:
            raise failure(error) from error

    def __reduce__(self) -> tuple[Any, ...]:
        return Local, (self._backend, self._file, self.config, self.in_flight, self._threads, self.timeout)

    def ask(self, method: str, timeout: float | None = None, **fields: Any) -> dict[str, Any]:
        return {"config": self.config} if method == "ModelConfig" else super().ask(method)

    def prepare(self, call: Call, arrays: Arrays, datatypes: Mapping[str, str]) -> tuple[Call, Arrays]:
        refuse_extras(call, "a local model")
        for tensor in self._reshapes["input"]:
            name, inner = tensor["name"], tensor["reshape"].get("shape", ())
            if name in arrays:
                arrays[name] = _reshape(arrays[name], tensor["dims"], inner, self._batching)
        return call, arrays

    def send(self, prepared: tuple[Call, Arrays], timeout: float) -> tuple[Call, Arrays]:
        call, arrays = prepared
        deadline, ticket = time.monotonic() + timeout, Ticket()
        try:
            try:
                engine = self._pool.claim(ticket, timeout)
                return call, engine.run(call, arrays, max(deadline - time.monotonic(), 1e-3))
            finally:
                self._pool.release(ticket)
        except WorkbenchError:
            raise
        except Exception as error:
            raise failure(error) from error
        except BaseException:
            self._pool.release(ticket)  # the interrupt may have struck the first release
            raise

    def stream(self, prepared: tuple[Call, Arrays], timeout: float) -> Iterator[tuple[Call, Arrays]]:
        if not self._streams:
            yield self.send(prepared, timeout)
            return
        call, arrays = prepared
        ticket = Ticket()
        try:
            try:
                engine = self._pool.claim(ticket, timeout)
                assert isinstance(engine, PythonEngine)
                with contextlib.closing(engine.replies(call, arrays)) as replies:
                    for reply in replies:
                        ticket.paused_in = threading.get_ident()
                        yield call, reply
                        ticket.paused_in = None
            finally:
                self._pool.release(ticket)
        finally:
            self._pool.release(ticket)  # an interrupt may have struck the first release

    def decode(self, raw: tuple[Call, Arrays]) -> Reply:
        call, outputs = raw
        for tensor in self._reshapes["output"]:
            name, inner = tensor["name"], tensor["reshape"].get("shape", ())
            if name in outputs:
                outputs[name] = _reshape(outputs[name], inner, tensor["dims"], self._batching)
        return Reply(outputs, call.id, self._version)

    def close(self) -> None:
        self._pool.close()
