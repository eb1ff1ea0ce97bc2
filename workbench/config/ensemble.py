"""Wiring an ensemble from the configurations of its steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelEnsembling, ModelOutput

from ..errors import ConfigError, unknown
from . import addons
from .fields import Tensor


def wire(
    name: str, steps: Sequence[ModelConfig], wires: Mapping[str, str], outputs: Sequence[str] | None
) -> ModelConfig:
    """The arguments are those of `Config.ensemble`."""
    if not steps or not all(step.name for step in steps):
        raise ConfigError("an ensemble needs steps, each with a name. Set one with config.replace(name=...).")
    step_inputs = {f"{step.name}.{tensor.name}" for step in steps for tensor in step.input}
    misspelt = [key for key in wires if key not in step_inputs]
    if misspelt:
        raise unknown("step input", misspelt[0], sorted(step_inputs))

    builder = _Builder(name, min(step.max_batch_size for step in steps), wires)
    for step in steps:
        builder.add_step(step)
    builder.add_outputs(outputs)

    _check_connected(builder.proto)
    faults = addons.lint().ensemble_faults(builder.proto, {step.name: step for step in steps})
    fault = next((fault for fault in faults if fault.severity == "error"), None)
    if fault is not None:
        raise ConfigError(f"{fault.problem} {fault.fix}")
    return builder.proto


class _Source(NamedTuple):
    """Where one of the ensemble's tensors comes from."""

    entry: ModelEnsembling.Step
    step: ModelConfig
    output: ModelOutput


class _Builder:
    """An ensemble's config, made one step at a time."""

    def __init__(self, name: str, max_batch_size: int, wires: Mapping[str, str]) -> None:
        self.proto = ModelConfig(name=name, platform="ensemble", max_batch_size=max_batch_size)
        self._wires = wires
        self._known: dict[str, str] = {}  # for each name that steps use, the ensemble's tensor that it stands for now
        self._sources: dict[str, _Source] = {}  # by the ensemble's tensor
        self._taken: set[str] = set()  # the ensemble's tensors that some step takes

    def add_step(self, step: ModelConfig) -> None:
        index = len(self.proto.ensemble_scheduling.step)
        entry = self.proto.ensemble_scheduling.step.add(model_name=step.name, model_version=-1)
        for tensor in step.input:
            wanted = self._wires.get(f"{step.name}.{tensor.name}", tensor.name)
            if wanted not in self._known:
                if index > 0 and wanted != tensor.name:
                    raise unknown("earlier tensor", wanted, self._known)
                self._known[wanted] = wanted
                dims = self._dims(step, tensor)
                self.proto.input.add(name=wanted, data_type=tensor.data_type, dims=dims, optional=tensor.optional)
            entry.input_map[tensor.name] = self._known[wanted]
            self._taken.add(self._known[wanted])
        for tensor in step.output:
            unique = tensor.name
            if unique in self._known.values():
                unique = f"{step.name}_{tensor.name}"
            if unique in self._sources:
                unique = f"{unique}_{index}"
            self._known[tensor.name] = unique
            self._known[f"{step.name}.{tensor.name}"] = unique
            self._sources[unique] = _Source(entry, step, tensor)

    def add_outputs(self, names: Sequence[str] | None) -> None:
        """Return these tensors or, with no names, those that no step takes."""
        if names:
            missing = [name for name in names if self._known.get(name) not in self._sources]
            if missing:
                raise unknown("step output", missing[0], self._sources)
            returned = [self._known[name] for name in names]
        else:
            returned = [name for name in self._sources if name not in self._taken]
        for name in returned:
            source = self._sources[name]
            dims = self._dims(source.step, source.output)
            self.proto.output.add(name=name, data_type=source.output.data_type, dims=dims)
        for name, source in self._sources.items():
            if name in self._taken or name in returned:  # Triton refuses a mapped output that goes nowhere
                source.entry.output_map[source.output.name] = name

    def _dims(self, step: ModelConfig, tensor: Tensor) -> list[int]:
        """In an ensemble that does not batch, a step's batch axis is an axis like any other."""
        if step.max_batch_size > 0 and not self.proto.max_batch_size:
            return [-1, *tensor.dims]
        return list(tensor.dims)


def _check_connected(proto: ModelConfig) -> None:
    """Steps that share no tensor with the rest are a misspelt name far more often than a design."""
    steps = proto.ensemble_scheduling.step
    tensors = [{*step.input_map.values(), *step.output_map.values()} for step in steps]
    reached = set(tensors[0])
    for _ in steps:  # each round reaches one more step at least
        for names in tensors:
            if names & reached:
                reached |= names
    for step, names in zip(steps, tensors, strict=True):
        if not names & reached:
            raise ConfigError(
                f"step {step.model_name!r} takes {sorted(step.input_map)}, and the others have {sorted(reached)}. "
                f'Connect them with wires={{"{step.model_name}.{min(step.input_map, default="input")}": "an output"}}.'
            )
