"""System shared memory around either protocol: only the headers cross the socket."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import re
import secrets
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .. import files, tensors
from ..errors import ModelError, NotFoundError, SetupError, WorkbenchError
from ..signature import check_size
from .base import Arrays, Call, Reply, Transport
from .kserve import KServe, assemble

_FOLDER = Path("/dev/shm")


def _owner() -> str:
    return f"workbench_{Path('/proc/self/ns/pid').stat().st_ino}_"


class _Region:
    """Memory mapped here and by the server. Its file is gone once both have it, so no crash can leave one."""

    def __init__(self, wire: KServe, size: int) -> None:
        self.name, self.size = f"{_owner()}{os.getpid()}_{secrets.token_hex(4)}", size
        path = _FOLDER / self.name
        with files.os_errors(f"reserve {size} bytes in", _FOLDER):
            descriptor = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
            try:
                os.posix_fallocate(descriptor, 0, size)  # a full /dev/shm would otherwise be a SIGBUS later
                wire.ask("SystemSharedMemoryRegister", name=self.name, key=f"/{self.name}", offset=0, byte_size=size)
                self.memory = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
            finally:
                os.close(descriptor)
                path.unlink()


def _release(wire: KServe, regions: list[_Region]) -> None:
    while regions:
        region = regions.pop()
        del region.memory
        with contextlib.suppress(WorkbenchError):
            wire.ask("SystemSharedMemoryUnregister", timeout=2, name=region.name)


class SharedMemory(Transport):
    """Regions are kept from call to call, since mapping one costs as much as filling it, until `close`."""

    def __init__(self, wire: KServe) -> None:
        if not hasattr(os, "posix_fallocate") or not _FOLDER.is_dir():
            raise SetupError("shared_memory=True needs Linux, and a server on the same machine.")
        self.wire, self.address, self.url, self.timeout, self.uploads = (
            wire,
            wire.address,
            wire.url,
            wire.timeout,
            wire.uploads,
        )
        self._idle: list[_Region] = []
        self._spent: list[_Region] = []  # the server may still write to these
        self._sizes: dict[Any, dict[str, int]] = {}
        self._swept = False
        for regions in (self._idle, self._spent):
            weakref.finalize(self, _release, wire, regions)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedMemory, (self.wire,)

    def ask(self, method: str, timeout: float | None = None, **fields: Any) -> dict[str, Any]:
        return self.wire.ask(method, timeout, **fields)

    def prepare(self, call: Call, arrays: Arrays, datatypes: Mapping[str, str]) -> Any:
        sizes = {name: tensors.wire_size(array, datatypes[name]) for name, array in arrays.items()}
        check_size(sum(sizes.values()))
        return call, arrays, datatypes, sizes

    def stream(self, prepared: Any, timeout: float) -> Iterator[Reply]:
        return map(self.wire.decode, self.wire.stream(self.wire.prepare(*prepared[:3]), timeout))

    def decode(self, raw: Reply) -> Reply:
        return raw

    def send(self, prepared: Any, timeout: float) -> Reply:
        """Outputs go through memory too once a first reply to inputs of these shapes has shown their size."""
        call, arrays, *_ = prepared
        key = (*call[:3], *(array.shape for array in arrays.values()))
        outputs = self._sizes.get(key, {}) if call.repeatable and not call.top_k else {}
        try:
            reply = self._send(prepared, outputs, timeout)
        except (ModelError, NotFoundError) as error:
            if not (call.repeatable and re.search("shared.memory", str(error), re.IGNORECASE)):
                raise
            _release(self.wire, self._idle)  # an output has grown, or the server has restarted
            reply = self._send(prepared, {}, timeout)
        if len(self._sizes) > 1024:
            self._sizes.clear()
        if not call.top_k and all(array.dtype != object for array in reply.outputs.values()):
            self._sizes[key] = {name: max(array.nbytes, 1) for name, array in reply.outputs.items()}
        return reply

    def _send(self, prepared: Any, outputs: dict[str, int], timeout: float) -> Reply:
        call, arrays, datatypes, sizes = prepared
        places, end = {}, 0
        for side, named in (("input", sizes), ("output", outputs)):
            for name, size in named.items():
                places[side, name], end = slice(end, end + size), end + size + -size % 64
        region = self._take(max(end, 1))
        pool = self._spent
        try:
            for name, array in arrays.items():
                region.memory[places["input", name]] = np.frombuffer(tensors.to_wire(array, datatypes[name]), np.uint8)
            placed = tuple((*key, region.name, at.start, at.stop - at.start) for key, at in places.items())
            call = call._replace(placed=placed, outputs=tuple(outputs) or call.outputs)
            head, buffers = self.wire.unpack(self.wire.send(self.wire.prepare(call, arrays, datatypes), timeout))
            if outputs:
                buffers = [
                    region.memory[places["output", name]][: math.prod(shape) * tensors.item_size(datatype)].copy().data
                    for name, datatype, shape in head.outputs
                ]
            pool = self._idle
            return assemble(head, buffers)
        except (ModelError, NotFoundError):
            pool = self._idle  # the server has answered, so it is done with the region
            raise
        finally:
            pool.append(region)

    def _take(self, size: int) -> _Region:
        if not self._swept:
            self._swept = True
            self._sweep()
        with contextlib.suppress(IndexError):
            region = self._idle.pop()
            if region.size >= size:
                return region
            _release(self.wire, [region])
        return _Region(self.wire, size)

    def _sweep(self) -> None:
        """Unregister the regions of clients on this machine that were killed."""
        regions = self.wire.ask("SystemSharedMemoryStatus").get("regions", ())
        for name in (region if isinstance(region, str) else region["name"] for region in regions):
            if (match := re.match(rf"{_owner()}(\d+)_", name)) and not Path("/proc", match[1]).exists():
                self.wire.ask("SystemSharedMemoryUnregister", name=name)

    def close(self) -> None:
        _release(self.wire, self._idle)
        _release(self.wire, self._spent)
        self.wire.close()
