"""The event loop of HTTP and gRPC. It runs in the calling thread, for one request or for thousands."""

from __future__ import annotations

from collections.abc import Callable
from selectors import EVENT_READ, EVENT_WRITE
from time import perf_counter
from typing import Any

from ..errors import ConnectionLost, DeadlineError, UnavailableError, WorkbenchError
from .pool import Connection, Pool
from .seam import LONGEST_WAIT, Dispatcher, Event
from .session import END, UNPROCESSED, Exchange, Outcome, Request
from .sockets import explain

_MOST_REFUSALS = 100
_MOST_READS = 16  # in a row from one connection, so that a fast sender cannot hold up the deadlines


class Loop(Dispatcher[Request]):
    """Starts requests, and collects their replies. `accept` turns a session's reply into the caller's, or raises.

    A request goes again if the server says that it never processed it. If a kept connection turns out to have been
    dropped, a repeatable request goes again too, once.
    """

    def __init__(self, pool: Pool, accept: Callable[[Any], Any], timeout: float) -> None:
        self.pending = 0
        self._pool = pool
        self._accept = accept
        self._timeout = timeout
        self._set = pool.take()
        self._in_flight: dict[Exchange, Connection] = {}  # oldest first, which is the order of their deadlines
        self._unwritten: set[Connection] = set()
        self._events: list[Event] = []
        self._ended = 0
        self._at_rest = True  # false while a method runs, and so after an interrupt
        self._closed = False

    def start(self, request: Request, token: object) -> None:
        self._at_rest = False
        now = perf_counter()
        if not self._in_flight and (not request.repeatable or now > self._set.idle_since + 0.1):
            self._poll(0)  # the server may have closed a connection while nobody looked
            self._set.idle_since = now
        self.pending += 1
        self._assign(Exchange(request, token, now + self._timeout))
        self._at_rest = True

    def wait(self, seconds: float) -> list[Event]:
        """What has happened, waiting at most `seconds` for something to. It may return early with nothing."""
        self._at_rest = False
        if self._set.closed:
            for exchange in list(self._in_flight):
                self._end(exchange, ConnectionLost("the request belongs to the process that this one was forked from."))
        else:
            self._write_all()
            seconds = 0 if self._events else min(seconds, LONGEST_WAIT)
            if self._in_flight:
                seconds = min(seconds, next(iter(self._in_flight)).deadline - perf_counter())
            self._poll(seconds)
            self._check_deadlines()
            self._write_all()
        events = self._events
        self._events = []
        self.pending -= self._ended
        self._ended = 0
        self._at_rest = True
        return events

    def close(self) -> None:
        """Give up what is still in flight. Connections are kept only if they are known to be in order."""
        if self._closed:
            return
        self._closed = True
        if self._at_rest and not self._in_flight and not self._set.closed:
            self._pool.give_back(self._set)
        else:
            self._pool.discard(self._set)

    def _assign(self, exchange: Exchange) -> None:
        """Hand a request to a connection that has room, or to a new one."""
        with_room = self._set.with_room
        connection = next(reversed(with_room)) if with_room else self._new_connection()
        session = connection.session
        if not session.exchanges:
            connection.heard_at = perf_counter()
        self._in_flight[exchange] = connection
        at_once = session.begin(exchange)
        if not session.has_room:
            del with_room[connection]
        if not connection.socket.ready:
            return
        if at_once:
            self._advance(connection, EVENT_WRITE)
        else:
            self._unwritten.add(connection)

    def _new_connection(self) -> Connection:
        connection = self._pool.new_connection()
        self._set.connections.add(connection)
        self._set.resolving.add(connection)
        self._set.with_room[connection] = None
        return connection

    def _write_all(self) -> None:
        while self._unwritten:
            self._advance(self._unwritten.pop(), EVENT_WRITE)

    def _poll(self, seconds: float) -> None:
        resolving = self._set.resolving
        if resolving:
            for connection in [each for each in resolving if each.socket.lookup.result is not None]:
                resolving.remove(connection)
                self._advance(connection, 0)
            seconds = min(seconds, 0.001)
        for key, events in self._set.select(seconds):
            self._advance(key.data, events)

    def _advance(self, connection: Connection, events: int) -> None:
        """Do what the connection's socket is ready for."""
        if connection not in self._set.connections:
            return
        try:
            if not connection.socket.ready and not self._open(connection):
                return
            if events & EVENT_READ:
                self._read(connection)
            if connection in self._set.connections:
                self._write(connection)
        except (OSError, WorkbenchError) as error:
            self._fail(connection, error)

    def _open(self, connection: Connection) -> bool:
        self._set.watch(connection, 0)  # the step may replace the socket
        self._set.watch(connection, connection.socket.open())
        if connection.socket.ready and self._pool.keep_alive:
            connection.socket.keep_alive(self._pool.keep_alive.interval)
        return connection.socket.ready

    def _write(self, connection: Connection) -> None:
        data = connection.unsent or connection.session.outgoing()
        while data:
            count = connection.socket.write(data)
            if count < len(data):
                data = memoryview(data)[count:]
                break
            data = connection.session.outgoing()
        connection.unsent = data
        self._set.watch(connection, EVENT_READ | EVENT_WRITE if data else EVENT_READ)

    def _read(self, connection: Connection) -> None:
        session = connection.session
        socket = connection.socket
        reads = 0
        while True:
            buffer = session.buffer()
            count = socket.read(buffer)
            if count is None:
                return
            connection.heard_at = perf_counter()
            outcomes = session.received(count)
            socket.wake_after(session.expected)
            if connection.unsent and not session.exchanges and outcomes:
                session.usable = False  # the server has answered a request that it did not read to the end
            self._update(connection)
            for outcome in outcomes:
                self._record(connection, outcome)
            reads += 1
            if connection not in self._set.connections:
                return
            if (count < len(buffer) or outcomes or reads >= _MOST_READS) and not socket.has_more:
                return

    def _update(self, connection: Connection) -> None:
        """Note whether a connection has room, and drop it if it is of no more use."""
        session = connection.session
        if session.has_room:
            self._set.with_room[connection] = None
        elif session.usable or session.exchanges:
            self._set.with_room.pop(connection, None)
        else:
            self._set.drop(connection)

    def _record(self, connection: Connection, outcome: Outcome) -> None:
        exchange, reply, last = outcome
        if reply is UNPROCESSED:
            exchange.refusals += 1
            if exchange.refusals < _MOST_REFUSALS:
                self._assign(exchange)
            else:
                url = self._pool.address.url
                self._end(exchange, UnavailableError(f"{url} keeps refusing the request. It may be overloaded."))
            return
        try:
            accepted = None if reply is END else self._accept(reply)
            event = Event(exchange.token, connection.heard_at, accepted, None, last)
        except WorkbenchError as error:
            event = Event(exchange.token, connection.heard_at, None, error)
        self._events.append(event)
        if last:
            connection.used = True
            del self._in_flight[exchange]
            self._ended += 1

    def _end(self, exchange: Exchange, error: WorkbenchError) -> None:
        del self._in_flight[exchange]
        self._ended += 1
        self._events.append(Event(exchange.token, perf_counter(), None, error))

    def _fail(self, connection: Connection, error: OSError | WorkbenchError) -> None:
        self._set.drop(connection)
        exchanges = list(connection.session.exchanges)
        if exchanges and connection.used:  # the idle ones have most likely been dropped too
            for idle in [each for each in self._set.with_room if not each.session.exchanges]:
                self._set.drop(idle)
        for exchange in exchanges:
            failure = explain(error, self._pool.address)
            stale = connection.used and isinstance(failure, ConnectionLost) and not exchange.answered
            if stale and exchange.request.repeatable and not exchange.repeated:
                exchange.repeated = True
                self._assign(exchange)
            else:
                self._end(exchange, failure)

    def _late(self, exchange: Exchange) -> DeadlineError:
        url = self._pool.address.url
        fault = "did not end its stream" if exchange.request.streams and exchange.answered else "gave no answer"
        return DeadlineError(f"{url} {fault} within {self._timeout:g} s. If it needs longer, raise timeout=.")

    def _check_deadlines(self) -> None:
        now = perf_counter()
        while self._in_flight:
            oldest = next(iter(self._in_flight))
            if oldest.deadline > now:
                break
            connection = self._in_flight[oldest]
            connection.session.cancel(oldest)
            if connection.socket.ready:
                self._unwritten.add(connection)
            self._update(connection)
            self._end(oldest, self._late(oldest))
        if self._pool.keep_alive:
            self._check_alive(now, self._pool.keep_alive.interval, self._pool.keep_alive.timeout)

    def _check_alive(self, now: float, interval: float, timeout: float) -> None:
        for connection in [each for each in self._set.connections if each.socket.ready and each.session.exchanges]:
            if connection.pinged_at > connection.heard_at:
                if now > connection.pinged_at + timeout:
                    self._fail(connection, TimeoutError(f"a keep-alive ping got no answer within {timeout:g} s"))
            elif now > connection.heard_at + interval and connection.session.ping():
                connection.pinged_at = now
                self._unwritten.add(connection)
