"""Whether a served model gives a row the same answer when it is joined with other rows as when it is alone."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence

import numpy as np

from ..client.rows import Batch
from ..errors import ModelError
from ..wire.seam import LONGEST_WAIT, Arrays
from .sampling import array_shapes, shapes_of
from .search import JoiningUnsafe, LeftOut
from .workload import Workload

_MOST_ROWS = 256
_FEWEST_ROWS = 8  # tried however long they take, if there are that many
_SECONDS = 3.0  # for the lone answers

Answer = list[Arrays]  # the replies to one request: one, unless the model is decoupled


class LoneAnswers:
    """The answers to some of a workload's rows, each sent alone to the config that serves when this is made."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self._target = workload  # whose model gets the requests
        self._rows: list[Batch] = []
        self._answers: list[Answer] = []
        began = time.monotonic()
        for tried, row in enumerate(_test_rows(workload)):
            if tried >= _FEWEST_ROWS and time.monotonic() - began > _SECONDS:
                break
            with contextlib.suppress(ModelError):  # a row that fails alone shows nothing
                self._answers += self._send([row])
                self._rows.append(row)
        self._most_at_once = max(len(self._rows), int(len(self._rows) * _SECONDS / (time.monotonic() - began)))
        self._rounding = _rounding(self._answers)

        self._groups: dict[object, list[int]] = {}  # the rows that can share a batch
        for place, row in enumerate(self._rows):
            self._groups.setdefault((shapes_of(workload.rows, row), array_shapes(row)), []).append(place)
        self._random_outputs: set[str] = set()
        for row, answer in zip(self._rows[:4], self._answers, strict=False):
            with contextlib.suppress(ModelError):
                self._random_outputs |= self._differing(self._send([row])[0], answer)

    def blind_spot(self) -> str:
        """Why equal answers would not show that rows are independent, or ""."""
        if self._random_outputs:
            return f"output {min(self._random_outputs)!r} changes from call to call"
        for first, *others in self._groups.values():
            if any(self._differing(self._answers[other], self._answers[first]) for other in others):
                return ""
        return "the data has no two rows of one shape with different answers. Pass more varied data"

    def check(self, workload: Workload, max_batch_size: int, as_one_request: bool) -> None:
        """Send the rows in pairs and in full batches, to the model of `workload`. Raises `LeftOut` if it fails.

        The rows of a batch go at once as requests of their own, for the server to join, or else `as_one_request`.
        """
        self._target = workload
        order = list(itertools.chain.from_iterable(self._groups.values()))
        if not order:
            return
        groups = list(self._groups.values()) if as_one_request else [order]
        pairs = [group[:2] for group in self._groups.values() if len(group) > 1][:2]
        width = min(max_batch_size, self._most_at_once)
        for places in pairs:
            try:
                self._compare(places, as_one_request)
            except ModelError as error:
                raise JoiningUnsafe(f"two rows that run alone fail when they are joined: {error}") from None
        try:
            for group in groups:
                for first in range(0, len(group), width):
                    self._compare(np.resize(group[first:] + group[:first], width).tolist(), as_one_request)
        except ModelError as error:
            raise LeftOut(f"rows that run alone fail when {width} are joined: {error}") from None

    def _compare(self, places: list[int], as_one_request: bool) -> None:
        rows = [self._rows[place] for place in places]
        if as_one_request:
            arrays = {name: np.concatenate([row.arrays[name] for row in rows]) for name in rows[0].arrays}
            outputs = self._send([Batch(np.array(places), arrays, {})])[0][0]
            answers = [[_row_of(outputs, number)] for number in range(len(rows))]
        else:
            answers = self._send(rows)
        for place, answer in zip(places, answers, strict=True):
            changed = self._differing(answer, self._answers[place]) - self._random_outputs
            if changed:
                raise JoiningUnsafe(f"output {min(changed)!r} of a row changes when other rows are joined with it")

    def _send(self, batches: Sequence[Batch]) -> list[Answer]:
        """Send these requests at once."""
        caller, call = self._target.caller, self._target.call._replace(outputs=())
        requests = [caller.prepare_batch(call, self.workload.rows, batch) for batch in batches]
        answers: list[Answer] = [[] for _ in batches]
        with contextlib.closing(self._target.dispatcher()) as dispatcher:
            for number, request in enumerate(requests):
                dispatcher.start(request, number)
            while dispatcher.pending:
                for event in dispatcher.wait(LONGEST_WAIT):
                    if event.error is not None:
                        raise event.error
                    if event.reply is not None:
                        outputs = caller.decode(event.reply, call, None).outputs
                        if outputs:
                            answers[event.token].append(outputs)
        return answers

    def _differing(self, answer: Answer, expected: Answer) -> set[str]:
        """The names of the outputs that differ by more than rounding."""
        names = set()
        for reply, lone in itertools.zip_longest(answer, expected, fillvalue=dict[str, np.ndarray]()):
            for name in reply.keys() | lone.keys():
                if (
                    name not in reply
                    or name not in lone
                    or not _close(reply[name], lone[name], self._rounding.get(name))
                ):
                    names.add(name)
        return names


def _test_rows(workload: Workload) -> Iterator[Batch]:
    """Single rows of the data. Made-up or equal rows are too alike to show much, so their floats are scaled."""
    rows = list(itertools.islice(workload.rows.batches(1, sort=False), _MOST_ROWS))
    if not workload.made_up and any(not _equal(row, rows[0]) for row in rows):
        yield from rows
        return
    factors = itertools.cycle(np.linspace(1, 0.3, _FEWEST_ROWS))
    for row, factor in zip(rows if workload.made_up else rows[:1] * _FEWEST_ROWS, factors, strict=False):
        arrays = dict(row.arrays)
        for name, array in arrays.items():
            if array.dtype.kind == "f":
                arrays[name] = (array * factor).astype(array.dtype)
        yield Batch(row.index, arrays, row.shapes)


def _equal(row: Batch, other: Batch) -> bool:
    return all(np.array_equal(array, other.arrays[name]) for name, array in row.arrays.items())


def _row_of(outputs: Arrays, number: int) -> Arrays:
    return {name: array[number : number + 1] for name, array in outputs.items()}


def _rounding(answers: list[Answer]) -> dict[str, float]:
    """For each float output, how far another batch size may move a value. That goes by the range of its values."""
    values: dict[str, list[np.ndarray]] = {}
    for reply in itertools.chain.from_iterable(answers):
        for name, array in reply.items():
            if array.dtype.kind == "f":
                values.setdefault(name, []).append(array[np.isfinite(array)])
    allowed = {}
    for name, arrays in values.items():
        low = min(float(array.min(initial=np.inf)) for array in arrays)
        high = max(float(array.max(initial=-np.inf)) for array in arrays)
        precision = 2**-8 if arrays[0].itemsize == 2 else 2**-17
        allowed[name] = 1e-3 * (high - low) + precision * max(-low, high) if low <= high else 0.0
    return allowed


def _close(got: np.ndarray, expected: np.ndarray, allowed: float | None) -> bool:
    if got.shape != expected.shape:
        return False
    if allowed is None:
        return bool(np.array_equal(got, expected))
    return bool(np.allclose(got.astype(float), expected.astype(float), rtol=0, atol=allowed, equal_nan=True))
