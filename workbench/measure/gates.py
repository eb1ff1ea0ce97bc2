"""Holding a run or a sweep to limits, as a CI job does. A gate that cannot tell does not pass."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from .._helpers.display import number
from ..errors import positive
from . import explain
from .comparison import Comparison, compare
from .measurements import percent_of
from .run import Run
from .sweeps import Sweep


class Check(NamedTuple):
    limit: str
    failure: str = ""  # empty if the limit was kept


class Verdict(NamedTuple):
    checks: list[Check]
    comparison: Comparison | None  # with the baseline

    @property
    def failures(self) -> list[str]:
        return [check.failure for check in self.checks if check.failure]


@dataclass
class Gates:
    """Every request must succeed. `p99_ms` limits each run's p99, and `baseline` how much worse `metric` may get."""

    p99_ms: float | None = None
    baseline: Run | None = None
    metric: str = "p50"
    tolerance: float = 0.05

    def __post_init__(self) -> None:
        percent_of(self.metric)
        positive(p99_ms=self.p99_ms, tolerance=self.tolerance or None)

    def judge(self, measured: Run | Sweep) -> Verdict:
        runs = measured.runs if isinstance(measured, Sweep) else [measured]
        incomplete = [f"{run.title}: {', '.join(run.flags)}." for run in runs if _incomplete(run)]
        if measured.interrupted and not runs[-1].interrupted:
            incomplete.append("the sweep was interrupted.")
        checks = _checks("Every request is sent and succeeds", incomplete)
        if self.p99_ms is not None:
            failures = (_too_slow(run, self.p99_ms) for run in runs)
            checks += _checks(f"The p99 is at most {self.p99_ms:g} ms", failures)
        comparison = None
        if self.baseline is not None:
            comparison = compare(self.baseline, measured, metric=self.metric, tolerance=self.tolerance)
            date = self.baseline.environment.get("time", "an unknown date")
            limit = (
                f"The {self.metric} is not clearly over {100 * self.tolerance:g}% worse than the baseline's ({date})"
            )
            checks.append(Check(limit, _regression(comparison)))
        return Verdict(checks, comparison)


def _checks(limit: str, failures: Iterable[str]) -> list[Check]:
    """One check for each failure, or one that passed."""
    return [Check(limit, failure) for failure in failures if failure] or [Check(limit)]


def _incomplete(run: Run) -> bool:
    return bool(run.errors or run.interrupted or run.unsent or run.lost_workers)


def _too_slow(run: Run, limit_ms: float) -> str:
    if not len(run.latencies):
        return f"{run.title}: no request succeeded, so there is no p99."
    if run.percentile(99) > limit_ms:
        return f"{run.title}: the p99 of {number(run.percentile(99))} ms is above the limit of {limit_ms:g} ms."
    if run.cached:
        return f"{run.title}: the p99 cannot be judged. {' '.join(explain.cache(run))}"
    return ""


def _regression(comparison: Comparison) -> str:
    if comparison.doubt or not comparison.interval[0] > 0:
        return f"no comparison with the baseline is possible. {comparison.doubt or 'There are too few requests.'}"
    if comparison.verdict == "slower":
        return f"{comparison.metric} is worse than the baseline's by {abs(comparison.ratio - 1):.0%}."
    return ""
