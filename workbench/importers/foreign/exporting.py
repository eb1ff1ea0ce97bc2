"""From a torch module to an ONNX file, and the check that one gives the other's answers."""

from __future__ import annotations

import contextlib
import hashlib
import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...engines import frameworks
from ...engines.frameworks import Arrays, Predictor
from ...errors import ConfigError, WorkbenchError

if TYPE_CHECKING:
    from onnx import ModelProto
    from onnx_ir import Graph
    from torch.export import ExportedProgram
    from torch.nn import Module

_OPSET = 20  # the first with GELU as one operator
_ONE_FILE_BYTES = 2**31 - 2**27  # protobuf's limit, less room for the graph
_RELATIVE_ERRORS = {"fp16": 0.05, "int8": 0.3}  # beyond these, a variant is broken and not just coarser


@contextlib.contextmanager
def quietly(action: str, advice: str) -> Iterator[None]:
    """Keep the libraries' chatter from the user, and say what failed in their terms."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    except WorkbenchError:
        raise
    except Exception as error:  # each library has a tree of its own
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        gist = str(cause).strip().partition("\n")[0][:300].rstrip(".")
        raise ConfigError(f"cannot {action} ({type(cause).__name__}: {gist}). {advice}") from error
    finally:
        logging.disable(disabled)


def trace(module: Module, example: Arrays, open_axes: Mapping[str, Sequence[int]]) -> ExportedProgram:
    """`module` takes the example's arrays by place. Of the `open_axes`, those that its code fixes stay fixed."""
    import torch

    tensors = tuple(torch.from_numpy(array.copy()) for array in example.values())
    shapes = tuple(dict.fromkeys(open_axes[name], torch.export.Dim.AUTO) for name in example)
    advice = "Its code may branch on a tensor's values. Save it with torch.jit.script, and add the .pt file."
    with quietly("trace it with torch.export", advice), torch.no_grad():
        return torch.export.export(module, tensors, dynamic_shapes=(shapes,))


def digest(program: ExportedProgram) -> str:
    """Of the code that was traced, its shapes and its weights."""
    import torch

    found = hashlib.sha256(program.graph_module.code.encode())
    for node in program.graph.find_nodes(op="placeholder"):
        found.update(repr(node.meta.get("val")).encode())
    for tensor in (*program.state_dict.values(), *program.constants.values()):
        if isinstance(tensor, torch.Tensor):
            found.update(tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy())
    return found.hexdigest()


def to_onnx(program: ExportedProgram, inputs: Sequence[str], outputs: Sequence[str]) -> ModelProto:
    import torch

    with quietly("export it to ONNX", "Save it with torch.jit.script or torch.jit.trace, and add the .pt file."):
        exported = torch.onnx.export(
            program,
            (),
            opset_version=_OPSET,
            custom_translation_table={torch.ops.aten.embedding.default: _embedding},
            verbose=False,
        )
        _name_tensors(exported.model.graph, inputs, outputs)
        model = exported.model_proto
    _tidy(model)
    return model


def _embedding(
    weight: Any, indices: Any, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Any:
    """ONNX counts a negative index from the end, where torch refuses it. So it is sent past the end."""
    from onnxscript import opset20 as operators

    zero, beyond = (operators.CastLike(operators.Constant(value_int=value), indices) for value in (0, 2**31 - 1))
    return operators.Gather(weight, operators.Where(operators.Less(indices, zero), beyond, indices))


def _name_tensors(graph: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """The exporter's own option for this lets a name such as "embedding" clash with an inner tensor's."""
    ends = [*graph.inputs, *graph.outputs]
    names = [*inputs, *outputs]
    inner = [*graph.initializers.values(), *(value for node in graph.all_nodes() for value in node.outputs)]
    for value in inner:
        if value.name in names:
            value.name = f"{value.name}.inner"
    for value, name in zip(ends, names, strict=True):
        value.name = name


def _tidy(model: ModelProto) -> None:
    """Drop the exporter's notes, which hold this machine's paths, and give every input's first axis one name."""
    graph = model.graph
    values = [*graph.input, *graph.output, *graph.value_info]
    for item in (model, graph, *graph.node, *graph.initializer, *values):
        item.ClearField("metadata_props")
    first_axes = {dim.dim_param for value in graph.input for dim in value.type.tensor_type.shape.dim[:1]} - {""}
    for value in (*graph.input, *graph.output):
        for dim in value.type.tensor_type.shape.dim[:1]:
            if dim.dim_param in first_axes:
                dim.dim_param = "batch"


def save(model: ModelProto, folder: Path) -> Path:
    import onnx

    folder.mkdir(parents=True, exist_ok=True)
    file = folder / "model.onnx"
    size = sum(len(tensor.raw_data) for tensor in model.graph.initializer)
    onnx.save(model, file, save_as_external_data=size > _ONE_FILE_BYTES, location="model.onnx.data")
    return file


def predictor(file: Path) -> Predictor:
    onnx = frameworks.runtime("onnxruntime")
    graph = onnx.graph(file)
    inputs = [spec.name for spec in graph.inputs]
    outputs = [spec.name for spec in graph.outputs]
    with quietly("load its ONNX form in ONNX Runtime", "Leave precision= out, or add it as TorchScript."):
        return onnx.load(file, inputs, outputs, frameworks.cores(), None)


def variant(file: Path, precision: str, trials: Sequence[Arrays], scratch: Path) -> Path:
    """The model in another precision, under `scratch`. It is refused if its answers are far off."""
    import onnx

    from . import precision as precisions

    if precision == "fp32":
        return file
    with quietly(f"convert it to {precision}", "Leave precision= out."):
        converted = save(precisions.convert(onnx.load(file), precision), scratch / precision)
    original, coarser = predictor(file), predictor(converted)
    for arrays in trials:
        expected = original(arrays)
        with quietly(f"run it in {precision}", "Leave precision= out."):
            given = coarser(arrays)
        for name, array in expected.items():
            error = _relative_error(given[name], array)
            if not error <= _RELATIVE_ERRORS[precision]:
                size = f"is off by {error:.0%}" if np.isfinite(error) else "has another shape, or overflows"
                raise ConfigError(f"in {precision}, its output {name!r} {size}. Leave precision= out.")
    return converted


def _relative_error(given: np.ndarray, expected: np.ndarray) -> float:
    """For classes and other whole numbers, the share that differs."""
    if given.shape != expected.shape:
        return np.inf
    if expected.dtype.kind != "f":
        return float(np.mean(given != expected)) if given.size else 0
    finite = np.isfinite(expected)
    wanted = expected[finite].astype(np.float64)
    return float(np.linalg.norm(given[finite] - wanted) / max(np.linalg.norm(wanted), 1e-12))


def difference(given: np.ndarray, expected: np.ndarray, tolerance: float) -> str:
    """How an output differs, as the end of a sentence, or "". `tolerance` is a share of its largest value."""
    if given.shape != expected.shape:
        return f"has the shape {list(given.shape)} in place of {list(expected.shape)}"
    if expected.dtype.kind == "f":
        largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=1e-3))
        wrong = ~np.isclose(given, expected, rtol=0, atol=tolerance * largest, equal_nan=True)
    else:
        wrong = given != expected
    if not wrong.any():
        return ""
    return f"holds {given[wrong].flat[0]} in place of {expected[wrong].flat[0]}"
