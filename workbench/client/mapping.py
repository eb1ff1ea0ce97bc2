"""`Model.map`: batches out, several at a time, and rows back in order."""

from __future__ import annotations

import contextlib
import threading
import time
import warnings
import weakref
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import numpy as np

from .._helpers.display import Progress
from ..errors import InputError, Interrupted, ModelChanged, WorkbenchError, WorkbenchWarning, positive
from . import shards
from .answers import Answers
from .caller import Caller
from .result import Result
from .rows import REQUEST_BYTES, Rows
from .sender import Job, Sender
from .versions import StepWatch

OPTIONS = ("batch_size", "pad", "trim", "concurrency", "retries", "executor", "progress")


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
    job, answers, started = _job(caller, rows, options), Answers(rows.count), time.perf_counter()

    def result(outputs: dict[str, np.ndarray]) -> Result:
        latency_ms, datatypes = (time.perf_counter() - started) * 1e3, rows.signature.output_datatypes
        return Result(outputs, caller.name, latency_ms, version=answers.version or "", datatypes=datatypes)

    partials.set(None)
    executor = options.get("executor")
    work = Sender(job, rows, answers).run() if executor is None else shards.spread(job, rows, answers, executor)
    try:
        _finish(work, caller, answers, options.get("progress"))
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
    if job.cut:
        warnings.warn(
            f"model {caller.name!r} refused larger batches, so map went on with {job.size} row(s) in each. "
            f"To begin with that, pass batch_size={job.size}. The refusal: {job.refusal}",
            WorkbenchWarning,
            stacklevel=3,
        )
    return result(answers.outputs)


def _job(caller: Caller, rows: Rows, options: Mapping[str, Any]) -> Job:
    concurrency, retries = options.get("concurrency", caller.endpoint.in_flight), options.get("retries", 5)
    positive(whole=True, concurrency=concurrency, retries=retries or None)
    if options.get("trim") and "pad" not in options:
        raise InputError("trim= cuts padding off again, so it needs pad=.")
    return Job(
        caller,
        caller.call(options),
        size=rows.batch_size(options.get("batch_size"), caller.endpoint.batch_rows),
        most_bytes=None if "batch_size" in options else REQUEST_BYTES,
        trim=caller.signature.choose(options.get("trim")),
        concurrency=concurrency,
        retries=retries,
        timeout=caller.timeout(options.get("timeout")),
    )


def _finish(work: Generator[None, None, None], caller: Caller, answers: Answers, progress: bool | None) -> None:
    """Run the work to its end. It yields often, so that the bar can move and the steps' versions be looked at."""
    steps = StepWatch(caller, answers)
    try:
        with Progress(caller.name, len(answers.done), "rows", progress) as bar, contextlib.closing(work):
            for _ in work:
                bar.update(answers.finished)
                steps.check()
    except WorkbenchError:
        with contextlib.suppress(ModelChanged):  # it has taken back the rows in doubt
            steps.check(now=True)
        raise
    steps.check(now=True)
