"""Leaving a server as tuning found it, whether or not the kernel lives to do so."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from ..client.management import uploads
from ..client.management.manager import Manager
from ..config.model_config import Config
from ..errors import ConnectError, DeadlineError, LoadFailed, ModelError, SetupError, WorkbenchError

SETTLE_SECONDS = 0.5  # for a load that was sent but not answered to begin, so that the restore queues up behind it
_RETRY_SECONDS = 30  # how long the watchdog tries to reach the server
_START_SECONDS = 60


@dataclass(frozen=True)
class Original:
    """How a model was before tuning. With no config, there was no model of that name."""

    name: str
    config: Config | None = None
    versions: tuple[int, ...] = ()
    ready_models: frozenset[str] = frozenset()


def _server_ready(manager: Manager) -> bool:
    try:
        return manager.management.ready()
    except ConnectError:  # health calls can be restricted
        return False


def versions_after_reload(manager: Manager, name: str, config: Config) -> tuple[int, ...]:
    """The versions that a load with this config would serve.

    Triton does not list the versions on its disk. But a load under a backend that does not exist names each version
    that it tried, and the live ones go on serving.
    """
    doomed = config.replace(backend="workbench_version_check", platform=None, runtime=None)
    try:
        manager.send_load(name, uploads.config_parameter(doomed, name))
    except LoadFailed as error:
        return error.versions
    return ()


def restore(manager: Manager, original: Original) -> bool:
    """Put a model back. Returns whether its versions had to be named in its config, as the disk has others."""
    name, config = original.name, original.config
    if config is None:
        manager.send_unload(name)
        return False

    def is_live(wanted: Config) -> bool:
        live = manager.live_config(name)
        return live is not None and live.without_defaults() == wanted.without_defaults()

    on_disk = versions_after_reload(manager, name, config)
    if on_disk != original.versions and not _server_ready(manager):
        # With strict readiness, a version that has failed keeps the whole server unready until it has loaded once.
        # Under sequence batching it loads, and refuses the model's requests, so it answers no one.
        every = sorted({*on_disk, *original.versions})
        with contextlib.suppress(ModelError):
            manager.override(name, config.replace(dynamic_batching=False, sequence_batching={}, versions=every))
    pinned = False
    if not is_live(config):
        pinned = on_disk != original.versions
        if pinned:
            config = config.replace(versions=list(original.versions))
        manager.override(name, config)
    manager.revive_ensembles(set(original.ready_models))
    if not is_live(config):
        raise ModelError("the server reports another config than the one that it was sent.")
    return pinned


class Watchdog:
    """A process that runs `restore` if this one dies before `dismiss`. Credentials reach it through a pipe only."""

    def __init__(self, manager: Manager) -> None:
        paths = [str(Path(__file__).parents[2]), *filter(None, sys.path)]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import watch; watch({os.getpid()})"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
            start_new_session=True,  # a kernel's restart ends its whole process group
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        assert self._process.stdin and self._process.stdout
        limit = threading.Timer(_START_SECONDS, self._process.kill)
        limit.start()
        try:
            with contextlib.suppress(BrokenPipeError):
                self._send(manager)
            if b"watching\n" not in self._process.stdout:
                raise SetupError(f"{sys.executable} did not start the process that would restore it after a crash.")
        except BaseException:
            self.dismiss()
            raise
        finally:
            limit.cancel()

    def add(self, original: Original) -> None:
        """Name a model to put back, before it is changed."""
        try:
            self._send(original)
        except BrokenPipeError:
            raise SetupError("the process that would restore it after a crash has ended. Tune again.") from None

    def _send(self, message: Manager | Original) -> None:
        assert self._process.stdin
        self._process.stdin.write(pickle.dumps(message))
        self._process.stdin.flush()

    def dismiss(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()


def watch(owner: int) -> None:
    """The watchdog's own program."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):  # what ends a whole job reaches the owner too, and then there is work
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    pipe = os.fdopen(os.dup(sys.stdin.fileno()), "rb")  # Python cannot exit while a thread reads `sys.stdin`
    manager = pickle.load(pipe)
    os.write(sys.stdout.fileno(), b"watching\n")
    originals: list[Original] = []

    def read() -> None:
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                originals.append(pickle.load(pipe))

    # Our input ends when the owner dies, unless its forks hold the pipe too; so look at the parent as well.
    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    while reader.is_alive() and (sys.platform == "win32" or os.getppid() == owner):
        reader.join(0.2)

    time.sleep(SETTLE_SECONDS)
    deadline = time.monotonic() + _RETRY_SECONDS
    for original in reversed(originals):
        _keep_trying(manager, original, deadline)


def _keep_trying(manager: Manager, original: Original, deadline: float) -> None:
    while True:
        try:
            restore(manager, original)
            return
        except WorkbenchError as error:
            if not isinstance(error, ConnectError | DeadlineError) or time.monotonic() > deadline:
                print(f"workbench: model {original.name!r} on {manager.url} was not restored: {error}", file=sys.stderr)
                return
        time.sleep(SETTLE_SECONDS)
