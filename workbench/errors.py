"""Every error that the workbench raises, in one tree."""

from __future__ import annotations

import difflib
import functools
import importlib
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


class WorkbenchError(Exception):
    """The root of the tree. An error from `Model.map` also carries the failed `row` and the `partial` result."""

    kind = "error"
    row: int | None = None
    partial: Any = None

    def __str__(self) -> str:
        return str(self.args[0]) if self.args else ""  # KeyError would add quotes

    def about(self, subject: str) -> WorkbenchError:
        """Put what the error concerns, such as a model or a file, in front of its message."""
        if not str(self).startswith(subject):
            self.args = (f"{subject}: {self}",)
        return self


class InputError(WorkbenchError, ValueError):
    """A value, shape or argument does not fit. Nothing was sent."""


class RaggedError(InputError):
    """The rows of a nested list differ in shape."""


class NotFoundError(WorkbenchError, KeyError):
    """No model, tensor or file has that name."""

    kind = "not found"


class ConfigError(WorkbenchError, ValueError):
    """A model configuration cannot be read, made or used."""


class FormatError(WorkbenchError, ValueError):
    """The bytes of a file or of a reply are not what they claim to be."""

    kind = "bad reply"


class FileError(WorkbenchError, OSError):
    """A file could not be read or written."""


class ExistsError(FileError, FileExistsError):
    """Writing would replace something, and that was not asked for."""


class SetupError(WorkbenchError):
    """This machine lacks a package, a download or a platform."""


class ConnectError(WorkbenchError, ConnectionError):
    """The server cannot be reached, or will not talk to this client."""

    kind = "connection"


class UnavailableError(ConnectError):
    """A fault that may pass: a refused or cut connection, a full queue, a gateway with no server behind it."""

    kind = "unavailable"


class ConnectionLost(UnavailableError):
    """The connection was refused or cut, so the server itself gave no answer."""


class NoHandshake(ConnectionLost):
    """The port took the connection, but did not open HTTP/2."""


class WrongProtocol(ConnectError):
    """The port answers, but in another protocol."""


class DeadlineError(WorkbenchError, TimeoutError):
    """No answer came in time."""

    kind = "timeout"


class ModelError(WorkbenchError):
    """The server or the model refused a request, failed on it, or failed to load."""

    kind = "refused"


class ModelCrashed(ModelError):
    """The model's process has died, so the request is not at fault."""


class PollFailed(ModelError):
    """A load failed before any version was tried. Triton says no more of a missing folder or a bad config."""


class LoadFailed(ModelError):
    """A load failed in these `versions`."""

    versions: tuple[int, ...] = ()


class ModelChanged(ModelError):
    """The model was replaced during a call of many requests, which cannot go on with it."""


class RegionError(ModelError):
    """The server will not use a shared-memory region."""


class Interrupted(KeyboardInterrupt):
    """An interrupt of `Model.map`, with the finished rows in `partial`. `except Exception` lets it through."""

    partial: Any = None


class WorkbenchWarning(UserWarning):
    """Something is legal, but probably not what was meant."""


def nearest(name: str, valid: Iterable[str]) -> str:
    """The sentence that follows an unknown name: the closest valid one, and the others."""
    names = list(valid)
    folded = {other.lower(): other for other in names}
    close = difflib.get_close_matches(str(name).lower(), folded, n=1, cutoff=0.5)
    listed = ", ".join(map(repr, names[:20])) + (", ..." if len(names) > 20 else "")
    return (f"Did you mean {folded[close[0]]!r}? " if close else "") + f"Valid names: {listed or 'none'}."


def unknown(what: str, name: str, valid: Iterable[str]) -> NotFoundError:
    return NotFoundError(f"there is no {what} {name!r}. {nearest(name, valid)}")


def check_options(given: Iterable[str], valid: Iterable[str]) -> None:
    """Refuse an option that does not exist, and name the nearest that does."""
    names = list(valid)
    misspelt = [name for name in given if name not in names]
    if misspelt:
        raise InputError(f"there is no option {misspelt[0]!r}. {nearest(misspelt[0], names)}")


def names_misspelt_options(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Have a public function answer an unknown keyword with the nearest name, and not with Python's `TypeError`."""
    code = function.__code__
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    names = [name for name in parameters if name not in ("self", "cls")]

    @functools.wraps(function)
    def checked(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Returned:
        if keywords:
            check_options(keywords, names)
        return function(*arguments, **keywords)

    return checked


def positive(whole: bool = False, **arguments: Any) -> None:
    """Refuse an argument that is given but is not a finite number above zero."""
    for name, value in arguments.items():
        number = hasattr(value, "__index__" if whole else "__float__")
        if value is not None and not (number and 0 < value < float("inf")):
            kind = "whole number" if whole else "number"
            raise InputError(f"{name} must be a {kind} above 0, got {value!r}.")


def require(module: str, extra: str) -> ModuleType:
    """Import a package that one of the extras provides."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SetupError(
            f"this needs {module}, which did not import ({error}). "
            f"In the workbench's folder, run: pip install '.[{extra}]'"
        ) from error
