"""gRPC calls as a session. HTTP/2's state, flow control and headers are jh2's."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

import jh2.events as events
import numpy as np
from jh2.config import H2Configuration
from jh2.connection import ConnectionInputs, H2Connection, H2ConnectionStateMachine
from jh2.errors import ErrorCodes
from jh2.exceptions import H2Error, StreamClosedError
from jh2.hyperframe.frame import Frame
from jh2.settings import SettingCodes, Settings

from ..errors import ConnectionLost, FormatError, NoHandshake, UnavailableError, WorkbenchError
from ..tensors import Buffer
from .http1 import Response
from .messages import MessageReader
from .session import END, UNPROCESSED, Exchange, Outcome

Headers = Sequence[tuple[bytes, bytes]]

# jh2 copies each frame several times, which is cheap only while the frame stays in the processor's cache.
_FRAME = 2**17
_WINDOW = 2**31 - 1  # we read only when a caller waits, so TCP holds back a server that is ahead
_LAST_STREAM = 2**30
_MOST_PINGS = 2  # between two replies: a gRPC server hangs up on a client that sends more
_UNCHECKED = H2Configuration(
    validate_outbound_headers=False,  # `Address` has checked ours
    normalize_outbound_headers=False,
    validate_inbound_headers=False,
    normalize_inbound_headers=False,
)


class Status(NamedTuple):
    """How a call ended, if not well."""

    code: int
    message: str


class _StateMachine(H2ConnectionStateMachine):
    def process_input(self, input_: ConnectionInputs) -> list[events.Event]:
        """jh2 takes a GOAWAY for the end of the connection, but the streams before it still get their replies."""
        return [] if input_ is ConnectionInputs.RECV_GOAWAY else super().process_input(input_)


class _Http2(H2Connection):
    MAX_CLOSED_STREAMS = 64

    def __init__(self) -> None:
        super().__init__(_UNCHECKED)
        self._frames: list[bytes] = []
        self.state_machine = _StateMachine()
        self.max_inbound_frame_size = _FRAME
        ours = {
            SettingCodes.ENABLE_PUSH: 0,
            SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW,
            SettingCodes.MAX_FRAME_SIZE: _FRAME,
            SettingCodes.MAX_HEADER_LIST_SIZE: self.DEFAULT_MAX_HEADER_LIST_SIZE,
        }
        self.local_settings = Settings(client=True, initial_values=ours)
        self.initiate_connection()
        self._frames.append(self.data_to_send())  # the preface
        self.increment_flow_control_window(_WINDOW - self.inbound_flow_control_window)

    def _prepare_for_sending(self, frames: Iterable[Frame]) -> None:
        """A list in place of jh2's buffer saves two copies of every tensor."""
        for frame in frames:
            self._frames.append(frame.serialize())

    def take_frames(self) -> bytes:
        """The bytes to write."""
        data = b"".join(self._frames)
        self._frames.clear()
        return data

    def clear_outbound_data_buffer(self) -> None:
        """Called at a GOAWAY, when the streams before it still need their bytes sent."""

    def _stream_is_closed_by_reset(self, stream_id: int) -> bool:
        """Let a late frame on any closed stream pass: gRPC's own server can send a call's trailers twice."""
        return True

    @property
    def open_outbound_streams(self) -> int:
        """The session keeps to the server's limit. jh2's count visits every stream, and is needed only to tidy up."""
        if self.highest_outbound_stream_id % 128 == 1:
            return int(super().open_outbound_streams)
        return 0


class _Stream:
    """One call."""

    __slots__ = ("exchange", "headers", "id", "messages", "page", "reader", "unsent")

    def __init__(self, id: int, exchange: Exchange, limit: int) -> None:
        self.id = id
        self.exchange = exchange
        self.unsent = deque(exchange.request.chunks)
        self.reader = MessageReader(limit)
        self.headers: dict[bytes, bytes] = {}
        self.messages: list[Buffer] = []  # a plain call's reply counts only once its status has come
        self.page: Response | None = None  # a proxy's answer, in place of gRPC's


class GrpcSession:
    """Many calls on one connection. An outcome is a message, a `Status`, a proxy's `Response`, or an error."""

    expected = 0

    def __init__(self, headers: Headers, receive_limit: int) -> None:
        """`headers` are those of every request but `:path`, with the other pseudo-headers first."""
        self.usable = True
        self._headers = headers
        self._receive_limit = receive_limit
        self._http2 = _Http2()
        self._scratch = np.empty(2 * _FRAME, np.uint8).data
        self._greeted = False  # whether the server's settings have come, and with them its limit on streams
        self._stream_limit = math.inf
        self._calls: dict[Exchange, _Stream | None] = {}  # None until the server has greeted
        self._streams: dict[int, _Stream] = {}
        self._sending: dict[int, _Stream] = {}
        self._unwritten = 0
        self._abandoned = False
        self._pings = 0

    @property
    def exchanges(self) -> Collection[Exchange]:
        return self._calls

    @property
    def has_room(self) -> bool:
        return self.usable and len(self._calls) < self._stream_limit

    def begin(self, exchange: Exchange) -> bool:
        if not self._greeted:
            self._calls[exchange] = None
            return False
        stream = _Stream(self._http2.get_next_available_stream_id(), exchange, self._receive_limit)
        self._calls[exchange] = self._streams[stream.id] = self._sending[stream.id] = stream
        self.usable = self.usable and stream.id < _LAST_STREAM
        path = (b":path", exchange.request.path.encode())
        self._http2.send_headers(stream.id, [path, *self._headers])
        # One write for many requests saves both sides system calls, but the server must not run dry meanwhile.
        self._unwritten += 1
        return self._unwritten * 4 >= len(self._calls)

    @property
    def closes_gently(self) -> bool:
        """Triton before 2.57 can crash if a plain call is cancelled just as it begins or ends."""
        return self._abandoned or any(
            stream and not exchange.request.streams for exchange, stream in self._calls.items()
        )

    def cancel(self, exchange: Exchange) -> None:
        """A stream is cancelled now. A plain call is left to end, or to go with its connection: see `closes_gently`."""
        stream = self._calls.pop(exchange)
        self.usable = False
        if stream is None:
            return
        if not exchange.request.streams and not stream.unsent:
            self._abandoned = True
        self._forget(stream, reset=exchange.request.streams)

    def _forget(self, stream: _Stream, reset: bool) -> None:
        del self._streams[stream.id]
        if self._sending.pop(stream.id, None) or reset:
            with contextlib.suppress(StreamClosedError):
                self._http2.reset_stream(stream.id, ErrorCodes.CANCEL)

    def ping(self) -> bool:
        if self._pings >= _MOST_PINGS:
            return False
        self._pings += 1
        self._http2.ping(bytes(8))
        return True

    def outgoing(self) -> Buffer:
        self._unwritten = 0
        if self._sending:
            budget = _FRAME
            for stream in list(self._sending.values()):
                budget -= self._send_some(stream, budget)
                if not budget:
                    break
        return self._http2.take_frames()

    def _send_some(self, stream: _Stream, budget: int) -> int:
        """Frame as much of a request as flow control and the budget allow, and return how many bytes that was."""
        allowed = max(min(self._http2.local_flow_control_window(stream.id), budget), 0)
        left = allowed
        while left and stream.unsent:
            chunk = stream.unsent.popleft()
            size = min(len(chunk), left, self._http2.max_outbound_frame_size)
            if size < len(chunk):
                stream.unsent.appendleft(memoryview(chunk)[size:])
                chunk = memoryview(chunk)[:size]
            self._http2.send_data(stream.id, chunk, end_stream=not stream.unsent)
            left -= size
        if not stream.unsent:
            del self._sending[stream.id]
        return allowed - left

    def buffer(self) -> memoryview:
        return self._scratch

    def received(self, count: int) -> list[Outcome]:
        data = self._scratch[:count]
        if not self._greeted and (not count or bytes(data[:5]) == b"HTTP/"):
            raise NoHandshake("the port does not answer in gRPC.")
        if not count:
            raise ConnectionResetError("the connection was cut")
        try:
            happened = self._http2.receive_data(data)
        except H2Error as error:
            raise FormatError(f"the reply is not HTTP/2 ({error}). Check the port and the scheme.") from None
        outcomes: list[Outcome] = []
        for event in happened:
            stream = self._streams.get(getattr(event, "stream_id", 0))
            if type(event) is events.DataReceived:
                self._http2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            if stream is not None:
                self._on_stream(stream, event, outcomes)
            elif type(event) is events.RemoteSettingsChanged:
                self._stream_limit = self._http2.remote_settings.max_concurrent_streams
                self._greeted = True
            elif type(event) is events.ConnectionTerminated:
                self._on_goaway(event, outcomes)
        if self._greeted and len(self._calls) > len(self._streams):
            self._begin_waiting(outcomes)
        return outcomes

    def _begin_waiting(self, outcomes: list[Outcome]) -> None:
        """Begin the calls that came before the greeting. Those that are too many go to another connection."""
        waiting = self._calls
        self._calls = {}
        for exchange in waiting:
            if self.has_room:
                self.begin(exchange)
            else:
                outcomes.append((exchange, UNPROCESSED, True))
        self.usable = self.usable and self._stream_limit > 0

    def _on_goaway(self, event: events.ConnectionTerminated, outcomes: list[Outcome]) -> None:
        self.usable = False
        for stream in [stream for stream in self._streams.values() if stream.id > event.last_stream_id]:
            self._end(stream, UNPROCESSED, outcomes)

    def _on_stream(self, stream: _Stream, event: Any, outcomes: list[Outcome]) -> None:
        kind = type(event)
        if kind is events.DataReceived:
            self._on_data(stream, event.data, outcomes)
        elif kind is events.ResponseReceived:
            stream.headers = headers = dict(event.headers)
            if b"grpc-status" not in headers and not headers.get(b"content-type", b"").startswith(b"application/grpc"):
                stream.page = Response()
        elif kind is events.TrailersReceived:
            stream.headers.update(event.headers)
        elif kind is events.StreamEnded:
            self._end(stream, _conclusion(stream), outcomes)
        elif kind is events.StreamReset:
            if event.error_code == ErrorCodes.REFUSED_STREAM and not stream.exchange.answered:
                self._end(stream, UNPROCESSED, outcomes)
            else:
                reason = getattr(event.error_code, "name", event.error_code)
                self._end(stream, UnavailableError(f"the server gave up the request ({reason})."), outcomes)

    def _on_data(self, stream: _Stream, data: bytes, outcomes: list[Outcome]) -> None:
        stream.exchange.answered = True
        self._pings = 0
        if stream.page is not None:
            stream.page.body = bytearray(stream.page.body[:8192]) + data
            return
        try:
            messages = stream.reader.feed(data)
            if not stream.exchange.request.streams and len(stream.messages) + len(messages) > 1:
                raise FormatError("the reply holds more than one message.")
        except WorkbenchError as error:
            self.cancel(stream.exchange)
            outcomes.append((stream.exchange, error, True))
            return
        if stream.exchange.request.streams:
            outcomes.extend((stream.exchange, message, False) for message in messages)
        else:
            stream.messages += messages

    def _end(self, stream: _Stream, reply: object, outcomes: list[Outcome]) -> None:
        del self._calls[stream.exchange]
        self._forget(stream, reset=False)
        outcomes.append((stream.exchange, reply, True))


def _conclusion(stream: _Stream) -> object:
    """The last outcome of a call that the server has ended."""
    code = stream.headers.get(b"grpc-status", b"")
    status = stream.headers.get(b":status", b"")
    if stream.page is not None or (status != b"200" and not code):
        page = stream.page or Response()
        page.status = int(status) if status.isdigit() else 0
        page.headers = stream.headers
        return page
    if not code.isdigit():
        return ConnectionLost("the reply ended with no gRPC status. A proxy may have cut it.")
    if int(code):
        return Status(int(code), unquote(stream.headers.get(b"grpc-message", b"")))
    if not stream.reader.between_messages:
        return FormatError("the reply is cut short inside a message.")
    if stream.exchange.request.streams:
        return END
    return stream.messages[0] if stream.messages else FormatError("the reply holds no message.")
