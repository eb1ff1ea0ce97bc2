"""`Manager`: what a client knows about its server, and the changes that it makes there."""

from __future__ import annotations

import contextlib
import re
import time
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...errors import (
    ConfigError,
    DeadlineError,
    InputError,
    ModelError,
    NotFoundError,
    PollFailed,
    UnavailableError,
    WorkbenchError,
    unknown,
)
from ...wire.management import IndexEntry, LoadParameters, Management
from ...wire.refusals import Restricted
from ...wire.seam import Service
from .. import local_servers
from ..local_servers import LocalServer
from . import replicas, uploads

if TYPE_CHECKING:
    from ...config.model_config import Config

LOAD_SECONDS = 600
UNLOAD_SECONDS = 60
_LOOK_SECONDS = 3

_overridden: set[tuple[LocalServer | str, str]] = (
    set()
)  # the servers and models that this process has given another config
_local_uploads: weakref.WeakKeyDictionary[LocalServer, dict[str, LoadParameters]] = weakref.WeakKeyDictionary()


def _order(entry: IndexEntry) -> tuple[str, list[str | int]]:
    """By name and version, with 2 before 10. Other servers than Triton have versions such as v1.2.0."""
    parts = re.split(r"([0-9]+)", entry["version"])
    return entry["name"], [int(part) if place % 2 else part for place, part in enumerate(parts)]


class Manager:
    """All that a client knows about its server. A pickled copy starts afresh."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.url = service.address.url
        self.about = ""  # the server's name and version, or why they are not known
        self.last_index: list[IndexEntry] = []
        self._own_uploads: dict[str, LoadParameters] = {}  # a server forgets them at the next load
        self.brought_along: set[str] = set()  # the uploads that are there only as an uploaded ensemble's steps

    def __reduce__(self) -> tuple[type[Manager], tuple[Service]]:
        return Manager, (self.service,)

    @property
    def management(self) -> Management:
        if self.service.management is None:
            raise InputError(f"{self.url} has no statistics and loads no models; that needs a Triton server.")
        return self.service.management

    @property
    def server(self) -> LocalServer | None:
        """The server itself, if this process started it."""
        return local_servers.find(self.service.address)

    @property
    def uploads(self) -> dict[str, LoadParameters]:
        """The uploaded models whose files are at hand. All clients of a local server share theirs."""
        server = self.server
        return _local_uploads.setdefault(server, {}) if server else self._own_uploads

    def look(self) -> WorkbenchError | None:
        """Note `about` and `last_index`, without failing: the server may not be up yet. Returns why it is not."""
        try:
            metadata = self.service.metadata(min(self.service.address.timeout, _LOOK_SECONDS))
        except Restricted:
            metadata = {"name": "triton", "version": "with restricted APIs"}
        except WorkbenchError as error:
            self.about = f"No answer when connecting: {error}"
            return error
        name = re.sub(r"^(triton|workbench-\w+)$", "Triton", str(metadata.get("name", "")))
        self.about = f"{name} {metadata.get('version', '')}"
        self.relist(_LOOK_SECONDS)
        return None

    def relist(self, timeout: float | None = None) -> None:
        with contextlib.suppress(WorkbenchError):  # a gateway may let only inference through
            self.index(timeout)

    def index(self, timeout: float | None = None) -> list[IndexEntry]:
        self.last_index = sorted(self.service.index(timeout), key=_order)
        return self.last_index

    def why_missing(self, name: str, version: object) -> NotFoundError | None:
        """A better error than the server's for a model that it does not serve, if its index gives one."""
        self.relist()
        if not self.last_index:
            return None
        entries = [entry for entry in self.last_index if entry["name"] == name]
        if not entries:
            return unknown("model", name, dict.fromkeys(entry["name"] for entry in self.last_index))
        ready = [entry["version"] for entry in entries if entry["state"] == "READY"]
        if ready:
            return NotFoundError(f"model {name!r} has no version {version} ready. It serves {', '.join(ready)}.")
        reason = entries[0]["reason"] or entries[0]["state"].lower()
        return NotFoundError(f"model {name!r} is not ready ({reason}). Try client.load({name!r}).")

    def keeps_input_order(self, name: str) -> bool:
        """Whether the server is known to list a model's inputs as its author did, whatever its backend."""
        server = self.server
        if server and server.executable is None:  # our own backends follow the model's file
            return True
        written = uploads.config_in(self.uploads[name]) if name in self.uploads else self._written_config(name)
        return written is not None and bool(written.input and written.output)

    def _written_config(self, name: str) -> Config | None:
        """The config in a local server's repository."""
        server = self.server
        if server is None:
            return None
        from ...config.model_config import Config

        try:
            return Config.read(server.repository / name / "config.pbtxt")
        except WorkbenchError:
            return None

    def ready_models(self) -> set[str]:
        return {entry["name"] for entry in self.index() if entry["state"] == "READY"}

    def ready_versions(self, name: str) -> list[str]:
        return [entry["version"] for entry in self.index() if entry["name"] == name and entry["state"] == "READY"]

    def in_repository(self) -> set[str]:
        """The models that the server has a folder for, and can load without being sent their files."""
        return {entry["name"] for entry in self.management.repository_index()}

    def live_config(self, name: str, version: str = "") -> Config | None:
        """The config that is served, or None if the model is not ready."""
        from ...config.model_config import Config

        try:
            return Config.from_dict(self.management.describe(name, version).config)
        except (NotFoundError, ModelError):
            return None

    def require_known_fields(self, name: str, version: str = "") -> None:
        """Refuse if a config made here could not hold all of the live one."""
        from .newer_fields import refuse_newer_fields

        with contextlib.suppress(NotFoundError, ModelError):  # then none is live
            refuse_newer_fields(self.management.describe(name, version))

    def require_one_server(self, idle_model: str | None = None) -> bool:
        """Refuse behind a load balancer. Returns whether one is ruled out."""
        return self.server is not None or replicas.require_one_server(self.service, idle_model)

    @contextlib.contextmanager
    def _on_one_server(self, name: str) -> Iterator[None]:
        """Around a load. Replicas that are idle and lack the model differ only once it is loaded on one of them."""
        undecided = not self.require_one_server(name) and self.live_config(name) is None
        yield
        if undecided:
            try:
                self.require_one_server()
            except replicas.SeveralServers:
                for replica in replicas.new_connections(self.service):
                    replica.unload(name, UNLOAD_SECONDS)
                    replica.unload(name, UNLOAD_SECONDS)  # a round robin moves on with each request
                self._own_uploads.pop(name, None)
                raise

    def load(self, name: str, config: Config | None, timeout: float) -> None:
        if config is not None:
            if not (config.input and config.output):
                raise ConfigError(f"model {name!r}: the config must be whole. Use model.config.replace(...).")
            try:
                self.require_known_fields(name)
            except ConfigError as error:
                raise error.about(f"model {name!r}") from None
        with self._on_one_server(name), self._replacing_if_dead(name, timeout):
            if config is not None:
                self.override(name, config, timeout)
            elif name in self.uploads:
                self.send_load(name, self.uploads[name], timeout)
            else:
                self._load_from_files(name, timeout)
            self._resend_steps(name, timeout)

    @contextlib.contextmanager
    def _replacing_if_dead(self, name: str, timeout: float) -> Iterator[None]:
        """Around a load. A newer server keeps an unchanged model even if its process has died, so unload that first."""
        dead = False
        with contextlib.suppress(WorkbenchError):  # its health may be closed to us
            dead = not self.management.ready(name) and self.live_config(name) is not None
        if not dead:
            yield
            return
        ready = self.ready_models()
        self.management.unload(name, timeout)
        yield
        self.revive_ensembles(ready - {name}, timeout)

    def override(self, name: str, config: Config, timeout: float = LOAD_SECONDS) -> None:
        """Load a model with a config in place of its own."""
        _overridden.add((self.server or self.url, name))
        self.send_load(name, self.uploads.get(name, {}) | uploads.config_parameter(config, name), timeout)

    def _load_from_files(self, name: str, timeout: float) -> None:
        """Triton keeps a config that it was sent until a file changes, or the model is unloaded."""
        before = self.live_config(name)
        self.send_load(name, {}, timeout)
        if before is not None and self.live_config(name) == before and self._may_be_overridden(name, before):
            ready = self.ready_models()
            self.send_unload(name, timeout)
            try:
                self.send_load(name, {}, timeout)
            except WorkbenchError:
                self.override(name, before, timeout)  # its file is at fault, and the model must not stay down for that
                raise
            finally:
                self.revive_ensembles(ready - {name}, timeout)
        _overridden.discard((self.server or self.url, name))

    def _may_be_overridden(self, name: str, live: Config) -> bool:
        from ...config import differences

        if (self.server or self.url, name) in _overridden:
            return True
        written = self._written_config(name)
        if written is None:
            return False
        # The server fills in a config that names no tensors, so that one always differs.
        return bool(written.input and written.output and differences.with_live(written.proto, live.proto))

    def revive_ensembles(self, were_ready: set[str], timeout: float = LOAD_SECONDS) -> None:
        """Load again the ensembles that went down with one of their steps."""
        for name in sorted(were_ready - self.ready_models()):
            self.send_load(name, self.uploads.get(name, {}), timeout)

    def _resend_steps(self, name: str, timeout: float) -> None:
        """Loading an ensemble loads its steps from the repository, in place of uploads of the same names."""
        config = self.live_config(name) if self.uploads else None
        for step in uploads.steps_of(config):
            if step in self.uploads and step in self.in_repository():
                self._send_files(step, self.uploads[step], timeout)
            self._resend_steps(step, timeout)

    def send_upload(self, name: str, parameters: LoadParameters, timeout: float) -> None:
        """Load one model from its files, and keep them for later loads."""
        with self._on_one_server(name):
            self._send_files(name, parameters, timeout)
            self.uploads[name] = self._own_uploads[name] = parameters
            self._resend_steps(name, timeout)

    def ensembles_around(self, step: str) -> set[str]:
        """The live ensembles that have a model as a step."""
        return {name for name in self.ready_models() if step in uploads.steps_of(self.live_config(name))}

    def _send_files(self, name: str, parameters: LoadParameters, timeout: float) -> None:
        live = self.live_config(name)
        if live is not None and not uploads.steps_of(live):
            forcing = uploads.forcing_a_reload(uploads.config_in(parameters))
            self.send_load(name, parameters | uploads.config_parameter(forcing, name), timeout)
        try:
            self.send_load(name, parameters, timeout)
        except ModelError:
            if live is None:  # Triton would remember an ensemble that lacks a step, and start it once the step comes
                with contextlib.suppress(WorkbenchError):
                    self.send_unload(name)
            raise

    def send_load(self, name: str, parameters: LoadParameters, timeout: float = LOAD_SECONDS) -> None:
        """Triton's load call, with the cause of a failure."""
        server = self.server
        since = len(server.log) if server else 0
        if server and parameters.keys() <= {"config"}:  # an upload brings its own files
            server.require_source(name, uploads.config_in(parameters) if parameters else None)
        try:
            self.management.load(name, parameters, timeout)
        except (ModelError, NotFoundError, UnavailableError) as error:
            if isinstance(error, PollFailed):
                if self._only_steps_were_missing(name, parameters, since):
                    return
                if not parameters:
                    self._require_listed(name)
                if server:
                    error.args = (server.cause(name, since),)
            raise error.about(f"model {name!r} did not load") from None

    def _only_steps_were_missing(self, name: str, parameters: LoadParameters, since: int) -> bool:
        """Triton loads an ensemble whose steps were uploaded, yet reports a failure, since they have no folders."""
        live = self.live_config(name)
        if live is None or not self._has_uploaded_step(live, self.in_repository()):
            return False
        if self.server and f"Poll failed for model directory '{name}'" in self.server.log[since:]:
            return False
        if not parameters:
            return True
        sent = uploads.config_in(parameters)
        fields = ("max_batch_size", "input", "output", "ensemble_scheduling")
        return all(getattr(sent, field) == getattr(live, field) for field in fields)

    def _has_uploaded_step(self, config: Config | None, in_repository: set[str]) -> bool:
        return any(
            step not in in_repository or self._has_uploaded_step(self.live_config(step), in_repository)
            for step in uploads.steps_of(config)
        )

    def _require_listed(self, name: str) -> None:
        names = dict.fromkeys(entry["name"] for entry in self.index())
        if name not in names:
            raise unknown("model", name, names).about(self.url) from None

    def unload(self, name: str, timeout: float) -> None:
        self.require_one_server(name)
        self._require_listed(name)
        steps = uploads.steps_of(self.live_config(name)) if self.brought_along else []
        self._unload_and_wait(name, timeout)
        for step in steps:
            if step in self.brought_along and self.live_config(step) and not self.ensembles_around(step):
                self.unload(step, timeout)

    def _unload_and_wait(self, name: str, timeout: float) -> None:
        self.send_unload(name, timeout)
        deadline = time.monotonic() + timeout
        while True:
            states = {entry["state"] for entry in self.index() if entry["name"] == name}
            if "READY" in states:  # a server ends its unload call only once no version is ready
                raise ModelError(
                    f"model {name!r} was unloaded, but {self.url} still serves it. Either someone has loaded it again, "
                    "or several servers answer there and one of them lacks it: load it at that server's own address."
                )
            # Triton never finishes unloading a model whose process died in a request.
            if "UNLOADING" not in states or (self.server and self.server.has_crashed(name)):
                return
            if time.monotonic() > deadline:
                raise DeadlineError(
                    f"model {name!r} takes no more requests, but is still unloading after {timeout:g} s. "
                    "It waits for the requests that are under way; raise timeout= to wait with it."
                )
            time.sleep(0.02)

    def send_unload(self, name: str, timeout: float = UNLOAD_SECONDS) -> None:
        """Triton's unload call. The model takes no requests after it, but may not be gone yet."""
        self.management.unload(name, timeout)
        _overridden.discard((self.server or self.url, name))
        self.uploads.pop(name, None)
        self._own_uploads.pop(name, None)
        self.brought_along.discard(name)
