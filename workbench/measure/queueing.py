"""A queue with random arrivals and a fixed cost (M/D/1), as a yardstick for the search for a capacity.

It says where to look next, and which stretch of random arrivals is a typical one. No figure is taken from it: a rate
counts only once the model has held it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .load import pace

_SCALES = (0.6, 1.0, 1.6)  # bursts of these sizes, relative to the one that reaches the limit, must be typical
_TAILS = np.array([0.03, 0.01])
_MOST_DRAWS = 600_000  # arrivals, over all the schedules to choose from


def _utilisation(decay: np.ndarray) -> np.ndarray:
    return decay / np.expm1(decay)


def _wait(decay: np.ndarray, tail: np.ndarray | float = 0.01) -> np.ndarray:
    """The wait, in service times, that a share `tail` exceed. That share falls as exp(-decay * wait)."""
    busy = _utilisation(decay)
    return np.log((1 - busy) / (busy * np.exp(decay) - 1) / tail) / decay


_DECAYS = np.geomspace(6, 1e-4, 400)
_BUSY = _utilisation(_DECAYS)
_WAITS = _wait(_DECAYS)
_BURSTS = _BUSY * _WAITS  # the requests that arrive during the p99 wait


def rate_within(peak: float, wait_s: float) -> float:
    """The rate at which a queue that answers `peak` requests a second has a p99 wait of `wait_s`."""
    return peak * float(np.interp(peak * wait_s, _WAITS, _BUSY))


def peak_behind(rate: float, wait_s: float) -> float:
    """How many requests a second a queue can answer, if its p99 wait at `rate` is `wait_s`."""
    return rate / float(np.interp(rate * wait_s, _BURSTS, _BUSY))


def typical_seed(count: int, burst: float, first_seed: int) -> int:
    """A seed for `count` random arrivals whose bursts are as bad as those of an endless run: no better, no worse.

    The p99 of a short run hangs on its two or three worst bursts, and so mostly on luck. Choosing the schedule takes
    that luck out. `burst` is how many requests arrive in the longest wait that is allowed.
    """
    seeds = range(first_seed, first_seed + min(max(_MOST_DRAWS // count, 4), 1000))
    arrivals = np.array([np.fromiter(pace(1, poisson=True, seed=seed), float, count) for seed in seeds])
    misfit = (arrivals[:, -1] / count - 1) ** 2 / 4
    for decay in np.interp(np.multiply(_SCALES, max(burst, 0.3)), _BURSTS, _DECAYS):
        busy = _utilisation(decay)
        ahead = busy * np.arange(count) - arrivals
        waits = (ahead - np.minimum.accumulate(ahead, axis=1)) / busy  # Lindley's recursion
        expected = _wait(decay, _TAILS)
        errors = (np.quantile(waits, 1 - _TAILS, axis=1).T - expected) / expected[-1]
        misfit += (((1 - busy) * errors) ** 2).sum(axis=1)  # as errors of the rate
    return seeds[int(misfit.argmin())]


def crossing(rates: Sequence[float], headrooms: Sequence[float], counts: Sequence[int]) -> float:
    """The rate with no headroom left, by a line through all runs in which long runs near the limit weigh most.

    A headroom is the log of the factor by which the yardstick would change a run's rate. Where the yardstick is exact,
    the line's slope is -1, and it takes runs at clearly different rates to move it from there.
    """
    x, y = np.log(rates), np.asarray(headrooms)
    weights = np.asarray(counts) / (0.04**2 + y**2)
    mean_x, mean_y = np.average(x, weights=weights), np.average(y, weights=weights)
    prior = 0.03**2
    covariance = np.average((x - mean_x) * (y - mean_y), weights=weights)
    slope = (covariance - prior) / (np.average((x - mean_x) ** 2, weights=weights) + prior)
    return float(np.exp(mean_x + np.clip(mean_y / max(-slope, 0.15), -1, 0.7)))
