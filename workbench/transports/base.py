"""What every transport offers, and the ways that serve any of them."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError, ModelError, WorkbenchError

Arrays = dict[str, np.ndarray]
Landed = tuple[Any, float, Any]  # the request's token, when its reply was whole, and the reply or a WorkbenchError


class Call(NamedTuple):
    """All of a request but its tensors. It is hashable, so a transport can cache the header that it makes."""

    model: str
    version: str = ""
    outputs: tuple[str, ...] = ()
    id: str = ""
    parameters: str = "{}"  # as JSON
    top_k: int = 0
    repeatable: bool = True  # false where running twice would change the model's state
    all_outputs: tuple[str, ...] = ()  # those in the model's config
    placed: tuple[tuple[str, str, str, int, int], ...] = ()  # side, tensor, shared-memory region, offset, size


class Reply(NamedTuple):
    outputs: Arrays
    id: str = ""
    version: str = ""
    parameters: Mapping[str, Any] = {}


class Transport:
    url: str
    timeout: float
    remote = True
    in_flight = 8  # how many requests `map` keeps going
    batch_rows: int | None = None  # where the model's own limit is not the best batch size

    def ask(self, method: str, timeout: float | None = None, **fields: Any) -> dict[str, Any]:
        """A management call, by its name in Triton's gRPC service. The answer is in JSON form."""
        raise InputError(f"{self.url} has no {method} call; that needs a Triton server.")

    def prepare(self, call: Call, arrays: Arrays, datatypes: Mapping[str, str]) -> Any:
        raise NotImplementedError

    def send(self, prepared: Any, timeout: float) -> Any:
        raise NotImplementedError

    def decode(self, raw: Any) -> Reply:
        raise NotImplementedError

    def stream(self, prepared: Any, timeout: float) -> Iterator[Any]:
        raise InputError("Triton streams only over gRPC. Connect to its gRPC port: wb.connect('grpc://host:8001').")

    def flight(self, timeout: float) -> Flight:
        return ThreadFlight(lambda prepared: self.send(prepared, timeout))

    def close(self) -> None:
        """Let go of connections, processes and memory. A later call takes them up again."""


def refuse_extras(call: Call, where: str) -> None:
    if call.top_k:
        raise InputError(f"top_k needs a Triton server, and {where} is none. Use np.argsort on the output.")


class Flight:
    """Many requests under way at once, started and collected by one thread."""

    def __init__(self) -> None:
        self.pending = 0
        self._landed: queue.SimpleQueue[Landed] = queue.SimpleQueue()

    def start(self, prepared: Any, token: Any) -> None:
        raise NotImplementedError

    def wait(self, seconds: float) -> list[Landed]:
        """The requests that have ended, waiting at most `seconds` for the first."""
        try:
            landed = [self._landed.get(timeout=max(seconds, 0))]
        except queue.Empty:
            return []
        while not self._landed.empty():
            landed.append(self._landed.get())
        self.pending -= len(landed)
        return landed

    def close(self) -> None:
        """Give up what is still under way."""


class ThreadFlight(Flight):
    """One thread for each request under way, around a blocking call."""

    def __init__(self, send: Callable[[Any], Any]) -> None:
        super().__init__()
        self._send = send
        self._jobs: queue.SimpleQueue[tuple[Any, Any] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    def start(self, prepared: Any, token: Any) -> None:
        self.pending += 1
        if len(self._threads) < self.pending:
            self._threads.append(threading.Thread(target=self._work, name="workbench-flight", daemon=True))
            self._threads[-1].start()
        self._jobs.put((prepared, token))

    def _work(self) -> None:
        for prepared, token in iter(self._jobs.get, None):
            try:
                raw = self._send(prepared)
            except WorkbenchError as error:
                raw = error
            except BaseException as error:  # whatever it is, the waiting thread must hear of it
                raw = ModelError(f"{type(error).__name__}: {error}")
            self._landed.put((token, time.perf_counter(), raw))

    def close(self) -> None:
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads if not self.pending else ():  # a busy one ends with its request
            thread.join()
