"""A gRPC channel that carries plain bytes, reconnects, and raises the workbench's errors."""

from __future__ import annotations

import dataclasses
import re
import time
from collections.abc import Iterator
from typing import Any

import grpc

from .. import files
from ..errors import ConnectError, ConnectionLost, DeadlineError, UnavailableError, WorkbenchError
from .address import Address
from .base import Flight
from .connection import WrongProtocol
from .http import Http
from .kserve import refusal

_LOST = re.compile(
    r"failed to connect|socket closed|connection (reset|refused)|goaway|broken pipe|(recv|send)msg|stream removed"
    r"|end of tcp stream|resolv|cancelling all calls|transport closed|connection closed",
    re.IGNORECASE,
)


class Channel:
    def __init__(self, address: Address) -> None:
        self.address = address
        self._answered = False
        self._methods: dict[str, Any] = {}
        self._channel: Any = None
        self._metadata = tuple((name.lower(), value) for name, value in address.headers.items()) or None
        pems = (address.ca_file, address.key_file or address.cert_file, address.cert_file)
        self._pems = [files.read_bytes(path) if path else None for path in pems]

    def method(self, path: str, streaming: bool = False) -> Any:
        methods = self._methods
        if path not in methods:
            channel = self._channel = self._channel or self._open()
            methods[path] = (channel.stream_stream if streaming else channel.unary_unary)(path, _registered_method=True)
        return methods[path]

    def _open(self) -> Any:
        address = self.address
        options = {
            "grpc.max_send_message_length": -1,
            "grpc.max_receive_message_length": -1,
            "grpc.use_local_subchannel_pool": 1,  # a new channel must not inherit another's reconnect delay
            "grpc.enable_retries": 0,
            "grpc.enable_channelz": 0,
            "grpc.enable_http_proxy": 0,
            # Large tensors in few frames, with no round trips to widen the window.
            "grpc.http2.max_frame_size": 2**22,
            "grpc.http2.lookahead_bytes": 2**24,
            "grpc.http2.bdp_probe": 0,
            **dict(address.channel_options),
        }
        compression = {"gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}.get(
            address.compression or ""
        )
        target = f"dns:///{address.authority}"
        if address.tls:
            return grpc.secure_channel(
                target, grpc.ssl_channel_credentials(*self._pems), list(options.items()), compression
            )
        return grpc.insecure_channel(target, list(options.items()), compression)

    def call(self, path: str, request: bytes, timeout: float, repeatable: bool = True) -> bytes:
        deadline = time.monotonic() + timeout
        try:
            try:
                reply = self.method(path)(request, timeout, self._metadata)
            except grpc.RpcError as error:
                if not (repeatable and self._answered and self._lost(error)):
                    raise
                reply = self.method(path)(request, deadline - time.monotonic(), self._metadata)
        except grpc.RpcError as error:
            raise self.explain(error, timeout) from None
        self._answered = True
        return reply

    def stream(self, path: str, request: bytes, timeout: float) -> Iterator[bytes]:
        replies = self.method(path, streaming=True)(iter([request]), timeout, self._metadata)
        try:
            yield from replies
        except grpc.RpcError as error:
            raise self.explain(error, timeout) from None
        finally:
            replies.cancel()

    def _lost(self, error: Any) -> bool:
        """Whether the connection is gone. The next call then opens a new one at once."""
        lost = error.code() == grpc.StatusCode.UNAVAILABLE and bool(_LOST.search(error.details() or ""))
        if lost:
            self._channel, self._methods = None, {}  # calls in other threads keep the old one until they end
        return lost

    def explain(self, error: Any, timeout: float) -> WorkbenchError:
        url, code, details = self.address.url, error.code().name, self.address.redact(error.details() or "")
        if code == "DEADLINE_EXCEEDED":
            return DeadlineError(f"{url} gave no answer within {timeout:g} s. If it needs longer, raise timeout=.")
        if code in ("UNAUTHENTICATED", "PERMISSION_DENIED"):
            return ConnectError(f"{url} denies access: {details}. Check token= or headers=.")
        if code == "UNIMPLEMENTED" and "decoupled" not in details:
            return ConnectError(f"{url} does not offer this call ({details or code}). Check the port and the scheme.")
        if not self._lost(error):
            if code == "CANCELLED" and self.address.scheme != "mindspore":
                return UnavailableError(f"{url} cancelled the request ({details or 'no reason given'}).")
            return refusal(
                details or f"the server failed the request ({code}) and gave no reason", code == "UNAVAILABLE"
            )
        if re.search(r"ssl|tls|certificate|handshake fail|peer name", details, re.IGNORECASE):
            return ConnectError(
                f"TLS with {url} failed ({details}). Check ca_file=; if the port has no TLS, use grpc://."
            )
        if not self._answered and not re.search(r"refused|resolv", details, re.IGNORECASE):
            if self._speaks_http():
                return WrongProtocol(f"{url}: this port speaks HTTP, not gRPC. Use http://, or the server's gRPC port.")
            details += "; a TLS port needs grpcs://, and may want a client certificate"
        return ConnectionLost(f"{url}: {details}. Is the server running there?")

    def _speaks_http(self) -> bool:
        probe = Http(dataclasses.replace(self.address, scheme="https" if self.address.tls else "http", headers={}))
        try:
            return "live" in probe.ask("ServerLive", timeout=2)
        except WorkbenchError:
            return False
        finally:
            probe.close()

    def close(self) -> None:
        channel, self._channel, self._methods = self._channel, None, {}
        if channel is not None:
            channel.close()


class ChannelFlight(Flight):
    """Calls of one method, as gRPC futures. A prepared request starts with its bytes."""

    def __init__(self, channel: Channel, path: str, timeout: float) -> None:
        super().__init__()
        self._channel, self._path, self._timeout = channel, path, timeout
        self._futures: dict[Any, Any] = {}

    def start(self, prepared: Any, token: Any) -> None:
        future = self._channel.method(self._path).future(prepared[0], self._timeout, self._channel._metadata)
        self.pending += 1
        self._futures[future] = token
        future.add_done_callback(self._land)

    def _land(self, future: Any) -> None:
        now = time.perf_counter()
        try:
            raw = future.result()
        except grpc.RpcError as error:
            raw = self._channel.explain(error, self._timeout)
        except grpc.FutureCancelledError:
            return
        self._landed.put((self._futures.pop(future), now, raw))

    def close(self) -> None:
        for future in list(self._futures):
            future.cancel()
