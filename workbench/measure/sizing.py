"""`capacity`: the highest rate of random arrivals at which one replica keeps a latency limit."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from .._helpers.display import Progress, number
from ..client.model import Model, caller_of
from ..errors import InputError, WorkbenchError, check_options, positive
from . import explain, queueing, stats
from .limits import GAPS, NAMES, Limits
from .load import Load, check_concurrency
from .run import Run
from .runner import Runner
from .sized import Capacity, Findings, Step, answered_per_s
from .workload import OPTIONS, Workload

_OWN_OPTIONS = ("p99_ms", "rate", "first_reply_p99_ms", "between_replies_p99_ms", "budget", "max_in_flight", "progress")
_MARGIN = 0.97  # the share of the estimate that is put to the test
_FULL_SAMPLE = 100 * stats.TAIL_SAMPLES
_MOST_REQUESTS = 100_000


def capacity(
    model: Model,
    data: object = None,
    *,
    p99_ms: float | None = None,
    rate: float | None = None,
    first_reply_p99_ms: float | None = None,
    between_replies_p99_ms: float | None = None,
    budget: float = 180,
    max_in_flight: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Capacity:
    """Find the highest Poisson rate at which one replica keeps the limits, and confirm it in a fresh run.

    It only sends requests, at times as many as the model can answer. An interrupt returns the runs so far.

    Args:
        model: The model to measure, on one replica.
        data: The rows to send, as `map` takes them. By default, input is made up.
        p99_ms: The highest p99 of a whole request, in milliseconds. By default there is none, but one limit is needed.
        rate: The requests a second that all replicas together must answer. By default, replicas are not counted.
        first_reply_p99_ms: For streams, the highest p99 of the first reply, in milliseconds. By default, none.
        between_replies_p99_ms: For streams, the highest p99 of the gaps, in milliseconds. By default, none.
        budget: The most seconds for which to send. It stops sooner once it has the answer. Default 180.
        max_in_flight: The most requests in flight. Default 256, or two for each local worker.
        progress: Whether to show a bar. By default, in a terminal or a notebook.
        **options: `batch_size` (rows in a request), `shapes`, `pad`, `timeout` (seconds), `outputs`, `parameters` and
            `priority`, as in `bench`.
    """
    caller = caller_of(model)
    try:
        check_options(options, [*_OWN_OPTIONS, *OPTIONS])
        positive(rate=rate, budget=budget or 0)
        positive(whole=True, max_in_flight=max_in_flight)
        limits = Limits(
            caller.signature.decoupled,
            p99_ms=p99_ms,
            first_reply_p99_ms=first_reply_p99_ms,
            between_replies_p99_ms=between_replies_p99_ms,
        )
        if not limits.ms:
            raise InputError("give the limit to keep, such as p99_ms=100.")
        room = int(max_in_flight or (256 if caller.endpoint.remote else 2 * caller.endpoint.in_flight))
        check_concurrency(model, room)
        workload = Workload(model, data, **options)
        with (
            contextlib.closing(workload.dispatcher()) as dispatcher,
            Progress(model.name, budget, "s", progress) as bar,
        ):
            findings = _Search(Runner(workload, dispatcher, bar, budget), limits, room).run()
    except WorkbenchError as error:
        raise error.about(f"model {model.name!r}") from None
    return Capacity(model.name, limits, rate, findings)


class _NoFigure(Exception):
    """The search cannot go on. `rate` is 0 if no rate will do, and NaN if the rate cannot be known."""

    def __init__(self, reason: str, rate: float = math.nan) -> None:
        self.reason, self.rate = reason, rate


class _Search:
    """One request at a time, then the peak, then short runs towards the limit, and a long one to confirm."""

    def __init__(self, runner: Runner, limits: Limits, room: int) -> None:
        self._runner, self._limits, self._room = runner, limits, room
        self._found = Findings()
        self._unloaded: dict[str, float] = {}  # each metric's median for a request that does not wait, in ms
        self._peak = 0.0

    def run(self) -> Findings:
        found = self._found
        try:
            found.counted = self._runner.has_statistics()
            alone = self._alone(Load(1, duration=min(1.0, self._runner.left / 10)))
            self._find_peak(alone)
            self._close_in()
        except KeyboardInterrupt:
            found.interrupted = True
        except _NoFigure as stop:
            found.rate, found.estimate, found.obstacle = stop.rate, math.nan, stop.reason
        found.seconds = self._runner.spent
        return found

    def _measure(self, purpose: str, load: Load) -> Run:
        run = self._runner.measure(purpose, load, 4 * self._limits.ms.get("p99", math.inf))
        self._found.steps.append(Step(purpose, run))
        if run.interrupted:
            raise KeyboardInterrupt
        if run.cached:
            raise _NoFigure(" ".join(explain.cache(run)))
        if len({version for step in self._found.steps for version in step.run.versions}) > 1:
            raise _NoFigure("Several versions of the model answered. Name one version, on one replica.")
        if self._found.counted and len(run.latencies) and not run.server:
            raise _NoFigure(
                f"The answers were not all one replica's: {run.facts['server_missing']}. "
                "Connect to one replica, not to a load balancer."
            )
        return run

    def _alone(self, load: Load) -> Run:
        """With one request in flight, none waits. What fails then fails at any rate."""
        run = self._measure("alone", load)
        if run.errors:
            kind = next(iter(run.errors_by_kind))
            raise _NoFigure(
                f"Even one at a time, {run.errors:,} of {len(run):,} requests failed, "
                f"the first with: {run.facts['messages'][kind]}"
            )
        if not len(run):
            raise _NoFigure("The budget ended before a request was measured. Raise budget=.")
        medians = {metric: run.value(metric.replace("p99", "p50")) for metric in self._limits.ms}
        for metric in self._limits.exceeded(run):
            if self._limits.kept(run) is False or medians[metric] >= self._limits.ms[metric]:
                alone = f"With one request at a time, the {NAMES[metric]} is already {number(run.value(metric))} ms"
                delay = run.settings.get("queue_delay_ms", 0)
                if run.value(metric) - delay < self._limits.ms[metric]:
                    raise _NoFigure(
                        f"{alone}, because it waits for a fuller batch. Heavy load might keep the limit, but light "
                        f"load cannot. Shorten the queue delay of {delay:g} ms."
                    )
                raise _NoFigure(
                    f"{alone}, so more replicas would not help. Raise the limit, or make the model faster.", rate=0.0
                )
        self._unloaded = {metric: ms for metric, ms in medians.items() if not math.isnan(ms)}
        if not self._unloaded:
            raise _NoFigure("The streams have too few replies for this limit. Limit the whole request, with p99_ms=.")
        return run

    def _find_peak(self, alone: Run) -> None:
        """Raise the requests in flight until no more are answered, or the typical one is past the limit."""
        width, run, most = 1, alone, answered_per_s(alone)
        self._peak = max(self._peak, most)
        flat = 0  # steps in a row with no gain; after one, batches may yet begin to pay
        while width < self._room and self._runner.left > 0:
            width = min(4 * width, self._room)
            seconds = min(max(0.7, 8 * run.percentile(50) / 1e3), self._runner.left / 15)
            run = self._measure("peak", Load(width, duration=seconds))
            flat = 0 if answered_per_s(run) > 1.1 * most else flat + 1
            most = max(most, answered_per_s(run))
            self._peak = max(self._peak, most)
            too_slow = any(run.value(metric.replace("p99", "p50")) > ms for metric, ms in self._limits.ms.items())
            if run.errors or too_slow or flat == 2:
                return
        self._found.out_of_room = width == self._room and not flat

    def _wait_s(self, metric: str, ms: float) -> float:
        return max(ms - self._unloaded[metric], 1e-3) / 1e3

    def _allowed_wait_s(self) -> float:
        """With a limit on the gaps alone, the bursts that matter are those within one stream's time."""
        waits = [self._wait_s(metric, self._limits.ms[metric]) for metric in self._unloaded if metric != GAPS]
        return min(waits, default=self._found.steps[0].run.percentile(50) / 1e3)

    def _headroom(self, run: Run) -> float:
        """The log of the factor by which a fixed-cost queue with this run's waits could raise its rate."""
        rates = [2 * run.rate]
        for metric in self._unloaded:
            waited, allowed = self._wait_s(metric, run.value(metric)), self._wait_s(metric, self._limits.ms[metric])
            if math.isnan(waited):
                continue
            if metric == GAPS:  # they grow with the streams at work, and not with a queue
                rates.append(run.rate * max(allowed / waited, 0.1) ** 0.4)
            else:
                rates.append(queueing.rate_within(queueing.peak_behind(run.rate, waited), allowed))
        if run.errors or run.overloaded:
            rates.append(0.9 * max(min(answered_per_s(run), run.rate), run.rate / 2))
        return math.log(min(rates) / run.rate)

    def _estimate(self, runs: list[Run], refuted: float) -> float:
        if not runs:
            return queueing.rate_within(self._peak, self._allowed_wait_s())
        headrooms = [self._headroom(run) for run in runs]
        fitted = queueing.crossing([run.rate for run in runs], headrooms, [len(run) for run in runs])
        return min(fitted, self._peak, refuted)

    def _close_in(self) -> None:
        found, wait_s = self._found, self._allowed_wait_s()
        runs: list[Run] = []
        refuted = math.inf  # the lowest rate that failed its confirmation
        # Luck in the arrivals is taken out, but not in a model's own times. The more they vary, the wider the margin.
        alone = found.steps[0].run
        spread = (alone.percentile(95) - alone.percentile(50)) / 1e3 / wait_s
        margin = min(max(1 - 0.6 * spread, 0.82), _MARGIN)
        failures = 0
        while True:
            found.estimate = self._estimate(runs, refuted)
            if found.rate >= 0.95 * margin * found.estimate:
                return
            rate = margin * found.estimate
            long_s = max(_FULL_SAMPLE / rate, min(max(6, 20 * wait_s), 30))  # long enough for an overload to show
            short_s = max(stats.FAIR_SAMPLE / rate, long_s / 4)
            left = 0.95 * self._runner.left
            settled = bool(runs) and (abs(math.log(rate / runs[-1].rate)) < 0.08 or len(runs) >= 5)
            if settled or left < short_s + long_s:
                purpose, seconds = "confirm", min(long_s, left)
            else:
                purpose, seconds = "search", short_s
            if purpose == "confirm" and round(rate * seconds) < _FULL_SAMPLE:
                # Few requests show a p99 only if next to none is over the limit, and that takes a lower rate.
                rate = queueing.rate_within(queueing.peak_behind(rate, wait_s), 0.65 * wait_s)
                if rate * seconds < stats.FAIR_SAMPLE or rate <= found.rate:
                    found.needed_s = 2 * long_s
                    return
            count = min(round(rate * seconds), _MOST_REQUESTS)
            seed = queueing.typical_seed(count, rate * wait_s, first_seed=1000 * len(runs))
            run = self._measure(purpose, Load(self._room, rate, poisson=True, requests=count, seed=seed))
            if not len(run):
                return
            runs.append(run)
            failed = bool(run.errors or run.overloaded or self._limits.exceeded(run))
            if purpose == "confirm" and self._limits.kept(run):
                found.rate, found.confirmation = rate, run
            elif purpose == "confirm" and failed:
                if refuted < math.inf:  # small steps down would use up the budget
                    margin *= 0.92
                refuted = rate
            if len(runs) == 1 and self._headroom(run) > math.log(1.05 * self._peak / rate):
                self._find_peak(alone)  # it holds the rate down, and a hiccup may have spoilt its short runs
            failures += failed
            if failed and (failures == len(runs) == 2 or failures == 4):
                # The cause may be rare slow or bad rows, which no lower rate would mend.
                self._alone(Load(1, duration=max(self._runner.left / 5, 0.1), requests=_FULL_SAMPLE))
