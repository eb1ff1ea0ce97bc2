"""How a model repository lies on disk."""

from __future__ import annotations

import re
from pathlib import Path

# Triton passes a model's path through a shell, unquoted, to start a Python backend.
PLAIN_NAME = re.compile(r"\w[\w.+-]*", re.ASCII)


def models_in(repository: Path) -> list[Path]:
    """The model folders. Hidden ones, such as Jupyter's checkpoints, do not count."""
    return sorted(path for path in repository.iterdir() if path.is_dir() and not path.name.startswith((".", "__")))


def versions_in(folder: Path) -> list[int]:
    names = [path.name for path in folder.iterdir() if path.is_dir()] if folder.is_dir() else []
    return sorted(int(name) for name in names if re.fullmatch(r"0|[1-9][0-9]*", name))


def is_model(folder: Path) -> bool:
    return (folder / "config.pbtxt").is_file() or (bool(versions_in(folder)) and not any(folder.glob("*/config.pbtxt")))


def files_in(folder: Path) -> dict[str, Path]:
    """Every file below a folder, by its relative path, without caches and checkpoints."""
    found = {}
    for path in sorted(folder.iterdir()):
        if path.is_file():
            found[path.name] = path
        elif path.is_dir() and path.name != "__pycache__" and not path.name.startswith("."):
            found |= {f"{path.name}/{name}": file for name, file in files_in(path).items()}
    return found
