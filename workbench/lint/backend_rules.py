"""Lint rules that one backend adds to Triton's own, on the configuration alone."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ..config.faults import Fault, Faults, warning
from ..config.fields import backend, model_dims, tensors, type_name
from ..errors import nearest

_ACCELERATORS = {"gpu_execution_accelerator": ("tensorrt", "cuda"), "cpu_execution_accelerator": ("openvino",)}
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


def onnxruntime(c: Any) -> Faults:
    if backend(c) != "onnxruntime":
        return
    for index, t in enumerate(c.input):
        if t.optional and (c.max_batch_size > 0 or t.allow_ragged_batch):
            problem = f"Input {t.name!r} is optional, which ONNX Runtime does not allow with batching."
            yield Fault(f"input[{index}].optional", problem, "Remove optional, or set max_batch_size: 0.")
    for side, valid in _ACCELERATORS.items():
        for index, entry in enumerate(getattr(c.optimization.execution_accelerators, side)):
            at = f"optimization.execution_accelerators.{side}[{index}]"
            if entry.name not in valid:
                yield Fault(at, f"Unknown accelerator {entry.name!r}.", nearest(entry.name, valid))
            elif entry.name == "tensorrt":
                yield from _tensorrt(at, entry.parameters)
    yield from _parameter(c, "execution_mode", "0", "1")
    for name in ("intra_op_thread_count", "inter_op_thread_count"):
        value = c.parameters[name].string_value if name in c.parameters else "0"
        if not re.match(r"\s*[+-]?\d", value):
            yield Fault(f"parameters[key={name}]", f"{name} is {value!r}.", "Use a whole number, or 0 for the default.")


def _tensorrt(at: str, parameters: Mapping[str, str]) -> Faults:
    mode = parameters.get("precision_mode", "FP32")
    if mode not in _PRECISIONS:
        yield Fault(at, f"Unknown precision_mode {mode!r}.", f"Use one of {', '.join(_PRECISIONS)}.")
    for key in parameters:
        if key not in _TENSORRT_PARAMETERS:
            yield Fault(at, f"Unknown TensorRT parameter {key!r}.", nearest(key, _TENSORRT_PARAMETERS))


def _parameter(c: Any, name: str, *valid: str) -> Faults:
    if name in c.parameters and (value := c.parameters[name].string_value) not in valid:
        yield Fault(f"parameters[key={name}]", f"{name} is {value!r}.", f"Use {' or '.join(map(repr, valid))}.")


def python(c: Any) -> Faults:
    if backend(c) == "python":
        yield from _parameter(c, "FORCE_CPU_ONLY_INPUT_TENSORS", "yes", "no")


def pytorch(c: Any) -> Faults:
    if backend(c) != "pytorch" or c.platform == "torch_aoti" or c.runtime.endswith(".py"):
        return
    for side in (side for side in ("input", "output") if not getattr(c, side)):
        yield Fault("platform", f"There is no {side}, and PyTorch cannot work it out.", "Use Config.from_model.")
    s = c.sequence_batching
    for at, who, t in tensors(c):
        if re.fullmatch(r"TYPE_(UINT(16|32|64)|BF16)", type_name(t)):
            yield Fault(
                f"{at}.data_type", f"{who} is {type_name(t)}, which PyTorch's backend lacks.", "Use another type."
            )
        if type_name(t) == "TYPE_STRING" and len(model_dims(t)) + (c.max_batch_size > 0) > 1:
            yield Fault(f"{at}.dims", f"{who} is text with more than one axis.", "PyTorch takes text as a flat list.")
        if getattr(t, "optional", False):
            yield Fault(f"{at}.optional", f"{who} is optional, which TorchScript does not support.", "Remove optional.")
    indexed = [entry.name for entry in s.control_input]
    if s.state:
        indexed += [t.name for *_, t in tensors(c)] + [n for st in s.state for n in (st.input_name, st.output_name)]
    for name in (name for name in indexed if not re.fullmatch(r".*?__\d+", name)):
        yield Fault(
            "sequence_batching", f"{name!r} has no index, which PyTorch needs here.", "Name it <name>__<index>."
        )
    for control in (control for entry in s.control_input for control in entry.control):
        if control.kind == control.CONTROL_SEQUENCE_CORRID and type_name(control) not in ("TYPE_INT32", "TYPE_INT64"):
            yield Fault(
                "sequence_batching", f"The CORRID control is {type_name(control)}.", "Use TYPE_INT32 or TYPE_INT64."
            )
    if len(c.output) > 1 and not all(re.fullmatch(r".*?__\d+", t.name) for t in c.output):
        yield warning("output", "The outputs bind by their order here, not by name.", "Name them <name>__<index>.")
