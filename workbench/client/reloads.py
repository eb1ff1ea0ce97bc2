"""Noticing that a model was swapped during a `map`, when its replies do not say so.

An ensemble's replies do not name its steps' versions, and a version can be loaded again from other files.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping

import numpy as np

from ..errors import ModelChanged, WorkbenchError
from ..wire.management import Management
from ..wire.seam import Arrays
from . import versions
from .answers import Answers
from .batch import Batch
from .caller import Caller

_COUNTER_LAGS = (0.0005, 0.005, 0.02)  # seconds to wait, since Triton counts a request just after it has answered it
_TOLERANCE = 1e-3  # of a column's largest value, for arithmetic that varies with the batch that a row is run in


class ReloadWatch:
    """Asks the server about once a second. Rows count as confirmed once a check after them has passed."""

    def __init__(
        self, caller: Caller, management: Management, answers: Answers, send_again: Callable[[Batch], Arrays]
    ) -> None:
        self._caller = caller
        self._management = management
        self._answers = answers
        self._send_again = send_again
        steps = management.all_steps(caller.description, versions.ASK_SECONDS)
        pinned = {step.model: step.version for step, _ in steps}
        self._models = [caller.name, *pinned]
        latest = {name: versions.latest(caller, name) for name, version in pinned.items() if not version}
        self._step_versions = {name: version for name, version in latest.items() if version}
        self._counts = self._read_counts()
        self._counts_at_row_0 = dict(self._counts)
        self._confirmed = np.zeros(len(answers.done), bool)
        self._due = time.monotonic() + 1
        self._reloaded = False
        self._passed: set[int] = set()  # the first rows of the witnesses that went again since the last reload

    def check(self, now: bool = False) -> None:
        """Raise if the model has changed, and take back the rows that may have come from the new one."""
        started = time.monotonic()
        if not now and started < self._due:
            return
        try:
            if self._steps_are_the_same() and self._answers_are_the_same():
                self._confirmed[:] = self._answers.done
        except ModelChanged:
            self._answers.done[:] = self._confirmed
            raise
        self._due = time.monotonic() + max(1, 20 * (time.monotonic() - started))

    def _steps_are_the_same(self) -> bool:
        """False if the server did not say."""
        latest = {name: versions.latest(self._caller, name) for name in self._step_versions}
        for name, version in self._step_versions.items():
            if latest[name] not in ("", version):
                raise versions.replaced(version, latest[name]).about(f"step {name!r}")
        return all(latest.values())

    def _answers_are_the_same(self) -> bool:
        """False if the server did not say. A reload starts the counters again, and the witnesses then go again."""
        rows = self._answers.finished
        counts = self._read_counts()
        for seconds in _COUNTER_LAGS:
            if self._fall_short(counts, rows):
                time.sleep(seconds)
                counts = self._read_counts()
        if self._fall_short(counts, rows):
            if not any(count < self._counts.get(name, 0) for name, count in counts.items()):
                self._confirmed[:] = False  # rows in flight may have hidden the reload from earlier checks
            self._reloaded = True
            self._passed.clear()
            self._counts_at_row_0 = dict.fromkeys(self._models, -rows)  # the counters have only the rows from here on
        if self._reloaded:  # also at later checks: a shard that was under way brings rows from before the reload
            try:
                changed = self._a_witness_differs()
            except WorkbenchError:
                return False
            if changed:
                raise ModelChanged(
                    "the same rows get other answers than when the call began. The model was loaded again from "
                    "other files, or the server's replicas differ. Run it again."
                )
        if any(name not in counts for name in self._counts):
            return False
        self._counts = counts
        return True

    def _a_witness_differs(self) -> bool:
        for batch, before in self._answers.witnesses.kept:
            first_row = int(batch.index[0])
            if first_row in self._passed:
                continue
            after = self._send_again(batch)
            # A model whose answers are random differs from itself too.
            if not alike(before, after) and alike(after, self._send_again(batch)):
                return True
            self._passed.add(first_row)
        return False

    def _fall_short(self, counts: Mapping[str, int], rows: int) -> bool:
        """Whether a model's counter has fallen, or has fewer rows than this call alone has had answered."""
        for name, first in self._counts_at_row_0.items():
            if name in counts and counts[name] < max(first + rows, self._counts.get(name, 0)):
                return True
        return False

    def _read_counts(self) -> dict[str, int]:
        """The rows that each model has run since it was loaded, where the server tells."""
        counts = {}
        for name in self._models:
            with contextlib.suppress(WorkbenchError):
                statistics = self._management.statistics(name, timeout=versions.ASK_SECONDS)
                counts[name] = sum(version.counts["inferences"] for version in statistics)
        return counts


def alike(first: Arrays, second: Arrays, tolerance: float = _TOLERANCE) -> bool:
    return first.keys() == second.keys() and all(_close(first[name], second[name], tolerance) for name in first)


def _close(first: np.ndarray, second: np.ndarray, tolerance: float) -> bool:
    if first.shape != second.shape or first.dtype.kind != "f":
        return np.array_equal(first, second)
    # Each column has its own scale, since an id or a price may stand beside a score.
    sizes = np.where(np.isfinite(first), np.abs(first), 0).astype(np.float64)
    least = 0.01 * min(sizes.max(initial=0), 1)  # a column of nothing but rounding errors has none
    scales = sizes.max(axis=0, initial=least) if first.ndim else sizes
    return bool(np.isclose(first, second, rtol=0, atol=tolerance * scales, equal_nan=True).all())
