"""`map` on an executor: each worker sends a stretch of the rows."""

from __future__ import annotations

import contextlib
import itertools
import math
import pickle
import time
from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from ..errors import DeadlineError, WorkbenchError
from ..tensors.values import Column
from ..wire.seam import Arrays
from . import versions
from .answers import Answers
from .batch import Batch
from .executors import Tasks
from .rows import Rows
from .sender import Job, Sender

_MOST_ROWS, _MOST_BYTES = 2**16, 2**23


class _Shard(NamedTuple):
    """What a worker sends back for its stretch of rows."""

    rows: np.ndarray
    outputs: dict[str, Column]
    version: str | None
    witnesses: list[tuple[Batch, Arrays]]
    size: int
    refusal: str
    failure: WorkbenchError | None


def spread(job: Job, rows: Rows, answers: Answers, executor: object) -> Generator[None, None, None]:
    """Dask runs a lost worker's shard again, and each shard is stored once."""
    with contextlib.closing(Tasks(executor, _run_shard)) as tasks:
        workers = len(tasks.workers)
        most_rows = min(math.ceil(rows.count / (4 * workers) / job.size) * job.size, _MOST_ROWS)
        spans = (span for span, _ in rows.spans(most_rows, _MOST_BYTES))
        failure = None
        longest_wait = 0.0
        heard = time.monotonic()
        while True:
            room = 0 if failure else 2 * workers - tasks.pending
            for span in itertools.islice(spans, room):
                batches = math.ceil((span.stop - span.start) / job.size)
                longest_wait = max(longest_wait, job.timeout * (batches + 2))
                tasks.submit(pickle.dumps((job, rows.part(span), rows.pad, span.start)))
            if not tasks.pending:
                break
            for outcome in tasks.wait(0.1).values():
                heard = time.monotonic()
                error = outcome if isinstance(outcome, WorkbenchError) else _merge(job, answers, outcome)
                failure = failure or error
            if time.monotonic() > heard + longest_wait:
                raise DeadlineError(f"no worker has finished its rows in {longest_wait:g} s.")
            yield
    if failure:
        raise failure


def _merge(job: Job, answers: Answers, shard: _Shard) -> WorkbenchError | None:
    if shard.size < job.size:
        job.size = shard.size
        job.refusal = shard.refusal
        job.cut = True
    if len(shard.rows):
        if answers.version not in (None, shard.version):
            return versions.replaced(answers.version, shard.version)
        answers.put(shard.rows, shard.outputs)
        answers.version = shard.version
        for batch, outputs in shard.witnesses:
            answers.witnesses.consider(batch, outputs)
    return shard.failure


def _run_shard(packed: bytes) -> _Shard:
    job, part, pad, first = pickle.loads(packed)
    failure = None
    with contextlib.closing(job.caller.endpoint):
        rows = Rows(job.caller.signature, [part], pad, first)
        answers = Answers(rows.count, first)
        try:
            for _ in Sender(job, rows, answers).run():
                pass
        except WorkbenchError as error:
            failure = error
    return _Shard(*answers.finished_rows(), answers.version, answers.witnesses.kept, job.size, job.refusal, failure)
