"""What a ModelConfig message means: its backend, its tensors and their types."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol, TypeAlias

from tritonclient.grpc.model_config_pb2 import DataType, ModelConfig, ModelInput, ModelOutput

from ..tensors.description import backend_of

Tensor: TypeAlias = ModelInput | ModelOutput
PART_OF = "part_of"  # the parameter in which a step of an imported model names its ensemble


class Typed(Protocol):
    """A tensor, a control, a state or a warm-up input."""

    data_type: int


def backend(proto: ModelConfig) -> str:
    """The backend that Triton works out from the text, or ""."""
    return backend_of(proto.backend, proto.platform, proto.default_model_filename)


def type_name(tensor: Typed) -> str:
    """Such as "TYPE_FP32", or the number of a type that is newer than tritonclient."""
    return DataType.Name(tensor.data_type) if tensor.data_type in DataType.values() else str(tensor.data_type)


def tensors(proto: ModelConfig) -> Iterator[tuple[str, str, Tensor]]:
    """Each input and output, after its path, `input[0]`, and its name in an error, `Input 'x'`."""
    for side in ("input", "output"):
        for index, tensor in enumerate(getattr(proto, side)):
            yield f"{side}[{index}]", f"{side.capitalize()} {tensor.name!r}", tensor


def model_dims(tensor: Tensor) -> list[int]:
    """The dims that the model itself sees: those after any reshape."""
    return list(tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims)


def owner(config: ModelConfig) -> str:
    """The name of the ensemble that a model was imported for, or ""."""
    return config.parameters[PART_OF].string_value if PART_OF in config.parameters else ""
