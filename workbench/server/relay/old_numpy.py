"""Telling the author of a model that runs in the stub, when that is why it fails."""

from __future__ import annotations

import builtins
import functools
import importlib.abc
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

import numpy as np

_EXPLANATION = (
    "This model uses Triton's own API, so the local Triton runs it on Python {}.{} with numpy 1.26, where code that "
    "needs another numpy or Python fails. Write it with triton_kit, and import no triton_python_backend_utils: it "
    "then runs with your own packages. Or pass wb.serve an installed Triton as executable=."
).format(*sys.version_info)


class Finder(importlib.abc.MetaPathFinder):
    """Adds the explanation to the failures of the model that Triton imports as `module`."""

    def __init__(self, module: str) -> None:
        self._module = module

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname, path) if fullname == self._module else None
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(fullname, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        # A wrapper around `execute` would show in every error that a client gets, so these two cover that method.
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _explaining(builtins.__import__)}
        vars(np)["__getattr__"] = _explaining(vars(np)["__getattr__"])
        _explaining(super().exec_module)(module)
        model = vars(module).get("TritonPythonModel")
        if model is not None and hasattr(model, "initialize"):
            model.initialize = _explaining(model.initialize)


def _explaining(function: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(function)
    def explained(*arguments: object, **options: object) -> object:
        try:
            return function(*arguments, **options)
        except Exception as error:
            if _EXPLANATION not in str(error) and _is_from_old_numpy(error):
                error.args = (f"{str(error).strip().rstrip('.')}. {_EXPLANATION}",)
                if isinstance(error, ImportError):
                    error.msg = error.args[0]
            raise

    return explained


def _is_from_old_numpy(error: Exception) -> bool:
    """Whether numpy lacks a name that was asked of it, or an installed package failed as it was imported."""
    if isinstance(error, AttributeError | ImportError) and re.search(r"(module|named|from) 'numpy\b", str(error)):
        return True
    frames = traceback.extract_tb(error.__traceback__)
    return any(frame.name == "<module>" and re.search("/(site|dist)-packages/", frame.filename) for frame in frames)
