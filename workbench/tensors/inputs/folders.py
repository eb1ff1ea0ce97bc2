"""Listing a folder of inputs, and naming the files in it that were not read."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from .target import listed


def entries(folder: Path, above: tuple[Path, ...] = ()) -> dict[str, Path]:
    """All that lies below a folder, by relative path. A hidden folder, or a link back up, is one entry."""
    above = (*above, folder.resolve())
    found = {}
    for path in folder.iterdir():
        if path.is_dir() and not path.name.startswith(".") and path.resolve() not in above:
            for name, below in entries(path, above).items():
                found[f"{path.name}/{name}"] = below
        else:
            found[path.name] = path
    return found


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Names as people sort them: 2.png before 10.png."""

    def key(name: str) -> tuple[list[int | str], str]:
        pieces = re.split(r"([0-9]+)", name)
        return [int(piece) if index % 2 else piece.lower() for index, piece in enumerate(pieces)], name

    return sorted(names, key=key)


def not_read(names: Iterable[str]) -> list[str]:
    """A note on these files, if there are any. Each ending is listed apart, so that many of one hide no other."""
    by_ending: dict[str, list[str]] = {}
    for name in in_natural_order(names):
        by_ending.setdefault(Path(name).suffix.lower(), []).append(name)
    if not by_ending:
        return []
    return [f"not read: {'; '.join(listed(group, 5) for group in by_ending.values())}."]
