"""Lint rules for an ensemble's own steps and wiring, on its configuration alone."""

from __future__ import annotations

from typing import Any

from ..config.faults import Fault, Faults
from ..config.fields import tensors
from ..errors import nearest


def ensemble(c: Any) -> Faults:
    at, steps = "ensemble_scheduling", c.ensemble_scheduling.step
    if (c.platform == "ensemble") != c.HasField(at):
        problem = 'ensemble_scheduling and platform: "ensemble" must be set together.'
        yield Fault(at if c.HasField(at) else "platform", problem, "Add the one that is missing.")
    if c.platform != "ensemble":
        return
    for field, _ in c.ListFields():
        if field.name in ("backend", "instance_group", "optimization", "model_warmup"):
            yield Fault(
                field.name, f"An ensemble must not set {field.name}.", "Remove it; the steps' models have theirs."
            )
    if c.HasField(at) and not steps:
        yield Fault(at, "The ensemble has no step.", "Add at least one.")
    gaps = [
        Fault(f"{at}.step[{index}]", f"Step {index} has no {field}.", "Add it.")
        for index, step in enumerate(steps)
        for field in ("model_name", "input_map", "output_map")
        if not getattr(step, field)
    ]
    yield from gaps or (_wiring(c) if steps else ())


def _wiring(c: Any) -> Faults:
    steps = c.ensemble_scheduling.step
    inputs, outputs = {t.name for t in c.input}, {t.name for t in c.output}
    written: dict[str, str] = {}
    read: dict[str, str] = {}
    for index, step in enumerate(steps):
        at = f"ensemble_scheduling.step[{index}]"
        read |= {name: f"{at}.input_map[key={key}]" for key, name in step.input_map.items()}
        for key, name in sorted(step.output_map.items()):
            if name in written:
                problem = f"The ensemble tensor {name!r} is in an output map more than once."
                yield Fault(f"{at}.output_map[key={key}]", problem, "Give each output a tensor of its own.")
            written[name] = f"{at}.output_map[key={key}]"
    ready = set(inputs)
    for _ in steps:
        ready.update(*(step.output_map.values() for step in steps if ready.issuperset(step.input_map.values())))
    for at, who, t in tensors(c):
        if t.name not in read and t.name not in written:
            yield Fault(at, f"{who} of the ensemble is not used by any step.", nearest(t.name, sorted(read | written)))
        elif t.name not in ready:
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
