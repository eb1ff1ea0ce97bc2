"""One load, shared among the workers of a Dask cluster or a process pool."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import time
from typing import Any

from .. import executors
from ..display import Progress
from ..errors import UnavailableError, WorkbenchError
from ..model import Model
from . import counters
from .load import Load, Records, drive, warm_up
from .workload import Workload

_LATE = 0.25  # seconds; a share that starts later, as one that Dask runs again does, would measure something else


def _portion(total: int, count: int, index: int) -> int:
    return total // count + (index < total % count)


def spread(
    executor: Any, model: Model, recipe: dict[str, Any], load: Load, warmup: float, progress: bool | None
) -> tuple[list[Records | None], dict[str, Any]]:
    """Each worker's records, None for one that was lost, and the server's figures. Clocks must agree, as NTP's do."""
    workers = executors.workers(executor)[: min(load.concurrency, load.requests or load.concurrency)]
    count, packed = len(workers), pickle.dumps((model, recipe))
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

    def everywhere(start: float | None, limit: float) -> tuple[list[Any], bool]:
        futures = [
            executors.submit(executor, _share, packed, share, warmup, start, worker=worker)
            for worker, share in zip(workers, loads, strict=True)
        ]
        deadline, interrupted = time.monotonic() + limit, False
        try:
            with Progress(model.name, count, "workers", progress) as bar:
                while (waiting := [f for f in futures if not f.done()]) and time.monotonic() < deadline:
                    executors.finished(waiting, 0.1)
                    bar.update(count - len(waiting))
        except KeyboardInterrupt:
            interrupted = True
        return [executors.outcome(future) if future.done() else future.cancel() for future in futures], interrupted

    timeout = recipe.get("timeout") or model.transport.timeout
    began = time.time()
    rehearsal, interrupted = everywhere(None, timeout + 60)  # imports, connects and warms up
    set_up = [seconds for seconds in rehearsal if isinstance(seconds, float)]
    if interrupted:
        return [Records(interrupted=True)], {}
    if not set_up:
        failures = [outcome for outcome in rehearsal if isinstance(outcome, WorkbenchError)]
        raise failures[0] if failures else UnavailableError(f"no worker was ready after {time.time() - began:.0f} s.")
    before = counters.snapshot(model)
    limit = 3 * load.duration + 2 * timeout + 60 if load.duration else (load.requests or 1) * timeout + 60
    outcomes, interrupted = everywhere(time.time() + 0.5 + 2 * max(set_up) + len(packed) * count / 5e7, limit)
    shares = [outcome if isinstance(outcome, Records) else None for outcome in outcomes]
    if interrupted:
        return [share or Records(interrupted=True) for share in shares], {}
    if None in shares:
        return shares, {}
    return shares, counters.between(
        model, before, counters.snapshot(model), sum(len(share.error) for share in shares if share)
    )


def _share(packed: bytes, load: Load, warmup: float, start: float | None) -> Records | float | None:
    """With no `start`, rehearse, and return how many seconds it took to get ready."""
    began = time.time()
    model, recipe = pickle.loads(packed)
    with contextlib.closing(model.transport):
        workload = Workload(model, **recipe)
        with contextlib.closing(workload.flight()) as flight:
            if start is None:
                ready = time.time() - began
                warm_up(workload, flight, load, warmup)
                return ready
            if time.time() > start + _LATE:
                return None
            time.sleep(max(start - time.time(), 0))
            return drive(workload, flight, load)
