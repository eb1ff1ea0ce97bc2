"""`connect` and `Client`: a server, and the management of its models."""

from __future__ import annotations

import contextlib
import json
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import files
from .config import layout
from .display import Shown, Table
from .errors import (
    ConfigError,
    DeadlineError,
    ExistsError,
    InputError,
    ModelError,
    NotFoundError,
    UnavailableError,
    WorkbenchError,
    WrongProtocol,
    unknown,
)
from .files import StrPath
from .model import Model
from .server.process import Server, owner
from .signature import check_size
from .transports.address import Address
from .transports.http import Http
from .transports.shared_memory import SharedMemory

if TYPE_CHECKING:
    import pandas as pd

    from .config.model_config import Config

_LOAD_SECONDS = 600
STAGES = {"queue": "queue", "input": "compute_input", "compute": "compute_infer", "output": "compute_output"}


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
        """What `models` shows, as plain dicts."""
        index = self.transport.ask("RepositoryIndex", timeout).get("models", [])
        listed = {entry["name"] for entry in index if entry.get("state") == "READY"}
        with contextlib.suppress(WorkbenchError):  # only the statistics know of uploaded models
            served = self.transport.ask("ModelStatistics", timeout).get("model_stats", ())
            extra = [
                {"name": s["name"], "version": s["version"], "state": "READY"}
                for s in served
                if s["name"] not in listed
            ]
            index = [entry for entry in index if entry["name"] not in {e["name"] for e in extra}] + extra
        blank = {"name": "", "version": "", "state": "NOT LOADED", "reason": ""}
        self._index = sorted((blank | entry for entry in index), key=lambda e: (e["name"], int(e["version"] or 0)))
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
            count = counters(entry)
            means = {f"{s}_ms": count[s] / 1e6 / (count["requests"] or float("nan")) for s in (*STAGES, "total")}
            totals = {key: count[key] for key in ("requests", "failed", "inferences", "executions")}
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
            return Model(self.transport, name, version)
        except NotFoundError as error:
            raise (self._missing(name, version) or error).about(self.url) from None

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

    def load(self, name: str, config: Config | None = None, timeout: float = _LOAD_SECONDS) -> Model:
        """Load or reload a model from the server's repository; with `config` in place of its file's, if given."""
        parameters = dict(getattr(self.transport, "uploads", {}).get(name, {}))
        if config is not None:
            if not (config.input and config.output):
                raise ConfigError(f"model {name!r}: the config must be whole. Use model.config.replace(...).")
            parameters["config"] = json.dumps(config.replace(name=name).to_dict())
            _overridden.add((self.server or self.url, name))
        elif not parameters and (self.server or self.url, name) in _overridden:
            # A plain load would keep the override. An unload drops it, but takes the model's ensembles down too.
            ready = self.ready_models()
            self.unload(name, timeout)
            self._load(name, {}, timeout)
            for other in sorted(ready - self.ready_models()):
                self._load(other, self.transport.uploads.get(other, {}), timeout)
            return self.model(name)
        return self._load(name, parameters, timeout)

    def ready_models(self) -> set[str]:
        return {entry["name"] for entry in self.index() if entry["state"] == "READY"}

    def _load(self, name: str, parameters: dict[str, Any], timeout: float) -> Model:
        server = self.server
        since = len(server.log) if server else 0
        if server and not parameters:
            server.require_source(name)
        try:
            self.transport.ask(
                "RepositoryModelLoad", timeout, model_name=name, **({"parameters": parameters} if parameters else {})
            )
        except (ModelError, NotFoundError, UnavailableError) as error:
            if "poll from" in str(error):  # all that Triton tells a client of a missing folder or a bad config
                if not parameters:
                    self._require(name)
                error.args = (server.cause(name, since) if server else str(error),)
            raise error.about(f"model {name!r} did not load") from None
        self._relist()
        return self.model(name)

    def _require(self, name: str) -> None:
        if name not in (names := dict.fromkeys(entry["name"] for entry in self.index())):
            raise unknown("model", name, names).about(self.url) from None

    def unload(self, name: str, timeout: float = _LOAD_SECONDS) -> None:
        """Unload a model, and wait until it is gone."""
        self._require(name)
        self.transport.ask("RepositoryModelUnload", timeout, model_name=name)
        _overridden.discard((self.server or self.url, name))
        self.transport.uploads.pop(name, None)
        deadline = time.monotonic() + timeout
        while any(entry["name"] == name and entry["state"] in ("READY", "UNLOADING") for entry in self.index()):
            if time.monotonic() > deadline:
                raise DeadlineError(f"model {name!r} is still unloading after {timeout:g} s.")
            time.sleep(0.02)

    def upload(
        self, folder: StrPath, name: str | None = None, overwrite: bool = False, timeout: float = _LOAD_SECONDS
    ) -> Model:
        """Send a model folder to the server and load it. It stays until it is unloaded, or the server restarts.

        Replacing a model that is live on someone else's server needs `overwrite=True`.
        """
        from .config.model_config import Config

        folder = Path(folder).expanduser().resolve()
        name = name or folder.name
        if not layout.PLAIN_NAME.fullmatch(name):
            raise ConfigError(f"a model's name is made of ASCII letters, digits and _ . + -, got {name!r}. Pass name=.")
        config = Config.read(folder / "config.pbtxt").replace(name=name)
        if not (overwrite or self.server or name in getattr(self.transport, "uploads", {})) and self.ready(name):
            raise ExistsError(f"model {name!r} is live on {self.url}. Pass another name=, or overwrite=True.")
        with files.os_errors("read", folder):
            paths = {f"file:{key}": path for key, path in layout.files_in(folder).items() if key != "config.pbtxt"}
            check_size(sum(path.stat().st_size for path in paths.values()))
        parameters = {"config": json.dumps(config.to_dict()), **{key: files.read_bytes(p) for key, p in paths.items()}}
        model = self._load(name, parameters, timeout)
        self.transport.uploads[name] = parameters
        return model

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
        rows = [(e["name"], e["version"], e["state"] + f" ({e['reason']})" * bool(e["reason"])) for e in self._index]
        return f"Client of {self.url}", self._about, Table(["model", "version", "state"], rows)


_overridden: set[tuple[Any, str]] = set()  # the servers and models that this process has given another config


def counters(entry: Mapping[str, Any]) -> dict[str, int]:
    """One model version's statistics, flat. Times are sums in nanoseconds."""
    stats = entry.get("inference_stats", {})
    times = {stage: int(stats.get(key, {}).get("ns", 0)) for stage, key in (STAGES | {"total": "success"}).items()}
    counts = {
        name: int(stats.get(key, {}).get("count", 0)) for name, key in (("requests", "success"), ("failed", "fail"))
    }
    return times | counts | {f"{name}s": int(entry.get(f"{name}_count", 0)) for name in ("inference", "execution")}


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
