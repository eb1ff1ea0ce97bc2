"""Reading and writing files so that a failure is a clear error and loses nothing."""

from __future__ import annotations

import filecmp
import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from .errors import ExistsError, FileError, FormatError, WorkbenchError

StrPath = str | os.PathLike[str]


@contextmanager
def os_errors(action: str, path: StrPath) -> Iterator[None]:
    try:
        yield
    except WorkbenchError:
        raise
    except OSError as error:
        raise FileError(f"cannot {action} {path}: {error.strerror or error}.") from error


def read_bytes(path: StrPath) -> bytes:
    with os_errors("read", path):
        return Path(path).expanduser().read_bytes()


def decode_text(raw: bytes, source: StrPath) -> str:
    """UTF-8 text with or without a byte-order mark, its line ends made plain."""
    try:
        return raw.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise FormatError(f"{source}, line {line}: the file is not UTF-8 text. Save it as UTF-8.") from None


def read_text(path: StrPath) -> str:
    return decode_text(read_bytes(path), path)


def refuse_existing(path: StrPath, overwrite: bool) -> None:
    if not overwrite and Path(path).exists():
        raise ExistsError(f"{path} exists already. Choose another name, or pass overwrite=True (--overwrite).")


@contextmanager
def atomic(path: StrPath, overwrite: bool = False) -> Iterator[Path]:
    """A scratch file that becomes `path` once it is whole. Writing the same bytes again changes nothing."""
    target = Path(os.path.realpath(Path(path).expanduser()))
    scratch = target.with_name(f".{secrets.token_hex(6)}{target.suffix}")
    with os_errors("write", path):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            if target.exists():
                if filecmp.cmp(scratch, target, shallow=False):
                    return
                refuse_existing(target, overwrite)
                scratch.chmod(target.stat().st_mode)
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)


def write(path: StrPath, content: str | bytes, overwrite: bool = False) -> Path:
    with atomic(path, overwrite) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(path)


def cache_dir() -> Path:
    """Where the local Triton, the examples and the locks live: `WORKBENCH_CACHE`, or the user's cache folder."""
    import platformdirs

    return Path(os.environ.get("WORKBENCH_CACHE") or platformdirs.user_cache_dir("triton-workbench")).absolute()


def lock(path: StrPath) -> AbstractContextManager[Any]:
    """Keep other threads and kernels of this user from changing `path` at the same time."""
    import filelock

    name = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:16]
    folder = cache_dir() / "locks"
    with os_errors("write", folder):
        folder.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(folder / name, timeout=1800)
