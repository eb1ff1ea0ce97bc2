"""Finding the rows of the data that are slow whenever they are sent.

Rows go round in one order, so those that queue behind a slow row, or share its batch, are slow every time too. So
are those that meet a pause at every hundredth call. `check` tells them apart, by sending the suspects again, alone.
"""

from __future__ import annotations

import time
from typing import NamedTuple

import numpy as np

from ..wire.seam import Dispatcher
from .load import Columns, Load, Records, drive
from .measurements import Measurements
from .workload import Workload

SLOW = 1.5  # times the typical request's time
_CHANCE = 0.001  # that noise alone makes any row of a run a suspect
_SECONDS, _SECONDS_IF_TRACED = 1.0, 3.0  # for sending suspects again
_TYPICAL_ROWS = 5
_MOST_ON_ONE_SEND = 64  # suspects


class SlowRows(NamedTuple):
    extra_ms: dict[int, float]  # by row, the slowest first: what it takes alone, beyond `typical_ms`
    typical_ms: float
    unproven: list[int]  # slow each time, but never alone


class _Sends(NamedTuple):
    """The requests that succeeded."""

    rows: np.ndarray
    ms: np.ndarray  # from the send
    sent: np.ndarray  # seconds
    ended: np.ndarray

    def overlapping(self, chosen: np.ndarray | slice) -> np.ndarray:
        """For each request, how many of the chosen ones were in flight with it. It may be one of them."""
        begun = np.searchsorted(np.sort(self.sent[chosen]), self.ended)
        return begun - np.searchsorted(np.sort(self.ended[chosen]), self.sent, "right")


def in_flight(columns: Columns) -> tuple[np.ndarray, np.ndarray]:
    """When each request was sent, and when it ended, in seconds."""
    ended = columns["start_s"] + columns["latency_ms"].astype(float) / 1e3
    return ended - columns["from_send_ms"].astype(float) / 1e3, ended


def _sends(columns: Columns) -> _Sends:
    sent, ended = in_flight(columns)
    ok = columns["error"] == 0
    return _Sends(columns["row"][ok], columns["from_send_ms"][ok], sent[ok], ended[ok])


def _suspects(sends: _Sends, on_one_send: bool = False) -> list[int]:
    """The rows that were slow each time, more so than chance explains. The slowest come first."""
    rows, which, counts = np.unique(sends.rows, return_inverse=True, return_counts=True)
    fastest = np.full(len(rows), np.inf)
    np.minimum.at(fastest, which, sends.ms)
    slow = fastest > SLOW * np.median(sends.ms)
    # Noise is what is slow without having been in flight with such a row.
    others = ~slow[which]
    noise = np.sort(sends.ms[others & (sends.overlapping((slow & (counts > 1))[which]) == 0)])
    as_slow = (len(noise) - np.searchsorted(noise, fastest) + 1) / (others.sum() + 1)
    beyond_chance = len(rows) * as_slow**counts < _CHANCE
    order = np.argsort(-fastest)
    suspected = slow & beyond_chance
    if on_one_send:
        suspected[order[:_MOST_ON_ONE_SEND]] |= slow[order[:_MOST_ON_ONE_SEND]]
    return [int(row) for row in rows[order][suspected[order]]]


def check(workload: Workload, dispatcher: Dispatcher[object], records: Records, traced: bool) -> dict[str, object]:
    """Send the suspects one at a time, beside a few typical rows. Returns the facts for the run.

    A traced run is there to explain its tail, so it also checks rows that it sent too seldom to suspect.
    """
    if workload.made_up or workload.cached or records.interrupted or not records.answered:
        return {}
    sends = _sends(records.columns())
    suspects = _suspects(sends, on_one_send=traced)
    if not suspects:
        return {}
    seconds, tries = (_SECONDS_IF_TRACED, 3) if traced else (_SECONDS, 2)
    deadline = time.monotonic() + seconds

    def alone(row: int) -> float:
        workload.rewind(workload.place_of(row))
        again = drive(workload, dispatcher, Load(1, requests=1))
        if again.interrupted:
            raise KeyboardInterrupt
        return again.service[0] if again.answered else np.nan

    middle = np.argsort(np.abs(sends.ms - np.median(sends.ms)))[:_TYPICAL_ROWS]
    typical_times: list[float] = []
    for row in sends.rows[middle].tolist():
        if not typical_times or time.monotonic() < deadline - seconds / 2:
            typical_times.append(alone(row))
    typical = float(np.median(typical_times))
    checked = []
    for row in suspects:
        if np.isnan(typical) or time.monotonic() > deadline:
            break
        times = [alone(row)]
        between = []  # a typical row's times; if those are as long, it is the machine that is slow just now
        while len(times) < tries and times[-1] > SLOW * typical:
            between.append(alone(int(sends.rows[middle[0]])))
            times.append(alone(row))
        if not np.isnan(times).any():
            stands_out = bool(between) and min(times) > SLOW * min(between)
            checked.append([row, min(times) if stands_out else typical])
    return {"sent_alone": {"typical_ms": typical, "rows": checked}} if checked else {}


def find(run: Measurements) -> SlowRows:
    """What a run, and the rows that it sent again, show."""
    if "row" not in run.columns or not run.facts["input"]["fair_rows"] or run.cached:
        return SlowRows({}, np.nan, [])
    sends = _sends(run.columns)
    alone = sends.overlapping(slice(None)) <= 1
    median = float(np.median(sends.ms))
    again = run.facts.get("sent_alone", {})
    checked = {int(row): float(ms) for row, ms in again.get("rows", ())}
    typical = again.get("typical_ms") or (float(np.median(sends.ms[alone])) if alone.any() else median)
    extra_ms = {}
    unproven = []
    for row in dict.fromkeys([*checked, *_suspects(sends)]):
        own = sends.rows == row
        lone = [checked[row]] if row in checked else sends.ms[own & alone].tolist()
        # What it adds alone must also be a fair part of what it added in the run, or it mostly waited there.
        least = max((SLOW - 1) * typical, 0.1 * (float(sends.ms[own].min()) - median))
        if not lone:
            unproven.append(row)
        elif np.median(lone) - typical > least:
            extra_ms[row] = float(np.median(lone)) - typical
    return SlowRows(dict(sorted(extra_ms.items(), key=lambda item: -item[1])), typical, unproven)


def added_ms(run: Measurements, slow: SlowRows, chosen: np.ndarray) -> np.ndarray:
    """For each chosen request, the extra time of the slow rows that were in flight with it, its own included."""
    sent, ended = in_flight(run.columns)
    heavy = np.flatnonzero(np.isin(run.columns["row"], list(slow.extra_ms)))
    extra = np.array([slow.extra_ms[row] for row in run.columns["row"][heavy].tolist()])

    def extra_before(times: np.ndarray, moments: np.ndarray) -> np.ndarray:
        order = np.argsort(times[heavy])
        return np.concatenate([[0], np.cumsum(extra[order])])[np.searchsorted(times[heavy][order], moments)]

    return extra_before(sent, ended[chosen]) - extra_before(ended, run.columns["start_s"][chosen])
