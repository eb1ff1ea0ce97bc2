"""Lint rules for an ensemble's own steps and wiring, on its configuration alone."""

from __future__ import annotations

from tritonclient.grpc.model_config_pb2 import ModelConfig

from ..config.faults import Fault, Faults
from ..config.fields import tensors
from ..errors import nearest


def ensemble(proto: ModelConfig) -> Faults:
    at = "ensemble_scheduling"
    steps = proto.ensemble_scheduling.step
    if (proto.platform == "ensemble") != proto.HasField(at):
        problem = 'ensemble_scheduling and platform: "ensemble" must be set together.'
        yield Fault(at if proto.HasField(at) else "platform", problem, "Add the one that is missing.")
    if proto.platform != "ensemble":
        return
    for field, _ in proto.ListFields():
        if field.name in ("backend", "instance_group", "optimization", "model_warmup"):
            yield Fault(
                field.name, f"An ensemble must not set {field.name}.", "Remove it; the steps' models have theirs."
            )
    if proto.HasField(at) and not steps:
        yield Fault(at, "The ensemble has no step.", "Add at least one.")
    gaps = []
    for index, step in enumerate(steps):
        for name in ("model_name", "input_map", "output_map"):
            if not getattr(step, name):
                gaps.append(Fault(f"{at}.step[{index}]", f"Step {index} has no {name}.", "Add it."))
    yield from gaps
    if steps and not gaps:
        yield from _wiring(proto)


def _wiring(proto: ModelConfig) -> Faults:
    steps = proto.ensemble_scheduling.step
    inputs = {tensor.name for tensor in proto.input}
    outputs = {tensor.name for tensor in proto.output}
    written: dict[str, str] = {}  # for each tensor, the path of the field that names it
    read: dict[str, str] = {}
    for index, step in enumerate(steps):
        at = f"ensemble_scheduling.step[{index}]"
        read |= {name: f"{at}.input_map[key={key}]" for key, name in sorted(step.input_map.items())}
        for key, name in sorted(step.output_map.items()):
            if name in written:
                problem = f"The ensemble tensor {name!r} is in an output map more than once."
                yield Fault(f"{at}.output_map[key={key}]", problem, "Give each output a tensor of its own.")
            written[name] = f"{at}.output_map[key={key}]"
    ready = set(inputs)
    for _ in steps:  # each round runs one more step at least, if any can run
        for step in steps:
            if ready.issuperset(step.input_map.values()):
                ready.update(step.output_map.values())
    for at, who, tensor in tensors(proto):
        if tensor.name not in read and tensor.name not in written:
            yield Fault(
                at, f"{who} of the ensemble is not used by any step.", nearest(tensor.name, sorted(read | written))
            )
        elif tensor.name not in ready:
            problem = f"{who} of the ensemble is not written: it cannot be computed from the inputs."
            yield Fault(at, problem, "Look for a tensor that no step produces, or for a cycle.")
    for name in sorted(read.keys() - written.keys() - inputs - outputs):
        yield Fault(
            read[name], f"No step produces the tensor {name!r}.", nearest(name, sorted(inputs | written.keys()))
        )
    for name in sorted(written.keys() - read.keys() - outputs - inputs):
        yield Fault(
            written[name], f"The ensemble tensor {name!r} is unused.", "Remove the mapping, or make it an output."
        )
