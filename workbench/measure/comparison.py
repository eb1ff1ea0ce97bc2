"""`compare`: whether one model, or one run, is faster than another."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._helpers.display import Part, Progress, Shown, Table, number
from .._helpers.files import StrPath
from ..client.model import Model, caller_of
from ..errors import InputError, WorkbenchError, check_options, positive
from . import explain
from .benchmark import make_run
from .counters import Figures, Meter
from .likeness import differences
from .load import Load, Records, check_concurrency, drive, warm_up
from .measurements import Metric, percent_of
from .rounds import FEWEST_ROUNDS, Rounds, burst_size
from .run import Run
from .workload import OPTIONS, Workload, for_both

_WARM_UP = 0.2
_DURATION = 10.0
_DURATION_FOR_EVERY_ROW = 30.0
_ROUNDS_PER_LOOK = 20  # how many come before each look at the result
_SIDES = ("baseline", "candidate")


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
    data: str = ""  # what the candidate ran on, which may be a sample

    @property
    def verdict(self) -> str:
        """ "faster" or "slower" if the whole interval lies beyond the tolerance, and else "inconclusive"."""
        higher = self.interval[0] > 1 + self.tolerance
        lower = self.interval[1] < 1 / (1 + self.tolerance)
        if self.doubt or not (higher or lower):
            return "inconclusive"
        return "faster" if higher == Metric.parse(self.metric).is_rate else "slower"

    def _view(self) -> tuple[Part, ...]:
        unit = Metric.parse(self.metric).unit
        title = "Inconclusive" if self.verdict == "inconclusive" else f"The candidate is {self.verdict}"
        figures = [(side, getattr(self, side)) for side in _SIDES]
        rows = [(side, "unknown" if math.isnan(value) else f"{number(value)} {unit}") for side, value in figures]
        data = f"Measured on {self.data}." if self.data else ""
        return title, Table(["", self.metric], rows), " ".join(filter(None, [self.doubt, self._change(), data]))

    def _change(self) -> str:
        low, high = self.interval
        if not 0 < self.ratio < math.inf:
            return ""
        if low > 0 and high < math.inf:
            interval = f"95% interval {low - 1:+.1%} to {high - 1:+.1%}"
        elif low > 0:
            interval = f"95% interval {low - 1:+.1%} or more"
        elif high < math.inf:
            interval = f"95% interval {high - 1:+.1%} or less"
        else:
            interval = "too few requests for an interval"
        return f"Change: {self.ratio - 1:+.1%} ({interval})."


def compare(
    baseline: Model | Run | StrPath,
    candidate: Model | Run | StrPath,
    data: object = None,
    *,
    metric: str = "p50",
    tolerance: float | None = None,
    concurrency: int = 1,
    duration: float | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Comparison:
    """Compare two models in short alternating bursts, so that drift hits both alike; or two runs, or their files.

    The verdict is inconclusive if requests failed, a response cache answered, too little of the data was sent, or
    two runs differ in their model, load or input.

    Args:
        baseline: A `Model`, or a `Run` or the path of a saved one.
        candidate: Another of the same kind.
        data: For models, the rows to send, as `map` takes them. By default, input is made up.
        metric: "throughput", "mean" or a percentile; for streams also one such as "first_reply_p50",
            "between_replies_p99" or "replies_per_s". Default "p50".
        tolerance: The change, as a share, that gives no verdict. Default 0.02 for models, and 0.05 for runs, which
            were not made side by side.
        concurrency: For models, how many requests to keep in flight. Default 1.
        duration: For models, the most seconds to take. By default 10, or as long as six rounds take, or up to 30
            to send every row for a metric other than the median.
        progress: Whether to show a bar. By default, in a terminal or a notebook.
        **options: For models, `batch_size`, `shapes`, `pad`, `timeout`, `outputs`, `parameters` and `priority`, as
            in `bench`.
    """
    check_options(options, ["metric", "tolerance", "concurrency", "duration", "progress", *OPTIONS])
    percent_of(metric)
    positive(duration=duration, tolerance=tolerance or None)
    positive(whole=True, concurrency=concurrency)
    first, second = (Run.read(side) if isinstance(side, str | os.PathLike) else side for side in (baseline, candidate))
    if isinstance(first, Run) and isinstance(second, Run):
        return _of_like_runs(first, second, metric, 0.05 if tolerance is None else tolerance)
    if not (isinstance(first, Model) and isinstance(second, Model)):
        raise InputError("compare takes two models, or two runs. Make a run of a model with wb.bench.")
    workloads = []
    model = first
    try:
        inputs = (None, None) if data is None else for_both(first, second, data, options.get("pad"))
        for model, rows in zip((first, second), inputs, strict=True):
            check_concurrency(model, concurrency)
            check_metric(model, metric)
            workloads.append(Workload(model, rows, **options))
    except WorkbenchError as error:
        raise error.about(f"model {model.name!r}") from None
    with Progress("compare", None, "rounds", progress) as bar:
        return _interleaved(workloads, metric, 0.02 if tolerance is None else tolerance, concurrency, duration, bar)


def check_metric(model: Model, metric: str) -> None:
    """Refuse a figure of streams for a model that has none, before any time is spent on it."""
    if Metric.parse(metric).needs_streams and not caller_of(model).signature.decoupled:
        raise InputError(f'it is not decoupled, so it has no {metric}. Use a metric such as "p50" or "throughput".')


def needs_every_row(metric: str) -> bool:
    """Whether a few slow rows can decide a metric."""
    percent = percent_of(metric)
    return percent is None or percent > 50


def of_runs(baseline: Run, candidate: Run, metric: str, tolerance: float) -> Comparison:
    """Compare two runs' figures, whether or not the runs are alike."""
    with np.errstate(all="ignore"):
        old, old_low, old_high = np.log([baseline.value(metric), *baseline.interval(metric)])
        new, new_low, new_high = np.log([candidate.value(metric), *candidate.interval(metric)])
        below = math.hypot(new - new_low, old_high - old)
        above = math.hypot(new_high - new, old - old_low)
        ratio, low, high = np.exp([new - old, new - old - below, new - old + above]).tolist()
    doubt = " ".join(_faults([baseline, candidate]))
    return Comparison(metric, baseline.value(metric), candidate.value(metric), ratio, (low, high), tolerance, doubt)


def _of_like_runs(baseline: Run, candidate: Run, metric: str, tolerance: float) -> Comparison:
    result = of_runs(baseline, candidate, metric, tolerance)
    doubts = [*differences(baseline, candidate), result.doubt, *_missed_rows(result, [baseline, candidate])]
    result.doubt = " ".join(doubt for doubt in doubts if doubt)
    result.data = candidate.settings.get("data", "")
    return result


def _faults(runs: Sequence[Run]) -> list[str]:
    """Why the baseline's run and the candidate's are not of the models alone."""
    faults = []
    if any(run.errors for run in runs):
        faults.append(f"Requests failed: {runs[0].errors} of the baseline's, {runs[1].errors} of the candidate's.")
    for side, run in zip(_SIDES, runs, strict=True):
        if run.cached:
            faults.append(f"In the {side}: {next(explain.cache(run))}")
        if run.lost_workers:
            faults.append(f"The {side} lost workers.")
        if run.version_changed:
            faults.append(f"The {side} changed its version while it was measured.")
    return faults


def _missed_rows(result: Comparison, runs: Sequence[Run]) -> list[str]:
    """The side that seems faster may just not have met its slow rows."""
    if result.verdict == "inconclusive" or not needs_every_row(result.metric):
        return []
    winner = 1 if result.verdict == "faster" else 0
    if not runs[winner].too_few_rows:
        return []
    data = runs[winner].settings["data"]
    return [f"The {_SIDES[winner]} ran on {data}, which may leave out slow rows. Raise duration=."]


def _interleaved(
    workloads: list[Workload], metric: str, tolerance: float, concurrency: int, duration: float | None, bar: Progress
) -> Comparison:
    began = time.monotonic()
    seconds = duration or _DURATION
    rounds = Rounds(metric, workloads[0].size)
    bursts: list[list[Records]] = [[], []]
    figures = [Figures({}), Figures({})]
    doubts: list[str] = []
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        dispatchers = [stack.enter_context(contextlib.closing(workload.dispatcher())) for workload in workloads]
        speeds = []
        for workload, dispatcher in zip(workloads, dispatchers, strict=True):
            warm = warm_up(workload, dispatcher, Load(concurrency), min(_WARM_UP, seconds / 10))
            if warm.interrupted:
                raise KeyboardInterrupt
            speeds.append(len(warm.error) / warm.elapsed)
        meters = []
        if any(workload.cached for workload in workloads):
            meters = [Meter(workload.caller) for workload in workloads]
            doubts = ["It was interrupted before the response cache's share was known."]
        count = burst_size(min(speeds), concurrency, duration)
        wanted = max(workloads[0].full_pass if needs_every_row(metric) else 0, rounds.fewest_requests)

        def burst(side: int) -> None:
            """One model's turn. Both get the same requests in a round."""
            left = max(began + duration - time.monotonic(), 1e-9) if duration else None
            workloads[side].rewind(len(rounds) * count)
            records = drive(workloads[side], dispatchers[side], Load(concurrency, duration=left, requests=count))
            if records.interrupted:
                raise KeyboardInterrupt
            bursts[side].append(records)

        while True:
            for side in (0, 1) if len(rounds) % 2 else (1, 0):
                burst(side)
            latest = [bursts[0][-1], bursts[1][-1]]
            if any(len(records.error) < count or records.messages for records in latest):  # time ran out, or a failure
                break
            rounds.add(*latest)
            bar.update(len(rounds))
            sent_enough = len(rounds) * count >= wanted
            limit = duration or (_DURATION if sent_enough else _DURATION_FOR_EVERY_ROW)
            if len(rounds) >= FEWEST_ROUNDS and time.monotonic() > began + limit:
                break
            if sent_enough and len(rounds) % _ROUNDS_PER_LOOK == 0 and _settled(rounds.interval(), tolerance):
                break
        for side, meter in enumerate(meters):
            sent = sum(len(records.error) for records in bursts[side])
            figures[side] = meter.figures(sent, sum(records.answered for records in bursts[side]))
        doubts = []

    runs = [make_run(workloads[side], Load(1), bursts[side] or [Records()], *figures[side]) for side in (0, 1)]
    first, second = rounds.figures()
    result = Comparison(metric, first, second, second / first if first else math.nan, rounds.interval(), tolerance)
    doubts += _faults(runs)
    result.doubt = " ".join(doubts or rounds.shortfall() or _missed_rows(result, runs))
    result.data = runs[1].settings["data"]
    return result


def _settled(interval: tuple[float, float], tolerance: float) -> bool:
    """Whether more rounds would not change the verdict."""
    low, high = interval
    return high / low < 1.05 or max(low, 1 / high) > 1.05 + tolerance
