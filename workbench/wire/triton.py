"""A Triton server and its models, behind the seam."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from ..errors import WorkbenchError
from ..tensors.description import Description
from .address import Address
from .http import Http
from .kserve import KServe
from .management import IndexEntry, Management
from .seam import Arrays, Call, Dispatcher, Endpoint, Reply, Service
from .shared_memory import SharedMemory


def _wire(address: Address) -> KServe:
    if address.scheme.startswith("grpc"):
        from .grpc import Grpc  # protobuf and jh2 take a while to import

        return Grpc(address)
    return Http(address)


class Triton(Service):
    """The connections to one server. A pickled copy opens its own."""

    management: Management

    def __init__(self, address: Address, shared_memory: bool = False) -> None:
        self.address = address
        self._shared_memory = shared_memory
        wire = _wire(address)
        self.management = Management(wire)
        self.inference: KServe | SharedMemory = SharedMemory(wire) if shared_memory else wire

    def __reduce__(self) -> tuple[type[Triton], tuple[Address, bool]]:
        return Triton, (self.address, self._shared_memory)

    def endpoint(self, name: str, version: str = "") -> TritonEndpoint:
        return TritonEndpoint(self, name, version)

    def metadata(self, timeout: float | None = None) -> dict[str, Any]:
        return self.management.server_metadata(timeout)

    def live(self) -> bool:
        return self.management.live()

    def ready(self, model: str | None = None) -> bool:
        return self.management.ready(model)

    def index(self, timeout: float | None = None) -> list[IndexEntry]:
        entries = self.management.repository_index(timeout)
        listed = {entry["name"] for entry in entries if entry["state"] == "READY"}
        with contextlib.suppress(WorkbenchError):  # only the statistics know of uploaded models
            uploaded = [each for each in self.management.statistics(timeout=timeout) if each.name not in listed]
            names = {each.name for each in uploaded}
            entries = [entry for entry in entries if entry["name"] not in names]
            entries += [IndexEntry(name=each.name, version=each.version, state="READY", reason="") for each in uploaded]
        return entries

    def close(self) -> None:
        """A later call opens the connections again."""
        self.inference.close()


class TritonEndpoint(Endpoint[Any]):
    """One model of a server, over HTTP, gRPC or shared memory."""

    remote = True
    in_flight = 8
    batch_rows = None
    management: Management

    def __init__(self, server: Triton, name: str, version: str) -> None:
        self.name = name
        self.version = version
        self.url = server.address.url
        self.timeout = server.address.timeout
        self.management = server.management
        self._server = server
        self._inference = server.inference

    def __reduce__(self) -> tuple[type[TritonEndpoint], tuple[Triton, str, str]]:
        return TritonEndpoint, (self._server, self.name, self.version)

    def describe(self) -> Description:
        return self.management.describe(self.name, self.version)

    def prepare(self, call: Call, arrays: Arrays, datatypes: Mapping[str, str]) -> Any:
        return self._inference.prepare(call, arrays, datatypes)

    def dispatcher(self, timeout: float, single: bool = False) -> Dispatcher[Any]:
        return self._inference.dispatcher(timeout)

    def decode(self, reply: Any, call: Call) -> Reply:
        return self._inference.decode(reply, call)

    def close(self) -> None:
        self._server.close()
