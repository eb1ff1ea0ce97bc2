"""`compare`: whether one model, or one run, is faster than another."""

from __future__ import annotations

import contextlib
import math
import os
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._helpers.display import Progress, Shown, Table, number
from ..client.model import Model
from ..errors import InputError, WorkbenchError, check_options, positive
from . import explain, stats
from .benchmark import make_run
from .counters import Meter
from .likeness import differences
from .load import Load, Records, check_concurrency, drive, warm_up
from .measurements import percent_of
from .run import Run
from .workload import OPTIONS, Workload, for_both

_BURST, _ROUNDS = 0.04, 20  # seconds for each model's turn, and how many turns come before each look at the result
_FEWEST_ROUNDS = 6  # for an interval
_WARM_UP, _DURATION = 0.2, 10.0  # seconds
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
        figures = [(side, getattr(self, side)) for side in _SIDES]
        rows = [(side, "unknown" if math.isnan(value) else f"{number(value)} {unit}") for side, value in figures]
        return title, Table(["", self.metric], rows), f"{self.doubt} {self._change()}".strip()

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
    baseline: Any,
    candidate: Any,
    data: Any = None,
    *,
    metric: str = "p50",
    tolerance: float | None = None,
    concurrency: int = 1,
    duration: float | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Comparison:
    """Compare two models in short alternating bursts, so that drift hits both alike; or two runs, or their files.

    The verdict is inconclusive if requests failed, a response cache answered, or two runs differ in their model,
    load or input.

    Args:
        baseline: A `Model`, or a `Run` or the path of a saved one.
        candidate: Another of the same kind.
        data: For models, the rows to send, as `map` takes them. By default, input is made up.
        metric: "throughput", "mean" or a percentile. Default "p50".
        tolerance: The change, as a share, that gives no verdict. Default 0.02 for models, and 0.05 for runs, which
            were not made side by side.
        concurrency: For models, how many requests to keep in flight. Default 1.
        duration: For models, the most seconds to take. By default 10, or as long as six rounds take.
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
        result = of_runs(first, second, metric, 0.05 if tolerance is None else tolerance)
        doubts = [*differences(first, second), *_cache_doubts([first, second]), result.doubt]
        result.doubt = " ".join(doubts).strip()
        return result
    if not (isinstance(first, Model) and isinstance(second, Model)):
        raise InputError("compare takes two models, or two runs. Make a run of a model with wb.bench.")
    workloads = []
    model = first
    try:
        inputs = (None, None) if data is None else for_both(first, second, data, options.get("pad"))
        for model, rows in zip((first, second), inputs, strict=True):
            check_concurrency(model, concurrency)
            workloads.append(Workload(model, rows, **options))
    except WorkbenchError as error:
        raise error.about(f"model {model.name!r}") from None
    with Progress("compare", None, "rounds", progress) as bar:
        return _interleaved(workloads, metric, 0.02 if tolerance is None else tolerance, concurrency, duration, bar)


def of_runs(baseline: Run, candidate: Run, metric: str, tolerance: float) -> Comparison:
    """Compare two runs' figures, whether or not the runs are alike."""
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


def _cache_doubts(runs: list[Run]) -> list[str]:
    """Of the baseline's run and the candidate's."""
    return [f"In the {side}: {next(explain.cache(run))}" for side, run in zip(_SIDES, runs, strict=True) if run.cached]


def _interleaved(
    workloads: list[Workload], metric: str, tolerance: float, concurrency: int, duration: float | None, bar: Progress
) -> Comparison:
    seconds = duration or _DURATION
    deadline = time.monotonic() + seconds
    values: list[list[float]] = []
    bursts: list[list[Records]] = [[], []]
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
        count = _burst_size(min(speeds), metric, concurrency, duration)

        def burst(side: int) -> float:
            """One model's turn. Both get the same requests in a round."""
            left = max(deadline - time.monotonic(), 1e-9) if duration else None
            load = Load(concurrency, duration=left, requests=count)
            workloads[side].rewind(len(values) * count)
            records = drive(workloads[side], dispatchers[side], load)
            if records.interrupted:
                raise KeyboardInterrupt
            bursts[side].append(records)
            return make_run(workloads[side], load, [records], {}).value(metric)

        while True:
            pair = {side: burst(side) for side in ((0, 1) if len(values) % 2 else (1, 0))}
            if any(len(side[-1].error) < count for side in bursts):  # the time ran out
                break
            values.append([pair[0], pair[1]])
            bar.update(len(values))
            failed = any(side[-1].messages for side in bursts)
            if failed or (len(values) >= _FEWEST_ROUNDS and time.monotonic() > deadline):
                break
            if len(values) % _ROUNDS == 0 and _settled(_paired(np.array(values), metric, tolerance)):
                break
        if meters:
            runs = [_whole(*side) for side in zip(workloads, bursts, meters, strict=True)]
            doubts = _cache_doubts(runs)

    errors = [sum(len(records.error) - records.answered for records in side) for side in bursts]
    if any(errors):
        doubts.append(_failures(errors))
    if len(values) >= _FEWEST_ROUNDS:
        result = _paired(np.array(values), metric, tolerance)
    else:
        first, second = np.median(values, axis=0).tolist() if values else stats.UNKNOWN
        result = Comparison(metric, first, second, second / first if first else math.nan, stats.UNKNOWN, tolerance)
        doubts = doubts or [f"A verdict needs {_FEWEST_ROUNDS} rounds, and {len(values)} ran. Raise duration=."]
    result.doubt = " ".join(doubts)
    return result


def _burst_size(speed: float, metric: str, concurrency: int, duration: float | None) -> int:
    """How many requests a turn has, at `speed` requests a second: enough for the percentile, and to fill the loop."""
    count = max(speed * _BURST, 3 * concurrency)
    if duration:
        count = min(count, speed * duration / (4 * _FEWEST_ROUNDS))
    return math.ceil(max(count, concurrency, 100 / (100 - (percent_of(metric) or 50))))


def _settled(result: Comparison) -> bool:
    """Whether more rounds would not change the verdict."""
    low, high = result.interval
    return high / low < 1.05 or max(low, 1 / high) > 1.05 + result.tolerance


def _whole(workload: Workload, bursts: list[Records], meter: Meter) -> Run:
    """All of one model's turns as one run, with the server's figures."""
    figures = meter.figures(sum(len(each.error) for each in bursts), sum(each.answered for each in bursts))
    return make_run(workload, Load(1), bursts, *figures)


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
