"""Running the batching probe on what `Repository.add` is about to store."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..config import fields
from ..config.model_config import Config
from ..engines import batching
from ..engines.probe import Verdict
from ..lint import folder_rules
from .payload import Payload

_LARGE_FILE_BYTES = 2**23


def examine(
    folder: Path, config: Config, contents: Payload, main: str, beside: dict[str, bytes | Path], example: object
) -> Verdict | None:
    """The verdict on the files that would be a version of the model in `folder`, or None if its config joins no rows.

    `main` is the name of the file that Triton opens, and `beside` is what goes into the model folder.
    """
    backend = fields.backend(config.proto)
    if backend != "python":
        return batching.examine(config.to_dict(), backend, contents[main], example)
    if config.max_batch_size < 2:
        return None
    shared = folder_rules.importable_beside(folder) | beside | {"config.pbtxt": str(config).encode()}
    with _laid_out(folder.name, shared | {f"1/{name}": file for name, file in contents.items()}) as copy:
        verdict = batching.examine(config.to_dict(), backend, copy / "1" / main, example)
    if verdict is None:
        return None
    return dataclasses.replace(verdict, reason=verdict.reason.replace(f"{copy / '1'}{os.sep}", ""))


@contextlib.contextmanager
def _laid_out(name: str, contents: dict[str, bytes | Path]) -> Iterator[Path]:
    """A temporary model folder. In it, a Python model finds its files as it will on a server."""
    with tempfile.TemporaryDirectory(prefix="workbench-probe-", ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch, name)
        for relative, content in contents.items():
            _place(content, folder / relative)
        yield folder


def _place(content: bytes | Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        target.write_bytes(content)
        return
    if content.stat().st_size > _LARGE_FILE_BYTES:
        with contextlib.suppress(OSError):  # on Windows, a link takes special rights
            target.symlink_to(content.absolute())
            return
    shutil.copyfile(content, target)
