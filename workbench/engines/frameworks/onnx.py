"""ONNX models, run by ONNX Runtime."""

from __future__ import annotations

import copy
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from ..._helpers.files import os_errors
from ...errors import ConfigError, FileError, FormatError, SetupError
from ...tensors import datatype_of, objects
from ...tensors.specs import TensorSpec
from . import Arrays, DynamicAxes, Graph, Predictor

if TYPE_CHECKING:
    from google.protobuf.message import Message
    from onnx import ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto

# Exporters make up such names for axes that they know nothing about.
_UNNAMED_AXIS = re.compile(r"|unk__\d+|.*_dim_\d+|.*_dynamic_axes_\d+|\?|None|-1|(p2o\.)?DynamicDimension\.\d+")
# ONNX Runtime's optimizers write these without a domain, as if they were ONNX's own.
_RUNTIME_OPERATORS = {"SimplifiedLayerNormalization", "MemcpyFromHost", "MemcpyToHost"}
_VOCABULARIES = ("cats_strings", "keys_strings", "pool_strings")


def _read(path: Path) -> ModelProto:
    """The model without its large weights. One `add` or `lint` asks several times, so large files are remembered."""
    with os_errors("read", path):
        status = path.stat()
    if status.st_size <= 2**23:
        return _outline.__wrapped__(path)  # past the cache
    return _outline(path, status.st_ino, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=8)
def _outline(path: Path, *identity: int) -> ModelProto:
    """`identity` is only part of the cache's key."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        with os_errors("read", path):
            model = onnx.load(path, format="protobuf", load_external_data=False)
        for tensor in model.graph.initializer:
            if math.prod(tensor.dims) > 1024:  # small ones may hold shapes
                tensor.ClearField("raw_data")
        if model.graph.output:
            return model.FromString(model.SerializeToString())  # only a copy lets go of the weights' memory
    except DecodeError:
        pass
    raise FormatError(f"{path} is not an ONNX model. It may be cut short, or be a Git LFS pointer.")


def _weights(message: Message) -> Iterator[TensorProto]:
    """Every tensor in a model, those in subgraphs, functions and attributes too."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name != "ValueInfoProto":
            for item in [value] if hasattr(value, "ListFields") else value:
                yield from _weights(item)


def files(path: Path) -> dict[str, Path]:
    found = {"model.onnx": path}
    for tensor in _weights(_read(path)):
        for name in (entry.value for entry in tensor.external_data if entry.key == "location"):
            if Path(name).is_absolute() or ".." in Path(name).parts or name == "model.onnx":
                raise ConfigError(f"{path} keeps weights at {name!r}, which cannot move with it. Save it again.")
            if not (path.parent / name).is_file():
                raise FileError(f"{path} keeps weights in {name!r}, which is not beside it.")
            found[name] = path.parent / name
    return found


def graph(path: Path, example: object = None, dynamic_axes: DynamicAxes | None = None) -> Graph:
    import onnx

    model = _read(path)
    weights = {tensor.name for tensor in model.graph.initializer}
    first_axes: set[str] = set()
    unranked: set[str] = set()

    def spec(value: ValueInfoProto) -> TensorSpec:
        if not value.type.HasField("tensor_type"):
            raise ConfigError(
                f"{path}: {value.name!r} is a sequence or a map, and Triton serves only tensors. "
                "Export the model again without it (skl2onnx: zipmap=False)."
            )
        tensor = value.type.tensor_type
        if not tensor.HasField("shape") and value.name not in weights:
            unranked.add(value.name)
        if value.name not in weights:
            first_axes.update(dim.dim_param for dim in tensor.shape.dim[:1])
        shape = tuple(dim.dim_value if dim.dim_value > 0 else -1 for dim in tensor.shape.dim)
        return TensorSpec(value.name, datatype_of(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)), shape)

    inputs = [spec(value) for value in model.graph.input if value.name not in weights]
    outputs = [spec(value) for value in _outputs(path, model)]
    defaults = [spec(value) for value in model.graph.input if value.name in weights]
    found = Graph(inputs, outputs, frozenset(unranked), defaults)
    standard = {node.op_type for node in model.graph.node if node.domain in ("", "ai.onnx")} - _RUNTIME_OPERATORS
    found.unknown_operators = sorted(name for name in standard if not onnx.defs.has(name))
    first_axes = {name for name in first_axes if not _UNNAMED_AXIS.fullmatch(name)}
    if len(first_axes) > 1:
        found.counts_other = f"the first axes of its tensors have different names, {sorted(first_axes)}"
    if any(tensor.datatype == "BYTES" for tensor in inputs):
        found.words = _words(model)
    return found


def _outputs(path: Path, model: ModelProto) -> list[ValueInfoProto]:
    """The outputs as ONNX Runtime sees them, which is what Triton holds a config to.

    It works out their shapes from the graph, and joins those with what the file declares.
    """
    import onnx

    undeclared = copy.deepcopy(model)
    del undeclared.graph.output[:]
    try:
        inferred = onnx.shape_inference.infer_shapes(undeclared).graph.value_info
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):  # ONNX Runtime knows more operators
        return list(model.graph.output)
    found = {value.name: value.type.tensor_type for value in inferred}
    outputs = [copy.deepcopy(value) for value in model.graph.output]
    for value in outputs:
        if value.name not in found or not value.type.HasField("tensor_type"):
            continue
        declared = value.type.tensor_type
        actual = found[value.name]
        if actual.elem_type not in (declared.elem_type, onnx.TensorProto.UNDEFINED):
            name = onnx.TensorProto.DataType.Name
            raise FormatError(
                f"{path} declares {value.name!r} as {name(declared.elem_type)}, but its graph gives "
                f"{name(actual.elem_type)}, which ONNX Runtime refuses. Export the model again."
            )
        if actual.HasField("shape"):
            _join_shapes(declared, actual)
    return outputs


def _join_shapes(declared: TypeProto.Tensor, actual: TypeProto.Tensor) -> None:
    """Fill in the sizes that `declared` leaves open. If the two contradict each other, only what they share is left."""
    if not declared.HasField("shape"):
        declared.shape.CopyFrom(actual.shape)
    elif len(declared.shape.dim) != len(actual.shape.dim):
        declared.ClearField("shape")
    else:
        pairs = zip(declared.shape.dim, actual.shape.dim, strict=True)
        differing = [(dim, other.dim_value) for dim, other in pairs if dim.dim_value != other.dim_value]
        contradict = any(dim.dim_value > 0 and size > 0 for dim, size in differing)
        for dim, size in differing:
            if contradict:
                dim.ClearField("dim_value")
            elif size > 0:
                dim.dim_value = size


def _words(model: ModelProto) -> list[str]:
    """Some of the texts that each encoder or vectorizer looks for."""
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    tables = [attribute.strings for attribute in attributes if attribute.name in _VOCABULARIES]
    return [text.decode(errors="replace") for table in tables for text in table[:50]]


def _has_loop(nodes: Iterable[NodeProto]) -> bool:
    for node in nodes:
        if node.op_type == "Loop" or any(_has_loop(attribute.g.node) for attribute in node.attribute):
            return True
    return False


def needs_own_process(path: Path) -> bool:
    model = _read(path)
    return any(_has_loop(body.node) for body in (model.graph, *model.functions))


def _onnxruntime() -> ModuleType:
    # With its telemetry on, a forked child hangs at exit, waiting for a thread of the parent's.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def has_gpu() -> bool:
    return "CUDAExecutionProvider" in _onnxruntime().get_available_providers()


def load(path: Path, inputs: Sequence[str], outputs: Sequence[str], threads: int, gpu: int | None) -> Predictor:
    onnxruntime = _onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # a failure is raised anyway
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads leave the cores to others
    providers: list[str | tuple[str, dict[str, int]]] = ["CPUExecutionProvider"]
    if gpu is not None:
        onnxruntime.preload_dlls()  # CUDA's libraries may have come from pip, where the loader does not look
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": gpu}))
    session = onnxruntime.InferenceSession(str(path), options, providers)
    if gpu is not None and "CUDAExecutionProvider" not in session.get_providers():  # it falls back without a word
        raise SetupError(
            "ONNX Runtime could not start CUDA. Run: pip install 'onnxruntime-gpu[cuda,cudnn]', or pass gpus=False."
        )
    text = {value.name for value in session.get_inputs() if value.type == "tensor(string)"}
    declared = graph(path)  # a session does not tell a scalar from a tensor with no stated rank
    scalars = {spec.name for spec in declared.inputs if not spec.shape} - declared.unranked
    names = list(outputs)

    def predict(arrays: Arrays) -> Arrays:
        if text or scalars:
            arrays = {name: array.reshape(()) if name in scalars else array for name, array in arrays.items()}
            for name in text & arrays.keys():  # ONNX Runtime would turn b"a" into the text "b'a'"
                arrays[name] = objects([item.decode() for item in arrays[name].flat]).reshape(arrays[name].shape)
        answers = {}
        for index, array in enumerate(session.run(names, arrays)):
            answers[names[index]] = array if array.ndim else array.reshape(1)
        return answers

    return predict
