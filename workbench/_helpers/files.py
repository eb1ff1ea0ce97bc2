"""Reading and writing files so that a failure is a clear error and loses nothing."""

from __future__ import annotations

import contextlib
import filecmp
import hashlib
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from ..errors import ExistsError, FileError, FormatError, InputError, WorkbenchError

StrPath = str | os.PathLike[str]

# pathlib turns "s3://bucket" into "s3:/bucket". One letter before the colon is a Windows drive.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")


def local_path(path: StrPath) -> Path:
    """A path on this machine, with `~` expanded. Every path that a user gives passes through here."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected the path of a file or folder, got {type(path).__name__}.")
    text = os.fspath(path)
    url = _URL.match(text)
    if url:  # only the scheme is repeated: the rest may hold a password
        raise FileError(f"expected a path on this machine, got a {url[1]}:// URL. Work on a local copy.")
    return Path(os.path.expanduser(text))  # noqa: PTH111  (Path.expanduser fails on a name such as "~old.npy")


@contextmanager
def os_errors(action: str, path: StrPath) -> Iterator[None]:
    try:
        yield
    except WorkbenchError:
        raise
    except OSError as error:
        raise FileError(f"cannot {action} {path}: {error.strerror or error}.") from error


def read_bytes(path: StrPath, limit: int | None = None) -> bytes:
    """A file's content. One of more than `limit` bytes is refused before it is read."""
    with os_errors("read", path), local_path(path).open("rb") as file:
        if limit is None:
            return file.read()
        size = os.fstat(file.fileno()).st_size
        check_size(size, limit, path)
        raw = file.read() if size else file.read(limit + 1)  # a pipe or a device states no size
        check_size(len(raw), limit, path)
        return raw


def check_size(size: int, limit: int, source: StrPath) -> None:
    if size > limit:
        raise FormatError(
            f"{source} is over {limit // 2**20} MiB, too large for a file of its kind. Is it the model itself?"
        )


def decode_text(raw: bytes, source: StrPath) -> str:
    """UTF-8 text with or without a byte-order mark, its line ends made plain."""
    try:
        return raw.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise FormatError(f"{source}, line {line}: the file is not UTF-8 text. Save it as UTF-8.") from None


def read_text(path: StrPath, limit: int | None = None) -> str:
    return decode_text(read_bytes(path, limit), path)


def holds(path: Path, content: bytes) -> bool:
    """Whether there is a file with just this content. One of another size is not read."""
    return path.is_file() and path.stat().st_size == len(content) and read_bytes(path) == content


def file_path(path: StrPath) -> Path:
    """As `local_path`, for a file that is to be written."""
    target = local_path(path)
    if target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        raise FileError(f"{path} is a folder. Name a file in it.")
    return target


def refuse_existing(path: StrPath, overwrite: bool) -> None:
    if not overwrite and local_path(path).exists():
        raise ExistsError(f"{path} exists already. Choose another name, or pass overwrite=True (--overwrite).")


@contextmanager
def atomic(path: StrPath, overwrite: bool = False) -> Iterator[Path]:
    """A scratch file that becomes `path` once it is whole. Writing the same bytes again changes nothing."""
    target = Path(os.path.realpath(file_path(path)))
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
    return local_path(path)


def cache_dir() -> Path:
    """Where the local Triton, the examples and the locks live: `WORKBENCH_CACHE`, or the user's cache folder."""
    import platformdirs

    return local_path(os.environ.get("WORKBENCH_CACHE") or platformdirs.user_cache_dir("triton-workbench")).absolute()


def lock(path: StrPath) -> AbstractContextManager[object]:
    """Keep other threads and kernels of this user from changing `path` at the same time."""
    import filelock

    name = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:16]
    folder = cache_dir() / "locks"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise FileError(f"cannot write in the cache, {folder}. Set WORKBENCH_CACHE to a folder that you can write in.")
    return filelock.FileLock(folder / name, timeout=1800)
