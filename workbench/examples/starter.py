"""`workbench init`: the notebooks and their data, in a folder of the user's."""

from __future__ import annotations

from pathlib import Path

from .._helpers import files
from .._helpers.files import StrPath
from ..config.layout import files_in
from . import shipped


def init(folder: StrPath) -> tuple[list[Path], list[Path]]:
    """Copy the notebooks and the data into `folder`. Returns the files written, and those left because they exist."""
    root = files.local_path(folder)
    # Only the notebooks themselves: running them leaves files beside them.
    sources = {f"notebooks/{file.name}": file for file in sorted(shipped("notebooks").glob("*.ipynb"))}
    sources |= {f"data/{name}": file for name, file in files_in(shipped("data")).items()}
    written: list[Path] = []
    kept: list[Path] = []
    for name, source in sources.items():
        target = root / name
        if target.exists() or target.is_symlink():
            kept.append(target)
        else:
            written.append(files.write(target, files.read_bytes(source)))
    return written, kept
