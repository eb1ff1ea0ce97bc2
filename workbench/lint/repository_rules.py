"""Lint rules that hold an ensemble to the configurations of its steps."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from tritonclient.grpc.model_config_pb2 import ModelConfig

from ..config.faults import Fault, Faults
from ..config.fields import Tensor, backend, model_dims, type_name
from ..errors import nearest

Models = Mapping[str, ModelConfig | None]  # by name, with None for a config that does not parse


def step_faults(
    proto: ModelConfig, models: Models, versions: Mapping[str, Collection[int]], broken: Collection[str]
) -> Faults:
    """Whether each step's model is there to be loaded."""
    for index, step in enumerate(proto.ensemble_scheduling.step):
        at = f"ensemble_scheduling.step[{index}]"
        name = step.model_name
        if name not in models:
            if name:
                yield Fault(f"{at}.model_name", f"The step's model {name!r} is not available.", nearest(name, models))
            continue
        cycle = _cycle(proto.name, name, models)
        if cycle:
            problem = f"Circular dependency between ensembles: {' -> '.join([proto.name, *cycle])}."
            yield Fault(f"{at}.model_name", problem, "An ensemble cannot contain itself.")
        elif name in broken:
            yield Fault(f"{at}.model_name", f"The step's model {name!r} would not load.", "Mend its errors first.")
        elif step.model_version != -1 and step.model_version not in versions[name]:
            problem = f"Version {step.model_version} of {name!r} is not served; it serves {sorted(versions[name])}."
            yield Fault(f"{at}.model_version", problem, "Write model_version: -1 for the latest.")


def _cycle(start: str, name: str, models: Models) -> list[str]:
    """The shortest chain of steps that leads from `name` back to `start`, or none."""
    paths = [[name]]
    seen = {name}
    for path in paths:  # it grows as it is read
        if path[-1] == start:
            return path
        model = models.get(path[-1])
        if model is not None:
            following = {step.model_name for step in model.ensemble_scheduling.step} - seen
            paths += [[*path, other] for other in sorted(following)]
            seen |= following
    return []


def ensemble_faults(proto: ModelConfig, models: Models) -> Faults:
    """Names, batch sizes, datatypes and shapes along the wires."""
    first_uses = {tensor.name: _Use(proto, tensor, model_dims(tensor)) for tensor in (*proto.input, *proto.output)}
    for index, step in enumerate(proto.ensemble_scheduling.step):
        at = f"ensemble_scheduling.step[{index}]"
        model = models.get(step.model_name)
        if model is None or not (model.input and model.output):  # its backend completes the config
            continue
        if 0 < model.max_batch_size < proto.max_batch_size:
            problem = (
                f"The ensemble's batch size is {proto.max_batch_size}; {model.name!r} allows {model.max_batch_size}."
            )
            yield Fault(
                "max_batch_size", problem, f"Lower max_batch_size to {model.max_batch_size}, or raise the step's."
            )
        for tensor in model.input:
            if tensor.name not in step.input_map and not tensor.optional:
                problem = f"Input {tensor.name!r} of {model.name!r} is not mapped to any tensor."
                yield Fault(at, problem, "Add it to input_map.")
        for side in ("input", "output"):
            declared = {tensor.name: tensor for tensor in getattr(model, side)}
            for key, name in sorted(getattr(step, f"{side}_map").items()):
                here = f"{at}.{side}_map[key={key}]"
                if key not in declared:
                    yield Fault(here, f"{key!r} is a non-existing {side} of {model.name!r}.", nearest(key, declared))
                else:
                    use = _Use(model, declared[key], list(declared[key].dims))
                    yield from _disagreement(here, name, first_uses.setdefault(name, use), use)
    yield from _streams(proto, models)


class _Use(NamedTuple):
    """One of an ensemble's tensors, as the ensemble or one of its steps declares it."""

    model: ModelConfig
    tensor: Tensor
    dims: list[int]

    @property
    def shape(self) -> list[int]:
        return [-1, *self.dims] if self.model.max_batch_size > 0 else self.dims


def _disagreement(at: str, name: str, one: _Use, other: _Use) -> Faults:
    if one.tensor.data_type and other.tensor.data_type and one.tensor.data_type != other.tensor.data_type:
        types = f"{type_name(one.tensor)} in {one.model.name!r}, {type_name(other.tensor)} in {other.model.name!r}"
        problem = f"The tensor {name!r} has inconsistent data types: {types}."
        yield Fault(at, problem, "Make them agree, or add a step that converts.")
    if one.dims and other.dims and not _compatible(one.dims, other.dims) and not _compatible(one.shape, other.shape):
        shapes = f"{one.shape} in {one.model.name!r}, {other.shape} in {other.model.name!r}"
        yield Fault(at, f"The tensor {name!r} has inconsistent shapes: {shapes}.", "Make the dims agree.")


def _compatible(one: list[int], other: list[int]) -> bool:
    return len(one) == len(other) and all(a == b or -1 in (a, b) for a, b in zip(one, other, strict=True))


def _decoupled(name: str, models: Models, seen: frozenset[str] = frozenset()) -> bool:
    model = models.get(name)
    if model is None or name in seen:
        return False
    if model.model_transaction_policy.decoupled:
        return True
    return any(_decoupled(step.model_name, models, seen | {name}) for step in model.ensemble_scheduling.step)


def _may_reorder(model: ModelConfig | None) -> bool:
    if model is None or model.dynamic_batching.preserve_ordering:
        return False
    default = 2 if backend(model) == "onnxruntime" else 1  # on the CPU
    counts = [group.count or (1 if group.kind == group.KIND_GPU else default) for group in model.instance_group]
    return sum(counts or [default]) > 1


def _streams(proto: ModelConfig, models: Models) -> Faults:
    """Each decoupled step starts a stream of its own, and a step can draw on only one."""
    stream = {tensor.name: 0 for tensor in proto.input}
    waiting = dict(enumerate(proto.ensemble_scheduling.step))
    fix = "Pass them all through the same decoupled step."
    while True:
        ready = [index for index, step in waiting.items() if stream.keys() >= set(step.input_map.values())]
        if not ready:
            break
        for index in ready:
            step = waiting.pop(index)
            sources = {stream[name] for name in step.input_map.values()}
            if len(sources) > 1:
                problem = f"The step {step.model_name!r} receives inputs from different decoupled models."
                yield Fault(f"ensemble_scheduling.step[{index}]", problem, fix)
            if any(sources) and _may_reorder(models.get(step.model_name)):
                problem = f"{step.model_name!r} follows a stream, and its instances let replies pass each other."
                advice = "Give it instances=1, or dynamic_batching with preserve_ordering."
                yield Fault(f"ensemble_scheduling.step[{index}]", problem, advice, "warning")
            label = index + 1 if _decoupled(step.model_name, models) else max(sources, default=0)
            stream |= dict.fromkeys(step.output_map.values(), label)
    if len({stream[tensor.name] for tensor in proto.output if tensor.name in stream}) > 1:
        yield Fault("output", "The ensemble's outputs come from different decoupled models.", fix)
