"""Configurations in JSON form, from a model file's tensors or from tensor specs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import ConfigError, WorkbenchError
from ..runtimes import BACKENDS, Graph, runtime
from ..signature import TensorSpec
from ..tensors import datatype_of

DEFAULT_BATCH = 32


def config_type(datatype: Any) -> str:
    return "TYPE_" + datatype_of(datatype).replace("BYTES", "STRING")


def _tensor(spec: TensorSpec, batching: bool) -> dict[str, Any]:
    tensor: dict[str, Any] = {
        "name": spec.name,
        "data_type": config_type(spec.datatype),
        "dims": list(spec.shape[batching:]),
    }
    if not tensor["dims"]:  # Triton has no scalars
        tensor |= {"dims": [1], "reshape": {"shape": []}} if batching else {"dims": [1]}
    return tensor | ({"optional": True} if spec.optional else {})


def from_graph(graph: Graph, backend: str, max_batch_size: int | None = None) -> dict[str, Any]:
    if graph.unranked:
        raise ConfigError(
            f"the file states no shape for {sorted(graph.unranked)}. "
            "Export it again with shapes, or give them with Config.from_specs."
        )
    if max_batch_size is None:
        max_batch_size = DEFAULT_BATCH * graph.batches
    fixed = [spec for spec in graph.inputs + graph.outputs if spec.shape[:1] != (-1,)]
    if max_batch_size and fixed:
        raise ConfigError(
            f"max_batch_size={max_batch_size} needs an open first axis on every tensor, but the model has {fixed[0]}. "
            "Leave max_batch_size out, or export the model with a dynamic batch axis."
        )
    platform = BACKENDS[backend][1]
    return {
        **({"platform": platform} if platform else {"backend": backend}),
        "max_batch_size": max_batch_size,
        "input": [_tensor(spec, max_batch_size != 0) for spec in graph.inputs],
        "output": [_tensor(spec, max_batch_size != 0) for spec in graph.outputs],
    }


def from_file(
    backend: str, file: Path, example: Any, dynamic_axes: Mapping[str, Sequence[int]] | None, max_batch_size: int | None
) -> dict[str, Any]:
    graph = runtime(backend).graph(file, example, dynamic_axes)
    try:
        fields = from_graph(graph, backend, max_batch_size)
    except WorkbenchError as error:
        raise error.about(str(file)) from None
    if file.suffix.lower() == ".json":
        fields["default_model_filename"] = "model.json"
    return fields


def from_specs(specs: Mapping[str, Any] | Iterable[Any], batching: bool) -> list[dict[str, Any]]:
    """Tensors from `{name: (datatype, dims)}`, or from another model's specs, whose shapes include the batch axis."""
    tensors = []
    item: Any
    for item in specs.items() if isinstance(specs, Mapping) else specs:
        if isinstance(item, TensorSpec):
            tensors.append(_tensor(item, batching and item.shape[:1] == (-1,)))
            continue
        try:
            name, datatype, dims, *more = (item[0], *item[1]) if len(item) == 2 else item
            dims = [-1 if dim is None else dim for dim in dims]
            fields = dict(*more)
        except (TypeError, ValueError, KeyError):
            raise ConfigError(f'a tensor is given as "name": ("FP32", [dims]), got {item!r}.') from None
        tensors.append({"name": name, "data_type": config_type(datatype), "dims": dims, **fields})
    return tensors
