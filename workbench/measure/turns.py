"""The latency of several models that take turns at the same requests, so that drift hits all alike."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Sequence

import numpy as np

from .._helpers.display import Progress
from ..errors import ModelError
from ..wire.seam import Dispatcher
from .benchmark import make_run
from .counters import Figures, Meter
from .load import Load, Records, drive, warm_up
from .rounds import burst_size
from .run import Run
from .workload import Workload

_WARM_UP = 0.2  # seconds
_FEWEST_ROUNDS = 2


def take_turns(workloads: Sequence[Workload], concurrency: int, seconds: float, bar: Progress) -> list[Run]:
    """A run for each workload, of whole rounds. Its clock stands still while the others have their turns."""
    bursts: list[list[Records]] = [[] for _ in workloads]
    with contextlib.ExitStack() as stack:
        dispatchers = [stack.enter_context(contextlib.closing(workload.dispatcher())) for workload in workloads]
        slowest = math.inf
        for workload, dispatcher in zip(workloads, dispatchers, strict=True):
            warm = _sound(workload, warm_up(workload, dispatcher, Load(concurrency), min(_WARM_UP, seconds / 10)))
            slowest = min(slowest, len(warm.error) / warm.elapsed)
        count = burst_size(slowest, concurrency, seconds)
        meters = [Meter(workload.caller) if workload.cached else None for workload in workloads]
        deadline = time.monotonic() + seconds
        rounds = 0
        while rounds < _FEWEST_ROUNDS or time.monotonic() < deadline:
            for side in np.roll(range(len(workloads)), rounds):
                bursts[side].append(_turn(workloads[side], dispatchers[side], concurrency, rounds * count, count))
            rounds += 1
            bar.update(rounds)
        figures = [meter.figures(rounds * count, rounds * count) if meter else Figures({}) for meter in meters]
    return [
        make_run(workload, Load(concurrency), _end_to_end(turns), *server)
        for workload, turns, server in zip(workloads, bursts, figures, strict=True)
    ]


def _turn(workload: Workload, dispatcher: Dispatcher[object], concurrency: int, first: int, count: int) -> Records:
    workload.rewind(first)
    return _sound(workload, drive(workload, dispatcher, Load(concurrency, requests=count)))


def _sound(workload: Workload, records: Records) -> Records:
    if records.interrupted:
        raise KeyboardInterrupt
    if records.messages:
        message = next(iter(records.messages.values()))
        raise ModelError(f"model {workload.caller.name!r}: a request failed while it was timed: {message}")
    return records


def _end_to_end(turns: list[Records]) -> list[Records]:
    """Shift each turn to start when the one before it ended."""
    clock = 0.0
    for records in turns:
        starts = np.asarray(records.start)  # a view
        starts += clock
        clock += records.elapsed
    return turns
