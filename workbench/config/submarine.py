"""Apache Submarine's model registry: its descriptions, and where it keeps each model version."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from .._helpers import files
from .._helpers.files import StrPath
from ..errors import ConfigError, ExistsError, FileError, WorkbenchError, check_options, require, unknown
from .layout import MAX_CONFIG_BYTES

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_USUAL_OPTIONS = ("overwrite", "endpoint_url", "key", "secret", "token", "anon", "profile", "use_ssl", "client_kwargs")
_VERSION_FOLDER = re.compile(r".+-\d+-[0-9a-fA-F]{32}")  # name, version and id


def _load(raw: bytes, origin: StrPath) -> object:
    try:
        return json.loads(files.decode_text(raw, origin))
    except json.JSONDecodeError as error:
        raise ConfigError(f"{origin}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    except RecursionError:
        raise ConfigError(f"{origin} is nested too deeply to be a model's description.") from None


def check_storage(storage: Mapping[str, object], remote: bool) -> None:
    """Each of fsspec's file systems has options of its own, so for a URL only a near miss is surely a mistake."""
    suspects = list(storage)
    if remote:
        suspects = [name for name in storage if difflib.get_close_matches(name, _USUAL_OPTIONS, cutoff=0.8)]
    check_options(suspects, _USUAL_OPTIONS)


def fields(description: StrPath | Mapping[str, object]) -> dict[str, object]:
    """The config's fields. Submarine's `dims` are whole shapes, so the model does not batch."""
    if isinstance(description, Mapping):
        return _fields(description, "the description")
    origin = str(files.local_path(description))
    return _fields(_load(files.read_bytes(origin, MAX_CONFIG_BYTES), origin), origin)


def _fields(content: object, origin: str) -> dict[str, object]:
    kind = _value(content, "model_type", origin)
    if str(kind).lower() != "pytorch":
        raise ConfigError(f"{origin}: 'model_type' is {kind!r}, and only 'pytorch' models have a Triton config.")
    return {
        "platform": "pytorch_libtorch",
        "input": _tensors(content, "input", origin),
        "output": _tensors(content, "output", origin),
    }


def _tensors(content: object, side: str, origin: str) -> list[dict[str, object]]:
    entries = _value(content, side, origin)
    if not isinstance(entries, list) or not entries:
        raise ConfigError(f'{origin}: {side!r} must be a list such as [{{"dims": [2]}}], got {entries!r:.40}.')
    tensors = []
    for index, entry in enumerate(entries):
        path = f"{side}[{index}].dims"
        dims = _value(entry, path, origin)
        if not _are_dims(dims):
            raise ConfigError(f"{origin}: {path!r} must list whole numbers above 0, or -1, got {dims!r:.40}.")
        tensors.append({"name": f"{side.upper()}__{index}", "data_type": "TYPE_FP32", "dims": dims})
    return tensors


def _value(holder: object, path: str, origin: str) -> object:
    """What a JSON object has under the last key of `path`."""
    key = path.rpartition(".")[2]
    if not isinstance(holder, Mapping):
        raise ConfigError(f"{origin}: the key {path!r} is missing. Got {holder!r:.40}, not an object.")
    if key not in holder:
        raise ConfigError(f"{origin}: the key {path!r} is missing. It has {list(holder)}.")
    return holder[key]


def _are_dims(value: object) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(type(dim) is int and (dim > 0 or dim == -1) for dim in value)


class Version:
    """One model version, at `registry/<name>-<version>-<id>/<name>/<version>/`."""

    def __init__(self, registry: StrPath, name: str, version: int, storage: Mapping[str, object]) -> None:
        remote = isinstance(registry, str) and "://" in registry
        check_storage(storage, remote)
        self._registry = str(registry if remote else files.local_path(registry))
        self._version = version
        self._remote: AbstractFileSystem | None = None
        with self._errors():
            root = self._registry
            if remote:
                self._remote, root = require("fsspec", "s3").url_to_fs(root, use_listings_cache=False, **storage)
            entries = self._list(root)
            if "registry" in entries:  # the bucket was named
                entries = self._list(entries["registry"])
        versions = {key: key.rpartition("-")[0] for key in entries if _VERSION_FOLDER.fullmatch(key)}
        found = [key for key in versions if versions[key] == f"{name}-{version}"]
        if not found:
            raise unknown("model version", f"{name}-{version}", sorted(versions.values())).about(self._registry)
        if len(found) > 1:
            raise ConfigError(f"{registry} has version {version} of {name!r} more than once: {found}. Remove one.")
        self._folder = f"{entries[found[0]]}/{name}"

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except WorkbenchError:
            raise
        except ImportError:
            require("s3fs", "s3")
            raise
        except Exception as error:  # each storage library has a tree of its own
            raise FileError(f"cannot use the registry {self._registry}: {type(error).__name__}: {error}") from error

    def _list(self, folder: str) -> dict[str, str]:
        paths = self._remote.ls(folder, detail=False) if self._remote else Path(folder).iterdir()
        return {Path(path).name: str(path).rstrip("/") for path in paths}

    def _read(self, path: str) -> bytes:
        if not self._remote:
            return files.read_bytes(path, MAX_CONFIG_BYTES)
        files.check_size(self._remote.size(path) or 0, MAX_CONFIG_BYTES, path)
        return self._remote.cat_file(path)

    def description(self) -> Mapping[str, object]:
        path = f"{self._folder}/{self._version}/description.json"
        with self._errors():
            content = _load(self._read(path), path)
        if not isinstance(content, Mapping):
            raise ConfigError(f"{path} must hold a JSON object.")
        return content

    def write_config(self, text: str, overwrite: bool) -> None:
        path = f"{self._folder}/config.pbtxt"
        if not self._remote:
            files.write(path, text, overwrite)
            return
        with self._errors():
            if not overwrite and self._remote.exists(path) and self._read(path) != text.encode():
                raise ExistsError(f"{path} exists already, with other content. Pass overwrite=True to replace it.")
            self._remote.pipe_file(path, text.encode())
