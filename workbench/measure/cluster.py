"""One load, shared among the workers of a Dask cluster or a process pool."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import time
from typing import Any

from .._helpers.display import Progress
from ..client.executors import Tasks
from ..client.model import Model, caller_of
from ..errors import UnavailableError, WorkbenchError
from .counters import Figures, Meter
from .load import Load, Records, drive, resend_stalled, warm_up
from .workload import Workload

_LATE = 0.25  # seconds; a share that starts later, as one that Dask runs again does, would measure something else


def _portion(total: int, count: int, index: int) -> int:
    return total // count + (1 if index < total % count else 0)


def spread(
    executor: object, model: Model, recipe: dict[str, Any], load: Load, warmup: float, progress: bool | None
) -> tuple[list[Records | WorkbenchError], Figures]:
    """Each worker's records or why it has none, and the server's figures. Clocks must agree, as NTP's do."""
    caller = caller_of(model)
    tasks = Tasks(executor, _share)
    workers = tasks.workers[: min(load.concurrency, load.requests or load.concurrency)]
    count = len(workers)
    packed = pickle.dumps((model, recipe))
    loads = [
        dataclasses.replace(
            load,
            concurrency=_portion(load.concurrency, count, index),
            requests=load.requests and _portion(load.requests, count, index),
            rate=load.rate and load.rate / count,
            phase=index / count,
            seed=index,
        )
        for index in range(count)
    ]

    def everywhere(start: float | None, limit: float) -> tuple[list[Records | float | WorkbenchError], bool]:
        """Each worker's outcome, and whether an interrupt ended the wait for them."""
        outcomes: dict[int, Records | float | WorkbenchError] = {}
        deadline = time.monotonic() + limit
        interrupted = False
        with contextlib.closing(tasks):
            numbers = [
                tasks.submit(packed, share, warmup, start, worker=worker)
                for worker, share in zip(workers, loads, strict=True)
            ]
            try:
                with Progress(model.name, count, "workers", progress) as bar:
                    while tasks.pending and time.monotonic() < deadline:
                        outcomes |= tasks.wait(0.1)
                        bar.update(len(outcomes))
            except KeyboardInterrupt:
                interrupted = True
        late = UnavailableError(f"a worker had not finished after {limit:.0f} s.")
        return [outcomes.get(number, late) for number in numbers], interrupted

    timeout = caller.timeout(recipe.get("timeout"))
    rehearsal, interrupted = everywhere(None, timeout + 60)  # imports, connects and warms up
    set_up = [seconds for seconds in rehearsal if isinstance(seconds, float)]
    if interrupted:
        return [Records(interrupted=True)], Figures({})
    if not set_up:
        raise next(outcome for outcome in rehearsal if isinstance(outcome, WorkbenchError))
    meter = Meter(caller)
    limit = 3 * load.duration + 2 * timeout + 60 if load.duration else (load.requests or 1) * timeout + 60
    transfer = len(packed) * count / 5e7  # seconds, at 50 MB/s
    outcomes, interrupted = everywhere(time.time() + 0.5 + 2 * max(set_up) + transfer, limit)
    shares = [outcome for outcome in outcomes if not isinstance(outcome, float)]
    if interrupted:
        return [share if isinstance(share, Records) else Records(interrupted=True) for share in shares], Figures({})
    kept = [share for share in shares if isinstance(share, Records)]
    if not kept:
        raise next(share for share in shares if isinstance(share, WorkbenchError))
    if len(kept) < count:
        return shares, Figures({}, "they would count the requests of the lost workers")
    sent = sum(len(share.error) + share.resent for share in kept)
    return shares, meter.figures(sent, sum(share.answered for share in kept))


def _share(packed: bytes, load: Load, warmup: float, start: float | None) -> Records | float:
    """With no `start`, rehearse, and return how many seconds it took to get ready."""
    began = time.time()
    model, recipe = pickle.loads(packed)
    with contextlib.closing(caller_of(model).endpoint):
        workload = Workload(model, **recipe)
        workload.rewind(int(load.phase * workload.period))  # each worker begins with rows of its own
        with contextlib.closing(workload.dispatcher()) as dispatcher:
            if start is None:
                ready = time.time() - began
                warm_up(workload, dispatcher, load, warmup)
                return ready
            late = time.time() - start
            if late > _LATE:
                raise UnavailableError(f"a worker was ready {late:.1f} s late. Is it busy, or is its clock wrong?")
            time.sleep(max(start - time.time(), 0))
            records = drive(workload, dispatcher, load)
            resend_stalled(workload, dispatcher, records, load.concurrency)
            return records
