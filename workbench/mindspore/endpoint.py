"""MindSpore Serving's `MSService`: one model, positional tensors, no metadata."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message

from .. import tensors
from ..errors import FormatError, InputError
from ..tensors import Buffer, check_size
from ..tensors.description import Description
from ..wire.address import Address
from ..wire.channel import Channel
from ..wire.management import IndexEntry
from ..wire.seam import Arrays, Call, Dispatcher, Endpoint, Reply, Service, refuse_top_k
from ..wire.session import Request

SERVICE = "ms_serving.MSService"
# A datatype's number on the wire is its place here, counted from 1.
TYPES = ("BOOL", "INT8", "UINT8", "INT16", "UINT16", "INT32", "UINT32", "INT64", "UINT64", "FP16", "FP32", "FP64")


def _message() -> type[Message]:
    """`PredictRequest` and `PredictReply` are alike on the wire: a list of tensors in field 1."""
    field = descriptor_pb2.FieldDescriptorProto
    one, many = field.LABEL_OPTIONAL, field.LABEL_REPEATED
    file = descriptor_pb2.FileDescriptorProto(name="ms_service.proto", package="ms_serving", syntax="proto3")
    file.message_type.add(name="TensorShape").field.add(name="dims", number=1, label=many, type=field.TYPE_INT64)
    tensor = file.message_type.add(name="Tensor").field
    tensor.add(name="tensor_shape", number=1, label=one, type_name="TensorShape")
    tensor.add(name="tensor_type", number=2, label=one, type=field.TYPE_INT32)
    tensor.add(name="data", number=3, label=one, type=field.TYPE_BYTES)
    file.message_type.add(name="Tensors").field.add(name="tensors", number=1, label=many, type_name="Tensor")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("ms_serving.Tensors"))


_Tensors = _message()


def pack(arrays: Iterable[np.ndarray]) -> bytes:
    message = _Tensors()
    for index, array in enumerate(arrays):
        datatype = tensors.datatype_of(array.dtype)
        if datatype not in TYPES:
            raise InputError(f"tensor {index} is {datatype}, which MindSpore lacks. It has {', '.join(TYPES)}.")
        message.tensors.add(
            tensor_shape={"dims": array.shape}, tensor_type=TYPES.index(datatype) + 1, data=array.tobytes()
        )
    return message.SerializeToString()


def unpack(raw: Buffer) -> list[np.ndarray]:
    try:
        message = _Tensors.FromString(bytes(raw))
    except DecodeError:
        raise FormatError("the message is not a list of MSService tensors.") from None
    arrays = []
    for index, tensor in enumerate(message.tensors):
        if not 1 <= tensor.tensor_type <= len(TYPES):
            raise FormatError(f"tensor {index} has the unknown datatype {tensor.tensor_type}.")
        try:
            arrays.append(tensors.decode(tensor.data, TYPES[tensor.tensor_type - 1], tuple(tensor.tensor_shape.dims)))
        except ValueError as error:
            raise FormatError(f"tensor {index} does not match its shape: {error}") from None
    return arrays


class MindSpore(Service, Endpoint[Request]):
    """The server holds one model, so it is its own endpoint."""

    remote = True
    version = ""
    in_flight = 8
    batch_rows = None
    management = None

    def __init__(self, address: Address, config: Mapping[str, object] | None = None) -> None:
        self.address = address
        self.url = address.url
        self.timeout = address.timeout
        self._config = {"name": "model", "backend": "mindspore", **(config or {})}
        self._description = Description(self._config, ordered=True)
        self.name = self._description.name
        self._channel = Channel(address)

    def __reduce__(self) -> tuple[object, ...]:
        return MindSpore, (self.address, self._config)

    def endpoint(self, name: str, version: str = "") -> MindSpore:
        return self

    def _ping(self, timeout: float | None = None) -> None:
        self._channel.send(self._channel.request(f"/{SERVICE}/Test", []), timeout or self.timeout)

    def metadata(self, timeout: float | None = None) -> dict[str, object]:
        self._ping(timeout)
        return {"name": "MindSpore Serving"}

    def live(self) -> bool:
        self._ping()
        return True

    def ready(self, model: str | None = None) -> bool:
        return self.live()

    def index(self, timeout: float | None = None) -> list[IndexEntry]:
        self._ping(timeout)
        return [IndexEntry(name=self.name, version="", state="READY", reason="")]

    def describe(self) -> Description:
        return self._description

    def prepare(self, call: Call, arrays: Arrays, datatypes: Mapping[str, str]) -> Request:
        refuse_top_k(call, self.url)
        if call.parameters != "{}":
            raise InputError("MSService has no request parameters, priorities or sequences.")
        if list(arrays) != list(datatypes)[: len(arrays)]:
            raise InputError(
                f"MSService's inputs are positional, so only the last of {list(datatypes)} can be left out."
            )
        check_size(sum(array.nbytes for array in arrays.values()))
        return self._channel.request(f"/{SERVICE}/Predict", [pack(arrays.values())], call.repeatable, call.streams)

    def dispatcher(self, timeout: float, single: bool = False) -> Dispatcher[Request]:
        return self._channel.dispatcher(timeout)

    def decode(self, reply: Buffer, call: Call) -> Reply:
        arrays = unpack(reply)
        names = self._description.signature.outputs.names or [f"output_{index}" for index in range(len(arrays))]
        if len(names) != len(arrays):
            raise FormatError(f"the config has the outputs {names}, but the reply has {len(arrays)} tensor(s).")
        return Reply(dict(zip(names, arrays, strict=True)))

    def close(self) -> None:
        self._channel.close()


def service(address: Address, config: Mapping[str, object] | None) -> Service:
    return MindSpore(address, config)
