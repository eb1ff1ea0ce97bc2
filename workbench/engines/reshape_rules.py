"""Triton's rule for the `reshape` of a tensor. Lint and the engines both apply it."""

from __future__ import annotations

from collections.abc import Sequence

from tritonclient.grpc.model_config_pb2 import ModelConfig

from ..config.faults import Fault, Faults
from ..config.fields import tensors


def reshapes(proto: ModelConfig) -> Faults:
    for at, who, tensor in tensors(proto):
        if not (tensor.HasField("reshape") and tensor.dims):
            continue
        refusal = _refusal(proto, tensor.dims, tensor.reshape.shape)
        if refusal:
            reason, fix = refusal
            problem = f"{who} cannot reshape {tensor.dims} to {tensor.reshape.shape}: {reason}."
            yield Fault(f"{at}.reshape", problem, fix)


def _refusal(proto: ModelConfig, dims: Sequence[int], shape: Sequence[int]) -> tuple[str, str] | None:
    """Why Triton refuses a reshape, and the fix; or None."""
    if not shape and proto.max_batch_size == 0:
        return "an empty reshape makes a scalar, which needs batching", "Remove reshape, or set max_batch_size."
    if any(size < 1 and size != -1 for size in shape):
        return "a reshape dimension must be 1 or more, or -1", "Mend it."
    if any(size < 1 and size != -1 for size in dims):
        return None
    if -1 in dims and -1 in shape and list(dims).count(-1) != list(shape).count(-1):
        return "they have different numbers of variable-size dimensions", "Use -1 equally often in both."
    if _fixed_sizes(dims) != _fixed_sizes(shape):
        return "they have different sizes", "Both must hold the same number of elements, on each side of every -1."
    return None


def _fixed_sizes(dims: Sequence[int]) -> list[int]:
    """The number of elements before, between and after the open axes: [2, 3, -1, 4] gives [6, 4]."""
    sizes = [1]
    for dim in dims:
        if dim == -1:
            sizes.append(1)
        else:
            sizes[-1] *= dim
    return sizes
