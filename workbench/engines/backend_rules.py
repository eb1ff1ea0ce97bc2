"""Lint rules that one backend adds to Triton's own, on the configuration alone. The engines apply them too."""

from __future__ import annotations

import re
from collections.abc import Mapping

from tritonclient.grpc.model_config_pb2 import ModelConfig

from ..config.faults import Fault, Faults, warning
from ..config.fields import backend, model_dims, tensors, type_name
from ..errors import nearest

_ACCELERATORS = {"gpu_execution_accelerator": ("tensorrt", "cuda"), "cpu_execution_accelerator": ("openvino",)}
_INDEXED = re.compile(r".*?__\d+")  # PyTorch's <name>__<index>
_BOOLEANS = ("true", "on", "1", "false", "off", "0")
_PYTORCH_SWITCHES = (
    "DISABLE_CUDNN",
    "DISABLE_OPTIMIZED_EXECUTION",
    "ENABLE_CACHE_CLEANING",
    "ENABLE_JIT_EXECUTOR",
    "ENABLE_JIT_PROFILING",
    "ENABLE_TENSOR_FUSER",
    "ENABLE_WEIGHT_SHARING",
    "INFERENCE_MODE",
)
_PRECISIONS = ("FP32", "FP16", "BF16", "INT8")
_TENSORRT_PARAMETERS = (
    "int8_calibration_table_name",
    "int8_use_native_calibration_table",
    "max_workspace_size_bytes",
    "precision_mode",
    "trt_auxiliary_streams",
    "trt_build_heuristics_enable",
    "trt_builder_optimization_level",
    "trt_context_memory_sharing_enable",
    "trt_cuda_graph_enable",
    "trt_detailed_build_log",
    "trt_dla_core",
    "trt_dla_enable",
    "trt_dump_ep_context_model",
    "trt_dump_subgraphs",
    "trt_engine_cache_enable",
    "trt_engine_cache_path",
    "trt_engine_cache_prefix",
    "trt_ep_context_embed_mode",
    "trt_ep_context_file_path",
    "trt_extra_plugin_lib_paths",
    "trt_force_sequential_engine_build",
    "trt_force_timing_cache",
    "trt_layer_norm_fp32_fallback",
    "trt_max_partition_iterations",
    "trt_min_subgraph_size",
    "trt_profile_max_shapes",
    "trt_profile_min_shapes",
    "trt_profile_opt_shapes",
    "trt_sparsity_enable",
    "trt_tactic_sources",
    "trt_timing_cache_enable",
    "trt_timing_cache_path",
)


def onnxruntime(proto: ModelConfig) -> Faults:
    if backend(proto) != "onnxruntime":
        return
    for index, tensor in enumerate(proto.input):
        if tensor.optional and (proto.max_batch_size > 0 or tensor.allow_ragged_batch):
            problem = f"Input {tensor.name!r} is optional, which ONNX Runtime does not allow with batching."
            yield Fault(f"input[{index}].optional", problem, "Remove optional, or set max_batch_size: 0.")
    for side, valid in _ACCELERATORS.items():
        for index, entry in enumerate(getattr(proto.optimization.execution_accelerators, side)):
            at = f"optimization.execution_accelerators.{side}[{index}]"
            if entry.name not in valid:
                yield Fault(at, f"Unknown accelerator {entry.name!r}.", nearest(entry.name, valid))
            elif entry.name == "tensorrt":
                yield from _tensorrt(at, entry.parameters)
    yield from _parameter(proto, "execution_mode", "0", "1")
    yield from _numbers(proto, "intra_op_thread_count", "inter_op_thread_count")
    yield from _switches(proto, "enable_mem_arena", "enable_mem_pattern")


def whole_number(text: str) -> int | None:
    """A parameter as Triton's backends read it, which is by its leading digits."""
    found = re.match(r"\s*[+-]?[0-9]+", text)
    return int(found[0]) if found else None


def _numbers(proto: ModelConfig, *names: str) -> Faults:
    for name, parameter in proto.parameters.items():
        if name in names and whole_number(parameter.string_value) is None:
            yield Fault(f"parameters[key={name}]", f"{name} is {parameter.string_value!r}.", "Use a whole number.")


def _switches(proto: ModelConfig, *names: str) -> Faults:
    for name, parameter in proto.parameters.items():
        if name in names and parameter.string_value.lower() not in _BOOLEANS:
            yield Fault(f"parameters[key={name}]", f"{name} is {parameter.string_value!r}.", "Use 'true' or 'false'.")


def _tensorrt(at: str, parameters: Mapping[str, str]) -> Faults:
    mode = parameters.get("precision_mode", "FP32")
    if mode not in _PRECISIONS:
        yield Fault(at, f"Unknown precision_mode {mode!r}.", f"Use one of {', '.join(_PRECISIONS)}.")
    for key in parameters:
        if key not in _TENSORRT_PARAMETERS:
            yield Fault(at, f"Unknown TensorRT parameter {key!r}.", nearest(key, _TENSORRT_PARAMETERS))


def _parameter(proto: ModelConfig, name: str, *valid: str) -> Faults:
    if name not in proto.parameters:
        return
    value = proto.parameters[name].string_value
    if value not in valid:
        yield Fault(f"parameters[key={name}]", f"{name} is {value!r}.", f"Use {' or '.join(map(repr, valid))}.")


def python(proto: ModelConfig) -> Faults:
    if backend(proto) == "python":
        yield from _parameter(proto, "FORCE_CPU_ONLY_INPUT_TENSORS", "yes", "no")


def pytorch(proto: ModelConfig) -> Faults:
    if backend(proto) != "pytorch" or proto.platform == "torch_aoti" or proto.runtime.endswith(".py"):
        return
    for side in ("input", "output"):
        if not getattr(proto, side):
            yield Fault("platform", f"There is no {side}, and PyTorch cannot work it out.", "Use Config.from_model.")
    for at, who, tensor in tensors(proto):
        if re.fullmatch(r"TYPE_(UINT(16|32|64)|BF16)", type_name(tensor)):
            yield Fault(
                f"{at}.data_type", f"{who} is {type_name(tensor)}, which PyTorch's backend lacks.", "Use another type."
            )
        axes = len(model_dims(tensor)) + (1 if proto.max_batch_size > 0 else 0)
        if type_name(tensor) == "TYPE_STRING" and axes > 1:
            yield Fault(f"{at}.dims", f"{who} is text with more than one axis.", "PyTorch takes text as a flat list.")
        if getattr(tensor, "optional", False):
            yield Fault(f"{at}.optional", f"{who} is optional, which TorchScript does not support.", "Remove optional.")
    yield from _numbers(proto, "INTRA_OP_THREAD_COUNT", "INTER_OP_THREAD_COUNT")
    yield from _switches(proto, *_PYTORCH_SWITCHES)
    yield from _pytorch_sequences(proto)
    if len(proto.output) > 1 and not all(_INDEXED.fullmatch(tensor.name) for tensor in proto.output):
        yield warning("output", "The outputs bind by their order here, not by name.", "Name them <name>__<index>.")


def _pytorch_sequences(proto: ModelConfig) -> Faults:
    at = "sequence_batching"
    names = [entry.name for entry in proto.sequence_batching.control_input]
    if proto.sequence_batching.state:
        names += [tensor.name for tensor in (*proto.input, *proto.output)]
    for state in proto.sequence_batching.state:
        names += [state.input_name, state.output_name]
    for name in names:
        if not _INDEXED.fullmatch(name):
            yield Fault(at, f"{name!r} has no index, which PyTorch needs here.", "Name it <name>__<index>.")
    for entry in proto.sequence_batching.control_input:
        for control in entry.control:
            is_id = control.kind == control.CONTROL_SEQUENCE_CORRID
            if is_id and type_name(control) not in ("TYPE_INT32", "TYPE_INT64"):
                yield Fault(at, f"The CORRID control is {type_name(control)}.", "Use TYPE_INT32 or TYPE_INT64.")
