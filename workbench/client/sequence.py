"""`ModelSequence`: requests that share a stateful model's state."""

from __future__ import annotations

import contextlib
import secrets
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any, Protocol

import numpy as np

from .._helpers.display import Shown, View
from ..errors import InputError, NotFoundError, WorkbenchError
from ..tensors import binding
from ..tensors.description import Description
from ..wire.seam import Arrays
from .caller import REQUEST_OPTIONS, Caller
from .result import Result

_CLOSING_SECONDS = 5
_HURRIED_SECONDS = 0.5  # after an interrupt


class _Calls(Protocol):
    """The `Model` that sends the requests."""

    def infer(self, /, *inputs: object, **keywords: Any) -> Result: ...

    def stream(self, /, *inputs: object, **keywords: Any) -> Iterator[Result]: ...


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

    def __init__(self, caller: Caller, model: _Calls, id: int | str | None = None) -> None:
        try:
            caller.require_triton("a sequence", declared=caller.signature.stateful)
        except InputError as error:
            raise error.about(f"model {caller.name!r}") from None
        self._caller = caller
        self._model = model
        self.id = sequence_id(caller.description) if id is None else id
        if not self.id:
            raise InputError(f"model {caller.name!r}: a sequence id must not be 0 or empty.")
        self._last: Arrays | None = None  # the inputs of the last request that may have reached the server
        self._ended = False
        self._replies: _Replies | None = None

    def infer(self, /, *inputs: object, end: bool = False, **keywords: object) -> Result:
        """Send the next request, and return its reply.

        Args:
            *inputs: The inputs in order, or one dict of them.
            end: Whether this is the last request. Default False.
            **keywords: Inputs by name, and the options of `Model.infer`: `outputs`, `timeout` (seconds), `request_id`,
                `parameters`, `priority` and `top_k`.
        """
        arrays, options = self._next(inputs, end, keywords)
        with self._sending(arrays, end):
            return self._model.infer(arrays, **options)

    def stream(self, /, *inputs: object, end: bool = False, **keywords: object) -> Iterator[Result]:
        """Send the next request to a decoupled model, and yield its replies.

        The next request, or the end of the block, waits until this one has ended. Unread replies are kept.

        Args:
            *inputs: The inputs in order, or one dict of them.
            end: Whether this is the last request. Default False.
            **keywords: Inputs by name, and the options of `Model.stream`: `outputs`, `timeout` (seconds),
                `request_id`, `parameters`, `priority` and `top_k`.
        """
        arrays, options = self._next(inputs, end, keywords)
        stream = self._model.stream(arrays, **options)

        def replies() -> Generator[Result, None, None]:
            with self._sending(arrays, end):
                yield from stream

        self._replies = _Replies(replies())
        return self._replies

    def _next(self, inputs: tuple[object, ...], end: bool, keywords: dict[str, Any]) -> tuple[Arrays, dict[str, Any]]:
        """The arrays and the options of the next request."""
        if self._replies is not None:
            self._replies.finish()
        signature = self._caller.signature
        try:
            if self._ended:
                raise InputError("the sequence has ended. Start another with model.sequence().")
            if "end" in signature.datatypes and not inputs:
                raise InputError("'end' is an input and an option. Put the inputs in one dict.")
            named, options = binding.split_keywords(signature.datatypes, bool(inputs), keywords, REQUEST_OPTIONS)
            arrays, _ = signature.for_values(inputs).fit(inputs, named)
        except WorkbenchError as error:
            raise error.about(f"model {self._caller.name!r}") from None
        flags = self._flags(start=self._last is None, end=end)
        options["parameters"] = dict(options.get("parameters") or {}) | flags
        return arrays, options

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
        timeout = min(self._caller.endpoint.timeout, seconds)
        flags = self._flags(start, end=True)
        with contextlib.suppress(WorkbenchError):  # then the server's idle limit ends it
            if self._caller.signature.decoupled:
                list(self._model.stream(zeros, parameters=flags, timeout=timeout))
            else:
                self._model.infer(zeros, parameters=flags, timeout=timeout)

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

    def _view(self) -> View:
        return (f"Sequence {self.id} of {self._caller.name}, {'ended' if self._ended else 'open'}",)


def sequence_id(description: Description) -> int | str:
    """A random id that fits the model's control tensor."""
    if description.sequence_id_type == "TYPE_STRING":
        return secrets.token_hex(8)
    return 1 + secrets.randbits(30 if description.sequence_id_type in ("TYPE_INT32", "TYPE_UINT32") else 52)
