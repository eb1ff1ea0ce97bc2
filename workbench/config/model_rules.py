"""Lint rules that hold a configuration, in JSON form, to its model file. The local server's backends apply them too."""

from __future__ import annotations

import pickletools
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .. import runtimes
from ..errors import SetupError, WorkbenchError, nearest
from ..runtimes import Graph
from ..runtimes.torch import positions
from ..signature import TensorSpec, matches
from .findings import Fault, warning
from .generate import config_type

Fields = Mapping[str, Any]


def faults(config: Fields, backend: str, file: Path) -> Iterator[Fault]:
    try:
        if backend == "pytorch":
            yield from _torchscript(config, file)
        else:
            runtime = runtimes.runtime(backend)
            runtime.files(file)
            yield from _graph(config, runtime.graph(file), exact=backend == "onnxruntime")
    except SetupError as error:
        yield warning(1, f"{file.name} was not checked:", str(error))
    except WorkbenchError as error:
        yield Fault(1, "The model file cannot be served:", str(error))


def _supplied(config: Fields) -> list[str]:
    """The inputs that Triton feeds by itself."""
    sequence = config.get("sequence_batching", {})
    return [
        *(entry.get("name", "") for entry in sequence.get("control_input", ())),
        *(state.get("input_name", "") for state in sequence.get("state", ())),
        *(name for entry in config.get("batch_input", ()) for name in entry.get("target_name", ())),
    ]


def _graph(config: Fields, graph: Graph, exact: bool) -> Iterator[Fault]:
    batching = int(config.get("max_batch_size", 0)) > 0
    scattered = {name for entry in config.get("batch_output", ()) for name in entry.get("target_name", ())}
    for side, specs in (("input", graph.inputs), ("output", graph.outputs)):
        known = {spec.name: spec for spec in specs}
        for index, tensor in enumerate(config.get(side, ())):
            at, name = f"{side}[{index}]", tensor.get("name", "")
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
        given = {tensor.get("name") for tensor in config["input"]} | set(_supplied(config))
        for spec in (spec for spec in graph.inputs if spec.name not in given):
            yield Fault("input", f"The model file's input {spec.name!r} is not in the config.", f"Add it: {spec}.")
    names = [spec.name for spec in graph.inputs]
    for name in (name for name in _supplied(config) if name not in names):
        yield Fault(
            "sequence_batching", f"Triton would feed {name!r}, which the model file lacks.", nearest(name, names)
        )


def _shape(at: str, who: str, tensor: Fields, spec: TensorSpec, batching: bool, exact: bool) -> Iterator[Fault]:
    dims = [int(dim) for dim in (tensor["reshape"].get("shape", ()) if "reshape" in tensor else tensor["dims"])]
    whole, real = [-1] * batching + dims, list(spec.shape)
    has = f"the model file has {real}"
    fix = f"Use dims: {real[batching:]}." if real[batching:] else "Use dims: [1] with reshape { shape: [] }."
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
        rule = " ONNX outputs must match exactly." * exact
        yield Fault(at, f"{who} has the shape {whole}, but {has}.{rule}", fix)


def _forward_arguments(file: Path) -> list[tuple[str, str, bool]] | None:
    """(name, type, whether required) of `forward`, from the archive's source text. Nothing is unpickled or run."""
    try:
        with zipfile.ZipFile(file) as archive:
            root = archive.namelist()[0].partition("/")[0]
            listing = pickletools.genops(archive.open(f"{root}/data.pkl"))
            module, name = next(str(arg) for op, arg, _ in listing if op.name == "GLOBAL").split()
            code = archive.read(f"{root}/code/{module.replace('.', '/')}.py").decode()
    except (OSError, zipfile.BadZipFile, LookupError, StopIteration, ValueError):
        return None
    found = re.search(rf"^class {re.escape(name)}\b.*?def forward\((.*?)\) ->", code, re.DOTALL | re.MULTILINE)
    lines = found[1].split("\n")[1:] if found else []  # one argument a line, after `self`
    return [(m[1], m[2], "=" not in line) for line in lines if (m := re.match(r"\s*(\w+): (\w+)", line))]


def _torchscript(config: Fields, file: Path) -> Iterator[Fault]:
    arguments = _forward_arguments(file)
    if arguments is None:
        yield Fault(1, f"{file.name} is not TorchScript.", "Save the model with torch.jit.script(model).save(path).")
        return
    names = [name for name, *_ in arguments]
    inputs = [tensor.get("name", "") for tensor in config.get("input", ())] + _supplied(config)
    call = f"forward({', '.join(names)})"
    if [kind for _, kind, _ in arguments] == ["Dict"] or not inputs:
        return
    for name, kind, _ in arguments[: len(inputs)]:
        if kind not in ("Tensor", "List", "Optional"):
            yield Fault("input", f"{call} takes {name} as {kind}.", "Triton passes only tensors, lists or one dict.")
    places = positions(inputs, names)
    if not sum(required for *_, required in arguments) <= len(inputs) <= len(names):
        yield Fault("input", f"The config has {len(inputs)} input(s), but the model has {call}.", "Declare each once.")
    elif sorted(places) != list(range(len(inputs))) and not set(inputs) <= set(names):
        yield Fault("input", f"The indexes of {inputs} do not count from 0 up.", f"Number them as in {call}.")
    else:
        for index, (name, place) in enumerate(zip(inputs, places, strict=True)):
            stem = name.partition("__")[0]
            if stem in names and stem != names[place]:
                cause = "The suffixes contradict the names" if "__" in name else "The order contradicts the names"
                problem = f"{cause}: {name!r} would be passed as {names[place]!r} in {call}."
                yield warning(f"input[{index}].name", problem, f"Name it {stem}__{names.index(stem)}.")
