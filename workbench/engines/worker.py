"""A model that runs in a child process, where it can crash, hang or hold the GIL without harm to its owner."""

from __future__ import annotations

import _thread
import contextlib
import io
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from .._helpers import forks
from ..errors import DeadlineError, ModelError
from . import frameworks
from .frameworks import Arrays, Predictor, failure

_TRIAL_SECONDS = 60


class WorkerDied(ModelError):
    """The child process ended before it answered."""


class Worker:
    """One predictor in a child process. A child that has died, or that still owes an answer, is replaced."""

    def __init__(self, load: Callable[[], Predictor], load_seconds: float = 600, quiet: bool = False) -> None:
        """`load` is pickled, and called in the child. With `quiet`, what the child prints is dropped."""
        self._load = load
        self._load_seconds = load_seconds
        self._quiet = quiet
        self._child: subprocess.Popen[bytes] | None = None
        self._ready = False  # whether the child is loaded, and every answer of it has been read
        forks.watch(self)
        self._start()

    def _start(self) -> None:
        self.close()
        # Not multiprocessing, which would run the user's script again. In its own session, an interrupt passes it by.
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import work; work()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if self._quiet else None,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "GLOG_minloglevel": "2"},
            start_new_session=True,
        )
        answer = self._exchange(self._load, self._load_seconds)
        if isinstance(answer, Exception):
            self.close()
            raise answer
        self._ready = True

    def run(self, arrays: Arrays, timeout: float) -> Arrays:
        if not self._ready or self._child is None or self._child.poll() is not None:
            self._start()
        self._ready = False  # so it stays if an interrupt comes anywhere below
        answer = self._exchange(arrays, timeout)
        self._ready = True
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _exchange(self, message: object, timeout: float) -> Arrays | Exception:
        child = self._child
        assert child is not None
        assert child.stdin is not None
        assert child.stdout is not None
        deadline = time.monotonic() + timeout
        waiting = threading.Lock()
        waiting.acquire()
        try:
            # An interrupt inside threading.Thread.start can leave one of its locks in a broken state.
            _thread.start_new_thread(_kill_if_late, (child, waiting, timeout))
            pickle.dump(message, child.stdin, pickle.HIGHEST_PROTOCOL)
            child.stdin.flush()
            return pickle.load(child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.close()
            if time.monotonic() >= deadline:
                raise DeadlineError(f"the model gave no answer within {timeout:g} s; its worker was stopped.") from None
            status = child.returncode
            raise WorkerDied(f"the model's worker died (status {status}). The next call starts another.") from None
        except BaseException:
            self.close()
            raise
        finally:
            waiting.release()

    def close(self) -> None:
        self._ready = False
        child = self._child
        if child is None:
            return
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # an interrupt can leave Popen's own lock held
            child.wait(5)
        _forget_openmp(child.pid)
        for pipe in _pipes(child):
            with contextlib.suppress(OSError):
                pipe.close()
        self._child = None

    def after_fork(self) -> None:
        child = self._child
        self._child = None
        self._ready = False
        if child is not None:
            for pipe in _pipes(child):
                pipe.raw.close()  # closing the buffer would send what the parent has written so far again
            child.returncode = 0  # it is not this process's to wait for


@contextlib.contextmanager
def predictor(
    backend: str, file: Path, inputs: Sequence[str], outputs: Sequence[str], threads: int, in_child: bool = False
) -> Iterator[Predictor]:
    """A model file, ready to be tried on made-up data: in a child process if that data could crash or hang it."""
    load = partial(frameworks.load, backend, file, inputs, outputs, threads)
    if in_child or frameworks.runtime(backend).needs_own_process(file):
        with contextlib.closing(Worker(load)) as worker:
            yield partial(worker.run, timeout=_TRIAL_SECONDS)
    else:
        yield load()


def _pipes(child: subprocess.Popen[bytes]) -> list[io.BufferedReader | io.BufferedWriter]:
    return [pipe for pipe in (child.stdin, child.stdout) if isinstance(pipe, io.BufferedReader | io.BufferedWriter)]


def _kill_if_late(child: subprocess.Popen[bytes], waiting: threading.Lock, timeout: float) -> None:
    if not waiting.acquire(timeout=min(timeout, threading.TIMEOUT_MAX)):
        child.kill()


def _forget_openmp(pid: int) -> None:
    """Remove the file that OpenMP leaves when its process does not exit in the usual way."""
    for file in Path("/dev/shm").glob(f"__KMP_REGISTERED_LIB_{pid}_*"):
        file.unlink(missing_ok=True)


def work() -> None:
    """The child's side. It ends when its input does, which the owner's death brings about too."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the runtime prints must not mix with the answers
    predict = None
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            message = pickle.load(sys.stdin.buffer)
            answer: Arrays | Exception = {}
            try:
                if predict is None:
                    predict = message()
                else:
                    answer = predict(message)
            except Exception as error:
                answer = failure(error)
            pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
            answers.flush()
    _forget_openmp(os.getpid())
    os._exit(0)  # a framework's own clean-up may never return
