"""What a Dask client and a `concurrent.futures` pool have in common."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from typing import Any

from .errors import InputError, UnavailableError, WorkbenchError


def workers(executor: Any) -> list[str | None]:
    """One entry for each worker: its Dask address, or None in a pool."""
    if hasattr(executor, "nthreads"):
        found = list(executor.nthreads())
    elif hasattr(executor, "_max_workers"):  # the standard pools have no public way to tell
        found = [None] * executor._max_workers
    else:
        raise InputError(f"executor= takes a Dask distributed Client or a process pool, got {type(executor).__name__}.")
    if not found:
        raise UnavailableError("the Dask cluster has no workers. Call client.wait_for_workers(n) first.")
    return found


def submit(executor: Any, function: Callable[..., Any], *arguments: Any, worker: str | None = None) -> Any:
    options: dict[str, Any] = {"pure": False} if hasattr(executor, "nthreads") else {}
    options |= {"workers": [worker], "allow_other_workers": True} if worker else {}
    try:
        return executor.submit(function, *arguments, **options)
    except RuntimeError as error:
        raise UnavailableError(f"the executor takes no work: {error}") from error


def finished(futures: Collection[Any], seconds: float) -> list[Any]:
    """The futures that are done, waiting at most `seconds` for the first."""
    deadline = time.monotonic() + seconds
    while not (done := [future for future in futures if future.done()]) and time.monotonic() < deadline:
        time.sleep(0.005)
    return done


def outcome(future: Any) -> Any:
    """A finished future's value, or its failure as one of our errors."""
    try:
        return future.result()
    except WorkbenchError as error:
        return error
    except Exception as error:
        return UnavailableError(f"a worker was lost ({type(error).__name__}: {error}).")
