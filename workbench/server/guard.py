"""Runs one server and clears up after it, even if its owner is killed. A script: it imports nothing of ours.

python guard.py OWNER_PID HOME COMMAND...
"""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path


def _openmp_files(session: int) -> Iterator[Path]:
    """OpenMP keeps a file for each process that uses it, which stays if that process is killed."""
    for file in Path("/dev/shm").glob("__KMP_REGISTERED_LIB_*"):
        with contextlib.suppress(OSError, ValueError):
            if os.getsid(int(file.name.split("_")[5])) == session:
                yield file


def main(owner: int, home: Path, command: list[str]) -> None:
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        # Our input ends when the owner dies, unless its forks hold the pipe too; so look at the parent as well.
        while os.getppid() == owner and not select.select([sys.stdin], [], [], 0.05)[0]:
            if server.returncode is None and server.poll() is not None:
                print(f"\nworkbench: the server exited with status {server.returncode}", flush=True)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        leftovers = list(_openmp_files(server.pid))
        server.terminate()  # lets models run their tear-down
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(2.5)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
        for region in (*leftovers, *Path("/dev/shm").glob(f"{home.name}*")):
            region.unlink(missing_ok=True)
        shutil.rmtree(home, ignore_errors=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
