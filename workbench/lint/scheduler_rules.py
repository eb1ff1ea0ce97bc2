"""Lint rules for dynamic batching and sequence batching, on the configuration alone."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from tritonclient.grpc.model_config_pb2 import ModelConfig

from ..config.faults import Fault, Faults, warning
from ..config.fields import type_name
from ..errors import nearest
from ..tensors.shapes import matches


def _preferred(proto: ModelConfig, at: str, sizes: Sequence[int]) -> Faults:
    for size in sizes:
        if not 1 <= size <= proto.max_batch_size:
            problem = f"The preferred batch size {size} is not between 1 and max_batch_size ({proto.max_batch_size})."
            yield Fault(f"{at}.preferred_batch_size", problem, "Remove it, or raise max_batch_size.")


def batching(proto: ModelConfig) -> Faults:
    at = "dynamic_batching"
    batcher = proto.dynamic_batching
    yield from _preferred(proto, at, batcher.preferred_batch_size)
    levels = f"in the range [1, {batcher.priority_levels}]"
    if batcher.priority_levels and not 1 <= batcher.default_priority_level <= batcher.priority_levels:
        problem = f"The default priority level is {batcher.default_priority_level}."
        yield Fault(f"{at}.default_priority_level", problem, f"Set default_priority_level {levels}.")
    for level in batcher.priority_queue_policy:
        if batcher.priority_levels and not 1 <= level <= batcher.priority_levels:
            problem = f"A priority queue policy is for priority level {level}."
            yield Fault(f"{at}.priority_queue_policy[key={level}]", problem, f"Use a key {levels}.")
    if batcher.preserve_ordering:
        if batcher.priority_levels > 1:
            problem = "preserve_ordering cannot go with more than one priority level."
            yield Fault(f"{at}.preserve_ordering", problem, "Remove one of the two.")
        policies = [batcher.default_queue_policy, *batcher.priority_queue_policy.values()]
        if any(policy.timeout_action == policy.DELAY and policy.default_timeout_microseconds for policy in policies):
            problem = "preserve_ordering cannot go with a queue policy whose timeout action is DELAY."
            yield Fault(f"{at}.preserve_ordering", problem, "Use REJECT, or remove preserve_ordering.")
    if proto.HasField(at) and proto.max_batch_size == 0 and proto.input:
        yield warning(at, "dynamic_batching batches nothing while max_batch_size is 0.", "Set max_batch_size.")
    if batcher.max_queue_delay_microseconds >= 1_000_000:
        problem = f"A lone request waits {batcher.max_queue_delay_microseconds / 1e6:g} s for a batch."
        yield warning(f"{at}.max_queue_delay_microseconds", problem, "Lower the delay; it is in microseconds.")


def batch_tensors(proto: ModelConfig) -> Faults:
    inputs = [tensor.name for tensor in proto.input]
    outputs = [tensor.name for tensor in proto.output]
    for side in ("batch_input", "batch_output"):
        for index, entry in enumerate(getattr(proto, side)):
            at = f"{side}[{index}]"
            if entry.kind not in entry.Kind.values():
                yield Fault(f"{at}.kind", f"Unknown {side} kind {entry.kind}.", nearest("", entry.Kind.keys()))
            elif len(entry.source_input) != 1:
                kind = entry.Kind.Name(entry.kind)
                problem = f"The {side} kind {kind} expects 1 source input, got {len(entry.source_input)}."
                yield Fault(at, problem, "Give exactly one source_input.")
            for name in entry.source_input:
                if name not in inputs:
                    yield Fault(f"{at}.source_input", f"Unknown source input {name!r}.", nearest(name, inputs))
            if side == "batch_input" and type_name(entry) not in ("TYPE_INT32", "TYPE_FP32"):
                yield Fault(f"{at}.data_type", f"A batch input is {type_name(entry)}.", "Use TYPE_INT32 or TYPE_FP32.")
            for name, count in Counter(entry.target_name if side == "batch_output" else ()).items():
                if name not in outputs:
                    yield Fault(f"{at}.target_name", f"Unknown target output {name!r}.", nearest(name, outputs))
                elif count > 1:
                    yield Fault(f"{at}.target_name", f"The target output {name!r} is listed twice.", "List it once.")


def sequence_controls(proto: ModelConfig) -> Faults:
    names = set()
    kinds = set()
    for index, entry in enumerate(proto.sequence_batching.control_input):
        at = f"sequence_batching.control_input[{index}]"
        if not entry.name or entry.name in names:
            yield Fault(at, f"A control input's name {entry.name!r} is empty or taken.", "Give each its own name.")
        names.add(entry.name)
        for control in entry.control:
            kind = control.Kind.Name(control.kind)
            if kind in kinds:
                yield Fault(at, f"There are multiple {kind} tensors.", "Keep one.")
            kinds.add(kind)
            choices = (control.int32_false_true, control.fp32_false_true, control.bool_false_true)
            lists = [values for values in choices if values]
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


def sequence(proto: ModelConfig) -> Faults:
    at = "sequence_batching"
    batcher = proto.sequence_batching
    if proto.HasField(at) and (proto.response_cache.enable or "TRITON_BATCH_STRATEGY_PATH" in proto.parameters):
        yield Fault(at, "Sequence batching cannot go with the response cache or a batch strategy.", "Remove that.")
    yield from _preferred(proto, f"{at}.oldest", batcher.oldest.preferred_batch_size)
    if not 0 <= batcher.direct.minimum_slot_utilization <= 1:
        yield Fault(f"{at}.direct", "minimum_slot_utilization is out of range.", "Use a value from 0 to 1.")
    seen = set()
    for index, state in enumerate(batcher.state):
        here = f"{at}.state[{index}].initial_state"
        who = f"The initial state of {state.input_name!r}"
        if len(state.initial_state) > 1 or (state.initial_state and state.input_name in seen):
            yield Fault(here, f"{who} is given more than once.", "Keep one.")
        if state.initial_state:
            first = state.initial_state[0]
            seen.add(state.input_name)
            if not first.name or not first.WhichOneof("state_data"):
                yield Fault(here, f"{who} lacks a name or data.", "Give it a name, and zero_data or data_file.")
            if first.data_type != state.data_type:
                yield Fault(here, f"{who} is {type_name(first)}.", f"Use the state's own, {type_name(state)}.")
            if -1 in first.dims or not matches(first.dims, state.dims):
                yield Fault(here, f"{who} has dims {first.dims}.", f"Use fixed sizes that fit {state.dims}.")
