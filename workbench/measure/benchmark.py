"""`bench`: one load test."""

from __future__ import annotations

import contextlib
import datetime
import platform
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import __version__, runtimes
from ..display import Progress, number
from ..errors import InputError, WorkbenchError, positive
from ..model import Model
from . import cluster, counters
from .load import Load, Records, drive, warm_up
from .run import Run
from .workload import Workload

SHORTEST, LONGEST, SHARED = 1.5, 15.0, 5.0  # seconds: the bounds of a run that stops by itself, and a cluster's default


def bench(
    model: Model,
    data: Any = None,
    *,
    concurrency: int | None = None,
    rate: float | None = None,
    poisson: bool = False,
    duration: float | None = None,
    requests: int | None = None,
    batch_size: int = 1,
    warmup: float = 0.3,
    max_in_flight: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    executor: Any = None,
    progress: bool | None = None,
    **options: Any,
) -> Run:
    """Load a model, with `concurrency` requests always in flight (default 1) or at `rate` requests a second.

    `data` is what `map` takes; without it, input is made up, with `shapes` for any open axes. The run stops once
    its figures are steady, unless `duration` (seconds) or `requests` says when. An interrupt returns the part that
    was done. Other options are for each request: `pad`, `timeout`, `outputs`, `parameters`, `priority`.
    """
    if not isinstance(model, Model):
        raise InputError(f"expected a Model, such as client['lenet'], got {type(model).__name__}.")
    try:
        positive(
            whole=True, concurrency=concurrency, requests=requests, batch_size=batch_size, max_in_flight=max_in_flight
        )
        positive(rate=rate, duration=duration, warmup=warmup or None)
        if rate and concurrency:
            raise InputError("give concurrency= for a closed loop or rate= for an open one, not both.")
        if not rate and (poisson or max_in_flight):
            raise InputError("poisson= and max_in_flight= go with rate=.")
        most = max_in_flight or (256 if model.transport.remote else 2 * model.transport.in_flight)
        load = Load(int(most if rate else concurrency or 1), rate and float(rate), poisson, duration, requests)
        workload = Workload(model, data, batch_size, shapes, **options)
        if executor is not None:
            load.duration = duration or (None if requests else SHARED)
            recipe = {"data": workload.data, "batch_size": batch_size, **options}
            records, server = cluster.spread(executor, model, recipe, load, warmup, progress)
            return make_run(workload, load, records, server)
        with (
            contextlib.closing(workload.flight()) as flight,
            Progress(model.name, requests, "requests", progress) as bar,
        ):
            if warm_up(workload, flight, load, warmup).interrupted:
                return make_run(workload, load, [Records(interrupted=True)], {})
            before = counters.snapshot(model)
            own = drive(workload, flight, load, _Watcher(workload, load, bar))
        after = {} if own.interrupted else counters.snapshot(model)
        return make_run(workload, load, [own], counters.between(model, before, after, len(own.error)))
    except WorkbenchError as error:
        raise error.about(f"model {model.name!r}") from None


class _Watcher:
    """Shows live figures and, if the load has no end of its own, says when they are steady."""

    def __init__(self, workload: Workload, load: Load, bar: Progress) -> None:
        self._workload, self._load, self._bar = workload, load, bar
        self._next = SHORTEST

    def __call__(self, records: Records) -> bool:
        recent = sorted(records.latency[-101:]) or [float("nan")]
        self._bar.update(len(records.error), f"p50 {number(recent[len(recent) // 2])} ms")
        if self._load.duration or self._load.requests or records.elapsed < self._next:
            return False
        self._next = records.elapsed * 1.15
        run = make_run(self._workload, self._load, [records], {})
        failing = len(run) > 0 and run.columns["error"][-max(len(run) // 2, 1) :].all()
        close = run.uncertainty() <= min(0.025 * 2 ** (records.elapsed // 3), 0.1)  # patience wears thin
        return bool(records.elapsed >= LONGEST or failing or run.overloaded or close)


def make_run(workload: Workload, load: Load, shares: Sequence[Records | None], server: dict[str, Any]) -> Run:
    """One run from the records of one or more workers; None stands for a worker that was lost."""
    model, config = workload.model, workload.model.signature.config
    kept = {worker: records for worker, records in enumerate(shares) if records is not None} or {0: Records()}
    messages = {kind: text for records in kept.values() for kind, text in records.messages.items()}
    kinds, parts = ["", *messages], []
    for worker, records in kept.items():
        part = records.columns()
        part["error"] = np.array([kinds.index(kind) for kind in records.kinds], np.uint8)[part["error"]]
        parts.append(part | ({"worker": np.full(len(part["error"]), worker, np.uint16)} if len(shares) > 1 else {}))
    columns = parts[0]
    if len(parts) > 1:
        parts = [part for part in parts if len(part["error"])] or parts
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        order = np.argsort(columns["start_s"] + columns["latency_ms"] / 1e3)
        columns = {name: values[order] for name, values in columns.items()}
    settings = {
        **{"model": model.name, "version": model.version, "url": model.transport.url, "data": workload.description},
        **{"concurrency": None if load.rate else load.concurrency, "rate": load.rate, "poisson": bool(load.poisson)},
        **{
            "max_in_flight": load.concurrency,
            "batch_size": int(workload.size),
            "shapes": workload.shapes,
            "workers": len(shares),
        },
        **{"duration": load.duration and float(load.duration), "requests": load.requests and int(load.requests)},
        "max_batch_size": model.signature.max_batch_size,
        "dynamic_batching": "dynamic_batching" in config,
        "queue_delay_ms": int(config.get("dynamic_batching", {}).get("max_queue_delay_microseconds", 0)) / 1000,
        "instances": sum(group.get("count", 1) for group in config.get("instance_group", ())),
    }
    facts = {
        "settings": settings,
        "environment": {
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            **{"workbench": __version__, "python": platform.python_version()},
            **{"system": f"{platform.system()} {platform.machine()}", "cores": runtimes.cores()},
        },
        **{"server": server, "kinds": kinds, "messages": messages},
        "client_cpu": max(records.cpu / (records.elapsed or 1) for records in kept.values()) * model.transport.remote,
        "unsent": sum(records.unsent for records in kept.values()),
        "capped": any(records.capped for records in kept.values()),
        "interrupted": any(records.interrupted for records in kept.values()),
        "lost_workers": sum(records is None for records in shares),
    }
    return Run(columns, facts)
