"""How a model repository lies on disk."""

from __future__ import annotations

import os
import re
from pathlib import Path

# Triton passes a model's path through a shell, unquoted, to start a Python backend.
PLAIN_NAME = re.compile(r"\w[\w.+-]*", re.ASCII)
MAX_CONFIG_BYTES = 2**22
PLACEHOLDER = ".gitkeep"  # Triton needs a version folder even if it is empty, and git and object stores drop empty ones

# What file managers, editors and network drives leave behind.
_CLUTTER = re.compile(
    r"\.DS_Store|(eh)?thumbs\.db|desktop\.ini|\.directory|Icon\r|\._.*|.*:Zone\.Identifier|\.nfs[0-9a-f]+"
    r"|.*~|.*\.bak|\..*\.sw[a-p]|#.*#|\.#.*|\.~lock\..*",
    re.IGNORECASE,
)


def is_model_name(name: object) -> bool:
    """Whether a folder of this name counts as a model. Hidden ones, such as Jupyter's checkpoints, do not."""
    if not isinstance(name, str) or not name or "\0" in name:
        return False
    return Path(name).name == name and not name.startswith((".", "__"))


def stays_inside(name: str) -> bool:
    """Whether a relative path names something below the folder that it starts from."""
    path = Path(os.path.normpath(name))
    return bool(path.parts) and not path.anchor and path.parts[0] != ".." and "\0" not in name


def models_in(repository: Path) -> list[Path]:
    return sorted(path for path in repository.iterdir() if path.is_dir() and is_model_name(path.name))


def versions_in(folder: Path) -> list[int]:
    if not folder.is_dir():
        return []
    names = [path.name for path in folder.iterdir() if path.is_dir()]
    return sorted(int(name) for name in names if re.fullmatch(r"0|[1-9][0-9]*", name))


def is_model(folder: Path) -> bool:
    """Whether a folder is one model's, and not a repository, whose models may have numbers for names."""
    if (folder / "config.pbtxt").is_file():
        return True
    return bool(versions_in(folder)) and not any(folder.glob("*/config.pbtxt"))


def files_in(folder: Path) -> dict[str, Path]:
    """Every file below a folder, by its relative path, without caches, checkpoints and clutter such as `.DS_Store`."""
    found = {}
    for path in sorted(folder.iterdir()):
        if _CLUTTER.fullmatch(path.name):
            continue
        if path.is_file():
            found[path.name] = path
        elif path.is_dir() and path.name not in ("__pycache__", "__MACOSX") and not path.name.startswith("."):
            found |= {f"{path.name}/{name}": file for name, file in files_in(path).items()}
    return found
