"""`Sweep`: the runs at each level of concurrency, rate, batch size or shape."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .._helpers import files
from .._helpers.display import Part, Shown, Table, number
from .._helpers.files import StrPath
from ..errors import names_misspelt_options
from . import storage
from .limits import Limits
from .run import Run

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

Level = Mapping[str, Any]  # the value of each option that varies; shapes are in words

# What a sweep can vary, each with its heading in a CSV file.
LEVELS = {"shapes": "Shapes", "batch_size": "Batch Size", "concurrency": "Concurrency", "rate": "Request Rate"}
SPOILT = {
    "errors",
    "cache",
    "overloaded",
    "stalled",
    "stream stalled",
    "interrupted",
    "lost workers",
    "version changed",
}
_STAGES = {
    "Queue": "queue_ms",
    "Compute Input": "input_ms",
    "Compute Infer": "compute_ms",
    "Compute Output": "output_ms",
}
# Keys of `Run.summary`, each with its heading in a repr.
STREAM_FIGURES = {
    "first_reply_p99_ms": "first reply p99 ms",
    "between_replies_p99_ms": "gaps p99 ms",
    "replies_per_s": "replies/s",
}
_RESOURCES = {"cpu_percent": "CPU %", "memory_gb": "GB"}
_GPU_RESOURCES = {"cpu_percent": "CPU %", "gpu_percent": "GPU %", "gpu_memory_gb": "GPU GB", "rows_per_joule": "rows/J"}


def label(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:g}"


def fastest(runs: Sequence[Run]) -> Run | None:
    return max(runs, key=lambda run: run.throughput, default=None)


def _figure(run: Run, metric: str) -> float:
    return run.value(metric) if run.has(metric) else math.nan


def in_words(level: Level) -> str:
    return " and ".join(f"{name} {label(value)}" for name, value in level.items())


class Sweep(Shown):
    """The runs of a sweep. `over` names what varied, and `interrupted` says whether it was cut short."""

    def __init__(
        self,
        over: str,
        runs: Sequence[Run],
        interrupted: bool = False,
        levels: Sequence[Level] = (),
        limits: Limits | None = None,
    ) -> None:
        self.over = over
        self.runs = list(runs)
        self.interrupted = interrupted or any(run.interrupted for run in self.runs)
        self._levels = dict(zip(self.runs, levels or [{over: getattr(run, over)} for run in self.runs], strict=False))
        self._varied = list(self._levels[self.runs[0]]) if self.runs else [over]
        self._limits = limits or Limits(streams=False)

    def _level(self, run: Run) -> Any:
        return self._levels[run][self.over]

    @property
    def _has_knee(self) -> bool:
        """Whether the levels are amounts of load."""
        return self._varied == [self.over] and self.over != "shapes"

    @property
    def table(self) -> pd.DataFrame:
        """One row for each level. `flags` gives the reasons to doubt one, and `within_limit` is there with a limit."""
        import pandas as pd

        table = pd.DataFrame([{**self._levels[run], **run.summary()} for run in self.runs]).dropna(axis=1, how="all")
        if self._limits.ms:
            fit = self._fit()
            table["within_limit"] = [run in fit for run in self.runs]
        return table

    def _sound(self) -> list[Run]:
        return [run for run in self.runs if not SPOILT.intersection(run.flags)]

    def _fit(self) -> list[Run]:
        return [run for run in self._sound() if not self._limits.exceeded(run)]

    @property
    def best(self) -> Run | None:
        """The run with the most throughput within any limits, and with no errors, cache hits, stall or overload."""
        return fastest(self._fit())

    @property
    def knee(self) -> Run | None:
        """The lightest load that gives 90% of the best throughput, or None if throughput was still rising.

        Shapes and grids have none.
        """
        sound = self._sound()
        best = fastest(sound)
        if best is None or not self._has_knee:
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
        """Latency against throughput with its knee, and where the time goes or, for streams, the replies' times.

        Args:
            ax: One axes for the curve alone, or two for both. By default, those of a new figure.
        """
        from .. import plot
        from ..plot.rates import mark_limit

        runs = sorted(self.runs, key=self._level) if self._has_knee else self.runs
        streams = any(run.streams for run in runs)
        served = all(run.server for run in runs)
        axes = (
            plot.panels(2 if served or streams else 1, self._title()) if ax is None else np.ravel(np.array(ax, object))
        )
        levels = [label(self._level(run)) for run in runs]
        knee = None if self.knee is None or self._limits.exceeded(self.knee) else self.knee

        def draw(on: Axes, rate: str, metrics: Sequence[str]) -> None:
            lines = {metric.replace("_", " "): [_figure(run, metric) for run in runs] for metric in metrics}
            plot.curve(
                [_figure(run, rate) if len(run.latencies) else 0 for run in runs],
                lines,
                levels,
                knee=None if knee is None else runs.index(knee),
                flagged=[bool(SPOILT.intersection(run.flags)) for run in runs],
                ax=on,
            )
            for metric in self._limits.ms.keys() & metrics:
                mark_limit(on, self._limits.ms[metric])

        draw(axes[0], "throughput", ["p50", "p99"])
        if streams and len(axes) > 1:
            draw(axes[1], "replies_per_s", ["first_reply_p99", "between_replies_p99"])
            axes[1].set_title("The first reply and the gaps", loc="left")
            axes[1].set_xlabel("replies/s")
        elif served and len(axes) > 1:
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
        streams = ["first_reply_p50", "first_reply_p99", "between_replies_p50", "between_replies_p99"]
        streams = streams if any(run.streams for run in self.runs) else []
        figures = [*stages, *(f"p{percent} latency" for percent in percents), *streams]
        levels = [LEVELS[name] for name in self._varied]
        writer.writerow([*levels, "Inferences/Second", *figures, *(["replies_per_s"] if streams else [])])
        for run in self.runs:
            times = [0, *self._times(run).values(), 0, *map(run.percentile, percents)]
            times += [_figure(run, metric) for metric in streams]
            micros = ["" if np.isnan(ms) else round(ms * 1000) for ms in times]
            replies = [round(_figure(run, "replies_per_s"), 3)] if streams else []
            writer.writerow([*map(label, self._levels[run].values()), round(run.throughput, 3), *micros, *replies])
        return files.write(path, text.getvalue(), overwrite)

    def _title(self) -> str:
        return f"Sweep of {self.runs[0].settings['model']} over {' and '.join(self._varied).replace('_', ' ')}"

    def _view(self) -> tuple[Part, ...]:
        summaries: list[dict[str, Any]] = [run.summary() for run in self.runs]
        known = {key for each in summaries for key, value in each.items() if isinstance(value, float) and value >= 0}
        resources = _GPU_RESOURCES if "gpu_percent" in known else _RESOURCES
        more = {key: heading for key, heading in (STREAM_FIGURES | resources).items() if key in known}
        rows = [
            (
                *map(label, self._levels[run].values()),
                run.throughput,
                run.percentile(50),
                number(run.percentile(99)) + ("" if run.reliable(99) else "*"),
                *(summary.get(key, math.nan) for key in more),
                ", ".join([*run.flags, *(["over the limit"] if self._limits.exceeded(run) else [])]),
            )
            for run, summary in zip(self.runs, summaries, strict=True)
        ]
        header = [*self._varied, "rows/s", "p50 ms", "p99 ms", *more.values(), "flags"]
        few = "" if all(run.reliable(99) for run in self.runs) else " (* too few samples)"
        return self._title(), Table(header, rows), self.explain() + few

    def explain(self) -> str:
        """Where the knee is or why there is none, and the best level within any limit."""
        sentences = ["The sweep was interrupted."] if self.interrupted else []
        best = fastest(self._sound())
        if best is None:
            sentences.append("No level ran cleanly.")
        else:
            if self._has_knee:
                sentences += self._about_knee(best)
            if self._limits.ms or not self._has_knee:
                sentences += self._about_best()
        versions = sorted({version for run in self.runs for version in run.versions})
        if len(versions) > 1:
            sentences.append(f"The model changed during the sweep: versions {' and '.join(versions)} answered.")
        if any(run.cached for run in self.runs):
            sentences.append("Levels that the response cache took part in do not count.")
        return " ".join(sentences)

    def _about_knee(self, best: Run) -> Iterator[str]:
        knee = self.knee
        if knee is not None and self._limits.exceeded(knee):
            return
        if knee is None:
            yield (
                f"No knee was reached: throughput had not levelled off by {in_words(self._levels[best])}, "
                f"at {number(best.throughput)} rows/s. Try higher levels."
            )
            return
        yield f"The knee is at {in_words(self._levels[knee])}: {number(knee.throughput)} rows/s."
        if knee is max(self._sound(), key=self._level):
            yield "No higher level ran cleanly, so the model may do more."
        if not best.steady:
            yield "The best level was unsteady, so the knee may lie elsewhere. Raise duration=."

    def _winners(self) -> list[Run]:
        """The best run or, since one does not choose the shapes that users send, the best for each shape."""
        groups: dict[object, list[Run]] = {}
        for run in self._fit():
            groups.setdefault(self._levels[run].get("shapes") if len(self._varied) > 1 else None, []).append(run)
        return list(filter(None, map(fastest, groups.values())))

    def _about_best(self) -> Iterator[str]:
        winners = self._winners()
        if not winners:
            yield f"No level that ran cleanly kept {self._limits}."
            return
        named = "; ".join(f"{in_words(self._levels[run])}, at {number(run.throughput)} rows/s" for run in winners)
        best = "best levels, one for each shape, are" if len(winners) > 1 else "best level is"
        yield f"With {self._limits}, the {best} {named}." if self._limits.ms else f"The {best} {named}."
        if any(self._limits.kept(run) is None for run in winners):
            yield "That rests on too few requests to be sure of a p99: pass requests=1000."
