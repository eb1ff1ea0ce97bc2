"""KServe v2 over HTTP(S): binary tensors, JSON for a server that lacks those, and Triton's streams."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from .. import tensors
from ..errors import FormatError, InputError, WorkbenchError
from ..tensors import Buffer, json_values
from . import generate, loop, messages, refusals
from .address import Address
from .http1 import Http1Session, Response
from .kserve import LONGEST_CACHED_HEAD, Head, KServe, Layout, assemble, request_fields
from .pool import Pool
from .seam import Arrays, Call, Dispatcher, Reply, only_reply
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
    "TraceSetting": "GET models/{name}/trace/setting",
    "TraceSettingUpdate": "POST models/{name}/trace/setting",
    "SystemSharedMemoryStatus": "GET systemsharedmemory/status",
    "SystemSharedMemoryRegister": "POST systemsharedmemory/region/{name}/register",
    "SystemSharedMemoryUnregister": "POST systemsharedmemory/region/{name}/unregister",
}
_WRAPPED = {"ModelConfig": "config", "RepositoryIndex": "models", "SystemSharedMemoryStatus": "regions"}
_BINARY = {"content-type": "application/octet-stream"}
_JSON = {"content-type": "application/json"}
_STREAM = _JSON | {"accept": "text/event-stream", "accept-encoding": "identity"}  # compression would hold replies back


class Http(KServe[tuple[bytes, bytes], Response]):
    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self._pool = Pool(address, Http1Session, tls_context(address, "http/1.1"))
        host = address.authority.removesuffix(":443" if address.tls else ":80")
        self._headers = {"host": host}
        if address.compression:
            self._headers["accept-encoding"] = address.compression
        self._own_headers = {name.lower(): value for name, value in address.headers.items()}

    def _start(self, route: str, name: str = "", version: str = "", content: Mapping[str, str] = _BINARY) -> str:
        """The request line, and the headers that every request has."""
        verb, _, template = route.partition(" ")
        model = quote(name, safe="")
        if version:
            model += f"/versions/{quote(version, safe='')}"
        path = f"v2/{template.format(name=model)}".replace("//", "/").rstrip("/")
        headers = {**self._headers, **content, **self._own_headers}
        lines = "".join(f"{key}: {value}\r\n" for key, value in headers.items())
        return f"{verb} {self.address.base}/{path} HTTP/1.1\r\n{lines}"

    def ask(self, method: str, timeout: float | None = None, **fields: Any) -> dict[str, Any]:
        name = fields.pop("name", "") or fields.pop("model_name", "")
        if method == "TraceSetting":
            fields = _trace_fields(fields["settings"])
            method = "TraceSettingUpdate" if fields else method  # even an empty update would start a new trace file
        is_index = method == "RepositoryIndex"  # MLServer refuses that call unless it has a JSON body
        start = self._start(_ROUTES[method], name, fields.pop("version", ""), _JSON if is_index else _BINARY)
        body = json.dumps(fields, default=lambda raw: base64.b64encode(raw).decode()).encode()
        if not fields and not is_index:
            body = b""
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

    def prepare(self, call: Call, arrays: Arrays, datatypes: Mapping[str, str]) -> Request:
        if call.streams:  # Triton takes no compressed request on this route
            start = self._start("POST models/{name}/generate_stream", call.model, call.version, _STREAM)
            body = generate.request_body(call, arrays)
        elif call.as_json:
            start = self._start("POST models/{name}/infer", call.model, call.version, _JSON)
            body = _json_body(call, arrays, datatypes)
            if self.address.compression:
                start += f"content-encoding: {self.address.compression}\r\n"
                body = b"".join(messages.compress([body], self.address.compression))
        else:
            return super().prepare(call, arrays, datatypes)
        tensors.check_size(len(body))
        whole = f"{start}content-length: {len(body)}\r\n\r\n".encode() + body
        return Request([whole], call.repeatable, streams=call.streams)

    def decode(self, raw: Response | bytes, call: Call) -> Reply:
        if isinstance(raw, bytes):
            return generate.decode(self.address, raw, call)
        return assemble(*self.unpack(raw, call))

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

    def _accept_any(self, reply: Response | bytes | WorkbenchError) -> Response | bytes:
        """A stream's event comes as its data."""
        if isinstance(reply, Response):
            return self.accept(reply)
        if isinstance(reply, WorkbenchError):
            raise reply.about(self.url)
        return reply

    def _page(self, response: Response) -> str:
        return refusals.page(self.address, response)

    def unpack(self, raw: Response, call: Call) -> tuple[Head, Sequence[Buffer]]:
        body = memoryview(raw.body)
        try:
            end = raw.json_length
            read_head = _cached_head if end < LONGEST_CACHED_HEAD else _head
            head, parts = read_head(bytes(body[:end]))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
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
        return loop.Loop(self._pool, self._accept_any, timeout)

    def close(self) -> None:
        self._pool.close()


def _trace_fields(settings: Mapping[str, list[str]]) -> dict[str, object]:
    """Only the level is a list here, and null clears a setting."""
    fields: dict[str, object] = dict.fromkeys(settings)
    for key, values in settings.items():
        if values:
            fields[key] = values if key == "trace_level" else values[0]
    return fields


def _json_body(call: Call, arrays: Arrays, datatypes: Mapping[str, str]) -> bytes:
    layout = tuple((name, datatypes[name], array.shape, 0) for name, array in arrays.items())
    fields = request_fields(call, layout)
    for tensor in (*fields["inputs"], *fields["outputs"]):
        del tensor["parameters"]  # those are all for Triton's extensions
    for tensor in fields["inputs"]:
        try:
            tensor["data"] = json_values.to_values(arrays[tensor["name"]], tensor["datatype"])
        except InputError as error:
            raise error.about(f"input {tensor['name']!r}") from None
    return json_values.dumps({key: value for key, value in fields.items() if value})


def _json_output(output: Mapping[str, Any]) -> bytes:
    try:
        return bytes(tensors.to_wire(json_values.from_values(output["data"], output["datatype"]), output["datatype"]))
    except WorkbenchError as error:
        raise error.about(f"output {output['name']!r}") from None


def _head(text: bytes) -> tuple[Head, list[int | bytes]]:
    """A reply's header and, for each output, its byte size or, if it came as JSON, its bytes."""
    fields = json_values.loads(text)
    outputs = fields.get("outputs", [])
    described = tuple((output["name"], output["datatype"], tuple(output["shape"])) for output in outputs)
    parameters = {key: value for key, value in (fields.get("parameters") or {}).items() if value is not None}
    head = Head(described, fields.get("id") or "", str(fields.get("model_version") or ""), parameters)
    head.check()
    parts: list[int | bytes] = []
    for output in outputs:
        size = (output.get("parameters") or {}).get("binary_data_size", 0)
        if type(size) is not int or size < 0:
            raise FormatError(f"output {output['name']!r} states a size of {size!r}.")
        parts.append(size if output.get("data") in (None, []) else _json_output(output))
    return head, parts


_cached_head = lru_cache(maxsize=512)(_head)
