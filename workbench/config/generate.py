"""Configurations in JSON form, from a model file's tensors or from tensor specs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import ConfigError, WorkbenchError
from ..runtimes import BACKENDS, Graph, runtime
from ..specs import TensorSpec
from ..tensors import datatype_of
from . import batching

DEFAULT_BATCH = batching.DEFAULT_BATCH


def config_type(datatype: Any) -> str:
    return "TYPE_" + datatype_of(datatype).replace("BYTES", "STRING")


def _tensor(spec: TensorSpec, batches: bool) -> dict[str, Any]:
    dims = list(spec.shape[1:] if batches else spec.shape)
    tensor: dict[str, Any] = {"name": spec.name, "data_type": config_type(spec.datatype), "dims": dims or [1]}
    if batches and not dims:  # Triton has no scalars
        tensor["reshape"] = {"shape": []}
    if spec.optional:
        tensor["optional"] = True
    return tensor


def _fields(backend: str, file: Path, graph: Graph, max_batch_size: int | None) -> tuple[dict[str, Any], str]:
    if graph.unranked:
        raise ConfigError(
            f"the file states no shape for {sorted(graph.unranked)}. "
            "Export it again with shapes, or give them with Config.from_specs."
        )
    size, notice = batching.decide(backend, file, graph, max_batch_size)
    fields = {
        "max_batch_size": size,
        "input": [_tensor(spec, size != 0) for spec in graph.inputs],
        "output": [_tensor(spec, size != 0) for spec in graph.outputs],
    }
    return fields, notice


def from_file(
    backend: str, file: Path, example: Any, dynamic_axes: Mapping[str, Sequence[int]] | None, max_batch_size: int | None
) -> dict[str, Any]:
    """The config of a model file. It warns if batching is off for want of evidence, or on against the evidence."""
    try:
        graph = runtime(backend).graph(file, example, dynamic_axes)
        if example is not None and not graph.example and not graph.unranked:
            graph.example = batching.fit_example(example, graph.inputs)
        fields, notice = _fields(backend, file, graph, max_batch_size)
    except WorkbenchError as error:
        raise error.about(str(file)) from None
    batching.warn(file, notice)
    platform = BACKENDS[backend][1]
    if platform:
        fields["platform"] = platform
    else:
        fields["backend"] = backend
    if file.suffix.lower() == ".json":
        fields["default_model_filename"] = "model.json"
    return fields


def complete(
    config: Mapping[str, Any], backend: str, file: Path, unbatched: bool = False
) -> tuple[dict[str, Any], str]:
    """`max_batch_size`, `input` and `output` for a config that lacks its inputs or outputs, and a notice, or "".

    As in NVIDIA's backends, what the config states is kept, and tensors without a batch size mean no batching.
    `unbatched` says that a batch size of 0 was asked for, which a config cannot tell from none.
    """
    size = int(config.get("max_batch_size", 0))
    undecided = not (size or unbatched or config.get("input") or config.get("output"))
    fields, notice = _fields(backend, file, runtime(backend).graph(file), None if undecided else size)
    sequence = config.get("sequence_batching", {})
    fed_by_triton = {entry["name"] for entry in sequence.get("control_input", ())}
    fed_by_triton |= {state[key] for state in sequence.get("state", ()) for key in ("input_name", "output_name")}
    for side in ("input", "output"):
        fields[side] = config.get(side) or [tensor for tensor in fields[side] if tensor["name"] not in fed_by_triton]
    if notice and undecided:
        notice += (
            " These are options of Config.from_model. Write a config with it: NVIDIA's backend makes no such check."
        )
    return fields, notice


def from_specs(specs: Mapping[str, Any] | Iterable[Any], batches: bool) -> list[dict[str, Any]]:
    """Tensors from `{name: (datatype, dims)}`, or from another model's specs, whose shapes include the batch axis."""
    tensors = []
    item: Any
    for item in specs.items() if isinstance(specs, Mapping) else specs:
        if isinstance(item, TensorSpec):
            tensors.append(_tensor(item, batches and batching.has_open_rows(item)))
            continue
        try:
            name, datatype, dims, *more = (item[0], *item[1]) if len(item) == 2 else item
            dims = [-1 if dim is None else dim for dim in dims]
            fields = dict(*more)
        except (TypeError, ValueError, KeyError):
            raise ConfigError(f'a tensor is given as "name": ("FP32", [dims]), got {item!r}.') from None
        tensors.append({"name": name, "data_type": config_type(datatype), "dims": dims, **fields})
    return tensors
