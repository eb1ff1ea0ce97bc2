"""Core: datatypes, values and their bytes; a model's signature; and reading input files."""

from .codec import MAX_BYTES, check_size, decode, decode_bytes, encode, encode_bytes, from_wire, to_wire, wire_size
from .datatypes import DATATYPES, DTYPES, datatype_of, item_size
from .values import Buffer, as_array, convert, objects, refusal, stacked

__all__ = [
    "DATATYPES",
    "DTYPES",
    "MAX_BYTES",
    "Buffer",
    "as_array",
    "check_size",
    "convert",
    "datatype_of",
    "decode",
    "decode_bytes",
    "encode",
    "encode_bytes",
    "from_wire",
    "item_size",
    "objects",
    "refusal",
    "stacked",
    "to_wire",
    "wire_size",
]
