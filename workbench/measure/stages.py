"""Where requests spent their time: stages that follow one another, and add up to the latency."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .load import Columns
from .trace_files import STAGES, column

_LONG = 3  # times a step's usual execution


class Stage(NamedTuple):
    step: str  # "" for the model itself, and for what lies outside any step
    part: str

    @property
    def label(self) -> str:
        return f"{self.step}: {self.part}" if self.step else self.part


UNSENT = Stage("", "waiting to be sent")
SENT = Stage("", "from the send to the answer")
SERVER = Stage("", "rest of the server")
OUTSIDE = Stage("", "network and client")


def split(columns: Columns, steps: list[str] | None, chosen: np.ndarray) -> dict[Stage, np.ndarray]:
    """Each stage's milliseconds, for the chosen requests. Without traces, `steps` is None."""
    sent = columns["from_send_ms"][chosen].astype(float)
    unsent = columns["latency_ms"][chosen] - sent
    if steps is None:
        return {UNSENT: unsent, SENT: sent}
    server = np.minimum(columns["server_ms"][chosen], sent)  # Triton's last timestamp may follow the answer
    inside = _critical_path(columns, steps, chosen, server)
    return {UNSENT: unsent, **inside, SERVER: server - sum(inside.values()), OUTSIDE: sent - server}


def _edges(columns: Columns, step: str, chosen: np.ndarray) -> np.ndarray:
    """A step's five timestamps for each request, in milliseconds from its arrival."""
    return np.cumsum([columns[column(step, part)][chosen] for part in ("queued_at", *STAGES)], axis=0, dtype=float).T


def _critical_path(columns: Columns, steps: list[str], chosen: np.ndarray, end: np.ndarray) -> dict[Stage, np.ndarray]:
    """Steps can run side by side. Going back from the answer, only the one that was waited for counts."""
    if not steps:
        return {}
    edges = np.stack([_edges(columns, step, chosen) for step in steps])  # by step, request and timestamp
    computed = edges[:, :, -2].copy()  # the next step can start while this one's outputs are still being sent
    spent = np.zeros((len(steps), len(chosen), len(STAGES)))
    cursor = end.astype(float)
    for turn in range(len(steps)):
        ended = np.where(computed <= (cursor if turn else np.inf), computed, -np.inf)
        requests = np.flatnonzero(np.isfinite(ended.max(axis=0)))
        last = ended.argmax(axis=0)[requests]
        clipped = np.minimum(edges[last, requests], cursor[requests, None])
        spent[last, requests] = np.diff(clipped)
        cursor[requests] = clipped[:, 0]
        computed[last, requests] = np.nan
    stages = {}
    for step, (queue, inputs, compute, outputs) in zip(steps, spent.transpose(0, 2, 1), strict=True):
        stages[Stage(step, "queue")] = queue
        stages[Stage(step, "compute")] = compute
        stages[Stage(step, "input and output")] = inputs + outputs
    return stages


def behind_long_executions(columns: Columns, step: str, chosen: np.ndarray) -> float:
    """The mean milliseconds for which the chosen requests queued at a step while it ran far longer than usual.

    An execution is not long if the number of requests in its batch explains its time.
    """
    ran = np.flatnonzero(np.isfinite(columns[column(step, "queue")]))
    edges = _edges(columns, step, ran) + 1e3 * columns["arrived_s"][ran, None]
    order = np.argsort(edges[:, 1])
    starts, ends = edges[order, 1], edges[order, -2]
    firsts = np.flatnonzero(np.diff(starts, prepend=-np.inf) > 0.005)  # a batch's requests share its timestamps
    sizes = np.diff(firsts, append=len(starts))
    starts, ends = starts[firsts], ends[firsts]
    long = ends - starts > _LONG * np.median(ends - starts) * np.maximum(sizes / np.median(sizes), 1)
    if not long.any():
        return 0.0
    ends = np.maximum.accumulate(ends[long])
    starts = np.maximum(starts[long], np.concatenate([[-np.inf], ends[:-1]]))  # instances overlap
    total = np.cumsum(ends - starts)
    moments = np.column_stack([starts, ends]).ravel()
    so_far = np.column_stack([total - (ends - starts), total]).ravel()
    queued = edges[np.isin(ran, chosen), :2]
    return float(np.diff(np.interp(queued, moments, so_far)).sum() / len(chosen))
