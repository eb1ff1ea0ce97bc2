"""What Triton's statistics say of a stretch of time."""

from __future__ import annotations

import itertools
import time
from collections import Counter
from typing import Any, NamedTuple

from ..client.caller import Caller
from ..errors import WorkbenchError
from ..tensors.description import Description, Step
from ..wire.management import STAGES

_READINGS = 4  # in a row, so that a proxy shows the counters of several replicas
_TIMEOUT = 5
_LAG = 0.1  # seconds; Triton counts a request just after it answers


def _steps(caller: Caller) -> list[tuple[Step, Description]]:
    management = caller.endpoint.management
    return list(management.all_steps(caller.description, _TIMEOUT)) if management else []


def has_cache(caller: Caller) -> bool:
    """Whether the config of a served model, or of one of its steps, turns the response cache on."""
    if not caller.endpoint.remote:
        return False
    return caller.description.cached or any(description.cached for _, description in _steps(caller))


class Figures(NamedTuple):
    values: dict[str, Any]  # what `Run.server` holds
    missing: str = ""  # why there are none


class Meter:
    """Reads the counters of a model and its steps when it is made, and again in `figures`."""

    def __init__(self, caller: Caller) -> None:
        self.timeout: float = _TIMEOUT  # seconds, for each reading
        self._caller = caller
        self._steps = [step.model for step, _ in _steps(caller)]
        self._readings: list[Counter[str]] = []  # of the model itself, oldest first
        self._before = self._snapshot()

    def _snapshot(self) -> dict[str, Counter[str]]:
        """The counters by model name, or nothing where there are none to be had."""
        endpoint, management = self._caller.endpoint, self._caller.endpoint.management
        if management is None:
            return {}

        def read(name: str, version: str = "") -> Counter[str]:
            return sum((each.counts for each in management.statistics(name, version, self.timeout)), Counter())

        try:
            self._readings += [read(endpoint.name, endpoint.version) for _ in range(_READINGS)]
            return {endpoint.name: self._readings[-1]} | {name: read(name) for name in self._steps}
        except WorkbenchError:
            return {}

    def figures(self, sent: int, answered: int) -> Figures:
        """Mean times, the batch size and the cache's share, for a run that `sent` requests and had some `answered`."""
        name, before = self._caller.name, self._before
        after = self._snapshot() if before else {}
        if after and after[name]["requests"] - before[name]["requests"] < answered:
            time.sleep(_LAG)
            after = self._snapshot()
        if not after:
            return Figures({}, "the server gave no statistics" if self._caller.endpoint.remote else "")
        pairs = [*itertools.pairwise(self._readings), *((before[step], after[step]) for step in after)]
        if any(earlier - later for earlier, later in pairs):
            return Figures({}, "the counters went down, so several replicas answer here, or the model was reloaded")
        gained = {step: after[step] - before[step] for step in after}
        counted = gained[name]["requests"]
        # A decoupled model's request is counted when `execute` returns, which may be long after its last reply.
        if counted < 0.9 * answered - 1 and not self._caller.signature.decoupled:
            return Figures(
                {}, f"the server counted {counted:,} of {answered:,} answers, so several replicas may answer here"
            )
        if not counted:
            return Figures({}, "the server counted no answer")
        own = _means(gained[name])
        steps = {step: _means(gained[step]) for step in self._steps if gained[step]["requests"]}
        if steps:  # an ensemble's own queue time leaves out the wait at each step
            working = sum(own[f"{stage}_ms"] for stage in STAGES if stage != "queue")
            own["queue_ms"] = max(own["total_ms"] - working, 0)
        return Figures(own | {"steps": steps, "other_requests": self._others(gained, sent)})

    def _others(self, gained: dict[str, Counter[str]], sent: int) -> int:
        """How many of the counted requests were not ours."""
        # A decoupled step calls the next one any number of times.
        names = [self._caller.name] if self._caller.signature.decoupled else list(gained)
        others = max(
            gained[name]["requests"] + gained[name]["failed"] - sent * max(self._steps.count(name), 1) for name in names
        )
        return others if others > 2 + sent * 0.002 else 0  # a few of the warm-up's can be counted late


def _means(gained: Counter[str]) -> dict[str, float]:
    means = {f"{stage}_ms": gained[stage] / 1e6 / gained["requests"] for stage in (*STAGES, "total")}
    means["batch_size"] = gained["inferences"] / max(gained["executions"], 1)
    means["cache_hit_rate"] = gained["cache_hits"] / gained["requests"]
    return means
