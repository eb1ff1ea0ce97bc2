"""Record files, the stock client's BERT inputs: for each tensor, its type id, rank, dims, byte length and data."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ... import tensors
from ..._helpers import files
from ..._helpers.files import StrPath
from ...errors import FormatError, InputError, names_misspelt_options

TYPES = {
    27: "BOOL",
    29: "INT8",
    30: "INT16",
    31: "INT32",
    32: "INT64",
    34: "UINT8",
    35: "UINT16",
    36: "UINT32",
    37: "UINT64",
    39: "FP16",
    40: "FP32",
    41: "FP64",
}
_IDS = {datatype: code for code, datatype in TYPES.items()}
_MAX_RANK = 32


def read_records(path: StrPath) -> list[np.ndarray]:
    """The tensors of the record file at `path`. Every length is checked before it is used.

    Args:
        path: The file.
    """
    path = files.local_path(path)
    data = memoryview(files.read_bytes(path))
    arrays: list[np.ndarray] = []
    at = field = 0

    def take(size: int, what: str) -> memoryview:
        nonlocal at, field
        field = at
        if size > len(data) - at:
            raise FormatError(f"the file is cut short: the {what} needs {size} bytes, and {len(data) - at} remain.")
        at += size
        return data[field:at]

    try:
        while at < len(data):
            (code,) = struct.unpack("<i", take(4, "type id"))
            if code not in TYPES:
                raise FormatError(f"unknown type id {code}; the known ones are {sorted(TYPES)}.")
            (rank,) = struct.unpack("<Q", take(8, "rank"))
            if rank > _MAX_RANK:
                raise FormatError(f"a rank of {rank} is more than the limit of {_MAX_RANK}.")
            shape = struct.unpack(f"<{rank}i", take(4 * rank, "shape"))
            (length,) = struct.unpack("<Q", take(8, "byte length"))
            arrays.append(tensors.decode(take(length, "data"), TYPES[code], shape))
    except ValueError as error:
        raise FormatError(f"{path}, record {len(arrays)}, byte offset {field}: {error}") from None
    return arrays


@names_misspelt_options
def write_records(path: StrPath, arrays: Iterable[object], overwrite: bool = False) -> Path:
    """Write a MindSpore record file, and return its path.

    Args:
        path: The file.
        arrays: One array for each record.
        overwrite: Whether to replace a file that has other content. Default: False.
    """
    path = files.file_path(path)
    if isinstance(arrays, np.ndarray) or hasattr(arrays, "keys"):
        raise InputError(f"expected a list of arrays, one for each record, got one {type(arrays).__name__}.")
    with files.atomic(path, overwrite) as scratch, scratch.open("wb") as file:
        for index, array in enumerate(map(tensors.as_array, arrays)):
            datatype = tensors.datatype_of(array.dtype)
            if datatype not in _IDS or array.ndim > _MAX_RANK or max(array.shape, default=0) >= 2**31:
                raise InputError(f"record {index}: a record file cannot hold {datatype} {list(array.shape)}.")
            file.write(struct.pack(f"<iQ{array.ndim}iQ", _IDS[datatype], array.ndim, *array.shape, array.nbytes))
            file.write(tensors.encode(array))
    return path
