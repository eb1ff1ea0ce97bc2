"""`compare`: whether one model, or one run, is faster than another."""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..display import Progress, Shown, Table, number
from ..errors import InputError, positive
from ..model import Model
from . import stats
from .benchmark import make_run
from .load import Load, drive, warm_up
from .run import Run, percent_of
from .workload import Workload

_BURST, _ROUNDS = 0.04, 20  # seconds for each model's turn, and how many turns come before each look at the result


@dataclass(repr=False)
class Comparison(Shown):
    """`ratio` is the candidate's figure over the baseline's, and `interval` its 95% confidence interval."""

    metric: str
    baseline: float
    candidate: float
    ratio: float
    interval: tuple[float, float]
    tolerance: float
    doubt: str = ""  # why no verdict can be given, whatever the figures

    @property
    def verdict(self) -> str:
        """ "faster" or "slower" if the whole interval lies beyond the tolerance, and else "inconclusive"."""
        higher, lower = self.interval[0] > 1 + self.tolerance, self.interval[1] < 1 / (1 + self.tolerance)
        if self.doubt or not (higher or lower):
            return "inconclusive"
        return "faster" if higher == (self.metric == "throughput") else "slower"

    def _view(self) -> tuple[Any, ...]:
        unit = "rows/s" if self.metric == "throughput" else "ms"
        title = "Inconclusive" if self.verdict == "inconclusive" else f"The candidate is {self.verdict}"
        figures = [(name, f"{number(getattr(self, name))} {unit}") for name in ("baseline", "candidate")]
        change = "Change: {:+.1%} (95% interval {:+.1%} to {:+.1%}).".format(
            *(x - 1 for x in (self.ratio, *self.interval))
        )
        return title, Table(["", self.metric], figures), f"{change} {self.doubt}".strip()


def compare(
    baseline: Any,
    candidate: Any,
    data: Any = None,
    *,
    metric: str = "p50",
    tolerance: float | None = None,
    concurrency: int = 1,
    duration: float = 10,
    progress: bool | None = None,
    **options: Any,
) -> Comparison:
    """Compare two models in short alternating bursts, so that drift hits both alike; or two runs, or their files.

    A change within `tolerance` gives no verdict: 2% for models, and 5% for runs, which were not made side by side.
    Models are measured for about `duration` seconds at most. Other options are `bench`'s, for the requests.
    """
    percent_of(metric)
    positive(duration=duration, tolerance=tolerance or None)
    positive(whole=True, concurrency=concurrency)
    pair: list[Any] = [
        Run.read(side) if isinstance(side, str) or hasattr(side, "__fspath__") else side
        for side in (baseline, candidate)
    ]
    if all(isinstance(side, Run) for side in pair):
        return of_runs(pair[0], pair[1], metric, 0.05 if tolerance is None else tolerance)
    if not all(isinstance(side, Model) for side in pair):
        raise InputError("compare takes two models, or two runs. Make a run of a model with wb.bench.")
    workloads = [Workload(model, data, **options) for model in pair]
    with Progress("compare", None, "rounds", progress) as bar:
        return _interleaved(workloads, metric, 0.02 if tolerance is None else tolerance, concurrency, duration, bar)


def of_runs(baseline: Run, candidate: Run, metric: str, tolerance: float) -> Comparison:
    runs = baseline, candidate
    with np.errstate(all="ignore"):
        (a, a_low, a_high), (b, b_low, b_high) = (np.log([run.value(metric), *run.interval(metric)]) for run in runs)
        below, above = math.hypot(b - b_low, a_high - a), math.hypot(b_high - b, a - a_low)
        ratio, low, high = np.exp([b - a, b - a - below, b - a + above]).tolist()
    doubt = _failures([run.errors for run in runs])
    if any(run.lost_workers for run in runs):
        doubt = "A run lost workers."
    return Comparison(metric, baseline.value(metric), candidate.value(metric), ratio, (low, high), tolerance, doubt)


def _failures(errors: list[int]) -> str:
    return "Requests failed: {} of the baseline's, {} of the candidate's.".format(*errors) if any(errors) else ""


def _interleaved(
    workloads: list[Workload], metric: str, tolerance: float, concurrency: int, duration: float, bar: Progress
) -> Comparison:
    values: list[list[float]] = []
    errors, result = [0, 0], Comparison(metric, math.nan, math.nan, math.nan, stats.UNKNOWN, tolerance)
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        flights = [stack.enter_context(contextlib.closing(workload.flight())) for workload in workloads]
        warm = [warm_up(*side, Load(concurrency), 0.2) for side in zip(workloads, flights, strict=True)]
        if any(records.interrupted for records in warm):
            raise KeyboardInterrupt
        # Both get the same requests in each round, and enough of them for the percentile.
        speed = min(len(records.error) / records.elapsed for records in warm)
        load = Load(
            concurrency,
            requests=math.ceil(max(speed * _BURST, 3 * concurrency, 100 / (100 - (percent_of(metric) or 50)))),
        )
        deadline = time.monotonic() + duration
        while True:
            pair = [math.nan, math.nan]
            for side in (0, 1) if len(values) % 2 else (1, 0):
                workloads[side].rewind(len(values) * (load.requests or 0))
                run = make_run(workloads[side], load, [drive(workloads[side], flights[side], load)], {})
                if run.interrupted:
                    raise KeyboardInterrupt
                pair[side], errors[side] = run.value(metric), errors[side] + run.errors
            values.append(pair)
            bar.update(len(values))
            late = time.monotonic() > deadline
            if len(values) >= 6:
                result = _paired(np.array(values), metric, tolerance)
                sharp = result.interval[1] / result.interval[0] < 1.05
                clear = max(result.interval[0], 1 / result.interval[1]) > 1.05 + tolerance
                if late or (len(values) % _ROUNDS == 0 and (sharp or clear)):
                    break
            if any(errors):
                break
    result.doubt = _failures(errors)
    return result


def _paired(values: np.ndarray, metric: str, tolerance: float) -> Comparison:
    """Yuen's trimmed mean of the rounds' log ratios, which a hiccup in one round does not move."""
    with np.errstate(all="ignore"):
        logs = np.sort(np.log(values[:, 1] / values[:, 0]))
        cut = len(logs) // 5
        kept = logs[cut : len(logs) - cut]
        spread = np.clip(logs, kept[0], kept[-1]).std(ddof=1) * math.sqrt(len(logs)) / len(kept)
        half = stats.student(len(kept) - 1) * spread
        ratio, low, high = np.exp(kept.mean() + np.array([0, -half, half])).tolist()
    baseline, candidate = np.median(values, axis=0).tolist()
    return Comparison(metric, baseline, candidate, ratio, (low, high), tolerance)
