"""`sweep`: a load test at each level of concurrency, rate or batch size."""

from __future__ import annotations

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import files
from ..display import Shown, Table, number
from ..errors import InputError, positive
from ..files import StrPath
from ..model import Model
from .benchmark import bench
from .run import Run

if TYPE_CHECKING:
    import pandas as pd

_LEVELS = {"concurrency": "Concurrency", "rate": "Request Rate", "batch_size": "Batch Size"}
_SPOILT = {"errors", "overloaded", "stalled", "interrupted", "lost workers"}
_STAGES = {
    "Queue": "queue_ms",
    "Compute Input": "input_ms",
    "Compute Infer": "compute_ms",
    "Compute Output": "output_ms",
}


class Sweep(Shown):
    """The runs of a sweep. `over` names what varied."""

    def __init__(self, over: str, runs: Sequence[Run]) -> None:
        self.over, self.runs = over, list(runs)

    @property
    def table(self) -> pd.DataFrame:
        """One row for each level. `flags` gives the reasons to doubt one."""
        import pandas as pd

        return pd.DataFrame([{self.over: getattr(run, self.over), **run.summary()} for run in self.runs]).dropna(
            axis=1, how="all"
        )

    def _sound(self) -> list[Run]:
        return [run for run in self.runs if not _SPOILT.intersection(run.flags)]

    @property
    def best(self) -> Run | None:
        """The run with the most throughput, among those with no errors, stall or overload."""
        return max(self._sound(), key=lambda run: run.throughput, default=None)

    @property
    def knee(self) -> Run | None:
        """The lightest load that gives 90% of the best throughput: more mostly adds waiting."""
        top = self.best.throughput if self.best else 0
        return min(
            (run for run in self._sound() if run.throughput >= 0.9 * top),
            key=lambda run: getattr(run, self.over),
            default=None,
        )

    def _times(self, run: Run) -> dict[str, float]:
        """A request's mean time in milliseconds, by where it is spent."""
        inside = {name: run.server.get(key, 0.0) for name, key in _STAGES.items()}
        return {"Network": max(run.value("mean") - sum(inside.values()), 0), **inside}

    def plot(self, ax: Any = None) -> Any:
        """Latency against throughput with its knee, and where the time goes; given one `ax`, the curve alone."""
        from .. import plot

        served = all(run.server for run in self.runs)
        axes = plot.panels(1 + served, self._title()) if ax is None else np.ravel(ax)
        levels = [f"{getattr(run, self.over):g}" for run in self.runs]
        knee = self.knee
        plot.curve(
            [run.throughput for run in self.runs],
            {name: [run.value(name) for run in self.runs] for name in ("p50", "p99")},
            levels,
            knee=next((index for index, run in enumerate(self.runs) if run is knee), None),
            flagged=[bool(_SPOILT.intersection(run.flags)) for run in self.runs],
            ax=axes[0],
        )
        for axis in axes[1:2]:
            names = ("network and client", "queue", "input", "compute", "output")
            times = np.transpose([list(self._times(run).values()) for run in self.runs])
            plot.breakdown(levels, dict(zip(names, times, strict=True)), self.over.replace("_", " "), ax=axis)
        return axes[0]

    def to_csv(self, path: StrPath, overwrite: bool = False) -> Path:
        """Write perf_analyzer's columns, in microseconds. Requests are encoded ahead, so the client's two are 0."""
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        percents = (50, 90, 95, 99)
        stages = ["Client Send", "Network+Server Send/Recv", *(f"Server {name}" for name in _STAGES), "Client Recv"]
        writer.writerow([_LEVELS[self.over], "Inferences/Second", *stages, *(f"p{p} latency" for p in percents)])
        for run in self.runs:
            times = [0, *self._times(run).values(), 0, *map(run.percentile, percents)]
            micros = ["" if np.isnan(ms) else round(ms * 1000) for ms in times]
            writer.writerow([f"{getattr(run, self.over):g}", round(run.throughput, 3), *micros])
        return files.write(path, text.getvalue(), overwrite)

    def _title(self) -> str:
        return f"Sweep of {self.runs[0].settings['model']} over {self.over.replace('_', ' ')}"

    def _view(self) -> tuple[Any, ...]:
        rows = [
            (
                f"{getattr(run, self.over):g}",
                run.throughput,
                run.percentile(50),
                number(run.percentile(99)) + "*" * (not run.reliable(99)),
                ", ".join(run.flags),
            )
            for run in self.runs
        ]
        knee = self.knee
        verdict = (
            f"The knee is at {self.over} {getattr(knee, self.over):g}: {number(knee.throughput)} rows/s."
            if knee
            else "No level ran cleanly."
        )
        few = " (* too few samples)" * any(not run.reliable(99) for run in self.runs)
        return self._title(), Table([self.over, "rows/s", "p50 ms", "p99 ms", "flags"], rows), verdict + few


def sweep(model: Model, data: Any = None, **options: Any) -> Sweep:
    """`bench` at each value of a list for `concurrency`, `rate` or `batch_size`. An interrupt keeps what was done."""
    lists = [name for name in _LEVELS if np.ndim(options.get(name, 0)) == 1]
    if not lists and not options.keys() & {"concurrency", "rate"}:
        lists, options["concurrency"] = ["concurrency"], [1, 2, 4, 8, 16, 32]
    if len(lists) != 1 or not len(options[lists[0]]):
        raise InputError("give a list for one of concurrency=, rate= and batch_size=, such as concurrency=[1, 2, 4].")
    over, levels = lists[0], list(options.pop(lists[0]))
    for level in levels:  # before any is run
        positive(whole=over != "rate", **{over: level})
    if over == "batch_size" and max(levels) > max(limit := model.signature.max_batch_size, 1):
        raise InputError(f"model {model.name!r}: batch_size={max(levels)} is more than the max_batch_size of {limit}.")
    runs: list[Run] = []
    try:
        while len(runs) < len(levels) and not (runs and runs[-1].interrupted):
            runs.append(bench(model, data, **options, **{over: levels[len(runs)]}))
    except KeyboardInterrupt:
        if not runs:
            raise
    return Sweep(over, runs)
