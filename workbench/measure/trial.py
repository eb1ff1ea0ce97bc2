"""What tuning tries its configs on: a private copy of a model where its files can be had, or else the model itself."""

from __future__ import annotations

import contextlib
import datetime
import re
import secrets
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from ..client.local_servers import LocalServer
from ..client.management import uploads
from ..client.management.manager import Manager
from ..client.model import Model, caller_of, manager_of
from ..config.model_config import Config
from ..errors import FileError, InputError, ModelError, WorkbenchError, WorkbenchWarning
from ..tensors.description import Description
from ..wire.address import Address
from ..wire.management import LoadParameters
from ..wire.triton import Triton
from . import restore
from .restore import Original, Watchdog

_HTTP_BYTES = 2**25  # a larger copy goes over gRPC: HTTP needs base64, and newer servers cap its bodies at 64 MiB
_UNLOAD_SECONDS = 5


class Subject:
    """A served model that takes other configs inside a `with` block. Leaving the block puts the server back."""

    model: Model  # where the trials' requests go

    def __init__(self, manager: Manager, original: Original) -> None:
        self._manager, self._original = manager, original
        self._current: Config | None = None
        self._loading = False
        self._watchdog: Watchdog | None = None

    def use(self, config: Config) -> None:
        """Serve a config, without its response cache: tuning sends the same requests over and over."""
        config = config.replace(response_cache=None)
        if config == self._current:
            return
        self._current, self._loading = None, True  # and so they stay, should the load be interrupted
        try:
            self._load(config)
        except ModelError:
            self._loading = False
            raise
        self._current, self._loading = config, False

    def _begin(self) -> None:
        raise NotImplementedError

    def _load(self, config: Config) -> None:
        raise NotImplementedError

    def __enter__(self) -> Subject:
        if self._manager.server is None:  # a local server ends with this process
            self._watchdog = Watchdog(self._manager, self._original)
        try:
            self._begin()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._restore()
        except KeyboardInterrupt:  # an impatient second interrupt must not leave a trial's config live
            self._loading = True
            try:
                self._restore()
            except KeyboardInterrupt:
                if self._watchdog is not None:
                    self._watchdog.take_over()
                    self._watchdog = None
            raise
        finally:
            if self._watchdog is not None:
                self._watchdog.dismiss()

    def _restore(self) -> None:
        name, config = self._original.name, self._original.config
        if self._loading:
            time.sleep(restore.SETTLE_SECONDS)
        try:
            pinned = restore.restore(self._manager, self._original)
        except WorkbenchError as error:
            if config is None:
                raise ModelError(f"its copy may still be loaded: {error} Call client.unload({name!r}).") from None
            raise ModelError(
                f"its config could NOT be put back: {error} It was:\n{config.without_defaults()}"
            ) from None
        if pinned:
            warnings.warn(
                f"the server's disk has other versions of {name!r} than the live ones, so its version_policy now names "
                f"{list(self._original.versions)}. client.load({name!r}) serves what is on the disk.",
                WorkbenchWarning,
                stacklevel=2,
            )


class PrivateCopy(Subject):
    """One version's files, uploaded under another name."""

    def __init__(self, manager: Manager, model: Model, config: Config, version: int, files: LoadParameters) -> None:
        super().__init__(manager, Original(f"{model.name}-tuning-{secrets.token_hex(3)}"))
        self._first, self._version, self._files = config, version, files

    def _begin(self) -> None:
        self.use(self._first)
        self.model = Model(self._manager.service.endpoint(self._original.name), self._manager)

    def _load(self, config: Config) -> None:
        name = self._original.name
        parameters = self._files | uploads.config_parameter(config.replace(versions=[self._version]), name)
        server = self._manager.server
        if server and sum(map(len, self._files.values())) > _HTTP_BYTES:
            with contextlib.closing(Triton(Address.parse(server.grpc_url))) as over_grpc:
                Manager(over_grpc).send_load(name, parameters)
        else:
            self._manager.send_load(name, parameters)

    def _restore(self) -> None:
        """Also wait for a local server to let go of the copy: stopped before then, it leaves the files in /tmp."""
        server, name = self._manager.server, self._original.name
        earlier_log = server.log if server else ""
        super()._restore()
        if server and f"successfully loaded '{name}'" in earlier_log:
            deadline = time.monotonic() + _UNLOAD_SECONDS
            while server.running and time.monotonic() < deadline:
                if f"successfully unloaded '{name}'" in server.log[len(earlier_log) :]:
                    return
                time.sleep(0.02)


class InPlace(Subject):
    """The live model itself, held to the versions that it serves."""

    def __init__(self, manager: Manager, model: Model, config: Config, versions: tuple[int, ...]) -> None:
        ready = frozenset(manager.ready_models())
        super().__init__(manager, Original(model.name, config, versions, ready))
        self.model, self._config = model, config

    def _begin(self) -> None:
        name, live = self._original.name, self._original.versions
        on_disk = restore.versions_after_reload(self._manager, name, self._config)
        if on_disk != live:
            raise InputError(
                f"it serves version(s) {list(live)}, but a reload would serve {list(on_disk)} from the server's disk. "
                f"Deploy those first with client.load({name!r}), or upload your own copy and tune that."
            )
        self._current = self._config.without_defaults()

    def _load(self, config: Config) -> None:
        # After a change of instances alone, Triton would go on reporting the trial's version policy.
        trial = uploads.forcing_a_reload(config.replace(versions=list(self._original.versions)))
        self._manager.override(self._original.name, trial)


class LiveModel:
    """A served model that can be tuned. Making one changes nothing."""

    def __init__(self, model: Model) -> None:
        manager = manager_of(model)
        if manager is None or manager.service.management is None:
            raise InputError("tuning changes Triton's settings, so it needs a model on a Triton server. Try wb.serve.")
        manager.management.require("model_repository", "tuning")
        self._model = model
        self._manager = manager
        self._manager.require_one_server()
        self.config = model.config
        steps = [step.model for step in Description(self.config.to_dict()).steps]
        if steps:
            raise InputError(f"an ensemble has no batcher or instances of its own. Tune one of its steps: {steps}.")
        if caller_of(model).signature.stateful:
            raise InputError("it is stateful, and tuning measures single requests, not whole sequences.")
        self._manager.require_known_fields(model.name)
        self.versions = tuple(sorted(int(version) for version in model.metadata()["versions"]))
        self._version = self.versions[-1] if model.version is None else int(model.version)

    def smallest_batch(self) -> int:
        """The least `max_batch_size` that the live ensembles around the model allow."""
        sizes = [1]
        for name in self._manager.ready_models() - {self._model.name}:
            config = self._manager.live_config(name)
            if config and any(step.model == self._model.name for step in Description(config.to_dict()).steps):
                sizes.append(config.max_batch_size)
        return max(sizes)

    @contextlib.contextmanager
    def subject(self, allow_reload: bool) -> Iterator[Subject]:
        """A private copy if one can be loaded. Otherwise the model itself, if that is allowed."""
        manager, name = self._manager, self._model.name
        uploaded = name in manager.uploads
        if not uploaded and name not in manager.in_repository():
            raise InputError("it was uploaded by another client, so it could not be put back. Upload it with this one.")
        if manager.server and not uploaded:
            _require_unchanged(manager.server, self.config, self._version)
        with contextlib.ExitStack() as stack:
            try:
                subject = stack.enter_context(self._copy())
            except (InputError, ModelError, FileError) as error:
                if uploaded:
                    raise error.about("its private copy failed") from None
                if not allow_reload:
                    raise InputError(
                        f"no private copy can be tuned: {error} Tuning the model itself reloads it many times. "
                        "If nobody depends on it just now, pass allow_reload=True."
                    ) from None
                subject = stack.enter_context(self._in_place())
            yield subject

    def _copy(self) -> PrivateCopy:
        manager, name = self._manager, self._model.name
        if name in manager.uploads:
            files = uploads.files_of(manager.uploads[name], self._version)
        elif manager.server:
            files = uploads.file_parameters(manager.server.repository / name, self._version)
        else:
            raise InputError(f"{manager.url} was not started by this process, so the model's files are out of reach.")
        return PrivateCopy(manager, self._model, self.config.without_defaults(), self._version, files)

    def _in_place(self) -> InPlace:
        manager = self._manager
        manager.require_one_server(self._model.name)
        if manager.server:
            for version in self.versions:
                _require_unchanged(manager.server, self.config, version)
        return InPlace(manager, self._model, self.config, self.versions)


def _loaded_at(server: LocalServer, name: str) -> float | None:
    """When the server last loaded a model, in seconds since the epoch. Its log is in UTC, and gives no year."""
    line = rf"^I(\d{{4}} [\d:.]+) .*successfully loaded '{re.escape(name)}'"
    stamps = re.findall(line, server.log, re.MULTILINE)
    if not stamps:
        return None
    now = datetime.datetime.now(datetime.UTC)
    year = now.year if stamps[-1][:4] <= f"{now:%m%d}" else now.year - 1
    return datetime.datetime.strptime(f"{year} {stamps[-1]} +0000", "%Y %m%d %H:%M:%S.%f %z").timestamp()


def _require_unchanged(server: LocalServer, config: Config, version: int) -> None:
    """Refuse if the files on disk are not the ones that are live. Its config and labels do not count."""
    folder: Path = server.repository / config.name
    if not (folder / str(version)).is_dir():
        raise InputError(
            f"version {version} is live, but {folder / str(version)} is gone. "
            f"Serve what is on the disk with client.load({config.name!r}), and tune that."
        )
    loaded = _loaded_at(server, config.name)
    labels = {output.label_filename for output in config.output}
    for key, path in uploads.paths_in(folder, version).items():
        hidden = path.name.startswith(".")
        if loaded is not None and key not in labels and not hidden and path.stat().st_ctime > loaded:
            raise InputError(
                f"{path} has changed since the model was loaded, so tuning would not measure what is live. "
                f"Serve the new files with client.load({config.name!r}), and tune then."
            )
