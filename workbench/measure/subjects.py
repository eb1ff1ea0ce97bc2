"""What tuning serves its configs on: private copies, side by side, or else the live models themselves."""

from __future__ import annotations

import contextlib
import secrets
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import NamedTuple

from ..client.management import uploads
from ..client.management.manager import Manager
from ..client.model import Model
from ..config.model_config import Config
from ..errors import InputError, ModelError, WorkbenchError, WorkbenchWarning
from ..tensors.description import Description
from ..wire.address import Address
from ..wire.management import LoadParameters
from ..wire.triton import Triton
from . import restore
from .restore import Original, Watchdog

_HTTP_BYTES = 2**25  # a larger copy goes over gRPC: HTTP needs base64, and newer servers cap its bodies at 64 MiB
_SMALL_BYTES, _LARGE_BYTES = 2**28, 2**30
_MOST_SIDE_BY_SIDE = 8
_UNLOAD_SECONDS = 5

Configs = Mapping[str, Config]  # by name: one for the model, or one for each step of an ensemble


class Member(NamedTuple):
    """A live model that the requests pass through."""

    config: Config
    versions: tuple[int, ...]  # those that are live
    called: frozenset[int]  # and those that the requests reach


class Subject:
    """Serves other configs inside a `with` block. Leaving the block puts the server back."""

    room = 1  # how many candidates it can serve at once
    private = False  # whether the trials' requests are the only ones
    undoing: str  # what leaving the block does

    def __init__(self, manager: Manager, model: Model, members: Mapping[str, Member]) -> None:
        self._manager, self._model, self._members = manager, model, members
        self._originals: list[Original] = []
        self._watchdog: Watchdog | None = None
        self.origins: dict[str, str] = {}  # for each copy's name, the live model's
        self.tell: Callable[[str], None] = lambda doing: None

    def use(self, configs: Configs) -> Model:
        """Serve a candidate, without response caches: tuning sends the same requests over and over."""
        raise NotImplementedError

    def prepare(self, candidates: Sequence[Configs]) -> None:
        """Say which candidates come next, the most needed first."""

    def _begin(self) -> None:
        raise NotImplementedError

    def _will_change(self, original: Original) -> None:
        self._originals.append(original)
        if self._watchdog is not None:
            self._watchdog.add(original)

    def __enter__(self) -> Subject:
        if self._manager.server is None:  # a local server ends with this process
            self._watchdog = Watchdog(self._manager)
        try:
            self._begin()
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """The restore has a thread of its own, so that no interrupt cuts it short."""
        worker = futures.ThreadPoolExecutor(1, "workbench-restore")
        work = worker.submit(self._finish)
        worker.shutdown(wait=False)
        doing = f"interrupted; {self.undoing}" if kind is KeyboardInterrupt else self.undoing
        for note in (doing, f"still {self.undoing}; interrupt again to leave that to the background"):
            with contextlib.suppress(KeyboardInterrupt):
                self.tell(note)
                futures.wait([work])
                break
        if not work.done():
            message = f"tuning {self._model.name!r} is still {self.undoing}. Let it end before you load or tune again."
            warnings.warn(message, WorkbenchWarning, stacklevel=2)
            return
        for original in work.result():
            warnings.warn(
                f"the server's disk has other versions of {original.name!r} than the live ones, so its version_policy "
                f"now names {list(original.versions)}. client.load({original.name!r}) serves what is on the disk.",
                WorkbenchWarning,
                stacklevel=2,
            )

    def _finish(self) -> list[Original]:
        try:
            return self._restore()
        finally:
            if self._watchdog is not None:
                self._watchdog.dismiss()

    def _restore(self) -> list[Original]:
        """Put every model back, though one may fail. Returns those whose versions had to be named."""
        pinned, failures = [], []
        for original in reversed(self._originals):  # an ensemble before its steps
            name, config = original.name, original.config
            try:
                if restore.restore(self._manager, original):
                    pinned.append(original)
            except WorkbenchError as error:
                if config is None:
                    failures.append(f"its copy may still be loaded: {error} Call client.unload({name!r}).")
                else:
                    failures.append(
                        f"the config of {name!r} could NOT be put back: {error} It was:\n{config.without_defaults()}"
                    )
        if failures:
            raise ModelError("\n".join(failures))
        return pinned


@dataclass(eq=False)
class _Copy:
    name: str
    config: Config
    loading: futures.Future[None] | None = None


class PrivateCopies(Subject):
    """The models' files, uploaded under another name for each config. Candidates share the steps that they agree on.

    A copy is never reloaded. Triton would keep instances that were set up for another count, and ends the others
    slowly; and most of a load is waiting, so several take little longer than one.
    """

    private = True
    undoing = "unloading the private copies"

    def __init__(
        self, manager: Manager, model: Model, members: Mapping[str, Member], files: Mapping[str, LoadParameters]
    ) -> None:
        super().__init__(manager, model, members)
        self._files = files
        self._suffix = f"tuning-{secrets.token_hex(3)}"
        self._copies: dict[str, _Copy] = {}  # by the text of their configs, each step before its ensemble
        self._served: list[Configs] = []  # the most needed first
        self._loader = futures.ThreadPoolExecutor(_MOST_SIDE_BY_SIDE, "workbench-load")
        self.room = self._room()

    def _room(self) -> int:
        """The copies must not take the memory that the live models need."""
        size = sum(map(_size, self._files.values()))
        descriptions = [Description(member.config.to_dict()) for member in self._members.values()]
        on_gpu = any(group.kind != "CPU" for each in descriptions for group in each.instance_groups)
        if on_gpu or size > _LARGE_BYTES:
            return 1
        return 2 if size > _SMALL_BYTES else _MOST_SIDE_BY_SIDE

    def _begin(self) -> None:
        self.use({})

    def use(self, configs: Configs) -> Model:
        needed = self._needs(self._model.name, configs)
        self.prepare([configs, *(other for other in self._served if other != configs)])
        for copy in needed:
            assert copy.loading
            copy.loading.result()
        return Model(self._manager.service.endpoint(needed[-1].name), self._manager)

    def prepare(self, candidates: Sequence[Configs]) -> None:
        self._served = list(candidates[: self.room])
        needed = [copy for configs in self._served for copy in self._needs(self._model.name, configs)]
        for key, copy in reversed(list(self._copies.items())):
            if copy not in needed:
                del self._copies[key]
                if copy.loading:
                    self._manager.send_unload(copy.name)
                    self._originals.remove(Original(copy.name))
        new = [copy for copy in self._copies.values() if copy.loading is None]
        futures.wait([self._start(copy) for copy in new if not uploads.steps_of(copy.config)])
        for copy in new:
            futures.wait([copy.loading or self._start(copy)])

    def _needs(self, name: str, configs: Configs) -> list[_Copy]:
        """The copies that serve a model in a candidate. The last is the model's own."""
        member = self._members[name]
        config = configs[name] if name in configs else member.config.without_defaults()
        config = config.replace(response_cache=None, versions=sorted(member.called))
        needed = []
        for step in config.proto.ensemble_scheduling.step:
            needed += self._needs(step.model_name, configs)
            step.model_name = needed[-1].name
        key = str(config)
        if key not in self._copies:
            copy = _Copy(f"{name}-{self._suffix}-{len(self.origins)}", config)
            self._copies[key] = copy
            self.origins[copy.name] = name
        return [*needed, self._copies[key]]

    def _start(self, copy: _Copy) -> futures.Future[None]:
        self._will_change(Original(copy.name))
        copy.loading = self._loader.submit(self._load, copy)
        return copy.loading

    def _load(self, copy: _Copy) -> None:
        files = self._files[self.origins[copy.name]]
        parameters = files | uploads.config_parameter(copy.config, copy.name)
        server = self._manager.server
        if server and _size(files) > _HTTP_BYTES:
            with contextlib.closing(Triton(Address.parse(server.grpc_url))) as over_grpc:
                Manager(over_grpc).send_load(copy.name, parameters)
        else:
            self._manager.send_load(copy.name, parameters)

    def _restore(self) -> list[Original]:
        """Also wait for a local server to let go of the copies: stopped before then, it leaves the files in /tmp."""
        self._loader.shutdown(cancel_futures=True)  # a load that is under way would outlast its unload
        super()._restore()
        server = self._manager.server
        deadline = time.monotonic() + _UNLOAD_SECONDS
        while server and server.running and time.monotonic() < deadline:
            log = server.log
            loaded = [name for name in self.origins if f"successfully loaded '{name}'" in log]
            if all(f"successfully unloaded '{name}'" in log for name in loaded):
                break
            time.sleep(0.02)
        return []


def _size(files: LoadParameters) -> int:
    return sum(map(len, files.values()))


class InPlace(Subject):
    """The live models themselves, held to the versions that they serve. An ensemble's own config stays as it is."""

    undoing = "putting the live config back"

    def __init__(self, manager: Manager, model: Model, members: Mapping[str, Member]) -> None:
        super().__init__(manager, model, members)
        self._current: dict[str, Config] = {}  # a model is missing here while what it serves is not known
        self._loading = False

    def _begin(self) -> None:
        ready = frozenset(self._manager.ready_models())
        for name, (config, live, _) in self._members.items():
            if uploads.steps_of(config):
                continue
            self._will_change(Original(name, config, live, ready))
            on_disk = restore.versions_after_reload(self._manager, name, config)
            if on_disk != live:
                raise InputError(
                    f"{name!r} serves version(s) {list(live)}, but a reload would serve {list(on_disk)} from the "
                    f"server's disk. Deploy those first with client.load({name!r}), or upload your own copy and "
                    "tune that."
                )
            self._current[name] = config.without_defaults()

    def use(self, configs: Configs) -> Model:
        for name, wanted in configs.items():
            config = wanted.replace(response_cache=None)
            if config != self._current.get(name):
                self._load(name, config)
        return self._model

    def _load(self, name: str, config: Config) -> None:
        self._current.pop(name, None)
        trial = config.replace(versions=list(self._members[name].versions))
        # After a change of instances alone, Triton would keep the old ones, and go on reporting the trial's version
        # policy. So each load names a file of its own, for a GPU that does not exist.
        unused = {**trial.cc_model_filenames, "0.0": f"unused{secrets.token_hex(4)}"}
        self._loading = True  # and so it stays, should the load be interrupted
        try:
            self._manager.override(name, trial.replace(cc_model_filenames=unused))
        except ModelError:
            self._loading = False
            raise
        self._current[name], self._loading = config, False

    def _restore(self) -> list[Original]:
        if self._loading:
            time.sleep(restore.SETTLE_SECONDS)
        return super()._restore()
