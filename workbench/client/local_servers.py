"""The servers that this process has started. The `server` add-on enters them here, so the core need not import it."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from ..wire.address import Address

if TYPE_CHECKING:
    from ..config.model_config import Config

TRACE_FILE = "workbench-traces.json"  # in a local server's own folder; `bench` removes the parts that it has read


class LocalServer(Protocol):
    """What a client can learn from a server whose files and log are at hand."""

    repository: Path
    executable: Path | None  # None for the workbench's own Triton
    ports: tuple[int, ...]
    http_url: str
    grpc_url: str
    metrics_url: str

    @property
    def running(self) -> bool: ...

    @property
    def log(self) -> str: ...

    def cause(self, name: str, since: int = 0) -> str:
        """Why a model did not load, from the log past its first `since` characters."""

    def require_source(self, name: str, config: Config | None = None) -> None:
        """Refuse a load on which the server would hang."""

    def has_crashed(self, name: str) -> bool:
        """Whether a process of the model has died."""


started: list[LocalServer] = []


def find(address: Address) -> LocalServer | None:
    """The server of this process that listens at an address, if any."""
    if address.host not in ("127.0.0.1", "localhost"):
        return None
    return next((server for server in started if address.port in server.ports and server.running), None)
