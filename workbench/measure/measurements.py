"""The requests of one load test, and the figures drawn from them. `Run` adds the ways to show and keep them."""

from __future__ import annotations

import math
import re
from functools import cached_property
from typing import Any

import numpy as np

from .._helpers.display import number
from ..errors import InputError
from . import stats
from .load import Columns

_CACHED = 0.01  # the share of answers from a cache above which a run is not of the model alone


def percent_of(metric: str) -> float | None:
    """99 for "p99"; None for "mean" and "throughput"."""
    match = re.fullmatch(r"p(\d\d?(\.\d+)?)", str(metric))
    if match:
        return float(match[1])
    if metric not in ("mean", "throughput"):
        raise InputError(f'a metric is "throughput", "mean" or a percentile such as "p50" or "p99.9", got {metric!r}.')
    return None


class Measurements:
    """Latencies are in milliseconds, over the requests that succeeded. In an open loop they count from the due time."""

    def __init__(self, columns: Columns, facts: dict[str, Any]) -> None:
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

    def value(self, metric: str) -> float:
        """One figure: rows a second for the throughput, and else milliseconds.

        Args:
            metric: "throughput", "mean" or a percentile such as "p99".
        """
        percent = percent_of(metric)
        if percent is not None:
            return self.percentile(percent)
        if metric == "throughput":
            return self.throughput
        return float(self.latencies.mean(dtype=float)) if len(self.latencies) else math.nan

    def interval(self, metric: str) -> tuple[float, float]:
        """The 95% confidence interval of a figure, in its unit.

        Args:
            metric: "throughput", "mean" or a percentile such as "p99".
        """
        percent = percent_of(metric)
        if percent is not None:
            return stats.percentile_interval(self.latencies, percent)
        if metric == "mean":
            return stats.mean_interval(self.latencies)
        gaps = np.diff(np.sort(self._ended()[self._ok]))
        low, high = stats.mean_interval(gaps)
        scale = self.throughput * float(gaps.mean()) if len(gaps) else math.nan
        return scale / high if high else math.nan, scale / low if low else math.inf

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
