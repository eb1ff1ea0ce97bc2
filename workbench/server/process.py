"""`serve`: starting, watching and stopping a Triton process."""

from __future__ import annotations

import atexit
import contextlib
import copy
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .._helpers import forks
from .._helpers.display import Shown, Table
from .._helpers.files import StrPath, local_path, os_errors
from ..client import local_servers
from ..errors import (
    DeadlineError,
    InputError,
    ModelError,
    SetupError,
    WorkbenchError,
    WorkbenchWarning,
    names_misspelt_options,
    positive,
)
from ..wire.address import Address
from ..wire.triton import Triton
from . import failures, installed, loadable, runtime

if TYPE_CHECKING:
    from ..config.model_config import Config


class _StartLock:
    """One server starts at a time. A forked child does not wait for a start that its parent is making."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        forks.watch(self)

    def after_fork(self) -> None:
        self.lock = threading.RLock()


_starting = _StartLock()
_EXITED = "workbench: the server exited"
# One of Triton's options that takes a path, in a command line whose arguments are joined by NUL.
_PATH_OPTION = re.compile(
    r"(--(?:[\w-]+-(?:file|directory|repository|store|cert|key)[=\0]|trace-config[=\0]triton,file=))([^\0:]+)(?=\0|$)"
)
_RESTRICTION = re.compile(r"--http-restricted-api[=\0][\w,-]+:([^=\0]+)=([^\0]*)")  # a header, and its value


class Server(Shown):
    """A Triton on loopback. It runs until `stop()`, the end of its `with` block, or the end of this process.

    `executable` is the path of the installed `tritonserver` that it runs, or None for the workbench's own.
    """

    def __init__(self, repository: Path, ports: Sequence[int], triton: installed.Installed | None = None) -> None:
        self.executable = triton.program if triton else None
        self._installed = triton
        self._backends: list[str] | None = None  # known only of an installed server
        self.repository = repository
        self.ports = tuple(ports)
        self.http_url = f"http://127.0.0.1:{ports[0]}"
        self.grpc_url = f"grpc://127.0.0.1:{ports[1]}"
        self.metrics_url = f"http://127.0.0.1:{ports[2]}/metrics"
        self.models: list[str] = []
        self._in_with_block = False
        self._owner = os.getpid()
        self._last_log = ""
        self._guard: subprocess.Popen[bytes] | None = None
        plain = re.fullmatch(r"[\w/.-]+", tempfile.gettempdir(), re.ASCII)
        self._home = Path(tempfile.mkdtemp(prefix="workbench-", dir=None if plain else "/tmp"))

    def _start(self, models: list[str], arguments: Sequence[str], timeout: float) -> None:
        home = self._home
        if self._installed:
            command = self._installed.command()
            variables = installed.lay_out(home, runtime.libraries())
            folder = home  # its Python models would import from the folder that it runs in
            arguments = _with_absolute_paths(arguments)
            self._backends = self._installed.backends(arguments)
            for name in models:
                self.require_source(name)
        else:
            command, variables = runtime.lay_out(home)
            folder = Path.cwd()
        (home / "models").symlink_to(self.repository)  # a space in the real path would hang the load
        command += [
            f"--id={home.name}",
            f"--model-repository={home / 'models'}",
            "--model-control-mode=explicit",
            *(f"--load-model={name}" for name in models),
            "--http-address=127.0.0.1",
            f"--http-port={self.ports[0]}",
            "--grpc-address=127.0.0.1",
            f"--grpc-port={self.ports[1]}",
            "--metrics-address=127.0.0.1",
            f"--metrics-port={self.ports[2]}",
            "--metrics-interval-ms=100",  # the server also waits half of this as it exits
            "--metrics-config=counter_latencies=false",  # they cost each request time, and the statistics have them
            "--exit-on-error=false",
            "--strict-readiness=false",
            "--exit-timeout-secs=0",  # the guard unloads the models first
            f"--backend-config=python,shm-region-prefix-name={home.name}_",
            *self._trace_arguments(arguments),
            *arguments,
        ]
        guard = [sys.executable, "-I", "-S", str(Path(__file__).with_name("guard.py"))]
        with (home / "log").open("ab") as log:
            self._guard = subprocess.Popen(
                [*guard, str(self._owner), str(home), str(self.ports[0]), *command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=folder,
                env=os.environ | variables,
                start_new_session=True,  # out of reach of the notebook's interrupts
            )
        local_servers.started.append(self)
        keys = dict(_RESTRICTION.findall("\0".join(arguments)))
        with contextlib.closing(Triton(Address("http", "127.0.0.1", self.ports[0], timeout=5, headers=keys))) as triton:
            self._await(triton, timeout)
            index = triton.management.repository_index()
        ready = {entry["name"] for entry in index if entry["state"] == "READY"}
        failed = {entry["name"] for entry in index if entry["state"] == "UNAVAILABLE"} | (set(models) - ready)
        if failed:
            raise ModelError("\n".join(f"model {name!r} did not load: {self.cause(name)}" for name in sorted(failed)))
        self.models = sorted(ready)
        for notice in dict.fromkeys(re.findall(r"workbench notice: (.*)", self.log)):
            warnings.warn(notice, WorkbenchWarning, stacklevel=3)

    def _trace_arguments(self, arguments: Sequence[str]) -> list[str]:
        """A trace file can be named only at the start. Nothing is traced or written until a run asks for it."""
        if any(argument.startswith("--trace-file") or "triton,file=" in argument for argument in arguments):
            return []
        if self._installed and "--trace-config" not in self._installed.options:
            return []
        return [f"--trace-config=triton,file={self._home / local_servers.TRACE_FILE}"]

    def _await(self, triton: Triton, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            with contextlib.suppress(WorkbenchError):
                if triton.metadata(timeout=1).get("name") == self._home.name:  # and not another on that port
                    return
            stuck = re.search(r"Failed to preinitialize Python stub: (.*)", self.log)
            if stuck:  # Triton would wait for ever
                raise ModelError(f"a model did not load: {stuck[1]}.")
            if not self.running:
                raise SetupError(f"Triton did not start. The end of its log:\n{self.log[-1500:]}")
            time.sleep(0.02)
        raise DeadlineError(
            f"Triton was not ready in {timeout:g} s; raise timeout=. The end of its log:\n{self.log[-1500:]}"
        )

    @property
    def log(self) -> str:
        """All that the server and its models have printed."""
        with contextlib.suppress(FileNotFoundError):
            text = (self._home / "log").read_text("utf-8", "replace")
            self._last_log = text.replace(str(self._home / "models"), str(self.repository))
        return self._last_log

    @names_misspelt_options
    def cause(self, name: str, since: int = 0) -> str:
        """Why a model did not load, from the log.

        Args:
            name: The model's name.
            since: How many characters at the start of the log to pass over. Default: 0.
        """
        return failures.cause(self.log[since:], name)

    @names_misspelt_options
    def require_source(self, name: str, config: Config | None = None) -> None:
        """Refuse to load a model if this Triton lacks its backend, or would hang since a Python file is missing.

        Args:
            name: The model's name.
            config: What will be loaded in place of its config file. Default: that file.
        """
        proto = None if config is None else copy.copy(config.proto)
        loadable.require_source(self.repository, name, proto, self._backends)

    def has_crashed(self, name: str) -> bool:
        """Whether a process of a model has died. If it held a request, Triton's unload never ends.

        Args:
            name: The model's name.
        """
        return runtime.has_crashed(self._home, name, self._installed is not None)

    @property
    def running(self) -> bool:
        return self._guard_lives() and _EXITED not in self.log

    def _guard_lives(self) -> bool:
        if self._guard is None:
            return False
        if os.getpid() == self._owner:
            return self._guard.poll() is None
        # Only its parent can wait for a process. A guard removes the server's folder as it ends.
        try:
            os.kill(self._guard.pid, 0)
        except OSError:
            return False
        return self._home.exists()

    def stop(self) -> None:
        """End the server. In a forked child this does nothing: the server is its parent's."""
        if os.getpid() != self._owner:
            return
        if self in local_servers.started:
            local_servers.started.remove(self)
        self._last_log = self.log
        if self._guard is not None:
            self._guard.terminate()
            assert self._guard.stdin is not None
            self._guard.stdin.close()
            self._guard.wait()
        shutil.rmtree(self._home, ignore_errors=True)

    def __enter__(self) -> Server:
        self._in_with_block = True
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _view(self) -> tuple[str, Table]:
        facts = [("HTTP", self.http_url), ("gRPC", self.grpc_url), ("models at start", ", ".join(self.models))]
        state = "running" if self.running else "stopped"
        return f"Local Triton, {state}", Table(["repository", self.repository.name], facts)


def _started() -> list[Server]:
    return [server for server in local_servers.started if isinstance(server, Server)]


def _with_absolute_paths(arguments: Sequence[str]) -> list[str]:
    if not arguments:
        return []
    line = _PATH_OPTION.sub(lambda found: f"{found[1]}{Path(found[2]).absolute()}", "\0".join(arguments))
    return line.split("\0")


def _free_ports(wanted: Sequence[int | None]) -> list[int]:
    with contextlib.ExitStack() as stack:
        ports = []
        for port in wanted:
            try:
                listener = stack.enter_context(socket.create_server(("127.0.0.1", port or 0)))
                ports.append(listener.getsockname()[1])
            except (OSError, OverflowError) as error:
                raise SetupError(f"cannot listen on port {port} ({error}). Choose another, or leave it out.") from None
        return ports


@names_misspelt_options
def serve(
    repository: StrPath,
    *,
    models: Sequence[str] | None = None,
    executable: StrPath | None = None,
    http_port: int | None = None,
    grpc_port: int | None = None,
    arguments: Sequence[str] = (),
    timeout: float = 300,
) -> Server:
    """Start a real Triton on loopback, and return once its models are ready.

    Serving a repository again replaces its earlier server on the same ports, unless that one is in a `with` block.

    Args:
        repository: A `Repository`, or its folder.
        models: The names of the models to load at the start. Default: all.
        executable: The name or path of an installed `tritonserver`. Default: the one that the variable
            `WORKBENCH_TRITON` names, or else the workbench's own.
        http_port: The port for HTTP. Default: a free one.
        grpc_port: The port for gRPC. Default: a free one.
        arguments: More options for Triton's command line, such as `["--log-verbose=1"]`. Default: none.
        timeout: Seconds that the start may take. Default: 300.
    """
    positive(timeout=timeout)
    if isinstance(arguments, str):
        raise InputError(f"arguments must be a list of texts, got one text. Write arguments={arguments.split()}.")
    path = local_path(repository).resolve()
    if not executable or sys.platform == "win32":
        runtime.check_platform()
    triton = installed.find(executable)
    with _starting.lock, os_errors("serve", path):
        chosen = loadable.choose(path, models)
        wanted = [http_port, grpc_port, None]
        for earlier in [server for server in _started() if server.repository == path and not server._in_with_block]:
            earlier.stop()
            with contextlib.suppress(SetupError):
                wanted = [port or old for port, old in zip(wanted, _free_ports(earlier.ports), strict=True)]
        server = Server(path, _free_ports(wanted), triton)
        try:
            server._start(chosen, arguments, timeout)
        except BaseException:
            server.stop()
            raise
    return server


@atexit.register
def _stop_all() -> None:
    for server in _started():
        server.stop()
