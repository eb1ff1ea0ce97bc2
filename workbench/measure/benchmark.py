"""`bench`: one load test."""

from __future__ import annotations

import contextlib
import datetime
import inspect
import json
import platform
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .._helpers.display import Progress, number
from .._helpers.files import StrPath
from .._helpers.version import VERSION
from ..client.model import Model, caller_of
from ..client.versions import shown
from ..engines import frameworks
from ..errors import InputError, WorkbenchError, check_options, positive
from . import cluster, replies, slow_rows
from .counters import Figures, Meter
from .load import Columns, Load, Records, check_concurrency, drive, resend_stalled, warm_up
from .resources import Sampler
from .run import Run
from .tracing import Tracing
from .workload import OPTIONS, Workload

_SHORTEST = 1.5  # seconds, for a run that stops by itself
LONGEST = 15.0
LONGEST_UNTIL = 60.0  # while `until` is not true
_AFTER_INTERRUPT = 0.3  # how long the server may take to give its figures then
_SHARED = 5.0  # the default with an executor


def bench(
    model: Model,
    data: object = None,
    *,
    concurrency: int | None = None,
    rate: float | None = None,
    poisson: bool = False,
    duration: float | None = None,
    requests: int | None = None,
    until: Callable[[Run], bool] | None = None,
    batch_size: int = 1,
    warmup: float = 0.3,
    max_in_flight: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    executor: object = None,
    metrics_url: str | None = None,
    trace: bool | StrPath = False,
    progress: bool | None = None,
    **options: Any,
) -> Run:
    """Send requests to a model, and measure their latency and throughput. An interrupt returns the run so far.

    Args:
        model: The model to measure.
        data: The rows to send, as `map` takes them. By default, input is made up.
        concurrency: How many requests to keep in flight, in a closed loop. Default 1.
        rate: Requests a second, in an open loop, in place of `concurrency`. By default, the loop is closed.
        poisson: With `rate`, whether requests come due at random. By default they come evenly.
        duration: Seconds for which to send. By default, the run stops once its figures are steady.
        requests: How many requests to send at most. By default, there is no limit.
        until: A test of the run so far, such as `lambda run: run.reliable(99)`. A run that stops by itself goes on
            until it is true, for up to 60 seconds. By default, there is none.
        batch_size: Rows in each request. Default 1.
        warmup: Seconds of requests that are not measured. Default 0.3.
        max_in_flight: With `rate`, the most requests in flight. Default 256, or two for each local worker.
        shapes: For made-up input, the shape of one row by input name, such as `{"x": [3, 224, 224]}`. By
            default, the model's own.
        executor: A Dask client or a process pool whose workers share the load. By default, this process sends it.
        metrics_url: Triton's Prometheus metrics, such as "http://host:8002/metrics", for `run.resources`. By default,
            those of a server that this process started.
        trace: True to have Triton time each request's stages, for `run.tail()`. For a server on another machine, the
            path at which this one sees its trace file, if it does. Default False.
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
        if until is not None and (not callable(until) or duration or requests or executor is not None):
            raise InputError("until= takes a function of the run, and goes without duration=, requests= and executor=.")
        if trace and executor is not None:
            raise InputError("trace= goes without executor=. Trace a run that this process sends.")
        check_concurrency(model, concurrency or 1)
        most = max_in_flight or (256 if endpoint.remote else 2 * endpoint.in_flight)
        load = Load(int(most if rate else concurrency or 1), rate and float(rate), poisson, duration, requests)
        workload = Workload(model, data, batch_size, shapes, **options)
        sampler = Sampler(model, metrics_url)
        tracing = Tracing(workload, trace) if trace else None
        if executor is not None:
            load.duration = duration or (None if requests else _SHARED)
            recipe = {"data": workload.data, "batch_size": batch_size, "shapes": shapes, **options}
            with sampler:
                shares, figures = cluster.spread(executor, model, recipe, load, warmup, progress)
            for share in shares:
                if isinstance(share, Records) and not workload.made_up:  # the workers had only the sample
                    share.renumber(workload.places)
            return sampler.add_to(make_run(workload, load, shares, *figures))
        with (
            contextlib.closing(workload.dispatcher()) as dispatcher,
            Progress(model.name, requests, "requests", progress) as bar,
        ):
            if warm_up(workload, dispatcher, load, warmup).interrupted:
                return make_run(workload, load, [Records(interrupted=True)], {})
            meter = Meter(workload.caller)
            with tracing.switched_on(dispatcher) if tracing else contextlib.nullcontext(dispatcher) as sender, sampler:
                records = drive(workload, sender, load, _Watcher(workload, load, bar, until))
            figures = Figures({})
            sent_alone: dict[str, object] = {}
            try:
                # Before the dispatcher gives its connections back: behind a proxy, they may lead to other replicas.
                if records.interrupted:
                    meter.timeout = _AFTER_INTERRUPT
                figures = meter.figures(len(records.error) + dispatcher.pending, records.answered)
                resend_stalled(workload, dispatcher, records, load.concurrency)
                if tracing:
                    tracing.measure_cost(dispatcher, load, records)
                sent_alone = slow_rows.check(workload, dispatcher, records, traced=bool(tracing))
            except KeyboardInterrupt:
                records.interrupted = True
        if tracing:
            tracing.collect(records)
        run = make_run(workload, load, [records], *figures)
        run.facts |= sent_alone
        if tracing:
            run.columns |= tracing.columns
            run.facts["trace"] = tracing.facts
        return sampler.add_to(run)
    except WorkbenchError as error:
        raise error.about(f"model {model.name!r}") from None


_NAMED = [name for name, option in inspect.signature(bench).parameters.items() if option.kind is option.KEYWORD_ONLY]
BENCH_OPTIONS = list(dict.fromkeys([*_NAMED, *OPTIONS]))


class _Watcher:
    """Shows live figures and, if the load has no end of its own, says when they are steady."""

    def __init__(self, workload: Workload, load: Load, bar: Progress, until: Callable[[Run], bool] | None) -> None:
        self._workload = workload
        self._load = load
        self._bar = bar
        self._until = until
        self._next_look = _SHORTEST

    def __call__(self, records: Records) -> bool:
        recent = sorted(records.latency[-101:]) or [float("nan")]
        self._bar.update(len(records.error), f"p50 {number(recent[len(recent) // 2])} ms")
        if self._load.duration or self._load.requests or records.elapsed < self._next_look:
            return False
        self._next_look = min(records.elapsed * 1.15, LONGEST_UNTIL)
        records.rows = self._workload.rows_in(records.first_request, len(records.error))
        run = make_run(self._workload, self._load, [records], {})
        later_half = run.columns["error"][len(run) // 2 :]
        if (len(run) and later_half.all()) or run.overloaded or records.elapsed >= LONGEST_UNTIL:
            return True
        # Accept a wider interval as the run gets longer.
        precise = run.uncertainty() <= min(0.025 * 2 ** (records.elapsed // 3), 0.1)
        if records.elapsed < LONGEST and (run.too_few_rows or not precise):
            return False
        return self._until is None or bool(self._until(run))


def make_run(
    workload: Workload,
    load: Load,
    shares: Sequence[Records | WorkbenchError],
    server: Mapping[str, object],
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
    versions = sorted({version for records in kept.values() for version in records.versions if version})
    if len(versions) > 1:
        server, server_missing = {}, "several versions answered, after a reload or from several replicas"
    busiest = max(records.cpu / (records.elapsed or 1) for records in kept.values())
    facts = {
        "settings": _settings(workload, load, rows_sent, len(shares), versions),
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
            "rows_sent": rows_sent,
            "fair_rows": workload.fair_rows,
            "outputs": sorted(workload.call.outputs),
            "parameters": json.loads(workload.call.parameters),
        },
        "versions": versions,
        "slowest_resent_ms": max(records.slowest_resent_ms for records in kept.values()),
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
    columns, reply_ms = _merged(kept, kinds, several_workers=len(shares) > 1)
    sizes = {} if workload.made_up else workload.input_bytes
    if len(set(sizes.values())) > 1:
        rows, which = np.unique(columns["row"], return_inverse=True)
        columns["input_bytes"] = np.array([sizes[row] for row in rows.tolist()], np.uint32)[which]
    return Run(columns, facts, reply_ms)


def _merged(kept: dict[int, Records], kinds: list[str], several_workers: bool) -> tuple[Columns, np.ndarray]:
    """The workers' requests in the order in which they ended, with each error as its place in `kinds`.

    With them come the times of their replies, if they are streams.
    """
    reply_ms = np.concatenate([records.reply_times() for records in kept.values()])
    parts = []
    for worker, records in kept.items():
        part = records.columns()
        part["error"] = np.array([kinds.index(kind) for kind in records.kinds], np.uint8)[part["error"]]
        if several_workers:
            part["worker"] = np.full(len(part["error"]), worker, np.uint16)
        parts.append(part)
    if len(parts) == 1:
        return parts[0], reply_ms
    parts = [part for part in parts if len(part["error"])] or parts
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    order = np.argsort(columns["start_s"] + columns["latency_ms"] / 1e3)
    if "replies" in columns:
        reply_ms = replies.reordered(reply_ms, columns["replies"], order)
    return {name: values[order] for name, values in columns.items()}, reply_ms


def _settings(workload: Workload, load: Load, rows_sent: int, workers: int, versions: list[str]) -> dict[str, object]:
    endpoint = workload.caller.endpoint
    description = workload.caller.description
    version = versions[0] if len(versions) == 1 else endpoint.version
    settings: dict[str, object] = {
        "model": endpoint.name,
        "version": shown(version),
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
    }
    if description.fallback:  # how the server runs the model is not known
        return settings
    return settings | {
        "max_batch_size": description.signature.max_batch_size,
        "dynamic_batching": description.dynamic_batching,
        "queue_delay_ms": description.queue_delay_ms,
        "instances": description.instances,
    }
