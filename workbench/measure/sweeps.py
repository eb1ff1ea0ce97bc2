"""`sweep`: a load test at each level of concurrency, rate or batch size."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .._helpers import files
from .._helpers.display import Part, Shown, Table, number
from .._helpers.files import StrPath
from ..client.model import Model, caller_of
from ..errors import InputError, WorkbenchError, check_options, names_misspelt_options, positive
from . import storage
from .benchmark import BENCH_OPTIONS, bench
from .load import check_concurrency
from .run import Run
from .sampling import check_request
from .workload import by_name

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_LEVELS = {"concurrency": "Concurrency", "rate": "Request Rate", "batch_size": "Batch Size"}
_SPOILT = {"errors", "cache", "overloaded", "stalled", "interrupted", "lost workers", "version changed"}
_STAGES = {
    "Queue": "queue_ms",
    "Compute Input": "input_ms",
    "Compute Infer": "compute_ms",
    "Compute Output": "output_ms",
}


class Sweep(Shown):
    """The runs of a sweep. `over` names what varied, and `interrupted` says whether it was cut short."""

    def __init__(self, over: str, runs: Sequence[Run], interrupted: bool = False) -> None:
        self.over = over
        self.runs = list(runs)
        self.interrupted = interrupted or any(run.interrupted for run in self.runs)

    def _level(self, run: Run) -> float:
        return getattr(run, self.over)

    @property
    def table(self) -> pd.DataFrame:
        """One row for each level. `flags` gives the reasons to doubt one."""
        import pandas as pd

        rows = [{self.over: self._level(run), **run.summary()} for run in self.runs]
        return pd.DataFrame(rows).dropna(axis=1, how="all")

    def _sound(self) -> list[Run]:
        return [run for run in self.runs if not _SPOILT.intersection(run.flags)]

    @property
    def best(self) -> Run | None:
        """The run with the most throughput, among those with no errors, cache hits, stall or overload."""
        return max(self._sound(), key=lambda run: run.throughput, default=None)

    @property
    def knee(self) -> Run | None:
        """The lightest load that gives 90% of the best throughput, or None if throughput was still rising."""
        best, sound = self.best, self._sound()
        if best is None:
            return None
        knee = min((run for run in sound if run.throughput >= 0.9 * best.throughput), key=self._level)
        heaviest = max((run for run in self.runs if not run.interrupted), key=self._level)
        if heaviest not in sound:
            return knee
        more_load = self._level(heaviest) / self._level(knee) - 1
        more_throughput = heaviest.throughput / knee.throughput - 1
        return knee if more_load > 0 and more_throughput < more_load / 2 else None

    def _times(self, run: Run) -> dict[str, float]:
        """A request's mean time in milliseconds, by where it is spent; NaN where Triton's figures do not tell."""
        inside = {name: run.server.get(key, math.nan) for name, key in _STAGES.items()}
        outside = run.value("mean") - sum(inside.values())
        return {"Network": math.nan if run.streams else float(np.maximum(outside, 0)), **inside}

    @names_misspelt_options
    def plot(self, ax: Axes | None = None) -> Axes:
        """Latency against throughput with its knee, and where the time goes.

        Args:
            ax: One axes for the curve alone, or two for both. By default, those of a new figure.
        """
        from .. import plot

        runs = sorted(self.runs, key=self._level)
        served = all(run.server and not run.streams for run in runs)
        axes = plot.panels(2 if served else 1, self._title()) if ax is None else np.ravel(np.array(ax, object))
        levels = [f"{self._level(run):g}" for run in runs]
        knee = self.knee
        plot.curve(
            [run.throughput for run in runs],
            {"p50": [run.percentile(50) for run in runs], "p99": [run.percentile(99) for run in runs]},
            levels,
            knee=None if knee is None else runs.index(knee),
            flagged=[bool(_SPOILT.intersection(run.flags)) for run in runs],
            ax=axes[0],
        )
        if served and len(axes) > 1:
            names = ("network and client", "queue", "input", "compute", "output")
            times = np.transpose([list(self._times(run).values()) for run in runs])
            plot.breakdown(levels, dict(zip(names, times, strict=True)), self.over.replace("_", " "), ax=axes[1])
        return axes[0]

    @names_misspelt_options
    def to_csv(self, path: StrPath, overwrite: bool = False) -> Path:
        """Write perf_analyzer's columns, in microseconds. Requests are encoded ahead, so the client's two are 0.

        Args:
            path: The file, such as "sweep.csv".
            overwrite: Whether to replace a file with other content. Default False.
        """
        storage.check_name(path, ".csv")
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        percents = (50, 90, 95, 99)
        stages = ["Client Send", "Network+Server Send/Recv", *(f"Server {name}" for name in _STAGES), "Client Recv"]
        writer.writerow([_LEVELS[self.over], "Inferences/Second", *stages, *(f"p{p} latency" for p in percents)])
        for run in self.runs:
            times = [0, *self._times(run).values(), 0, *map(run.percentile, percents)]
            micros = ["" if np.isnan(ms) else round(ms * 1000) for ms in times]
            writer.writerow([f"{self._level(run):g}", round(run.throughput, 3), *micros])
        return files.write(path, text.getvalue(), overwrite)

    def _title(self) -> str:
        return f"Sweep of {self.runs[0].settings['model']} over {self.over.replace('_', ' ')}"

    def _view(self) -> tuple[Part, ...]:
        rows = [
            (
                f"{self._level(run):g}",
                run.throughput,
                run.percentile(50),
                number(run.percentile(99)) + ("" if run.reliable(99) else "*"),
                ", ".join(run.flags),
            )
            for run in self.runs
        ]
        few = "" if all(run.reliable(99) for run in self.runs) else " (* too few samples)"
        return self._title(), Table([self.over, "rows/s", "p50 ms", "p99 ms", "flags"], rows), self.explain() + few

    def explain(self) -> str:
        """Where the knee is, or why there is none."""
        best, knee = self.best, self.knee
        sentences = ["The sweep was interrupted."] if self.interrupted else []
        if best is None:
            sentences.append("No level ran cleanly.")
        elif knee is None:
            sentences.append(
                f"No knee was reached: throughput had not levelled off by {self.over} {self._level(best):g}, "
                f"at {number(best.throughput)} rows/s. Try higher levels."
            )
        else:
            sentences.append(f"The knee is at {self.over} {self._level(knee):g}: {number(knee.throughput)} rows/s.")
            if knee is max(self._sound(), key=self._level):
                sentences.append("No higher level ran cleanly, so the model may do more.")
            if not best.steady:
                sentences.append("The best level was unsteady, so the knee may lie elsewhere. Raise duration=.")
        versions = sorted({version for run in self.runs for version in run.versions})
        if len(versions) > 1:
            sentences.append(f"The model changed during the sweep: versions {' and '.join(versions)} answered.")
        if any(run.cached for run in self.runs):
            sentences.append("Levels that the response cache took part in do not count.")
        return " ".join(sentences)


def sweep(model: Model, data: object = None, **options: Any) -> Sweep:
    """Run `bench` at each of several levels of load. An interrupt keeps the levels that were done.

    Args:
        model: The model to measure.
        data: The rows to send, as `map` takes them. By default, input is made up.
        **options: A list for one of `concurrency` (default 1, 2, 4, 8, 16 and 32), `rate` (requests a second) and
            `batch_size` (rows). The others are as in `bench`, for each level: `poisson`, `duration`, `requests`,
            `until`, `warmup`, `max_in_flight`, `shapes`, `executor`, `progress`, `pad`, `timeout`, `outputs`,
            `parameters` and `priority`.
    """
    caller_of(model)
    try:
        check_options(options, BENCH_OPTIONS)
        over, levels = _levels(model, options)
        if data is not None:
            data = by_name(model, data, options.get("pad"))
    except WorkbenchError as error:
        raise error.about(f"model {model.name!r}") from None
    runs: list[Run] = []
    try:
        for level in levels:
            options[over] = level
            runs.append(bench(model, data, **options))
            if runs[-1].interrupted:
                break
    except KeyboardInterrupt:
        if not runs:
            raise
    return Sweep(over, runs, interrupted=len(runs) < len(levels))


def _levels(model: Model, options: dict[str, Any]) -> tuple[str, list[float]]:
    """The option that varies, and its values, which are checked before any is run."""
    lists = [name for name in _LEVELS if np.ndim(options.get(name, 0)) == 1]
    if not lists and not options.keys() & {"concurrency", "rate"}:
        return "concurrency", [1, 2, 4, 8, 16, 32]
    if len(lists) != 1 or not len(options[lists[0]]):
        raise InputError("give a list for one of concurrency=, rate= and batch_size=, such as concurrency=[1, 2, 4].")
    over = lists[0]
    levels = list(options[over])
    for level in levels:
        positive(whole=over != "rate", **{over: level})
    if over == "concurrency":
        check_concurrency(model, max(levels))
    elif over == "batch_size":
        limit = caller_of(model).signature.max_batch_size
        if max(levels) > max(limit, 1):
            raise InputError(f"batch_size={max(levels)} is more than the max_batch_size of {limit}.")
        check_request(max(levels), row_bytes=0)
    return over, levels
