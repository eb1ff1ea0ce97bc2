"""The search behind `tune`. It knows no server: a function measures each candidate."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from ..errors import ModelError
from . import stats
from .comparison import Comparison, of_runs
from .run import Run
from .tuned import Setting, Trial

PROBE = 0.5  # seconds of load for a step of the search
FINAL = 2.0  # and for a run that decides


class LeftOut(Exception):
    """A candidate cannot be used, and the text says why."""


class JoiningUnsafe(LeftOut):
    """No candidate that changes how requests are joined can be used."""


class Measure(Protocol):
    def __call__(self, setting: Setting, concurrency: int, seconds: float, prove: bool) -> Run:
        """A closed loop of at least `seconds`; with `prove`, long enough to judge the p99. May raise `LeftOut`."""


class Choices(NamedTuple):
    """The values to try, in ascending order. A model that cannot batch has no sizes and no delays."""

    max_batch_sizes: Sequence[int]
    queue_delays_ms: Sequence[float]
    instances: Sequence[int]


class Search:
    """Climbs from the starting setting. What it has found so far is in its attributes, also after an interrupt."""

    def __init__(
        self,
        measure: Measure,
        start: Setting,
        choices: Choices,
        p99_ms: float,
        max_concurrency: int = 256,
        request_rows: int = 1,
    ) -> None:
        self._measure = measure
        self._start = start
        self._choices = choices
        self._p99_ms = p99_ms
        self._max_concurrency = max_concurrency
        self._request_rows = request_rows
        self._latest: dict[Setting, Trial] = {}
        self.on_trial: Callable[[], None] = lambda: None
        self.trials: list[Trial] = []
        self.winner: Trial | None = None
        self.comparison: Comparison | None = None  # of the favourite with the start
        self.left_out = ""  # why batching was not tuned

    def run(self, budget: float) -> None:
        """Search for `budget` seconds, and then confirm the winner."""
        deadline = time.monotonic() + budget
        first = self._trial("start", self._start, 8, PROBE)
        if first.run is None:
            raise ModelError(f"its own config does not load again: {first.note}")
        if not len(first.run.latencies):
            raise ModelError(f"every request fails, so there is nothing to tune: {first.note}")
        self.climb(deadline)
        self.decide()

    def leader(self) -> Trial:
        return max(self._eligible(), key=lambda trial: trial.score)

    def _eligible(self) -> list[Trial]:
        """The latest trial of each setting that may still win."""
        trials = self._latest.values()
        return [trial for trial in trials if not self.left_out or trial.setting.batches_like(self._start)]

    def climb(self, deadline: float) -> None:
        """Try the neighbours of the best setting so far, giving each field its turn."""
        turns = dict.fromkeys(Setting._fields, 0)
        while time.monotonic() < deadline:
            leader = self.leader()
            moves = [move for move in self._neighbours(leader.setting) if move[1] not in self._latest]
            if not moves:
                return
            field, setting = min(moves, key=lambda move: turns[move[0]])
            concurrency = leader.concurrency
            if setting.rows_at_once > leader.setting.rows_at_once:
                concurrency *= 2
            trial = self._trial("search", setting, concurrency, PROBE)
            more_instances_paid = field == "instances" and trial.score > 1.3 * abs(leader.score)
            if not more_instances_paid:
                turns[field] += 1

    def _neighbours(self, setting: Setting) -> list[tuple[str, Setting]]:
        """The settings one step away, each with the field that changes, the most promising first."""
        sizes, delays, counts = self._choices
        if self.left_out:
            sizes, delays = [], []
        delay = setting.queue_delay_ms
        if delay is None and delays:  # every step turns dynamic batching on
            setting = setting._replace(queue_delay_ms=delays[0])

        # A batch limit that is never reached does no harm, so the largest comes first, and then large steps.
        larger = [size for size in sizes if size > setting.max_batch_size]
        smaller = [size for size in sizes if size < setting.max_batch_size]
        moves = []
        for size in [*larger[-1:], *smaller[-2:], *larger[:1]]:
            moves.append(("max_batch_size", setting._replace(max_batch_size=size)))
        for count in _adjacent(counts, setting.instances):
            moves.append(("instances", setting._replace(instances=int(count))))
        for other in delays[:1] if delay is None else _adjacent(delays, delay):
            moves.append(("queue_delay_ms", setting._replace(queue_delay_ms=other)))
        return moves

    def decide(self) -> None:
        """The search's favourite owes some of its lead to luck, so longer, fresh runs choose and then confirm."""
        others = [trial for trial in self._eligible() if trial.setting != self._start and trial.run is not None]
        ranked = sorted(others, key=lambda trial: trial.score, reverse=True)
        leaders = ranked[:1] + [trial for trial in ranked[1:3] if trial.score > 0.88 * ranked[0].score]
        finalists = [self._again("final", trial) for trial in leaders]
        start = self._again("confirm", self._latest[self._start])
        winner = start
        if finalists and start.run is not None:
            favourite = self._again("confirm", max(finalists, key=lambda trial: trial.score))
            if favourite.run is not None:
                self.comparison = of_runs(start.run, favourite.run, "throughput", 0.02)
                better = self.comparison.verdict == "faster" or not start.within
                as_sure = favourite.proven or not start.proven
                if favourite.within and better and as_sure:
                    winner = favourite
        self.winner = winner

    def _again(self, stage: str, trial: Trial) -> Trial:
        return self._trial(stage, trial.setting, trial.concurrency, FINAL)

    def _trial(self, stage: str, setting: Setting, concurrency: int, seconds: float) -> Trial:
        try:
            trial = self._at_best_concurrency(stage, setting, concurrency, seconds)
        except LeftOut as reason:
            trial = Trial(stage, setting, None, note=str(reason))
            if isinstance(reason, JoiningUnsafe):
                self.left_out = str(reason)
        self.trials.append(trial)
        self._latest[setting] = trial
        self.on_trial()
        return trial

    def _at_best_concurrency(self, stage: str, setting: Setting, concurrency: int, seconds: float) -> Trial:
        """By Little's law, latency past saturation grows with the concurrency. So each run suggests the next."""
        # Beyond a batch running in each instance and a few waiting, more requests only queue.
        joined = setting.max_batch_size // self._request_rows if setting.joins else 1
        most = min(self._max_concurrency, 4 * max(joined, 1) * setting.instances)
        concurrency = min(concurrency, most)
        tried: dict[int, Trial] = {}
        while concurrency not in tried and len(tried) < (4 if stage in ("start", "search") else 3):
            run = self._measure(setting, concurrency, seconds, prove=stage == "confirm")
            trial = self._judged(stage, setting, run)
            tried[concurrency] = trial
            factor = 0.5 if run.errors else min(0.9 * self._p99_ms / run.percentile(99), 8)
            if trial.within and (factor < 1.15 or stage == "confirm"):
                break
            concurrency = max(min(int(concurrency * factor), most), 1)
        return max(tried.values(), key=lambda trial: trial.score)

    def _judged(self, stage: str, setting: Setting, run: Run) -> Trial:
        within = not run.errors and run.percentile(99) <= self._p99_ms
        proven = within and bool(stats.p99_within(run.latencies, self._p99_ms))
        note = next(iter(run.facts["messages"].values()), "")
        if within and not proven:
            note = f"{len(run)} requests are too few to know the p99"
        return Trial(stage, setting, run, within, proven, note)


def _adjacent(values: Sequence[float], current: float) -> list[float]:
    """The next value above, and the next below."""
    above = [value for value in values if value > current]
    below = [value for value in values if value < current]
    return above[:1] + below[-1:]
