"""Whether a model gets batching: by default only if the probe shows that its rows are independent."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ..config.generate import DEFAULT_BATCH
from ..config.model_config import Config
from ..errors import ConfigError, WorkbenchError, WorkbenchWarning
from ..tensors import DTYPES, convert, datatype_of
from ..tensors.description import Description
from ..tensors.shapes import fit_request
from ..tensors.specs import TensorSpec
from . import config_json, frameworks, probe
from .config_json import Fields
from .frameworks import Arrays, Graph, name_example, torchscript
from .frameworks.torch import NoAxes

_CHOICES = ("max_batch_size", "dynamic_batching", "queue_delay_ms")
_KEEP_OFF = "Pass max_batch_size=0 to keep it off without this warning."


def has_open_rows(spec: TensorSpec) -> bool:
    return spec.shape[:1] == (-1,)


def fit_example(example: object, inputs: Sequence[TensorSpec]) -> Arrays:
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
        if asked in (0, 1):
            return asked, ""
        verdict = probe.examine(backend, file, graph)
        return asked, _mixing(asked, verdict, backend) if verdict.mixes else ""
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
    return 0, f"batching is off, because {_unproven(verdict)} {_KEEP_OFF}"


def _unproven(verdict: probe.Verdict) -> str:
    example = "example= with a few real rows to try it on those, or " if verdict.loads else ""
    return (
        f"nothing shows that its rows are independent: {verdict.reason}. "
        f"Pass {example}max_batch_size=32 if you know that they are."
    )


def _unbatched_size(backend: str) -> int:
    """The `max_batch_size` that stops rows from being joined. Python code still needs its batch axis."""
    return 1 if backend == "python" else 0


def _mixing(size: int, verdict: probe.Verdict, backend: str) -> str:
    return (
        f"max_batch_size={size} joins requests, but {verdict.reason}, so callers will get answers that depend on one "
        f"another. Use max_batch_size={_unbatched_size(backend)}."
    )


def warn(file: Path, notice: str) -> None:
    if notice:
        warnings.warn(f"{file}: {notice}", WorkbenchWarning, stacklevel=4)


def is_chosen(options: Mapping[str, object]) -> bool:
    """Whether the options of a call settle how requests are batched."""
    return any(options.get(name) is not None for name in _CHOICES)


def examine(config: Fields, backend: str, file: Path, example: object) -> probe.Verdict | None:
    """What the probe makes of a model under a config in JSON form, or None if the config joins no plain rows."""
    if config_json.max_batch_size(config) < 2 or _is_fed_by_triton(config):
        return None
    graph = _graph(config)
    if backend == "python":
        # The kit never joins the requests of a decoupled model, and `map` does not take one.
        if Description(config).signature.decoupled or not graph.inputs:
            return None
    elif backend != "pytorch":
        declared = frameworks.runtime(backend).graph(file)
        graph = Graph(graph.inputs or declared.inputs, graph.outputs or declared.outputs, words=declared.words)
    if example is not None:
        graph.example = fit_example(example, graph.inputs)
    if backend == "python":
        return probe.examine_python(file, config, graph)
    return probe.examine(backend, file, graph)


def one_row_at_a_time(config: Config) -> Config:
    """A config that joins no rows, and in which the model still sees a batch axis."""
    return config.replace(max_batch_size=1, dynamic_batching=False)


def one_row_notice(verdict: probe.Verdict) -> str:
    """Why a config from `inputs=` and `outputs=` takes one row at a time, and how to choose otherwise."""
    start = "batching is off, and a request takes one row, because"
    keep = "Pass max_batch_size=1 to keep it so without this warning."
    if verdict.mixes:
        return f"{start} {verdict.reason}. {keep} With max_batch_size=32 it batches anyway."
    return f"{start} {_unproven(verdict)} {keep}"


def hold_to(config: Fields, backend: str, verdict: probe.Verdict, chosen: bool) -> str:
    """Hold a config that was not made for a model to the probe's verdict. Returns a notice for the user, or "".

    A config that was `chosen` for this model wins, with a notice if it batches rows that mix. One that was made for an
    earlier version is refused in that case, and draws a notice if the probe cannot tell.
    """
    size = config_json.max_batch_size(config)
    if chosen:
        return _mixing(size, verdict, backend) if verdict.mixes else ""
    if verdict.mixes:
        raise ConfigError(
            f"its config joins requests (max_batch_size: {size}), but {verdict.reason}. Pass "
            f"max_batch_size={_unbatched_size(backend)} and overwrite=True, or max_batch_size={size} to batch anyway."
        )
    if verdict.independent:
        return ""
    example = "example= with a few real rows, or " if verdict.loads else ""
    return (
        f"it keeps the model's max_batch_size of {size}, but nothing shows that its rows are independent: "
        f"{verdict.reason}. Pass {example}max_batch_size= to choose."
    )


def pads_its_outputs(config: Fields) -> bool:
    """Whether an output has an open axis that no input has, as with a tokenizer that pads a batch to one length."""
    graph = _graph(config)
    open_inputs = any(-1 in spec.shape[1:] for spec in graph.inputs)
    return not open_inputs and any(-1 in spec.shape[1:] for spec in graph.outputs)


def _is_fed_by_triton(config: Fields) -> bool:
    """Whether the model is given more than, or other than, the rows of its requests."""
    if any(key in config for key in ("sequence_batching", "batch_input", "batch_output")):
        return True
    return any(tensor.get("allow_ragged_batch") for tensor in config.get("input", ()))


def _graph(config: Fields) -> Graph:
    batching = config_json.max_batch_size(config) > 0
    inputs = [_spec(tensor, batching) for tensor in config.get("input", ())]
    outputs = [_spec(tensor, batching) for tensor in config.get("output", ())]
    return Graph(inputs, outputs)


def _spec(tensor: Fields, batching: bool) -> TensorSpec:
    """A config's tensor as the model file sees it."""
    shape = tuple(config_json.model_dims(tensor))
    return TensorSpec(tensor["name"], datatype_of(tensor["data_type"]), (-1, *shape) if batching else shape)


def refuse_scalars(config: Fields, file: Path) -> None:
    """Only a run shows for certain that TorchScript returns a 0-d tensor. Any other failure may be the data's."""
    torch = frameworks.runtime("pytorch")
    if _is_fed_by_triton(config) or torch.needs_own_process(file):
        return
    graph = _graph(config)
    shapes = {spec.name: [abs(size) for size in spec.shape] for spec in graph.inputs}
    ones = {spec.name: np.ones(shapes[spec.name], DTYPES[spec.datatype]) for spec in graph.inputs}
    try:
        torch.load(file, list(ones), [spec.name for spec in graph.outputs], frameworks.cores(), None)(ones)
    except NoAxes:
        raise
    except Exception:
        return
