"""Experiments that show whether a row's answer depends on the rows that it is run with.

Two batches of the same shape take the same path through a model's arithmetic. So a row that keeps its place while its
neighbours change must keep its answer almost to the bit, which shows up even slight mixing. Only a change of the
batch's size or order needs room for rounding.
"""

from __future__ import annotations

import numpy as np

from .frameworks import Arrays, Predictor


class RowsMix(Exception):
    """The model was seen to give a row another answer in other company. The text says how."""


class NotRepeatable(Exception):
    """The same batch gave two answers, so no comparison means anything."""


class RunFailed(Exception):
    """The model raised an error. That may be the fault of the data."""


def count_rows(batch: Arrays) -> int:
    return len(next(iter(batch.values())))


def take(batch: Arrays, rows: list[int]) -> Arrays:
    return {name: array[rows] for name, array in batch.items()}


def _blend(first: Arrays, second: Arrays, from_second: np.ndarray) -> Arrays:
    blended = {name: array.copy() for name, array in first.items()}
    for name, array in blended.items():
        array[from_second] = second[name][from_second]
    return blended


class Experiment:
    """Runs batches through one model, and raises `RowsMix` at the first sign of it."""

    def __init__(self, predict: Predictor) -> None:
        self.predict = predict
        self.responsive: set[str] = set()  # the outputs that were seen to differ from row to row

    def answers(self, batch: Arrays) -> Arrays:
        """The outputs for a batch, each of which must have a row for each of its rows."""
        rows = count_rows(batch)
        try:
            outputs = self.predict(batch)
        except RunFailed as error:
            if rows == 1:
                raise
            for row in range(rows):
                self.predict(take(batch, [row]))
            raise RowsMix(f"it runs rows one at a time, but fails on {rows} together ({error})") from None
        for name, array in outputs.items():
            if len(array) != rows:
                raise RowsMix(f"output {name!r} has the shape {list(array.shape)} for {rows} row(s)")
        return outputs

    def compare(self, first: Arrays, second: Arrays, extreme: bool) -> Arrays:
        """Run the rows of two batches of one size in each other's company, alone and reversed. Returns `first`'s."""
        rows = count_rows(first)
        answers, others = self.answers(first), self.answers(second)
        _require_same_shapes(answers, others)
        seen = {name: np.concatenate([array, others[name]]) for name, array in answers.items()}

        # Any two places differ in some bit of their numbers, so one of these blends parts them.
        for bit in range((rows - 1).bit_length()):
            from_second = (np.arange(rows) >> bit) % 2 == 1
            blended = self.answers(_blend(first, second, from_second))
            for name, expected in _blend(answers, others, from_second).items():
                if not _same(blended[name], expected):
                    self._require_repeatable(first, answers)
                    raise RowsMix(f"a row of output {name!r} changes with the other rows of its batch")

        # Extreme values can magnify rounding without limit. They judge a float output only if nothing else has.
        judged = {name for name in self.responsive if answers[name].dtype.kind == "f"} if extreme else set()
        names = [name for name in answers if name not in judged]
        selections = [[*reversed(range(rows))], [0], [1], [rows - 1], [1, 0]]
        for chosen in selections:
            if not names:
                break
            outputs = self.answers(take(first, chosen))
            for name in names:
                if not _close(outputs[name], answers[name][chosen], seen[name]):
                    self._require_repeatable(first, answers)
                    raise RowsMix(f"a row of output {name!r} changes with its place in a batch, or the batch's size")
        self.responsive.update(name for name, array in seen.items() if _differs_by_row(array))
        return answers

    def interleave(self, gapped: Arrays, whole: Arrays, whole_answers: Arrays) -> None:
        """Run rows that have gaps among their like, and then in turn with whole rows."""
        answers = self.answers(gapped)
        _require_same_shapes(answers, whole_answers)
        from_whole = np.arange(count_rows(whole)) % 2 == 1
        blended = self.answers(_blend(gapped, whole, from_whole))
        for name, expected in _blend(answers, whole_answers, from_whole).items():
            if not _same(blended[name], expected):
                self._require_repeatable(whole, whole_answers)
                raise RowsMix(f"a row of output {name!r} changes with padding or missing values in its batch")

    def _require_repeatable(self, batch: Arrays, answers: Arrays) -> None:
        for name, array in self.answers(batch).items():
            if not _same(array, answers[name]):
                raise NotRepeatable(f"output {name!r} changes from run to run, as with a random operator or dropout")


def _require_same_shapes(answers: Arrays, others: Arrays) -> None:
    if any(others[name].shape != array.shape for name, array in answers.items()):
        raise RowsMix("the shape of its outputs depends on the values of all rows in a batch")


def _finite(array: np.ndarray) -> np.ndarray:
    return np.nan_to_num(array.astype(np.float64), nan=0, posinf=0, neginf=0)


def _differs_by_row(array: np.ndarray) -> bool:
    if array.dtype.kind == "f":
        finite = np.isfinite(array)
        highest = np.where(finite, array, -np.inf).max(axis=0)
        lowest = np.where(finite, array, np.inf).min(axis=0)
        return bool(np.any(highest > lowest))
    return bool(np.any(array != array[:1]))


def _same(got: np.ndarray, expected: np.ndarray) -> bool:
    """Equal but for the last digits, each element judged by its own size."""
    if np.array_equal(got, expected):
        return True
    if got.shape != expected.shape or got.dtype.kind != "f":
        return False
    typical = np.median(np.abs(_finite(expected)), axis=0)
    # Not np.isclose: in numpy 1.x, which the local Triton's stub has, it fails on NaN if `atol` is an array.
    near = np.abs(got.astype(np.float64) - expected) <= 1e-5 * (np.abs(_finite(expected)) + typical)
    return bool((near | (got == expected) | (np.isnan(got) & np.isnan(expected))).all())


def _close(got: np.ndarray, expected: np.ndarray, seen: np.ndarray) -> bool:
    """Equal but for rounding, which is judged by the range of all the rows `seen`."""
    if got.shape != expected.shape:
        return False
    if np.array_equal(got, expected):
        return True
    if got.dtype.kind == "f":
        values = _finite(seen)
        room = 1e-3 * np.ptp(values, axis=0).max() + _precision(values) * np.abs(values).max()
        agree = np.isclose(got.astype(np.float64), expected, rtol=0, atol=room, equal_nan=True)
    else:
        agree = got == expected
    return np.count_nonzero(~agree) <= agree.size // 1000  # rounding can tip a rare argmax or quantization step


def _precision(values: np.ndarray) -> float:
    """The relative rounding error of a whole model. An FP32 output may be a wider copy of 16-bit results."""
    if not (values.astype(np.float32).view(np.uint32) & 0xFFFF).any():
        return 2**-6  # BF16
    if np.array_equal(values.astype(np.float16), values):
        return 2**-8
    return 2**-17
