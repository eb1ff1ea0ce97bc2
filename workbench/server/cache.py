"""Changing the workbench's cache folder, which several kernels share and which may be read-only."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from .._helpers import files
from ..errors import FileError


@contextlib.contextmanager
def writing(folder: Path, purpose: str) -> Iterator[None]:
    """Hold the lock on a folder of the cache. A failure to write names the cache, and says how to choose another."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(folder.parent, os.W_OK):
            raise PermissionError(f"{folder.parent} is read-only")
        with files.lock(folder):
            yield
    except OSError as error:
        raise FileError(
            f"cannot {purpose} in the cache {files.cache_dir()} ({str(error).rstrip('.')}). "
            "Set WORKBENCH_CACHE to a folder that you can write to."
        ) from error
