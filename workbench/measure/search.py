"""The search behind `tune`. It knows no server: a `Lab` measures each candidate."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from .._helpers.display import number
from ..errors import ModelError
from . import race, stats
from .comparison import Comparison, of_runs
from .moves import Choices, neighbours
from .run import Run
from .tuned import Plan, Trial

SHORTEST_TURN, LONGEST_TURN = 0.1, 2.0  # seconds of load
_TURNS_IN_BUDGET = 150
_MOST_CHALLENGERS = 3  # at a time: Triton loads four models at once, and one may be for the check of joined answers
_MOST_NEW_INSTANCES = 12
_CLIMBING_ROUNDS, _MOST_ROUNDS = 3, 30


class LeftOut(Exception):
    """A candidate cannot be used, and the text says why."""


class JoiningUnsafe(LeftOut):
    """No candidate that changes how one model's requests are joined can be used."""

    step = 0  # that model's place in a plan


class Lab(Protocol):
    start: Plan

    @property
    def room(self) -> int:
        """How many candidates it can serve at once."""

    def prepare(self, plans: Sequence[Plan]) -> None:
        """These come next, the most needed first."""

    def measure(self, plan: Plan, concurrency: int, seconds: float, turn: int = 0, prove_for: float = 0) -> Run:
        """A closed loop of at least `seconds`, and of up to `prove_for` to judge the p99. May raise `LeftOut`.

        Runs with the same `turn` get the same rows.
        """


class Search:
    """Climbs from the starting plan. What it has found so far is in its attributes, also after an interrupt."""

    def __init__(
        self,
        lab: Lab,
        choices: Sequence[Choices],
        p99_ms: float,
        max_concurrency: int = 256,
        request_rows: int = 1,
        tell: Callable[[str], None] = lambda doing: None,
    ) -> None:
        self._lab, self._start, self._choices = lab, lab.start, list(choices)
        self._p99_ms, self._max_concurrency, self._request_rows = p99_ms, max_concurrency, request_rows
        self._tell = tell
        self._trials: dict[tuple[str, Plan], list[Trial]] = {}  # by stage and plan
        self._latest: dict[Plan, Run | None] = {}  # None for a plan that is out
        self._concurrency: dict[Plan, int] = {}  # for each plan's next run
        self._suggested: dict[Plan, list[int]] = {}  # and as its runs so far would have it
        self._feasible: set[Plan] = set()  # those that have kept the limit in some run
        self._leaders = [self._start]  # the best so far, and those too close to it to tell
        self._turn_seconds = self._turn_cost = self._deadline = 0.0  # the cost includes loading and warming up
        self._rounds = 0
        self._last_plan = self._start
        self._reloads: list[float] = []
        self.winner: Trial | None = None
        self.comparison: Comparison | None = None  # of the favourite with the start
        self.left_out: dict[str, str] = {}  # by model, why its batching was not tuned

    @property
    def trials(self) -> list[Trial]:
        """The middle trial of each plan at each stage, by its score."""
        return [sorted(trials, key=self._score)[len(trials) // 2] for trials in self._trials.values()]

    def run(self, budget: float, deadline: float, overtime: float = 0) -> None:
        """End by `deadline`, on the monotonic clock. Only showing a slow model's p99 may take `overtime` more."""
        self._deadline = deadline
        turn = max(budget / _TURNS_IN_BUDGET, SHORTEST_TURN) * (1 if self._lab.room > 1 else 3)
        self._turn_seconds = min(turn, LONGEST_TURN)
        first = self._fit(self._start, 2)
        if first.run is None:
            raise ModelError(f"its own config does not load again: {first.note}")
        if not len(first.run.latencies):
            raise ModelError(f"every request fails, so there is nothing to tune: {first.note}")
        self.climb(budget, overtime)
        self.decide(budget, overtime)

    def _spare(self, budget: float, overtime: float) -> float:
        """The seconds that are left, beyond those for confirming the leader and showing its p99."""
        run = self._latest[self._leaders[0]]
        proof = 1.3 * stats.FAIR_SAMPLE * run.duration / len(run) - overtime if run else 0
        turns = 2 * race.FEWEST_ROUNDS + 4 if self._lab.room > 1 else 3
        return self._deadline - time.monotonic() - min(turns * self._turn_cost + max(proof, 0), budget / 2)

    def climb(self, budget: float, overtime: float) -> None:
        """Race the leaders against a few neighbours at a time, and move on from one that is clearly better."""
        centre, loading = self._start, 0.0
        while self._spare(budget, overtime) > loading + 2 * self._turn_cost:
            if not self._alive(centre):
                centre = self._leaders[0]
            run = self._latest[centre]
            challengers = self._group(neighbours(centre, run, self._choices, self._latest)) if run else []
            if not challengers or not run:
                return
            self._tell(f"loading {len(challengers)} config(s)")
            began = time.monotonic()
            self._prepare([*challengers[:1], *self._leaders[:2], *challengers[1:], self._start])
            loading = time.monotonic() - began
            for plan in challengers:
                if self._allowed(plan) and (plan == challengers[0] or self._spare(budget, overtime) > 0):
                    grows = any(new.rows_at_once > old.rows_at_once for new, old in zip(plan, centre, strict=True))
                    self._fit(plan, self._concurrency[centre] * (2 if grows else 1))
            entrants = [*self._leaders[:2], *challengers]
            merits = self._race("search", entrants, _CLIMBING_ROUNDS, lambda: self._spare(budget, overtime))
            leader = self._leaders[0]
            if centre not in merits or merits[leader] > merits[centre] + race.CLOSE:
                centre = leader

    def _group(self, plans: Sequence[Plan]) -> list[Plan]:
        """The first few, as many as can be served beside the leaders."""
        group: list[Plan] = []
        for plan in plans[: min(max(self._lab.room - 3, 1), _MOST_CHALLENGERS)]:
            instances = sum(max(setting.instances for setting in each) for each in [*group, plan])
            if not group or instances <= _MOST_NEW_INSTANCES:
                group.append(plan)
        return group

    def decide(self, budget: float, overtime: float) -> None:
        """Tell the leaders apart. The favourite owes some of its lead to luck, so fresh runs then confirm it."""
        finalists = self._leaders[: min(3, max(self._lab.room, 2))]
        self._prepare([*finalists, self._start])
        if len(finalists) > 1 and self._spare(budget, overtime) > len(finalists) * self._turn_cost:
            self._race("final", finalists, _MOST_ROUNDS, lambda: self._spare(budget, overtime))
        favourite = self._leaders[0]
        order = [self._start]
        if favourite != self._start:
            self._prepare([favourite, self._start])
            self._confirm(favourite)
            better = self.comparison is not None and self.comparison.verdict == "faster"
            order.insert(0 if better or self._start not in self._feasible else 1, favourite)
        proofs = {}
        for plan in order:
            proofs[plan] = self._prove(plan, overtime)
            if proofs[plan].within:
                self.winner = proofs[plan]
                return
        self.winner = proofs[self._start]

    def _race(self, stage: str, plans: Sequence[Plan], rounds: int, spare: Callable[[], float]) -> dict[Plan, float]:
        """Measure in turns, dropping each plan once it is behind or no better. Sets the leaders; returns the merits."""
        plans = [plan for plan in plans if self._alive(plan)] or [self._start]
        plans = [plan for plan in plans if plan in self._feasible] or plans
        # Each has just been measured. Where a turn costs a reload, or time is up, that has to do.
        scores = {plan: [race.score(run, self._p99_ms)] for plan in plans if (run := self._latest[plan])}
        if not scores:
            self._leaders = [self._start]
            return {}
        merits = race.merits(scores)
        self._leaders = race.contenders(scores)
        if self._lab.room == 1 and stage == "search":
            return merits
        best = max(merits.values())
        scores = {plan: [] for plan in scores if stage == "final" or merits[plan] > best - 0.4}
        for _ in range(rounds):
            if len(scores) < 2 or spare() < len(scores) * self._turn_cost:
                break
            for plan, trial in self._round(stage, list(scores)).items():
                scores[plan].append(self._score(trial))
            latest = race.merits(scores)
            merits = {plan: latest.get(plan, -float("inf")) for plan in merits}
            self._leaders = [plan for plan in race.contenders(scores) if self._alive(plan)] or [self._start]
            scores = {plan: values for plan, values in scores.items() if plan in self._leaders}
        return merits

    def _round(self, stage: str, plans: Sequence[Plan]) -> dict[Plan, Trial]:
        """A turn for each, from the end with the plan that ran last. So the order alternates, and saves a load."""
        self._rounds += 1
        order = plans[::-1] if plans[-1] == self._last_plan else plans
        return {plan: self._turn(stage, plan, self._turn_seconds) for plan in order}

    def _confirm(self, favourite: Plan) -> None:
        """Compare with the start until the verdict is clear, or the time that the proof needs has come."""
        old: list[float] = []
        new: list[float] = []
        while len(old) < _MOST_ROUNDS:
            trials = self._round("confirm", [self._start, favourite])
            baseline, candidate = trials[self._start].run, trials[favourite].run
            if baseline is None or candidate is None:
                return
            old.append(race.score(baseline, self._p99_ms))
            new.append(race.score(candidate, self._p99_ms))
            if len(old) < race.FEWEST_ROUNDS:
                self.comparison = of_runs(baseline, candidate, "throughput", 0.02)
                settled = self._lab.room == 1 and self.comparison.verdict == "faster"
            else:
                self.comparison = race.compared(old, new)
                settled = self.comparison.verdict == "faster" or self.comparison.interval[1] < 1 + race.CLOSE
            proof = 1.3 * stats.FAIR_SAMPLE * candidate.duration / len(candidate)
            needed = min(proof, 10 * self._turn_cost) + 4 * self._turn_cost
            in_a_hurry = time.monotonic() + needed > self._deadline
            if settled or (in_a_hurry and (len(old) >= race.FEWEST_ROUNDS or self.comparison.verdict == "faster")):
                return
            if time.monotonic() > self._deadline:
                return

    def _prove(self, plan: Plan, overtime: float) -> Trial:
        """A run that is long enough to judge the p99, with less in flight each time that it fails."""
        for attempt in range(5):
            left = max(self._deadline + overtime - time.monotonic(), self._turn_seconds)
            concurrency = self._concurrency[plan]
            seconds = max(min(4 * self._turn_seconds, (self._deadline - time.monotonic()) / 2), self._turn_seconds)
            trial = self._turn("confirm", plan, seconds, prove_for=left)
            self._trials["confirm", plan] = [trial]
            out_of_time = attempt >= 2 and time.monotonic() > self._deadline + overtime
            if trial.within or trial.run is None or concurrency == 1 or out_of_time:
                break
            self._concurrency[plan] = max(min(self._suggested[plan][-1], concurrency - 1), 1)
        return trial

    def _fit(self, plan: Plan, concurrency: int) -> Trial:
        """Find the concurrency that suits a plan, in short runs that each suggest the next."""
        self._concurrency[plan] = min(concurrency, self._most_in_flight(plan))
        tried: dict[int, Trial] = {}
        while self._concurrency[plan] not in tried and len(tried) < 5:
            concurrency, self._suggested[plan] = self._concurrency[plan], []
            trial = tried[concurrency] = self._turn("search", plan, self._turn_seconds / 2)
            if trial.run is None:
                return trial
            if time.monotonic() > self._deadline:
                break
        best = max(tried.values(), key=lambda trial: (trial.within, self._score(trial)))
        self._trials["start" if plan == self._start else "search", plan] = [best]
        assert best.run
        self._latest[plan] = best.run
        self._concurrency[plan] = best.run.concurrency
        self._suggested[plan] = [best.run.concurrency]
        return best

    def _suggestion(self, plan: Plan, run: Run) -> int:
        """The concurrency for a p99 just within the limit. Past saturation, latency grows in proportion to it."""
        factor = 0.5 if run.errors else min(0.9 * self._p99_ms / run.percentile(99), 8)
        if 0.9 <= factor <= 1.15:
            factor = 1
        return max(min(int(run.concurrency * factor), self._most_in_flight(plan)), 1)

    def _most_in_flight(self, plan: Plan) -> int:
        """Beyond a batch running in each instance and a few waiting, more requests only queue."""
        joined = [max(setting.max_batch_size // self._request_rows, 1) if setting.joins else 1 for setting in plan]
        running = sum(requests * setting.instances for requests, setting in zip(joined, plan, strict=True))
        return min(self._max_concurrency, 4 * running)

    def _turn(self, stage: str, plan: Plan, seconds: float, prove_for: float = 0) -> Trial:
        """One run, which also moves the concurrency of the plan's next."""
        leading = self._latest.get(self._leaders[0])
        self._tell(f"{stage}: best {number(leading.throughput)} rows/s" if leading else "the starting config")
        stage = "start" if stage == "search" and plan == self._start else stage
        concurrency, began = self._concurrency[plan], time.monotonic()
        try:
            run = self._lab.measure(plan, concurrency, seconds, self._rounds, prove_for)
        except LeftOut as reason:
            trial = Trial(stage, plan, None, note=str(reason))
            if isinstance(reason, JoiningUnsafe):
                name = self._choices[reason.step].name
                self.left_out[name] = str(reason)
                self._choices[reason.step] = self._choices[reason.step]._replace(max_batch_sizes=[], queue_delays_ms=[])
        else:
            trial = self._judged(stage, plan, run)
            self._note_cost(plan, time.monotonic() - began)
            self._suggested[plan].append(self._suggestion(plan, run))
            self._concurrency[plan] = statistics.median_high(self._suggested[plan][-5:])  # one stall must not set it
            if trial.within:
                self._feasible.add(plan)
        self._trials.setdefault((stage, plan), []).append(trial)
        self._latest[plan] = trial.run
        return trial

    def _note_cost(self, plan: Plan, seconds: float) -> None:
        """Where one plan is served at a time, a turn includes a load. A plan's first may also check its answers."""
        if self._lab.room == 1 and self._last_plan != plan:
            self._reloads.append(seconds)
        if self._reloads:
            self._turn_cost = min(self._reloads)
        elif plan in self._latest or plan == self._start:
            self._turn_cost = max(seconds, self._turn_seconds)
        self._last_plan = plan

    def _prepare(self, plans: Sequence[Plan]) -> None:
        if self._lab.room > 1:
            self._lab.prepare(plans)

    def _judged(self, stage: str, plan: Plan, run: Run) -> Trial:
        within = not run.errors and run.percentile(99) <= self._p99_ms
        proven = within and bool(stats.p99_within(run.latencies, self._p99_ms))
        note = next(iter(run.facts["messages"].values()), "")
        if within and not proven:
            note = f"{len(run)} requests are too few to know the p99"
        return Trial(stage, plan, run, within, proven, note)

    def _score(self, trial: Trial) -> float:
        return race.score(trial.run, self._p99_ms)

    def _allowed(self, plan: Plan) -> bool:
        """Whether it leaves batching alone wherever that must be."""
        steps = zip(self._choices, plan, self._start, strict=True)
        return all(choices.name not in self.left_out or new.batches_like(old) for choices, new, old in steps)

    def _alive(self, plan: Plan) -> bool:
        return self._latest.get(plan) is not None and self._allowed(plan)
