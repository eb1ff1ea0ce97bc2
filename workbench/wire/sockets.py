"""Sockets that never block: the name look-up, connecting and the TLS handshake are steps that an event loop drives."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import ssl
import sys
import threading
import time
from selectors import EVENT_READ, EVENT_WRITE
from typing import Any

from .._helpers import files
from ..errors import ConnectError, ConnectionLost, WorkbenchError
from ..tensors import Buffer
from .address import Address

WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_LOOKUP_LIFE = 10  # seconds for which a name's addresses are used again
_QUIET, _LONGEST_DRAIN = 0.25, 5  # seconds


def tls_context(address: Address, protocol: str) -> ssl.SSLContext | None:
    """The certificates of an address, if it has TLS. `protocol` is offered through ALPN."""
    if not address.tls:
        return None
    with files.os_errors("use the certificates", address.cert_file or address.ca_file or ""):
        context = ssl.create_default_context(cafile=address.ca_file)
        if address.cert_file:
            context.load_cert_chain(address.cert_file, address.key_file, password="")
    context.set_alpn_protocols([protocol])
    return context


class Lookup:
    """The socket addresses of a host. A name is looked up in a thread, since `getaddrinfo` cannot be given up."""

    def __init__(self, host: str, port: int) -> None:
        self.result: list[Any] | OSError | None = None
        self._expires = time.monotonic() + _LOOKUP_LIFE
        self._ask(host, port, socket.AI_NUMERICHOST)
        if isinstance(self.result, OSError):
            self.result = None
            threading.Thread(target=self._ask, args=(host, port, 0), name="workbench-lookup", daemon=True).start()

    def _ask(self, host: str, port: int, flags: int) -> None:
        try:
            self.result = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=flags)
        except OSError as error:
            self.result = error

    @property
    def fresh(self) -> bool:
        return time.monotonic() < self._expires and not isinstance(self.result, OSError)


class Socket:
    """One TCP connection, with TLS if there is a context. Call `open` until `ready`, and then read and write."""

    def __init__(self, lookup: Lookup, tls: ssl.SSLContext | None, server_name: str) -> None:
        self.lookup = lookup
        self.ready = False
        self.sock: socket.socket | None = None
        self._tls = tls
        self._server_name = server_name
        self._tried = 0
        self._low_water = 1

    def open(self) -> int:
        """Take the next step, and return the event to wait for. `sock` may be another one afterwards."""
        if isinstance(self.lookup.result, OSError):
            raise self.lookup.result
        if self.sock is None:
            return self._connect_next(None)
        if not isinstance(self.sock, ssl.SSLSocket):
            code = self.sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if code:
                return self._connect_next(OSError(code, os.strerror(code)))
            self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:
                self.sock = self._tls.wrap_socket(
                    self.sock, server_hostname=self._server_name, do_handshake_on_connect=False
                )
        if isinstance(self.sock, ssl.SSLSocket):
            try:
                self.sock.do_handshake()
            except ssl.SSLWantReadError:
                return EVENT_READ
            except ssl.SSLWantWriteError:
                return EVENT_WRITE
        self.ready = True
        return EVENT_READ

    def _connect_next(self, failure: OSError | None) -> int:
        """Start on the host's next address: "localhost" often has two, and a server on only one."""
        assert isinstance(self.lookup.result, list)
        for family, kind, protocol, _, target in self.lookup.result[self._tried :]:
            self._tried += 1
            self.close()
            try:
                self.sock = socket.socket(family, kind, protocol)
                self.sock.setblocking(False)
                self.sock.connect(target)
            except BlockingIOError:
                pass
            except OSError as error:
                failure = error
                continue
            return EVENT_WRITE
        raise failure or OSError(errno.EHOSTUNREACH, "the host has no address")

    def write(self, data: Buffer) -> int:
        """How many bytes went out. If the server has hung up they are dropped, so that its reason can be read."""
        assert self.sock is not None
        try:
            return self.sock.send(data)
        except WOULD_BLOCK:
            return 0
        except (ConnectionError, ssl.SSLEOFError):
            return len(data)

    def read(self, buffer: memoryview) -> int | None:
        """How many bytes came: 0 at the end of the connection, and None if there are none yet."""
        assert self.sock is not None
        try:
            return self.sock.recv_into(buffer)
        except WOULD_BLOCK:
            return None

    @property
    def has_more(self) -> bool:
        """Whether TLS holds bytes of which the selector does not know."""
        return isinstance(self.sock, ssl.SSLSocket) and self.sock.pending() > 0

    def wake_after(self, size: int) -> None:
        """Sleep until this much has arrived: waking for every packet costs a fifth of a large reply's CPU time."""
        size = min(size, 2**20) if size >= 2**17 else 1
        if size != self._low_water and self.sock and not self._tls and sys.platform == "linux":
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)
            self._low_water = size

    def keep_alive(self, seconds: float) -> None:
        """Have the system probe the connection when we send no pings: while it is idle, or in a long call."""
        if self.sock and hasattr(socket, "TCP_KEEPIDLE"):
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, min(max(int(seconds), 1), 32767))

    def close(self) -> None:
        if self.sock is not None:
            self.sock.close()

    def close_gently(self) -> None:
        """Close once the server has been quiet for a moment. A thread waits for that, and drops what still comes."""
        sock = self.sock
        self.sock = None
        if sock is not None:
            try:
                threading.Thread(target=_drain, args=(sock,), name="workbench-drain").start()
            except RuntimeError:  # Python is shutting down
                _drain(sock)


def _drain(sock: socket.socket) -> None:
    deadline = time.monotonic() + _LONGEST_DRAIN
    with sock, contextlib.suppress(OSError):
        sock.settimeout(_QUIET)
        while sock.recv(2**16) and time.monotonic() < deadline:
            pass


def explain(error: OSError | WorkbenchError, address: Address) -> WorkbenchError:
    """A connection's failure as one of our errors. Each call makes a new one, since callers add to its message."""
    if isinstance(error, WorkbenchError):
        return type(error)(f"{address.url}: {error}")
    without_tls = f"If the port has no TLS, use {address.scheme.removesuffix('s')}://"
    if isinstance(error, ssl.SSLCertVerificationError):
        return ConnectError(
            f"the certificate of {address.url} is not trusted ({error.verify_message}). Check ca_file=."
        )
    if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError):
        return ConnectError(
            f"TLS with {address.url} failed ({error.reason}). {without_tls}; "
            "if it wants a client certificate, pass cert_file= and key_file=."
        )
    message = f"{address.url}: {error.strerror or error}. Is the server running there?"
    if address.tls and isinstance(error, ssl.SSLError | ConnectionResetError):
        message += f" {without_tls}."
    return ConnectionLost(message)
