"""Wiring an ensemble from the configurations of its steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tritonclient.grpc.model_config_pb2 import ModelConfig

from ..errors import ConfigError, unknown
from . import addons


def wire(name: str, steps: Sequence[Any], wires: Mapping[str, str], outputs: Sequence[str] | None) -> Any:
    if not steps or not all(step.name for step in steps):
        raise ConfigError("an ensemble needs steps, each with a name. Set one with config.replace(name=...).")
    for key in wires.keys() - (ports := {f"{step.name}.{t.name}" for step in steps for t in step.input}):
        raise unknown("step input", key, sorted(ports))
    proto = ModelConfig(name=name, platform="ensemble", max_batch_size=min(step.max_batch_size for step in steps))

    def expose(side: Any, tensor_name: str, step: Any, tensor: Any) -> Any:
        batch = [-1] * (step.max_batch_size > 0 and not proto.max_batch_size)
        return side.add(name=tensor_name, data_type=tensor.data_type, dims=[*batch, *tensor.dims])

    known: dict[str, str] = {}  # the name that steps use, and the ensemble tensor that it stands for now
    made: dict[str, tuple[Any, Any, Any]] = {}
    used: set[str] = set()
    for index, step in enumerate(steps):
        entry = proto.ensemble_scheduling.step.add(model_name=step.name, model_version=-1)
        for tensor in step.input:
            wanted = wires.get(f"{step.name}.{tensor.name}", tensor.name)
            if wanted not in known:
                if index and wanted != tensor.name:
                    raise unknown("earlier tensor", wanted, known)
                known[wanted] = wanted
                expose(proto.input, wanted, step, tensor).optional = tensor.optional
            entry.input_map[tensor.name] = known[wanted]
            used.add(known[wanted])
        for tensor in step.output:
            unique = tensor.name if tensor.name not in known.values() else f"{step.name}_{tensor.name}"
            unique += f"_{index}" * (unique in made)
            known[tensor.name] = known[f"{step.name}.{tensor.name}"] = unique
            made[unique] = entry, step, tensor
    for wanted in outputs or ():
        if known.get(wanted) not in made:
            raise unknown("step output", wanted, made)
    chosen = [known[wanted] for wanted in outputs] if outputs else [key for key in made if key not in used]
    for key in chosen:
        expose(proto.output, key, *made[key][1:])
    for key, (entry, _, tensor) in made.items():
        if key in used or key in chosen:
            entry.output_map[tensor.name] = key
    _check_connected(proto)
    for fault in addons.lint().ensemble_faults(proto, {step.name: step for step in steps}):
        raise ConfigError(f"{fault.problem} {fault.fix}")
    return proto


def _check_connected(proto: Any) -> None:
    """Steps that share no tensor with the rest are a misspelt name far more often than a design."""
    steps = proto.ensemble_scheduling.step
    tensors = [{*step.input_map.values(), *step.output_map.values()} for step in steps]
    reached = set(tensors[0])
    for _ in steps:
        reached.update(*(names for names in tensors if names & reached))
    for step, names in zip(steps, tensors, strict=True):
        if not names & reached:
            raise ConfigError(
                f"step {step.model_name!r} takes {sorted(step.input_map)}, and the others have {sorted(reached)}. "
                f'Connect them with wires={{"{step.model_name}.{min(step.input_map, default="input")}": "an output"}}.'
            )
