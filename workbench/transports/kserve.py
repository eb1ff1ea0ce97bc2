"""Triton's inference protocol (KServe v2), apart from how HTTP and gRPC each spell it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from .. import tensors
from ..errors import FormatError
from ..shapes import Shape
from ..signature import check_size
from ..tensors import Buffer
from .address import Address
from .base import Arrays, Call, Reply, Transport

Layout = tuple[tuple[str, str, Shape, int], ...]  # each input's name, datatype, shape and byte size


class Head(NamedTuple):
    """All of a reply but its tensors' bytes."""

    outputs: tuple[tuple[str, str, Shape], ...]
    id: str
    version: str
    parameters: Mapping[str, Any]

    def checked(self) -> Head:
        for name, datatype, shape in self.outputs:
            sizes = all(type(size) is int and 0 <= size < 2**31 for size in shape)
            if not isinstance(name, str) or datatype not in tensors.DTYPES or not sizes or len(shape) > 32:
                raise FormatError(f"output {name!r} of the reply has the datatype {datatype!r} and the shape {shape}.")
        if len({name for name, *_ in self.outputs}) < len(self.outputs):
            raise FormatError("the reply names one output twice.")
        return self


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


class KServe(Transport):
    def __init__(self, address: Address) -> None:
        self.address, self.url, self.timeout = address, address.url, address.timeout
        self.uploads: dict[str, dict[str, Any]] = {}  # a server forgets them at the next load, so they are kept
        self._header = lru_cache(maxsize=512)(self.header)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.address,)

    def header(self, call: Call, layout: Layout) -> Any:
        raise NotImplementedError

    def frame(self, call: Call, header: Any, payloads: list[Buffer]) -> Any:
        raise NotImplementedError

    def unpack(self, raw: Any) -> tuple[Head, Sequence[Buffer]]:
        raise NotImplementedError

    def prepare(self, call: Call, arrays: Arrays, datatypes: Mapping[str, str]) -> Any:
        layout, total = [], 0
        for name, array in arrays.items():
            size = tensors.wire_size(array, datatypes[name])
            layout.append((name, datatypes[name], array.shape, size))
            total += size
        check_size(total)
        payloads = [] if call.placed else [tensors.to_wire(array, datatypes[name]) for name, array in arrays.items()]
        return self.frame(call, self._header(call, tuple(layout)), payloads)

    def decode(self, raw: Any) -> Reply:
        return assemble(*self.unpack(raw))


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
