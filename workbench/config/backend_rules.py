"""Lint rules that one backend adds to Triton's own, on the configuration alone."""

from __future__ import annotations

import re
from typing import Any

from ..errors import nearest
from .fields import backend, model_dims, tensors, type_name
from .findings import Fault, Faults, warning

_ACCELERATORS = {"gpu_execution_accelerator": ("tensorrt", "cuda"), "cpu_execution_accelerator": ("openvino",)}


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
                if (mode := entry.parameters.get("precision_mode", "FP32")) not in ("FP32", "FP16", "INT8"):
                    yield Fault(at, f"Unknown precision_mode {mode!r}.", "Use FP32, FP16 or INT8.")
                for key in entry.parameters:
                    if not re.fullmatch(r"precision_mode|max_workspace_size_bytes|(trt|int8)_\w+", key):
                        yield Fault(at, f"Unknown TensorRT parameter {key!r}.", "Remove it, or mend its name.")
    yield from _parameter(c, "execution_mode", "0", "1")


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
