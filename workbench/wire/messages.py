"""gRPC's framing of messages: a flag for compression, a 32-bit length, and then the bytes."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Sequence

import numpy as np

from ..errors import FormatError, ModelError
from ..tensors import MAX_BYTES, Buffer

_PREFIX = struct.Struct(">BI")
SMALL = 2**16  # bytes; below this, one joined buffer costs less than several views


def compress(parts: Sequence[Buffer], method: str) -> list[Buffer]:
    packer = zlib.compressobj(1, wbits=31 if method == "gzip" else 15)
    return [*map(packer.compress, parts), packer.flush()]


def decompress(data: Buffer) -> bytearray:
    """From gzip or deflate."""
    unpacker = zlib.decompressobj(wbits=47)
    try:
        unpacked = bytearray(unpacker.decompress(data, MAX_BYTES))
    except zlib.error as error:
        raise FormatError(f"the compressed reply is damaged ({error}).") from None
    if not unpacker.eof:
        raise FormatError("the compressed reply is cut short, or past the limit of 2 GiB.")
    return unpacked


def frame(parts: Sequence[Buffer], compression: str | None = None) -> list[Buffer]:
    """The chunks that carry one message, which is the parts joined. Large parts are not copied."""
    if compression:
        parts = compress(parts, compression)
    size = sum(map(len, parts))
    prefix = _PREFIX.pack(bool(compression), size)
    if size < SMALL:
        return [b"".join([prefix, *parts])]
    chunks: list[Buffer] = [prefix]
    for part in parts:
        if len(chunks[-1]) + len(part) < SMALL:  # each chunk costs a frame
            chunks[-1] = b"".join([chunks[-1], part])
        elif len(part):
            chunks.append(part)
    return chunks


class MessageReader:
    """Puts messages together from a stream's bytes, however they are cut."""

    def __init__(self, limit: int = MAX_BYTES) -> None:
        self._limit = limit
        self._prefix = b""
        self._message = memoryview(b"")
        self._missing = 0

    @property
    def between_messages(self) -> bool:
        return not self._prefix

    def feed(self, data: bytes) -> list[Buffer]:
        """The messages that these bytes complete."""
        if not self._prefix and data[: _PREFIX.size] == _PREFIX.pack(False, max(len(data) - _PREFIX.size, 0)):
            self._check(len(data) - _PREFIX.size)  # the usual case: just one whole message, not compressed
            return [memoryview(data)[_PREFIX.size :]]
        rest = memoryview(data)
        messages = []
        while rest:
            if self._missing:
                part = rest[: self._missing]
                rest = rest[self._missing :]
                self._message[-self._missing :][: len(part)] = part
                self._missing -= len(part)
            else:
                wanted = _PREFIX.size - len(self._prefix)
                self._prefix = self._prefix + rest[:wanted]
                rest = rest[wanted:]
                if len(self._prefix) < _PREFIX.size:
                    break
                rest = self._begin(_PREFIX.unpack(self._prefix)[1], rest)
            if not self._missing:
                messages.append(self._finish())
        return messages

    def _begin(self, size: int, rest: memoryview) -> memoryview:
        self._check(size)
        if size <= len(rest):
            self._message = rest[:size]
            return rest[size:]
        # The result keeps this memory. Tensors come last in a reply, so an aligned end leaves them aligned.
        skip = -size % 16
        self._message = np.empty(skip + size, np.uint8).data[skip:]
        self._missing = size
        return rest

    def _finish(self) -> Buffer:
        compressed = self._prefix[0]
        self._prefix = b""
        message: Buffer = decompress(self._message) if compressed else self._message
        self._check(len(message))
        return message

    def _check(self, size: int) -> None:
        if size > MAX_BYTES:
            raise FormatError(f"the reply states {size} bytes, past the limit of 2 GiB.")
        if size > self._limit:
            raise ModelError(f"the reply has {size} bytes, and grpc.max_receive_message_length allows {self._limit}.")
