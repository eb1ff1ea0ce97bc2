"""Triton over HTTP(S), with binary tensors."""

from __future__ import annotations

import base64
import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from .. import tensors
from ..errors import FormatError, InputError, WorkbenchError
from ..tensors import Buffer
from . import loop, messages, refusals
from .address import Address
from .http1 import Http1Session, Response
from .kserve import LONGEST_CACHED_HEAD, Head, KServe, Layout, request_fields
from .pool import Pool
from .seam import Call, Dispatcher, only_reply
from .session import Request
from .sockets import tls_context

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


class Http(KServe[tuple[bytes, bytes], Response]):
    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self._pool = Pool(address, Http1Session, tls_context(address, "http/1.1"))
        host = address.authority.removesuffix(":443" if address.tls else ":80")
        headers = {"host": host, "content-type": "application/octet-stream"}
        if address.compression:
            headers["accept-encoding"] = address.compression
        headers |= {name.lower(): value for name, value in address.headers.items()}
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items())

    def _start(self, route: str, name: str = "", version: str = "") -> str:
        """The request line, and the headers that every request has."""
        verb, _, template = route.partition(" ")
        model = quote(name, safe="")
        if version:
            model += f"/versions/{version}"
        path = f"v2/{template.format(name=model)}".replace("//", "/").rstrip("/")
        return f"{verb} {self.address.base}/{path} HTTP/1.1\r\n{self._headers}"

    def ask(self, method: str, timeout: float | None = None, **fields: Any) -> dict[str, Any]:
        name = fields.pop("name", "") or fields.pop("model_name", "")
        start = self._start(_ROUTES[method], name, fields.pop("version", ""))
        body = json.dumps(fields, default=lambda raw: base64.b64encode(raw).decode()).encode() if fields else b""
        request = Request([f"{start}content-length: {len(body)}\r\n\r\n".encode() + body], True)
        response = only_reply(loop.Loop(self._pool, lambda response: response, timeout or self.timeout), request)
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
        if call.streams:
            raise InputError("Triton streams only over gRPC. Connect to its gRPC port: wb.connect('grpc://host:8001').")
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
        if self.address.compression:
            start += f"content-encoding: {self.address.compression}\r\n"
        return f"{start}inference-header-content-length: {len(text)}\r\ncontent-length: ".encode(), text

    def frame(self, call: Call, header: tuple[bytes, bytes], payloads: list[Buffer]) -> Request:
        http_headers, json_header = header
        body = [json_header, *payloads]
        if self.address.compression:
            body = messages.compress(body, self.address.compression)
        size = sum(map(len, body))
        start = b"%b%d\r\n\r\n" % (http_headers, size)
        if size < messages.SMALL:
            return Request([b"".join([start, *body])], call.repeatable)
        return Request([start + body[0], *filter(len, body[1:])], call.repeatable)

    def accept(self, response: Response) -> Response:
        """The reply, unpacked if it is compressed, or the error that it stands for."""
        if response.headers.get(b"content-encoding", b"identity") != b"identity":
            response.body = messages.decompress(response.body)
        if response.status != 200:
            raise refusals.from_response(self.address, response)
        return response

    def _page(self, response: Response) -> str:
        return refusals.page(self.address, response)

    def unpack(self, raw: Response, call: Call) -> tuple[Head, Sequence[Buffer]]:
        body = memoryview(raw.body)
        try:
            end = raw.json_length
            read_head = _cached_head if end < LONGEST_CACHED_HEAD else _head
            head, parts = read_head(bytes(body[:end]))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            reason = str(error) if isinstance(error, WorkbenchError) else self._page(raw)
            raise FormatError(f"the reply is not an inference result: {reason}") from None
        buffers: list[Buffer] = []
        for part in parts:
            if isinstance(part, int):
                start = end
                end = end + part
                buffers.append(body[start:end])
            else:
                buffers.append(part)
        if end != len(body):
            raise FormatError(f"the reply is damaged: {end} bytes expected, {len(body)} received.")
        return head, buffers

    def dispatcher(self, timeout: float) -> Dispatcher[Request]:
        return loop.Loop(self._pool, self.accept, timeout)

    def close(self) -> None:
        self._pool.close()


def _head(text: bytes) -> tuple[Head, list[int | bytes]]:
    """A reply's header and, for each output, its byte size or, if it came as JSON, its bytes."""
    fields = json.loads(text)
    outputs = fields.get("outputs", [])
    described = tuple((output["name"], output["datatype"], tuple(output["shape"])) for output in outputs)
    head = Head(described, fields.get("id", ""), fields.get("model_version", ""), fields.get("parameters", {}))
    head.check()
    parts: list[int | bytes] = []
    for output in outputs:
        size = output.get("parameters", {}).get("binary_data_size", 0)
        if type(size) is not int or size < 0:
            raise FormatError(f"output {output['name']!r} states a size of {size!r}.")
        parts.append(tensors.encode(output["data"], output["datatype"]) if output.get("data") else size)
    return head, parts


_cached_head = lru_cache(maxsize=512)(_head)
