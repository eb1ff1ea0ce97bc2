"""`Model.map`: batches out, several at a time, and rows back in order."""

from __future__ import annotations

import contextlib
import itertools
import math
import pickle
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from . import executors, tensors
from .display import Progress
from .errors import DeadlineError, InputError, Interrupted, ModelError, UnavailableError, WorkbenchError
from .result import Result
from .rows import Batch, Rows
from .transports.base import Call

if TYPE_CHECKING:
    from .model import Model


@dataclass
class Job:
    model: Model
    call: Call
    size: int
    trim: tuple[str, ...]
    concurrency: int
    retries: int
    timeout: float


class Answers:
    """The outputs so far. Each is one array while its rows agree in shape, and an object array of rows after that."""

    def __init__(self, count: int, first: int = 0) -> None:
        self.first, self.done, self.finished = first, np.zeros(count, bool), 0
        self.outputs: dict[str, np.ndarray] = {}
        self._ragged: set[str] = set()

    def put(self, index: np.ndarray, outputs: Mapping[str, Any]) -> None:
        """`outputs` has, for each name, an array whose axis 0 counts these rows, or a list of them."""
        places = index - self.first
        if self.outputs and self.outputs.keys() != outputs.keys():
            raise ModelError(f"one reply has the outputs {list(self.outputs)}, and another {list(outputs)}.")
        for name, rows in outputs.items():
            rows = tensors.stacked(rows)
            dense = isinstance(rows, np.ndarray)
            if name not in self.outputs:
                self.outputs[name] = np.empty((len(self.done), *rows.shape[1:]), rows.dtype) if dense else np.empty(0)
            store = self.outputs[name]
            if name not in self._ragged:
                if dense and (rows.shape[1:], rows.dtype) == (store.shape[1:], store.dtype):
                    store[places] = rows
                    continue
                self._ragged.add(name)
                self.outputs[name], earlier = np.empty(len(self.done), object), np.flatnonzero(self.done)
                self.outputs[name][earlier] = tensors.objects([store[place, ...].copy() for place in earlier])
            self.outputs[name][places] = tensors.objects([rows[k, ...] for k in range(len(rows))] if dense else rows)
        self.done[places] = True
        self.finished += len(places)

    def finished_rows(self) -> tuple[np.ndarray, dict[str, Any]]:
        """What `put` takes, for the rows that are done."""
        outputs = {name: array[self.done] for name, array in self.outputs.items()}
        rows = {name: list(array) if name in self._ragged else array for name, array in outputs.items()}
        return np.flatnonzero(self.done) + self.first, rows


def run(job: Job, rows: Rows, executor: Any, progress: bool | None) -> Result:
    model, answers, started = job.model, Answers(rows.count), time.perf_counter()

    def result(outputs: dict[str, np.ndarray]) -> Result:
        return Result(outputs, model.name, (time.perf_counter() - started) * 1e3)

    model.partial = None
    work = _here(job, rows, answers) if executor is None else _spread(job, rows, answers, executor)
    try:
        with Progress(model.name, rows.count, "rows", progress) as bar, contextlib.closing(work):  # type: ignore[type-var]
            for _ in work:
                bar.update(answers.finished)
    except (WorkbenchError, KeyboardInterrupt) as cause:
        model.partial = result({name: array[answers.done] for name, array in answers.outputs.items()})
        model.partial.rows = np.flatnonzero(answers.done)
        kept = f"{answers.finished} of {rows.count} rows are finished, in model.partial."
        error = cause if isinstance(cause, WorkbenchError) else Interrupted(kept)
        if error is cause and answers.finished:
            error.args = (f"{str(error).rstrip('.')}. {kept}",)
        error.partial = model.partial
        raise error from cause.__cause__
    return result(answers.outputs)


def _here(job: Job, rows: Rows, answers: Answers) -> Iterator[None]:
    """Keep requests in flight. A failure stops new ones, and is looked into once the others have landed."""
    batches = rows.batches(job.size)
    failed: list[tuple[Batch, WorkbenchError]] = []
    with contextlib.closing(job.model.transport.flight(job.timeout)) as flight:
        while True:
            if failed and not flight.pending:
                for batch, error in sorted(failed, key=lambda pair: pair[0].index.min()):
                    _recover(job, rows, answers, batch, error)
                failed.clear()
            for batch in itertools.islice(batches, 0 if failed else job.concurrency - flight.pending):
                flight.start(prepare(job.model, job.call, rows, batch), batch)
            if not flight.pending:
                return
            for batch, _, raw in flight.wait(0.1):
                try:
                    if isinstance(raw, WorkbenchError):
                        raise raw
                    _store(job, rows, answers, batch, raw)
                except WorkbenchError as error:
                    failed.append((batch, error))
            yield


def prepare(model: Model, call: Call, rows: Rows, batch: Batch) -> Any:
    signature = rows.signature
    arrays = {name: array if signature.batching else array[0, ...] for name, array in batch.arrays.items()}
    return model.transport.prepare(call, arrays, signature.datatypes)


def _store(job: Job, rows: Rows, answers: Answers, batch: Batch, raw: Any) -> None:
    batching, count = rows.signature.batching, len(batch)
    outputs: dict[str, Any] = job.model.decode(raw, job.call, count if batching else None).outputs
    for name, array in outputs.items():
        if not batching or (count == 1 and array.shape[:1] != (1,)):
            array = array[None]
        elif array.shape[:1] != (count,):
            raise ModelError(f"output {name!r} has the shape {list(array.shape)} for a batch of {count} rows.")
        outputs[name] = _trimmed(rows, batch, name, array) if name in job.trim and batch.shapes else array
    answers.put(batch.index, outputs)


def _trimmed(rows: Rows, batch: Batch, name: str, array: np.ndarray) -> list[np.ndarray]:
    """Cut an output's open axes, or else its first, back to each row's size in the first padded input."""
    signature = rows.signature

    def axes(spec: Any) -> list[int]:
        return [axis for axis, dim in enumerate(signature.dims(spec)) if dim == -1] or [0]

    source, shapes = next(iter(batch.shapes.items()))
    pairs = dict(zip(axes(signature.outputs[name]), itertools.cycle(axes(signature.inputs[source]))))
    padded = batch.arrays[source].shape[1:]
    if any(array.shape[1 + axis : 2 + axis] != (padded[other],) for axis, other in pairs.items()):
        raise InputError(
            f"trim= cannot cut output {name!r}: its rows have the shape {list(array.shape[1:])}, which does not "
            f"follow the padded shape {list(padded)} of input {source!r}. Leave it out of trim=."
        )
    return [
        row[tuple(slice(shape[pairs[axis]] if axis in pairs else None) for axis in range(row.ndim))].copy()
        for row, shape in zip(array, shapes, strict=True)
    ]


def _recover(job: Job, rows: Rows, answers: Answers, batch: Batch, error: WorkbenchError | None) -> None:
    """Send a batch on its own: again after a passing fault, and in halves after a refusal, down to the row at fault."""
    retries = 0
    if isinstance(error, ModelError) and not job.model.refresh():
        error = None  # the server may have run it together with a bad one
    elif isinstance(error, ModelError):
        raise ModelError(f"its config changed during the call ({error}) Run it again.")
    while True:
        if isinstance(error, UnavailableError) and retries < job.retries:
            time.sleep(min(0.25 * 2**retries, 4))
            retries += 1
        elif "Stub process" in str(error):  # the model has crashed, so every row would seem to be at fault
            raise ModelError(str(error))
        elif isinstance(error, ModelError) and len(batch) > 1:
            for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
                _recover(job, rows, answers, half, None)
            return
        elif isinstance(error, ModelError):
            error.row = int(batch.index[0])
            raise error.about(f"row {error.row}")
        elif error is not None:
            raise error
        try:
            raw = job.model.transport.send(prepare(job.model, job.call, rows, batch), job.timeout)
            return _store(job, rows, answers, batch, raw)
        except WorkbenchError as again:
            error = again


def _spread(job: Job, rows: Rows, answers: Answers, executor: Any) -> Iterator[None]:
    """Hand out runs of rows. Dask runs a lost worker's share again, and each share is stored once."""
    count = len(executors.workers(executor))
    batches = max(min(math.ceil(rows.count / (4 * count)), 2**23 // rows.row_bytes) // job.size, 1)
    starts, packed = iter(range(0, rows.count, batches * job.size)), pickle.dumps(job)
    futures: list[Any] = []
    failure, patience = None, job.timeout * (batches + 2)
    deadline = time.monotonic() + patience
    try:
        while True:
            for start in itertools.islice(starts, 0 if failure else 2 * count - len(futures)):
                part = pickle.dumps(rows.part(slice(start, start + batches * job.size)))
                futures.append(executors.submit(executor, _share, packed, part, rows.pad, start))
            if not futures:
                break
            for future in executors.finished(futures, 0.1):
                futures.remove(future)
                deadline, outcome = time.monotonic() + patience, executors.outcome(future)
                if not isinstance(outcome, WorkbenchError):
                    index, outputs, outcome = outcome
                    if len(index):
                        answers.put(index, outputs)
                failure = failure or outcome
            if time.monotonic() > deadline:
                raise DeadlineError(f"no worker has finished its rows in {patience:g} s.")
            yield
    finally:
        for future in futures:
            future.cancel()
    if failure:
        raise failure


def _share(packed: bytes, part: bytes, pad: Any, first: int) -> Sequence[Any]:
    job, failure = pickle.loads(packed), None
    with contextlib.closing(job.model.transport):
        rows = Rows(job.model.signature, [pickle.loads(part)], pad, first)
        answers = Answers(rows.count, first)
        try:
            for _ in _here(job, rows, answers):
                pass
        except WorkbenchError as error:
            failure = error
    return *answers.finished_rows(), failure
