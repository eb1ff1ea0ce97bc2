"""Confidence intervals for samples that are correlated in time, as latencies are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

BLOCKS = 10
TAIL_SAMPLES = 10  # how many samples must lie beyond a percentile for it to mean much
FAIR_SAMPLE = 300  # so many samples include, 19 times in 20, one of any kind that makes up 1% of all
UNKNOWN = (math.nan, math.nan)
_SHOWN_PERCENTILES = (50, 90, 95, 99)


def student(degrees: int) -> float:
    """Student's t for a two-sided 95% interval, by its series in the normal quantile: within 1% from 3 degrees up."""
    z = 1.959964
    terms = ((z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384)
    return z + sum(term / degrees**power for power, term in enumerate(terms, 1))


def margin(values: np.ndarray) -> float:
    """Half the 95% interval of the mean of block values, widened as far as neighbouring blocks still agree."""
    centred = values - values.mean()
    spread = float(centred @ centred)
    if not spread:
        return 0.0
    lag = min(max(float(centred[1:] @ centred[:-1]) / spread, 0), 0.8)
    return student(len(values) - 1) * math.sqrt(spread / (len(values) - 1) / len(values) * (1 + lag) / (1 - lag))


def _margin_of_mean(values: np.ndarray, edges: Sequence[int] | None) -> float:
    """`edges` are the places at which to cut the blocks. By default they are of one size."""
    blocks = np.array_split(values, BLOCKS if edges is None else edges)
    means = np.array([block.mean(dtype=float) for block in blocks])
    weights = np.array([len(block) for block in blocks]) * len(blocks) / len(values)
    return margin((means - values.mean(dtype=float)) * weights)


def mean_interval(values: np.ndarray, edges: Sequence[int] | None = None) -> tuple[float, float]:
    """By batch means: blocks of consecutive samples are nearly independent where single samples are not."""
    if len(values) < 2 * BLOCKS:
        return UNKNOWN
    mean, half = float(values.mean(dtype=float)), _margin_of_mean(values, edges)
    return max(mean - half, 0), mean + half


def percentile_interval(values: np.ndarray, percent: float, edges: Sequence[int] | None = None) -> tuple[float, float]:
    """A percentile is no smaller than those below it, and so neither are its bounds."""
    if len(values) < 2 * BLOCKS:
        return UNKNOWN
    lower = [other for other in _SHOWN_PERCENTILES if other < percent]
    lows, highs = zip(*(_woodruff(values, each, edges) for each in (*lower, percent)), strict=True)
    return max(lows), max(highs)


def _woodruff(values: np.ndarray, percent: float, edges: Sequence[int] | None) -> tuple[float, float]:
    """The interval of the share of samples below the percentile, mapped back to values (Woodruff's method)."""
    share = percent / 100
    independent = 1.96 * math.sqrt(share * (1 - share) / len(values))
    half = max(_margin_of_mean(values <= np.quantile(values, share), edges), independent)
    low, high = np.quantile(values, [max(share - half, 0), min(share + half, 1)])
    return float(low), float(high) if share + half < 1 or len(values) * (1 - share) >= TAIL_SAMPLES else math.inf


def share_interval(hits: int, count: int) -> tuple[float, float]:
    """Wilson's 95% interval of a share of independent samples."""
    z = 1.959964
    centre = (hits + z**2 / 2) / (count + z**2)
    half = z * math.sqrt(hits * (count - hits) / count + z**2 / 4) / (count + z**2)
    return centre - half if hits else 0.0, centre + half if hits < count else 1.0


def chance_of_at_most(count: int, samples: int, share: float) -> float:
    """The chance that at most `count` of the samples are of a kind that makes up `share` of all (the binomial CDF)."""
    logs = (
        math.lgamma(samples + 1)
        - math.lgamma(found + 1)
        - math.lgamma(samples - found + 1)
        + found * math.log(share)
        + (samples - found) * math.log1p(-share)
        for found in range(count + 1)
    )
    return sum(map(math.exp, logs))


def p99_within(latencies: np.ndarray, limit: float) -> bool | None:
    """Whether the true p99 is at most `limit`, or None if there are too few samples to tell."""
    samples = len(latencies)
    if samples >= 100 * TAIL_SAMPLES:
        return bool(np.percentile(latencies, 99) <= limit)
    above = int(np.count_nonzero(latencies > limit))
    if chance_of_at_most(above, samples, 0.01) <= 0.05:
        return True
    if chance_of_at_most(above - 1, samples, 0.01) >= 0.999:
        return False
    return None


class Stall(NamedTuple):
    seconds: float = 0.0
    request: int = 0  # the place of the oldest request that it held up


def _silences(sent: np.ndarray, ended: np.ndarray) -> np.ndarray:
    """Before each end, in their order, how long the server held requests and answered none."""
    order = np.argsort(ended)
    since = sent[order]
    np.minimum.accumulate(since[::-1], out=since[::-1])  # the oldest among the requests that had not yet ended
    ended = ended[order]
    np.maximum(since[1:], ended[:-1], out=since[1:])
    return np.subtract(ended, since, out=since)


def longest_stall(sent: np.ndarray, ended: np.ndarray) -> Stall:
    """The time for which a server held requests and answered none, if that is far beyond its usual."""
    if len(ended) < 5:
        return Stall()
    silences = _silences(sent, ended)
    longest, place = float(silences.max()), int(silences.argmax())
    silences.sort()
    others = silences[: -min(3, len(silences) // 5)]
    usual = others[np.searchsorted(np.cumsum(others), others.sum() * 0.9)] if others.sum() > 0 else 0
    held = ended - sent
    # A slow model is silent for as long as its quickest answer takes. One that answers whole batches at once is
    # silent for nearly all of a short run, and then a silence stands out only against the usual latency.
    stands_out = others.sum() > longest or longest > 2 * np.median(held)
    if longest > max(0.15, 4 * usual, 2 * held.min()) and stands_out:
        waiting = np.argsort(ended)[place:]
        return Stall(longest, int(waiting[sent[waiting].argmin()]))
    # One instance can stall while the others answer.
    if held.max() > 0.25 + 5 * np.quantile(held, 0.9):
        return Stall(float(held.max()), int(held.argmax()))
    return Stall()
