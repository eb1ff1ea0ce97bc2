"""A Triton or another KServe v2 server, and its models, behind the seam."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from ..errors import InputError, ModelError, WorkbenchError
from ..tensors.description import Description, Fallback, config_from_metadata
from .address import Address
from .http import Http
from .kserve import KServe
from .management import IndexEntry, Management
from .refusals import Restricted, Withheld
from .seam import Arrays, Call, Dispatcher, Endpoint, Reply, Service
from .shared_memory import SharedMemory

JsonConfig = Mapping[str, Any]


def _wire(address: Address) -> KServe:
    if address.scheme.startswith("grpc"):
        from .grpc import Grpc  # protobuf and jh2 take a while to import

        return Grpc(address)
    return Http(address)


class Triton(Service):
    """The connections to one server. A pickled copy opens its own."""

    management: Management

    def __init__(self, address: Address, shared_memory: bool = False, config: JsonConfig | None = None) -> None:
        """`config` stands in for the one of the model that it names, and of any model that states no inputs."""
        self.address = address
        self.shared_memory = shared_memory
        self.config = config
        wire = _wire(address)
        self.management = Management(wire)
        self.inference: KServe | SharedMemory = SharedMemory(wire) if shared_memory else wire

    def __reduce__(self) -> tuple[type[Triton], tuple[Address, bool, JsonConfig | None]]:
        return Triton, (self.address, self.shared_memory, self.config)

    def endpoint(self, name: str, version: str = "", config: JsonConfig | None = None) -> TritonEndpoint:
        """`config` is used if the server does not give the model's own."""
        if config is None and self.config and self.config.get("name") == name:
            config = self.config
        return TritonEndpoint(self, name, version, config)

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

    def __init__(self, server: Triton, name: str, version: str, config: JsonConfig | None = None) -> None:
        self.name = name
        self.version = version
        self.url = server.address.url
        self.timeout = server.address.timeout
        self.management = server.management
        self._server = server
        self._inference = server.inference
        self._given = config
        self._gave_config = False

    def __reduce__(self) -> tuple[type[TritonEndpoint], tuple[Triton, str, str, JsonConfig | None]]:
        return TritonEndpoint, (self._server, self.name, self.version, self._given)

    def describe(self) -> Description:
        try:
            description = self.management.describe(self.name, self.version)
        except (Withheld, ModelError) as refusal:
            if self._gave_config:  # then this is a fault, and no reason to know less of the model
                raise
            return self._describe_without_config(refusal)
        self._gave_config = True
        return description

    def _describe_without_config(self, refusal: WorkbenchError) -> Description:
        stated = None
        try:
            stated = config_from_metadata(self.name, self.management.model_metadata(self.name, self.version))
        except Withheld as error:
            if not (self._given or self._server.config):
                advice = "If it serves only inference, pass the model's config: client.model(name, config=...)."
                raise type(error)(f"model {self.name!r} cannot be described: {error} {advice}") from None
        given = self._given or (None if stated and stated["input"] else self._server.config)
        fallback = self._fallback(refusal)
        if self._server.shared_memory and not fallback.triton:
            raise InputError(f"shared_memory=True needs a Triton server, and {self.url} is not known to be one.")
        return Description({**(given or stated or {}), "name": self.name}, ordered=bool(given), fallback=fallback)

    def _fallback(self, refusal: WorkbenchError) -> Fallback:
        if isinstance(refusal, Restricted):
            return Fallback(str(refusal), triton=True, binary=True)
        triton = self.management.offers("model_configuration")
        reason = "it needs Triton's model_configuration extension, which this server does not offer."
        binary = bool(self.management.offers("binary_tensor_data"))
        return Fallback(reason if triton is False else str(refusal), triton, binary)

    def prepare(self, call: Call, arrays: Arrays, datatypes: Mapping[str, str]) -> Any:
        return self._inference.prepare(call, arrays, datatypes)

    def dispatcher(self, timeout: float, single: bool = False) -> Dispatcher[Any]:
        return self._inference.dispatcher(timeout)

    def decode(self, reply: Any, call: Call) -> Reply:
        return self._inference.decode(reply, call)

    def close(self) -> None:
        self._server.close()
