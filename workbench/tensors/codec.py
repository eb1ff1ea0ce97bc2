"""The bytes of a tensor on the wire."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

import numpy as np

from ..errors import FormatError, InputError, names_misspelt_options
from .datatypes import DTYPES, datatype_of, item_size
from .values import Buffer, as_array, convert, objects, utf8

MAX_BYTES = 2**31 - 1  # the most that protobuf, and so Triton, takes in one message

_LENGTH = struct.Struct("<I")


def check_size(size: int) -> None:
    if size > MAX_BYTES - 2**16:  # the rest is for the request's header
        raise InputError(
            f"the request would take {size / 2**30:.2f} GiB, past Triton's limit of 2 GiB. "
            "Send fewer rows at a time, for example with map()."
        )


def wire_size(array: np.ndarray, datatype: str) -> int:
    """How many bytes an array will take in a request, without copying it."""
    if datatype == "BYTES":
        return 4 * array.size + sum(map(len, array.flat))
    return array.size * item_size(datatype)


def to_wire(array: np.ndarray, datatype: str) -> Buffer:
    """The bytes of a converted array: a view of it where its layout allows."""
    if datatype == "BYTES":
        return _frame(array.ravel().tolist())
    if datatype == "BF16":
        array = (array.view("<u4") >> 16).astype("<u2")
    return array.tobytes() if array.nbytes < 16384 else np.ascontiguousarray(array).data.cast("B")


def _frame(items: list[bytes]) -> bytearray:
    """Join the items with a gap before each, then write all the lengths into the gaps at once."""
    framed = bytearray(4).join([b"", *items])
    if items:
        lengths = np.fromiter(map(len, items), np.int64, len(items))
        at_every_byte = np.ndarray(len(framed) - 3, "<u4", framed, strides=(1,))
        at_every_byte[(lengths + 4).cumsum() - lengths - 4] = lengths
    return framed


def from_wire(raw: Buffer, datatype: str, shape: Sequence[int]) -> np.ndarray:
    """A writable, aligned array: a view of `raw` where that is one."""
    count = math.prod(shape)
    if datatype == "BYTES":
        return decode_bytes(raw, count).reshape(shape)
    dtype = np.dtype("<u2") if datatype == "BF16" else DTYPES[datatype]
    if len(raw) != count * dtype.itemsize:
        raise FormatError(
            f"{count * dtype.itemsize} bytes expected for {datatype} of shape {list(shape)}, {len(raw)} received."
        )
    array = np.ndarray(shape, dtype, raw)
    if datatype == "BF16":
        return np.asarray(array.astype("<u4") << 16).view("<f4")
    if datatype == "BOOL":
        return array.view("u1").astype(bool)
    return array if array.flags.behaved else array.copy()


@names_misspelt_options
def encode(array: object, datatype: object = None) -> bytes:
    """The bytes that Triton expects for an array. A value that the datatype cannot hold is an error.

    Args:
        array: A numpy array, a list, a pandas object, a torch tensor or one value.
        datatype: Triton's name for the type, such as "BF16", or a numpy dtype. Default: the array's own.
    """
    datatype = datatype_of(as_array(array).dtype if datatype is None else datatype)
    return encode_bytes(array) if datatype == "BYTES" else bytes(to_wire(convert(array, datatype), datatype))


def decode(raw: Buffer, datatype: object, shape: Sequence[int]) -> np.ndarray:
    """The array that `raw` holds. BF16 comes back as float32, and BYTES as an object array of `bytes`.

    Args:
        raw: A tensor's bytes, as Triton sends them.
        datatype: Triton's name for the type, such as "FP32", or a numpy dtype.
        shape: The size of each axis.
    """
    if not all(hasattr(size, "__index__") and size >= 0 for size in shape):
        raise InputError(f"a shape is made of whole numbers from 0 up, got {shape!r}.")
    octets: Buffer = memoryview(raw).toreadonly().cast("B") if len(raw) else b""
    return from_wire(octets, datatype_of(datatype), tuple(shape))


def encode_bytes(values: object) -> bytes:
    """Strings in the BYTES wire format: for each, a little-endian 32-bit length and then its UTF-8 bytes.

    Args:
        values: Text or bytes, in a list or an array of any shape.
    """
    try:
        return bytes(_frame(utf8(as_array(values, "BYTES"))))
    except InputError as error:
        raise error if error.row is None else error.about(f"row {error.row}") from None


@names_misspelt_options
def decode_bytes(raw: Buffer, count: int | None = None) -> np.ndarray:
    """The elements of a BYTES tensor, as a flat object array of `bytes`.

    Args:
        raw: The tensor's bytes, as Triton sends them.
        count: How many elements there must be. Default: any number.
    """
    data = raw if type(raw) is bytes else bytes(memoryview(raw))
    length_at = _LENGTH.unpack_from
    items = []
    end = 0
    size = len(data)
    try:
        while end < size:
            start = end + 4
            end = start + length_at(data, end)[0]
            items.append(data[start:end])
    except struct.error:
        raise FormatError(f"BYTES element {len(items)} is cut off inside its length, at byte {end}.") from None
    if end > size:
        raise FormatError(
            f"BYTES element {len(items) - 1} at byte {start - 4} states {end - start} bytes, but {size - start} remain."
        )
    if count is not None and count != len(items):
        raise FormatError(f"{count} BYTES elements expected, {len(items)} received.")
    return objects(items)
