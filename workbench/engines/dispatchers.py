"""Dispatchers for a model that runs in this process, where a request blocks the thread that runs it."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Generator
from typing import NamedTuple, Protocol

from ..errors import ModelError, WorkbenchError
from ..wire.seam import Arrays, Call, Dispatcher, Event


class LocalRequest(NamedTuple):
    call: Call
    arrays: Arrays


class Runner(Protocol):
    def run(self, request: LocalRequest, timeout: float) -> Arrays:
        """The reply to a plain request."""

    def stream(self, request: LocalRequest, timeout: float) -> Generator[Arrays, None, None]:
        """The replies to one that streams."""


def _only_event(runner: Runner, request: LocalRequest, token: object, timeout: float) -> Event:
    try:
        outputs = runner.run(request, timeout)
    except WorkbenchError as error:
        return Event(token, time.perf_counter(), None, error)
    return Event(token, time.perf_counter(), outputs)


def _next_event(replies: Generator[Arrays, None, None], token: object) -> Event:
    try:
        outputs = next(replies, None)
    except WorkbenchError as error:
        return Event(token, time.perf_counter(), None, error)
    return Event(token, time.perf_counter(), outputs, last=outputs is None)


class InlineDispatcher(Dispatcher[LocalRequest]):
    """Runs its one request inside `wait`: no thread is involved, and a debugger can follow."""

    def __init__(self, runner: Runner, timeout: float) -> None:
        self.pending = 0
        self._runner = runner
        self._timeout = timeout
        self._replies: Generator[Arrays, None, None] | None = None

    def start(self, request: LocalRequest, token: object) -> None:
        self.pending = 1
        self._request = request
        self._token = token
        if request.call.streams:
            self._replies = self._runner.stream(request, self._timeout)

    def wait(self, seconds: float) -> list[Event]:
        if not self.pending:
            return []
        if self._replies is None:
            event = _only_event(self._runner, self._request, self._token, self._timeout)
        else:
            event = _next_event(self._replies, self._token)
        if event.last:
            self.pending = 0
        return [event]

    def close(self) -> None:
        if self._replies is not None:
            self._replies.close()


class ThreadDispatcher(Dispatcher[LocalRequest]):
    """A thread for each request in flight."""

    def __init__(self, runner: Runner, timeout: float) -> None:
        self.pending = 0
        self._runner = runner
        self._timeout = timeout
        self._requests: queue.SimpleQueue[tuple[LocalRequest, object] | None] = queue.SimpleQueue()
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._closed = False

    def start(self, request: LocalRequest, token: object) -> None:
        self.pending += 1
        if len(self._threads) < self.pending:
            self._threads.append(threading.Thread(target=self._work, name="workbench-request", daemon=True))
            self._threads[-1].start()
        self._requests.put((request, token))

    def _work(self) -> None:
        for request, token in iter(self._requests.get, None):
            try:
                if request.call.streams:
                    self._stream(request, token)
                else:
                    self._events.put(_only_event(self._runner, request, token, self._timeout))
            except BaseException as error:  # whatever it is, the waiting thread must hear of it
                failure = ModelError(f"{type(error).__name__}: {error}")
                self._events.put(Event(token, time.perf_counter(), None, failure))

    def _stream(self, request: LocalRequest, token: object) -> None:
        replies = self._runner.stream(request, self._timeout)
        while not self._closed:
            event = _next_event(replies, token)
            self._events.put(event)
            if event.last:
                return
        replies.close()

    def wait(self, seconds: float) -> list[Event]:
        try:
            events = [self._events.get(timeout=max(seconds, 0))]
        except queue.Empty:
            return []
        events += [self._events.get() for _ in range(self._events.qsize())]
        self.pending -= sum(event.last for event in events)
        return events

    def close(self) -> None:
        self._closed = True
        for _ in self._threads:
            self._requests.put(None)
        if not self.pending:  # a busy thread ends with its request
            for thread in self._threads:
                thread.join()
