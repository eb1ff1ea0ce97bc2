"""Triton's inference protocol (KServe v2), apart from how HTTP and gRPC each spell it."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

from .. import tensors
from ..errors import FormatError
from ..tensors import Buffer, check_size
from ..tensors.shapes import Shape
from .address import Address
from .seam import Arrays, Call, Dispatcher, Parameters, Reply
from .session import Request

Layout = tuple[tuple[str, str, Shape, int], ...]  # each input's name, datatype, shape and byte size
Header = TypeVar("Header")  # a protocol's own form of a request's header
Raw = TypeVar("Raw")  # and of a reply that is not yet decoded

LONGEST_CACHED_HEAD = 2048  # bytes; the replies of one model mostly have the same few headers


class Head(NamedTuple):
    """All of a reply but its tensors' bytes."""

    outputs: tuple[tuple[str, str, Shape], ...]
    id: str
    version: str
    parameters: Parameters

    def check(self) -> None:
        for name, datatype, shape in self.outputs:
            sizes = all(type(size) is int and 0 <= size < 2**31 for size in shape)
            if not isinstance(name, str) or datatype not in tensors.DTYPES or not sizes or len(shape) > 32:
                raise FormatError(f"output {name!r} of the reply has the datatype {datatype!r} and the shape {shape}.")
        if len({name for name, *_ in self.outputs}) < len(self.outputs):
            raise FormatError("the reply names one output twice.")


def request_fields(call: Call, layout: Layout) -> dict[str, Any]:
    """A request's header, as both protocols structure it."""
    placed = {
        (side, name): {"shared_memory_region": region, "shared_memory_offset": offset, "shared_memory_byte_size": size}
        for side, name, region, offset, size in call.placed
    }
    ranked = {"classification": call.top_k} if call.top_k else {}
    return {
        "id": call.id,
        "parameters": json.loads(call.parameters),
        "inputs": [
            {"name": name, "datatype": datatype, "shape": shape, "parameters": placed.get(("input", name), {})}
            for name, datatype, shape, _ in layout
        ],
        "outputs": [{"name": name, "parameters": placed.get(("output", name), dict(ranked))} for name in call.outputs],
    }


class KServe(ABC, Generic[Header, Raw]):
    """The connections to one server over one protocol."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.url = address.url
        self.timeout = address.timeout
        self._header = lru_cache(maxsize=512)(self.header)

    @abstractmethod
    def ask(self, method: str, timeout: float | None = None, **fields: object) -> dict[str, Any]:
        """A management call, by its name in Triton's gRPC service. The answer is in JSON form."""

    @abstractmethod
    def header(self, call: Call, layout: Layout) -> Header:
        """All of a request but its tensors' bytes. It is kept, and used again for the same call and shapes."""

    @abstractmethod
    def frame(self, call: Call, header: Header, payloads: list[Buffer]) -> Request:
        """The request of a header and the bytes of each input."""

    @abstractmethod
    def dispatcher(self, timeout: float) -> Dispatcher[Request]: ...

    @abstractmethod
    def unpack(self, raw: Raw, call: Call) -> tuple[Head, Sequence[Buffer]]:
        """A reply's header, and the bytes of each output."""

    @abstractmethod
    def close(self) -> None: ...

    def prepare(self, call: Call, arrays: Arrays, datatypes: Mapping[str, str]) -> Request:
        layout = []
        total = 0
        for name, array in arrays.items():
            size = tensors.wire_size(array, datatypes[name])
            layout.append((name, datatypes[name], array.shape, size))
            total += size
        check_size(total)
        payloads = [] if call.placed else [tensors.to_wire(array, datatypes[name]) for name, array in arrays.items()]
        return self.frame(call, self._header(call, tuple(layout)), payloads)

    def decode(self, raw: Raw, call: Call) -> Reply:
        return assemble(*self.unpack(raw, call))


def assemble(head: Head, buffers: Sequence[Buffer]) -> Reply:
    if len(buffers) > len(head.outputs):
        raise FormatError(f"the reply describes {len(head.outputs)} output(s) but holds {len(buffers)}.")
    outputs = {}
    for index, (name, datatype, shape) in enumerate(head.outputs):
        try:
            outputs[name] = tensors.from_wire(buffers[index] if index < len(buffers) else b"", datatype, shape)
        except ValueError as error:
            raise FormatError(f"output {name!r} of the reply: {error}") from None
    return Reply(outputs, head.id, head.version, head.parameters)
