"""`wb.connect(repository)`: a `Client` with no server behind it."""

from __future__ import annotations

import copy
import warnings
from pathlib import Path
from typing import Any

from .._helpers import files
from .._helpers.display import Part
from .._helpers.files import StrPath
from ..client.client import Client
from ..client.management import uploads
from ..client.management.manager import LOAD_SECONDS, UNLOAD_SECONDS, Manager
from ..client.model import Model
from ..config import layout
from ..config.model_config import Config
from ..errors import ExistsError, FileError, InputError, WorkbenchError, WorkbenchWarning, names_misspelt_options
from .service import InProcess, Settings

_ABOUT = "No server: the models run in this process, on the CPU. There is no batcher, and there are no statistics."


def connect(root: Path, timeout: float) -> Client:
    if not root.is_dir():
        raise FileError(f"there is no repository {root}. Add a model to it first.")
    if layout.is_model(root):
        raise InputError(f"{root} is one model. Connect to the repository that holds it, or use wb.local.")
    service = InProcess(Settings(root.absolute(), timeout))
    for name, reason in service.load_all().items():
        warnings.warn(f"model {name!r} did not load: {reason}", WorkbenchWarning, stacklevel=4)
    manager = Manager(service)
    manager.relist()
    return InProcessClient(manager)


class InProcessClient(Client):
    """The models of a repository, in this process. `wb.connect(wb.Repository(path))` makes one."""

    _service: InProcess

    @names_misspelt_options
    def load(self, name: str, config: Config | None = None, timeout: float = LOAD_SECONDS) -> Model:
        return self._load(name, config, {}, "", steps_too=True)

    def _load(self, name: str, config: Config | None, folders: dict[str, Path], prefix: str, steps_too: bool) -> Model:
        before = self._service.settings
        settings = self._service.settings = copy.copy(before)
        settings.uploads = before.uploads | folders
        settings.prefixes = before.prefixes | dict.fromkeys(folders, prefix)
        settings.configs = {other: old for other, old in before.configs.items() if other not in (name, *folders)}
        if config is not None:
            settings.configs[name] = config
        try:
            self._service.load(name, steps_too)
        except BaseException as error:
            self._service.settings = before
            if isinstance(error, WorkbenchError):
                error.about(f"model {name!r} did not load")
            raise
        finally:
            self._manager.relist()
        return self.model(name)

    @names_misspelt_options
    def unload(self, name: str, timeout: float = UNLOAD_SECONDS) -> None:
        self._service.unload(name)
        self._manager.relist()

    @names_misspelt_options
    def upload(
        self,
        folder: StrPath,
        name: str | None = None,
        overwrite: bool = False,
        timeout: float = LOAD_SECONDS,
        steps: bool = True,
    ) -> Model:
        path = files.local_path(folder).resolve()
        name = name or path.name
        prefix = "" if name == path.name else f"{name}."  # so that a renamed ensemble shares no step with the original
        folders = {prefix + step: beside for step, beside in _steps_beside(path, {}).items()} if steps else {}
        known = self._service.folders()
        taken = [step for step in folders if step in known and known[step].resolve() != folders[step].resolve()]
        if taken and not overwrite:
            raise ExistsError(
                f"model {name!r}: its step {taken[0]!r} would replace another model of that name. "
                "Pass overwrite=True to replace it, or steps=False to use it."
            )
        if not layout.is_model(path):
            raise FileError(f"{path} is not a model's folder, with a config.pbtxt and versions.")
        return self._load(name, None, folders | {name: path}, prefix if steps else "", steps_too=bool(folders))

    @property
    def tritonclient(self) -> Any:
        raise InputError(f"{self.url} has no server for tritonclient to call. Start one with wb.serve.")

    def __reduce__(self) -> tuple[type[Client], tuple[Manager]]:
        return InProcessClient, (self._manager,)

    def _view(self) -> tuple[Part, ...]:
        title, _, models = super()._view()
        return title, _ABOUT, models


def _steps_beside(ensemble: Path, found: dict[str, Path]) -> dict[str, Path]:
    """The folders beside an ensemble's that hold its steps, and theirs."""
    config = Config.read(ensemble) if (ensemble / "config.pbtxt").is_file() else None
    for step in uploads.steps_of(config):
        if step not in found and layout.is_model_name(step) and (ensemble.parent / step).is_dir():
            found[step] = ensemble.parent / step
            _steps_beside(found[step], found)
    return found
