"""What a ModelConfig message means: its backend, its tensors and their types."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tritonclient.grpc.model_config_pb2 import DataType

from ..tensors.description import backend_of


def backend(c: Any) -> str:
    """The backend that Triton works out from the text, or ""."""
    return backend_of(c.backend, c.platform, c.default_model_filename)


def type_name(tensor: Any) -> str:
    return DataType.Name(tensor.data_type) if tensor.data_type in DataType.values() else str(tensor.data_type)


def tensors(c: Any) -> Iterator[tuple[str, str, Any]]:
    """Each input and output: its path, how a message names it, and itself."""
    for side in ("input", "output"):
        for index, tensor in enumerate(getattr(c, side)):
            yield f"{side}[{index}]", f"{side.capitalize()} {tensor.name!r}", tensor


def model_dims(tensor: Any) -> list[int]:
    return list(tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims)
