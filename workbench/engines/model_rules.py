"""Lint rules that hold a configuration, in JSON form, to its model file. The local server's backends apply them too."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from ..config.faults import Fault, warning
from ..config.generate import config_type
from ..config.model_config import Config
from ..errors import ConfigError, SetupError, WorkbenchError, nearest
from ..tensors.shapes import matches
from ..tensors.specs import TensorSpec
from . import backend_rules, config_json, frameworks
from .config_json import Fields
from .frameworks import Graph, torchscript
from .frameworks.torch import positions
from .reshape_rules import reshapes

COMPLETED_BATCH = 4  # the max_batch_size that NVIDIA's backends fill in
_NO_BATCH_AXIS = "Set max_batch_size: 0, or export the model with a dynamic batch axis."


def faults(config: Fields, backend: str, file: Path) -> Iterator[Fault]:
    try:
        if backend == "pytorch":
            yield from _torchscript(config, file)
        else:
            runtime = frameworks.runtime(backend)
            runtime.files(file)  # raises if its weights are missing
            yield from _graph(config, runtime.graph(file), exact=backend == "onnxruntime")
    except SetupError as error:
        yield warning(1, f"{file.name} was not checked:", str(error))
    except WorkbenchError as error:
        yield Fault(1, "The model file cannot be served:", str(error))


def completion_turns_batching_on(config: Fields, graph: Graph) -> bool:
    """Whether a config states only its inputs or only its outputs, and Triton will read their dims as one row's."""
    states_one_side = bool(config.get("input")) != bool(config.get("output"))
    return states_one_side and graph.can_batch and not config_json.max_batch_size(config)


def _graph(config: Fields, graph: Graph, exact: bool) -> Iterator[Fault]:
    batching = config_json.max_batch_size(config) > 0
    if completion_turns_batching_on(config, graph):
        for fault in _tensors(config, graph, True, exact):
            yield fault._replace(problem=f"{fault.problem} Triton turns batching on as it completes this config.")
    elif batching and not graph.can_batch and not (config.get("input") and config.get("output")):
        problem = "Triton cannot complete a config with batching: not every tensor has an open first axis."
        yield Fault("max_batch_size", problem, _NO_BATCH_AXIS)
    else:
        yield from _tensors(config, graph, batching, exact)
    yield from _inputs(config, graph)
    if graph.unknown_operators:
        problem = f"The model file uses {', '.join(graph.unknown_operators)}, which ONNX does not define."
        yield warning(1, problem, "See whether it loads with wb.local, or export it again.")


def _tensors(config: Fields, graph: Graph, batching: bool, exact: bool) -> Iterator[Fault]:
    """Each tensor of the config against its like in the file."""
    scattered = {name for entry in config.get("batch_output", ()) for name in entry.get("target_name", ())}
    for side, specs in (("input", [*graph.inputs, *graph.defaults]), ("output", graph.outputs)):
        known = {spec.name: spec for spec in specs}
        for index, tensor in enumerate(config.get(side, ())):
            at = f"{side}[{index}]"
            name = tensor.get("name", "")
            who = f"{side.capitalize()} {name!r}"
            if name not in known:
                yield Fault(f"{at}.name", f"{who} is not in the model file.", nearest(name, known))
                continue
            wanted = config_type(known[name].datatype)
            if tensor.get("data_type", "TYPE_INVALID") not in (wanted, "TYPE_INVALID"):
                problem = f"{who} is {tensor['data_type']}, but the model file has {wanted}."
                yield Fault(f"{at}.data_type", problem, f"Use data_type: {wanted}.")
            if name in graph.unranked:
                yield from _unranked(f"{at}.dims", who, tensor, graph)
            elif tensor.get("dims") and name not in scattered:
                yield from _shape(f"{at}.dims", who, tensor, known[name], batching, exact and side == "output")


def _unranked(at: str, who: str, tensor: Fields, graph: Graph) -> Iterator[Fault]:
    if set(config_json.model_dims(tensor)) - {1}:
        problem = f"{who} has no shape in the model file, so Triton takes it for a scalar."
        # From the inputs' shapes, ONNX Runtime may still work out an output's: it knows more operators than ONNX does.
        certain = any(spec.name in graph.unranked for spec in graph.inputs)
        yield Fault(at, problem, "Export the model again with shapes.", "error" if certain else "warning")


def _inputs(config: Fields, graph: Graph) -> Iterator[Fault]:
    """Triton counts the inputs that are not optional, and wants as many as the file has without a value."""
    listed = config_json.names(config, "input")
    defaults = [spec.name for spec in graph.defaults]
    for index, tensor in enumerate(config.get("input", ())):
        name = listed[index]
        at = f"input[{index}]"
        if name in listed[:index]:
            yield Fault(f"{at}.name", f"Input {name!r} is listed twice.", "Keep one.")
        elif tensor.get("optional") and name not in defaults:
            problem = f"Input {name!r} is optional, but the model file has no default value for it."
            yield Fault(f"{at}.optional", problem, "Remove optional.")
        elif name in defaults and not tensor.get("optional"):
            problem = f"Input {name!r} has a default value in the model file, but is not optional."
            yield Fault(f"{at}.name", problem, "Add optional: true, or leave it out.")
    if listed:  # else the backend completes them
        given = listed + config_json.supplied_inputs(config)
        for spec in graph.inputs:
            if spec.name not in given:
                yield Fault("input", f"The model file's input {spec.name!r} is not in the config.", f"Add it: {spec}.")
    names = [spec.name for spec in graph.inputs]
    for name in config_json.supplied_inputs(config):
        if name not in names:
            problem = f"Triton would feed {name!r}, which the model file lacks."
            yield Fault("sequence_batching", problem, nearest(name, names))


def _shape(at: str, who: str, tensor: Fields, spec: TensorSpec, batching: bool, exact: bool) -> Iterator[Fault]:
    dims = config_json.model_dims(tensor)
    whole = [-1, *dims] if batching else dims
    real = list(spec.shape)
    real_dims = real[1:] if batching else real
    has = f"the model file has {real}"
    fix = f"Use dims: {real_dims}." if real_dims else "Use dims: [1] with reshape { shape: [] }."
    if tensor.get("allow_ragged_batch"):
        if real != [-1]:
            yield Fault(at, f"{who} is ragged, so it arrives flat, but {has}.", "Export it with the shape [-1].")
    elif batching and real[:1] != [-1]:
        yield Fault("max_batch_size", f"{who} has no open first axis to batch along: {has}.", _NO_BATCH_AXIS)
    elif not real:
        if set(dims) != {1}:
            yield Fault(at, f"{who} has dims {dims}, but is a scalar in the model file.", "Use dims: [1].")
    elif batching and len(dims) == len(real) and matches(dims, real) and len(real) > 1:
        yield Fault(at, f"{who} gives the batch axis twice: max_batch_size adds it to {dims}, and {has}.", fix)
    elif not matches(whole, real) or (exact and whole != real):
        rule = " ONNX outputs must match exactly." if exact else ""
        yield Fault(at, f"{who} has the shape {whole}, but {has}.{rule}", fix)


def _torchscript(config: Fields, file: Path) -> Iterator[Fault]:
    forward = torchscript.read(file)
    if forward is None:
        yield Fault(1, f"{file.name} is not TorchScript.", "Save the model with torch.jit.script(model).save(path).")
        return
    if forward.training:
        yield warning(1, f"{file.name} {torchscript.TRAINING}", torchscript.TRAINING_FIX)
    refusals = [Fault(*refusal) for refusal in dict.fromkeys(forward.refusals())]
    yield from refusals
    if not refusals:
        yield from _torch_inputs(config, forward)
        yield from _torch_outputs(config, forward)


def _torch_inputs(config: Fields, forward: torchscript.Forward) -> Iterator[Fault]:
    names = list(forward.arguments)
    inputs = config_json.names(config, "input") + config_json.supplied_inputs(config)
    call = f"forward({', '.join(names)})"
    if forward.takes_dict or not inputs:
        return
    places = positions(inputs, names)
    if len(inputs) != len(names):
        fix = "Declare each once: Triton passes every argument, with a default or not."
        yield Fault("input", f"The config has {len(inputs)} input(s), but the model has {call}.", fix)
    elif sorted(places) != list(range(len(inputs))):
        yield Fault("input", f"The indexes of {inputs} do not count from 0 up.", f"Number them as in {call}.")
    else:
        for index, (name, place) in enumerate(zip(inputs, places, strict=True)):
            stem = name.partition("__")[0]
            if stem in names and stem != names[place]:
                cause = "The suffixes contradict the names" if "__" in name else "The order contradicts the names"
                problem = f"{cause}: {name!r} would be passed as {names[place]!r} in {call}."
                yield warning(f"input[{index}].name", problem, f"Name it {stem}__{names.index(stem)}.")


def _torch_outputs(config: Fields, forward: torchscript.Forward) -> Iterator[Fault]:
    if forward.returns == ["Any"]:
        return
    outputs = config_json.names(config, "output")
    for index, (name, place) in enumerate(zip(outputs, positions(outputs), strict=True)):
        at = f"output[{index}].name"
        if place >= len(forward.returns):
            problem = f"Output {name!r} is value {place} of forward(), which returns only {len(forward.returns)}."
            yield Fault(at, problem, "Remove it, or number the outputs from 0.")
        elif place in forward.without_axes:
            yield Fault(at, *torchscript.no_axes(name))


def require_runnable(config: Fields, backend: str, file: Path) -> list[str]:
    """Refuse what Triton would refuse, and what it offers but this machine's engines lack. Returns any cautions."""
    refuse_unsupported(config)
    proto = Config.from_dict(config).proto
    found = [
        *reshapes(proto),
        *backend_rules.onnxruntime(proto),
        *backend_rules.pytorch(proto),
        *faults(config, backend, file),
    ]
    errors = [f"{fault.problem} {fault.fix}" for fault in found if fault.severity == "error"]
    if errors:
        raise ConfigError(" ".join(errors))
    forward = torchscript.read(file) if backend == "pytorch" else None
    return [f"{file} {torchscript.TRAINING} {torchscript.TRAINING_FIX}"] if forward and forward.training else []


def refuse_unsupported(config: Fields) -> None:
    lacking = [key for key in ("batch_input", "batch_output", "model_operations") if config.get(key)]
    for tensor in (*config.get("input", ()), *config.get("output", ()), *config_json.states(config)):
        name = tensor.get("name") or tensor.get("input_name")
        if tensor.get("allow_ragged_batch"):
            lacking.append(f"ragged batching (allow_ragged_batch of {name!r})")
        if tensor.get("is_shape_tensor"):
            lacking.append(f"shape tensors (is_shape_tensor of {name!r})")
        if tensor.get("data_type") == "TYPE_BF16":
            lacking.append(f"BF16 ({name!r})")
    if config.get("platform") == "torch_aoti":
        lacking.append("the torch_aoti platform")
    if lacking:
        raise ConfigError(
            f"wb.local and the local Triton's backends lack {', '.join(lacking)}. "
            "Serve the model in NVIDIA's container, or export it without that."
        )
