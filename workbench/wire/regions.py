"""Regions of system shared memory, from their registration with the server to their release."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np

from .._helpers import files, forks
from ..errors import ConnectionLost, SetupError, WorkbenchError
from .management import Management

_FOLDER = Path("/dev/shm")
_MOST_RETIRED = 8  # regions that the server still holds; past this, tensors go in the requests for a while
_COUNTS_USERS = (2, 51)  # from this version on, Triton is known not to unmap a region that a request still uses
_CLOSING_SECONDS, _CLEANING_SECONDS = 5, 600


def _owner() -> str:
    return f"workbench_{Path('/proc/self/ns/pid').stat().st_ino}_"


class Region:
    """Memory mapped here and by the server. Its file is gone once both have it, so no crash can leave one."""

    def __init__(self, server: Management, name: str, size: int) -> None:
        self.name = name
        self.size = size
        path = _FOLDER / name
        with files.os_errors(f"reserve {size} bytes in", _FOLDER):
            try:
                with open(path, "x+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                    os.posix_fallocate(file.fileno(), 0, size)  # a full /dev/shm would otherwise be a SIGBUS later
                    server.register_region(name, size)
                    self.memory = np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)
            finally:
                path.unlink(missing_ok=True)

    def read(self, place: slice, size: int) -> memoryview:
        """A copy of the first `size` bytes of a place."""
        return self.memory[place][:size].copy().data


class Regions:
    """One client's regions. They are kept from call to call, since mapping one costs as much as filling it."""

    def __init__(self, server: Management, close_connections: Callable[[], None]) -> None:
        if not hasattr(os, "posix_fallocate") or not _FOLDER.is_dir():
            raise SetupError("shared_memory=True needs Linux, and a server on the same machine.")
        self._server = server
        self._close_connections = close_connections
        self._idle: list[Region] = []
        self._live: set[str] = set()  # idle or in use
        self._retired: set[str] = set()  # to be unregistered; the server holds on to one that a request uses
        self._safe_to_release: bool | None = None
        for names in (self._live, self._retired):
            weakref.finalize(self, _unregister, server, names)
        forks.watch(self)

    def take(self, size: int) -> Region | None:
        """A region for one request, or None while the server holds too many for requests that were given up."""
        with contextlib.suppress(IndexError):
            region = self._idle.pop()
            if region.size >= size and region.name in self._live:
                return region
            self.retire(region)
        if self._safe_to_release is None:
            self._meet_server()
        if self._safe_to_release:
            _unregister(self._server, self._retired)
        if len(self._retired) >= _MOST_RETIRED:
            return None
        name = f"{_owner()}{os.getpid()}_{secrets.token_hex(4)}"
        try:
            self._live.add(name)
            return Region(self._server, name, size)
        except BaseException:
            self._retire(name)
            raise

    def give_back(self, region: Region) -> None:
        """The server has answered, so it is done with the region."""
        if region.name in self._live:
            self._idle.append(region)

    def retire(self, region: Region) -> None:
        """The server may still write to the region, so it serves no other request."""
        del region.memory
        self._retire(region.name)

    def _retire(self, name: str) -> None:
        if name in self._live:
            self._retired.add(name)
            self._live.discard(name)

    def retire_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self.retire(self._idle.pop())

    def _meet_server(self) -> None:
        version = re.findall(r"\d+", self._server.server_metadata().get("version", ""))
        self._sweep()
        self._safe_to_release = tuple(map(int, version[:2])) >= _COUNTS_USERS

    def _sweep(self) -> None:
        """Unregister the regions of processes on this machine that were killed, as a pool's workers are."""
        for name in self._server.regions(timeout=2):
            ours = re.match(rf"{_owner()}(\d+)_", name)
            if ours and not Path("/proc", ours[1]).exists():
                _unregister(self._server, {name})

    def close(self) -> None:
        """Release every region. Those that the server is still using go as soon as it is done."""
        self.retire_idle()
        for name in list(self._live):
            self._retire(name)
        _unregister(self._server, self._retired)
        with contextlib.suppress(WorkbenchError):
            self._sweep()
        if self._retired:
            cleaner = threading.Thread(target=self._clean, name="workbench-regions", daemon=True)
            cleaner.start()
            cleaner.join(_CLOSING_SECONDS)

    def _clean(self) -> None:
        deadline = time.monotonic() + _CLEANING_SECONDS
        while self._retired and time.monotonic() < deadline:
            time.sleep(0.05)
            _unregister(self._server, self._retired)
        self._close_connections()

    def after_fork(self) -> None:
        for held in (self._idle, self._live, self._retired):
            held.clear()
        self._safe_to_release = None


def _unregister(server: Management, names: set[str]) -> None:
    """Try each once. Those that are left in `names` are still in use, or the server did not answer."""
    accepted = set()
    for name in list(names):
        with contextlib.suppress(WorkbenchError):
            try:
                server.unregister_region(name, timeout=2)
                accepted.add(name)
            except ConnectionLost:  # the server has gone, and its regions with it
                names.discard(name)
    if accepted:
        # Where an older server refuses, a newer one agrees, and holds the region until its request has ended.
        with contextlib.suppress(WorkbenchError):
            accepted.difference_update(server.regions(timeout=2))
        names.difference_update(accepted)
