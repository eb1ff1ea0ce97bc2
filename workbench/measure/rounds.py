"""The figures of two models that took turns, and how sure their ratio is."""

from __future__ import annotations

import math

import numpy as np

from . import stats
from .load import Records
from .measurements import percent_of

FEWEST_ROUNDS = 6  # for an interval
_RESAMPLES = 200
_BURST = 0.04  # seconds for each model's turn


def burst_size(speed: float, concurrency: int, duration: float | None) -> int:
    """How many requests a turn has, at `speed` requests a second: at least enough to fill the loop."""
    count = max(speed * _BURST, 3 * concurrency)
    if duration:
        count = min(count, speed * duration / (4 * FEWEST_ROUNDS))
    return math.ceil(max(count, concurrency, 2))


class Rounds:
    """In each round, the baseline and the candidate got the same requests.

    A model's figure is over all of its requests: a round that is slow because of its rows counts in full. The
    interval comes from drawing whole rounds again (a paired bootstrap), so drift that hits both sides cancels.
    """

    def __init__(self, metric: str, batch_size: int) -> None:
        self._metric = metric
        self._percent = percent_of(metric)
        self._batch_size = batch_size
        self._sides: tuple[list[Records], list[Records]] = ([], [])

    def __len__(self) -> int:
        return len(self._sides[0])

    def add(self, baseline: Records, candidate: Records) -> None:
        """One round. Every round has the same number of requests, and all of them succeeded."""
        self._sides[0].append(baseline)
        self._sides[1].append(candidate)

    @property
    def fewest_requests(self) -> int:
        """How many requests it takes for three to lie beyond the percentile."""
        return 0 if self._percent is None else round(300 / (100 - self._percent))

    def shortfall(self) -> list[str]:
        """A sentence that says why there is no interval, or none."""
        if len(self) < FEWEST_ROUNDS:
            return [f"A verdict needs {FEWEST_ROUNDS} rounds, and {len(self)} ran. Raise duration=."]
        sent = sum(len(records.error) for records in self._sides[0])
        if sent < self.fewest_requests:
            return [f"The {self._metric} needs {self.fewest_requests:,} requests, and {sent:,} ran. Raise duration=."]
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
        ratios = self._weighted(self._sides[1], draws) / self._weighted(self._sides[0], draws)
        spread = float(np.log(ratios).std()) * math.sqrt(count / (count - 1))
        factor = math.exp(stats.student(count - 1) * spread)
        baseline, candidate = self.figures()
        return candidate / baseline / factor, candidate / baseline * factor

    def _weighted(self, bursts: list[Records], draws: np.ndarray) -> np.ndarray:
        """One figure for each row of `draws`, which says how many times each round counts."""
        latencies = np.array([records.latency for records in bursts], float)  # a row for each round
        if self._metric == "mean":
            return draws @ latencies.mean(axis=1) / len(bursts)
        if self._percent is None:
            ends = np.array([records.start for records in bursts]) + latencies / 1e3
            return latencies.size * self._batch_size / (draws @ ends.max(axis=1))
        order = np.argsort(latencies, axis=None)
        round_of = order // latencies.shape[1]
        rank = max(latencies.size * self._percent / 100, 1)
        places = [np.searchsorted(np.cumsum(counts[round_of]), rank) for counts in draws]
        return latencies.ravel()[order[places]]
