"""Lint rules that hold an ensemble to the configurations of its steps."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ..config.faults import Fault, Faults
from ..config.fields import model_dims, type_name
from ..errors import nearest


def step_faults(
    c: Any, models: Mapping[str, Any], versions: Mapping[str, Collection[int]], broken: Collection[str]
) -> Faults:
    """Whether each step's model is there to be loaded."""
    for index, step in enumerate(c.ensemble_scheduling.step):
        at, name = f"ensemble_scheduling.step[{index}]", step.model_name
        if name not in models:
            if name:
                yield Fault(f"{at}.model_name", f"The step's model {name!r} is not available.", nearest(name, models))
        elif cycle := _cycle(c.name, name, models):
            problem = f"Circular dependency between ensembles: {' -> '.join([c.name, *cycle])}."
            yield Fault(f"{at}.model_name", problem, "An ensemble cannot contain itself.")
        elif name in broken:
            yield Fault(f"{at}.model_name", f"The step's model {name!r} would not load.", "Mend its errors first.")
        elif step.model_version != -1 and step.model_version not in versions[name]:
            problem = f"Version {step.model_version} of {name!r} is not served; it serves {sorted(versions[name])}."
            yield Fault(f"{at}.model_version", problem, "Write model_version: -1 for the latest.")


def _cycle(start: str, name: str, models: Mapping[str, Any]) -> list[str]:
    paths, seen = [[name]], {name}
    for path in paths:
        if path[-1] == start:
            return path
        if (model := models.get(path[-1])) is not None:
            following = {step.model_name for step in model.ensemble_scheduling.step} - seen
            paths += [[*path, other] for other in sorted(following)]
            seen |= following
    return []


def ensemble_faults(c: Any, models: Mapping[str, Any]) -> Faults:
    """Names, batch sizes, datatypes and shapes along the wires."""
    users: dict[str, tuple[Any, Any, list[int]]] = {t.name: (c, t, model_dims(t)) for t in (*c.input, *c.output)}
    for index, step in enumerate(c.ensemble_scheduling.step):
        at, model = f"ensemble_scheduling.step[{index}]", models.get(step.model_name)
        if model is None or not (model.input and model.output):  # its backend completes the config
            continue
        if 0 < model.max_batch_size < c.max_batch_size:
            problem = f"The ensemble's batch size is {c.max_batch_size}; {model.name!r} allows {model.max_batch_size}."
            yield Fault(
                "max_batch_size", problem, f"Lower max_batch_size to {model.max_batch_size}, or raise the step's."
            )
        for t in (t for t in model.input if t.name not in step.input_map and not t.optional):
            yield Fault(at, f"Input {t.name!r} of {model.name!r} is not mapped to any tensor.", "Add it to input_map.")
        for side in ("input", "output"):
            declared = {t.name: t for t in getattr(model, side)}
            for key, name in sorted(getattr(step, f"{side}_map").items()):
                here = f"{at}.{side}_map[key={key}]"
                if key not in declared:
                    yield Fault(here, f"{key!r} is a non-existing {side} of {model.name!r}.", nearest(key, declared))
                else:
                    user = model, declared[key], list(declared[key].dims)
                    yield from _disagreement(here, name, users.setdefault(name, user), user)
    yield from _streams(c, models)


def _disagreement(at: str, name: str, *users: tuple[Any, Any, list[int]]) -> Faults:
    (first, a, a_dims), (second, b, b_dims) = users
    if a.data_type and b.data_type and a.data_type != b.data_type:
        types = f"{type_name(a)} in {first.name!r}, {type_name(b)} in {second.name!r}"
        problem = f"The tensor {name!r} has inconsistent data types: {types}."
        yield Fault(at, problem, "Make them agree, or add a step that converts.")

    def same(x: list[int], y: list[int]) -> bool:
        return len(x) == len(y) and all(p == q or -1 in (p, q) for p, q in zip(x, y, strict=True))

    a_full, b_full = ([-1] * (model.max_batch_size > 0) + dims for model, _, dims in users)
    if a_dims and b_dims and not same(a_dims, b_dims) and not same(a_full, b_full):
        problem = (
            f"The tensor {name!r} has inconsistent shapes: {a_full} in {first.name!r}, {b_full} in {second.name!r}."
        )
        yield Fault(at, problem, "Make the dims agree.")


def _decoupled(name: str, models: Mapping[str, Any], seen: frozenset[str] = frozenset()) -> bool:
    model = None if name in seen else models.get(name)
    return model is not None and (
        model.model_transaction_policy.decoupled
        or any(_decoupled(step.model_name, models, seen | {name}) for step in model.ensemble_scheduling.step)
    )


def _streams(c: Any, models: Mapping[str, Any]) -> Faults:
    """Each decoupled step starts a stream of its own, and a step can draw on only one."""
    stream = {t.name: 0 for t in c.input}
    waiting = dict(enumerate(c.ensemble_scheduling.step))
    fix = "Pass them all through the same decoupled step."
    while ready := [index for index, step in waiting.items() if stream.keys() >= set(step.input_map.values())]:
        for index in ready:
            step = waiting.pop(index)
            sources = {stream[name] for name in step.input_map.values()}
            if len(sources) > 1:
                problem = f"The step {step.model_name!r} receives inputs from different decoupled models."
                yield Fault(f"ensemble_scheduling.step[{index}]", problem, fix)
            label = index + 1 if _decoupled(step.model_name, models) else max(sources, default=0)
            stream |= dict.fromkeys(step.output_map.values(), label)
    if len({stream[t.name] for t in c.output if t.name in stream}) > 1:
        yield Fault("output", "The ensemble's outputs come from different decoupled models.", fix)
