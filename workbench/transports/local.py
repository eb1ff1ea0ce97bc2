"""A model on this machine with no server: a pool of predictors behind the transport's three steps."""

from __future__ import annotations

import queue
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .. import runtimes
from ..config import layout, model_rules
from ..config.model_config import Config
from ..errors import ConfigError, DeadlineError, FileError, InputError, WorkbenchError, unknown
from .base import Arrays, Call, Reply, Transport, refuse_extras
from .engines import Engine, ProcessEngine, PythonEngine, failure

_ENGINES = {"python": PythonEngine, "paddle": ProcessEngine}
_NO_LIMIT = 2**20  # a model file sets no limit on the batch


def resolve(
    path: Path, version: int | None, config: Config | None, options: dict[str, Any]
) -> tuple[str, Path, Config]:
    """The backend, the file and the config of a model file, or of a model folder of a repository."""
    if config is None and (path / "config.pbtxt").is_file():
        config = Config.read(path)
    folder = path
    if versions := layout.versions_in(path):
        if version is not None and int(version) not in versions:
            raise unknown("version", str(version), map(str, versions))
        folder = path / str(versions[-1] if version is None else version)
    elif version is not None:
        raise InputError(f"version= needs a model folder with version folders, and {path} is none.")
    if config is None and path.suffix != ".py":
        backend, file = runtimes.identify(folder)
        config = Config.from_model(file, **{"name": path.stem, **options})
        if config.max_batch_size and "max_batch_size" not in options:
            config = config.replace(max_batch_size=_NO_LIMIT)
        return backend, file, config
    if config is None and not {"inputs", "outputs"} <= options.keys():
        raise ConfigError("a Python file does not state its tensors. Pass config=, or inputs= and outputs=.")
    config = config.replace(**options) if config else Config.from_specs(**options)
    config = config.replace(name=config.name or path.stem)
    backend = runtimes.backend_of(config.to_dict())
    if config.proto.HasField("sequence_batching") or backend not in ("python", *runtimes.BACKENDS):
        raise ConfigError("ensembles, sequences and other backends need Triton. Serve the repository with wb.serve.")
    if backend == "python":
        file = folder / (config.default_model_filename or "model.py") if folder.is_dir() else folder
        if not file.is_file():
            raise FileError(f"there is no file {file}.")
        return backend, file, config
    in_repository = folder.is_dir() and (versions or config.default_model_filename)
    file = (
        runtimes.model_file(folder, backend, config.default_model_filename)
        if in_repository
        else runtimes.identify(folder)[1]
    )
    for fault in model_rules.faults(config.to_dict(), backend, file):
        if fault.severity == "error":
            raise ConfigError(f"{fault.problem} {fault.fix}")
    if not (config.input and config.output):  # as Triton's auto-complete does
        config = Config.from_model(file, name=config.name, max_batch_size=config.max_batch_size or None)
    return backend, file, config


def _close_all(engines: list[Engine]) -> None:
    while engines:
        engines.pop().close()


def _reshape(array: Any, source: Sequence[Any], target: Sequence[Any], batching: bool) -> Any:
    """A config's `reshape`, whose open axes pair up in order."""
    sizes = iter([size for size, dim in zip(array.shape[batching:], source, strict=False) if int(dim) == -1])
    return array.reshape(*array.shape[:batching], *(next(sizes) if int(dim) == -1 else int(dim) for dim in target))


class Local(Transport):
    remote = False

    def __init__(
        self, backend: str, file: Path, config: dict[str, Any], workers: int, threads: int, timeout: float
    ) -> None:
        self.url, self.timeout, self.in_flight = f"local:{file.name}", timeout, workers
        self.config, self._backend, self._file = config, backend, file.absolute()
        self._batching = int(config.get("max_batch_size", 0)) > 0
        self.batch_rows = 32 if config.get("max_batch_size") == _NO_LIMIT else None
        self._reshapes = {side: [t for t in config.get(side, ()) if "reshape" in t] for side in ("input", "output")}
        self._free: queue.SimpleQueue[Engine] = queue.SimpleQueue()
        self._engines: list[Engine] = []
        weakref.finalize(self, _close_all, self._engines)
        self._threads = threads
        self._fill(workers)

    def __reduce__(self) -> tuple[Any, ...]:
        return Local, (self._backend, self._file, self.config, self.in_flight, self._threads, self.timeout)

    def _fill(self, workers: int) -> None:
        kind = _ENGINES.get(self._backend, Engine)

        def add(_: int) -> None:
            self._engines.append(engine := kind(self._backend, self._file, self.config, self._threads))
            self._free.put(engine)

        try:
            with ThreadPoolExecutor(workers) as pool:  # processes start side by side; a Python model stays debuggable
                list((map if kind is PythonEngine else pool.map)(add, range(workers)))
        except Exception as error:
            _close_all(self._engines)
            raise failure(error) from error

    def ask(self, method: str, timeout: float | None = None, **fields: Any) -> dict[str, Any]:
        return {"config": self.config} if method == "ModelConfig" else super().ask(method)

    def prepare(self, call: Call, arrays: Arrays, datatypes: Mapping[str, str]) -> tuple[Call, Arrays]:
        refuse_extras(call, "a local model")
        for t in self._reshapes["input"]:
            if t["name"] in arrays:
                arrays[t["name"]] = _reshape(
                    arrays[t["name"]], t["dims"], t["reshape"].get("shape", ()), self._batching
                )
        return call, arrays

    def _take(self, timeout: float) -> Engine:
        if not self._engines:
            raise InputError("the model is closed. Open it again with wb.local.")
        try:
            return self._free.get(timeout=timeout)
        except queue.Empty:
            raise DeadlineError(
                f"all {self.in_flight} worker(s) stayed busy for {timeout:g} s. Raise workers= or timeout=."
            ) from None

    def send(self, prepared: tuple[Call, Arrays], timeout: float) -> tuple[Call, Arrays]:
        call, arrays = prepared
        deadline = time.monotonic() + timeout
        engine = self._take(timeout)
        try:
            return call, engine.run(call, arrays, max(deadline - time.monotonic(), 1e-3))
        except WorkbenchError:
            raise
        except Exception as error:
            raise failure(error) from error  # the cause keeps the model's own traceback
        finally:
            self._free.put(engine)

    def stream(self, prepared: tuple[Call, Arrays], timeout: float) -> Iterator[tuple[Call, Arrays]]:
        engine = self._take(timeout)
        try:
            replies = (
                engine.replies(*prepared) if isinstance(engine, PythonEngine) else [engine.run(*prepared, timeout)]
            )
            for reply in replies:
                yield prepared[0], reply
        except WorkbenchError:
            raise
        except Exception as error:
            raise failure(error) from error
        finally:
            self._free.put(engine)

    def decode(self, raw: tuple[Call, Arrays]) -> Reply:
        call, outputs = raw
        for t in self._reshapes["output"]:
            if t["name"] in outputs:
                outputs[t["name"]] = _reshape(
                    outputs[t["name"]], t["reshape"].get("shape", ()), t["dims"], self._batching
                )
        return Reply(outputs, call.id)

    def close(self) -> None:
        _close_all(self._engines)
