"""What `Repository.add` and `Repository.remove` do. Each holds the model's lock while it works."""

from __future__ import annotations

import copy
import numbers
from pathlib import Path
from typing import Any

from .._helpers.files import StrPath, local_path, lock, os_errors
from ..config import layout, serving
from ..config.addons import ExtraFiles
from ..config.model_config import Config
from ..config.options import check_names
from ..errors import ConfigError, InputError, NotFoundError, nearest
from ..lint import named_files
from . import payload, settings, storing, versions
from .adding import Addition
from .dependents import ensembles_with, pinned_versions
from .foreign import imported_steps, sources


def add(
    folder: Path,
    model: Any,
    config: Config | StrPath | None,
    files: ExtraFiles | None,
    overwrite: bool,
    precision: str,
    options: dict[str, object],
) -> tuple[Path, list[str]]:
    """The folder of the version that answers now, and what the user should be warned of."""
    check_names(options, "model", "config", "files", "overwrite", "precision", *settings.FILE_OPTIONS)
    if precision not in sources.PRECISIONS:
        raise InputError(f"there is no precision {precision!r}. {nearest(precision, sources.PRECISIONS)}")
    kind = sources.kind_of(model, config is not None, options, precision)
    with os_errors("write", folder), lock(folder):
        config_folder = None
        if config is not None and not isinstance(config, Config):
            path = local_path(config)
            config = Config.read(path)
            config_folder = path if path.is_dir() else path.parent
        addition = Addition(
            folder=folder,
            model=None if model is None or kind else local_path(model),
            config=config,
            config_folder=config_folder,
            extras=None if files is None else payload.of_extras(files),
            overwrite=overwrite,
            options=options,
        )
        if kind:
            from .foreign import importing

            return importing.run(kind, model, precision, addition)
        return addition.run(), addition.notes


def remove(folder: Path, version: int | None) -> None:
    with os_errors("remove", folder), lock(folder):
        if version is None:
            _remove_model(folder)
            return
        version = _checked_version(folder, version)
        of_steps = imported_steps.versions_to_remove(folder, version)
        _remove_version(folder, version)
        for step, number in of_steps:
            with lock(step):
                _remove_version(step, number)


def _remove_model(folder: Path) -> None:
    if not layout.is_model(folder) and any(folder.iterdir()):
        raise ConfigError(f"{folder} has no config.pbtxt and no version folder, so it is not a model. It stays.")
    users = [ensemble.name for ensemble in ensembles_with(folder)]
    if users:
        raise ConfigError(f"it is a step of the ensemble(s) {users}. Remove those first.")
    steps = imported_steps.of(folder)
    storing.delete(folder, folder.parent)
    for step in steps:
        if not ensembles_with(step):
            storing.delete(step, folder.parent)


def _checked_version(folder: Path, version: int) -> int:
    if isinstance(version, str) and version.isdecimal():  # as a server reports it
        version = int(version)
    if isinstance(version, bool) or not isinstance(version, numbers.Integral):
        raise InputError(f"version is a whole number, got {version!r}.")
    present = layout.versions_in(folder)
    if version not in present:
        raise NotFoundError(f"there is no version {version}. It has {present}.")
    return version


def _remove_version(folder: Path, version: int) -> None:
    if folder.is_symlink():
        raise ConfigError(f"{folder} is a link to {folder.resolve()}. Remove the version in that repository.")
    users = [each.name for each in ensembles_with(folder) if version in pinned_versions([each], folder.name)]
    if users:
        raise ConfigError(f"version {version} is a step of the ensemble(s) {users}. Change or remove those first.")

    has_config = (folder / "config.pbtxt").is_file()
    old = (Config.read(folder) if has_config else Config()).replace(name=folder.name)
    for named in named_files.named_by(old.proto):
        if Path(named.name).parts[:1] == (str(version),):
            raise ConfigError(f"its config names {named.name!r}, which would go too. Move that file first.")
    completed = copy.copy(old.proto)
    serving.infer_backend(completed, folder)
    new = old.replace(version_policy=versions.policy_without(version, completed, folder))
    if new != old:
        text = storing.config_text(folder, new, old if has_config else None)
        storing.store(folder, {"config.pbtxt": text})
    storing.delete(folder / str(version), folder.parent)
