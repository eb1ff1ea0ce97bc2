"""Where a model's code runs: in a worker, or in the stub itself, under numpy 1.x."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from . import old_numpy
from .messages import Source


def arrange(home: str, command_line: bytes, notebooks_python: bool) -> None:
    """Settle what the stub will get when it imports its model."""
    source = Source.of_stub(command_line)
    if source.is_backend:
        if notebooks_python:  # the frameworks work under numpy 1.x, and a request is spared the relay
            return
        may_complete = True
    else:
        code = b"\n".join(_own_code(Path(source.version_folder)))
        if not _imports(code, b"triton_kit") or _imports(code, b"triton_python_backend_utils"):
            sys.meta_path.insert(0, old_numpy.Finder(source.module))
            return
        may_complete = b"auto_complete_config" in code

    from .proxy import Proxy

    settings = {"home": Path(home), "command_line": command_line, "may_complete": may_complete}
    module = ModuleType(source.module)
    vars(module)["TritonPythonModel"] = type("TritonPythonModel", (Proxy,), settings)
    sys.modules[source.module] = module
    sys.modules[source.module.partition(".")[0]] = module  # nor may a version folder's __init__.py run here


def _own_code(version: Path) -> Iterator[bytes]:
    """The Python files that a version can import from its own folder and the model's, but for the kit."""
    for folder, subfolders, names in os.walk(version.parent, followlinks=True):
        subfolders[:] = [name for name in subfolders if name.isidentifier() or Path(folder, name) == version]
        for name in names:
            if name.endswith(".py") and name != "triton_kit.py":
                with contextlib.suppress(OSError):
                    yield Path(folder, name).read_bytes()


def _imports(code: bytes, module: bytes) -> bool:
    statement = rb"([^#]*[;:])?\s*(import|from)\s[\w .,]*\b" + module + rb"\b"
    return any(re.match(statement, line) for line in code.splitlines() if module in line)
