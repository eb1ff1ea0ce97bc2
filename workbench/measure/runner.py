"""Runs of one workload, one after another, within a budget of time."""

from __future__ import annotations

import math
import statistics
import time

from .._helpers.display import Progress, number
from ..errors import WorkbenchError
from ..wire.seam import Dispatcher
from .benchmark import make_run
from .counters import Meter
from .load import Load, Records, drive, warm_up
from .run import Run
from .workload import Workload


class Runner:
    """Makes one run after another within the budget, each on an empty queue."""

    def __init__(self, workload: Workload, dispatcher: Dispatcher[object], bar: Progress, budget: float) -> None:
        self._workload, self._dispatcher, self._bar, self._budget = workload, dispatcher, bar, budget
        self._started = time.perf_counter()
        self._backlog = True

    @property
    def spent(self) -> float:
        return time.perf_counter() - self._started

    @property
    def left(self) -> float:
        return self._budget - self.spent

    def has_statistics(self) -> bool:
        endpoint = self._workload.caller.endpoint
        try:
            return bool(endpoint.management and endpoint.management.statistics(endpoint.name, endpoint.version, 5))
        except WorkbenchError:
            return False

    def _drain(self) -> None:
        """Requests that timed out stay in the server's queue. Once a later one is answered, they are gone."""
        while self.left > 0:
            records = warm_up(self._workload, self._dispatcher, Load(1), min(0.2, self._budget / 20))
            if records.interrupted:
                raise KeyboardInterrupt
            timed_out = max(records.service, default=0) >= 950 * self._workload.timeout
            if records.answered or not timed_out or self.spent > self._budget / 2:
                return

    def measure(self, purpose: str, load: Load, hopeless_ms: float = math.inf) -> Run:
        """One run, which ends early if the budget is spent or most requests take longer than `hopeless_ms`."""
        note = f"{purpose}: {number(load.rate)} requests/s" if load.rate else f"{purpose}: {load.concurrency} in flight"

        def enough(records: Records) -> bool:
            self._bar.update(min(int(self.spent), self._budget), note)
            recent = records.latency[-30:]
            hopeless = len(recent) == 30 and (statistics.median(recent) > hopeless_ms or all(records.error[-30:]))
            return hopeless or self.left <= 0

        if self._backlog:
            self._drain()
        meter = Meter(self._workload.caller)
        records = drive(self._workload, self._dispatcher, load, enough)
        self._backlog = records.answered < len(records.error)
        if records.interrupted:
            return make_run(self._workload, load, [records], {})
        return make_run(self._workload, load, [records], *meter.figures(len(records.error), records.answered))
