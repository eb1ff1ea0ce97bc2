"""Runs one server and clears up after it, even if its owner is killed. A script: it imports nothing of ours.

python guard.py OWNER_PID HOME HTTP_PORT COMMAND...
"""

import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

_TEARDOWN_SECONDS = 5  # for each instance


def _openmp_files(session: int) -> Iterator[Path]:
    """OpenMP keeps a file for each process that uses it, which stays if that process is killed."""
    for file in Path("/dev/shm").glob("__KMP_REGISTERED_LIB_*"):
        with contextlib.suppress(OSError, ValueError):
            if os.getsid(int(file.name.split("_")[5])) == session:
                yield file


def _dead_workers_files(home: Path) -> Iterator[Path]:
    """The same, of the workers that were killed along with their stubs."""
    for record in home.glob("workers/*"):
        if not Path("/proc", record.name, "exe").exists():  # a zombie has none
            yield from Path("/dev/shm").glob(f"__KMP_REGISTERED_LIB_{record.name}_*")


def _python_instances(session: int) -> int:
    """How many processes of Python models the server has. The local backends, which need no teardown, do not count."""
    count = 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getsid(int(process.name)) == session:
                arguments = (process / "cmdline").read_bytes().split(b"\0")
                if arguments[0].endswith(b"triton_python_backend_stub") and b"DEFAULT" in arguments[9:]:
                    count += 1
    return count


def _unload_all(name: str, port: int) -> bool:
    """Ask the server called `name` to unload its models. Returns whether it agreed."""
    import http.client  # only now, so that the server starts sooner
    from urllib.parse import quote

    def call(method: str, path: str) -> bytes:
        connection.request(method, path)
        response = connection.getresponse()
        body = response.read()
        if response.status != 200:
            raise http.client.HTTPException(body)
        return body

    try:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=2)) as connection:
            if json.loads(call("GET", "/v2")).get("name") != name:
                return False
            index = json.loads(call("POST", "/v2/repository/index"))
            for model in {entry["name"] for entry in index if entry.get("state") == "READY"}:
                call("POST", f"/v2/repository/models/{quote(model)}/unload")
    except (OSError, ValueError, http.client.HTTPException):
        return False
    return True


def _tear_down(session: int, name: str, port: int) -> None:
    """Unload the Python models, and wait for as long as their instances keep ending.

    SIGTERM is not enough. Triton spends its exit timeout on idle connections first, and it then needs a second for
    each instance before it calls that instance's `finalize`.
    """
    left = _python_instances(session)
    if not left or not _unload_all(name, port):
        return
    deadline = time.monotonic() + _TEARDOWN_SECONDS
    while left and time.monotonic() < deadline:
        time.sleep(0.05)
        still_left = _python_instances(session)
        if still_left < left:
            left = still_left
            deadline = time.monotonic() + _TEARDOWN_SECONDS


def _kill_group(session: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(session, signal.SIGKILL)


def main(owner: int, home: Path, port: int, command: list[str]) -> None:
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    leftovers: list[Path] = []
    try:
        # Our input ends when the owner dies, unless its forks hold the pipe too; so look at the parent as well.
        while os.getppid() == owner and not select.select([sys.stdin], [], [], 0.05)[0]:
            if server.returncode is None and server.poll() is not None:
                print(f"\nworkbench: the server exited with status {server.returncode}", flush=True)
                leftovers += _openmp_files(server.pid)
                _kill_group(server.pid)  # its Python models hold its connections, so clients would go on waiting
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        leftovers += _openmp_files(server.pid)
        _tear_down(server.pid, home.name, port)
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(2.5)
        _kill_group(server.pid)
        server.wait()
        for region in (*leftovers, *_dead_workers_files(home), *Path("/dev/shm").glob(f"{home.name}*")):
            region.unlink(missing_ok=True)
        shutil.rmtree(home, ignore_errors=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
