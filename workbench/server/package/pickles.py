"""The modules that loading a pickle would import. The file is searched, and nothing in it is run.

`pickletools` cannot walk a joblib file, which has raw arrays between the opcodes. So this looks for the bytes of the
two opcodes that name a class.
"""

from __future__ import annotations

import _compat_pickle
import bz2
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

_CHUNK_BYTES = 2**22
_OVERLAP_BYTES = 1024
_SUFFIXES = (".pkl", ".pickle", ".joblib")
_START = re.compile(rb"\x80[\x02-\x05]|\x93NUMPY[^}]*'\|O'")  # a pickle, or an array of objects
_GLOBAL = re.compile(rb"c([A-Za-z_][\w.]{2,})\n[A-Za-z_][\w.]+\n[pqr]")
# The module, a frame's header if one falls here, and the class's name or its place in the memo.
_STACK_GLOBAL = re.compile(
    rb"\x8c.([A-Za-z_][\w.]*)\x94(?:\x95.{8})?(?:\x8c.[\w.]+\x94|h.|j.{4})\x93",
    re.DOTALL,
)


def modules(file: Path) -> set[str]:
    """There are none for a file that holds no pickle."""
    try:
        if zipfile.is_zipfile(file):  # as from torch.save and numpy.savez
            with zipfile.ZipFile(file) as archive:
                names = [name for name in archive.namelist() if name.endswith((*_SUFFIXES, ".npy"))]
                return {module for name in names for module in _search(_chunks(archive.open(name)))}
        return _search(_unpacked(file), is_pickle=file.suffix in _SUFFIXES)
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile):
        return set()  # it only began as a compressed file does


def _chunks(stream: IO[bytes] | gzip.GzipFile) -> Iterator[bytes]:
    with stream:
        while chunk := stream.read(_CHUNK_BYTES):
            yield chunk


def _unpacked(file: Path) -> Iterator[bytes]:
    with file.open("rb") as stream:
        start = stream.read(6)
    if start.startswith(b"\x1f\x8b"):
        return _chunks(gzip.open(file))
    if start.startswith(b"BZh"):
        return _chunks(bz2.open(file))
    if start.startswith((b"\xfd7zXZ", b"\x5d\x00\x00")):
        return _chunks(lzma.open(file))
    if start.startswith((b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")):
        return _inflated(_chunks(file.open("rb")))
    return _chunks(file.open("rb"))


def _inflated(chunks: Iterable[bytes]) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    for chunk in chunks:
        while chunk and not inflater.eof:
            yield inflater.decompress(chunk, _CHUNK_BYTES)
            chunk = inflater.unconsumed_tail
    yield inflater.flush()


def _search(chunks: Iterable[bytes], is_pickle: bool = False) -> set[str]:
    found: set[str] = set()
    tail = b""
    for chunk in chunks:
        if not tail and not is_pickle and not _START.match(chunk):
            break
        text = tail + chunk
        found.update(name.decode() for name in _STACK_GLOBAL.findall(text))
        # The tail may begin inside a name, and "scipy" would then read as the opcode "c" and "ipy".
        whole = [match for match in _GLOBAL.finditer(text) if match.end() > len(tail)]
        found.update(match[1].decode() for match in whole)
        tail = text[-_OVERLAP_BYTES:]
    return {_compat_pickle.IMPORT_MAPPING.get(name, name) for name in found}  # protocol 2 has Python 2's names
