"""Triton over HTTP(S), with binary tensors."""

from __future__ import annotations

import base64
import json
import re
import select
import selectors
import socket
import ssl
import time
import weakref
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote

from .. import files, tensors
from ..errors import (
    ConnectError,
    ConnectionLost,
    DeadlineError,
    FormatError,
    ModelError,
    UnavailableError,
    WorkbenchError,
)
from ..tensors import Buffer
from .address import Address
from .base import Call, Flight, Landed
from .connection import WOULD_BLOCK, Connection, Response
from .kserve import Head, KServe, Layout, refusal, request_fields

_ROUTES = {
    "ServerLive": "GET health/live",
    "ServerReady": "GET health/ready",
    "ModelReady": "GET models/{name}/ready",
    "ServerMetadata": "GET ",
    "ModelMetadata": "GET models/{name}",
    "ModelConfig": "GET models/{name}/config",
    "ModelStatistics": "GET models/{name}/stats",
    "RepositoryIndex": "POST repository/index",
    "RepositoryModelLoad": "POST repository/models/{name}/load",
    "RepositoryModelUnload": "POST repository/models/{name}/unload",
    "SystemSharedMemoryStatus": "GET systemsharedmemory/status",
    "SystemSharedMemoryRegister": "POST systemsharedmemory/region/{name}/register",
    "SystemSharedMemoryUnregister": "POST systemsharedmemory/region/{name}/unregister",
}
_WRAPPED = {"ModelConfig": "config", "RepositoryIndex": "models", "SystemSharedMemoryStatus": "regions"}


class Request(NamedTuple):
    chunks: Sequence[Buffer]
    repeatable: bool


class Http(KServe):
    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self._idle: list[Connection] = []
        weakref.finalize(self, _close_all, self._idle)
        host = address.authority.removesuffix(":443" if address.tls else ":80")
        headers = {"host": host, "content-type": "application/octet-stream"}
        headers |= {"accept-encoding": address.compression} if address.compression else {}
        headers |= {name.lower(): value for name, value in address.headers.items()}
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self.tls: ssl.SSLContext | None = None
        if address.tls:
            with files.os_errors("use the certificates", address.cert_file or address.ca_file or ""):
                self.tls = ssl.create_default_context(cafile=address.ca_file)
                if address.cert_file:
                    self.tls.load_cert_chain(address.cert_file, address.key_file, password="")

    def _start(self, route: str, name: str = "", version: str = "") -> str:
        verb, _, path = route.partition(" ")
        path = path.format(name=quote(name, safe="") + (f"/versions/{version}" if version else "")).replace("//", "/")
        return f"{verb} {self.address.base}/{f'v2/{path}'.rstrip('/')} HTTP/1.1\r\n{self._headers}"

    def ask(self, method: str, timeout: float | None = None, **fields: Any) -> dict[str, Any]:
        name = fields.pop("name", "") or fields.pop("model_name", "")
        start = self._start(_ROUTES[method], name, fields.pop("version", ""))
        body = json.dumps(fields, default=lambda raw: base64.b64encode(raw).decode()).encode() if fields else b""
        request = Request([f"{start}content-length: {len(body)}\r\n\r\n".encode() + body], True)
        response = self._exchange(request, timeout or self.timeout)
        if method.endswith(("Live", "Ready")):
            refused = response.status == 400 and bytes(response.body[:1]) in (b"", b"{")  # and not a proxy's page
            if refused or (response.status == 200 and not response.body):
                return {"live" if method == "ServerLive" else "ready": not refused}
        try:
            answer = json.loads(bytes(self.accept(response).body) or b"{}")
        except ValueError as error:
            if isinstance(error, WorkbenchError):
                raise
            raise FormatError(f"{self.url} does not answer like Triton: {self._page(response)}") from None
        answer = {_WRAPPED[method]: answer} if method in _WRAPPED else answer
        if not isinstance(answer, dict):
            raise FormatError(f"{self.url} does not answer like Triton: {self._page(response)}")
        return answer

    def header(self, call: Call, layout: Layout) -> tuple[bytes, bytes]:
        fields = request_fields(call, layout)
        for tensor, (*_, size) in zip(fields["inputs"], layout, strict=True):
            tensor["parameters"] = tensor["parameters"] or {"binary_data_size": size}
        for tensor in fields["outputs"]:
            if "shared_memory_region" not in tensor["parameters"]:
                tensor["parameters"]["binary_data"] = True
        if not call.outputs:
            fields["parameters"]["binary_data_output"] = True
        text = json.dumps({key: value for key, value in fields.items() if value}, separators=(",", ":")).encode()
        start = self._start("POST models/{name}/infer", call.model, call.version)
        start += f"content-encoding: {self.address.compression}\r\n" if self.address.compression else ""
        return f"{start}inference-header-content-length: {len(text)}\r\ncontent-length: ".encode(), text

    def frame(self, call: Call, header: tuple[bytes, bytes], payloads: list[Buffer]) -> Request:
        body = [header[1], *payloads]
        if self.address.compression:
            packer = zlib.compressobj(1, wbits=31 if self.address.compression == "gzip" else 15)
            body = [*map(packer.compress, body), packer.flush()]
        size = sum(map(len, body))
        start = b"%b%d\r\n\r\n" % (header[0], size)
        chunks = [b"".join([start, *body])] if size < 2**16 else [start + body[0], *filter(len, body[1:])]
        return Request(chunks, call.repeatable)

    def send(self, prepared: Request, timeout: float) -> Response:
        return self.accept(self._exchange(prepared, timeout))

    def _exchange(self, request: Request, timeout: float) -> Response:
        deadline, fresh = time.monotonic() + timeout, False
        while True:
            connection = self.take(request, timeout, fresh)
            try:
                while True:
                    connection.sock.settimeout(max(deadline - time.monotonic(), 1e-6))
                    if connection.unsent:
                        connection.write()
                    elif connection.read():
                        break
                    elif time.monotonic() > deadline:
                        raise TimeoutError
            except BaseException as error:
                connection.close()
                if not (fresh := was_stale(connection, request, error)):
                    raise self.explain(error, timeout) from None
            else:
                return self.release(connection)

    def take(self, request: Request, timeout: float, fresh: bool = False) -> Connection:
        """An idle connection or a new one, with the request ready to go."""
        while not fresh:
            try:
                connection = self._idle.pop()
            except IndexError:
                break
            if request.repeatable or connection.alive():  # what can be sent twice needs no look first
                connection.begin(request.chunks)
                return connection
            connection.close()
        try:
            sock = socket.create_connection((self.address.host, self.address.port), timeout)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection = Connection(self.tls.wrap_socket(sock, server_hostname=self.address.host) if self.tls else sock)
        except OSError as error:
            raise self.explain(error, timeout) from None
        connection.begin(request.chunks)
        return connection

    def release(self, connection: Connection) -> Response:
        response, connection.response, connection.used = connection.response, None, True  # type: ignore[assignment]
        if response.keep_alive and not connection.unsent:
            self._idle.append(connection)
        else:
            connection.close()
        return response

    def explain(self, error: BaseException, timeout: float) -> BaseException:
        if isinstance(error, WorkbenchError):
            return error.about(self.url)
        if isinstance(error, TimeoutError):
            return DeadlineError(f"{self.url} gave no answer within {timeout:g} s. If it needs longer, raise timeout=.")
        if isinstance(error, ssl.SSLCertVerificationError):
            return ConnectError(
                f"the certificate of {self.url} is not trusted ({error.verify_message}). Check ca_file=."
            )
        if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError):
            fix = (
                "If the port has no TLS, use http://; if it wants a client certificate, pass cert_file= and key_file=."
            )
            return ConnectError(f"TLS with {self.url} failed ({error.reason}). {fix}")
        if isinstance(error, OSError):
            plain = " If the port has no TLS, use http://." * isinstance(error, ssl.SSLError)
            return ConnectionLost(f"{self.url}: {error.strerror or error}. Is the server running there?{plain}")
        return error

    def accept(self, response: Response) -> Response:
        """The reply, unpacked if it is compressed, or the error that it stands for."""
        if response.headers.get(b"content-encoding", b"identity") != b"identity":
            unpacker = zlib.decompressobj(wbits=47)
            try:
                response.body = bytearray(unpacker.decompress(response.body, tensors.MAX_BYTES))
            except zlib.error as error:
                raise FormatError(f"the compressed reply is damaged ({error}).") from None
            if not unpacker.eof:
                raise FormatError("the compressed reply is cut short, or past the limit of 2 GiB.")
        status = response.status
        if status == 200:
            return response
        passing = status in (408, 429, 502, 503, 504)
        if status in (401, 403):
            raise ConnectError(f"{self.url} denies access: {self._page(response)} Check token= or headers=.")
        try:
            message = str(json.loads(bytes(response.body))["error"])
        except (ValueError, LookupError, TypeError):
            kind = UnavailableError if passing else ModelError if status in (413, 500) else ConnectError
            moved = response.headers.get(b"location", b"").decode(errors="replace").partition("?")[0]
            fix = f" It points to {self.address.redact(moved)}." if moved else " Check the base path." * (status == 404)
            raise kind(f"{self.url} answered {self._page(response)}{fix}") from None
        raise refusal(self.address.redact(message + " (check the URL's base path)" * (message == "Not Found")), passing)

    def _page(self, response: Response) -> str:
        text = self.address.redact(bytes(response.body[:8192]).decode(errors="replace"))
        return f"HTTP {response.status} ({' '.join(re.sub(r'<[^<>]*>', ' ', text).split())[:200] or 'no text'})."

    def unpack(self, raw: Response) -> tuple[Head, Sequence[Buffer]]:
        body = memoryview(raw.body)
        try:
            end = raw.json_length
            head, parts = (_cached_head if end < 2048 else _head)(bytes(body[:end]))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            reason = str(error) if isinstance(error, WorkbenchError) else self._page(raw)
            raise FormatError(f"the reply is not an inference result: {reason}") from None
        buffers: list[Buffer] = []
        for part in parts:
            if isinstance(part, int):
                start, end = end, end + part
                buffers.append(body[start:end])
            else:
                buffers.append(part)
        if end != len(body):
            raise FormatError(f"the reply is damaged: {end} bytes expected, {len(body)} received.")
        return head, buffers

    def flight(self, timeout: float) -> Flight:
        return _Flight(self, timeout)

    def close(self) -> None:
        _close_all(self._idle)


def _close_all(connections: list[Connection]) -> None:
    while connections:
        connections.pop().close()


def was_stale(connection: Connection, request: Request, error: BaseException) -> bool:
    """Whether a kept connection had been dropped by the other side, and the request may go again."""
    dropped = isinstance(error, ConnectionResetError | ConnectionAbortedError | ssl.SSLEOFError)
    return dropped and connection.used and request.repeatable and not connection.received


def _head(text: bytes) -> tuple[Head, list[int | bytes]]:
    """A reply's header and, for each output, its byte size or, if it came as JSON, its bytes."""
    fields = json.loads(text)
    outputs, parts = fields.get("outputs", []), list[int | bytes]()
    described = tuple((output["name"], output["datatype"], tuple(output["shape"])) for output in outputs)
    head = Head(
        described, fields.get("id", ""), fields.get("model_version", ""), fields.get("parameters", {})
    ).checked()
    for output in outputs:
        size = output.get("parameters", {}).get("binary_data_size", 0)
        if type(size) is not int or size < 0:
            raise FormatError(f"output {output['name']!r} states a size of {size!r}.")
        parts.append(tensors.encode(output["data"], output["datatype"]) if output.get("data") else size)
    return head, parts


_cached_head = lru_cache(maxsize=512)(_head)


class _Flight(Flight):
    """Non-blocking connections under one selector: no thread, and no more system calls than a request needs."""

    def __init__(self, http: Http, timeout: float) -> None:
        super().__init__()
        self._http, self._timeout = http, timeout
        self._selector = selectors.DefaultSelector()
        self._free: list[Connection] = []
        self._busy: dict[Connection, tuple[Request, Any, float]] = {}  # oldest first
        self._done: list[Landed] = []

    def start(self, prepared: Request, token: Any) -> None:
        self.pending += 1
        self._launch(prepared, token, time.perf_counter() + self._timeout)

    def _launch(self, request: Request, token: Any, deadline: float, fresh: bool = False) -> None:
        if self._free and not fresh:
            connection = self._free.pop()
            connection.begin(request.chunks)
        else:
            try:
                connection = self._http.take(request, self._timeout, fresh)
            except WorkbenchError as error:
                self._done.append((token, time.perf_counter(), error))
                return
            connection.sock.setblocking(False)
            self._selector.register(connection.sock, selectors.EVENT_READ, connection)
        self._busy[connection] = request, token, deadline
        self._advance(connection, selectors.EVENT_WRITE, False)

    def _advance(self, connection: Connection, events: int, watching_writes: bool) -> None:
        try:
            try:
                if events & selectors.EVENT_READ:
                    while not connection.read():
                        pass
                    return self._land(connection, watching_writes)
            except WOULD_BLOCK:
                pass
            try:
                while connection.unsent:
                    connection.write()
            except WOULD_BLOCK:
                pass
            if bool(connection.unsent) != watching_writes:
                mask = selectors.EVENT_READ | selectors.EVENT_WRITE * (not watching_writes)
                self._selector.modify(connection.sock, mask, connection)
        except (OSError, WorkbenchError) as error:
            self._fail(connection, error)

    def _land(self, connection: Connection, watching_writes: bool) -> None:
        now, response, token = time.perf_counter(), connection.response, self._busy.pop(connection)[1]
        connection.used = True
        if response.keep_alive and not watching_writes:
            self._free.append(connection)
        else:
            self._drop(connection)
        try:
            self._done.append((token, now, self._http.accept(response)))
        except WorkbenchError as error:
            self._done.append((token, now, error))

    def _fail(self, connection: Connection, error: BaseException) -> None:
        request, token, deadline = self._busy.pop(connection)
        self._drop(connection)
        if was_stale(connection, request, error):
            self._launch(request, token, deadline, fresh=True)
        else:
            self._done.append((token, time.perf_counter(), self._http.explain(error, self._timeout)))

    def _drop(self, connection: Connection) -> None:
        self._selector.unregister(connection.sock)
        connection.close()

    def wait(self, seconds: float) -> list[Landed]:
        for key, events in self._select(0 if self._done else seconds):
            connection = key.data
            if connection in self._busy:
                self._advance(connection, events, key.events != selectors.EVENT_READ)
            elif connection in self._free and not connection.alive():
                self._free.remove(connection)
                self._drop(connection)
        while self._busy and self._busy[oldest := next(iter(self._busy))][2] < time.perf_counter():
            self._fail(oldest, TimeoutError())
        done, self._done = self._done, []
        self.pending -= len(done)
        return done

    def _select(self, seconds: float) -> list[tuple[selectors.SelectorKey, int]]:
        selector: Any = self._selector
        if not self._busy and not self._free:  # Windows cannot wait on no sockets
            time.sleep(max(seconds, 0))
            return []
        if 0 < seconds < 0.05 and hasattr(selector, "fileno") and selector.fileno() < 1024:
            # epoll rounds a wait up to a millisecond, which would make paced requests late.
            select.select([selector], [], [], seconds)
            seconds = 0
        return selector.select(seconds)

    def close(self) -> None:
        self._selector.close()
        _close_all(list(self._busy))
        for connection in self._free[:8]:
            self._http.release(connection)
        _close_all(self._free[8:])
