"""Bringing a package's folder up to date. A record of what was written tells our files from the user's."""

from __future__ import annotations

import contextlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from ..._helpers import files
from ..._helpers.display import Progress
from ...config import layout
from ...errors import ExistsError
from . import contents
from .contents import Content

RECORD = ".package.json"
MODELS = "models"


def update(folder: Path, wanted: Mapping[str, Content], overwrite: bool) -> list[str]:
    """Returns the warnings. Nothing is written unless all of it can be."""
    recorded = _record(folder)
    digests = {name: contents.digest(content) for name, content in wanted.items()}
    in_models = layout.files_in(folder / MODELS) if (folder / MODELS).is_dir() else {}
    names = {*wanted, *(f"{MODELS}/{name}" for name in in_models)}
    present = {name: contents.digest(folder / name) for name in sorted(names) if (folder / name).is_file()}
    users = [name for name in present if present[name] not in (recorded.get(name), digests.get(name))]

    strangers = [name for name in users if name not in wanted]
    if strangers:
        raise ExistsError(
            f"{folder / strangers[0]} is not from this repository, and would be served with it. "
            "Move it away, or choose another folder."
        )
    kept = [] if overwrite else users
    for name in kept:
        if name.startswith(f"{MODELS}/") or recorded.get(name) != digests[name]:
            raise ExistsError(
                f"{folder / name} exists, with content of its own. "
                "Choose another folder, or pass overwrite=True (--overwrite)."
            )

    changed = [name for name in wanted if present.get(name) != digests[name] and name not in kept]
    with Progress("package", len(changed), "files") as progress:
        for done, name in enumerate(changed):
            progress.update(done, name)
            contents.write(folder / name, wanted[name])
    for name in present.keys() - wanted.keys():
        _remove(folder, name)
    files.write(folder / RECORD, json.dumps(digests, indent=1), overwrite=True)
    return [f"{folder / name} was edited, and is left as it is." for name in kept]


def _record(folder: Path) -> dict[str, str]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / RECORD).read_bytes()))
    return {}


def _remove(folder: Path, name: str) -> None:
    """Delete a file, and the folders that it leaves empty: Triton would take those for models and versions."""
    (folder / name).unlink()
    for parent in Path(name).parents[:-2]:
        if layout.files_in(folder / parent):
            return
        shutil.rmtree(folder / parent / "__pycache__", ignore_errors=True)
        with contextlib.suppress(OSError):
            (folder / parent).rmdir()
