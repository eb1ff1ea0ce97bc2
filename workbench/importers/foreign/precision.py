"""FP16 and INT8 variants of an ONNX model. Its inputs and outputs keep their datatypes."""

from __future__ import annotations

import collections
import warnings

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ...errors import ConfigError

_SMALLEST_WEIGHT = 1024  # elements; a smaller tensor is not worth its error
_OPSET = 18


def convert(model: ModelProto, precision: str) -> ModelProto:
    """`precision` is "fp16" or "int8". The model may be changed in place."""
    if precision == "fp16":
        return _to_fp16(model)
    return _to_int8(model)


def _to_fp16(model: ModelProto) -> ModelProto:
    from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    with warnings.catch_warnings(action="ignore"):  # of each constant that is cut to FP16's range
        # In FP16, the sum in a softmax moves with the padding that a row gets from its batch.
        converted = convert_float_to_float16(
            model, keep_io_types=True, op_block_list=[*DEFAULT_OP_BLOCK_LIST, "Softmax"]
        )
    OnnxModel.graph_topological_sort(converted.graph)
    return converted


def _to_int8(model: ModelProto) -> ModelProto:
    opset = max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    if opset < _OPSET:
        model = onnx.version_converter.convert_version(model, _OPSET)
    if not _Quantizer(model.graph).run():
        raise ConfigError('it has no FP32 weights that are large enough for precision="int8". Leave precision= out.')
    return model


class _Quantizer:
    """Stores large weights in 8 bits, and multiplies matrices in 8 bits.

    The usual dynamic quantization scales a whole batch by its largest value, so a row's answer moves with its
    neighbours. Here each vector that meets a weight matrix has a scale of its own.
    """

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        inputs = {value.name for value in graph.input}
        self._weights = {
            tensor.name: tensor
            for tensor in graph.initializer
            if tensor.data_type == TensorProto.FLOAT
            and len(tensor.dims) > 1
            and np.prod(tensor.dims) >= _SMALLEST_WEIGHT
            and tensor.name not in inputs
        }
        self._uses = collections.Counter(name for node in graph.node for name in node.input)
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []
        self._quantized: dict[str, tuple[str, str]] = {}  # for each activation, its 8-bit form and its scales
        self._replaced: set[str] = set()

    def run(self) -> bool:
        """Whether there was anything to quantize."""
        self._zero = self._constant(np.array(128, np.uint8))
        for node in self._graph.node:
            weight = next((name for name in node.input[:2] if name in self._weights and self._uses[name] == 1), None)
            if weight is None:
                self._nodes.append(node)
            elif _is_plain_product(node, self._weights[weight]):
                self._multiply(node)
            elif node.op_type in ("Conv", "Gather"):
                self._store_only(weight)
                self._nodes.append(node)
            else:
                self._nodes.append(node)

        graph = self._graph
        kept = [tensor for tensor in graph.initializer if tensor.name not in self._replaced]
        for field, items in ((graph.initializer, kept + self._constants), (graph.node, self._nodes)):
            del field[:]
            field.extend(items)
        del graph.value_info[:]
        return bool(self._replaced)

    def _constant(self, array: np.ndarray) -> str:
        name = f"int8.constant.{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(array, name))
        return name

    def _node(self, kind: str, *inputs: str, output: str = "", **attributes: object) -> str:
        output = output or f"int8.{kind}.{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    def _take(self, name: str) -> np.ndarray:
        self._replaced.add(name)
        return numpy_helper.to_array(self._weights[name])

    def _store_only(self, name: str) -> None:
        """The file shrinks, and ONNX Runtime makes FP32 of it again at load. Its 8-bit convolutions are slower."""
        weight = self._take(name)
        levels, scales = _rounded(weight, tuple(range(1, weight.ndim)), 127)
        floats = self._node("Cast", self._constant(levels), to=TensorProto.FLOAT)
        self._node("Mul", floats, self._constant(scales), output=name)

    def _multiply(self, node: NodeProto) -> None:
        weight = self._take(node.input[1])
        if _attributes(node).get("transB"):
            weight = weight.T
        # With 7 bits, sums cannot saturate on processors that lack the VNNI instructions.
        levels, column_scales = _rounded(weight, (0,), 63)
        vectors, row_scales = self._quantize(node.input[0])
        sums = self._node("MatMulInteger", vectors, self._constant(levels), self._zero)
        floats = self._node("Cast", sums, to=TensorProto.FLOAT)
        scaled = self._node("Mul", floats, self._constant(column_scales[0]))
        if len(node.input) > 2 and node.input[2]:
            self._node("Add", self._node("Mul", scaled, row_scales), node.input[2], output=node.output[0])
        else:
            self._node("Mul", scaled, row_scales, output=node.output[0])

    def _quantize(self, name: str) -> tuple[str, str]:
        if name not in self._quantized:
            last_axis = self._constant(np.array([-1]))
            highest = self._node("ReduceMax", name, last_axis)
            lowest = self._node("ReduceMin", name, last_axis)
            largest = self._node("Max", highest, self._node("Neg", lowest), self._constant(np.array(1e-20, np.float32)))
            scaled = self._node("Mul", name, self._node("Reciprocal", largest))
            step = self._constant(np.array(1 / 127, np.float32))
            self._quantized[name] = (
                self._node("QuantizeLinear", scaled, step, self._zero),
                self._node("Mul", largest, step),
            )
        return self._quantized[name]


def _attributes(node: NodeProto) -> dict[str, object]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _is_plain_product(node: NodeProto, weight: TensorProto) -> bool:
    """Whether a node is vectors times this matrix, with a bias at most."""
    if node.op_type not in ("MatMul", "Gemm") or node.input[1] != weight.name or len(weight.dims) != 2:
        return False
    attributes = _attributes(node)
    return not attributes.get("transA") and attributes.get("alpha", 1) == attributes.get("beta", 1) == 1


def _rounded(weight: np.ndarray, axes: tuple[int, ...], most: int) -> tuple[np.ndarray, np.ndarray]:
    """Whole numbers up to `most` either way, and the scales that make the weights of them."""
    scales = np.maximum(np.abs(weight).max(axis=axes, keepdims=True), np.float32(1e-20)) / np.float32(most)
    return np.rint(weight / scales).astype(np.int8), scales
