"""Whether a model file gets batching: by default only if the probe shows that its rows are independent."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..config.generate import DEFAULT_BATCH
from ..errors import ConfigError, WorkbenchError, WorkbenchWarning
from ..tensors import DTYPES, convert, datatype_of
from ..tensors.shapes import fit_request
from ..tensors.specs import TensorSpec
from . import frameworks, probe
from .frameworks import Arrays, Graph, name_example, torchscript
from .frameworks.torch import NoAxes

_KEEP_OFF = "Pass max_batch_size=0 to keep it off without this warning."


def has_open_rows(spec: TensorSpec) -> bool:
    return spec.shape[:1] == (-1,)


def fit_example(example: Any, inputs: Sequence[TensorSpec]) -> Arrays:
    """The user's example in the datatypes and ranks that the model takes."""
    values = name_example(example, [spec.name for spec in inputs])
    arrays = {}
    for spec in inputs:
        if spec.name not in values:
            raise ConfigError(f"example= lacks the input {spec}. Give a tuple of all inputs in order, or a dict.")
        try:
            array = convert(values[spec.name], spec.datatype)
        except WorkbenchError as error:
            raise error.about(f"example=, input {spec.name!r}") from None
        shape = fit_request(array.shape, spec.shape, has_open_rows(spec))
        if shape is None or not array.size:
            raise ConfigError(f"example= has the shape {list(array.shape)} for the input {spec}. Give one batch of it.")
        arrays[spec.name] = array.reshape(shape)
    return arrays


def decide(backend: str, file: Path, graph: Graph, asked: int | None) -> tuple[int, str]:
    """The `max_batch_size` for a model, given the one that was `asked` for, and a notice for the user, or ""."""
    fixed = [spec for spec in graph.inputs + graph.outputs if not has_open_rows(spec)]
    if asked is not None:
        if asked and fixed:
            raise ConfigError(
                f"max_batch_size={asked} needs an open first axis on every tensor, but the model has {fixed[0]}. "
                "Leave max_batch_size out, or export the model with a dynamic batch axis."
            )
        verdict = probe.examine(backend, file, graph) if asked not in (0, 1) else probe.Verdict()
        return asked, _mixing(asked, verdict) if verdict.mixes else ""
    if backend == "pytorch" and any(spec.datatype == "BYTES" for spec in graph.inputs + graph.outputs):
        return 0, ""  # Triton's PyTorch backend takes text only as a flat list
    if not graph.counts_other and not any(map(has_open_rows, graph.inputs)):
        return 0, ""  # it has no batch axis to begin with
    if fixed or graph.counts_other:
        reason = graph.counts_other or f"not every tensor has an open first axis ({fixed[0]})"
        choice = "" if fixed else " If its rows are independent, pass max_batch_size=32."
        return 0, f"batching is off, because {reason}. {_KEEP_OFF}{choice}"
    verdict = probe.examine(backend, file, graph)
    if verdict.independent:
        return DEFAULT_BATCH, ""
    forward = torchscript.read(file) if backend == "pytorch" else None
    if forward and forward.training:
        return 0, f"batching is off, because {verdict.reason}. It {torchscript.TRAINING} {torchscript.TRAINING_FIX}"
    if verdict.mixes:
        return 0, f"batching is off, because {verdict.reason}. {_KEEP_OFF} With max_batch_size=32 it batches anyway."
    return 0, (
        f"batching is off, because nothing shows that its rows are independent: {verdict.reason}. Pass example= with "
        f"a few real rows to try it on those, or max_batch_size=32 if you know that they are. {_KEEP_OFF}"
    )


def _mixing(size: int, verdict: probe.Verdict) -> str:
    return (
        f"max_batch_size={size} joins requests, but {verdict.reason}, so callers will get answers that depend on one "
        "another. Use max_batch_size=0."
    )


def warn(file: Path, notice: str) -> None:
    if notice:
        warnings.warn(f"{file}: {notice}", WorkbenchWarning, stacklevel=4)


def check(config: Mapping[str, Any], backend: str, file: Path, *, chosen: bool, example: Any = None) -> None:
    """Run a model file against a config, in JSON form, that was not made from it. The config must pass `model_rules`.

    A config that was `chosen` for this file wins, with a warning if it batches rows that mix. One that was made for
    earlier weights is refused in that case, and draws a warning if the probe cannot tell.
    """
    tensors = [*config.get("input", ()), *config.get("output", ())]
    fed_by_triton = any(key in config for key in ("sequence_batching", "batch_input", "batch_output"))
    if fed_by_triton or any(tensor.get("allow_ragged_batch") for tensor in tensors):
        return
    size = int(config.get("max_batch_size", 0))
    inputs = [_spec(tensor, size > 0) for tensor in config.get("input", ())]
    outputs = [_spec(tensor, size > 0) for tensor in config.get("output", ())]
    graph = Graph(inputs, outputs)
    if backend == "pytorch":
        _refuse_scalars(file, graph)
    if size < 2:
        return
    if backend != "pytorch":
        declared = frameworks.runtime(backend).graph(file)
        graph = Graph(inputs or declared.inputs, outputs or declared.outputs, words=declared.words)
    if example is not None:
        graph.example = fit_example(example, graph.inputs)
    verdict = probe.examine(backend, file, graph)
    if chosen:
        warn(file, _mixing(size, verdict) if verdict.mixes else "")
    elif verdict.mixes:
        raise ConfigError(
            f"its config joins requests (max_batch_size: {size}), but in {file} {verdict.reason}. "
            f"Pass max_batch_size=0 and overwrite=True, or max_batch_size={size} to batch anyway."
        )
    elif not verdict.independent:
        notice = (
            f"it keeps the model's max_batch_size of {size}, but nothing shows that its rows are independent: "
            f"{verdict.reason}. Pass example= with a few real rows, or max_batch_size= to choose."
        )
        warn(file, notice)


def _spec(tensor: Mapping[str, Any], batching: bool) -> TensorSpec:
    """A config's tensor as the model file sees it."""
    dims = tensor["reshape"].get("shape", ()) if "reshape" in tensor else tensor.get("dims", ())
    shape = tuple(int(dim) for dim in dims)
    return TensorSpec(tensor["name"], datatype_of(tensor["data_type"]), (-1, *shape) if batching else shape)


def _refuse_scalars(file: Path, graph: Graph) -> None:
    """Only a run shows for certain that TorchScript returns a 0-d tensor. Any other failure may be the data's."""
    torch = frameworks.runtime("pytorch")
    if torch.needs_own_process(file):
        return
    shapes = {spec.name: [abs(size) for size in spec.shape] for spec in graph.inputs}
    ones = {spec.name: np.ones(shapes[spec.name], DTYPES[spec.datatype]) for spec in graph.inputs}
    try:
        torch.load(file, list(ones), [spec.name for spec in graph.outputs], frameworks.cores(), None)(ones)
    except NoAxes:
        raise
    except Exception:
        return
