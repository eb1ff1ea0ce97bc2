"""The models of a repository that is fit to leave this machine, each with the files that go."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelConfig

from ..._helpers import files
from ...config import layout, serving
from ...config.model_config import Config
from ...errors import ConfigError, FileError
from ...lint.linter import lint

CONFIG = "config.pbtxt"
Content = Path | bytes


@dataclass
class StoredModel:
    folder: Path
    proto: ModelConfig  # with the name and the backend that Triton would fill in
    files: dict[str, Content]  # by their paths in the folder
    served: list[int]

    @property
    def name(self) -> str:
        return self.folder.name


def read(repository: Path) -> list[StoredModel]:
    """Refuses a repository that Triton would not load."""
    if not repository.is_dir() or not layout.models_in(repository):
        raise FileError(f"{repository} holds no models. Add one with Repository.add.")
    if layout.is_model(repository):
        raise FileError(f"{repository} is one model's folder. Name the repository that holds it.")
    refuse(repository, list(_link_problems(repository)))
    refuse(repository, [repr(finding) for finding in lint(repository).errors])
    return [_model(folder) for folder in layout.models_in(repository)]


def refuse(repository: Path, problems: Sequence[str]) -> None:
    if problems:
        raise ConfigError("\n  ".join([f"{repository} would not work on a server, so nothing was written:", *problems]))


def _link_problems(repository: Path) -> Iterator[str]:
    """A link is copied as what it leads to, which must not be something from elsewhere on this machine."""
    root = repository.resolve()
    for folder, subfolders, names in os.walk(repository):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        entries = subfolders if Path(folder) == repository else [*subfolders, *names]
        for link in [Path(folder, name) for name in entries if Path(folder, name).is_symlink()]:
            target = Path(os.path.realpath(link))
            if not target.exists():
                if not link.name.startswith(".#"):  # an editor's lock
                    yield f"{link} is a link to {target}, which does not exist. Remove it."
            elif not target.is_relative_to(root):
                yield f"{link} is a link to {target}, outside the repository. Put a copy in its place."
            elif link.parent.resolve().is_relative_to(target):
                yield f"{link} is a link to a folder that holds it. Remove it."


def _model(folder: Path) -> StoredModel:
    config = Config.read(folder) if (folder / CONFIG).is_file() else Config()
    proto = config.replace(name=folder.name).proto
    serving.infer_backend(proto, folder)
    found: dict[str, Content] = dict(layout.files_in(folder))
    for version in layout.versions_in(folder):
        if not any(name.startswith(f"{version}/") for name in found):
            found[f"{version}/{layout.PLACEHOLDER}"] = b""
    return StoredModel(folder, proto, found, serving.served_versions(proto, folder))


def size(content: Content) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def digest(content: Content) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write(path: Path, content: Content) -> None:
    """Make or replace a file in one step."""
    with files.atomic(path, overwrite=True) as scratch:
        if isinstance(content, bytes):
            scratch.write_bytes(content)
        else:
            shutil.copyfile(content, scratch)
            scratch.chmod(scratch.stat().st_mode | content.stat().st_mode & 0o111)
