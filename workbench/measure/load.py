"""Sending a workload, in a closed or an open loop, and recording each request."""

from __future__ import annotations

import itertools
import math
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..client.model import Model, caller_of
from ..errors import ConnectionLost, InputError, WorkbenchError
from ..wire.seam import Dispatcher, Event
from . import stats
from .workload import Workload

Columns = dict[str, np.ndarray]
_TICK = 0.1
_FIRST_ROUND = 8  # requests
_RESEND_SECONDS = 1.0
_MOST_CONNECTIONS, _MOST_THREADS = 2**16, 2**12


def check_concurrency(model: Model, concurrency: int) -> None:
    """Refuse more requests in flight than a machine has ports or threads for."""
    most = _MOST_CONNECTIONS if caller_of(model).endpoint.remote else _MOST_THREADS
    if concurrency > most:
        raise InputError(f"concurrency={concurrency} is more than one process can keep in flight. Use at most {most}.")


def pace(rate: float, poisson: bool = False, phase: float = 0, seed: int = 0) -> Iterator[float]:
    """When each request is due, in seconds from the start. `phase` shifts an even pace by part of one interval."""
    if not poisson:
        return ((index + phase) / rate for index in itertools.count())
    random = np.random.default_rng(seed)
    gaps = itertools.chain.from_iterable(random.exponential(1 / rate, 1024).tolist() for _ in itertools.count())
    return itertools.accumulate(gaps)


@dataclass
class Load:
    """At most `concurrency` requests are in flight. With `rate`, each waits for its turn too."""

    concurrency: int
    rate: float | None = None
    poisson: bool = False
    duration: float | None = None
    requests: int | None = None
    phase: float = 0
    seed: int = 0


class _Sent:
    """A request in flight. Times are seconds from the start of the run."""

    __slots__ = ("due", "error", "reply_ms", "row", "sent")

    def __init__(self, due: float, sent: float, row: int, streams: bool) -> None:
        self.due, self.sent, self.row = due, sent, row
        self.reply_ms = array("f") if streams else None  # from the due time
        self.error: WorkbenchError | None = None


class Records:
    """One entry for each request that has ended, in flat arrays: 25 bytes a request, and 4 a reply of a stream."""

    def __init__(self, interrupted: bool = False) -> None:
        self.start = array("d")  # seconds from the start of the run
        self.latency = array("f")  # milliseconds from the due time
        self.service = array("f")  # and from the send
        self.row = array("q")  # the row of the data that it began with
        self.error = array("B")
        self.first = array("f")  # for streams: milliseconds to the first reply
        self.between = array("f")  # and between the later ones
        self.replies = array("I")
        self.reply_ms = array("f")  # every reply, request after request, in milliseconds from the due time
        self.kinds: list[str] = [""]  # `error` is an index into this
        self.messages: dict[str, str] = {}
        self.elapsed = self.cpu = 0.0
        self.unsent = 0
        self.first_request = 0  # its number in the workload
        self.rows = np.empty(0, np.int64)  # the different rows that were sent, by their numbers in the sample
        self.versions: set[str] = set()  # of the model, as the replies named them
        self.resent = 0  # how many requests `resend_stalled` sent after the run
        self.slowest_resent_ms = 0.0
        self.capped = False  # whether requests waited for room in flight
        self.interrupted = interrupted

    @property
    def answered(self) -> int:
        """How many requests succeeded."""
        return self.error.count(0)

    def code(self, error: WorkbenchError) -> int:
        if error.kind not in self.messages:
            self.kinds.append(error.kind)
            self.messages[error.kind] = str(error)[:300]
        return self.kinds.index(error.kind)

    def add(self, request: _Sent, ended: float, error: WorkbenchError | None) -> None:
        if request.reply_ms is not None:
            times = array("f") if error else request.reply_ms
            self.first.append(times[0] if times else math.nan)
            self.between.append((times[-1] - times[0]) / (len(times) - 1) if len(times) > 1 else math.nan)
            self.replies.append(len(times))
            self.reply_ms.extend(times)
        self.row.append(request.row)
        self.start.append(request.due)
        self.latency.append((ended - request.due) * 1e3)
        self.service.append((ended - request.sent) * 1e3)
        self.error.append(self.code(error) if error else 0)

    def renumber(self, places: np.ndarray) -> None:
        """The requests were drawn from the rows at these places of the data. Name the rows as the data does."""
        rows = np.asarray(self.row)  # a view
        rows[:] = places[rows]

    def reply_times(self) -> np.ndarray:
        """`reply_ms`, for the requests in `columns`."""
        return np.array(self.reply_ms)[: np.sum(self.replies[: len(self.error)], dtype=np.int64)]

    def columns(self) -> Columns:
        named: dict[str, Sequence[float]] = {
            "start_s": self.start,
            "latency_ms": self.latency,
            "from_send_ms": self.service,
            "error": self.error,
            "row": self.row,
        }
        if self.replies:
            named |= {"first_reply_ms": self.first, "between_replies_ms": self.between, "replies": self.replies}
        count = len(self.error)  # the last to be appended, should an interrupt have come in between
        columns = {name: np.array(values)[:count] for name, values in named.items()}
        if columns["row"].max(initial=0) < 2**31:
            columns["row"] = columns["row"].astype(np.int32)
        return columns


def drive(
    workload: Workload, dispatcher: Dispatcher[object], load: Load, enough: Callable[[Records], bool] | None = None
) -> Records:
    """Run the load to its end, or until `enough`, which is asked ten times a second, says so.

    An interrupt ends it at once, with the requests that were done.
    """
    records = Records()
    clock = time.perf_counter
    schedule = pace(load.rate, load.poisson, load.phase, load.seed) if load.rate else None
    due = next(schedule) if schedule else 0.0
    horizon = load.duration or math.inf  # no request comes due after this
    left = load.requests or math.inf
    requests, first_rows, streams = workload.requests, workload.first_rows, workload.streams
    start = dispatcher.start
    room = load.concurrency
    events: list[Event] = []
    records.first_request = workload.place
    workload.versions = records.versions
    tick = _TICK
    cpu = time.process_time()
    origin = clock()
    try:
        while True:
            now = clock() - origin
            while left and dispatcher.pending < room:
                if schedule is None:
                    due = now
                if due >= horizon:
                    left = 0
                elif due <= now:
                    prepared = next(requests)
                    now = clock() - origin
                    start(prepared, _Sent(due if schedule else now, now, next(first_rows), streams))
                    left -= 1
                    due = next(schedule) if schedule else due
                else:
                    break
            _record(records, workload, events, origin)  # after sending, so that the server never waits for this
            if now >= tick:
                records.elapsed = now
                tick = now + _TICK
                if enough and enough(records):
                    horizon = min(horizon, now)
                if left and schedule and due < now - _TICK:
                    records.capped |= dispatcher.pending >= room
                    if now > 3 * horizon + 1:  # a backlog this long is not worth waiting for
                        overdue = max(horizon - due, 0) * (load.rate or 0)
                        records.unsent = math.ceil(min(overdue, left))
                        left = 0
            if not dispatcher.pending and (not left or (schedule and due >= horizon)):
                break
            waits = schedule and left and dispatcher.pending < room
            events = dispatcher.wait(min(due - (clock() - origin), _TICK) if waits else _TICK)
    except KeyboardInterrupt:
        records.interrupted = True
    records.elapsed, records.cpu = clock() - origin, time.process_time() - cpu
    sent = len(records.error) + dispatcher.pending
    records.rows = workload.rows_in(records.first_request, sent)
    workload.skip(sent)
    return records


def resend_stalled(workload: Workload, dispatcher: Dispatcher[object], records: Records, concurrency: int) -> None:
    """Send again, one at a time, the requests that seemed to meet a stall. If one is as slow again, it was none."""
    if workload.made_up or records.interrupted:
        return
    columns = records.columns()
    ended = columns["start_s"] + columns["latency_ms"] / 1e3
    stall = stats.longest_stall(ended - columns["from_send_ms"] / 1e3, ended)
    if not stall.seconds:
        return
    sent_before = int(np.count_nonzero(columns["start_s"] < columns["start_s"][stall.request]))
    workload.rewind(records.first_request + sent_before)
    again = drive(workload, dispatcher, Load(1, duration=_RESEND_SECONDS, requests=min(concurrency, workload.period)))
    records.resent = len(again.error)
    records.slowest_resent_ms = max(again.latency, default=0.0)
    records.interrupted = again.interrupted


def _record(records: Records, workload: Workload, events: list[Event], origin: float) -> None:
    lost = 0
    for request, at, reply, error, last in events:
        at -= origin
        try:
            if reply is not None and workload.check(reply) and request.reply_ms is not None:
                request.reply_ms.append((at - request.due) * 1e3)
        except WorkbenchError as fault:
            request.error = request.error or fault
        if last:
            records.add(request, at, request.error or error)
            lost += isinstance(error, ConnectionLost)
    if lost and lost == len(events):
        time.sleep(0.001)  # no spinning against a server that is down


def warm_up(workload: Workload, dispatcher: Dispatcher[object], load: Load, seconds: float) -> Records:
    """Open the connections and wake the model, for about `seconds`.

    It sends rows from far ahead and then goes back, so that every run measures the same rows in the same order.
    """
    if not seconds:
        return Records()
    if workload.cached:  # a row that came again would be answered by the cache
        return _wake(workload, dispatcher, load, seconds)
    place = workload.place
    workload.rewind(place + workload.period // 2)
    records = _wake(workload, dispatcher, load, seconds)
    workload.rewind(place)
    return records


def _wake(workload: Workload, dispatcher: Dispatcher[object], load: Load, seconds: float) -> Records:
    """A small first round shows the model's pace. The rest keeps no more in flight than it answers in `seconds`."""
    most = min(load.concurrency, 4) if load.rate else load.concurrency
    few = min(most, _FIRST_ROUND)
    first = drive(workload, dispatcher, Load(few, requests=few))
    if first.interrupted or first.elapsed > 5 * seconds:
        return first
    width = min(max(int(2 * seconds * few / first.elapsed), few), most)
    return drive(workload, dispatcher, Load(width, duration=seconds))
