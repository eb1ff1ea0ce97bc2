"""The workers of a local model, lent to one call at a time."""

from __future__ import annotations

import contextlib
import ctypes
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from .._helpers import forks
from ..errors import DeadlineError, InputError
from .engine import Engine

_RECHECK_SECONDS = 0.05  # an interrupt can swallow a wake-up call


class Ticket:
    """One call's claim on a worker."""

    slot = -1  # the one that it holds, or was about to enter
    waited = 0.0  # seconds
    paused_in: int | None = None  # the thread that has a stream's last reply and has not asked for the next


class Pool:
    """Lends engines to calls. An engine is closed only while no call has it.

    An interrupt can strike between any two steps, and would lose an engine that was on its way out of a queue. So a
    call makes its ticket first, one atomic step enters that in a slot, and releasing a ticket twice does no harm.
    """

    def __init__(self, open_engine: Callable[[], Engine], size: int) -> None:
        self._open = open_engine
        self._size = size
        self.engines: dict[int, Engine] = {}
        self._holders: dict[int, Ticket] = {}
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._closed = False
        forks.watch(self)

    def fill(self, side_by_side: bool) -> None:
        """Open every engine now, so that a model that cannot load says so at once."""

        def add(slot: int) -> None:
            self.engines[slot] = self._open()

        try:
            if side_by_side:
                with ThreadPoolExecutor(self._size) as threads:
                    list(threads.map(add, range(self._size)))
            else:
                for slot in range(self._size):
                    add(slot)
        except BaseException:
            self.close()
            raise

    def claim(self, ticket: Ticket, timeout: float) -> Engine:
        """Wait for a free engine. The caller must `release` the ticket, also if this raises."""
        while not self._closed:
            if self._enter(ticket):
                if ticket.slot not in self.engines:
                    self.engines[ticket.slot] = self._open()
                return self.engines[ticket.slot]
            left = timeout - ticket.waited
            if left <= 0:
                raise DeadlineError(
                    f"all {self._size} worker(s) stayed busy for {timeout:g} s. Raise workers= or timeout=."
                )
            start = time.monotonic()
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=min(left, _RECHECK_SECONDS))
            ticket.waited += time.monotonic() - start
        raise InputError("the model is closed. Open it again with wb.local or, if it was reloaded, repeat the call.")

    def _enter(self, ticket: Ticket) -> bool:
        """Whether the ticket got a slot."""
        for slot in range(self._size):
            ticket.slot = slot
            if self._holders.setdefault(slot, ticket) is ticket:
                return True
        # If this thread's own unfinished streams have every engine, waiting cannot help, so it gets one more.
        holders = dict(self._holders)
        if len(holders) >= self._size and all(other.paused_in == threading.get_ident() for other in holders.values()):
            ticket.slot = max(holders) + 1
            return self._holders.setdefault(ticket.slot, ticket) is ticket
        return False

    def release(self, ticket: Ticket) -> None:
        slot = ticket.slot
        if self._holders.get(slot) is ticket:
            if slot >= self._size:
                self._close_engine(slot)
            del self._holders[slot]
            if self._wake.qsize() < self._size:
                self._wake.put(None)
        if self._closed:
            self.close()

    def close(self) -> None:
        """Close the idle engines. Each of the others is closed when its call has ended."""
        self._closed = True
        closing = Ticket()
        with contextlib.ExitStack() as stack:  # one engine's failure to close does not spare the others
            for slot in self.engines.copy():
                if self._holders.setdefault(slot, closing) is closing:
                    stack.callback(self._holders.pop, slot)
                    stack.callback(self._close_engine, slot)

    def _close_engine(self, slot: int) -> None:
        engine = self.engines.pop(slot, None)
        if engine is not None:
            engine.close()

    def after_fork(self) -> None:
        """A child opens engines of its own when it needs them."""
        # The parent's are never freed here: a session's destructor would wait for threads that a child does not have.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.engines))
        self.engines = {}
        self._holders = {}
        self._wake = queue.SimpleQueue()
