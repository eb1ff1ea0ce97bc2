"""A model that runs in a child process, where it can crash, hang or hold the GIL without harm to its owner.

The local Triton's stub is such an owner too. It has another numpy, and perhaps another Python, so this module imports
only the standard library until it is asked for more.
"""

from __future__ import annotations

import _thread
import contextlib
import io
import math
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from .._helpers import forks
from ..errors import DeadlineError, ModelError

if TYPE_CHECKING:
    from .frameworks import Predictor

Message = TypeVar("Message")
Answer = TypeVar("Answer")

_TRIAL_SECONDS = 60
_PIPE_BYTES = 2**18
_PICKLE_PROTOCOL = 5  # large buffers go to and from the pipe with no copy in between


class WorkerDied(ModelError):
    """The child process ended before it answered."""

    status: int | None = None


class _Question(NamedTuple):
    """What a child asks of its owner before it can answer."""

    content: object


class Worker(Generic[Message, Answer]):
    """One function in a child process."""

    def __init__(
        self,
        load: Callable[[], Callable[[Message], Answer]],
        load_seconds: float = 600,
        quiet: bool = False,
        python: Sequence[str] = (sys.executable,),
        own_session: bool = True,
    ) -> None:
        """`load` is pickled, and called in the child, which the command `python` starts.

        With `quiet`, what the child prints is dropped. In its `own_session`, an interrupt passes it by.
        """
        self._load = load
        self._load_seconds = load_seconds
        self._quiet = quiet
        self._python = python
        self._own_session = own_session
        self._child: subprocess.Popen[bytes] | None = None
        self._ready = False  # whether the child is loaded, and every answer of it has been read
        forks.watch(self)
        self._start()

    def _start(self) -> None:
        self.close()
        # Not multiprocessing, which would run the user's script again.
        self._child = subprocess.Popen(
            [*self._python, "-P", "-c", f"from {__name__} import work; work()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if self._quiet else None,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "GLOG_minloglevel": "2"},
            start_new_session=self._own_session,
        )
        self.pid = self._child.pid
        _widen_pipes(self._child)
        answer = self._exchange(self._load, self._load_seconds)
        if isinstance(answer, Exception):
            self.close()
            raise answer
        self._ready = True

    def run(self, message: Message, timeout: float) -> Answer:
        """Call the function. A child that has died, or that still owes an answer, is first replaced."""
        if not self._ready or self._child is None or self._child.poll() is not None:
            self._start()
        return self.call(message, timeout)

    def call(self, message: Message, timeout: float = math.inf, reply: Callable[[Any], object] | None = None) -> Answer:
        """Call the function in the present child. `reply` answers whatever the child passes to `ask` meanwhile."""
        self._ready = False  # so it stays if an interrupt comes anywhere below
        answer = self._exchange(message, timeout, reply)
        self._ready = True
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _exchange(
        self, message: object, timeout: float, reply: Callable[[Any], object] | None = None
    ) -> Answer | Exception:
        child = self._child
        assert child is not None
        assert child.stdin is not None
        assert child.stdout is not None
        deadline = time.monotonic() + timeout
        waiting = threading.Lock()
        waiting.acquire()
        try:
            if timeout != math.inf:
                # An interrupt inside threading.Thread.start can leave one of its locks in a broken state.
                _thread.start_new_thread(_kill_if_late, (child, waiting, timeout))
            while True:
                _send(message, child.stdin)
                answer = pickle.load(child.stdout)
                if reply is None or not isinstance(answer, _Question):
                    return answer
                message = reply(answer.content)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.close()
            if time.monotonic() >= deadline:
                raise DeadlineError(f"the model gave no answer within {timeout:g} s; its worker was stopped.") from None
            died = WorkerDied(f"the model's worker died (status {child.returncode}). The next call starts another.")
            died.status = child.returncode
            raise died from None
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
    from . import frameworks

    load = partial(frameworks.load, backend, file, inputs, outputs, threads)
    if in_child or frameworks.runtime(backend).needs_own_process(file):
        with contextlib.closing(Worker(load)) as worker:
            yield partial(worker.run, timeout=_TRIAL_SECONDS)
    else:
        yield load()


def _send(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe, _PICKLE_PROTOCOL)
    pipe.flush()


def _pipes(child: subprocess.Popen[bytes]) -> list[io.BufferedReader | io.BufferedWriter]:
    return [pipe for pipe in (child.stdin, child.stdout) if isinstance(pipe, io.BufferedReader | io.BufferedWriter)]


def _widen_pipes(child: subprocess.Popen[bytes]) -> None:
    """Let a large tensor pass with fewer switches between the two processes."""
    if sys.platform == "linux":
        import fcntl

        for pipe in _pipes(child):
            with contextlib.suppress(OSError):  # a user may have only so much memory in pipes
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


def _kill_if_late(child: subprocess.Popen[bytes], waiting: threading.Lock, timeout: float) -> None:
    if not waiting.acquire(timeout=min(timeout, threading.TIMEOUT_MAX)):
        child.kill()


def _forget_openmp(pid: int) -> None:
    """Remove the file that OpenMP leaves when its process does not exit in the usual way."""
    for file in Path("/dev/shm").glob(f"__KMP_REGISTERED_LIB_{pid}_*"):
        file.unlink(missing_ok=True)


# The child's side


class _Owner:
    """The pipes to the owner, out of the reach of what a model prints, reads or starts."""

    def __init__(self) -> None:
        # They stay open until the process has ended, which is how the owner learns of that.
        self.messages = os.fdopen(os.dup(0), "rb", closefd=False)
        self.answers = os.fdopen(os.dup(1), "wb", closefd=False)
        _disconnect(0)
        os.dup2(2, 1)
        forks.watch(self)

    def after_fork(self) -> None:
        _disconnect(self.messages.fileno())
        _disconnect(self.answers.fileno())


def _disconnect(descriptor: int) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, descriptor)
    os.close(nothing)


_owner: _Owner


def ask(question: object) -> Any:
    """Put a question to the `reply` of the call that is under way."""
    _send(_Question(question), _owner.answers)
    return pickle.load(_owner.messages)


def work() -> None:
    """Answer calls until the input ends, which the owner's death brings about too."""
    global _owner
    _owner = _Owner()
    function = None
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            message = pickle.load(_owner.messages)
            answer: object = None
            try:
                if function is None:
                    function = message()
                else:
                    answer = function(message)
            except Exception as error:
                from .frameworks import failure

                answer = failure(error)
            _send(answer, _owner.answers)
    _forget_openmp(os.getpid())
    os._exit(0)  # a framework's own clean-up may never return
