"""A config's tensors in JSON form, from tensor specs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..errors import ConfigError
from ..tensors import datatype_of
from ..tensors.specs import TensorSpec

DEFAULT_BATCH = 32

# `{name: (datatype, dims)}`, `(name, datatype, dims)` for each, or another model's specs.
Tensors = Mapping[str, Sequence[object]] | Iterable[TensorSpec | Sequence[object]]


def config_type(datatype: object) -> str:
    return "TYPE_" + datatype_of(datatype).replace("BYTES", "STRING")


def tensor_fields(spec: TensorSpec, batches: bool) -> dict[str, Any]:
    """With `batches`, the first axis of the spec is the batch axis, which a config leaves out."""
    dims = list(spec.shape[1:] if batches else spec.shape)
    tensor: dict[str, Any] = {"name": spec.name, "data_type": config_type(spec.datatype), "dims": dims or [1]}
    if batches and not dims:  # Triton has no scalars
        tensor["reshape"] = {"shape": []}
    if spec.optional:
        tensor["optional"] = True
    return tensor


def from_specs(specs: Tensors, batches: bool) -> list[dict[str, Any]]:
    """The shape of a `TensorSpec` includes the batch axis. Dims that are given in any other way do not."""
    entries = specs.items() if isinstance(specs, Mapping) else specs
    tensors = []
    for entry in entries:
        if isinstance(entry, TensorSpec):
            tensors.append(tensor_fields(entry, batches and entry.shape[:1] == (-1,)))
        else:
            tensors.append(_from_tuple(entry))
    return tensors


def _from_tuple(entry: Sequence[Any]) -> dict[str, Any]:
    """From `(name, (datatype, dims))` or `(name, datatype, dims)`. A dict of more fields may follow the dims."""
    try:
        flat = (entry[0], *entry[1]) if len(entry) == 2 else entry
        name, datatype, dims, *rest = flat
        dims = [-1 if dim is None else dim for dim in dims]
        more_fields = dict(*rest)
    except (TypeError, ValueError, KeyError):
        raise ConfigError(f'a tensor is given as "name": ("FP32", [dims]), got {entry!r}.') from None
    return {"name": name, "data_type": config_type(datatype), "dims": dims, **more_fields}
