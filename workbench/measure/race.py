"""The arithmetic of candidates that are measured in turns. Drift hits all of a round alike, so it cancels."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from . import stats
from .comparison import Comparison
from .run import Run
from .tuned import Plan

CLOSE = 0.03  # a gain that is not worth more of the budget
FEWEST_ROUNDS = 3  # for an interval
_ASSUMED_NOISE = 0.1  # of one turn, until there are two rounds
_LEAST_SCORE = 1e-9

Scores = Mapping[Plan, Sequence[float]]  # one for each round


def score(run: Run | None, p99_ms: float) -> float:
    """Rows a second within the limit. A run over it counts for the share of its load that Little's law allows."""
    if run is None or run.errors or not len(run.latencies):
        return _LEAST_SCORE
    return run.throughput * min(p99_ms / run.percentile(99), 1)


def merits(scores: Scores) -> dict[Plan, float]:
    """The mean of the scores' logarithms. A delay slows down a lone client, so it has to win by more than noise."""
    return {
        plan: float(np.log(values).mean()) - 0.015 * sum(bool(setting.queue_delay_ms) for setting in plan)
        for plan, values in scores.items()
    }


def contenders(scores: Scores) -> list[Plan]:
    """The best, and then those that may yet beat it by more than `CLOSE`. The first in `scores` wins a near tie."""
    merit = merits(scores)
    merit[next(iter(scores))] += CLOSE / 3
    best, *others = sorted(scores, key=lambda plan: -merit[plan])
    near = [plan for plan in others if merit[plan] > merit[best] - 3 * _ASSUMED_NOISE]
    if not near:
        return [best]
    logs = np.log([scores[plan] for plan in (best, *near)])
    plans, rounds = logs.shape
    noise = _ASSUMED_NOISE
    if rounds > 1:
        residuals = logs - logs.mean(axis=0) - logs.mean(axis=1, keepdims=True) + logs.mean()
        degrees = (plans - 1) * (rounds - 1)
        # A few rounds can agree by chance, so the assumption still counts for a little.
        noise = math.sqrt((float(np.square(residuals).sum()) + (_ASSUMED_NOISE / 2) ** 2) / (degrees + 1))
    doubt = 1.3 * noise * math.sqrt(2 / rounds)  # one-sided, at 90%
    return [best, *(plan for plan in near if merit[plan] + doubt > merit[best] + CLOSE)]


def compared(baseline: Sequence[float], candidate: Sequence[float]) -> Comparison:
    """The ratio of two plans' scores, with its 95% interval, from `FEWEST_ROUNDS` rounds or more."""
    logs = np.log([baseline, candidate])
    gains = logs[1] - logs[0]
    half = stats.student(len(gains) - 1) * float(gains.std(ddof=1)) / math.sqrt(len(gains))
    old, new = np.exp(logs.mean(axis=1)).tolist()
    return Comparison("throughput", old, new, new / old, (new / old / math.exp(half), new / old * math.exp(half)), 0.01)
