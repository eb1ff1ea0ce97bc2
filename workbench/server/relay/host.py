"""The worker's side: it imports a model and calls it as Triton's stub would."""

from __future__ import annotations

import ctypes
import faulthandler
import importlib
import json
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

from . import messages, stand_ins
from .messages import RelayedError, Source

Call = tuple[str, object]  # a method of `Host`, and its argument
_PR_SET_PDEATHSIG = 1


class Host:
    def __init__(self, source: Source) -> None:
        self._source = source
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # end with the stub, even if the model hangs
        faulthandler.enable()
        for stream in (sys.stdout, sys.stderr):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]
        sys.path[:] = _search_path(source)
        self._triton = importlib.import_module("triton_python_backend_utils")
        vars(self._triton).update(
            Tensor=stand_ins.Tensor,
            TritonError=stand_ins.TritonError,
            InferenceResponse=stand_ins.InferenceResponse,
            get_model_dir=lambda: source.version_folder,
        )

    def __call__(self, call: Call) -> object:
        method, argument = call
        if method == "exit":
            sys.exit()
        try:
            return getattr(self, method)(argument)
        except BaseException as error:  # the stub outlives a model's sys.exit() too
            return _as_text(error)

    def _model_class(self) -> Any:
        return importlib.import_module(self._source.module).TritonPythonModel

    def complete(self, config: str) -> str:
        model = self._model_class()
        if not hasattr(model, "auto_complete_config"):
            return config
        holder = model.auto_complete_config(self._triton.ModelConfig(config))
        if not isinstance(holder, self._triton.ModelConfig):
            raise TypeError(f"auto_complete_config must return the config that it is given, got {holder!r:.40}.")
        return json.dumps(holder.as_dict())

    def initialize(self, args: dict[str, str]) -> None:
        self._model = self._model_class()()
        self._model.initialize(args)

    def execute(self, requests: list[messages.Request]) -> list[messages.Response] | None:
        responses = self._model.execute([stand_ins.InferenceRequest(*each) for each in enumerate(requests)])
        return None if responses is None else [response.packed for response in responses]

    def finalize(self, _: None) -> None:
        self._model.finalize()


def _search_path(source: Source) -> list[str]:
    """The standard library, the model's folders, and then the notebook's packages; never the working folder."""
    standard = Path(os.__file__).parent
    folder = Path(source.file).parent
    if source.is_backend:
        own = [folder]
    else:
        model_folder = folder.parent.resolve()  # so that tracebacks name the author's files, and not the server's link
        own = [model_folder / folder.name, model_folder]
    working_folder = Path("/proc/self/cwd").resolve()  # Path.cwd raises if it has been removed
    packages = [entry for entry in sys.path if Path(entry).resolve() != working_folder]
    folders = [standard, standard / "lib-dynload", *own, source.triton_folder, *packages]
    return list(dict.fromkeys(map(str, folders)))


def _as_text(error: BaseException) -> RelayedError:
    """An exception in the form in which the stub reports one."""
    lines = [f"{type(error).__name__}: {error}", "", "At:"]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith("<frozen") and frame.filename not in (__file__, importlib.__file__):
            lines.append(f"  {frame.filename}({frame.lineno}): {frame.name}")
    return RelayedError("\n".join(lines).encode(errors="backslashreplace").decode())
