"""`Tasks`: work handed out to a Dask client or a `concurrent.futures` pool, and collected in the calling thread."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ..errors import InputError, UnavailableError, WorkbenchError

Value = TypeVar("Value")


class Tasks(Generic[Value]):
    """Calls of one function on an executor's workers. Closing it gives up those that have not ended."""

    def __init__(self, executor: Any, function: Callable[..., Value]) -> None:
        self._executor = executor
        self._function = function
        self._is_dask = hasattr(executor, "nthreads")
        self._futures: dict[int, Any] = {}
        self._submitted = 0
        self.workers = self._find_workers()

    def _find_workers(self) -> list[str | None]:
        """One entry for each worker: its Dask address, or None in a pool."""
        if self._is_dask:
            found = list(self._executor.nthreads())
        elif hasattr(self._executor, "_max_workers"):  # the standard pools have no public way to tell
            found = [None] * self._executor._max_workers
        else:
            kind = type(self._executor).__name__
            raise InputError(f"executor= takes a Dask Client or a concurrent.futures.ProcessPoolExecutor, got {kind}.")
        if not found:
            raise UnavailableError("the Dask cluster has no workers. Call client.wait_for_workers(n) first.")
        return found

    @property
    def pending(self) -> int:
        return len(self._futures)

    def submit(self, *arguments: object, worker: str | None = None) -> int:
        """Start a call, on `worker` if it can be had, and return the call's number."""
        options: dict[str, object] = {"pure": False} if self._is_dask else {}
        if worker:
            options |= {"workers": [worker], "allow_other_workers": True}
        try:
            future = self._executor.submit(self._function, *arguments, **options)
        except RuntimeError as error:
            raise UnavailableError(f"the executor takes no work: {error}") from error
        number = self._submitted
        self._futures[number] = future
        self._submitted += 1
        return number

    def wait(self, seconds: float) -> dict[int, Value | WorkbenchError]:
        """The outcomes of the calls that have ended, by number, waiting at most `seconds` for the first."""
        deadline = time.monotonic() + seconds
        while True:
            done = [number for number, future in self._futures.items() if future.done()]
            if done or time.monotonic() >= deadline:
                return {number: self._outcome(self._futures.pop(number)) for number in done}
            time.sleep(0.005)

    def _outcome(self, future: Any) -> Value | WorkbenchError:
        try:
            value: Value = future.result()
        except WorkbenchError as error:
            return error
        except Exception as error:
            return UnavailableError(f"a worker was lost ({type(error).__name__}: {error}).")
        return value

    def close(self) -> None:
        while self._futures:
            self._futures.popitem()[1].cancel()
