"""Changing a model folder so that a full disk or an interrupt leaves it whole."""

from __future__ import annotations

import contextlib
import re
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path

from .._helpers import files
from ..config import layout
from ..config.model_config import Config
from ..errors import ConfigError
from .payload import Payload

_POLICY = re.compile(r"^[ \t]*version_policy\s*:?\s*\{(?:[^{}]|\{[^{}]*\})*\}[ \t]*\n?", re.MULTILINE)


def config_text(folder: Path, new: Config, old: Config | None) -> bytes:
    """The new config.pbtxt. A change of the version policy alone keeps the user's comments."""
    if old is not None and new.replace(version_policy=None).proto == old.replace(version_policy=None).proto:
        policy = Config().replace(version_policy=new.to_dict().get("version_policy"))
        rest = _POLICY.sub("", files.read_text(folder / "config.pbtxt", layout.MAX_CONFIG_BYTES))
        text = f"{rest.rstrip()}\n{policy}"
        with contextlib.suppress(ConfigError):
            if Config.parse(text).replace(name=new.name).proto == new.proto:
                return text.encode()
    return str(new).encode()


def store(
    folder: Path, beside: Mapping[str, bytes | Path], version: int | None = None, payload: Payload | None = None
) -> None:
    """Put the files `beside` into a model folder, and `payload` into a new `version` if one is given.

    All is written next to the folder first. The config moves in last, so that it never names what is not there.
    """
    contents: dict[str, bytes | Path] = {}
    if version is not None:
        contents = {f"{version}/{name}": file for name, file in (payload or {}).items()}
        if not payload:
            contents[f"{version}/{layout.PLACEHOLDER}"] = b""
    contents.update(beside)
    stage = folder.with_name(f".adding-{secrets.token_hex(6)}")
    try:
        for name, content in contents.items():
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, bytes):
                (stage / name).write_bytes(content)
            else:
                shutil.copyfile(content, stage / name)
        if not folder.exists():
            stage.rename(folder)
            return
        if version is not None:
            (stage / str(version)).rename(folder / str(version))
        for name in sorted(beside, key=lambda name: name == "config.pbtxt"):
            if (stage / name).exists():  # else it went with the version folder
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (stage / name).replace(folder / name)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def delete(path: Path, repository: Path) -> None:
    """Delete a folder, which a server sees whole or not at all. Of a link, only the link is deleted."""
    if path.is_symlink():
        path.unlink()
        return
    hidden = repository / f".removing-{secrets.token_hex(6)}"
    path.rename(hidden)
    shutil.rmtree(hidden)
