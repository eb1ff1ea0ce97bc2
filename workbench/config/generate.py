"""A config's tensors in JSON form, from tensor specs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import ConfigError
from ..tensors import datatype_of
from ..tensors.specs import TensorSpec

DEFAULT_BATCH = 32


def config_type(datatype: Any) -> str:
    return "TYPE_" + datatype_of(datatype).replace("BYTES", "STRING")


def tensor_fields(spec: TensorSpec, batches: bool) -> dict[str, Any]:
    dims = list(spec.shape[1:] if batches else spec.shape)
    tensor: dict[str, Any] = {"name": spec.name, "data_type": config_type(spec.datatype), "dims": dims or [1]}
    if batches and not dims:  # Triton has no scalars
        tensor["reshape"] = {"shape": []}
    if spec.optional:
        tensor["optional"] = True
    return tensor


def from_specs(specs: Mapping[str, Any] | Iterable[Any], batches: bool) -> list[dict[str, Any]]:
    """Tensors from `{name: (datatype, dims)}`, or from another model's specs, whose shapes include the batch axis."""
    tensors = []
    item: Any
    for item in specs.items() if isinstance(specs, Mapping) else specs:
        if isinstance(item, TensorSpec):
            tensors.append(tensor_fields(item, batches and item.shape[:1] == (-1,)))
            continue
        try:
            name, datatype, dims, *more = (item[0], *item[1]) if len(item) == 2 else item
            dims = [-1 if dim is None else dim for dim in dims]
            fields = dict(*more)
        except (TypeError, ValueError, KeyError):
            raise ConfigError(f'a tensor is given as "name": ("FP32", [dims]), got {item!r}.') from None
        tensors.append({"name": name, "data_type": config_type(datatype), "dims": dims, **fields})
    return tensors
