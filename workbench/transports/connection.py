"""One HTTP/1.1 connection, as steps that a blocking call or an event loop can drive."""

from __future__ import annotations

import socket
import ssl
import sys
from collections.abc import Sequence

import httptools
import numpy as np

from ..errors import ConnectError, FormatError
from ..tensors import MAX_BYTES, Buffer

WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
JSON_LENGTH = b"inference-header-content-length"
_CHUNK = 2**16


class WrongProtocol(ConnectError):
    """The port answers, but in another protocol."""


class Response:
    """A reply as it arrives; httptools calls the `on_` methods."""

    def __init__(self) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.body: bytearray | memoryview = bytearray()
        self.complete = self.keep_alive = False

    @property
    def json_length(self) -> int:
        return int(self.headers.get(JSON_LENGTH, len(self.body)))


class Connection:
    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.used = False
        self.unsent: list[Buffer] = []
        self.response = Response()
        self._parser = httptools.HttpResponseParser(self)
        self._rest: memoryview | None = None  # the part of a large body that is still to come
        self.received, self._low_water = 0, 1

    def begin(self, chunks: Sequence[Buffer]) -> None:
        self.unsent, self.response, self.received = list(chunks), Response(), 0

    def write(self) -> None:
        """Send some of the request."""
        chunk = self.unsent[0]
        try:
            sent = self.sock.send(chunk)
        except (BrokenPipeError, ConnectionResetError, ssl.SSLEOFError):
            self.unsent.clear()  # a proxy that refuses a request says why, and hangs up before the end of it
            return
        if sent == len(chunk):
            del self.unsent[0]
        else:
            self.unsent[0] = memoryview(chunk)[sent:]

    def read(self) -> bool:
        """Receive some of the reply, and say whether it is whole."""
        response = self.response
        if self._rest is not None:
            count = self.sock.recv_into(self._rest)
            if not count:
                raise ConnectionResetError(f"the connection was cut with {len(self._rest)} bytes of the reply to come")
            self._rest = self._rest[count:] if count < len(self._rest) else None
            self._wake_after(min(len(self._rest or b""), 2**20))
            return self._rest is None
        data = self.sock.recv(_CHUNK)
        if not data:
            if response.status and not {b"content-length", b"transfer-encoding"} & response.headers.keys():
                return True  # a body that ends with its connection
            raise ConnectionResetError(
                "the connection was cut " + ("in the reply" if self.received else "with no reply")
            )
        self.received += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            if data[3:4] == b"\x04" and self.received == len(data):  # HTTP/2 opens with a SETTINGS frame
                raise WrongProtocol(
                    "this port speaks gRPC, not HTTP. Use grpc://, or the server's HTTP port."
                ) from None
            raise FormatError(f"the reply is not HTTP ({error}). Check the port and the scheme.") from None
        if not response.complete:
            if self.received > (MAX_BYTES if response.status else 4 * _CHUNK):
                raise FormatError("the reply is past the limit of 2 GiB, or its headers have no end.")
            if response.status and b"content-length" in response.headers:
                self._reserve(int(response.headers[b"content-length"]))
        return response.complete

    def _wake_after(self, size: int) -> None:
        """Sleep until this much has arrived: waking for every packet costs a fifth of a large reply's CPU time."""
        size = size if size >= 2 * _CHUNK else 1
        if size != self._low_water and sys.platform == "linux" and not isinstance(self.sock, ssl.SSLSocket):
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)
            self._low_water = size

    def _reserve(self, length: int) -> None:
        """Read the rest straight into memory that the result can keep, aligned where the tensors start."""
        if length > MAX_BYTES:
            raise FormatError(f"the reply states {length} bytes, past the limit of 2 GiB.")
        response = self.response
        have, stated = len(response.body), response.headers.get(JSON_LENGTH, b"0")
        skip = -int(stated) % 16 if stated.isdigit() else 0
        body = np.empty(skip + length, np.uint8).data[skip:]
        body[:have] = response.body
        response.body, self._rest = body, body[have:]
        self._parser = httptools.HttpResponseParser(self)  # the old one would wait for bytes that it never sees

    def on_header(self, name: bytes, value: bytes) -> None:
        self.response.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        self.response.status = status if status >= 200 else 0  # 1xx only announces the reply
        self.response.keep_alive = self._parser.should_keep_alive()

    def on_body(self, body: bytes) -> None:
        self.response.body += body  # type: ignore[operator]

    def on_message_complete(self) -> None:
        self.response.complete = self.response.status > 0

    def alive(self) -> bool:
        """Whether an idle connection is still open, with nothing to say."""
        self.sock.setblocking(False)
        try:
            self.sock.recv(1)
        except WOULD_BLOCK:
            return True
        except OSError:
            pass
        return False

    def close(self) -> None:
        self.sock.close()
        del self._parser  # it refers back to this object
