"""Uploading a model, or an ensemble with its steps: what is sent, what it may replace, and taking it back."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ...config import layout
from ...errors import ConfigError, ExistsError, ModelError, WorkbenchError
from ...wire.management import LoadParameters
from . import uploads
from .manager import Manager

if TYPE_CHECKING:
    from ...config.model_config import Config


def upload(manager: Manager, folder: Path, name: str, overwrite: bool, with_steps: bool, timeout: float) -> None:
    if not layout.PLAIN_NAME.fullmatch(name):
        raise ConfigError(f"a model's name is made of ASCII letters, digits and _ . + -, got {name!r}. Pass name=.")
    plan = _Plan(manager, "" if name == folder.name else f"{name}.", with_steps)
    plan.add(folder, name)
    if not (overwrite or manager.server or name in manager.uploads) and manager.live_config(name) is not None:
        raise ExistsError(f"model {name!r} is live on {manager.url}. Pass another name=, or overwrite=True.")
    if len(plan.models) == 1:
        manager.send_upload(name, plan.models[name], timeout)
    else:
        if not overwrite:
            _refuse_taken_steps(manager, name, plan.models)
        _send_all(manager, name, plan.models, timeout)
    manager.brought_along.discard(name)


class _Plan:
    """Reads all that will be sent, so that a bad folder is found before the server is changed."""

    def __init__(self, manager: Manager, prefix: str, with_steps: bool) -> None:
        self.models: dict[str, LoadParameters] = {}  # by name on the server, each step before its ensemble
        self._manager = manager
        self._prefix = prefix  # of the steps' names, so that a renamed ensemble shares none with the original
        self._with_steps = with_steps

    def add(self, folder: Path, name: str, callers: tuple[str, ...] = ()) -> None:
        from ...config.model_config import Config

        if folder.name in callers:
            raise ConfigError(f"ensemble {folder.name!r} is its own step: {' > '.join([*callers, folder.name])}.")
        config = Config.read(folder / "config.pbtxt")
        if not layout.versions_in(folder):
            raise ConfigError(f"{folder} has no version folder. Put the model's files in {folder / '1'}.")
        if self._with_steps and uploads.steps_of(config):
            proto = config.to_dict()
            for step in proto["ensemble_scheduling"]["step"]:
                step["model_name"] = self._add_step(folder, step.get("model_name", ""), (*callers, folder.name))
            config = Config.from_dict(proto)
        self.models[name] = uploads.config_parameter(config, name) | uploads.file_parameters(folder)

    def _add_step(self, ensemble: Path, step: str, callers: tuple[str, ...]) -> str:
        """Returns the step's name on the server."""
        manager = self._manager
        folder = ensemble.parent / step
        if not (layout.PLAIN_NAME.fullmatch(step) and layout.is_model(folder)):
            if manager.live_config(step) is None and step not in manager.in_repository():
                raise ModelError(
                    f"ensemble {ensemble.name!r} has the step {step!r}, which is neither on {manager.url} nor in "
                    f"{ensemble.parent}. Put its folder there, or upload it first."
                )
            return step
        name = self._prefix + step
        if name not in self.models and not self._is_served_from(folder, name):
            self.add(folder, name, callers)
        return name

    def _is_served_from(self, folder: Path, name: str) -> bool:
        """Whether the server loads a step from this very folder."""
        server = self._manager.server
        if server is None or name in self._manager.uploads:
            return False
        return (server.repository / name).resolve() == folder.resolve()


def _refuse_taken_steps(manager: Manager, ensemble: str, models: dict[str, LoadParameters]) -> None:
    choices = (
        "Pass another name= to upload it with steps of its own, steps=False to use the server's, "
        "or overwrite=True to replace them."
    )
    steps = [name for name in models if name != ensemble]
    on_server = manager.in_repository() | manager.ready_models()
    taken = [step for step in steps if step in on_server and step not in manager.uploads]
    if taken:
        raise ExistsError(f"ensemble {ensemble!r}: {manager.url} already has its step(s) {taken}. {choices}")
    for step in steps:
        if step in manager.uploads and manager.uploads[step] != models[step]:
            others = sorted(manager.ensembles_around(step) - models.keys())
            if others:
                raise ExistsError(
                    f"ensemble {ensemble!r}: its step {step!r} differs from the one that {others} use(s) on "
                    f"{manager.url}. {choices}"
                )


@dataclass
class _Earlier:
    """A model as it was before the upload."""

    config: Config | None  # None if it was not live
    files: LoadParameters | None  # if this client had uploaded it


def _send_all(manager: Manager, ensemble: str, models: dict[str, LoadParameters], timeout: float) -> None:
    manager.require_one_server()
    were_ready = manager.ready_models()
    earlier = {name: _Earlier(manager.live_config(name), manager.uploads.get(name)) for name in models}
    tried = {}
    try:
        for name, parameters in models.items():
            tried[name] = earlier[name]
            manager.send_upload(name, parameters, timeout)
    except (WorkbenchError, KeyboardInterrupt) as error:
        changed = _take_back(manager, tried, timeout)
        with contextlib.suppress(WorkbenchError):
            manager.revive_ensembles(were_ready, timeout)
        with contextlib.suppress(WorkbenchError):
            changed = sorted({*changed, *(were_ready - manager.ready_models())})
        if isinstance(error, KeyboardInterrupt):
            raise
        if changed:
            error.args = (f"{error} Not put back as before: {changed}. Load or upload each again.",)
        raise error.about(f"ensemble {ensemble!r} was not uploaded") from None
    manager.brought_along |= models.keys() - were_ready


def _take_back(manager: Manager, tried: dict[str, _Earlier], timeout: float) -> list[str]:
    """Put models back as they were. Returns those for which that failed."""
    changed = []
    for name, earlier in tried.items():
        try:
            if earlier.config is None:
                manager.send_unload(name)
            elif not _put_back(manager, name, earlier.config, earlier.files, timeout):
                changed.append(name)
        except WorkbenchError:
            changed.append(name)
    return changed


def _put_back(manager: Manager, name: str, config: Config, files: LoadParameters | None, timeout: float) -> bool:
    """Returns whether the model is as it was. Another client's upload is lost once it has been replaced."""
    if files is not None:
        manager.send_upload(name, files, timeout)
    elif name not in manager.uploads:  # the server refused the new one, and keeps the old
        return True
    elif name in manager.in_repository():
        manager.send_unload(name)
        manager.load(name, None, timeout)
    else:
        return False
    if manager.live_config(name) != config:
        manager.load(name, config, timeout)
    return True
