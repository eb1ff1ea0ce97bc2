"""`Capacity`: what one replica holds and how many are needed, as a table, in words and in a plot."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from .._helpers.display import Part, Shown, Table, number
from ..errors import names_misspelt_options, positive
from .limits import NAMES, Limits
from .run import Run

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


def answered_per_s(run: Run) -> float:
    return run.throughput / run.batch_size


class Step(NamedTuple):
    purpose: str  # "alone", "peak", "search" or "confirm"
    run: Run


@dataclass
class Findings:
    """What a search has found so far."""

    steps: list[Step] = field(default_factory=list)
    rate: float = math.nan
    confirmation: Run | None = None
    estimate: float = math.nan
    obstacle: str = ""  # why there is no rate
    needed_s: float = 0.0  # the budget that would do, if this one was too small
    counted: bool = False  # whether the server's counters were there to show that one replica answered
    out_of_room: bool = False  # whether throughput was still rising at the most requests in flight
    interrupted: bool = False
    seconds: float = 0.0


class Capacity(Shown):
    """What `wb.capacity` found.

    `rate` is the requests a second that one replica held in a fresh run. It is 0 if no rate will do, and NaN if none
    was confirmed. `estimate` is where the runs put the limit itself, with no margin and no proof.
    """

    def __init__(self, name: str, limits: Limits, wanted: float | None, findings: Findings) -> None:
        self._name, self._limits, self._found = name, limits, findings
        self.wanted = wanted
        self.rate = findings.rate
        self.estimate = findings.estimate
        self.interrupted = findings.interrupted
        self.runs = [step.run for step in findings.steps]

    @property
    def replicas(self) -> int | None:
        """How many replicas hold the wanted rate; None if none was given, or no rate was confirmed."""
        return self.replicas_for(self.wanted) if self.wanted else None

    @names_misspelt_options
    def replicas_for(self, rate: float) -> int | None:
        """How many replicas hold another rate, with none to spare; None if no rate was confirmed.

        Args:
            rate: Requests a second, for all replicas together.
        """
        positive(rate=rate)
        return math.ceil(rate / self.rate) if self.rate > 0 else None

    @property
    def client_bound(self) -> bool:
        """Whether this client set the limit, so that a replica may hold more than `rate`."""
        near = [run for run in self.runs if answered_per_s(run) < 2 * self.estimate]
        return any(run.client_bound for run in near) or self._lacks_room()

    def _lacks_room(self) -> bool:
        return self._found.out_of_room and self.estimate > 0.7 * max(map(answered_per_s, self.runs))

    def summary(self) -> dict[str, object]:
        """The answer as plain values."""
        return {
            "rate": self.rate,
            "replicas": self.replicas,
            "wanted": self.wanted,
            "estimate": self.estimate,
            "limits_ms": self._limits.ms,
            "client_bound": self.client_bound,
            "interrupted": self.interrupted,
            "seconds": self._found.seconds,
        }

    @property
    def table(self) -> pd.DataFrame:
        """One row for each run, in order. `kept` says whether it kept the limits, or is None if it is too short."""
        import pandas as pd

        rows = [
            {"step": purpose, "kept": self._limits.kept(run), **run.summary()} for purpose, run in self._found.steps
        ]
        table = pd.DataFrame(rows)
        return table.drop(columns=[name for name in table if name not in ("kept", "rate") and table[name].isna().all()])

    def explain(self) -> str:
        """The answer, what it rests on, and any reason to doubt it."""
        return " ".join(self._sentences())

    def _sentences(self) -> Iterator[str]:
        found = self._found
        if self.interrupted:
            yield "The search was interrupted."
        if found.obstacle:
            yield f"No rate keeps {self._limits}." if self.rate == 0 else "There is no figure."
            yield found.obstacle
            return
        tried = [run for run in self.runs if run.rate]
        if found.confirmation is not None:
            yield from self._answer(found.confirmation)
        elif tried and all(self._limits.exceeded(run) for run in tried):
            lowest = number(min(run.rate for run in tried))
            yield f"No rate was confirmed: each that was tried broke the limit, down to {lowest} requests/s."
        elif math.isnan(self.estimate):
            yield "No rate was confirmed."
        else:
            yield f"No rate was confirmed. A rough estimate is {number(self.estimate)} requests/s."
        if found.needed_s:
            yield (
                "The budget left no time for another run: a p99 takes 300 requests, and 1,000 near the limit. "
                f"Try budget={math.ceil((found.seconds + found.needed_s) / 10) * 10}."
            )
        yield from self._doubts()
        if self.runs:
            yield f"It ran on {max(self.runs, key=len).settings['data']}."

    def _answer(self, run: Run) -> Iterator[str]:
        each = f" of {run.batch_size} rows" if run.batch_size > 1 else ""
        yield f"One replica holds {number(self.rate)} requests/s{each}, arriving at random, with {self._limits}."
        figures = " and ".join(f"the {NAMES[metric]} was {number(run.value(metric))} ms" for metric in self._limits.ms)
        yield f"In a fresh run of {len(run):,} requests at that rate, {figures}."
        if self.wanted:
            replicas = "1 replica" if self.replicas == 1 else f"{self.replicas:,} replicas"
            yield f"{number(float(self.wanted))} requests/s take {replicas} like this one, with none to spare."

    def _doubts(self) -> Iterator[str]:
        if self._lacks_room():
            yield "The client is the limit: it kept too few requests in flight. Raise max_in_flight=."
        elif self.client_bound:
            yield (
                "The client is the limit: it was busy nearly all the time, so a replica may hold more. "
                "Measure from a faster machine, or try higher rates with bench and executor=."
            )
        failed = [run for run in self.runs if run.errors]
        if failed:
            kind = next(iter(failed[-1].errors_by_kind))
            yield f"Runs in which requests failed do not count. One failed with: {failed[-1].facts['messages'][kind]}"
        if any(run.server.get("other_requests") for run in self.runs):
            yield "Others sent requests to the model meanwhile, so the rate is what was left beside theirs."
        if not self._found.counted and any(run.facts["server_missing"] for run in self.runs):
            yield "The server gave no statistics. If several replicas answer at this URL, the rate is theirs together."

    def _view(self) -> tuple[Part, ...]:
        verdicts = {True: "yes", False: "no", None: "too few to tell"}
        rows = [
            (
                purpose,
                f"{number(run.rate)} requests/s" if run.rate else f"{run.concurrency} in flight",
                f"{len(run):,}",
                answered_per_s(run),
                *map(run.value, self._limits.ms),
                verdicts[self._limits.kept(run)] if run.rate else "",
            )
            for purpose, run in self._found.steps
        ]
        header = ["step", "load", "requests", "answered/s", *(f"{NAMES[name]} ms" for name in self._limits.ms), "kept"]
        return f"Capacity of {self._name}, in {number(self._found.seconds)} s", self.explain(), Table(header, rows)

    @names_misspelt_options
    def plot(self, ax: Axes | None = None) -> Axes:
        """Each run's p99 against its rate, with the limits and the rate that one replica holds.

        Args:
            ax: The Axes to draw on. By default, those of a new figure.
        """
        from ..plot.rates import against_limits

        runs = [step.run for step in self._found.steps if step.purpose != "peak" and len(step.run.latencies)]
        lines = {NAMES[metric]: ([run.value(metric) for run in runs], ms) for metric, ms in self._limits.ms.items()}
        peak = max((answered_per_s(run) for run in self.runs), default=0.0)
        return against_limits([run.rate or 0 for run in runs], lines, self.rate, peak, f"Capacity of {self._name}", ax)
