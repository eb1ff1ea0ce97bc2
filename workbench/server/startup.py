"""Runs first in every Python process of the local Triton, so that a model behaves there as it does in the notebook.

`runtime.lay_out` copies this file into the server's private environment. It imports nothing of ours.
"""

from __future__ import annotations

import contextlib
import ctypes
import locale
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_STUB_MODULE = "c_python_backend_utils"
_POINTER = ctypes.sizeof(ctypes.c_void_p)


def prepare(home: str) -> None:
    """`home` is the server's own folder."""
    if _STUB_MODULE not in sys.builtin_module_names:  # a program that a model has started
        return
    _use_utf8()
    _keep_command_line(home)
    _import_from_real_paths(f"{home}/models")
    _free_replies_under_the_gil()


def _use_utf8() -> None:
    """The stub starts Python in the C locale, whatever the environment says, and buffers what it prints."""
    with contextlib.suppress(locale.Error):
        locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]


def _keep_command_line(home: str) -> None:
    """It names the model, and is lost if this process dies. `Server.has_crashed` reads the copy."""
    with contextlib.suppress(OSError):
        Path(home, "stubs", str(os.getpid())).write_bytes(Path("/proc/self/cmdline").read_bytes())


def _import_from_real_paths(repository_link: str) -> None:
    """Make tracebacks name a model's files where their author keeps them, and not behind the server's link."""
    repository = os.path.realpath(repository_link)
    if not repository.isascii():  # the stub could not put such a path into an error
        return
    folder_finder = sys.path_hooks[-1]

    def find(folder: str) -> Any:
        if not folder.startswith(repository_link + os.sep):
            raise ImportError("not in the repository")
        return folder_finder(repository + folder.removeprefix(repository_link))

    sys.path_hooks.insert(0, find)


def _free_replies_under_the_gil() -> None:
    """Keep the replies of a decoupled model from being freed by the wrong thread.

    The stub shares each iterator of replies with a thread of its own, which lets go soon after the last reply. If the
    model has let go by then, that thread frees numpy arrays without the GIL, which crashes Python 3.12. So each
    iterator is held here until the thread has let go.
    """
    iterator_type = __import__(_STUB_MODULE).ResponseIterator
    next_reply: Callable[[Any], Any] = iterator_type.__next__
    held: dict[int, Any] = {}
    # Never freed: when Python ends, the shared memory that the replies lie in has gone.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))

    def hold_and_next(iterator: Any) -> Any:
        if id(iterator) not in held:
            for key, earlier in held.copy().items():
                if _owners(earlier) == 1:
                    held.pop(key, None)
            held[id(iterator)] = iterator
        return next_reply(iterator)

    iterator_type.__next__ = hold_and_next


def _owners(instance: object) -> int:
    """The use count of the `std::shared_ptr` in a pybind11 object, as laid out in the stub of `runtime.PACKAGES`."""
    # After the object's header come the value's address, then the shared_ptr: that address again, and its counts'.
    counts = ctypes.c_size_t.from_address(id(instance) + object.__basicsize__ + 2 * _POINTER).value
    return ctypes.c_int.from_address(counts + _POINTER).value  # after the table of virtual methods
