"""A config in JSON form, from the tensors of a model file."""

from __future__ import annotations

from pathlib import Path

from ..config.generate import tensor_fields
from ..errors import ConfigError, WorkbenchError
from . import batching, config_json, model_rules
from .config_json import Fields
from .frameworks import BACKENDS, DynamicAxes, Graph, identify, runtime


def _fields(backend: str, file: Path, graph: Graph, max_batch_size: int | None) -> tuple[Fields, str]:
    if graph.unranked:
        raise ConfigError(
            f"the file states no shape for {sorted(graph.unranked)}, so Triton would take each for a scalar. "
            "Export it again with shapes."
        )
    size, notice = batching.decide(backend, file, graph, max_batch_size)
    fields = {
        "max_batch_size": size,
        "input": [tensor_fields(spec, size != 0) for spec in graph.inputs],
        "output": [tensor_fields(spec, size != 0) for spec in graph.outputs],
    }
    return fields, notice


def from_file(
    path: Path, example: object, dynamic_axes: DynamicAxes | None, max_batch_size: int | None
) -> tuple[dict[str, object], Path]:
    """The config of a model file, and that file. It warns if batching is off for want of evidence, or on against it."""
    backend, file = identify(path)
    try:
        graph = runtime(backend).graph(file, example, dynamic_axes)
        if example is not None and not graph.example and not graph.unranked:
            graph.example = batching.fit_example(example, graph.inputs)
        found, notice = _fields(backend, file, graph, max_batch_size)
    except WorkbenchError as error:
        raise error.about(str(file)) from None
    batching.warn(file, notice)
    fields = dict(found)
    platform = BACKENDS[backend].platform
    if platform:
        fields["platform"] = platform
    else:
        fields["backend"] = backend
    if file.suffix.lower() == ".json":
        fields["default_model_filename"] = "model.json"
    return fields, file


def complete(config: Fields, backend: str, file: Path, unbatched: bool = False) -> tuple[Fields, str]:
    """`max_batch_size`, `input` and `output` for a config that lacks its inputs or outputs, and a notice, or "".

    As in NVIDIA's backends, what the config states is kept, and its dims lack the batch axis if the file has one.
    `unbatched` says that a batch size of 0 was asked for, which a config cannot tell from none.
    """
    graph = runtime(backend).graph(file)
    size = config_json.max_batch_size(config)
    if not unbatched and model_rules.completion_turns_batching_on(config, graph):
        size = model_rules.COMPLETED_BATCH
    undecided = not (size or unbatched or config.get("input") or config.get("output"))
    found, notice = _fields(backend, file, graph, None if undecided else size)
    fed_by_triton = config_json.supplied_inputs(config) + [state["output_name"] for state in config_json.states(config)]
    fields = dict(found)
    for side in ("input", "output"):
        fields[side] = config.get(side) or [tensor for tensor in fields[side] if tensor["name"] not in fed_by_triton]
    if notice and undecided:
        notice += (
            " These are options of Config.from_model. Write a config with it: NVIDIA's backend makes no such check."
        )
    return fields, notice
