"""The connections to one server, kept from call to call.

A set of connections belongs to one thread at a time, so no lock is needed, and none can be left held by an interrupt or
a fork. A set whose work was cut short is closed, and never used again.
"""

from __future__ import annotations

import contextlib
import select
import selectors
import ssl
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from .._helpers import forks
from ..tensors import Buffer
from .address import Address
from .session import Session
from .sockets import Lookup, Socket

_KEPT_SETS, _KEPT_CONNECTIONS = 64, 8


@dataclass(frozen=True)
class KeepAlive:
    interval: float  # seconds of silence before a ping
    timeout: float  # seconds to wait for its answer


class Connection:
    """A socket, and the session that is spoken over it."""

    def __init__(self, socket: Socket, session: Session) -> None:
        self.socket = socket
        self.session = session
        self.unsent: Buffer = b""
        self.descriptor, self.events = -1, 0  # as the selector has them
        self.used = False  # whether a request has ended on it
        self.heard_at = time.perf_counter()
        self.pinged_at = 0.0

    def close(self) -> None:
        if self.session.closes_gently:
            self.socket.close_gently()
        else:
            self.socket.close()


class ConnectionSet:
    """Connections under one selector."""

    def __init__(self) -> None:
        self.connections: set[Connection] = set()
        self.with_room: dict[Connection, None] = {}  # the one used last comes last
        self.resolving: set[Connection] = set()
        self.closed = False
        self.idle_since = 0.0
        self._selector = selectors.DefaultSelector()

    def watch(self, connection: Connection, events: int) -> None:
        """Wait for these events on the connection's socket; 0 for none."""
        if events == connection.events:
            return
        if not events:
            self._selector.unregister(connection.descriptor)
        elif connection.events:
            self._selector.modify(connection.descriptor, events, connection)
        else:
            assert connection.socket.sock is not None
            connection.descriptor = connection.socket.sock.fileno()
            self._selector.register(connection.descriptor, events, connection)
        connection.events = events

    def select(self, seconds: float) -> list[tuple[selectors.SelectorKey, int]]:
        if len(self.connections) == len(self.resolving):  # Windows cannot wait on no sockets
            time.sleep(max(seconds, 0))
            return []
        if 0 < seconds < 0.05 and hasattr(self._selector, "fileno") and self._selector.fileno() < 1024:
            # epoll rounds a wait up to a millisecond, which would make paced requests late.
            select.select([self._selector], [], [], seconds)
            seconds = 0
        return self._selector.select(seconds)

    def drop(self, connection: Connection) -> None:
        self.watch(connection, 0)
        connection.close()
        self.connections.discard(connection)
        self.resolving.discard(connection)
        self.with_room.pop(connection, None)

    def close(self) -> None:
        self.closed = True
        self._selector.close()
        while self.connections:
            self.connections.pop().close()

    def disown(self) -> None:
        """Close a forked child's descriptors. Nothing is read, sent or unregistered: the parent still uses them."""
        self.closed = True
        with contextlib.suppress(OSError):  # a child does not inherit macOS's kqueue
            self._selector.close()
        while self.connections:
            self.connections.pop().socket.close()


class Pool:
    """Opens connections to one address, and keeps the sets that no call is using."""

    def __init__(
        self,
        address: Address,
        new_session: Callable[[], Session],
        tls: ssl.SSLContext | None,
        server_name: str = "",
        keep_alive: KeepAlive | None = None,
    ) -> None:
        self.address = address
        self.keep_alive = keep_alive
        self._new_session = new_session
        self._tls = tls
        self._server_name = server_name or address.host
        self._lookup: Lookup | None = None
        self._idle: list[ConnectionSet] = []
        self._open: set[ConnectionSet] = set()  # idle or in use
        weakref.finalize(self, _close_all, self._open)
        forks.watch(self)

    def new_connection(self) -> Connection:
        lookup = self._lookup
        if lookup is None or not lookup.fresh:
            lookup = self._lookup = Lookup(self.address.host, self.address.port)
        return Connection(Socket(lookup, self._tls, self._server_name), self._new_session())

    def take(self) -> ConnectionSet:
        try:
            return self._idle.pop()
        except IndexError:
            fresh = ConnectionSet()
        self._open.add(fresh)
        return fresh

    def give_back(self, idle: ConnectionSet) -> None:
        if len(self._idle) >= _KEPT_SETS:
            self.discard(idle)
            return
        if len(idle.connections) > _KEPT_CONNECTIONS:
            for connection in list(idle.connections)[_KEPT_CONNECTIONS:]:
                idle.drop(connection)
        idle.idle_since = time.perf_counter()
        self._idle.append(idle)

    def discard(self, spent: ConnectionSet) -> None:
        spent.close()
        self._open.discard(spent)

    def after_fork(self) -> None:
        self._lookup = None  # its thread, if it has one, is the parent's
        self._idle.clear()
        while self._open:
            self._open.pop().disown()

    def close(self) -> None:
        """Close the sets that no call is using."""
        with contextlib.suppress(IndexError):  # another thread may take the last one
            while True:
                self.discard(self._idle.pop())


def _close_all(sets: set[ConnectionSet]) -> None:
    while sets:
        sets.pop().close()
