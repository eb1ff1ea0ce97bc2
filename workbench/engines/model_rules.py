"""Lint rules that hold a configuration, in JSON form, to its model file. The local server's backends apply them too."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from ..config.faults import Fault, warning
from ..config.generate import config_type
from ..errors import ConfigError, SetupError, WorkbenchError, nearest
from ..tensors.shapes import matches
from ..tensors.specs import TensorSpec
from . import config_json, frameworks
from .config_json import Fields
from .frameworks import Graph, torchscript
from .frameworks.torch import positions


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


def _graph(config: Fields, graph: Graph, exact: bool) -> Iterator[Fault]:
    batching = config_json.max_batch_size(config) > 0
    scattered = {name for entry in config.get("batch_output", ()) for name in entry.get("target_name", ())}
    for side, specs in (("input", graph.inputs), ("output", graph.outputs)):
        known = {spec.name: spec for spec in specs}
        for index, tensor in enumerate(config.get(side, ())):
            at = f"{side}[{index}]"
            name = tensor.get("name", "")
            who = f"{side.capitalize()} {name!r}"
            if name not in known:
                if not (name in graph.defaults and tensor.get("optional")):
                    yield Fault(f"{at}.name", f"{who} is not in the model file.", nearest(name, known))
                continue
            wanted = config_type(known[name].datatype)
            if tensor.get("data_type", "TYPE_INVALID") not in (wanted, "TYPE_INVALID"):
                problem = f"{who} is {tensor['data_type']}, but the model file has {wanted}."
                yield Fault(f"{at}.data_type", problem, f"Use data_type: {wanted}.")
            if tensor.get("dims") and name not in graph.unranked | scattered:
                yield from _shape(f"{at}.dims", who, tensor, known[name], batching, exact and side == "output")
    if config.get("input") and config.get("output"):  # else the backend completes the config
        given = config_json.names(config, "input") + config_json.supplied_inputs(config)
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
        fix = "Set max_batch_size: 0, or export the model with a dynamic batch axis."
        yield Fault("max_batch_size", f"{who} has no open first axis to batch along: {has}.", fix)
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
    errors = [f"{fault.problem} {fault.fix}" for fault in faults(config, backend, file) if fault.severity == "error"]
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
