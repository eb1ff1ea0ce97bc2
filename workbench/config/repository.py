"""`Repository`: a folder of models that Triton can serve."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..display import Shown, Table
from ..errors import ConfigError, InputError, NotFoundError, WorkbenchError, WorkbenchWarning, unknown
from ..files import StrPath, local_path, lock, os_errors
from . import folder_rules, layout, named_files, payload, settings, storing, versions
from .adding import Addition
from .model_config import Config
from .options import check_names
from .steps import ensembles_with, pinned_versions


class Repository(Shown):
    """The model repository at `path`, a folder on this machine. `repo["lenet"]` is that model's `Config`."""

    def __init__(self, path: StrPath) -> None:
        self.path = local_path(path)

    def __fspath__(self) -> str:
        return str(self.path)

    def __iter__(self) -> Iterator[str]:
        return iter([folder.name for folder in layout.models_in(self.path)] if self.path.is_dir() else [])

    def __contains__(self, name: str) -> bool:
        with os_errors("read", self.path):
            return layout.is_model_name(name) and (self.path / name).is_dir()

    def __getitem__(self, name: str) -> Config:
        return Config.read(self._folder(name)).replace(name=name)

    def _folder(self, name: str) -> Path:
        if name not in self:
            raise unknown("model", name, self).about(str(self.path))
        return self.path / name

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)

    def versions(self, name: str) -> list[int]:
        """The versions of the model `name` that are on disk, served or not."""
        return layout.versions_in(self.path / name) if name in self else []

    def add(
        self,
        name: str,
        model: StrPath | None = None,
        *,
        config: Config | StrPath | None = None,
        files: payload.Extras | None = None,
        overwrite: bool = False,
        **options: Any,
    ) -> Path:
        """Store a model under `name`, make it the version that answers, and return that version's folder.

        `model` is a model file, a Python file, or a folder to copy. Without one (the default), the stored files stay;
        an ensemble has none. `files` go beside it: a list of files and folders, or a dict of them by their names
        there (default: none). `config` is a `Config` or its path. Without it, the stored config stays if it fits,
        and otherwise one is made as by `Config.from_model`, or `Config.from_specs` for `inputs=` and `outputs=`.
        The options are those of `Config`. A change to a stored config needs `overwrite` (default: False).

        Adding what answers already changes nothing.
        """
        if not layout.is_model_name(name) or not layout.PLAIN_NAME.fullmatch(name):
            raise ConfigError(f"a model's name is made of ASCII letters, digits and _ . + -, got {name!r}.")
        if isinstance(model, Config) and config is None:
            model, config = None, model
        folder = self.path / name
        try:
            check_names(options, "model", "config", "files", "overwrite", *settings.FILE_OPTIONS)
            with os_errors("write", folder), lock(folder):
                config_folder = None
                if config is not None and not isinstance(config, Config):
                    path = local_path(config)
                    config, config_folder = Config.read(path), path if path.is_dir() else path.parent
                addition = Addition(
                    folder=folder,
                    model=None if model is None else local_path(model),
                    config=config,
                    config_folder=config_folder,
                    extras=None if files is None else payload.of_extras(files),
                    overwrite=overwrite,
                    options=options,
                )
                stored = addition.run()
        except WorkbenchError as error:
            raise error.about(f"model {name!r}") from None
        for note in addition.notes:
            warnings.warn(f"model {name!r}: {note}", WorkbenchWarning, stacklevel=2)
        return stored

    def remove(self, name: str, version: int | None = None) -> None:
        """Delete one `version` of the model `name` or, with no version (the default), the whole model.

        It is refused if an ensemble needs what would go, or if no version that loads would be left. A running server
        goes on serving what it has loaded.
        """
        folder = self._folder(name)
        try:
            with os_errors("remove", folder), lock(folder):
                if version is None:
                    _remove_model(folder)
                else:
                    _remove_version(folder, version)
        except WorkbenchError as error:
            raise error.about(f"model {name!r}") from None

    def _view(self) -> tuple[Any, ...]:
        rows = [(name, ", ".join(map(str, self.versions(name)))) for name in self]
        return f"Repository {self.path}: {len(rows)} model(s)", Table(["model", "versions"], rows)


def _remove_model(folder: Path) -> None:
    if not layout.is_model(folder) and any(folder.iterdir()):
        raise ConfigError(f"{folder} has no config.pbtxt and no version folder, so it is not a model. It stays.")
    users = [ensemble.name for ensemble in ensembles_with(folder)]
    if users:
        raise ConfigError(f"it is a step of the ensemble(s) {users}. Remove those first.")
    storing.delete(folder, folder.parent)


def _remove_version(folder: Path, version: int) -> None:
    if isinstance(version, str) and version.isdecimal():  # as a server reports it
        version = int(version)
    if isinstance(version, bool) or not isinstance(version, numbers.Integral):
        raise InputError(f"version is a whole number, got {version!r}.")
    present = layout.versions_in(folder)
    if version not in present:
        raise NotFoundError(f"there is no version {version}. It has {present}.")
    if folder.is_symlink():
        raise ConfigError(f"{folder} is a link to {folder.resolve()}. Remove the version in that repository.")
    users = [c.name for c in ensembles_with(folder) if version in pinned_versions([c], folder.name)]
    if users:
        raise ConfigError(f"version {version} is a step of the ensemble(s) {users}. Change or remove those first.")

    has_config = (folder / "config.pbtxt").is_file()
    old = (Config.read(folder) if has_config else Config()).replace(name=folder.name)
    for named in named_files.named_by(old.proto):
        if Path(named.name).parts[:1] == (str(version),):
            raise ConfigError(f"its config names {named.name!r}, which would go too. Move that file first.")
    completed = old.replace().proto
    folder_rules.infer_backend(completed, folder)
    new = old.replace(version_policy=versions.policy_without(version, completed, folder))
    if new != old:
        text = storing.config_text(folder, new, old if has_config else None)
        storing.store(folder, {"config.pbtxt": text})
    storing.delete(folder / str(version), folder.parent)
