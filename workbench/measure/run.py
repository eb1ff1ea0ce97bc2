"""`Run`: one load test, as a table, in words, in a plot and in a file."""

from __future__ import annotations

import math
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from .._helpers.display import Part, Shown, Table, number
from .._helpers.files import StrPath
from ..errors import names_misspelt_options
from . import resources, stats, storage, tracing
from .explain import sentences
from .measurements import Measurements, Metric
from .replies import Replies
from .tails import Tail

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_STREAM_TIMES = ("first_reply_p50", "first_reply_p99", "between_replies_p50", "between_replies_p99")


class Run(Measurements, Shown):
    """One load test. Latencies are in milliseconds, over the requests that succeeded.

    In an open loop they count from the due time. `wb.bench` and `Run.read` make one.
    """

    @cached_property
    def requests(self) -> pd.DataFrame:
        """One row for each request, in the order in which they ended. `row` is the row of the data it began with."""
        import pandas as pd

        errors = pd.Categorical.from_codes(self.columns["error"].astype(np.int8) - 1, self.facts["kinds"][1:])
        return pd.DataFrame(
            self.columns | {"error": errors, "ok": self._ok, "rows": np.int32(self.batch_size)}, copy=False
        )

    @property
    def resources(self) -> pd.DataFrame:
        """The server's machine over the run's seconds: CPU and memory, and each GPU's use, memory and power.

        It is empty unless this process started the server, or `bench` had `metrics_url=`.
        """
        import pandas as pd

        samples = {"time_s": [], **self.facts.get("resources", {})}
        return pd.DataFrame(samples, dtype=float).set_index("time_s")

    @cached_property
    def replies(self) -> pd.DataFrame:
        """One row for each reply of the streams that succeeded. `request` is its place in `requests`."""
        import pandas as pd

        self.samples("between_replies_p50")  # raises if the run has no times of replies
        times = self.stream_times or Replies(np.empty(0, np.float32), np.empty(0), np.empty(0))
        gaps = np.full(len(times.times_ms), np.nan, np.float32)
        gaps[times.gaps.reply] = times.gaps.ms
        return pd.DataFrame({"request": times.request, "at_s": times.at_s, "reply_ms": times.times_ms, "gap_ms": gaps})

    def _stream_summary(self) -> dict[str, float]:
        if not self.streams:
            return {}
        times = {f"{metric}_ms": self.value(metric) if self.has(metric) else math.nan for metric in _STREAM_TIMES}
        return {"replies_per_s": self.value("replies_per_s"), **times, "longest_gap_ms": self.longest_gap_ms}

    def summary(self) -> dict[str, object]:
        """The figures as plain values."""
        percentiles = {f"p{percent}_ms": self.percentile(percent) for percent in (50, 90, 95, 99)}
        stages = {key: value for key, value in self.server.items() if key.endswith("_ms")}
        return {
            "concurrency": self.concurrency,
            "rate": self.rate,
            "batch_size": self.batch_size,
            "throughput": self.throughput,
            "mean_ms": self.value("mean"),
            **percentiles,
            **self._stream_summary(),
            "requests": len(self),
            "errors": self.errors,
            "p99_reliable": self.reliable(99),
            "steady": self.steady,
            **stages,
            "server_batch": self.server.get("batch_size", math.nan),
            "cache_hit_rate": max(self.cache_hit_rates.values(), default=math.nan),
            **resources.summary(self),
            "flags": ", ".join(self.flags),
        }

    def explain(self) -> str:
        """What the figures mean, in a few sentences."""
        return " ".join([*sentences(self), *resources.sentences(self), *tracing.sentences(self)])

    @names_misspelt_options
    def tail(self, trace: StrPath | None = None) -> Tail:
        """Where the slowest 1% of the requests spent their time, against the typical request, and why.

        Args:
            trace: The server's trace file, or a folder with its numbered parts, for a traced run that could not read
                them itself. The run keeps the traces. By default, those that it has are used.
        """
        if trace is not None:
            tracing.add_traces(self, trace)
            vars(self).pop("requests", None)  # it has more columns now
        return Tail(self)

    @names_misspelt_options
    def plot(self, ax: Axes | None = None) -> Axes:
        """The latency histogram, percentiles and timeline; for streams, the first replies, the gaps and each reply.

        Args:
            ax: One axes for the first plot alone, or three for all. By default, those of a new figure.
        """
        from .. import plot
        from ..plot import streams

        axes = plot.panels(3, self.title) if ax is None else np.ravel(np.array(ax, object))
        times = self.stream_times
        if times and len(times.gaps.ms):
            streams.first_replies(self.samples("first_reply_p50"), axes[0])
            at_s = times.at_s
            longest = (at_s[times.longest.reply], times.longest.ms)
            streams.gaps(times.gaps.ms, at_s[times.gaps.reply], longest, axes[1:])
            return axes[0]
        for draw, axis in zip((plot.histogram, plot.percentiles, plot.timeline), axes, strict=False):
            draw(self, ax=axis)
        return axes[0]

    @names_misspelt_options
    def save(self, path: StrPath, overwrite: bool = False) -> Path:
        """Write every request, the settings and the environment to a Parquet file.

        Args:
            path: The file, such as "run.parquet".
            overwrite: Whether to replace a file with other content. Default False.
        """
        return storage.save(self.requests, self.facts, self.reply_ms, path, overwrite)

    @classmethod
    def read(cls, path: StrPath) -> Run:
        """Open a saved run.

        Args:
            path: A file that `save` wrote.
        """
        return cls(*storage.read(path))

    def _figure(self, metric: str) -> tuple[str, str, str]:
        """A metric's name, value and interval, in words where there is no number."""
        if not len(self.latencies):
            return metric, "no request succeeded", ""
        parsed, samples = Metric.parse(metric), len(self.samples(metric))
        if not samples:
            return metric, "too few replies", ""
        value = f"{number(self.value(metric))} {parsed.unit}"
        if parsed.percent is not None and samples * (100 - parsed.percent) / 100 < stats.TAIL_SAMPLES:
            value += " (too few samples)"
        low, high = self.interval(metric)
        if math.isnan(low):
            return metric, value, "too few requests"
        return metric, value, f"{number(low)} to {number(high)}" if high < math.inf else f"{number(low)} or more"

    def _view(self) -> tuple[Part, ...]:
        metrics = filter(self.has, ("throughput", "p50", "p90", "p99", "replies_per_s", *_STREAM_TIMES))
        figures = Table(["", "value", "95% interval"], [self._figure(metric) for metric in metrics])
        stages = ("queue_ms", "input_ms", "compute_ms", "output_ms", "batch_size")
        steps = [(name, *(step[key] for key in stages)) for name, step in self.server.get("steps", {}).items()]
        if self.server and not steps:
            steps = [(self.settings["model"], *(self.server[key] for key in stages))]
        header = ["in the server", "queue ms", "input ms", "compute ms", "output ms", "batch"]
        return (
            f"Run of {self.title}: {len(self):,} requests in {number(self.duration)} s",
            figures,
            Table(header, steps),
            self.explain(),
        )
