"""The predictors behind `wb.local`: a runtime or a Python model in this process, or a runtime in a child process."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import pickle
import secrets
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import backend as kit
from .. import runtimes, tensors
from ..errors import ConfigError, DeadlineError, ModelError, WorkbenchError
from .base import Arrays, Call

_IMPORTING = threading.Lock()
_LOAD_SECONDS = 600


def failure(error: Exception) -> WorkbenchError:
    return error if isinstance(error, WorkbenchError) else ModelError(f"{type(error).__name__}: {error}")


class Engine:
    """One predictor of an ONNX, TorchScript or Paddle file."""

    def __init__(self, backend: str, file: Path, config: dict[str, Any], threads: int) -> None:
        inputs, outputs = ([tensor["name"] for tensor in config[side]] for side in ("input", "output"))
        self._predict = runtimes.runtime(backend).load(file, inputs, outputs, threads, None)
        self._text = [tensor["name"] for tensor in config["output"] if tensor["data_type"] == "TYPE_STRING"]

    def run(self, call: Call, arrays: Arrays, timeout: float) -> Arrays:
        outputs = self._predict(arrays)
        for name in self._text:
            outputs[name] = tensors.convert(outputs[name], "BYTES")
        return outputs

    def close(self) -> None:
        del self._predict


class PythonEngine(Engine):
    """One instance of a model written with the kit. It runs in the caller's thread, where a debugger can follow."""

    def __init__(self, backend: str, file: Path, config: dict[str, Any], threads: int) -> None:
        model = getattr(_import(file), "TritonPythonModel", None)
        if not (isinstance(model, type) and issubclass(model, kit.Model)):
            raise ConfigError(
                f"{file} has no TritonPythonModel made with triton_kit. Other Python models need wb.serve."
            )
        self._model = model()
        self._model.start(config, file.parent)

    @staticmethod
    def _request(call: Call, arrays: Arrays) -> kit.Request:
        return kit.Request({name: array.copy() for name, array in arrays.items()}, json.loads(call.parameters), call.id)

    def run(self, call: Call, arrays: Arrays, timeout: float) -> Arrays:
        (answer,) = self._model.answer([self._request(call, arrays)])
        if isinstance(answer, Exception):
            raise answer
        return {name: array.copy() for name, array in answer.items()}  # the model may reuse its buffers

    def replies(self, call: Call, arrays: Arrays) -> Iterator[Arrays]:
        for reply in self._model.replies(self._request(call, arrays)):
            yield {name: array.copy() for name, array in reply.items()}

    def close(self) -> None:
        self._model.teardown()


def _import(file: Path) -> Any:
    """Run a model's file afresh, with its neighbours importable, and keep them apart from other models'."""
    folder = str(file.parent)
    spec: Any = importlib.util.spec_from_file_location(f"model_{secrets.token_hex(4)}", file)
    module = importlib.util.module_from_spec(spec)
    with _IMPORTING:
        sys.modules.update({"triton_kit": kit, spec.name: module})
        sys.path.insert(0, folder)
        before, cached, sys.dont_write_bytecode = set(sys.modules), sys.dont_write_bytecode, True
        try:
            exec(compile(file.read_bytes(), file, "exec"), vars(module))
        except ModuleNotFoundError as error:
            if error.name != "triton_python_backend_utils":
                raise
            raise ConfigError(
                f"{file} uses Triton's own API. Serve it with wb.serve, or write it with triton_kit."
            ) from None
        finally:
            sys.dont_write_bytecode = cached
            sys.path.remove(folder)
            sys.path_importer_cache.pop(folder, None)
            for name in {spec.name} | set(sys.modules) - before:
                if (getattr(sys.modules[name], "__file__", None) or "").startswith(folder + os.sep):
                    del sys.modules[name]
    return module


class ProcessEngine(Engine):
    """An `Engine` in a child process, for a runtime that holds the GIL. A child that has died is started again."""

    def __init__(self, backend: str, file: Path, config: dict[str, Any], threads: int) -> None:
        self._arguments = backend, file, config, threads
        self._start()

    def _start(self) -> None:
        # Not multiprocessing, which would run the user's script again. In its own session, an interrupt passes it by.
        self._child: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import work; work()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "GLOG_minloglevel": "2"},
            start_new_session=True,
        )
        try:
            self._exchange(self._arguments, _LOAD_SECONDS)
        except BaseException:
            self.close()
            raise

    def run(self, call: Call, arrays: Arrays, timeout: float) -> Arrays:
        if self._child.poll() is not None:
            self.close()
            self._start()
        return self._exchange((call, arrays, timeout), timeout)

    def _exchange(self, message: Any, timeout: float) -> Any:
        child, deadline = self._child, time.monotonic() + timeout
        alarm = threading.Timer(timeout, child.kill)
        try:
            alarm.start()
            pickle.dump(message, child.stdin, pickle.HIGHEST_PROTOCOL)
            child.stdin.flush()
            answer = pickle.load(child.stdout)
        except BaseException as error:
            self.close()  # its answer, were it to come, would be taken for the next request's
            if time.monotonic() >= deadline:
                raise DeadlineError(f"the model gave no answer within {timeout:g} s; its worker was stopped.") from None
            if isinstance(error, EOFError | OSError | pickle.UnpicklingError):
                raise ModelError(
                    f"the model's worker died (status {child.returncode}). The next call starts another."
                ) from None
            raise
        finally:
            alarm.cancel()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        self._child.kill()
        self._child.wait()
        _forget_openmp(self._child.pid)
        for pipe in (self._child.stdin, self._child.stdout):
            with contextlib.suppress(OSError):
                pipe.close()


def _forget_openmp(pid: int) -> None:
    """Remove the file that OpenMP leaves when its process does not exit in the usual way."""
    for file in Path("/dev/shm").glob(f"__KMP_REGISTERED_LIB_{pid}_*"):
        file.unlink(missing_ok=True)


def work() -> None:
    """The child's side. It ends when its input does, which the owner's death brings about too."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the runtime prints must not mix with the answers
    engine = None
    answer: Any
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            message = pickle.load(sys.stdin.buffer)
            try:
                engine, answer = (Engine(*message), None) if engine is None else (engine, engine.run(*message))
            except Exception as error:
                answer = failure(error)
            pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
            answers.flush()
    _forget_openmp(os.getpid())
    os._exit(0)  # a framework's own clean-up may never return
