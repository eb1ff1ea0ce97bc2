"""Triton's own lint rules for any model, and the list of all the rules that need only the configuration."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tritonclient.grpc.model_config_pb2 import ModelInstanceGroup

from ..config.faults import Fault, Faults, warning
from ..config.fields import backend, tensors, type_name
from ..errors import nearest
from ..tensors.description import PLATFORMS
from ..tensors.shapes import matches
from .backend_rules import onnxruntime, python, pytorch
from .ensemble_rules import ensemble


def model(c: Any) -> Faults:
    kind = backend(c)
    if c.platform and not kind and "." not in c.name:
        fix = f'Write backend: "{c.platform}" if that is a backend. ' + nearest(c.platform, [*PLATFORMS, "ensemble"])
        yield Fault("platform", f"Unknown platform {c.platform!r}, and no backend.", fix)
    own = [platform for platform, owner in PLATFORMS.items() if owner == c.backend]
    if own and c.platform and c.platform not in own:
        problem = f"The platform {c.platform!r} does not go with the backend {c.backend!r}."
        yield Fault("platform", problem, f'Write platform: "{own[0]}", or leave it out.')
    if c.max_batch_size < 0:
        yield Fault("max_batch_size", "max_batch_size is negative.", "Use 0 for no batching, or the largest batch.")
    if c.response_cache.enable and c.model_transaction_policy.decoupled:
        yield Fault("response_cache", "A decoupled model cannot use the response cache.", "Remove response_cache.")
    for index, control in enumerate(c.model_metrics.metric_control):
        if not control.metric_identifier.family or not control.histogram_options.buckets:
            problem = "A metric control needs a metric_identifier with a family, and histogram_options with buckets."
            yield Fault(f"model_metrics.metric_control[{index}]", problem, "Add what is missing.")
    if c.max_batch_size > 1 and not c.WhichOneof("scheduling_choice") and kind in ("pytorch", "onnxruntime", "python"):
        problem = "The model takes batches, but without dynamic_batching each request runs alone."
        yield warning("max_batch_size", problem, "Add dynamic_batching {}.")


def tensor_fields(c: Any, completes: bool | None = None) -> Faults:
    """`completes` says whether the backend can supply missing fields, where the model folder tells."""
    kind = backend(c)
    if completes is None:
        completes = kind not in ("ensemble", "pytorch") and not (kind == "onnxruntime" and c.input and c.output)
    missing = "warning" if completes else "error"
    tensorrt = kind in ("tensorrt", "")
    for at, who, t in tensors(c):
        if not t.name:
            yield Fault(at, f"An {at.partition('[')[0]} has no name.", "Give it the model's name for it.")
        if not t.data_type:
            yield Fault(at, f"{who} has no data_type.", "Add one, such as data_type: TYPE_FP32.", missing)
        if not t.dims:
            fix = "Add them; a scalar is dims: [1] with reshape { shape: [] }."
            yield Fault(f"{at}.dims", f"{who} has no dims.", fix, missing)
        if any(dim < 1 and dim != -1 for dim in t.dims):
            yield Fault(
                f"{at}.dims", f"{who} has dims {t.dims}.", "Each dimension must be 1 or more, or -1 for any size."
            )
        if getattr(t, "format", 0) and t.dims and len(t.dims) != 3:
            yield Fault(f"{at}.format", f"{who} has an image format but {len(t.dims)} dims.", "Give 3, or drop format.")
        for flag in ("is_shape_tensor", "is_non_linear_format_io"):
            if getattr(t, flag) and not tensorrt:
                yield Fault(f"{at}.{flag}", f"{who} sets {flag}, which only TensorRT supports.", "Remove it.")
        if t.is_non_linear_format_io and len(t.dims) != 3:
            yield Fault(f"{at}.dims", f"{who} has a non-linear format but {len(t.dims)} dims.", "Give 3 dims.")
        if t.HasField("reshape") and t.dims and (problem := _reshape(c, t.dims, t.reshape.shape)):
            yield Fault(
                f"{at}.reshape", f"{who} cannot reshape {t.dims} to {t.reshape.shape}: {problem[0]}.", problem[1]
            )
    for side in ("input", "output"):
        for name, count in Counter(t.name for t in getattr(c, side)).items():
            if count > 1 and name:
                last = max(index for index, t in enumerate(getattr(c, side)) if t.name == name)
                yield warning(f"{side}[{last}]", f"The {side} {name!r} is declared {count} times.", "Keep one.")


def _reshape(c: Any, dims: Sequence[int], shape: Sequence[int]) -> tuple[str, str] | None:
    def pieces(sizes: Sequence[int]) -> list[int]:
        return [math.prod(map(int, piece.split())) for piece in " ".join(map(str, sizes)).split("-1")]

    if not shape and c.max_batch_size == 0:
        return "an empty reshape makes a scalar, which needs batching", "Remove reshape, or set max_batch_size."
    if any(size < 1 and size != -1 for size in shape):
        return "a reshape dimension must be 1 or more, or -1", "Mend it."
    if any(size < 1 and size != -1 for size in dims):
        return None
    if -1 in dims and -1 in shape and list(dims).count(-1) != list(shape).count(-1):
        return "they have different numbers of variable-size dimensions", "Use -1 equally often in both."
    if pieces(dims) != pieces(shape):
        return "they have different sizes", "Both must hold the same number of elements, on each side of every -1."
    return None


def _preferred(c: Any, at: str, sizes: Sequence[int]) -> Faults:
    for size in sizes:
        if not 1 <= size <= c.max_batch_size:
            problem = f"The preferred batch size {size} is not between 1 and max_batch_size ({c.max_batch_size})."
            yield Fault(f"{at}.preferred_batch_size", problem, "Remove it, or raise max_batch_size.")


def batching(c: Any) -> Faults:
    b, at = c.dynamic_batching, "dynamic_batching"
    yield from _preferred(c, at, b.preferred_batch_size)
    levels = f"in the range [1, {b.priority_levels}]"
    if b.priority_levels and not 1 <= b.default_priority_level <= b.priority_levels:
        problem = f"The default priority level is {b.default_priority_level}."
        yield Fault(f"{at}.default_priority_level", problem, f"Set default_priority_level {levels}.")
    for level in b.priority_queue_policy:
        if b.priority_levels and not 1 <= level <= b.priority_levels:
            problem = f"A priority queue policy is for priority level {level}."
            yield Fault(f"{at}.priority_queue_policy[key={level}]", problem, f"Use a key {levels}.")
    if b.preserve_ordering:
        if b.priority_levels > 1:
            problem = "preserve_ordering cannot go with more than one priority level."
            yield Fault(f"{at}.preserve_ordering", problem, "Remove one of the two.")
        policies = [b.default_queue_policy, *b.priority_queue_policy.values()]
        if any(policy.timeout_action == policy.DELAY and policy.default_timeout_microseconds for policy in policies):
            problem = "preserve_ordering cannot go with a queue policy whose timeout action is DELAY."
            yield Fault(f"{at}.preserve_ordering", problem, "Use REJECT, or remove preserve_ordering.")
    if c.HasField(at) and c.max_batch_size == 0 and c.input:
        yield warning(at, "dynamic_batching batches nothing while max_batch_size is 0.", "Set max_batch_size.")
    if b.max_queue_delay_microseconds >= 1_000_000:
        problem = f"A lone request waits {b.max_queue_delay_microseconds / 1e6:g} s for a batch."
        yield warning(f"{at}.max_queue_delay_microseconds", problem, "Lower the delay; it is in microseconds.")


def batch_tensors(c: Any) -> Faults:
    inputs, outputs = [t.name for t in c.input], [t.name for t in c.output]
    for side in ("batch_input", "batch_output"):
        for index, b in enumerate(getattr(c, side)):
            at = f"{side}[{index}]"
            if b.kind not in b.Kind.values():
                yield Fault(f"{at}.kind", f"Unknown {side} kind {b.kind}.", nearest("", b.Kind.keys()))
            elif len(b.source_input) != 1:
                problem = f"The {side} kind {b.Kind.Name(b.kind)} expects 1 source input, got {len(b.source_input)}."
                yield Fault(at, problem, "Give exactly one source_input.")
            for name in (name for name in b.source_input if name not in inputs):
                yield Fault(f"{at}.source_input", f"Unknown source input {name!r}.", nearest(name, inputs))
            if side == "batch_input" and type_name(b) not in ("TYPE_INT32", "TYPE_FP32"):
                yield Fault(f"{at}.data_type", f"A batch input is {type_name(b)}.", "Use TYPE_INT32 or TYPE_FP32.")
            for name, count in Counter(b.target_name if side == "batch_output" else ()).items():
                if name not in outputs:
                    yield Fault(f"{at}.target_name", f"Unknown target output {name!r}.", nearest(name, outputs))
                elif count > 1:
                    yield Fault(f"{at}.target_name", f"The target output {name!r} is listed twice.", "List it once.")


def sequence_controls(c: Any) -> Faults:
    names, kinds = set(), set()
    for index, entry in enumerate(c.sequence_batching.control_input):
        at = f"sequence_batching.control_input[{index}]"
        if not entry.name or entry.name in names:
            yield Fault(at, f"A control input's name {entry.name!r} is empty or taken.", "Give each its own name.")
        names.add(entry.name)
        for control in entry.control:
            kind = control.Kind.Name(control.kind)
            if kind in kinds:
                yield Fault(at, f"There are multiple {kind} tensors.", "Keep one.")
            kinds.add(kind)
            lists = [v for v in (control.int32_false_true, control.fp32_false_true, control.bool_false_true) if v]
            if kind == "CONTROL_SEQUENCE_CORRID":
                if lists:
                    yield Fault(at, f"{kind} has a false_true list.", "Give it only a data_type.")
                if not re.fullmatch(r"TYPE_(U?INT(32|64)|STRING)", type_name(control)):
                    fix = "Use TYPE_UINT64, TYPE_INT64, TYPE_UINT32, TYPE_INT32 or TYPE_STRING."
                    yield Fault(at, f"{kind} is {type_name(control)}.", fix)
            elif len(lists) != 1:
                problem = f"{kind} needs exactly one of int32_false_true, fp32_false_true and bool_false_true."
                yield Fault(at, problem, "For example: int32_false_true: [0, 1].")
            elif len(lists[0]) != 2:
                yield Fault(at, f"The false_true list of {kind} has {len(lists[0])} values.", "Give two: false, true.")


def sequence(c: Any) -> Faults:
    s, at = c.sequence_batching, "sequence_batching"
    if c.HasField(at) and (c.response_cache.enable or "TRITON_BATCH_STRATEGY_PATH" in c.parameters):
        yield Fault(at, "Sequence batching cannot go with the response cache or a batch strategy.", "Remove that.")
    yield from _preferred(c, f"{at}.oldest", s.oldest.preferred_batch_size)
    if not 0 <= s.direct.minimum_slot_utilization <= 1:
        yield Fault(f"{at}.direct", "minimum_slot_utilization is out of range.", "Use a value from 0 to 1.")
    seen = set()
    for index, state in enumerate(s.state):
        here, who = f"{at}.state[{index}].initial_state", f"The initial state of {state.input_name!r}"
        if len(state.initial_state) > 1 or (state.initial_state and state.input_name in seen):
            yield Fault(here, f"{who} is given more than once.", "Keep one.")
        for first in state.initial_state[:1]:
            seen.add(state.input_name)
            if not first.name or not first.WhichOneof("state_data"):
                yield Fault(here, f"{who} lacks a name or data.", "Give it a name, and zero_data or data_file.")
            if first.data_type != state.data_type:
                yield Fault(here, f"{who} is {type_name(first)}.", f"Use the state's own, {type_name(state)}.")
            if -1 in first.dims or not matches(first.dims, state.dims):
                yield Fault(here, f"{who} has dims {first.dims}.", f"Use fixed sizes that fit {state.dims}.")


def instances(c: Any) -> Faults:
    for index, group in enumerate(c.instance_group):
        at, kind = f"instance_group[{index}]", ModelInstanceGroup.Kind.Name(group.kind)
        if group.gpus and kind in ("KIND_CPU", "KIND_MODEL"):
            yield Fault(f"{at}.gpus", f"An instance group of {kind} lists GPUs.", "Remove gpus, or use KIND_GPU.")
        if kind == "KIND_GPU" and any(gpu < 0 for gpu in group.gpus):
            yield Fault(f"{at}.gpus", f"The GPU ids {group.gpus} include a negative one.", "Ids start at 0.")
        if group.profile and backend(c) not in ("tensorrt", ""):
            yield Fault(f"{at}.profile", "Only TensorRT models have profiles.", "Remove profile.")
        elif not all(re.match(r"\s*\+?\d", profile) for profile in group.profile):
            yield Fault(
                f"{at}.profile", f"The profiles {group.profile} are not all indexes.", 'Write them as "0", "1".'
            )
        if group.count < 0:
            yield warning(f"{at}.count", f"A count of {group.count} is replaced by the default.", "Use 1 or more.")


def warmup(c: Any) -> Faults:
    declared = {t.name: t for t in c.input}
    controls = {entry.name for entry in c.sequence_batching.control_input}
    for index, sample in enumerate(c.model_warmup):
        at = f"model_warmup[{index}]"
        if not sample.batch_size:
            yield warning(
                at, f"The warm-up sample {sample.name!r} has no batch_size, so it is skipped.", "Set it to 1."
            )
            continue
        for name in (name for name, t in declared.items() if name not in sample.inputs and not t.optional):
            yield Fault(at, f"The warm-up sample lacks the input {name!r}.", "Add it.")
        for name, given in sample.inputs.items():
            here, who, t = f"{at}.inputs[key={name}]", f"The warm-up input {name!r}", declared.get(name)
            if -1 in given.dims:
                yield Fault(here, f"{who} has variable-size dims.", "Give fixed sizes.")
            if not given.WhichOneof("input_data_type"):
                yield Fault(here, f"{who} has no data.", "Add zero_data: true, random_data: true or input_data_file.")
            if t is None:
                if declared and name not in controls and not c.batch_input:
                    yield warning(here, f"{who} is not an input of the model.", nearest(name, declared))
            elif t.data_type and given.data_type != t.data_type:
                yield Fault(here, f"{who} is {type_name(given)}.", f"Use the input's own, {type_name(t)}.")
            elif t.dims and -1 not in given.dims and not matches(given.dims, t.dims):
                yield Fault(here, f"{who} has dims {given.dims}.", f"They must fit {t.dims}, without the batch axis.")


RULES = (
    model,
    batching,
    batch_tensors,
    sequence_controls,
    sequence,
    instances,
    warmup,
    onnxruntime,
    python,
    pytorch,
    ensemble,
)


def faults(c: Any, completes: bool | None = None) -> list[Fault]:
    return [*tensor_fields(c, completes), *(fault for rule in RULES for fault in rule(c))]
