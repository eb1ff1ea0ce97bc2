"""Having Triton trace the requests of a run, putting its settings back, and measuring what that cost."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import secrets
import time
import warnings
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from .._helpers import files
from .._helpers.display import number
from .._helpers.files import StrPath
from ..client.local_servers import TRACE_FILE
from ..errors import FormatError, InputError, WorkbenchError, WorkbenchWarning
from ..wire.management import TraceSettings
from ..wire.seam import Dispatcher, Event
from .load import Columns, Load, Records, drive
from .measurements import Measurements
from .trace_files import Traces, parts_of
from .workload import Workload

MOST_TRACES = 100_000  # Triton stops by itself after these, even if this process has died
_SETTINGS = {
    "trace_level": ["TIMESTAMPS"],
    "trace_rate": ["1"],
    "trace_count": [str(MOST_TRACES)],
    "log_frequency": ["499"],  # traces in each file; the odd number marks these settings as a run's
}
_TIMEOUT = 5  # seconds, as are the next four
_WRITING = 2.0
_WRITING_IF_CUT_SHORT = 0.2
_COMPARED = 1.0
_STALE = 3600


class _Numbering(Dispatcher[object]):
    """Numbers requests as they start, and notes the order in which they end, which is that of a run's records."""

    def __init__(self, inner: Dispatcher[object], ended: array[int]) -> None:
        self.pending = 0
        self._inner = inner
        self._ended = ended
        self._numbers = itertools.count()

    def start(self, request: object, token: object) -> None:
        self._inner.start(request, (next(self._numbers), token))
        self.pending = self._inner.pending

    def wait(self, seconds: float) -> list[Event]:
        events = self._inner.wait(seconds)
        self.pending = self._inner.pending
        self._ended.extend(event.token[0] for event in events if event.last)
        return [event._replace(token=event.token[1]) for event in events]

    def close(self) -> None:
        self._inner.close()


class Tracing:
    """The tracing of one run. `trace` is True, or where this machine sees the server's trace file."""

    def __init__(self, workload: Workload, trace: bool | StrPath) -> None:
        if not isinstance(trace, bool | str | os.PathLike):
            raise InputError(f"trace= takes True or the path of the server's trace file, got {trace!r:.40}.")
        endpoint = workload.caller.endpoint
        if endpoint.management is None:
            raise InputError("trace= needs a Triton server. Start one with wb.serve(...), or leave trace= out.")
        endpoint.management.require("trace", "trace=")
        self._workload = workload
        self._management = endpoint.management
        self._before = self._management.trace_settings(endpoint.name, timeout=_TIMEOUT)
        server_file = "".join(self._before.get("trace_file", ()))
        if not server_file:
            raise InputError(
                f"trace= needs a trace file, and {endpoint.url} was started without one. Start it with "
                "--trace-config triton,file=/traces/trace.json (and not mode=opentelemetry), or leave trace= out: "
                "run.tail() finds slow rows without it."
            )
        nearby = urlsplit(endpoint.url).hostname in ("127.0.0.1", "localhost", "::1")
        self._path = None
        if not isinstance(trace, bool):
            self._path = files.local_path(trace)
            if not self._path.parent.is_dir():
                raise InputError(f"there is no folder {self._path.parent}. Pass trace=True, and run.tail(path) later.")
        elif nearby and Path(server_file).is_absolute() and os.access(Path(server_file).parent, os.R_OK):
            self._path = Path(server_file)
        self._disposable = nearby and self._path == Path(server_file) and Path(server_file).name == TRACE_FILE
        self._ended = array("I")
        self._interrupted = False
        self.columns: Columns = {}
        self.facts: dict[str, Any] = {"prefix": f"wb-{secrets.token_hex(6)}-", "file": server_file, "steps": []}

    @contextlib.contextmanager
    def switched_on(self, dispatcher: Dispatcher[object]) -> Iterator[Dispatcher[object]]:
        """What the workload sends in this block, through the dispatcher that it gives, has an id and is traced."""
        try:
            self._management.trace_settings(self._workload.caller.name, _SETTINGS, _TIMEOUT)
            self._workload.give_ids(f"{self.facts['prefix']}{count}" for count in itertools.count())
            yield _Numbering(dispatcher, self._ended)
        except BaseException:
            self._switch_off()
            self.collect(Records(interrupted=True))  # to remove the files
            raise
        self._switch_off()

    def _switch_off(self) -> None:
        try:
            self._put_back()
        except KeyboardInterrupt:
            self._interrupted = True
            self._put_back()
        self._workload.give_ids(None)

    def _put_back(self) -> None:
        """Triton does not say which settings were the model's own. Those that differ from the server's were."""
        name = self._workload.caller.name
        was_a_run = self._before.get("log_frequency") == _SETTINGS["log_frequency"]  # that died, or is still going
        try:
            inherited = self._management.trace_settings(name, {key: [] for key in _SETTINGS}, _TIMEOUT)
            own: TraceSettings = {key: self._before[key] for key in _SETTINGS if self._before[key] != inherited[key]}
            if own and not was_a_run:
                self._management.trace_settings(name, own, _TIMEOUT)
        except WorkbenchError as error:
            before = {key: self._before[key] for key in _SETTINGS}
            message = f"model {name!r}: its trace settings could not be put back to {before}: {error}"
            warnings.warn(message, WorkbenchWarning, stacklevel=2)

    def collect(self, records: Records) -> None:
        """Read the traces, if they can be seen from here. Triton writes the last once its settings are put back."""
        numbers = np.array(self._ended)[: len(records.error)]
        self.columns = {"request_number": numbers}
        if self._path is None:
            return
        traces = Traces(self.facts["prefix"], numbers)
        expected = (np.array(records.error) == 0) & (numbers < MOST_TRACES)
        deadline = time.monotonic() + (_WRITING_IF_CUT_SHORT if records.interrupted else _WRITING)
        try:
            traces.read(self._path)
            while not traces.found[expected].all() and time.monotonic() < deadline:
                time.sleep(0.02)
                traces.read(self._path)
            if self._disposable:
                _remove(self._path, traces.sources)
        except OSError as error:  # the run is worth keeping all the same
            self.facts["unreadable"] = str(error)
        except KeyboardInterrupt:
            records.interrupted = True
        self.columns |= traces.columns()
        self.facts["steps"] = traces.steps

    def measure_cost(self, dispatcher: Dispatcher[object], load: Load, records: Records) -> None:
        """Send the run's first requests again, now that they are not traced."""
        records.interrupted |= self._interrupted
        workload = self._workload
        traced = records.columns()
        order = np.argsort(traced["start_s"])
        first = order[traced["start_s"][order] < _COMPARED]
        from_cache = workload.cached and workload.repeats
        if records.interrupted or from_cache or not len(first):
            return
        workload.rewind(records.first_request)
        again = drive(workload, dispatcher, dataclasses.replace(load, duration=None, requests=len(first)))
        records.interrupted = again.interrupted
        if again.answered == len(first) and not traced["error"][first].any():
            self.facts["cost"] = {
                "requests": len(first),
                "traced": _speed({name: values[first] for name, values in traced.items()}),
                "untraced": _speed(again.columns()),
            }


def _remove(path: Path, sources: set[Path]) -> None:
    """Remove a run's own files from a local server, and those that runs which were cut short left long ago."""
    for file in parts_of(path):
        with contextlib.suppress(FileNotFoundError):
            if file != path and (file in sources or file.stat().st_mtime < time.time() - _STALE):
                file.unlink()


def _speed(columns: Columns) -> dict[str, float]:
    seconds = float((columns["start_s"] + columns["latency_ms"] / 1e3).max())
    return {"p50_ms": float(np.median(columns["latency_ms"])), "requests_per_s": len(columns["error"]) / seconds}


def add_traces(run: Measurements, path: StrPath) -> None:
    """Give a run the traces in a file that was fetched from its server."""
    if "trace" not in run.facts:
        raise InputError("this run's requests were not traced. Measure again with wb.bench(..., trace=True).")
    facts = run.facts["trace"]
    traces = Traces(facts["prefix"], run.columns["request_number"])
    with files.os_errors("read", files.local_path(path)):
        traces.read(files.local_path(path))
    if not traces.found.any():
        raise FormatError(f"{path} holds no trace of this run's requests. {_how_to_fetch(facts)}")
    if traces.found.sum() >= traced_count(run):
        run.columns = run.columns | traces.columns()
        facts["steps"] = traces.steps


def traced_count(run: Measurements) -> int:
    """How many of a run's requests have a trace."""
    return int(np.isfinite(run.columns["server_ms"]).sum()) if "server_ms" in run.columns else 0


def _how_to_fetch(facts: dict[str, Any]) -> str:
    return (
        f"Triton writes them to numbered files on its own machine, {facts['file']}.0 and so on: copy those into a "
        "folder, and call run.tail(folder)."
    )


def sentences(run: Measurements) -> Iterator[str]:
    """What a traced run lacks, and what tracing cost."""
    facts = run.facts.get("trace")
    if not facts:
        return
    count = traced_count(run)
    if "unreadable" in facts and not count:
        yield f"The trace file could not be read: {facts['unreadable']}."
    if not count:
        yield f"The run has no traces yet. {_how_to_fetch(facts)}"
    elif count < len(run.latencies):
        yield f"{count:,} of the {len(run):,} requests have a trace."
    if "cost" not in facts:
        yield "The run was traced, which takes time; how much was not measured."
        return
    traced, untraced = facts["cost"]["traced"], facts["cost"]["untraced"]
    figures = f"a median of {number(traced['p50_ms'])} ms traced, and {number(untraced['p50_ms'])} ms"
    change = f"{traced['requests_per_s'] / untraced['requests_per_s'] - 1:+.0%}"
    throughput = "" if run.rate else f"; with tracing, the throughput differed by {change}"
    yield (
        f"The cost of tracing: the first {facts['cost']['requests']:,} requests took {figures} when sent again "
        f"with the settings put back{throughput}."
    )
