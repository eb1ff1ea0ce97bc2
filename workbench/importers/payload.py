"""The files that make up one version of a model, by their paths inside its folder."""

from __future__ import annotations

import filecmp
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelConfig

from .._helpers.files import local_path
from ..config import fields, layout
from ..config.addons import ExtraFiles
from ..engines import frameworks, kit
from ..errors import ConfigError, FileError
from ..lint import named_files
from ..lint.import_rules import KIT, imports_of

Payload = dict[str, Path]


def is_python(model: Path) -> bool:
    return model.suffix == ".py" or (model / "model.py").is_file()


def of_model(model: Path, config: ModelConfig) -> Payload:
    """The files of a model file or folder, with the names that `config` makes Triton look for."""
    backend = fields.backend(config)
    filename = config.default_model_filename
    if backend in frameworks.BACKENDS:
        kind, main = frameworks.identify(model)
        if kind != backend:
            raise ConfigError(f"{main} is for the {kind} backend, but the config says {backend}.")
        payload = frameworks.runtime(backend).files(main)
        usual = next(iter(payload))
        if filename in ("", usual):
            return payload
        if backend == "paddle":
            raise ConfigError(f'{main} is stored as {usual}. Set default_model_filename="{usual}".')
        return {filename: payload.pop(usual), **payload}
    if model.suffix == ".savedmodel" and model.is_dir():
        return _below(filename or "model.savedmodel", model)
    if model.is_dir():
        return layout.files_in(model)
    return {filename or f"model{model.suffix}": model}


def of_extras(extras: ExtraFiles) -> Payload:
    """The files of `files=`."""
    if isinstance(extras, Mapping):
        named = [(os.fspath(name), local_path(path)) for name, path in extras.items()]
    else:
        given = extras if isinstance(extras, Iterable) and not isinstance(extras, str | os.PathLike) else [extras]
        named = [(path.name, path) for path in map(local_path, given)]
    payload: Payload = {}
    for name, path in named:
        payload = join(payload, _below(name, path) if path.is_dir() else {Path(name).as_posix(): path})
    return payload


def _below(name: str, folder: Path) -> Payload:
    return {Path(name, inner).as_posix(): file for inner, file in layout.files_in(folder).items()}


def join(first: Payload, second: Payload) -> Payload:
    clashes = sorted(first.keys() & second.keys())
    if clashes:
        raise ConfigError(f"two files would be stored as {clashes[0]!r}. Name them apart: files={{name: path}}.")
    return first | second


def complete(payload: Payload) -> Payload:
    """The same files once they are checked, and the kit if one of them imports it."""
    for name, file in payload.items():
        if not layout.stays_inside(name) or ".." in Path(name).parts:
            raise ConfigError(f"{name!r} would lie outside the version folder.")
        if not file.is_file():
            raise FileError(f"there is no file {file}.")
    imported: set[str] = set()
    for name, file in payload.items():
        if name.endswith(".py"):
            imported.update(entry.module for entry in imports_of(file))
    if KIT in imported and f"{KIT}.py" not in payload:
        return payload | {f"{KIT}.py": Path(kit.__file__)}
    return payload


def stored(folder: Path, config: ModelConfig) -> Payload:
    """The files in a version folder. A label file that `config` names there belongs to the config."""
    others = {os.path.relpath(named.name, folder.name) for named in named_files.named_by(config)}
    others.add(layout.PLACEHOLDER)
    return {name: file for name, file in layout.files_in(folder).items() if name not in others}


def equal(first: Payload, second: Payload) -> bool:
    names = first.keys() - {layout.PLACEHOLDER}
    if names != second.keys() - {layout.PLACEHOLDER}:
        return False
    filecmp.clear_cache()  # it goes by size and time, and a file can be rewritten within one tick
    return all(first[name] == second[name] or filecmp.cmp(first[name], second[name], shallow=False) for name in names)
