"""`connect` and `Client`: a server, and the management of its models."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import files
from .display import Shown, Table
from .errors import (
    DeadlineError,
    InputError,
    NotFoundError,
    UnavailableError,
    WorkbenchError,
    WrongProtocol,
    unknown,
)
from .files import StrPath
from .management.manager import LOAD_SECONDS, UNLOAD_SECONDS, Manager
from .model import Model
from .server.process import Server, owner
from .transports.address import Address
from .transports.http import Http
from .transports.shared_memory import SharedMemory
from .transports.statistics import STAGES, read_entry

if TYPE_CHECKING:
    import pandas as pd

    from .config.model_config import Config


class Client(Shown):
    """A connection to one server. It can be shared by threads."""

    def __init__(self, transport: Any) -> None:
        self.transport, self.url = transport, transport.url
        self._about, self._index = "", list[dict[str, Any]]()
        self._stock: Any = None

    @property
    def server(self) -> Server | None:
        """The local server behind this client, if this process started it."""
        return owner(self.transport.address)

    @property
    def _manager(self) -> Manager:
        return Manager(self.transport, self.server)

    def _look(self) -> WorkbenchError | None:
        """Note what the repr shows, without failing: the server may not be up yet."""
        try:
            about = self.transport.ask("ServerMetadata", min(self.transport.timeout, 3))
        except WorkbenchError as error:
            self._about = f"No answer when connecting: {error}"
            return error
        self._about = re.sub(
            r"^(triton|workbench-\w+) ", "Triton ", f"{about.get('name', '')} {about.get('version', '')}"
        )
        self._relist(3)
        return None

    def _relist(self, timeout: float | None = None) -> None:
        with contextlib.suppress(WorkbenchError):  # a gateway may let only inference through
            self.index(timeout)

    def index(self, timeout: float | None = None) -> list[dict[str, Any]]:
        """What `models` shows, as plain dicts. `timeout` is in seconds (default: the client's)."""
        self._index = self._manager.index(timeout)
        return self._index

    def _health(self, method: str, **fields: Any) -> bool:
        try:
            answer = self.transport.ask(method, **fields)
        except (UnavailableError, DeadlineError, NotFoundError):
            return False
        return bool(answer.get("live" if method == "ServerLive" else "ready"))

    def live(self) -> bool:
        """Whether the server answers. A wrong protocol, certificate or token is an error, not a no."""
        return self._health("ServerLive")

    def ready(self, model: str | None = None) -> bool:
        """Whether the server, or one model, takes requests."""
        return self._health("ServerReady") if model is None else self._health("ModelReady", name=model)

    def metadata(self) -> dict[str, Any]:
        return self.transport.ask("ServerMetadata")

    def models(self) -> pd.DataFrame:
        """One row for each model version: its name, version, state and, if it is not ready, the reason."""
        import pandas as pd

        return pd.DataFrame(self.index(), columns=["name", "version", "state", "reason"])

    def statistics(self, name: str = "") -> pd.DataFrame:
        """Counts and mean times since each model version was loaded, from everybody's requests."""
        import pandas as pd

        rows = []
        for entry in self.transport.ask("ModelStatistics", name=name).get("model_stats", ()):
            count = read_entry(entry)
            means = {f"{s}_ms": count[s] / 1e6 / (count["requests"] or float("nan")) for s in (*STAGES, "total")}
            totals = {key: count[key] for key in ("requests", "failed", "cache_hits", "inferences", "executions")}
            batch = count["inferences"] / (count["executions"] or float("nan"))
            rows.append({"name": entry["name"], "version": entry["version"], **totals, "batch_size": batch, **means})
        return pd.DataFrame(rows)

    def model(self, name: str | None = None, version: int | str | None = None) -> Model:
        """A model by name, pinned to `version` if one is given. A server with one model needs no name."""
        if name is None:
            ready = self.ready_models()
            if len(ready) != 1:
                raise InputError(f"name one of the models of {self.url}: {sorted(ready)}.")
            name = ready.pop()
        if not isinstance(name, str) or not name:
            raise InputError(f"a model's name is text, got {name!r}.")
        try:
            model = Model(self.transport, name, version, ordered=None)
        except NotFoundError as error:
            raise (self._missing(name, version) or error).about(self.url) from None
        if len(model.inputs) > 1 and not model.signature.ordered and self._keeps_input_order(name):
            model._trust_order()
        return model

    def _keeps_input_order(self, name: str) -> bool:
        """Whether the server is known to list a model's inputs as its author did, whatever its backend."""
        if self.url.startswith("mindspore"):
            return True
        server, upload = self.server, self.transport.uploads.get(name)
        if server is not None and server.executable is None:  # our own backends follow the model's file
            return True
        if upload is not None:
            config = json.loads(upload["config"])
            return bool(config.get("input") and config.get("output"))
        if server is None:
            return False
        from .config.model_config import Config

        with contextlib.suppress(WorkbenchError):
            written = Config.read(server.repository / name)
            return bool(written.input and written.output)
        return False

    def _missing(self, name: str, version: Any = None) -> NotFoundError | None:
        self._relist()
        entries = [entry for entry in self._index if entry["name"] == name]
        if not entries:
            return (
                unknown("model", name, dict.fromkeys(entry["name"] for entry in self._index)) if self._index else None
            )
        if ready := [entry["version"] for entry in entries if entry["state"] == "READY"]:
            return NotFoundError(f"model {name!r} has no version {version} ready. It serves {', '.join(ready)}.")
        reason = entries[0]["reason"] or entries[0]["state"].lower()
        return NotFoundError(f"model {name!r} is not ready ({reason}). Try client.load({name!r}).")

    def __getitem__(self, name: str) -> Model:
        return self.model(name)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self.ready_models()))

    def __contains__(self, name: str) -> bool:
        return self.ready(name)

    def _ipython_key_completions_(self) -> list[str]:
        return list(dict.fromkeys(entry["name"] for entry in self._index))

    def ready_models(self) -> set[str]:
        """The names of the models that take requests."""
        return {entry["name"] for entry in self.index() if entry["state"] == "READY"}

    def load(self, name: str, config: Config | None = None, timeout: float = LOAD_SECONDS) -> Model:
        """Load or reload a model, and return it. Refused behind a load balancer.

        `name` is a model of the server's repository, or one that this client has uploaded.
        `config` serves in place of the model's own until a plain `load` (default: the model's own).
        `timeout` is how long the load may take, in seconds (default 600).
        """
        self._manager.load(name, config, timeout)
        self._relist()
        return self.model(name)

    def unload(self, name: str, timeout: float = UNLOAD_SECONDS) -> None:
        """Unload the model `name` and the ensembles that use it. Refused behind a load balancer.

        `timeout` is how long to wait for the model to finish its requests and go, in seconds (default 60).
        """
        self._manager.unload(name, timeout)
        self._relist()

    def upload(
        self, folder: StrPath, name: str | None = None, overwrite: bool = False, timeout: float = LOAD_SECONDS
    ) -> Model:
        """Send a model to the server and load it. It stays until it is unloaded, or the server restarts.

        `folder` holds its `config.pbtxt` and version folders, under 2 GiB in all.
        `name` is its name on the server (default: the folder's).
        `overwrite=True` replaces a model that is live on someone else's server (default: that is refused).
        `timeout` is how long the load may take, in seconds (default 600).
        """
        path = files.local_path(folder).resolve()
        name = name or path.name
        self._manager.upload(path, name, overwrite, timeout)
        self._relist()
        return self.model(name)

    @property
    def tritonclient(self) -> Any:
        """A stock `InferenceServerClient` for the same server, with the same certificates and headers."""
        if self._stock is None:
            from .transports.stock import stock_client

            self._stock = stock_client(self.transport.address)
        return self._stock

    def close(self) -> None:
        """Close the connections, and release any shared memory."""
        self.transport.close()
        if self._stock is not None:
            self._stock, stock = None, self._stock
            stock.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self.transport,)

    def _view(self) -> tuple[Any, ...]:
        rows = []
        for entry in self._index:
            state = f"{entry['state']} ({entry['reason']})" if entry["reason"] else entry["state"]
            rows.append((entry["name"], entry["version"], state))
        return f"Client of {self.url}", self._about, Table(["model", "version", "state"], rows)


def connect(
    url: str,
    *,
    timeout: float = 60,
    headers: Mapping[str, str] | None = None,
    token: str | None = None,
    ca_file: StrPath | None = None,
    cert_file: StrPath | None = None,
    key_file: StrPath | None = None,
    compression: str | None = None,
    shared_memory: bool = False,
    channel_options: Mapping[str, Any] | Sequence[tuple[str, Any]] = (),
    config: Config | None = None,
) -> Client:
    """Connect to `http(s)://host:port/base`, `grpc(s)://host:port` or `mindspore://host:port`.

    `timeout` is each call's deadline in seconds. `token` is sent as a bearer token. `shared_memory` moves tensors
    through memory when the server is on this machine. `config` gives a MindSpore model's tensors names and checks.
    """
    url = getattr(url, "http_url", url)
    if not isinstance(url, str):
        raise InputError(f"expected a URL such as http://localhost:8000, got {type(url).__name__}.")
    if channel_options:
        from .transports.channel import check_channel_options

        check_channel_options(dict(channel_options))
    options = {
        "timeout": timeout,
        "ca_file": ca_file,
        "cert_file": cert_file,
        "key_file": key_file,
        "compression": compression,
    }

    def attempt(url: str) -> tuple[Client, WorkbenchError | None]:
        address = Address.parse(url, headers, token, channel_options=list(dict(channel_options).items()), **options)
        client = Client(_transport(address, config, shared_memory))
        return client, client._look()

    client, failure = attempt(url)
    if isinstance(failure, WrongProtocol) and "://" not in url:  # the port's number was only a guess
        client.close()
        client, _ = attempt(("http://" if client.url.startswith("grpc") else "grpc://") + url.strip())
    return client


def _transport(address: Address, config: Config | None, shared_memory: bool) -> Any:
    if address.scheme == "mindspore":
        from .transports.mindspore import MindSpore

        if shared_memory:
            raise InputError("shared_memory=True needs a Triton server.")
        return MindSpore(address, config.to_dict() if config else None)
    if config is not None:
        raise InputError("config= is for mindspore:// servers. Triton reports its own.")
    wire: Any = Http
    if address.scheme.startswith("grpc"):
        from .transports.grpc import Grpc as wire
    return SharedMemory(wire(address)) if shared_memory else wire(address)
