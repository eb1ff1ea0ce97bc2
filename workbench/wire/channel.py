"""gRPC calls to one server, as plain bytes: their headers, their options and their errors."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ..errors import InputError, NoHandshake, WorkbenchError, WorkbenchWarning, WrongProtocol
from ..tensors import MAX_BYTES, Buffer
from . import loop, messages, refusals
from .address import Address
from .http import Http
from .http1 import Response
from .http2 import GrpcSession, Headers, Status
from .pool import KeepAlive, Pool
from .seam import only_reply
from .session import Request
from .sockets import tls_context

_NUMBERS = (
    "grpc.max_send_message_length",
    "grpc.max_receive_message_length",
    "grpc.keepalive_time_ms",
    "grpc.keepalive_timeout_ms",
    "grpc.keepalive_permit_without_calls",
)
_NAMES = ("grpc.ssl_target_name_override", "grpc.default_authority")


def check_channel_options(given: Mapping[str, object] | Sequence[tuple[str, object]]) -> None:
    """Refuse a bad value of an option that the workbench follows, and warn of the options that it does not."""
    try:
        options = dict(given)
    except (TypeError, ValueError):
        raise InputError("channel_options takes a dict, or a list of (name, value) pairs.") from None
    for name, value in options.items():
        if name in _NUMBERS and not isinstance(value, int):
            raise InputError(f"the channel option {name} takes a whole number, got {value!r}.")
        if name in _NAMES and not (isinstance(value, str) and value.isascii() and value.isprintable()):
            raise InputError(f"the channel option {name} takes a host's name, got {value!r}.")
    others = [name for name in options if name not in _NUMBERS + _NAMES]
    if others:
        warnings.warn(
            f"the channel options {others} apply only to client.tritonclient. "
            "The workbench's own calls follow those for message sizes, keep-alive and name overrides.",
            WorkbenchWarning,
            stacklevel=4,
        )


def _size_limit(value: int) -> int:
    return MAX_BYTES if value < 0 else value


def _headers(address: Address, authority: str) -> Headers:
    own = {name.lower(): value.strip() for name, value in address.headers.items()}
    headers = {
        ":method": "POST",
        ":scheme": "https" if address.tls else "http",
        ":authority": own.pop("host", authority),
        "content-type": "application/grpc",
        "te": "trailers",
    }
    if address.compression:
        headers["grpc-encoding"] = headers["grpc-accept-encoding"] = address.compression
    return [(name.encode(), value.encode()) for name, value in (headers | own).items()]


class Channel:
    def __init__(self, address: Address) -> None:
        self.address = address
        options = dict(address.channel_options)
        self._send_limit = _size_limit(options.get("grpc.max_send_message_length", -1))
        receive_limit = _size_limit(options.get("grpc.max_receive_message_length", -1))
        server_name = options.get("grpc.ssl_target_name_override", "")
        headers = _headers(address, options.get("grpc.default_authority") or server_name or address.authority)
        keep_alive = None
        if options.get("grpc.keepalive_time_ms", 0) > 0:
            interval = options["grpc.keepalive_time_ms"]
            timeout = options.get("grpc.keepalive_timeout_ms", 20_000)
            keep_alive = KeepAlive(interval / 1000, timeout / 1000)
        new_session = partial(GrpcSession, headers, receive_limit)
        self._pool = Pool(address, new_session, tls_context(address, "h2"), server_name, keep_alive)

    def request(self, path: str, parts: Sequence[Buffer], repeatable: bool = True, streams: bool = False) -> Request:
        """A call of the method `path`, whose message is the parts joined."""
        size = sum(map(len, parts))
        if self._send_limit < min(size, MAX_BYTES):
            raise InputError(f"the request has {size} bytes, past grpc.max_send_message_length.")
        return Request(messages.frame(parts, self.address.compression), repeatable, path, streams)

    def dispatcher(self, timeout: float) -> loop.Loop:
        return loop.Loop(self._pool, self._accept, timeout)

    def send(self, request: Request, timeout: float) -> Buffer:
        try:
            reply: Buffer = only_reply(self.dispatcher(timeout), request)
        except NoHandshake as error:
            raise self._diagnose(error) from None
        return reply

    def _accept(self, reply: object) -> Any:
        if isinstance(reply, Status):
            raise refusals.from_status(self.address, *reply)
        if isinstance(reply, Response):
            raise refusals.from_response(self.address, reply)
        if isinstance(reply, WorkbenchError):
            raise reply.about(self.address.url)
        return reply

    def _diagnose(self, error: NoHandshake) -> WorkbenchError:
        """Find out whether a port that does not answer in gRPC is the server's HTTP port."""
        scheme = "https" if self.address.tls else "http"
        probe = Http(dataclasses.replace(self.address, scheme=scheme, headers={}))
        with contextlib.closing(probe), contextlib.suppress(WorkbenchError):
            if "live" in probe.ask("ServerLive", timeout=2):
                return WrongProtocol(
                    f"{self.address.url}: this port speaks HTTP, not gRPC. Use {scheme}://, or the server's gRPC port."
                )
        return NoHandshake(f"{error} Is the server running there? A TLS port needs grpcs://.")

    def close(self) -> None:
        self._pool.close()
