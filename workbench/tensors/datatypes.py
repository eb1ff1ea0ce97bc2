"""Triton's datatypes, and the numpy types that hold them."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..errors import InputError, nearest

DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype("?"),
    "UINT8": np.dtype("u1"),
    "UINT16": np.dtype("<u2"),
    "UINT32": np.dtype("<u4"),
    "UINT64": np.dtype("<u8"),
    "INT8": np.dtype("i1"),
    "INT16": np.dtype("<i2"),
    "INT32": np.dtype("<i4"),
    "INT64": np.dtype("<i8"),
    "BF16": np.dtype("<f4"),  # numpy has no bfloat16, so float32 holds its values
    "FP16": np.dtype("<f2"),
    "FP32": np.dtype("<f4"),
    "FP64": np.dtype("<f8"),
    "BYTES": np.dtype("O"),
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items() if name != "BF16"}


def datatype_of(kind: Any) -> str:
    """Triton's name for a datatype given as "FP32", "TYPE_FP32", "float32", `np.float32` or `str`."""
    if isinstance(kind, str):
        name = kind.upper().removeprefix("TYPE_")
        name = {"STRING": "BYTES", "BFLOAT16": "BF16"}.get(name, name)
        if name in DTYPES:
            return name
    try:
        dtype = np.dtype(kind)
        if dtype.name == "bfloat16":
            return "BF16"
        return "BYTES" if dtype.kind in "OSUT" else DATATYPES[dtype.newbyteorder("<")]
    except (TypeError, KeyError):
        raise InputError(f"Triton has no datatype {kind}. {nearest(str(kind), DTYPES)}") from None


def item_size(datatype: str) -> int:
    return 2 if datatype == "BF16" else DTYPES[datatype].itemsize
