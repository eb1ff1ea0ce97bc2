"""What Triton's statistics say of a stretch of time."""

from __future__ import annotations

from collections import Counter
from typing import Any

from ..client import STAGES, counters
from ..errors import WorkbenchError
from ..model import Model

Snapshot = dict[str, Counter[str]]


def _steps(model: Model) -> list[str]:
    return [step["model_name"] for step in model.signature.config.get("ensemble_scheduling", {}).get("step", ())]


def snapshot(model: Model) -> Snapshot:
    """The counters of a model and its steps, or nothing where there are none to be had."""
    found: Snapshot = {}
    try:
        for name in dict.fromkeys([model.name, *_steps(model)]):
            version = str(model.version or "") if name == model.name else ""
            entries = model.transport.ask("ModelStatistics", 5, name=name, version=version).get("model_stats", ())
            found[name] = sum((Counter(counters(entry)) for entry in entries), Counter())
    except WorkbenchError:
        return {}
    return found


def between(model: Model, before: Snapshot, after: Snapshot, ours: int) -> dict[str, Any]:
    """Mean times for each request, the batch size achieved, and how many requests were not among `ours`."""
    if not before or not after or any(before[name] - after[name] for name in after):  # a reload resets the counters
        return {}
    figures, others, steps = {}, 0, _steps(model)
    for name in after:
        gained = after[name] - before[name]
        if not gained["requests"]:
            return {}
        figures[name] = {f"{stage}_ms": gained[stage] / 1e6 / gained["requests"] for stage in (*STAGES, "total")}
        figures[name]["batch_size"] = gained["inferences"] / max(gained["executions"], 1)
        if name == model.name or not model.signature.decoupled:
            others = max(others, gained["requests"] + gained["failed"] - ours * max(steps.count(name), 1))
    # Triton counts a request just after it answers, so a few of the warm-up's can fall inside.
    others = others if others > 2 + ours * 0.002 else 0
    own = figures.pop(model.name)
    if steps:  # an ensemble's own queue time leaves out the wait at each step
        own["queue_ms"] = max(own["total_ms"] - sum(own[f"{stage}_ms"] for stage in STAGES if stage != "queue"), 0)
    return own | {"steps": figures, "other_requests": others}
