"""Reading Triton's trace files, and turning the traces of a run's requests into columns."""

from __future__ import annotations

import itertools
import mmap
import re
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from .load import Columns

# A file that Triton is still writing is not yet JSON, and it never escapes other clients' request ids. So the two
# kinds of entry are picked out by their form.
_ENTRY = re.compile(
    rb'\{"id":(\d+),(?:"timestamps":\[\{"name":"(\w+)","ns":(\d+)\}\]'
    rb'|"model_name":"([^"]*)","model_version":-?\d+(?:,"request_id":"([^"]*)")?(?:,"parent_id":(\d+))?)\}'
)
_ARRIVALS = (b"HTTP_RECV_START", b"GRPC_WAITREAD_END", b"REQUEST_START")
_DEPARTURES = (b"HTTP_SEND_END", b"GRPC_SEND_END", b"INFER_RESPONSE_COMPLETE", b"REQUEST_END")
_EDGES = (b"QUEUE_START", b"COMPUTE_START", b"COMPUTE_INPUT_END", b"COMPUTE_OUTPUT_START", b"COMPUTE_END")
STAGES = ("queue", "input", "compute", "output")  # between those timestamps
_MOST_CALLS = 8  # of one step in one request; a decoupled step can call the next any number of times

Stamps = dict[bytes, int]  # nanoseconds on the server's clock, by Triton's name for the moment


def column(step: str, part: str) -> str:
    """The name of a column of `Run.requests`. The step "" is the model itself."""
    return f"{step}.{part}_ms" if step else f"{part}_ms"


def parts_of(path: Path) -> list[Path]:
    """The files in a folder, or a trace file together with its numbered parts NAME.0, NAME.1, ..."""
    if path.is_dir():
        return sorted(file for file in path.iterdir() if file.is_file())
    pattern = re.compile(re.escape(path.name) + r"(\.\d+)?")
    return sorted(file for file in path.parent.iterdir() if pattern.fullmatch(file.name) and file.is_file())


class Traces:
    """The traces of the requests whose ids are `prefix` and one of `numbers`. Its columns are in that order."""

    def __init__(self, prefix: str, numbers: np.ndarray) -> None:
        self._prefix = prefix.encode()
        self._places = {f"{prefix}{number}".encode(): place for place, number in enumerate(numbers.tolist())}
        self._arrived = np.zeros(len(numbers), np.int64)
        self._columns: Columns = defaultdict(lambda: np.full(len(numbers), np.nan, np.float32))
        self._sizes: dict[Path, int] = {}  # of the files that have been read
        self.steps: list[str] = []
        self.sources: set[Path] = set()  # the files that hold any of the run's requests

    @property
    def found(self) -> np.ndarray:
        """For each request, whether it has a trace."""
        return self._arrived > 0

    def read(self, path: Path) -> None:
        """Take in what is new in a trace file and its parts."""
        for file in parts_of(path):
            try:
                size = file.stat().st_size
                if size and size != self._sizes.get(file):
                    self._read_file(file)
                    self._sizes[file] = size
            except FileNotFoundError:  # another run has taken its own file away
                continue

    def _read_file(self, file: Path) -> None:
        stamps: dict[bytes, Stamps] = defaultdict(dict)
        children: dict[bytes, list[tuple[str, bytes]]] = defaultdict(list)
        roots = []
        with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as text:
            if text.find(self._prefix) < 0:
                return
            for entry in _ENTRY.finditer(text):
                trace, moment, nanoseconds, model, request_id, parent = entry.groups()
                if moment:
                    if nanoseconds != b"0":  # a moment that Triton did not note
                        stamps[trace][moment] = int(nanoseconds)
                elif parent:
                    children[parent].append((model.decode(errors="replace"), trace))
                elif request_id in self._places:
                    roots.append((self._places[request_id], trace))
        self.sources.add(file)
        for place, root in roots:
            family = [("", root)]
            for _, trace in family:  # it grows, to take in the steps of steps
                family.extend(children.pop(trace, ()))
            self._add(place, stamps[root], [(model, stamps[trace]) for model, trace in family])

    def _add(self, place: int, request: Stamps, calls: list[tuple[str, Stamps]]) -> None:
        arrived = next((request[moment] for moment in _ARRIVALS if moment in request), None)
        left = next((request[moment] for moment in _DEPARTURES if moment in request), None)
        if arrived is None or left is None:
            return
        self._arrived[place] = arrived
        self._columns["server_ms"][place] = (left - arrived) / 1e6
        # An ensemble, or an answer from the cache, has no execution of its own.
        executed = [(model, stamps) for model, stamps in calls if all(edge in stamps for edge in _EDGES)]
        counts: Counter[str] = Counter()
        for model, stamps in sorted(executed, key=lambda call: call[1][_EDGES[0]]):
            counts[model] += 1
            if counts[model] > _MOST_CALLS:
                continue
            step = model if counts[model] == 1 else f"{model}#{counts[model]}"
            if step not in self.steps:
                self.steps.append(step)
            edges = [arrived, *(stamps[edge] for edge in _EDGES)]
            for part, (start, end) in zip(("queued_at", *STAGES), itertools.pairwise(edges), strict=True):
                self._columns[column(step, part)][place] = (end - start) / 1e6

    def columns(self) -> Columns:
        """`arrived_s` counts from the first arrival on the server's clock, and `queued_at_ms` from the request's."""
        found = self.found
        if not found.any():
            return {}
        arrived = np.where(found, (self._arrived - self._arrived[found].min()) / 1e9, np.nan)
        return {"arrived_s": arrived, **self._columns}
