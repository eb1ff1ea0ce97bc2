"""Sending the batches of `Model.map`, and getting past the faults that can be got past."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

from ..errors import ModelChanged, ModelCrashed, ModelError, NotFoundError, UnavailableError, WorkbenchError
from ..tensors.values import Column
from ..wire.seam import Call
from . import versions
from .answers import Answers
from .batch import Batch
from .caller import Caller
from .padding import trimmed
from .rows import Rows


@dataclass
class Job:
    caller: Caller
    call: Call
    size: int  # rows in a batch; it falls if the model refuses that many
    most_bytes: int | None
    trim: dict[str, str | None]  # the outputs to cut, each with the input that it follows, if that was named
    concurrency: int
    retries: int
    timeout: float
    refusal: str = ""  # why `size` fell
    cut: bool = False  # whether a batch has been cut down to it


class Sender:
    def __init__(self, job: Job, rows: Rows, answers: Answers) -> None:
        self._job = job
        self._caller = job.caller
        self._rows = rows
        self._answers = answers

    def run(self) -> Generator[None, None, None]:
        """Keep requests in flight. A failure stops new ones, and is looked into once the others have ended."""
        job = self._job
        batches = itertools.chain.from_iterable(map(self._cut, self._rows.batches(job.size, True, job.most_bytes)))
        failed: list[tuple[Batch, WorkbenchError]] = []
        with contextlib.closing(self._caller.endpoint.dispatcher(job.timeout)) as dispatcher:
            while True:
                if failed and not dispatcher.pending:
                    failed.sort(key=lambda pair: pair[0].index.min())
                    for place, (batch, error) in enumerate(failed):
                        self._recover(batch, error, waited=place > 0)
                        yield
                    failed.clear()
                for batch in itertools.islice(batches, 0 if failed else job.concurrency - dispatcher.pending):
                    dispatcher.start(self._caller.prepare_batch(job.call, self._rows, batch), batch)
                if not dispatcher.pending:
                    return
                for event in dispatcher.wait(0.1):
                    try:
                        if event.error is not None:
                            raise event.error
                        self._store(event.token, event.reply)
                    except WorkbenchError as error:
                        failed.append((event.token, error))
                yield

    def _cut(self, batch: Batch) -> Iterator[Batch]:
        """The batch, in parts if the model has refused one of its size."""
        size = self._job.size
        if len(batch) <= size:
            yield batch
            return
        self._job.cut = True
        for start in range(0, len(batch), size):
            yield batch[start : start + size]

    def _store(self, batch: Batch, raw: object) -> None:
        job = self._job
        answers = self._answers
        batching = self._rows.signature.batching
        count = len(batch)
        reply = self._caller.decode(raw, job.call, count if batching else None)
        if answers.version not in (None, reply.version):
            job.call = job.call._replace(version=answers.version or "")  # the rest go to the version that began
            raise UnavailableError(f"version {reply.version} answered in place of version {answers.version}.")
        outputs: dict[str, Column] = {}
        for name, array in reply.outputs.items():
            if not batching or (count == 1 and array.shape[:1] != (1,)):
                array = array[None]
            elif array.shape[:1] != (count,):
                raise ModelError(f"output {name!r} has the shape {list(array.shape)} for a batch of {count} rows.")
            if name in job.trim and batch.shapes:
                outputs[name] = trimmed(self._rows.signature, batch, name, array, job.trim[name])
            else:
                outputs[name] = array
        answers.put(batch.index, outputs)
        if self._caller.endpoint.management:
            answers.witnesses.offer(batch, reply.outputs)
        answers.version = reply.version

    def _recover(self, batch: Batch, error: WorkbenchError, waited: bool) -> None:
        """Send a failed batch again, on its own. `waited` says that another has got through since it failed."""
        if waited and isinstance(error, UnavailableError | NotFoundError):
            self._send(batch)
            return
        if isinstance(error, ModelCrashed) or not isinstance(error, ModelError):
            self._send(batch, error)
            return
        self._retrying(self._caller.refresh)
        before = self._rows.signature
        now = self._caller.signature
        if now.inputs and (now.inputs, now.outputs) != (before.inputs, before.outputs):
            raise ModelChanged(f"its tensors changed during the call ({error}) Run it again.")
        for part in self._cut(batch):  # whole at first: the server may have run it together with a bad one
            self._send(part)

    def _send(self, batch: Batch, error: WorkbenchError | None = None) -> None:
        largest = self._send_or_halve(batch, error)
        if largest < len(batch):  # every row has passed, so it was the size that the model refused
            self._job.size = min(self._job.size, largest)

    def _send_or_halve(self, batch: Batch, error: WorkbenchError | None = None) -> int:
        """Halve a refused batch, down to the row at fault. Returns the size of the largest part that passed."""

        def attempt() -> None:
            request = self._caller.prepare_batch(self._job.call, self._rows, batch)
            self._store(batch, self._caller.send(request, self._job.timeout))

        try:
            self._retrying(attempt, error)
            return len(batch)
        except (ModelCrashed, ModelChanged):  # every row would seem to be at fault
            raise
        except ModelError as refusal:
            if len(batch) == 1:
                refusal.row = int(batch.index[0])
                raise refusal.about(f"row {refusal.row}") from refusal.__cause__
            self._job.refusal = str(refusal)
        middle = len(batch) // 2
        return max(self._send_or_halve(batch[:middle]), self._send_or_halve(batch[middle:]))

    def _retrying(self, attempt: Callable[[], object], error: WorkbenchError | None = None) -> None:
        """Try again while the server or the model is away, as in a restart or a reload. `error` is of a first try."""
        retries = 0
        loading_until = time.monotonic() + self._job.timeout
        while True:
            if isinstance(error, NotFoundError):
                versions.require_served(self._caller, self._job.call.version)
            may_be_loading = isinstance(error, NotFoundError) and time.monotonic() < loading_until
            if may_be_loading and versions.is_loading(self._caller):
                time.sleep(0.1)
            elif isinstance(error, UnavailableError | NotFoundError) and retries < self._job.retries:
                time.sleep(min(0.25 * 2**retries, 4))
                retries += 1
            elif error is not None:
                raise error
            try:
                attempt()
                return
            except WorkbenchError as again:
                error = again
