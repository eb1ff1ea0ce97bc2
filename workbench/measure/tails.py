"""`Tail`: the slowest requests of a run, set against the typical one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from .._helpers.display import Part, Shown, Table, number
from ..errors import InputError, names_misspelt_options
from . import resources, slow_rows, stages, tracing
from .measurements import Measurements
from .stages import Stage

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_MOST = 0.5  # the share of the extra time that a cause must account for
_BUSY_PERCENT = 85
_FEW = 5  # requests
_LISTED = 10  # rows


class Tail(Shown):
    """The slowest 1% of a run's successful requests, against the tenth of them around the median.

    `cause` is "rows", "compute", "queueing", "input and output", "server", "network or client", or None where
    there is no clear one. `step` is the model or the ensemble's step at which the time went, if traces show it.
    `rows` are the rows of the data that are slow whenever they are sent, the slowest first. A run in batches
    cannot tell them from their neighbours, and has none.
    """

    def __init__(self, run: Measurements) -> None:
        if not len(run.latencies):
            raise InputError(f"model {run.settings['model']!r}: no request succeeded, so the run has no tail.")
        self._run = run
        columns = run.columns
        usable = columns["error"] == 0
        self._traced = "server_ms" in columns and bool(np.isfinite(columns["server_ms"][usable]).any())
        if self._traced:
            usable &= np.isfinite(columns["server_ms"])
        order = np.flatnonzero(usable)[np.argsort(columns["latency_ms"][usable])]
        self._slowest = order[-math.ceil(len(order) / 100) :]
        self._typical = order[int(0.45 * len(order)) : int(0.55 * len(order)) + 1]
        self.typical_ms = float(columns["latency_ms"][self._typical].mean(dtype=float))
        self.slowest_ms = float(columns["latency_ms"][self._slowest].mean(dtype=float))
        self._extra_ms = self.slowest_ms - self.typical_ms

        steps = run.facts["trace"]["steps"] if self._traced else None
        typical, slowest = (stages.split(columns, steps, chosen) for chosen in self._groups())
        self._stages = {stage: (float(typical[stage].mean()), float(slowest[stage].mean())) for stage in typical}
        if not run.rate:
            del self._stages[stages.UNSENT]
        self._slow = slow_rows.find(run)
        self._slow_starts = list(self._slow.extra_ms)  # the rows with which the slow requests begin
        self.rows = self._slow_starts if run.batch_size == 1 else []
        self.cause: str | None = None
        self.step: str | None = None
        self._finding = self._diagnose()

    def _diagnose(self) -> str:
        """Set the cause and the step, and say them."""
        due_to_rows = self._is_due_to_rows()
        if self.slowest_ms < slow_rows.SLOW * self.typical_ms and not due_to_rows:
            finding = "There is no long tail: the slowest requests take under 1.5 times as long as the typical one."
            stage = max(self._stages, key=lambda stage: self._stages[stage][0])
            longest = f' Its longest stage is "{stage.label}", at {number(self._stages[stage][0])} ms.'
            return finding + longest if self._traced else finding
        cause, where = self._from_traces() if self._traced else self._from_the_client()
        if due_to_rows:
            self.cause = "rows"
            return f"The cause is slow rows in the data. {where if self._traced and cause else ''}".strip()
        self.cause = cause
        headline = {
            None: "There is no clear cause.",
            "compute": f"The cause is {self.step}, which is slow at times.",
            "queueing": "The cause is queueing.",
            "input and output": f"The cause is moving tensors into and out of {self.step}.",
            "server": "The cause is in the server, outside its queues and executions.",
            "network or client": "The cause is outside the server's timestamps.",
        }[cause]
        return f"{headline} {where}".strip()

    def _is_due_to_rows(self) -> bool:
        """Whether slow rows account for most of the extra time. Under load, the typical request meets them too."""
        if not self._slow_starts:
            return False
        typical, slowest = (slow_rows.added_ms(self._run, self._slow, chosen) for chosen in self._groups())
        excess = self._run.columns["latency_ms"][self._slowest] - self.typical_ms
        return bool(np.minimum(slowest - typical.mean(), excess).mean() > _MOST * self._extra_ms)

    def _extras(self) -> dict[Stage, float]:
        return {stage: slowest - typical for stage, (typical, slowest) in self._stages.items()}

    def _share(self, extra_ms: float) -> str:
        return f"Of the {number(self._extra_ms)} ms extra, {number(min(extra_ms, self._extra_ms))} ms"

    def _from_traces(self) -> tuple[str | None, str]:
        """The wait behind an unusually long execution is put down to that execution, and not to queueing."""
        extras = self._extras()
        behind = {}
        for stage in [stage for stage in extras if stage.part == "queue"]:
            waited = [stages.behind_long_executions(self._run.columns, stage.step, each) for each in self._groups()]
            behind[stage.step] = float(np.clip(waited[1] - waited[0], 0, max(extras[stage], 0)))
            extras[stage] -= behind[stage.step]
            extras[Stage(stage.step, "compute")] += behind[stage.step]
        waits = {stage: ms for stage, ms in extras.items() if stage.part == "queue" or stage == stages.UNSENT}
        if not self._run.facts.get("capped"):  # then it was this process that was late
            waits.pop(stages.UNSENT, None)
        queueing = bool(waits) and sum(waits.values()) > _MOST * self._extra_ms
        candidates = waits if queueing else extras
        stage = max(candidates, key=candidates.__getitem__)
        share = self._share(extras[stage])
        if not queueing and extras[stage] <= _MOST * self._extra_ms:
            return None, "No stage has half of the extra time."
        if stage == stages.UNSENT:
            return ("queueing" if queueing else "network or client"), f"{share} were spent waiting to be sent."
        if stage == stages.OUTSIDE:
            return (
                "network or client",
                f"{share} were spent in the network, in this process, or before Triton read them.",
            )
        if stage == stages.SERVER:
            return "server", f"{share} were spent receiving, between steps or replying."
        self.step = stage.step or self._run.settings["model"]
        if stage.part == "queue":
            return "queueing", f"{share} were spent in the queue of {self.step}, behind executions of the usual length."
        if stage.part != "compute":
            return stage.part, f"{share} were spent on the inputs and outputs of {self.step}."
        waiting = ", or waiting behind its long executions" if behind[stage.step] > 0.05 * extras[stage] else ""
        return "compute", f"{share} were spent computing in {self.step}{waiting}."

    def _groups(self) -> tuple[np.ndarray, np.ndarray]:
        return self._typical, self._slowest

    def _from_the_client(self) -> tuple[str | None, str]:
        """Queueing shows without traces: a slow request finds others ahead, and their answers keep coming."""
        run = self._run
        due = run.columns["start_s"]
        ended = slow_rows.in_flight(run.columns)[1]
        dues, ends = np.sort(due), np.sort(ended)
        ahead = np.searchsorted(dues, due) - np.searchsorted(ends, due)
        usual, found = (float(np.median(ahead[each])) for each in self._groups())
        if run.rate and found >= usual + 2:
            silences = []
            for request in self._slowest[:: len(self._slowest) // 200 + 1]:
                first, last = np.searchsorted(ends, [due[request], ended[request]])
                silences.append(np.diff(ends[first : last + 1], prepend=due[request]).max())
            if 1e3 * np.median(silences) < _MOST * self._extra_ms:
                return "queueing", (
                    f"The slowest requests found {found:.0f} others ahead of them, and the typical one {usual:.0f}."
                )
        if "trace" in run.facts:
            return None, ""
        return None, "On a Triton server, wb.bench(..., trace=True) shows the stages inside it."

    def _about_rows(self) -> Iterator[str]:
        slow, single = self._slow, self._run.batch_size == 1
        if self._slow_starts:
            low, high = (number(slow.typical_ms + pick(slow.extra_ms.values())) for pick in (min, max))
            subject = _rows(self._slow_starts) if single else f"the batches that begin with {_rows(self._slow_starts)}"
            yield (
                f"Slow whenever sent: {subject}. Alone, that takes {low if low == high else f'{low} to {high}'} ms, "
                f"and a typical request {number(slow.typical_ms)} ms."
            )
            if not single:
                yield "Measure with batch_size=1 to find the rows themselves."
        if slow.unproven:
            yield (
                f"The requests that began with {_rows(slow.unproven)} were slow each time, but never alone, so they "
                "may only have waited. Measure with concurrency=1 to tell."
            )
        columns = self._run.columns
        if self.cause is None and not self._slow_starts and "row" in columns and self._run.facts["input"]["fair_rows"]:
            sent_once = len(np.unique(columns["row"])) > len(self._run) / 2
            if sent_once and self.slowest_ms >= slow_rows.SLOW * self.typical_ms and "trace" not in self._run.facts:
                yield "Some rows were sent only once, which is too seldom to call them slow; a longer run would tell."
        if self._slow_starts and "input_bytes" in columns:
            smallest = int(columns["input_bytes"][np.isin(columns["row"], self._slow_starts)].min())
            median = float(np.median(columns["input_bytes"]))
            if smallest >= slow_rows.SLOW * median:
                yield f"Such a request has at least {smallest:,} bytes of input; the median is {median:,.0f}."

    def explain(self) -> str:
        """The cause, or that there is no clear one, in a few sentences."""
        sentences = [self._finding, *self._about_rows()]
        busy = resources.summary(self._run)["cpu_percent"]
        if self.cause != "rows" and self.cause and busy > _BUSY_PERCENT:
            sentences.append(f"The server's CPUs were {busy:.0f}% busy, which by itself can slow any stage.")
        if len(self._slowest) < _FEW:
            sentences.append(f"The slowest 1% is only {len(self._slowest)} request(s); a longer run would be surer.")
        if self._run.errors:
            sentences.append(f"The {self._run.errors:,} requests that failed are left out.")
        return " ".join([*sentences, *tracing.sentences(self._run)])

    @property
    def table(self) -> pd.DataFrame:
        """A row for each stage, with mean milliseconds that add up to the latency, and its share of the extra time."""
        import pandas as pd

        index = pd.Index([stage.label for stage in self._stages], name="stage")
        table = pd.DataFrame(list(self._stages.values()), index, ["typical_ms", "slowest_ms"])
        table["extra_ms"] = table["slowest_ms"] - table["typical_ms"]
        table["share"] = table["extra_ms"] / (self._extra_ms or math.nan)
        return table

    @names_misspelt_options
    def plot(self, ax: Axes | None = None) -> Axes:
        """A waterfall of the stages, for the typical request and for the slowest.

        Args:
            ax: The Axes to draw on. Default: those of a new figure.
        """
        from .. import plot

        table = self.table
        requests = {"typical": table["typical_ms"].to_dict(), "slowest 1%": table["slowest_ms"].to_dict()}
        return plot.waterfall(requests, title=self._run.title, ax=ax)

    def _view(self) -> tuple[Part, ...]:
        rows = [
            (stage.label, *(round(ms, 3) + 0.0 for ms in (typical, slowest, slowest - typical)))
            for stage, (typical, slowest) in self._stages.items()
        ]
        return (
            f"Tail of {self._run.title}: the slowest 1% take {number(self.slowest_ms)} ms, "
            f"and the typical request {number(self.typical_ms)} ms",
            self.explain(),
            Table(["stage", "typical ms", "slowest ms", "extra ms"], rows if len(rows) > 1 else []),
        )


def _rows(rows: Sequence[int]) -> str:
    if len(rows) == 1:
        return f"row {rows[0]}"
    names = [str(row) for row in sorted(rows[:_LISTED])]
    last = f"{len(rows) - _LISTED:,} more" if len(rows) > _LISTED else names.pop()
    return f"rows {', '.join(names)} and {last}"
