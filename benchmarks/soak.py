"""A million requests: memory, threads and file descriptors."""

import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil

import workbench as wb

from .common import IDENTITY, Rows, add_python, alone, scratch


def watched(work: Callable[[], Any]) -> tuple[Any, np.ndarray]:
    """The work's result, and samples of this process's megabytes, threads and descriptors while it ran."""
    process, samples, done = psutil.Process(), [], threading.Event()

    def watch() -> None:
        while not done.is_set():
            samples.append((process.memory_info().rss / 1e6, process.num_threads(), process.num_fds()))
            time.sleep(0.02)

    (watcher := threading.Thread(target=watch)).start()
    result = work()
    done.set()
    watcher.join()
    return result, np.array(samples)


def rows() -> Rows:
    with scratch() as folder:
        add_python(folder, "tiny", IDENTITY, [4], max_batch_size=64)
        with wb.serve(folder / "models") as server:
            for protocol in ("http", "grpc"):
                with wb.connect(getattr(server, f"{protocol}_url")) as client:
                    run = yield from _soak(protocol, client["tiny"])
        path = folder / "run.parquet"
        yield alone("`Run.save`, a million requests", lambda: run.save(path, overwrite=True), rounds=3)
        yield alone("`Run.read`, a million requests", lambda: wb.Run.read(path), rounds=3)
        yield alone(
            "`Run.plot`, a million requests",
            lambda: wb.plot.save(run.plot(), folder / "run.png", overwrite=True),
            rounds=3,
        )


def _soak(protocol: str, model: wb.Model) -> Any:
    wb.bench(model, concurrency=32, requests=10_000)

    def work() -> wb.Run:
        run = wb.bench(model, concurrency=32, requests=1_000_000)
        repr(run)
        return run

    run, samples = watched(work)
    assert (len(run), run.errors) == (1_000_000, 0)
    yield (
        f"Peak memory that a run of a million requests adds, {protocol}",
        f"{np.ptp(samples[:, 0]):.0f} MB",
        "",
        "",
        "under 100 MB",
    )
    early, late = (np.median(samples[len(samples) * part // 10 :][:100], axis=0) for part in (1, 8))
    yield (
        f"Threads and descriptors, early and late in it, {protocol}",
        f"{early[1]:.0f}, {late[1]:.0f}; {early[2]:.0f}, {late[2]:.0f}",
        "",
        "",
        "flat",
    )
    return run
