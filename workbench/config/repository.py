"""`Repository`: a folder of models that Triton can serve."""

from __future__ import annotations

import ast
import filecmp
import secrets
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .. import backend as kit
from .. import runtimes
from ..display import Shown, Table
from ..errors import ConfigError, ExistsError, FileError, WorkbenchError, WorkbenchWarning, unknown
from ..files import StrPath, lock, os_errors, read_bytes
from ..signature import Signature
from . import differences, fields, layout, model_rules, text_rules
from .model_config import Config

KIT = "triton_kit"


class Repository(Shown):
    """A model repository on disk. `repo["lenet"]` is that model's `Config`."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path).expanduser()

    def __fspath__(self) -> str:
        return str(self.path)

    def __iter__(self) -> Iterator[str]:
        return iter([folder.name for folder in layout.models_in(self.path)] if self.path.is_dir() else [])

    def __getitem__(self, name: str) -> Config:
        if name not in list(self):
            raise unknown("model", name, self).about(str(self.path))
        return Config.read(self.path / name).replace(name=name)

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)

    def versions(self, name: str) -> list[int]:
        return layout.versions_in(self.path / name)

    def add(
        self,
        name: str,
        model: StrPath | None = None,
        *,
        config: Config | StrPath | None = None,
        files: Iterable[StrPath] | Mapping[str, StrPath] = (),
        overwrite: bool = False,
        **options: Any,
    ) -> Path:
        """Store a model as its next version, and return that version's folder.

        `model` is a model file, a Python file, or a folder to copy; an ensemble has none. `files` go beside it.
        Without `config`, the options go to `Config.from_model`. Adding what is there already changes nothing, and
        another config for an existing model needs `overwrite=True`.
        """
        if not isinstance(name, str) or not layout.PLAIN_NAME.fullmatch(name):
            raise ConfigError(f"a model's name is made of ASCII letters, digits and _ . + -, got {name!r}.")
        if isinstance(model, Config) and config is None:
            model, config = None, model
        config = config if config is None or isinstance(config, Config) else Config.read(config)
        folder = self.path / name
        try:
            with os_errors("write", folder), lock(folder):
                old = self[name] if (folder / "config.pbtxt").is_file() else None
                new = _configure(name, model, config, old, options)
                payload = _payload(model, new, files)
                _check(new, payload)
                return self._store(folder, payload, new, old, overwrite)
        except WorkbenchError as error:
            raise error.about(f"model {name!r}") from None

    def _store(self, folder: Path, payload: dict[str, Path], new: Config, old: Config | None, overwrite: bool) -> Path:
        versions = layout.versions_in(folder)
        chosen = new.proto.HasField("version_policy")
        if not chosen and (old is None or old.proto.HasField("version_policy")):
            new = new.replace(version_policy=old.version_policy if old else {"all": {}})
        if old is not None and new != old and not overwrite:
            changes = [f"{field}: {was} -> {now}" for field, was, now in differences.between(old.proto, new.proto)]
            raise ExistsError(
                f"{folder} has another config ({'; '.join(changes[:4]) or 'its labels'}). "
                "Pass overwrite=True to replace it."
            )
        reshaped = old is not None and _interface(old) != _interface(new)
        same = [v for v in (versions[-1:] if reshaped else versions) if _holds(folder / str(v), payload)]
        version = same[-1] if same else max(versions, default=0) + 1
        if reshaped and not chosen and set(versions) - {version}:
            new = new.replace(versions="latest")
            message = f"the earlier versions of {folder.name!r} have other tensors, so only the latest is served now."
            warnings.warn(message, WorkbenchWarning, stacklevel=3)

        # Everything is written beside the models first, so that a full disk or an interrupt changes nothing.
        stage = self.path / f".adding-{secrets.token_hex(6)}"
        try:
            if not same:
                (stage / str(version)).mkdir(parents=True)
                for relative, file in payload.items():
                    (stage / str(version) / relative).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(file, stage / str(version) / relative)
                if not payload:
                    (stage / str(version) / ".gitkeep").touch()  # Triton needs the folder, and git drops empty ones
            if new != old:
                new.write(stage / "config.pbtxt")
            if not folder.exists():
                stage.rename(folder)
            elif stage.exists():
                for entry in sorted(stage.iterdir(), key=lambda path: path.name == "config.pbtxt"):
                    entry.replace(folder / entry.name)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
        return folder / str(version)

    def _view(self) -> tuple[Any, ...]:
        rows = [(name, ", ".join(map(str, self.versions(name)))) for name in self]
        return f"Repository {self.path}: {len(rows)} model(s)", Table(["model", "versions"], rows)


def _interface(config: Config) -> tuple[Any, ...]:
    signature = Signature(config.to_dict())
    return fields.backend(config.proto), signature.inputs, signature.outputs, config.default_model_filename


def _configure(
    name: str, model: StrPath | None, config: Config | None, old: Config | None, options: dict[str, Any]
) -> Config:
    if config is not None:
        return config.replace(**options, name=name)
    if {"inputs", "outputs"} <= options.keys():
        return Config.from_specs(name, **options)
    python = model is not None and (str(model).endswith(".py") or Path(model, "model.py").is_file())
    if old is not None and not options and (python or _fits(old, model)):
        return old  # new weights for a model that has its config already
    if model is None or python:
        raise ConfigError("there is no model file to read a config from. Pass config=, or inputs= and outputs=.")
    return Config.from_model(model, **options, name=name)


def _fits(config: Config, model: StrPath | None) -> bool:
    backend, file = runtimes.identify(model) if model is not None else ("", Path())
    return backend == fields.backend(config.proto) and not any(model_rules.faults(config.to_dict(), backend, file))


def _payload(
    model: StrPath | None, config: Config, extra: Iterable[StrPath] | Mapping[str, StrPath]
) -> dict[str, Path]:
    """The files of a version, by their paths inside it."""
    backend, filename = fields.backend(config.proto), config.default_model_filename
    path = Path(model or "").expanduser()
    if model is None:
        if backend in fields.FILES.values() or backend in runtimes.BACKENDS:
            raise ConfigError(f"the {backend} backend needs a model file. Pass its path after the name.")
        payload = {}
    elif backend in runtimes.BACKENDS:
        kind, main = runtimes.identify(path)
        if kind != backend:
            raise ConfigError(f"{main} is for the {kind} backend, but the config says {backend}.")
        payload = runtimes.runtime(backend).files(main)
        usual = next(iter(payload))
        if filename not in ("", usual):
            if backend == "paddle":
                raise ConfigError(f'{main} is stored as {usual}. Set default_model_filename="{usual}".')
            payload = {filename: payload.pop(usual), **payload}
    elif path.is_dir():
        payload = {f"{path.name}/" * (path.suffix == ".savedmodel") + n: f for n, f in layout.files_in(path).items()}
    else:
        payload = {filename or f"model{path.suffix}": path}
    if isinstance(extra, str | Path):
        extra = [extra]
    for name, source in extra.items() if isinstance(extra, Mapping) else [(Path(file).name, file) for file in extra]:
        source = Path(source).expanduser()
        more = (
            {f"{name}/{n}": file for n, file in layout.files_in(source).items()} if source.is_dir() else {name: source}
        )
        if clash := payload.keys() & more.keys():
            raise ConfigError(f"two files would be stored as {clash.pop()!r}. Name them apart: files={{name: path}}.")
        payload |= more
    for name, file in payload.items():
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ConfigError(f"{name!r} would lie outside the version folder.")
        if not file.is_file():
            raise FileError(f"there is no file {file}.")
    if KIT in {module for name, file in payload.items() if name.endswith(".py") for module in _imports(file)}:
        payload.setdefault(f"{KIT}.py", Path(kit.__file__))
    return payload


def _imports(file: Path) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(read_bytes(file))))
    except SyntaxError as error:
        raise ConfigError(f"{file}, line {error.lineno}: {error.msg}.") from None
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    modules = {module.partition(".")[0] for module in modules}
    if "workbench" in modules:
        raise ConfigError(
            f"{file} imports workbench, which a stock server lacks. For the kit, write: import {KIT} as kit"
        )
    return modules


def _check(config: Config, payload: dict[str, Path]) -> None:
    faults, backend = text_rules.faults(config.proto), fields.backend(config.proto)
    if backend in runtimes.BACKENDS:
        faults += model_rules.faults(config.to_dict(), backend, next(iter(payload.values())))
    if errors := [f"{fault.problem} {fault.fix}" for fault in faults if fault.severity == "error"]:
        raise ConfigError("Triton would refuse it. " + " ".join(errors))


def _holds(folder: Path, payload: dict[str, Path]) -> bool:
    """Whether a version has these files. Its copy of the kit may be from another release."""
    ignored = {".gitkeep", f"{KIT}.py"}
    stored = {name: file for name, file in layout.files_in(folder).items() if name not in ignored}
    filecmp.clear_cache()  # it goes by size and time, and a file can be rewritten within one tick
    return stored.keys() == payload.keys() - ignored and all(
        filecmp.cmp(file, payload[name], shallow=False) for name, file in stored.items()
    )
