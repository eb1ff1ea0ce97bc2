"""The predictors behind `wb.local`: a runtime or a Python model in this process, or a runtime in a child process."""

from __future__ import annotations

import contextlib
import json
import traceback
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path

from .. import tensors
from ..errors import ConfigError, ModelError, WorkbenchError
from ..wire.seam import Arrays, Call
from . import config_json, frameworks, kit
from .config_json import Fields
from .model_code import ModelCode
from .worker import Worker


class Engine:
    """One predictor, which runs one request at a time."""

    def run(self, call: Call, arrays: Arrays, timeout: float) -> Arrays:
        raise NotImplementedError

    def close(self) -> None:
        """Free what it holds. No call may be under way."""


def open_engine(backend: str, file: Path, config: Fields, threads: int) -> Engine:
    if backend == "python":
        return PythonEngine(file, config)
    if backend == "paddle":
        return ProcessEngine(backend, file, config, threads)
    return FileEngine(backend, file, config, threads)


def _loader(backend: str, file: Path, config: Fields, threads: int) -> Callable[[], frameworks.Predictor]:
    inputs = config_json.names(config, "input")
    outputs = config_json.names(config, "output")
    return partial(frameworks.load, backend, file, inputs, outputs, threads)


class FileEngine(Engine):
    """An ONNX or TorchScript file, run in the caller's thread."""

    def __init__(self, backend: str, file: Path, config: Fields, threads: int) -> None:
        self._predict = _loader(backend, file, config, threads)()
        self._text = [tensor["name"] for tensor in config["output"] if tensor["data_type"] == "TYPE_STRING"]

    def run(self, call: Call, arrays: Arrays, timeout: float) -> Arrays:
        outputs = self._predict(arrays)
        for name in self._text:
            outputs[name] = tensors.convert(outputs[name], "BYTES")
        return outputs

    def close(self) -> None:
        del self._predict


class ProcessEngine(Engine):
    """A model file in a child process, for a runtime that holds the GIL."""

    def __init__(self, backend: str, file: Path, config: Fields, threads: int) -> None:
        self._worker = Worker(_loader(backend, file, config, threads))

    def run(self, call: Call, arrays: Arrays, timeout: float) -> Arrays:
        return self._worker.run(arrays, timeout)

    def close(self) -> None:
        self._worker.close()


class PythonEngine(Engine):
    """One instance of a model written with the kit. It runs in the caller's thread, where a debugger can follow."""

    def __init__(self, file: Path, config: Fields) -> None:
        self._code = ModelCode(file)
        try:
            with self._code.loading() as module:
                model = getattr(module, "TritonPythonModel", None)
                if not (isinstance(model, type) and issubclass(model, kit.Model)):
                    raise ConfigError(
                        f"{file} has no TritonPythonModel made with triton_kit. Other Python models need wb.serve."
                    )
                self._model = model()
                self._model.start(dict(config), file.parent)
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and error.name == "triton_python_backend_utils":
                raise ConfigError(
                    f"{file} uses Triton's own API. Serve it with wb.serve, or write it with triton_kit."
                ) from None
            if isinstance(error, WorkbenchError):
                raise
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> ModelError:
        """The model's exception, with the last place in the model's own files that it passed."""
        text = f"{type(error).__name__}: {error}"
        for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
            if self._code.defines(frame.f_globals):
                return ModelError(f"{text} ({Path(frame.f_code.co_filename).name}, line {line})")
        return ModelError(text)

    @staticmethod
    def _request(call: Call, arrays: Arrays) -> kit.Request:
        return kit.Request({name: array.copy() for name, array in arrays.items()}, json.loads(call.parameters), call.id)

    def run(self, call: Call, arrays: Arrays, timeout: float) -> Arrays:
        (answer,) = self._model.answer([self._request(call, arrays)])
        if isinstance(answer, Exception):
            raise self._failure(answer) from answer  # the cause keeps the model's own traceback
        return answer

    def replies(self, call: Call, arrays: Arrays) -> Generator[Arrays, None, None]:
        try:
            yield from self._model.replies(self._request(call, arrays))
        except Exception as error:
            raise self._failure(error) from error

    def close(self) -> None:
        with contextlib.closing(self._code):
            self._model.teardown()
