"""Triton over gRPC. Tensors bypass protobuf, which would copy each of them twice."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from ..errors import FormatError
from ..tensors import Buffer
from .address import Address
from .channel import Channel
from .kserve import Head, KServe, Layout, request_fields
from .refusals import from_message
from .seam import Call, Dispatcher
from .session import Request

_SERVICE = "/inference.GRPCInferenceService/"
_INFER, _STREAM = _SERVICE + "ModelInfer", _SERVICE + "ModelStreamInfer"
_RAW_INPUT, _RAW_OUTPUT = b"\x3a", 0x32  # the tags of raw_input_contents and raw_output_contents
_PARAMETER = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param", bytes: "bytes_param"}


def _typed(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: {"uint64_param" if type(value) is int and value >= 2**63 else _PARAMETER[type(value)]: value}
        for key, value in parameters.items()
    }


def _parse(message: Any, raw: Buffer) -> Any:
    try:
        return message.FromString(bytes(raw))
    except DecodeError:
        raise FormatError(f"the reply is not a valid {message.DESCRIPTOR.name}.") from None


def _has_unknown_fields(message: Any) -> bool:
    size = message.ByteSize()
    message.DiscardUnknownFields()
    return bool(message.ByteSize() != size)


@lru_cache(maxsize=512)
def _raw_input_tag(size: int) -> bytes:
    groups = [size >> shift & 0x7F for shift in range(0, max(size.bit_length(), 1), 7)]
    return _RAW_INPUT + bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


class Grpc(KServe):
    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self._channel = Channel(address)

    def ask(self, method: str, timeout: float | None = None, **fields: Any) -> dict[str, Any]:
        if "parameters" in fields:
            fields["parameters"] = _typed(fields["parameters"])
        request = getattr(service_pb2, method + "Request")(**fields).SerializeToString()
        raw = self._channel.send(self._channel.request(_SERVICE + method, [request]), timeout or self.timeout)
        message = _parse(getattr(service_pb2, method + "Response"), raw)
        answer = MessageToDict(message, preserving_proto_field_name=True)
        if method == "ModelConfig" and _has_unknown_fields(message):
            answer["unknown_fields"] = True  # the JSON form leaves them out
        return answer

    def header(self, call: Call, layout: Layout) -> bytes:
        fields = request_fields(call, layout)
        for holder in (fields, *fields["inputs"], *fields["outputs"]):
            holder["parameters"] = _typed(holder["parameters"])
        return service_pb2.ModelInferRequest(
            model_name=call.model, model_version=call.version, **fields
        ).SerializeToString()

    def frame(self, call: Call, header: bytes, payloads: list[Buffer]) -> Request:
        parts: list[Buffer] = [header]
        for payload in payloads:
            parts += _raw_input_tag(len(payload)), payload
        return self._channel.request(_STREAM if call.streams else _INFER, parts, call.repeatable, call.streams)

    def unpack(self, raw: Buffer, call: Call) -> tuple[Head, Sequence[Buffer]]:
        if not call.streams:
            return _split(raw)
        message = _parse(service_pb2.ModelStreamInferResponse, raw)
        if message.error_message:
            raise from_message(self.address.redact(message.error_message))
        return _head(message.infer_response), list(message.infer_response.raw_output_contents)

    def dispatcher(self, timeout: float) -> Dispatcher[Request]:
        return self._channel.dispatcher(timeout)

    def close(self) -> None:
        self._channel.close()


def _split(raw: Buffer) -> tuple[Head, Sequence[Buffer]]:
    """Step over the message's top-level fields to set the tensors aside; protobuf parses the rest."""
    view, rest, buffers, at = memoryview(raw), b"", [], 0
    start = 0  # of the fields since the last tensor
    try:
        while at < len(raw):
            field, tag, size, shift = at, raw[at], 0, 0
            if tag & 0x87 != 2:  # a field that Triton's replies do not have today
                message = _parse(service_pb2.ModelInferResponse, raw)
                return _head(message), list(message.raw_output_contents)
            while raw[at := at + 1] & 0x80 and shift < 35:
                size |= (raw[at] & 0x7F) << shift
                shift += 7
            size |= raw[at] << shift
            at += 1 + size
            if tag == _RAW_OUTPUT:
                rest += raw[start:field]
                buffers.append(view[at - size : at])
                start = at
        if at > len(raw):
            raise IndexError
    except IndexError:
        raise FormatError(f"the reply is cut short after {len(raw)} bytes.") from None
    rest += raw[start:]
    return (_cached_head if len(rest) < 2048 else _cached_head.__wrapped__)(rest), buffers


def _head(message: Any) -> Head:
    outputs = tuple((output.name, output.datatype, tuple(output.shape)) for output in message.outputs)
    parameters = {key: value for key, holder in message.parameters.items() for _, value in holder.ListFields()}
    return Head(outputs, message.id, message.model_version, parameters).checked()


@lru_cache(maxsize=512)
def _cached_head(raw: bytes) -> Head:
    return _head(_parse(service_pb2.ModelInferResponse, raw))
