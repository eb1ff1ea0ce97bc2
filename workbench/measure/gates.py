"""Holding a run or a sweep to limits, as a CI job does. A gate that cannot tell does not pass."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from .._helpers.display import number
from ..client.model import Model
from ..errors import InputError, positive
from . import explain, stats
from .benchmark import LONGEST
from .comparison import Comparison, check_metric, compare, needs_every_row
from .limits import NAMES, within
from .measurements import Metric
from .run import Run
from .sweeps import Sweep

# Two runs of one model differ by a few percent, so a gate that had to rule out the tolerance itself would be flaky.
_LEEWAY = 0.15  # a run passes only if it rules out being worse by the tolerance plus this
_BASELINE_PRECISION = 0.1  # a new baseline should leave room for the later run's own uncertainty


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
    """Every request must succeed. `p99_ms` limits each run's p99, and `baseline` how much worse `metric` may get.

    The last three limit the figures of streams.
    """

    p99_ms: float | None = None
    baseline: Run | None = None
    metric: str = "p50"
    tolerance: float = 0.05
    first_reply_p99_ms: float | None = None
    between_replies_p99_ms: float | None = None
    longest_gap_ms: float | None = None

    def __post_init__(self) -> None:
        Metric.parse(self.metric)
        positive(p99_ms=self.p99_ms, tolerance=self.tolerance or None, longest_gap_ms=self.longest_gap_ms)
        positive(first_reply_p99_ms=self.first_reply_p99_ms, between_replies_p99_ms=self.between_replies_p99_ms)
        if self.baseline is not None:
            self.baseline.value(self.metric)  # raises if the baseline does not have it

    @property
    def _p99_limits(self) -> dict[str, float]:
        limits = zip(NAMES, (self.p99_ms, self.first_reply_p99_ms, self.between_replies_p99_ms), strict=True)
        return {metric: limit for metric, limit in limits if limit is not None}

    def check(self, model: Model) -> None:
        """Refuse the gates of streams for a model that has none."""
        try:
            for metric in (self.metric, *self._p99_limits, *(["between_replies_p99"] if self.longest_gap_ms else [])):
                check_metric(model, metric)
        except InputError as error:
            raise error.about(f"model {model.name!r}") from None

    def can_judge(self, run: Run) -> bool:
        """Whether a run so far is long enough for every gate to tell, or has failed already."""
        if run.errors or run.version_changed:
            return True
        if any(within(run, metric, limit) is None for metric, limit in self._p99_limits.items()):
            return False
        if self.baseline is None:
            return True
        comparison = compare(self.baseline, run, metric=self.metric, tolerance=self.tolerance)
        if run.too_few_rows and needs_every_row(self.metric):
            return False
        if comparison.doubt or comparison.verdict == "slower":
            return True
        looks_worse = _slowdown(comparison, comparison.ratio) > self.tolerance
        if looks_worse and run.duration < LONGEST:
            return False
        return not _regression(comparison, run)

    def can_be_baseline(self, run: Run) -> bool:
        """Whether a run so far is also precise enough for later runs to be held to it."""
        if run.errors or run.cached or run.version_changed:
            return True
        with_itself = [compare(run, run, metric=metric) for metric in {self.metric, "throughput"}]
        return self.can_judge(run) and all(_worst_slowdown(each) <= _BASELINE_PRECISION for each in with_itself)

    def judge(self, measured: Run | Sweep) -> Verdict:
        runs = measured.runs if isinstance(measured, Sweep) else [measured]
        incomplete = [f"{run.title}: {', '.join(run.flags)}." for run in runs if _incomplete(run)]
        if measured.interrupted and not runs[-1].interrupted:
            incomplete.append("the sweep was interrupted.")
        checks = _checks("Every request is sent, and one version of the model answers it", incomplete)
        if any(run.rate for run in runs) and (isinstance(measured, Run) or self._p99_limits):
            overloaded = [f"{run.title}: overloaded. Lower --rate." for run in runs if run.overloaded]
            checks += _checks("The model keeps up with the rate", overloaded)
        for metric, limit_ms in self._p99_limits.items():
            failures = [_too_slow(run, metric, limit_ms) for run in runs]
            checks += _checks(f"The {NAMES[metric]} is at most {limit_ms:g} ms", failures)
        if self.longest_gap_ms is not None:
            failures = [_stalled(run, self.longest_gap_ms) for run in runs]
            checks += _checks(f"No gap between replies is over {self.longest_gap_ms:g} ms", failures)
        comparison = None
        if self.baseline is not None:
            comparison = compare(self.baseline, runs[0], metric=self.metric, tolerance=self.tolerance)
            date = self.baseline.environment.get("time", "an unknown date")
            limit = (
                f"The {self.metric} is not clearly over {100 * self.tolerance:g}% worse than the baseline's ({date}), "
                f"and clearly under {100 * (self.tolerance + _LEEWAY):g}% worse"
            )
            checks.append(Check(limit, _regression(comparison, runs[0])))
        return Verdict(checks, comparison)


def _checks(limit: str, failures: Iterable[str]) -> list[Check]:
    """One check for each failure, or one that passed."""
    return [Check(limit, failure) for failure in failures if failure] or [Check(limit)]


def _incomplete(run: Run) -> bool:
    return bool(run.errors or run.interrupted or run.unsent or run.lost_workers or run.version_changed)


def _too_slow(run: Run, metric: str, limit_ms: float) -> str:
    name = NAMES[metric]
    if not len(run.latencies):
        return f"{run.title}: no request succeeded, so there is no {name}."
    if not len(run.samples(metric)):
        return f"{run.title}: the streams have too few replies for a {name}."
    if run.value(metric) > limit_ms:
        return f"{run.title}: the {name} of {number(run.value(metric))} ms is above the limit of {limit_ms:g} ms."
    if run.cached:
        return f"{run.title}: the {name} cannot be judged. {' '.join(explain.cache(run))}"
    if within(run, metric, limit_ms):
        return ""
    problem = f"{run.title}: {len(run):,} requests are too few to show that the {name} is within {limit_ms:g} ms."
    if metric == "between_replies_p99":
        return f"{problem} It takes at most {stats.FAIR_SAMPLE}: pass --requests {stats.FAIR_SAMPLE}."
    return f"{problem} It takes {stats.FAIR_SAMPLE} if none is over the limit, and at most 1,000: pass --requests 1000."


def _stalled(run: Run, limit_ms: float) -> str:
    if math.isnan(run.longest_gap_ms):
        return f"{run.title}: no stream had two replies, so there is no gap."
    if run.longest_gap_ms > limit_ms:
        return f"{run.title}: a stream paused for {number(run.longest_gap_ms)} ms, over the limit of {limit_ms:g} ms."
    return ""


def _slowdown(comparison: Comparison, ratio: float) -> float:
    """By what share a candidate with this ratio is slower; infinite where that is unknown."""
    if not 0 < ratio < math.inf:
        return math.inf
    return (1 / ratio if Metric.parse(comparison.metric).is_rate else ratio) - 1


def _worst_slowdown(comparison: Comparison) -> float:
    low, high = comparison.interval
    return _slowdown(comparison, low if Metric.parse(comparison.metric).is_rate else high)


def _regression(comparison: Comparison, run: Run) -> str:
    metric = comparison.metric
    if comparison.doubt:
        return f"no comparison with the baseline is possible. {comparison.doubt}"
    if comparison.verdict == "slower":
        return f"{metric} is worse than the baseline's by {abs(comparison.ratio - 1):.0%}."
    advice = "Raise --duration or --requests, for the baseline too if it is short."
    if run.too_few_rows and needs_every_row(metric):
        return f"the {metric} of {run.settings['data']} may leave out slow rows. {advice}"
    worst = _worst_slowdown(comparison)
    if worst == math.inf:
        return f"there are too few requests to compare the {metric} with the baseline's. {advice}"
    if worst > comparison.tolerance + _LEEWAY:
        return f"the runs vary too much to tell: by its {metric}, this one may be {worst:.0%} slower. {advice}"
    return ""
