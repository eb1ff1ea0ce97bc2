"""HTTP/1.1 as a session: one request at a time, with httptools as the parser."""

from __future__ import annotations

from collections import deque

import httptools
import numpy as np

from ..errors import FormatError, WrongProtocol
from ..tensors import MAX_BYTES, Buffer
from .server_events import EventReader
from .session import END, Exchange, Outcome

JSON_LENGTH = b"inference-header-content-length"
_CHUNK = 2**16


class Response:
    """A reply as it arrives."""

    def __init__(self) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.body: bytearray | memoryview = bytearray()
        self.complete = False

    @property
    def json_length(self) -> int:
        return int(self.headers.get(JSON_LENGTH, len(self.body)))


class Http1Session:
    """httptools calls the `on_` methods."""

    closes_gently = False

    def __init__(self) -> None:
        self.usable = True
        self.expected = 0
        self.exchanges: tuple[Exchange, ...] = ()
        self._unsent: deque[Buffer] = deque()
        self._response = Response()
        self._keep_alive = False
        self._parser = httptools.HttpResponseParser(self)
        self._scratch = np.empty(_CHUNK, np.uint8).data
        self._received = 0
        self._reader: EventReader | None = None  # while a stream's body comes
        self._events: list[bytes] = []

    @property
    def has_room(self) -> bool:
        return self.usable and not self.exchanges

    def begin(self, exchange: Exchange) -> bool:
        self.exchanges = (exchange,)
        self._received = 0
        self._unsent.extend(exchange.request.chunks)
        return True

    def cancel(self, exchange: Exchange) -> None:
        self.exchanges = ()
        self.usable = False

    def ping(self) -> bool:
        return False  # HTTP/1.1 has none

    def outgoing(self) -> Buffer:
        return self._unsent.popleft() if self._unsent else b""

    def buffer(self) -> memoryview:
        if self.expected:
            return memoryview(self._response.body)[-self.expected :]
        return self._scratch

    def received(self, count: int) -> list[Outcome]:
        if not self.exchanges:
            raise ConnectionResetError("an idle connection was closed")
        exchange = self.exchanges[0]
        response = self._response
        if not count:
            self._closed_by_server()
        elif self.expected:
            self.expected -= count
            response.complete = not self.expected
        else:
            exchange.answered = True
            self._parse(self._scratch[:count])
        if self._reader is not None:
            return self._stream_outcomes(exchange, self._reader)
        if not response.complete:
            return []
        self._finish()
        return [(exchange, response, True)]

    def _finish(self) -> None:
        self.exchanges = ()
        self._response = Response()
        self._reader = None
        self.usable = self._keep_alive and not self._unsent

    def _stream_outcomes(self, exchange: Exchange, reader: EventReader) -> list[Outcome]:
        outcomes: list[Outcome] = [(exchange, event, False) for event in self._events]
        if outcomes:
            self._events = []
            self._received = 0  # the limit is for one reply
        if self._response.complete:
            end = END if reader.between_events else FormatError("the stream ended in the middle of a reply.")
            outcomes.append((exchange, end, True))
            self._finish()
        return outcomes

    def _closed_by_server(self) -> None:
        response = self._response
        if self._reader is not None:  # also if its body has no framing, since a cut would then look like the end
            raise ConnectionResetError("the connection was cut before the end of the stream")
        if self.expected:
            raise ConnectionResetError(f"the connection was cut with {self.expected} bytes of the reply to come")
        if not response.status or {b"content-length", b"transfer-encoding"} & response.headers.keys():
            where = "in the reply" if self._received else "with no reply"
            raise ConnectionResetError(f"the connection was cut {where}")
        response.complete, self._keep_alive = True, False  # a body that ends with its connection

    def _parse(self, data: memoryview) -> None:
        response = self._response
        self._received += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:
            raise error.__context__ or error from None  # an interrupt that came while one of our callbacks ran
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            if data[3:4] == b"\x04" and self._received == len(data):  # HTTP/2 opens with a SETTINGS frame
                raise WrongProtocol(
                    "this port speaks gRPC, not HTTP. Use grpc://, or the server's HTTP port."
                ) from None
            raise FormatError(f"the reply is not HTTP ({error}). Check the port and the scheme.") from None
        if not response.complete:
            if self._received > (MAX_BYTES if response.status else 4 * _CHUNK):
                raise FormatError("the reply is past the limit of 2 GiB, or its headers have no end.")
            if response.status and b"content-length" in response.headers and self._reader is None:
                self._reserve(int(response.headers[b"content-length"]))

    def _reserve(self, length: int) -> None:
        """Read the rest straight into memory that the result can keep, aligned where the tensors start."""
        if length > MAX_BYTES:
            raise FormatError(f"the reply states {length} bytes, past the limit of 2 GiB.")
        response = self._response
        have = len(response.body)
        stated = response.headers.get(JSON_LENGTH, b"0")
        skip = -int(stated) % 16 if stated.isdigit() else 0
        body = np.empty(skip + length, np.uint8).data[skip:]
        body[:have] = response.body
        response.body = body
        self.expected = length - have
        self._parser = httptools.HttpResponseParser(self)  # the old one would wait for bytes that it never sees

    def on_header(self, name: bytes, value: bytes) -> None:
        self._response.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        self._response.status = status if status >= 200 else 0  # 1xx only announces the reply
        self._keep_alive = self._parser.should_keep_alive()
        if status == 200 and self.exchanges[0].request.streams:
            self._begin_stream(self._response.headers)

    def _begin_stream(self, headers: dict[bytes, bytes]) -> None:
        kind = headers.get(b"content-type", b"no content type").lower()
        encoding = headers.get(b"content-encoding", b"identity")
        if not kind.startswith(b"text/event-stream") or encoding != b"identity":
            came = (kind if encoding == b"identity" else encoding).decode(errors="replace")
            raise FormatError(f"expected a stream of events, got {came:.60}. A proxy must pass it on unchanged.")
        self._reader = EventReader()

    def on_body(self, body: bytes) -> None:
        if self._reader is None:
            self._response.body += body  # type: ignore[operator]
        else:
            self._events += self._reader.feed(body)

    def on_message_complete(self) -> None:
        self._response.complete = self._response.status > 0
