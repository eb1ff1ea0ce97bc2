"""`Model.map`: batches out, several at a time, and rows back in order."""

from __future__ import annotations

import contextlib
import threading
import time
import warnings
import weakref
from collections.abc import Collection, Generator, Mapping, Sequence
from typing import Any

import numpy as np

from .._helpers.display import Progress
from ..errors import InputError, Interrupted, ModelChanged, WorkbenchError, WorkbenchWarning, positive, unknown
from ..tensors.signature import Signature
from ..wire.seam import Arrays
from . import batch_trial, shards
from .answers import Answers
from .batch import Batch
from .caller import Caller
from .reloads import ReloadWatch
from .result import Result
from .result.frames import Layout
from .rows import REQUEST_BYTES, Rows
from .sender import Job, Sender

OPTIONS = ("batch_size", "pad", "trim", "concurrency", "retries", "executor", "progress")

Trim = str | Sequence[str] | Mapping[str, str] | None


class Partials:
    """The finished rows of each thread's last `map`, if it failed. They stay behind when a model is pickled."""

    def __init__(self) -> None:
        self._by_thread: weakref.WeakKeyDictionary[threading.Thread, Result | None] = weakref.WeakKeyDictionary()
        self._latest: Result | None = None

    def get(self) -> Result | None:
        return self._by_thread.get(threading.current_thread(), self._latest)

    def set(self, result: Result | None) -> None:
        thread = threading.current_thread()
        if result is not None or self._by_thread.get(thread) is self._latest:
            self._latest = result
        self._by_thread[thread] = result

    def __reduce__(self) -> tuple[type[Partials], tuple[()]]:
        return Partials, ()


def run(
    caller: Caller, data: Sequence[Any], named: Mapping[str, Any], options: Mapping[str, Any], partials: Partials
) -> Result:
    """`data` and `named` are the inputs by place and by keyword, and `options` those that the user gave."""
    caller.require_fitting(caller.plain)
    rows = Rows(caller.signature, data, options.get("pad"), keywords=named)
    partials.set(None)
    job = _job(caller, rows, options)
    answers = Answers(rows.count)
    started = time.perf_counter()

    def result(outputs: dict[str, np.ndarray]) -> Result:
        latency_ms = (time.perf_counter() - started) * 1e3
        datatypes = rows.signature.output_datatypes
        layout = Layout(rows.count, rows.index, bool(job.call.top_k))
        version = answers.version or ""
        return Result(outputs, caller.name, latency_ms, version=version, datatypes=datatypes, layout=layout)

    executor = options.get("executor")
    work = Sender(job, rows, answers).run() if executor is None else shards.spread(job, rows, answers, executor)
    try:
        bar = Progress(caller.name, rows.count, "rows", options.get("progress"))
        _finish(work, _watch(job, rows, answers), answers, bar)
    except BaseException as cause:
        partial = result({name: array[answers.done] for name, array in answers.outputs.items()})
        partial.rows = np.flatnonzero(answers.done)
        partials.set(partial)
        kept = f"{len(partial.rows)} of {rows.count} rows are finished, in model.partial."
        if isinstance(cause, KeyboardInterrupt):
            interrupted = Interrupted(kept)
            interrupted.partial = partial
            raise interrupted from None
        if isinstance(cause, WorkbenchError):
            cause.partial = partial
            if len(partial.rows):
                cause.args = (f"{str(cause).rstrip('.')}. {kept}",)
        raise
    if job.cut and ("batch_size" in options or not rows.signature.unknown_limit):
        warnings.warn(
            f"model {caller.name!r} refused larger batches, so map went on with {job.size} row(s) in each. "
            f"To begin with that, pass batch_size={job.size}. The refusal: {job.refusal}",
            WorkbenchWarning,
            stacklevel=3,
        )
    return result(answers.outputs)


def _job(caller: Caller, rows: Rows, options: Mapping[str, Any]) -> Job:
    concurrency = options.get("concurrency", caller.endpoint.in_flight)
    retries = options.get("retries", 5)
    positive(whole=True, concurrency=concurrency, retries=retries or None)
    if options.get("trim") and "pad" not in options:
        raise InputError("trim= cuts padding off again, so it needs pad=.")
    job = Job(
        caller,
        caller.call(options),
        size=rows.batch_size(options.get("batch_size"), caller.endpoint.batch_rows),
        most_bytes=None if "batch_size" in options else REQUEST_BYTES,
        trim=_trims(caller.signature, options.get("trim"), rows.pad),
        concurrency=concurrency,
        retries=retries,
        timeout=caller.timeout(options.get("timeout")),
    )
    if rows.signature.unknown_limit and "batch_size" not in options:
        few = rows.count <= batch_trial.FEW_ROWS
        job.size = 1 if few else batch_trial.find_sizes(caller, job.call, rows, job.timeout).safe
    return job


def _trims(signature: Signature, trim: Trim, padded: Collection[str]) -> dict[str, str | None]:
    """For each output to cut, the padded input whose lengths it follows, if the user has named one."""
    if not isinstance(trim, Mapping):
        return dict.fromkeys(signature.choose(trim))
    for name in trim.values():
        if name not in padded:
            raise unknown("padded input", name, padded).about("trim=")
    return {name: trim[name] for name in signature.choose(list(trim))}


def _watch(job: Job, rows: Rows, answers: Answers) -> ReloadWatch | None:
    """None where the model cannot change between two rows."""
    caller = job.caller

    def send_again(batch: Batch) -> Arrays:
        raw = caller.send(caller.prepare_batch(job.call, rows, batch), job.timeout)
        return caller.decode(raw, job.call, None).outputs

    fallback = caller.description.fallback
    if fallback and fallback.triton is False:  # it has no counters to watch
        return None
    management = caller.endpoint.management
    return ReloadWatch(caller, management, answers, send_again) if management and rows.count > 1 else None


def _finish(work: Generator[None, None, None], watch: ReloadWatch | None, answers: Answers, bar: Progress) -> None:
    """Run the work to its end. It yields often, so that the bar can move and the watch can look."""
    try:
        with bar, contextlib.closing(work):
            for _ in work:
                bar.update(answers.finished)
                if watch:
                    watch.check()
    except WorkbenchError:
        if watch:
            with contextlib.suppress(ModelChanged):  # it has taken back the rows in doubt
                watch.check(now=True)
        raise
    in_one_reply = any(len(batch) == answers.finished for batch, _ in answers.witnesses.kept)
    if watch and not in_one_reply:
        watch.check(now=True)
