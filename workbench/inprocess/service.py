"""The models of a repository, loaded in this process as a server would load them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._helpers import forks
from .._helpers.version import VERSION
from ..client.caller import Caller
from ..client.management.uploads import steps_of
from ..config import fields, layout, serving
from ..config.model_config import Config
from ..engines import frameworks
from ..engines.dispatchers import LocalRequest
from ..engines.endpoint import InProcessEndpoint, open_endpoint
from ..errors import ConfigError, NotFoundError, WorkbenchError, unknown
from ..lint.linter import lint
from ..lint.repository_rules import ensemble_faults
from ..tensors.description import Description, Step
from ..wire.address import Address
from ..wire.management import IndexEntry
from ..wire.seam import Arrays, Call, Dispatcher, Endpoint, Reply, Service
from .ensemble import EnsembleEndpoint


class _Here(Address):
    @property
    def url(self) -> str:
        return f"local:{self.host}"


@dataclass
class Settings:
    """All that makes a service, and so all that a pickled one takes along."""

    root: Path
    timeout: float
    workers: int | None = None  # of each model; by default, its config's instances
    threads: int | None = None
    uploads: dict[str, Path] = field(default_factory=dict)  # the folders of models from elsewhere
    prefixes: dict[str, str] = field(default_factory=dict)  # for each of those, what its steps' names begin with here
    configs: dict[str, Config] = field(default_factory=dict)  # those that stand in for a model's own


@dataclass
class _Loaded:
    config: Config
    versions: dict[str, InProcessEndpoint]  # the latest is the last

    @property
    def steps(self) -> list[str]:
        return steps_of(self.config)


class InProcess(Service):
    management = None

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.address = _Here("local", settings.root.name, 0, timeout=settings.timeout)
        self._loaded: dict[str, _Loaded] = {}
        self._failures: dict[str, str] = {}
        self._waiting: dict[str, list[str]] = {}  # for each model that was unloaded, the ensembles that went with it
        self._on_demand = False
        self._lock = threading.RLock()
        forks.watch(self)

    def __reduce__(self) -> tuple[object, ...]:
        return InProcess, (self.settings,), {"_on_demand": True}  # a copy loads only the models that it is asked for

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def folders(self) -> dict[str, Path]:
        return {folder.name: folder for folder in layout.models_in(self.settings.root)} | self.settings.uploads

    def load_all(self) -> dict[str, str]:
        """Returns why each model that failed did."""
        for name in self.folders():
            if name not in self._loaded and name not in self._failures:
                with contextlib.suppress(WorkbenchError):
                    self.load(name, steps_too=False)
        return dict(self._failures)

    def load(self, name: str, steps_too: bool = True) -> None:
        """Load a model from its files. Until that has worked, what was loaded goes on answering."""
        with self._lock:
            fresh: dict[str, _Loaded] = {}
            try:
                self._open(name, fresh, steps_too, within=())
                for ensemble in self._around(fresh):  # they hold the steps that are being replaced
                    self._open(ensemble, fresh, False, within=())
            except BaseException as error:
                _close(fresh)
                if isinstance(error, WorkbenchError) and name not in self._loaded:
                    self._failures[name] = str(error)
                raise
            replaced = {other: self._loaded[other] for other in fresh if other in self._loaded}
            self._loaded |= fresh
            self._failures = {other: reason for other, reason in self._failures.items() if other not in fresh}
            _close(replaced)
            for step in fresh.keys() & self._waiting.keys():
                self._revive(self._waiting.pop(step))

    def _revive(self, ensembles: list[str]) -> None:
        """As on Triton, an ensemble that went down with a step is back once all of its steps are."""
        for name in ensembles:
            with contextlib.suppress(WorkbenchError):
                steps = steps_of(self._config(name, self.folders()[name]))
                missing = [step for step in steps if step not in self._loaded]
                if missing:
                    self._waiting.setdefault(missing[0], []).append(name)
                else:
                    self.load(name, steps_too=False)

    def _around(self, names: Mapping[str, object]) -> list[str]:
        """The loaded ensembles that use these models, the inner ones first."""
        found: list[str] = []
        inner = set(names)
        while inner:
            inner = {name for name, model in self._loaded.items() if inner.intersection(model.steps)} - names.keys()
            found = [name for name in found if name not in inner] + sorted(inner)
        return found

    def _open(self, name: str, fresh: dict[str, _Loaded], steps_too: bool, within: tuple[str, ...]) -> None:
        """Put a model, and the steps that it needs, into `fresh`."""
        folders = self.folders()
        if name not in folders:
            raise unknown("model", name, folders)
        if name in within:
            raise ConfigError(f"it is a step of itself: {' -> '.join((*within, name))}.")
        folder = folders[name]
        config = self._config(name, folder)
        model = _Loaded(config, {})
        for step in model.steps:
            if step not in fresh and (steps_too or step not in self._loaded):
                try:
                    self._open(step, fresh, steps_too, (*within, name))
                except WorkbenchError as error:
                    raise error.about(f"step {step!r}") from error.__cause__
        available = self._loaded | fresh
        steps = {step: available[step].config.proto for step in model.steps}
        for fault in ensemble_faults(config.proto, steps) if steps else ():
            if fault.severity == "error":
                raise ConfigError(f"{fault.problem} {fault.fix}")

        def caller_for(step: Step) -> Caller:
            return Caller(_version_of(step.model, available[step.model], step.version))

        fresh[name] = model
        for version in serving.served_versions(config.proto, folder):
            if fields.backend(config.proto) == "ensemble":
                endpoint: InProcessEndpoint = EnsembleEndpoint(
                    config.to_dict(), str(version), caller_for, self.settings.timeout
                )
            else:
                workers = self.settings.workers or max(Description(config.to_dict()).instances, 1)
                threads = self.settings.threads or max(frameworks.cores() // workers, 1)
                endpoint = open_endpoint(folder, version, config, {}, workers, threads, self.settings.timeout)
            model.versions[str(version)] = endpoint
        if not model.versions:
            raise ConfigError("its version_policy selects none of its versions.")

    def _config(self, name: str, folder: Path) -> Config:
        """What NVIDIA's server would refuse is refused here too."""
        config = self.settings.configs.get(name)
        errors = lint(folder if config is None else config).errors
        if errors:
            raise ConfigError(f"{errors[0].file.name}, line {errors[0].line}: {errors[0].message}")
        if config is None:
            config = Config.read(folder) if (folder / "config.pbtxt").is_file() else Config()
        config = config.replace(name=name)
        for step in config.proto.ensemble_scheduling.step:
            own = self.settings.prefixes.get(name, "") + step.model_name
            if own in self.settings.uploads:
                step.model_name = own
        return config

    def unload(self, name: str) -> None:
        """The ensembles that use it go too."""
        with self._lock:
            if name not in self.folders():
                raise unknown("model", name, self.folders())
            gone = [name, *self._around({name: None})]
            _close({other: self._loaded.pop(other) for other in gone if other in self._loaded})
            self._waiting = {step: [each for each in around if each != name] for step, around in self._waiting.items()}
            self._waiting.setdefault(name, []).extend(gone[1:])
            self._failures.pop(name, None)
            self.settings.uploads.pop(name, None)
            self.settings.configs.pop(name, None)

    def current(self, name: str, version: str) -> InProcessEndpoint:
        if name not in self._loaded and self._on_demand:
            self.load(name, steps_too=False)
        model = self._loaded.get(name)
        if model is None:
            raise NotFoundError(f"model {name!r} is not loaded. Try client.load({name!r}).")
        return _version_of(name, model, version)

    def endpoint(self, name: str, version: str = "") -> Endpoint[Any]:
        return Served(self, name, version)

    def metadata(self, timeout: float | None = None) -> dict[str, Any]:
        return {"name": "workbench", "version": VERSION, "extensions": []}

    def live(self) -> bool:
        return True

    def ready(self, model: str | None = None) -> bool:
        return model is None or model in self._loaded

    def index(self, timeout: float | None = None) -> list[IndexEntry]:
        loaded = dict(self._loaded)
        entries = []
        for name, model in loaded.items():
            entries += [IndexEntry(name=name, version=version, state="READY", reason="") for version in model.versions]
        for name in self.folders().keys() - loaded.keys():
            reason = self._failures.get(name, "")
            entries.append(
                IndexEntry(name=name, version="", state="UNAVAILABLE" if reason else "NOT LOADED", reason=reason)
            )
        return entries

    def close(self) -> None:
        """A later call loads its model again."""
        with self._lock:
            loaded, self._loaded = self._loaded, {}
            self._on_demand = True
            _close(loaded)


def _version_of(name: str, model: _Loaded, version: str) -> InProcessEndpoint:
    if not version:
        return list(model.versions.values())[-1]
    if version not in model.versions:
        raise NotFoundError(f"model {name!r} has no version {version} ready. It serves {', '.join(model.versions)}.")
    return model.versions[version]


def _close(models: Mapping[str, _Loaded]) -> None:
    with contextlib.ExitStack() as stack:  # one teardown's failure does not spare the others
        for model in models.values():
            for endpoint in model.versions.values():
                stack.callback(endpoint.close)


class Served(Endpoint[LocalRequest]):
    """A model by its name, so that a `Model` follows a reload. Each call stays with what was loaded when it began."""

    remote = False
    management = None
    batch_rows = None

    def __init__(self, service: InProcess, name: str, version: str, owns_service: bool = False) -> None:
        self.name = name
        self.version = version
        self.timeout = service.settings.timeout
        self.url = service.address.url
        self._service = service
        self._owns_service = owns_service
        self.in_flight = self._current().in_flight

    def __reduce__(self) -> tuple[object, ...]:
        return Served, (self._service, self.name, self.version, True)

    def _current(self) -> InProcessEndpoint:
        return self._service.current(self.name, self.version)

    def describe(self) -> Description:
        return self._current().describe()

    def prepare(self, call: Call, arrays: Arrays, datatypes: Mapping[str, str]) -> LocalRequest:
        return self._current().prepare(call, arrays, datatypes)

    def dispatcher(self, timeout: float, single: bool = False) -> Dispatcher[LocalRequest]:
        return self._current().dispatcher(timeout, single)

    def decode(self, reply: Arrays, call: Call) -> Reply:
        return self._current().decode(reply, call)

    def close(self) -> None:
        if self._owns_service:
            self._service.close()
