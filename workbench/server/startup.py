"""Runs first in every Python process of the local Triton, so that a model behaves there as it does in the notebook.

`runtime.lay_out` and `installed.lay_out` copy this file to the server's own folder. It is no part of the package there.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import locale
import os
import site
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed.importlib import PathEntryFinderProtocol

_STUB_MODULE = "c_python_backend_utils"
_POINTER = ctypes.sizeof(ctypes.c_void_p)


def prepare(home: str, libraries: list[str], working_folder: str, notebooks_python: bool) -> None:
    """`home` is the server's own folder. `libraries` are the folders that hold the notebook's packages.

    `notebooks_python` says whether this process runs the Python that those packages were installed for.
    """
    if _STUB_MODULE in sys.builtin_module_names:  # else this is a program that a model has started
        from workbench.server.relay import placement

        command_line = Path("/proc/self/cmdline").read_bytes()
        _use_utf8()
        _keep_command_line(home, command_line)
        placement.arrange(home, command_line, notebooks_python)
        _import_from_real_paths(f"{home}/models")
        _add_model_folders(os.fsdecode(command_line).split("\0"))
        sys.meta_path.insert(0, _NoWorkingFolder())
        _free_replies_under_the_gil()
    for folder in libraries:
        site.addsitedir(_file_name(folder))
    # PYTHONPATH or an editable install may have named it.
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != _file_name(working_folder)]


def prepare_installed(home: str, libraries: list[str], python: str) -> None:
    """The same for an installed Triton, whose Python may be any. `libraries` are for the version `python`."""
    if _STUB_MODULE not in sys.builtin_module_names:
        return
    command_line = Path("/proc/self/cmdline").read_bytes()
    _forget_replaced_stubs(home, command_line)
    _keep_command_line(home, command_line)
    atexit.register(Path(home, "stubs", str(os.getpid())).unlink, missing_ok=True)
    _import_from_real_paths(f"{home}/models")
    if sysconfig.get_python_version() == python:
        _add_model_folders(os.fsdecode(command_line).split("\0"))
        for folder in libraries:  # behind the server's own packages, since its stub may work only with its own numpy
            site.addsitedir(_file_name(folder))


def _forget_replaced_stubs(home: str, command_line: bytes) -> None:
    """Remove the records of dead processes that ran the model file which this one is about to run."""
    model_file = command_line.split(b"\0")[1]
    for record in Path(home, "stubs").iterdir():
        with contextlib.suppress(OSError):
            if not Path("/proc", record.name).exists() and model_file in record.read_bytes().split(b"\0"):
                record.unlink()


def _file_name(path: str) -> str:
    """A path as the stub must spell it, since it encodes file names as ASCII."""
    return os.fsdecode(path.encode(errors="surrogateescape"))


def _add_model_folders(arguments: list[str]) -> None:
    """Put a Python model's own modules ahead of the notebook's packages, which a stock server does not have."""
    if "DEFAULT" in arguments[9:]:  # else the process runs a backend that is written in Python
        file = Path(arguments[1])
        sys.path += [str(file.parent), str(file.parent.parent)]


class _NoWorkingFolder:
    """Takes out the "" that the stub puts first on `sys.path` after `prepare` has run, before any import can use it."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if "" in sys.path:
            sys.path.remove("")


def _use_utf8() -> None:
    """The stub starts Python in the C locale, whatever the environment says, and buffers what it prints."""
    with contextlib.suppress(locale.Error):
        locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]


def _keep_command_line(home: str, command_line: bytes) -> None:
    """It names the model, and is lost if this process dies. `Server.has_crashed` reads the copy."""
    with contextlib.suppress(OSError):
        Path(home, "stubs", str(os.getpid())).write_bytes(command_line)


def _import_from_real_paths(repository_link: str) -> None:
    """Make tracebacks name a model's files where their author keeps them, and not behind the server's link."""
    repository = os.path.realpath(repository_link)
    if not repository.isascii():  # the stub could not put such a path into an error
        return
    folder_finder = sys.path_hooks[-1]

    def find(folder: str) -> PathEntryFinderProtocol:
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
    next_reply: Callable[[object], object] = iterator_type.__next__
    held: dict[int, object] = {}
    # Never freed: when Python ends, the shared memory that the replies lie in has gone.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))

    def hold_and_next(iterator: object) -> object:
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
