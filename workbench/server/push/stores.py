"""Where a repository is pushed to: a folder on this machine, or one of fsspec's file systems."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import unquote

from ..._helpers import files
from ..._helpers.files import StrPath
from ...config import layout
from ...config.submarine import check_storage
from ...errors import FileError, InputError, WorkbenchError, require
from ..package import contents
from ..package.contents import Content

Report = Callable[[int], None]  # takes a number of bytes that have just been sent

_OBJECT_STORES = {"s3", "gs", "gcs", "abfs", "az", "memory"}  # an object appears whole, and needs no folder
_PART_BYTES = 50 * 2**20  # of s3fs's uploads in parts
# Triton polls every folder. It passes over this one, since it can tell no backend from a name that has no dot.
_STAGE = "__pushing"


class Store(Protocol):
    """Paths are relative to the repository, with forward slashes."""

    url: str  # fit to be shown
    renames: bool  # whether `add_folder` makes all of a folder appear at once

    def sizes(self, model: str) -> dict[str, int]:
        """A model's files, by their paths in its folder."""

    def read(self, path: str) -> bytes: ...

    def holds(self, path: str, content: Content) -> bool:
        """Whether a file that `sizes` has listed, with the right size, has this content."""

    def put(self, path: str, content: Content, report: Report) -> None:
        """Make or replace one file, which is seen whole or not at all."""

    def add_folder(self, path: str, found: Mapping[str, Content], report: Report) -> None: ...

    def let_the_clock_tick(self) -> None:
        """Make sure that what is written next counts as newer than all before it."""


@contextlib.contextmanager
def opened(url: StrPath, storage: Mapping[str, object]) -> Iterator[Store]:
    """Errors inside the block become the workbench's, with no credential in them."""
    if isinstance(url, str):
        url = re.sub(r"^(file|local)://", "", url)
    remote = isinstance(url, str) and "://" in url
    check_storage(storage, remote)
    if not remote:
        if not os.fspath(url if isinstance(url, str) else files.local_path(url)):
            raise InputError("name a folder or a URL to push to.")
        with files.lock(files.local_path(url)), files.os_errors("push to", url):
            yield Folder(files.local_path(url))
        return
    url = str(url)
    shown = re.sub(r"(?<=://).*@", "", url).partition("?")[0]
    if re.match(r"s3://(https?://|[^/]*[:@])", url):
        raise InputError(
            "an S3 URL is s3://BUCKET/FOLDER. Give another host as endpoint_url= (--endpoint-url), and the keys in "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    fsspec = require("fsspec", "s3")
    if url.startswith("s3://"):
        require("s3fs", "s3")
    try:
        with files.lock(shown):
            system, root = fsspec.url_to_fs(url, use_listings_cache=False, **storage)
            yield Remote(system, root, shown)
    except WorkbenchError:
        raise
    except Exception as error:  # each storage library has a tree of its own
        cause = f"{type(error).__name__}: {error}"
        for secret in sorted(_secrets(url, storage), key=len, reverse=True):
            cause = cause.replace(secret, "***")
        raise FileError(f"cannot push to {shown}: {cause}. Once that is mended, push again to go on.") from None


def _secrets(url: str, storage: Mapping[str, object]) -> set[str]:
    found = set(re.findall(r"://[^:/@]*:(.+)@", url) + re.findall(r"\?(.+)", url))
    found |= {unquote(text) for text in found}
    for name, value in {**os.environ, **storage}.items():
        if isinstance(value, Mapping):
            found |= _secrets("", value)
        elif isinstance(value, str) and re.search("key|secret|token|password|credential|connection", name, re.I):
            found.add(value)
        elif isinstance(value, str):
            found.update(re.findall(r"://[^:/@]*:(.+)@", value))
    return {text for text in found if len(text) > 3}


class Folder:
    renames = True

    def __init__(self, root: Path) -> None:
        self.root = root
        self.url = str(root)

    def sizes(self, model: str) -> dict[str, int]:
        found = layout.files_in(self.root / model) if (self.root / model).is_dir() else {}
        return {name: file.stat().st_size for name, file in found.items()}

    def read(self, path: str) -> bytes:
        return files.read_bytes(self.root / path, layout.MAX_CONFIG_BYTES)

    def holds(self, path: str, content: Content) -> bool:
        return contents.digest(self.root / path) == contents.digest(content)

    def put(self, path: str, content: Content, report: Report) -> None:
        with self._staged(path) as staged:
            contents.write(staged, content)
        report(contents.size(content))

    def add_folder(self, path: str, found: Mapping[str, Content], report: Report) -> None:
        if (self.root / path).exists():
            for name, content in found.items():
                self.put(f"{path}/{name}", content, report)
            return
        with self._staged(path) as staged:
            for name, content in found.items():
                contents.write(staged / name, content)
                report(contents.size(content))

    @contextlib.contextmanager
    def _staged(self, path: str) -> Iterator[Path]:
        stage = self.root / _STAGE
        shutil.rmtree(stage, ignore_errors=True)  # from a push that was killed
        try:
            yield stage / "next"
            (self.root / path).parent.mkdir(parents=True, exist_ok=True)
            (stage / "next").replace(self.root / path)
        finally:
            shutil.rmtree(stage, ignore_errors=True)

    def let_the_clock_tick(self) -> None:
        time.sleep(0.02)  # the kernel stamps files from a clock that moves every few milliseconds


class Remote:
    renames = False

    def __init__(self, system: Any, root: str, url: str) -> None:
        self._system = system
        self._root = root.rstrip("/")
        self._tags: dict[str, str] = {}
        protocols = [system.protocol] if isinstance(system.protocol, str) else system.protocol
        self._has_objects = not _OBJECT_STORES.isdisjoint(protocols)
        self.url = url

    def sizes(self, model: str) -> dict[str, int]:
        folder = f"{self._root}/{model}/"
        sizes = {}
        for path, details in self._system.find(folder, detail=True).items():
            name = path.lstrip("/").removeprefix(folder.lstrip("/"))
            if details["type"] == "file" and name and not name.endswith("/"):
                sizes[name] = details["size"]
                self._tags[f"{model}/{name}"] = str(details.get("ETag", "")).strip('"')
        return sizes

    def read(self, path: str) -> bytes:
        return self._system.cat_file(f"{self._root}/{path}")

    def holds(self, path: str, content: Content) -> bool:
        tag = self._tags[path]
        if tag and isinstance(content, Path) and tag == _etag(content, in_parts="-" in tag):
            return True
        # Under encryption, or with parts of another size, equal files have different tags.
        with self._system.open(f"{self._root}/{path}", "rb") as stream:
            digest = hashlib.sha256()
            while block := stream.read(_PART_BYTES):
                digest.update(block)
        return digest.hexdigest() == contents.digest(content)

    def put(self, path: str, content: Content, report: Report) -> None:
        from fsspec.callbacks import Callback

        class Reporter(Callback):
            def relative_update(self, inc: int = 1) -> None:
                report(inc or 0)

        target = f"{self._root}/{path}"
        folder = target.rpartition("/")[0]
        written = target if self._has_objects else f"{folder}/.pushing"
        if not self._has_objects:
            self._system.makedirs(folder, exist_ok=True)
        if isinstance(content, bytes):
            self._system.pipe_file(written, content)
            report(len(content))
        else:
            self._system.put_file(str(content), written, callback=Reporter())
        if not self._has_objects:
            self._system.mv(written, target)

    def add_folder(self, path: str, found: Mapping[str, Content], report: Report) -> None:
        for name, content in found.items():
            self.put(f"{path}/{name}", content, report)

    def let_the_clock_tick(self) -> None:
        time.sleep(1.05)  # S3 gives times in whole seconds


def _etag(file: Path, in_parts: bool) -> str:
    """What S3 calls a file's ETag: its MD5, or the MD5 of its parts' and their number."""
    with file.open("rb") as stream:
        if not in_parts:
            return hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
        parts = []
        while part := stream.read(_PART_BYTES):
            parts.append(hashlib.md5(part, usedforsecurity=False).digest())
    return f"{hashlib.md5(b''.join(parts), usedforsecurity=False).hexdigest()}-{len(parts)}"
