"""The figures of two models that took turns, and how sure their ratio is."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from . import stats
from .load import Records
from .measurements import Metric
from .replies import Replies

FEWEST_ROUNDS = 6  # for an interval
_RESAMPLES = 200
_BURST = 0.04  # seconds for each model's turn


def burst_size(speed: float, concurrency: int, duration: float | None) -> int:
    """How many requests a turn has, at `speed` requests a second: at least enough to fill the loop."""
    count = max(speed * _BURST, 3 * concurrency)
    if duration:
        count = min(count, speed * duration / (4 * FEWEST_ROUNDS))
    return math.ceil(max(count, concurrency, 2))


class _Turn(NamedTuple):
    """What a metric needs of one model's turn: the mean or the rate is `total / over`."""

    samples: np.ndarray  # milliseconds, for a percentile
    total: float
    over: float


class Rounds:
    """In each round, the baseline and the candidate got the same requests.

    A model's figure is over all of its requests: a round that is slow because of its rows counts in full. The
    interval comes from drawing whole rounds again (a paired bootstrap), so drift that hits both sides cancels.
    """

    def __init__(self, metric: str, batch_size: int) -> None:
        self._metric = metric
        self._of, self._percent = Metric.parse(metric)
        self._batch_size = batch_size
        self._sides: tuple[list[_Turn], list[_Turn]] = ([], [])

    def __len__(self) -> int:
        return len(self._sides[0])

    def add(self, baseline: Records, candidate: Records) -> None:
        """One round. Every round has the same number of requests, and all of them succeeded."""
        self._sides[0].append(self._turn(baseline))
        self._sides[1].append(self._turn(candidate))

    def _turn(self, records: Records) -> _Turn:
        columns = records.columns()
        samples = columns["latency_ms"]
        seconds = float((columns["start_s"] + samples / 1e3).max())
        if self._of == "throughput":
            return _Turn(samples, len(samples) * self._batch_size, seconds)
        if self._of == "replies_per_s":
            return _Turn(samples, int(columns["replies"].sum()), seconds)
        if self._of == "first_reply":
            samples = columns["first_reply_ms"][columns["replies"] > 0]
        elif self._of == "between_replies":
            samples = Replies(records.reply_times(), columns["replies"], columns["start_s"]).gaps.ms
        return _Turn(samples, float(samples.sum(dtype=float)), len(samples))

    @property
    def _fewest_samples(self) -> int:
        """How many samples it takes for three to lie beyond the percentile."""
        return 1 if self._percent is None else round(300 / (100 - self._percent))

    @property
    def fewest_requests(self) -> int:
        """How many requests those samples take, where each request gives one."""
        return 0 if self._of == "between_replies" else self._fewest_samples

    def shortfall(self) -> list[str]:
        """A sentence that says why there is no interval, or none."""
        if len(self) < FEWEST_ROUNDS:
            return [f"A verdict needs {FEWEST_ROUNDS} rounds, and {len(self)} ran. Raise duration=."]
        found = min(sum(len(turn.samples) for turn in turns) for turns in self._sides)
        if not found:
            return [f"The streams have too few replies for a {self._metric}."]
        if found < self._fewest_samples:
            what = "gaps" if self._of == "between_replies" else "requests"
            return [f"The {self._metric} needs {self._fewest_samples:,} {what}, and {found:,} ran. Raise duration=."]
        return []

    def figures(self) -> tuple[float, float]:
        """The baseline's figure and the candidate's."""
        if not len(self):
            return stats.UNKNOWN
        once = np.ones((1, len(self)))
        baseline, candidate = (float(self._weighted(bursts, once)[0]) for bursts in self._sides)
        return baseline, candidate

    def interval(self) -> tuple[float, float]:
        """The 95% interval of the candidate's figure over the baseline's."""
        if self.shortfall():
            return stats.UNKNOWN
        count = len(self)
        draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)
        baseline, candidate = self.figures()
        with np.errstate(all="ignore"):  # a figure of streams may be 0
            ratios = self._weighted(self._sides[1], draws) / self._weighted(self._sides[0], draws)
            spread = float(np.log(ratios).std()) * math.sqrt(count / (count - 1))
        if not math.isfinite(spread) or not baseline:
            return stats.UNKNOWN
        factor = math.exp(stats.student(count - 1) * spread)
        return candidate / baseline / factor, candidate / baseline * factor

    def _weighted(self, turns: list[_Turn], draws: np.ndarray) -> np.ndarray:
        """One figure for each row of `draws`, which says how many times each round counts."""
        if self._percent is None:
            with np.errstate(invalid="ignore"):
                return draws @ [turn.total for turn in turns] / (draws @ [turn.over for turn in turns])
        samples = np.concatenate([turn.samples for turn in turns], dtype=float)
        if not len(samples):
            return np.full(len(draws), math.nan)
        sizes = [len(turn.samples) for turn in turns]
        order = np.argsort(samples)
        round_of = np.repeat(np.arange(len(turns)), sizes)[order]
        ranks = np.maximum(draws @ sizes * self._percent / 100, 1)
        places = [np.searchsorted(np.cumsum(counts[round_of]), rank) for counts, rank in zip(draws, ranks, strict=True)]
        return samples[order.take(places, mode="clip")]
