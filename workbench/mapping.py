"""`Model.map`: batches out, several at a time, and rows back in order."""

from __future__ import annotations

import contextlib
import math
import pickle
import time
import warnings
from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np

from . import executors, versions
from .answers import Answers
from .display import Progress
from .errors import DeadlineError, Interrupted, ModelChanged, WorkbenchError, WorkbenchWarning
from .result import Result
from .rows import Rows
from .sender import Job, Sender

_SHARD_BYTES = 2**23


def run(job: Job, rows: Rows, executor: Any, progress: bool | None) -> Result:
    model, answers, started = job.model, Answers(rows.count), time.perf_counter()

    def result(outputs: dict[str, np.ndarray]) -> Result:
        latency_ms, datatypes = (time.perf_counter() - started) * 1e3, rows.signature.output_datatypes
        return Result(outputs, model.name, latency_ms, version=answers.version or "", datatypes=datatypes)

    model.partial = None
    work = Sender(job, rows, answers).run() if executor is None else _spread(job, rows, answers, executor)
    steps = None
    try:
        steps = versions.StepWatch(model, answers) if rows.count > 1 else None
        with Progress(model.name, rows.count, "rows", progress) as bar, contextlib.closing(work):
            for _ in work:
                bar.update(answers.finished)
                if steps:
                    steps.check()
        if steps:
            steps.check(now=True)
    except BaseException as cause:
        if steps and isinstance(cause, WorkbenchError):
            with contextlib.suppress(ModelChanged):  # it has taken back the rows in doubt
                steps.check(now=True)
        partial = result({name: array[answers.done] for name, array in answers.outputs.items()})
        partial.rows = np.flatnonzero(answers.done)
        model.partial = partial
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
            f"model {model.name!r} refused larger batches, so map went on with {job.size} row(s) in each. "
            f"To begin with that, pass batch_size={job.size}. The refusal: {job.refusal}",
            WorkbenchWarning,
            stacklevel=3,
        )
    return result(answers.outputs)


class _Shard(NamedTuple):
    """What a worker sends back for its stretch of rows."""

    rows: np.ndarray
    outputs: dict[str, Any]
    version: str | None
    size: int
    refusal: str
    failure: WorkbenchError | None


def _spread(job: Job, rows: Rows, answers: Answers, executor: Any) -> Generator[None, None, None]:
    """Hand out stretches of rows. Dask runs a lost worker's shard again, and each shard is stored once."""
    count = len(executors.workers(executor))
    most_rows = min(math.ceil(rows.count / (4 * count) / job.size) * job.size, 2**16)
    spans = (span for span, _ in rows.spans(most_rows, _SHARD_BYTES))
    futures: list[Any] = []
    failure, patience = None, 0.0
    heard = time.monotonic()
    try:
        while True:
            while not failure and len(futures) < 2 * count and (span := next(spans, None)):
                patience = max(patience, job.timeout * (math.ceil((span.stop - span.start) / job.size) + 2))
                packed = pickle.dumps((job, rows.part(span), rows.pad, span.start))
                futures.append(executors.submit(executor, _run_shard, packed))
            if not futures:
                break
            for future in executors.finished(futures, 0.1):
                futures.remove(future)
                heard, outcome = time.monotonic(), executors.outcome(future)
                error = outcome if isinstance(outcome, WorkbenchError) else _merge(job, answers, outcome)
                failure = failure or error
            if time.monotonic() > heard + patience:
                raise DeadlineError(f"no worker has finished its rows in {patience:g} s.")
            yield
    finally:
        for future in futures:
            future.cancel()
    if failure:
        raise failure


def _merge(job: Job, answers: Answers, shard: _Shard) -> WorkbenchError | None:
    if shard.size < job.size:
        job.size, job.refusal, job.cut = shard.size, shard.refusal, True
    if len(shard.rows):
        if answers.version not in (None, shard.version):
            return versions.replaced(answers.version, shard.version)
        answers.put(shard.rows, shard.outputs)
        answers.version = shard.version
    return shard.failure


def _run_shard(packed: bytes) -> _Shard:
    job, part, pad, first = pickle.loads(packed)
    failure = None
    with contextlib.closing(job.model.transport):
        rows = Rows(job.model.signature, [part], pad, first)
        answers = Answers(rows.count, first)
        try:
            for _ in Sender(job, rows, answers).run():
                pass
        except WorkbenchError as error:
            failure = error
    return _Shard(*answers.finished_rows(), answers.version, job.size, job.refusal, failure)
