"""Runs first in every Python process of an installed Triton, whose Python may be any version.

`installed.lay_out` copies this file to the server's own folder. It is no part of the package there.
"""

from __future__ import annotations

import contextlib
import os
import site
import sys
import sysconfig
from pathlib import Path


def prepare(home: str, libraries: list[str], python: str) -> None:
    """`home` is the server's own folder. `libraries` hold the notebook's packages, which are for version `python`."""
    if "c_python_backend_utils" not in sys.builtin_module_names:  # this is a program that a model has started
        return
    with contextlib.suppress(OSError):  # for `Server.has_crashed`
        Path(home, "stubs", str(os.getpid())).write_bytes(Path("/proc/self/cmdline").read_bytes())
    if sysconfig.get_python_version() == python:
        # They go behind the server's own packages, since its stub may work only with its own numpy.
        for folder in libraries:
            site.addsitedir(folder)
