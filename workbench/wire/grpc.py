"""KServe v2 over gRPC. Tensors bypass protobuf, which would copy each of them twice."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError, Message
from tritonclient.grpc import service_pb2

from .. import tensors
from ..errors import FormatError, InputError
from ..tensors import Buffer
from .address import Address
from .channel import Channel
from .kserve import LONGEST_CACHED_HEAD, Head, KServe, Layout, request_fields
from .refusals import from_message
from .seam import Call, Dispatcher, Parameters
from .session import Request

_SERVICE = "/inference.GRPCInferenceService/"
_INFER, _STREAM = _SERVICE + "ModelInfer", _SERVICE + "ModelStreamInfer"
_RAW_INPUT, _RAW_OUTPUT = b"\x3a", 0x32  # the tags of raw_input_contents and raw_output_contents
_PARAMETER = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param", bytes: "bytes_param"}
_CONTENTS = {
    "bool_contents": "?",
    "int_contents": "i4",
    "int64_contents": "i8",
    "uint_contents": "u4",
    "uint64_contents": "u8",
    "fp32_contents": "f4",
    "fp64_contents": "f8",
}

Parsed = TypeVar("Parsed", bound=Message)


def _typed(parameters: Parameters) -> dict[str, Parameters]:
    return {
        key: {"uint64_param" if type(value) is int and value >= 2**63 else _PARAMETER[type(value)]: value}
        for key, value in parameters.items()
    }


def _parse(kind: type[Parsed], raw: Buffer) -> Parsed:
    try:
        return kind.FromString(bytes(raw))
    except DecodeError:
        raise FormatError(f"the reply is not a valid {kind.DESCRIPTOR.name}.") from None


def _has_unknown_fields(message: Message) -> bool:
    size = message.ByteSize()
    message.DiscardUnknownFields()
    return bool(message.ByteSize() != size)


@lru_cache(maxsize=512)
def _raw_input_tag(size: int) -> bytes:
    """The field's tag, and its size as a varint: 7 bits a byte, with the top bit set in all but the last."""
    groups = [size >> shift & 0x7F for shift in range(0, max(size.bit_length(), 1), 7)]
    return _RAW_INPUT + bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


class Grpc(KServe[bytes, Buffer]):
    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self._channel = Channel(address)

    def ask(self, method: str, timeout: float | None = None, **fields: Any) -> dict[str, Any]:
        if "parameters" in fields:
            fields["parameters"] = _typed(fields["parameters"])
        if method == "TraceSetting":
            fields["settings"] = {key: {"value": values} for key, values in fields["settings"].items()}
        request = getattr(service_pb2, method + "Request")(**fields).SerializeToString()
        raw = self._channel.send(self._channel.request(_SERVICE + method, [request]), timeout or self.timeout)
        message = _parse(getattr(service_pb2, method + "Response"), raw)
        answer = MessageToDict(message, preserving_proto_field_name=True)
        if method == "TraceSetting":
            return {key: setting.get("value", []) for key, setting in answer.get("settings", {}).items()}
        if method == "ServerMetadata":
            answer.setdefault("extensions", [])  # the JSON form leaves out an empty list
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
            return _split(raw, bool(call.placed))
        message = _parse(service_pb2.ModelStreamInferResponse, raw)
        if message.error_message:
            raise from_message(self.address.redact(message.error_message))
        return _whole(message.infer_response)

    def dispatcher(self, timeout: float) -> Dispatcher[Request]:
        return self._channel.dispatcher(timeout)

    def close(self) -> None:
        self._channel.close()


def _split(raw: Buffer, placed: bool) -> tuple[Head, Sequence[Buffer]]:
    """Step over the message's top-level fields to set the tensors aside; protobuf parses the rest."""
    view = memoryview(raw)
    size = len(view)
    buffers = []
    rest = b""
    rest_start = 0  # of the fields since the last tensor
    at = 0
    while at < size:
        tag = view[at]
        if tag & 0x87 != 2:  # not a one-byte tag and a size, as all fields of Triton's replies have today
            return _whole(_parse(service_pb2.ModelInferResponse, raw))
        try:
            start, end = _field_content(view, at + 1)
        except IndexError:
            break
        if tag == _RAW_OUTPUT:
            rest += view[rest_start:at]
            buffers.append(view[start:end])
            rest_start = end
        at = end
    if at != size:
        raise FormatError(f"the reply is cut short after {size} bytes.")
    if not buffers and not placed:
        return _whole(_parse(service_pb2.ModelInferResponse, raw))
    rest += view[rest_start:]
    read_head = _cached_head if len(rest) < LONGEST_CACHED_HEAD else _parsed_head
    return read_head(rest), buffers


def _whole(message: service_pb2.ModelInferResponse) -> tuple[Head, Sequence[Buffer]]:
    """A reply that protobuf has parsed. Other servers than Triton may put the values in each output's typed fields."""
    head = _head(message)
    if message.raw_output_contents or not any(output.HasField("contents") for output in message.outputs):
        return head, list(message.raw_output_contents)
    return head, [_typed_contents(output) for output in message.outputs]


def _typed_contents(output: service_pb2.ModelInferResponse.InferOutputTensor) -> Buffer:
    filled = output.contents.ListFields()
    if not filled:
        return b""
    field, values = filled[0]
    is_bytes = field.name == "bytes_contents"
    if len(filled) > 1 or (output.datatype == "BYTES" and not is_bytes):
        names = [each.name for each, _ in filled]
        raise FormatError(f"output {output.name!r} of the reply is {output.datatype}, but has its values in {names}.")
    if is_bytes:  # FP16 and BF16 have no field of their own
        return tensors.encode_bytes(list(values)) if output.datatype == "BYTES" else b"".join(values)
    try:
        array = tensors.convert(np.fromiter(values, _CONTENTS[field.name], len(values)), output.datatype)
    except InputError as error:
        raise FormatError(f"output {output.name!r} of the reply: {error}") from None
    return tensors.to_wire(array, output.datatype)


def _field_content(view: memoryview, at: int) -> tuple[int, int]:
    """The start and end of the bytes that follow the varint at `at`, which gives their number."""
    size = 0
    shift = 0
    while view[at] & 0x80 and shift < 35:
        size |= (view[at] & 0x7F) << shift
        shift += 7
        at += 1
    size |= view[at] << shift
    return at + 1, at + 1 + size


def _head(message: service_pb2.ModelInferResponse) -> Head:
    outputs = tuple((output.name, output.datatype, tuple(output.shape)) for output in message.outputs)
    parameters = {key: value for key, holder in message.parameters.items() for _, value in holder.ListFields()}
    head = Head(outputs, message.id, message.model_version, parameters)
    head.check()
    return head


def _parsed_head(raw: bytes) -> Head:
    return _head(_parse(service_pb2.ModelInferResponse, raw))


_cached_head = lru_cache(maxsize=512)(_parsed_head)
