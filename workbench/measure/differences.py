"""How far two sets of answers lie apart, row by row."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ..client.result.frames import is_text
from ..client.result.saving import is_ragged
from ..errors import InputError
from ..plot import spans
from ..plot.data import as_text

_BLOCK_ROWS = 256


class Difference(NamedTuple):
    output: str
    ok: bool
    max_abs: float  # infinite for rows of different shapes or text, and for a NaN on one side
    worst_row: int  # the row furthest beyond the tolerance, or nearest to it
    rows_off: int
    batch_size: int | None  # at which the worst row was seen; None for `map`'s own choice
    note: str = ""


def between(
    actual: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray], rtol: float, atol: float
) -> Iterator[tuple[Difference, np.ndarray]]:
    """For each output, how it differs, and each row's difference as a multiple of what is allowed."""
    if len(actual) == len(expected) and not actual.keys() & expected.keys():
        expected = dict(zip(actual, expected.values(), strict=True))
    for name in {**actual, **expected}:
        if name not in actual or name not in expected:
            note = "only one of the two has it; choose with outputs="
            yield Difference(name, False, math.inf, 0, 0, None, note), np.array([math.inf])
            continue
        a, b = actual[name], expected[name]
        gaps, excess = _entities(a, b, rtol, atol) if name == "entities" else _all_rows(a, b, rtol, atol)
        row = int(excess.argmax())
        off = int((excess > 1).sum())
        note = _note(_as_batch(a[row]), _as_batch(b[row])) if off else ""
        yield Difference(name, not off, float(gaps.max()), row, off, None, note), excess


def _note(a: np.ndarray, b: np.ndarray) -> str:
    if a.shape != b.shape:
        return f"its shape is {list(a.shape[1:])}, not {list(b.shape[1:])}"
    if not is_text(a) and not is_text(b):
        return ""
    place = int(np.argmax(a != b))
    ours, theirs = (as_text(side.flat[place]) if is_text(side) else side.flat[place].item() for side in (a, b))
    return f"it is {ours!r:.60}, not {theirs!r:.60}"


def _entities(a: np.ndarray, b: np.ndarray, rtol: float, atol: float) -> np.ndarray:
    """A token classifier's JSON holds floats. The labels and places must be equal, and the scores close."""
    try:
        pairs = [(spans.read(ours), spans.read(theirs)) for ours, theirs in zip(a, b, strict=True)]
    except InputError:
        return _all_rows(a, b, rtol, atol)
    parts = []
    for ours, theirs in pairs:
        if [span[:3] for span in ours] != [span[:3] for span in theirs]:
            parts.append(np.full((2, 1), math.inf))
            continue
        scores = np.array([[span.score for span in side] for side in (ours, theirs)])
        scores = scores[:, ~np.isnan(scores[1])]  # a reference may give none
        parts.append(_rows(scores[:1], scores[1:], rtol, atol))
    return np.concatenate(parts, axis=1)


def _all_rows(a: np.ndarray, b: np.ndarray, rtol: float, atol: float) -> np.ndarray:
    """`_rows` for whole outputs: a block at a time to save memory, or a row at a time where shapes may differ."""
    parts = []
    if not is_ragged(a) and not is_ragged(b):
        for first in range(0, len(a), _BLOCK_ROWS):
            parts.append(_rows(a[first : first + _BLOCK_ROWS], b[first : first + _BLOCK_ROWS], rtol, atol))
    else:
        for ours, theirs in zip(a, b, strict=True):
            parts.append(_rows(_as_batch(ours), _as_batch(theirs), rtol, atol))
    return np.concatenate(parts, axis=1)


def _as_batch(row: object) -> np.ndarray:
    return np.array(row, getattr(row, "dtype", object))[None]


def _rows(a: np.ndarray, b: np.ndarray, rtol: float, atol: float) -> np.ndarray:
    """For each row, its largest difference, and that as a multiple of what is allowed."""
    if a.shape != b.shape:
        return np.full((2, len(a)), math.inf)
    a, b = a.reshape(len(a), -1), b.reshape(len(b), -1)
    with np.errstate(all="ignore"):
        if object in (a.dtype, b.dtype):
            gap = excess = np.where(a == b, 0, math.inf)
        else:
            same = (a == b) | ((a != a) & (b != b))
            gap = np.abs(a.astype(float) - b)
            excess = gap + 2  # integers must be equal, even where a float cannot show their difference
            if "f" in (a.dtype.kind, b.dtype.kind):
                excess = gap / (atol + rtol * np.abs(b.astype(float)))
            gap = np.where(same, 0, np.where(np.isnan(gap), math.inf, gap))
            excess = np.where(same, 0, np.where(np.isnan(excess), math.inf, excess))
    return np.array([gap.max(axis=1, initial=0), excess.max(axis=1, initial=0)])
