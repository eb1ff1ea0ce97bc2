"""`ModelSequence`: requests that share a stateful model's state."""

from __future__ import annotations

import contextlib
import secrets
from collections import deque
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from .display import Shown
from .errors import InputError, NotFoundError, WorkbenchError
from .result import Result
from .transports.base import Arrays

if TYPE_CHECKING:
    from .model import Model

_CLOSING_SECONDS = 5
_HURRIED_SECONDS = 0.5  # after an interrupt


class _Replies(Iterator[Result]):
    """A stream that can be run to its end early. What its reader has not yet seen is kept."""

    def __init__(self, stream: Generator[Result, None, None]) -> None:
        self.stream = stream
        self._kept: deque[Result] = deque()

    def __next__(self) -> Result:
        return self._kept.popleft() if self._kept else next(self.stream)

    def finish(self) -> None:
        self._kept.extend(self.stream)


class ModelSequence(Shown):
    """Requests under one sequence id. None is ever sent twice.

    Triton ends a sequence only with a request. If none had `end=True`, leaving the block sends one of zeros, whose
    answer is dropped, so that the model's slot is free at once.
    """

    def __init__(self, model: Model, id: int | str | None = None) -> None:
        self.model, self.id = model, sequence_id(model) if id is None else id
        if not self.id:
            raise InputError(f"model {model.name!r}: a sequence id must not be 0 or empty.")
        self._last: Arrays | None = None  # the inputs of the last request that may have reached the server
        self._ended = False
        self._replies: _Replies | None = None

    def infer(self, /, *inputs: Any, end: bool = False, **keywords: Any) -> Result:
        """Send the next request, and return its reply. `end=True` marks the last; the rest is as in `Model.infer`."""
        arrays, options = self._next(inputs, end, keywords)
        with self._sending(arrays, end):
            return self.model.infer(arrays, **options)

    def stream(self, /, *inputs: Any, end: bool = False, **keywords: Any) -> Iterator[Result]:
        """Send the next request to a decoupled model, and yield its replies. The arguments are those of `infer`.

        The next request, or the end of the block, waits until this one has ended. Unread replies are kept.
        """
        arrays, options = self._next(inputs, end, keywords)
        stream = self.model.stream(arrays, **options)

        def replies() -> Generator[Result, None, None]:
            with self._sending(arrays, end):
                yield from stream

        self._replies = _Replies(replies())
        return self._replies

    def _next(self, inputs: tuple[Any, ...], end: bool, keywords: dict[str, Any]) -> tuple[Arrays, dict[str, Any]]:
        """The arrays and the options of the next request."""
        if self._replies is not None:
            self._replies.finish()
        if self._ended:
            raise InputError(f"model {self.model.name!r}: the sequence has ended. Start another with model.sequence().")
        if "end" in self.model.signature.datatypes and not inputs:
            raise InputError(f"model {self.model.name!r}: 'end' is an input and an option. Put the inputs in one dict.")
        arrays, options = self.model._arguments(inputs, keywords)
        flags = self._flags(start=self._last is None, end=end)
        return arrays, options | {"parameters": {**(options.get("parameters") or {}), **flags}}

    def _flags(self, start: bool, end: bool) -> dict[str, Any]:
        return {"sequence_id": self.id, "sequence_start": start, "sequence_end": bool(end)}

    @contextlib.contextmanager
    def _sending(self, arrays: Arrays, end: bool) -> Iterator[None]:
        """Around one request. It counts as sent from the start, since an interrupt can come at any moment."""
        before = self._last
        try:
            self._last = arrays
            yield
            self._ended = bool(end)
        except (InputError, NotFoundError):  # it did not run
            self._last = before
            raise
        except WorkbenchError:
            self._ended = bool(end)
            raise
        except KeyboardInterrupt:
            if before is None:  # there is no state yet, so free the slot and let the sequence begin again
                self._close(_HURRIED_SECONDS, start=True)
                self._last = None
            raise

    def _close(self, seconds: float, start: bool = False) -> None:
        """Send the closing request. With `start` it works whether or not the server has seen the sequence."""
        if self._last is None:
            return
        zeros = {name: np.full_like(array, b"" if array.dtype == object else 0) for name, array in self._last.items()}
        timeout, flags = min(self.model.transport.timeout, seconds), self._flags(start, end=True)
        with contextlib.suppress(WorkbenchError):  # then the server's idle limit ends it
            if self.model.signature.decoupled:
                list(self.model.stream(zeros, parameters=flags, timeout=timeout))
            else:
                self.model.infer(zeros, parameters=flags, timeout=timeout)

    def __enter__(self) -> ModelSequence:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        seconds = _HURRIED_SECONDS
        try:
            if self._replies is not None and kind is None:
                self._replies.finish()
            elif self._replies is not None:
                self._replies.stream.close()
            if kind is None or issubclass(kind, Exception):
                seconds = _CLOSING_SECONDS
        finally:
            if not self._ended:
                self._ended = True
                self._close(seconds)

    def _view(self) -> tuple[Any, ...]:
        return (f"Sequence {self.id} of {self.model.name}, {'ended' if self._ended else 'open'}",)


def sequence_id(model: Model) -> int | str:
    """A random id that fits the model's control tensor."""
    entries = model.signature.config.get("sequence_batching", {}).get("control_input", ())
    kinds = {c.get("data_type") for entry in entries for c in entry.get("control", ()) if "CORRID" in c.get("kind", "")}
    if "TYPE_STRING" in kinds:
        return secrets.token_hex(8)
    return 1 + secrets.randbits(30 if kinds & {"TYPE_INT32", "TYPE_UINT32"} else 52)
