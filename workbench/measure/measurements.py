"""The requests of one load test, and the figures drawn from them. `Run` adds the ways to show and keep them."""

from __future__ import annotations

import math
import re
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._helpers.display import number
from ..errors import InputError
from . import stats
from .load import Columns
from .replies import Replies

_CACHED = 0.01  # the share of answers from a cache above which a run is not of the model alone


class Metric(NamedTuple):
    """What the name of a figure means."""

    of: str  # "latency", "first_reply", "between_replies", "throughput" or "replies_per_s"
    percent: float | None = None  # None for a mean or a rate

    @classmethod
    def parse(cls, name: str) -> Metric:
        if name in ("throughput", "replies_per_s"):
            return cls(name)
        match = re.fullmatch(r"(?:(first_reply|between_replies)_)?(?:mean|p(\d\d?(?:\.\d+)?))", str(name))
        if not match:
            raise InputError(
                f'a metric is "throughput", "mean" or a percentile such as "p50" or "p99.9", got {name!r}. Streams '
                'also have "replies_per_s", and percentiles such as "first_reply_p50" and "between_replies_p99".'
            )
        return cls(match[1] or "latency", float(match[2]) if match[2] else None)

    @property
    def is_rate(self) -> bool:
        """Whether more is better."""
        return self.of in ("throughput", "replies_per_s")

    @property
    def needs_streams(self) -> bool:
        return self.of not in ("latency", "throughput")

    @property
    def unit(self) -> str:
        return {"throughput": "rows/s", "replies_per_s": "replies/s"}.get(self.of, "ms")


def percent_of(metric: str) -> float | None:
    """99 for "p99" and "first_reply_p99"; None for a mean or a rate."""
    return Metric.parse(metric).percent


class Measurements:
    """Latencies are in milliseconds, over the requests that succeeded. In an open loop they count from the due time."""

    def __init__(self, columns: Columns, facts: dict[str, Any], reply_ms: np.ndarray | None = None) -> None:
        self.columns = columns
        self.facts = facts
        self.settings: dict[str, Any] = facts["settings"]
        self.environment: dict[str, Any] = facts.get("environment", {})
        self.server: dict[str, Any] = facts.get("server", {})  # Triton's own figures; empty where there are none
        self.interrupted: bool = facts.get("interrupted", False)
        self.unsent: int = facts.get("unsent", 0)
        self.lost_workers: int = facts.get("lost_workers", 0)
        self.versions: list[str] = facts.get("versions", [])  # of the model, as the replies named them
        self.concurrency = self.settings["concurrency"]  # None in an open loop
        self.rate = self.settings["rate"]  # None in a closed loop
        self.batch_size: int = self.settings["batch_size"]
        self.streams = "replies" in columns  # whether the model is decoupled
        self.reply_ms = reply_ms if self.streams else None  # as `Replies` takes them; None in a file of format 1
        self._ok = columns["error"] == 0
        self.latencies: np.ndarray = columns["latency_ms"][self._ok]
        self.errors = len(self._ok) - len(self.latencies)

    def __len__(self) -> int:
        return len(self._ok)

    def _ended(self) -> np.ndarray:
        return self.columns["start_s"] + self.columns["latency_ms"] / 1e3

    @cached_property
    def duration(self) -> float:
        """Seconds from the first request to the last reply."""
        return float(self._ended().max(initial=0))

    @cached_property
    def throughput(self) -> float:
        """Rows a second, of the requests that succeeded."""
        if not len(self.latencies):
            return 0.0
        # A paced run's replies trail its schedule by one latency, whatever its length.
        lead = float(self.latencies.min()) / 1e3 - 1 / self.rate if self.rate else 0
        return len(self.latencies) * self.batch_size / (self.duration - lead)

    def percentile(self, percent: float) -> float:
        """The latency, in milliseconds, that this share of the successful requests kept.

        Args:
            percent: From 0 to 100, such as 99.
        """
        if not 0 <= percent <= 100:
            raise InputError(f"a percentile is from 0 to 100, got {percent!r}.")
        return float(np.percentile(self.latencies, percent)) if len(self.latencies) else math.nan

    def reliable(self, percent: float) -> bool:
        """Whether enough requests lie beyond this percentile for it to be more than a guess.

        Args:
            percent: From 0 to 100, such as 99.
        """
        return len(self.latencies) * (100 - percent) / 100 >= stats.TAIL_SAMPLES

    @cached_property
    def stream_times(self) -> Replies | None:
        """The time of every reply, if the run has them."""
        if self.reply_ms is None:
            return None
        return Replies(self.reply_ms, self.columns["replies"], self.columns["start_s"])

    def has(self, metric: str) -> bool:
        """Whether the run holds what this figure is drawn from.

        Args:
            metric: As in `value`.
        """
        parsed = Metric.parse(metric)
        if parsed.of == "between_replies":
            return self.stream_times is not None
        return self.streams or not parsed.needs_streams

    def _parse(self, metric: str) -> Metric:
        if len(self) and not self.has(metric):
            reason = (
                "the run was saved without the time of each reply, by workbench 0.1.0. Measure it again"
                if self.streams
                else 'it is not decoupled, so each request has one reply. Use a metric such as "p50" or "throughput"'
            )
            raise InputError(f"model {self.settings['model']!r} has no {metric}: {reason}.")
        return Metric.parse(metric)

    def samples(self, metric: str) -> np.ndarray:
        """The milliseconds that a mean or a percentile is taken over. For a rate, the latencies.

        Args:
            metric: As in `value`.
        """
        of = self._parse(metric).of
        if of == "first_reply" and self.streams:
            return self.columns["first_reply_ms"][self.columns["replies"] > 0]
        if of == "between_replies" and self.stream_times:
            return self.stream_times.gaps.ms
        return self.latencies

    def value(self, metric: str) -> float:
        """One figure: rows a second for the throughput, replies a second for "replies_per_s", and else milliseconds.

        Args:
            metric: "throughput", "mean" or a percentile such as "p99". For streams also "replies_per_s", and a mean
                or percentile of the first reply or the gaps, such as "first_reply_p50" or "between_replies_p99".
        """
        parsed, samples = self._parse(metric), self.samples(metric)
        if not len(samples):
            return 0.0 if parsed.is_rate else math.nan
        if metric == "throughput":
            return self.throughput
        if metric == "replies_per_s":
            return self.throughput / self.batch_size * float(self.columns["replies"][self._ok].mean())
        return float(samples.mean(dtype=float) if parsed.percent is None else np.percentile(samples, parsed.percent))

    def interval(self, metric: str) -> tuple[float, float]:
        """The 95% confidence interval of a figure, in its unit.

        Args:
            metric: As in `value`.
        """
        parsed = self._parse(metric)
        if parsed.of == "between_replies" and self.stream_times:
            return self.stream_times.gap_interval(parsed.percent)
        if parsed.percent is not None:
            return stats.percentile_interval(self.samples(metric), parsed.percent)
        if not parsed.is_rate:
            return stats.mean_interval(self.samples(metric))
        if metric == "replies_per_s":
            return self._interval_of_reply_rate()
        gaps = np.diff(np.sort(self._ended()[self._ok]))
        low, high = stats.mean_interval(gaps)
        scale = self.throughput * float(gaps.mean()) if len(gaps) else math.nan
        return scale / high if high else math.nan, scale / low if low else math.inf

    def _interval_of_reply_rate(self) -> tuple[float, float]:
        """From the replies in equal stretches of time. Where their times are not known, they count as they end."""
        if len(self.latencies) < stats.BLOCKS or self.columns["replies"].sum() < 2 * stats.BLOCKS:
            return stats.UNKNOWN
        at_s = self.stream_times.at_s if self.stream_times else np.repeat(self._ended(), self.columns["replies"])
        counts = np.histogram(at_s, stats.BLOCKS, (0, self.duration))[0]
        rate, share = self.value("replies_per_s"), stats.margin(counts / counts.mean())
        return rate * max(1 - share, 0), rate * (1 + share)

    @property
    def longest_gap_ms(self) -> float:
        """The longest silence between two replies of one stream; NaN if there is none, or it is not known."""
        return self.stream_times.longest.ms if self.stream_times else math.nan

    def uncertainty(self) -> float:
        """The wider of the median's and the throughput's intervals, as a share to either side."""
        metrics = ("p50",) if self.rate else ("p50", "throughput")
        widths = []
        for metric in metrics:
            low, high = self.interval(metric)
            widths.append((high - low) / 2 / (self.value(metric) or math.nan))
        return math.inf if np.isnan(widths).any() else float(max(widths))

    @cached_property
    def stall_ms(self) -> float:
        """How long the server stalled, or 0. A row that is slow whenever it is sent is no stall, nor is a reload."""
        ended = self._ended()
        stall_ms = 1e3 * stats.longest_stall(ended - self.columns["from_send_ms"] / 1e3, ended).seconds
        if self.version_changed or self.facts.get("slowest_resent_ms", 0) > stall_ms / 2:
            return 0.0
        return stall_ms

    @property
    def version_changed(self) -> bool:
        """Whether several versions of the model answered."""
        return len(self.versions) > 1

    @property
    def too_few_rows(self) -> bool:
        """Whether the run sent so little of the data that it may have missed rare slow rows."""
        sent = self.facts.get("input", {})
        return bool(sent.get("rows_sent", 0) < sent.get("fair_rows", 0))

    @cached_property
    def overloaded(self) -> bool:
        """Whether requests came due faster than they were answered, so that the wait grew all through the run."""
        if not self.rate or len(self) < 9:
            return self.unsent > 0
        order = np.argsort(self.columns["start_s"])
        first, middle, last = (np.median(part) for part in np.array_split(self.columns["latency_ms"][order], 3))
        third_ms = 1e3 * float(self.columns["start_s"].max()) / 3
        step = 0.03 * third_ms  # what a shortfall of 3% adds to the wait in a third of the run
        return bool(self.unsent or (middle - first > step and last - middle > step and last > 1.5 * first))

    @cached_property
    def steady(self) -> bool:
        return (self.uncertainty() <= 0.1 or self._even()) and not self.stall_ms and not self.overloaded

    def _even(self) -> bool:
        """Whether no latency is 10% above the median, and few are 10% below it, once the loop is full.

        A slow model gives too few requests, or too few batches, for an interval. It is steady all the same.
        """
        order = np.argsort(self.columns["start_s"][self._ok])
        settled = self.latencies[order][self.concurrency or 0 :]
        median = self.percentile(50)
        return len(settled) >= 2 and bool(settled.max() <= 1.1 * median and np.quantile(settled, 0.25) >= 0.9 * median)

    @property
    def cache_hit_rates(self) -> dict[str, float]:
        """The share of requests that Triton's response cache answered, for the model and each step that had hits."""
        figures = {self.settings["model"]: self.server, **self.server.get("steps", {})}
        return {name: each["cache_hit_rate"] for name, each in figures.items() if each.get("cache_hit_rate")}

    @property
    def cached(self) -> bool:
        """Whether a response cache gave over 1% of the answers, or could have while the server gave no figures."""
        return self.facts.get("cache_unknown", False) or max(self.cache_hit_rates.values(), default=0) > _CACHED

    @property
    def client_bound(self) -> bool:
        """Whether this process was busy nearly all the time, so that the server might do more."""
        return self.facts.get("client_cpu", 0) > 0.85

    @property
    def errors_by_kind(self) -> dict[str, int]:
        counts = np.bincount(self.columns["error"], minlength=len(self.facts["kinds"]))
        return {kind: int(count) for kind, count in zip(self.facts["kinds"], counts, strict=True) if kind and count}

    @property
    def flags(self) -> list[str]:
        """In a word each, the reasons not to take the figures at face value."""
        raised = {
            "errors": self.errors,
            "cache": self.cached,
            "version changed": self.version_changed,
            "overloaded": self.overloaded,
            "stalled": self.stall_ms,
            "stream stalled": self.stream_times and len(self.stream_times.stalls),
            "unsteady": not self.steady and not self.stall_ms and not self.overloaded,
            "client-bound": self.client_bound,
            "other traffic": self.server.get("other_requests"),
            "lost workers": self.lost_workers,
            "interrupted": self.interrupted,
        }
        return [flag for flag, applies in raised.items() if applies]

    @property
    def load(self) -> str:
        """The load in words, such as "8 in flight, batches of 4"."""
        parts = [f"{number(self.rate)} requests/s" if self.rate else f"{self.concurrency} in flight"]
        if self.settings.get("poisson"):
            parts.append("at random")
        if self.batch_size > 1:
            parts.append(f"batches of {self.batch_size}")
        return ", ".join(parts)

    @property
    def title(self) -> str:
        return f"{self.settings['model']}, {self.load}"
