"""The live models that a tuning is about, and whether it may copy them or reload them."""

from __future__ import annotations

import contextlib
import datetime
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from ..client.local_servers import LocalServer
from ..client.management import uploads
from ..client.model import Model, manager_of
from ..config.model_config import Config
from ..errors import FileError, InputError, ModelError
from ..tensors.description import Description
from ..wire.management import LoadParameters
from .subjects import InPlace, Member, PrivateCopies, Subject


class LiveModel:
    """A served model that can be tuned, with its steps if it is an ensemble. Making one changes nothing."""

    def __init__(self, model: Model) -> None:
        manager = manager_of(model)
        if manager is None or manager.service.management is None:
            raise InputError("tuning changes Triton's settings, so it needs a model on a Triton server. Try wb.serve.")
        manager.management.require("model_repository", "tuning")
        manager.require_one_server()
        self._model = model
        self._manager = manager
        self._members: dict[str, Member] = {}
        self._add(model, model.version)
        # Those with a batcher and instances to tune: the model itself, or the innermost steps.
        self.tunable = {name: each for name, each in self._members.items() if not uploads.steps_of(each.config)}
        self.is_ensemble = model.name not in self.tunable

    def _add(self, model: Model, version: str | int | None) -> None:
        config = model.config
        description = Description(config.to_dict())
        if description.signature.stateful:
            raise InputError(
                f"{self._who(model.name)} is stateful, and tuning measures single requests, not whole sequences."
            )
        self._manager.require_known_fields(model.name)
        versions = tuple(sorted(int(number) for number in model.metadata()["versions"]))
        called = frozenset([int(version) if version else versions[-1]])
        if model.name in self._members:
            called |= self._members[model.name].called
        self._members[model.name] = Member(config, versions, called)
        for step in description.steps:
            self._add(Model(self._manager.service.endpoint(step.model), self._manager), step.version)

    def _who(self, name: str) -> str:
        return "it" if name == self._model.name else f"its step {name!r}"

    def smallest_batch(self, name: str) -> int:
        """The least `max_batch_size` that the live ensembles around a model allow."""
        sizes = [1]
        for ensemble in self._manager.ensembles_around(name):
            config = self._manager.live_config(ensemble)
            if config:  # one that does not batch may pass on any number of rows
                sizes.append(config.max_batch_size or self._members[name].config.max_batch_size)
        return max(sizes)

    @contextlib.contextmanager
    def subject(self, allow_reload: bool, tell: Callable[[str], None]) -> Iterator[Subject]:
        """Private copies if they can be loaded. Otherwise the live models, if that is allowed."""
        manager = self._manager
        uploaded = self.tunable.keys() & manager.uploads.keys()
        foreign = self.tunable.keys() - uploaded - manager.in_repository()
        if foreign:
            raise InputError(
                f"{self._who(min(foreign))} was uploaded by another client, so it could not be put back. "
                "Upload it with this one."
            )
        for name, member in self._members.items():
            if manager.server and name not in manager.uploads:
                for version in member.called:
                    _require_unchanged(manager.server, member.config, version)
        with contextlib.ExitStack() as stack:
            try:
                files = {name: self._files(name) for name in self._members}
                subject: Subject = PrivateCopies(manager, self._model, self._members, files)
                subject.tell = tell
                stack.enter_context(subject)
            except (InputError, ModelError, FileError) as error:
                if uploaded and uploaded != self.tunable.keys():  # an upload cannot be reloaded in place
                    raise InputError(
                        f"no private copy can be tuned: {error} Upload all of its steps, or tune one by its name: "
                        f"{list(self.tunable)}."
                    ) from None
                if uploaded:
                    raise error.about("its private copy failed") from None
                if not allow_reload:
                    raise InputError(
                        f"no private copy can be tuned: {error} Tuning the model itself reloads it many times. "
                        "If nobody depends on it just now, pass allow_reload=True."
                    ) from None
                subject = self._in_place()
                subject.tell = tell
                stack.enter_context(subject)
            yield subject

    def _files(self, name: str) -> LoadParameters:
        manager = self._manager
        files: LoadParameters = {}
        for version in self._members[name].called:
            if name in manager.uploads:
                files |= uploads.files_of(manager.uploads[name], version)
            elif manager.server:
                files |= uploads.file_parameters(manager.server.repository / name, version)
            else:
                raise InputError(
                    f"{manager.url} was not started by this process, so the files of {name!r} are out of reach."
                )
        return files

    def _in_place(self) -> InPlace:
        manager = self._manager
        manager.require_one_server(self._model.name)
        for name, member in self._members.items():
            if name not in self.tunable and member.config.response_cache.enable:
                raise InputError(
                    f"the response cache of ensemble {name!r} would answer in place of its steps, and loading it "
                    "without one would read them from the server's disk. Upload your own copy and tune that."
                )
            if manager.server and name in self.tunable:
                for version in member.versions:
                    _require_unchanged(manager.server, member.config, version)
        return InPlace(manager, self._model, self._members)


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
