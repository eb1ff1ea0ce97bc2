"""`bench`: one load test."""

from __future__ import annotations

import contextlib
import datetime
import inspect
import json
import platform
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._helpers.display import Progress, number
from .._helpers.version import VERSION
from ..client.model import Model, caller_of
from ..engines import frameworks
from ..errors import InputError, WorkbenchError, check_options, positive
from . import cluster
from .counters import Figures, Meter
from .load import Columns, Load, Records, check_concurrency, drive, warm_up
from .run import Run
from .workload import OPTIONS, Workload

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
    """Send requests to a model, and measure their latency and throughput. An interrupt returns the run so far.

    Args:
        model: The model to measure.
        data: The rows to send, as `map` takes them. By default, input is made up.
        concurrency: How many requests to keep in flight, in a closed loop. Default 1.
        rate: Requests a second, in an open loop, in place of `concurrency`.
        poisson: With `rate`, whether requests come due at random. By default they come evenly.
        duration: Seconds for which to send. By default, the run stops once its figures are steady.
        requests: How many requests to send at most. By default, there is no limit.
        batch_size: Rows in each request. Default 1.
        warmup: Seconds of requests that are not measured. Default 0.3.
        max_in_flight: With `rate`, the most requests in flight. Default 256, or two for each local worker.
        shapes: For made-up input, the shape of one row by input name, such as `{"x": [3, 224, 224]}`.
        executor: A Dask client or a process pool whose workers share the load. By default, this process sends it.
        progress: Whether to show a bar. By default, in a terminal or a notebook.
        **options: `pad`, `timeout` (seconds), `outputs`, `parameters` and `priority`, as in `map`.
    """
    endpoint = caller_of(model).endpoint
    try:
        check_options(options, BENCH_OPTIONS)
        positive(
            whole=True, concurrency=concurrency, requests=requests, batch_size=batch_size, max_in_flight=max_in_flight
        )
        positive(rate=rate, duration=duration, warmup=warmup or None)
        if rate and concurrency:
            raise InputError("give concurrency= for a closed loop or rate= for an open one, not both.")
        if not rate and (poisson or max_in_flight):
            raise InputError("poisson= and max_in_flight= go with rate=.")
        check_concurrency(model, concurrency or 1)
        most = max_in_flight or (256 if endpoint.remote else 2 * endpoint.in_flight)
        load = Load(int(most if rate else concurrency or 1), rate and float(rate), poisson, duration, requests)
        workload = Workload(model, data, batch_size, shapes, **options)
        if executor is not None:
            load.duration = duration or (None if requests else SHARED)
            recipe = {"data": workload.data, "batch_size": batch_size, "shapes": shapes, **options}
            shares, figures = cluster.spread(executor, model, recipe, load, warmup, progress)
            return make_run(workload, load, shares, *figures)
        with (
            contextlib.closing(workload.dispatcher()) as dispatcher,
            Progress(model.name, requests, "requests", progress) as bar,
        ):
            if warm_up(workload, dispatcher, load, warmup).interrupted:
                return make_run(workload, load, [Records(interrupted=True)], {})
            meter = Meter(workload.caller)
            records = drive(workload, dispatcher, load, _Watcher(workload, load, bar))
            figures = Figures({})
            try:
                # Before the dispatcher gives its connections back: behind a proxy, they may lead to other replicas.
                if not records.interrupted:
                    figures = meter.figures(len(records.error), records.answered)
            except KeyboardInterrupt:
                records.interrupted = True
        return make_run(workload, load, [records], *figures)
    except WorkbenchError as error:
        raise error.about(f"model {model.name!r}") from None


_NAMED = [name for name, option in inspect.signature(bench).parameters.items() if option.kind is option.KEYWORD_ONLY]
BENCH_OPTIONS = list(dict.fromkeys([*_NAMED, *OPTIONS]))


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
        # Accept a wider interval as the run gets longer.
        close = run.uncertainty() <= min(0.025 * 2 ** (records.elapsed // 3), 0.1)
        return bool(records.elapsed >= LONGEST or failing or run.overloaded or close)


def make_run(
    workload: Workload,
    load: Load,
    shares: Sequence[Records | WorkbenchError],
    server: dict[str, Any],
    server_missing: str = "",
) -> Run:
    """One run from the records of one or more workers. An error stands for a worker that failed or was lost.

    `server` holds Triton's own figures, and `server_missing` says why there are none.
    """
    kept = {worker: share for worker, share in enumerate(shares) if isinstance(share, Records)}
    lost = [share for share in shares if isinstance(share, WorkbenchError)]
    messages = {kind: text for records in kept.values() for kind, text in records.messages.items()}
    kinds = ["", *messages]
    rows_sent = len(np.unique(np.concatenate([records.rows for records in kept.values()])))
    busiest = max(records.cpu / (records.elapsed or 1) for records in kept.values())
    facts = {
        "settings": _settings(workload, load, rows_sent, len(shares)),
        "environment": {
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "workbench": VERSION,
            "python": platform.python_version(),
            "system": f"{platform.system()} {platform.machine()}",
            "cores": frameworks.cores(),
        },
        "input": {
            "source": workload.source,
            "fingerprint": workload.fingerprint,
            "outputs": sorted(workload.call.outputs),
            "parameters": json.loads(workload.call.parameters),
        },
        "server": server,
        "server_missing": server_missing,
        "cache_unknown": bool(server_missing) and workload.cached and workload.repeats,
        "kinds": kinds,
        "messages": messages,
        "client_cpu": busiest if workload.caller.endpoint.remote else 0.0,
        "unsent": sum(records.unsent for records in kept.values()),
        "capped": any(records.capped for records in kept.values()),
        "interrupted": any(records.interrupted for records in kept.values()),
        "lost_workers": len(lost),
        "worker_error": str(lost[0]) if lost else "",
    }
    return Run(_merged(kept, kinds, several_workers=len(shares) > 1), facts)


def _merged(kept: dict[int, Records], kinds: list[str], several_workers: bool) -> Columns:
    """The workers' requests in the order in which they ended, with each error as its place in `kinds`."""
    parts = []
    for worker, records in kept.items():
        part = records.columns()
        part["error"] = np.array([kinds.index(kind) for kind in records.kinds], np.uint8)[part["error"]]
        if several_workers:
            part["worker"] = np.full(len(part["error"]), worker, np.uint16)
        parts.append(part)
    if len(parts) == 1:
        return parts[0]
    parts = [part for part in parts if len(part["error"])] or parts
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    order = np.argsort(columns["start_s"] + columns["latency_ms"] / 1e3)
    return {name: values[order] for name, values in columns.items()}


def _settings(workload: Workload, load: Load, rows_sent: int, workers: int) -> dict[str, Any]:
    endpoint, description = workload.caller.endpoint, workload.caller.description
    return {
        "model": endpoint.name,
        "version": int(endpoint.version) if endpoint.version else None,
        "url": endpoint.url,
        "data": workload.describe(rows_sent),
        "concurrency": None if load.rate else load.concurrency,
        "rate": load.rate,
        "poisson": bool(load.poisson),
        "max_in_flight": load.concurrency,
        "batch_size": workload.size,
        "shapes": workload.shapes,
        "workers": workers,
        "duration": load.duration and float(load.duration),
        "requests": load.requests and int(load.requests),
        "max_batch_size": description.signature.max_batch_size,
        "dynamic_batching": description.dynamic_batching,
        "queue_delay_ms": description.queue_delay_ms,
        "instances": description.instances,
    }
