"""The time of every reply of a run's streams, and the gaps between them."""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from . import stats

_FEWEST_STREAMS = 4  # for an interval of the gaps
_STALL_MS = 50.0  # a shorter pause may be this machine's own
_STALL_FACTOR = 5  # times the gap that nine in ten keep


class Gaps(NamedTuple):
    """The gaps between neighbouring replies of a stream, stream after stream."""

    ms: np.ndarray
    reply: np.ndarray  # the place of the reply that ended each one


class Pause(NamedTuple):
    """A silence between two replies of one stream."""

    ms: float = math.nan
    reply: int = 0  # the place of the reply that ended it
    request: int = 0  # its place in the run
    after: int = 0  # how many replies had come
    together: int = 0  # and how many then came in one read


def reordered(times_ms: np.ndarray, counts: np.ndarray, order: np.ndarray) -> np.ndarray:
    """The times of the replies, once their requests are put in this order."""
    counts = counts.astype(np.int64)
    moved = counts[order]
    shifts = (np.cumsum(counts) - counts)[order] - (np.cumsum(moved) - moved)
    return times_ms[np.arange(moved.sum()) + np.repeat(shifts, moved)]


class Replies:
    """`times_ms` has the replies of one request after another, each in milliseconds from its request's `start_s`.

    `counts` says how many each request has. A failed request has none, and a reply without content is left out.
    """

    def __init__(self, times_ms: np.ndarray, counts: np.ndarray, start_s: np.ndarray) -> None:
        self.times_ms = times_ms
        self.counts = counts.astype(np.int64)
        self._start_s = start_s
        self._intervals: dict[float | None, tuple[float, float]] = {}  # a gate asks while replies wait to be read

    @cached_property
    def request(self) -> np.ndarray:
        """For each reply, the place of its request in the run."""
        return np.repeat(np.arange(len(self.counts), dtype=np.int32), self.counts)

    @property
    def at_s(self) -> np.ndarray:
        """When each reply came, in seconds from the start of the run."""
        return self._start_s[self.request] + self.times_ms / 1e3

    @cached_property
    def silences_ms(self) -> np.ndarray:
        """The time since the reply before, as it was read; NaN for the first reply of a stream."""
        silences = np.diff(self.times_ms, prepend=np.float32(0))
        silences[np.diff(self.request, prepend=-1) > 0] = np.nan
        return silences

    @cached_property
    def gaps(self) -> Gaps:
        """Replies that were read together share the silence before them.

        Each later one takes at most the usual gap and the first keeps the rest, so that a stall is not spread thin.
        Those that were read with a stream's first reply have no known gap, and count only if no other reply has one.
        """
        silences = self.silences_ms
        reads = np.flatnonzero(silences != 0)  # the first reply of each
        sizes = np.diff(reads, append=len(silences))
        even = np.repeat(silences[reads] / sizes.astype(np.float32), sizes)
        known = np.flatnonzero(~np.isnan(even))
        if not len(known):
            together = np.flatnonzero(silences == 0)
            return Gaps(silences[together], together)
        gaps = np.minimum(even, np.median(even[known]))
        gaps[reads] = silences[reads] - gaps[reads] * (sizes - 1)
        return Gaps(gaps[known], known)

    def gap_interval(self, percent: float | None) -> tuple[float, float]:
        """The 95% interval of a percentile of the gaps, or with None, of their mean.

        The gaps of one stream are alike, and so are those of one moment. Blocks of whole streams allow for the first
        and blocks of time for the second, and the interval covers both.
        """
        if percent not in self._intervals:
            self._intervals[percent] = self._gap_interval(percent)
        return self._intervals[percent]

    def _gap_interval(self, percent: float | None) -> tuple[float, float]:
        gaps, reply = self.gaps
        firsts = np.flatnonzero(np.diff(self.request[reply], prepend=-1))
        if len(firsts) < _FEWEST_STREAMS:
            return stats.UNKNOWN
        edges = [int(block[0]) for block in np.array_split(firsts, min(stats.BLOCKS, len(firsts)))[1:]]
        in_time = gaps[np.argsort(self.at_s[reply])]
        if percent is None:
            intervals = [stats.mean_interval(gaps, edges), stats.mean_interval(in_time)]
        else:
            intervals = [stats.percentile_interval(gaps, percent, edges), stats.percentile_interval(in_time, percent)]
        lows, highs = zip(*intervals, strict=True)
        return min(lows), max(highs)

    @cached_property
    def longest(self) -> Pause:
        """The longest silence within a stream."""
        if np.isnan(self.silences_ms).all():
            return Pause()
        reply = int(np.nanargmax(self.silences_ms))
        request = int(self.request[reply])
        first = int(self.counts[:request].sum())
        rest = self.times_ms[reply : first + self.counts[request]]
        return Pause(float(self.silences_ms[reply]), reply, request, reply - first, int((rest == rest[0]).sum()))

    @cached_property
    def stalls(self) -> np.ndarray:
        """The places of the replies that came after a silence far beyond the usual ones."""
        silences = self.silences_ms[self.silences_ms > 0]
        if len(silences) < 2:
            return np.empty(0, np.int64)
        usual = float(np.quantile(silences, 0.9, method="lower"))
        return np.flatnonzero(self.silences_ms > max(_STALL_FACTOR * usual, usual + _STALL_MS))
