"""The seam: all that `infer`, `map`, `stream` and `bench` know of where a model runs.

request = endpoint.prepare(call, arrays, datatypes)     # no I/O; it can be sent any number of times
dispatcher = endpoint.dispatcher(timeout)
dispatcher.start(request, token)
for event in dispatcher.wait(seconds):
    reply = endpoint.decode(event.reply, call)          # no I/O
"""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from ..errors import InputError, WorkbenchError
from ..tensors.description import Description
from ..tensors.signature import Signature
from .address import Address
from .management import IndexEntry, Management

Arrays = dict[str, np.ndarray]
Parameters = Mapping[str, bool | int | float | str | bytes]  # of a request or a reply
Prepared = TypeVar("Prepared")  # each kind of endpoint has its own form of a request
Started = TypeVar("Started", contravariant=True)

LONGEST_WAIT = 0.2  # seconds; an interrupt that was delivered to another thread is noticed only between waits


class Call(NamedTuple):
    """All of a request but its tensors. It is hashable, so an endpoint can keep the header that it makes."""

    model: str
    version: str = ""
    outputs: tuple[str, ...] = ()  # none means all
    id: str = ""
    parameters: str = "{}"  # as JSON
    top_k: int = 0
    repeatable: bool = True  # false where running twice would change the model's state
    streams: bool = False  # whether it may have any number of replies
    all_outputs: tuple[str, ...] = ()  # those in the model's config
    placed: tuple[tuple[str, str, str, int, int], ...] = ()  # side, tensor, shared-memory region, offset, size
    as_json: bool = False  # whether the server lacks HTTP's binary tensors
    signature: Signature | None = None  # of a call that streams, since its replies over HTTP state no types


class Reply(NamedTuple):
    outputs: Arrays
    id: str = ""
    version: str = ""
    parameters: Parameters = {}  # noqa: RUF012  (nobody changes it)


class Event(NamedTuple):
    """Something that happened to a request. Each request has exactly one last event.

    A plain request has only that one. A stream has one for each reply, and then a last one with no reply.
    """

    token: Any  # as given to `start`
    time: float  # by `time.perf_counter`
    reply: Any  # for `Endpoint.decode`, or None
    error: WorkbenchError | None = None  # an error is always last
    last: bool = True


class Dispatcher(Protocol[Started]):
    """Keeps requests in flight for one thread."""

    pending: int  # how many requests have been started, and have not had their last event

    def start(self, request: Started, token: object) -> None:
        """Send a request without waiting. Whatever goes wrong with it comes as an event."""

    def wait(self, seconds: float) -> list[Event]:
        """What has happened, waiting at most `seconds` for something to. It may return early with nothing."""

    def close(self) -> None:
        """Give up what is still in flight."""


class Endpoint(Protocol[Prepared]):
    """One model, anywhere. It can be shared by threads, and pickled."""

    name: str
    version: str  # "" for the latest
    url: str
    timeout: float  # seconds, for a call that gives none
    remote: bool  # whether the model runs outside this process and its workers
    in_flight: int  # how many requests `map` keeps going
    batch_rows: int | None  # the best batch size, where that is not the model's limit
    management: Management | None  # the model's server, if it speaks KServe v2

    def describe(self) -> Description:
        """The model as it is now."""

    def prepare(self, call: Call, arrays: Arrays, datatypes: Mapping[str, str]) -> Prepared:
        """Encode a request. The arrays have been fitted to the signature already."""

    def dispatcher(self, timeout: float, single: bool = False) -> Dispatcher[Prepared]:
        """`timeout` is for each request. With `single` it gets one request, which may run in the caller's thread."""

    def decode(self, reply: Any, call: Call) -> Reply:
        """The writable arrays of an event's reply. A stream's reply may hold none, or raise the model's error."""

    def close(self) -> None:
        """Let go of connections, processes and memory."""


class Service(Protocol):
    """A server of any kind, as a `Client` sees it."""

    address: Address
    management: Management | None

    def endpoint(self, name: str, version: str = "") -> Endpoint[Any]: ...

    def metadata(self, timeout: float | None = None) -> dict[str, Any]: ...

    def live(self) -> bool: ...

    def ready(self, model: str | None = None) -> bool: ...

    def index(self, timeout: float | None = None) -> list[IndexEntry]:
        """Every version of every model that it knows, ready or not."""

    def close(self) -> None: ...


def only_reply(dispatcher: Dispatcher[Prepared], request: Prepared) -> Any:
    """Send one plain request, wait for its reply, and close the dispatcher."""
    try:
        dispatcher.start(request, None)
        events = dispatcher.wait(LONGEST_WAIT)
        while not events:
            events = dispatcher.wait(LONGEST_WAIT)
    finally:
        dispatcher.close()
    event = events[0]
    if event.error is not None:
        raise event.error
    return event.reply


def all_replies(dispatcher: Dispatcher[Prepared], request: Prepared) -> Generator[Any, None, None]:
    """Send one request that streams, yield its replies, and close the dispatcher."""
    with contextlib.closing(dispatcher):
        dispatcher.start(request, None)
        while dispatcher.pending:
            for event in dispatcher.wait(LONGEST_WAIT):
                if event.error is not None:
                    raise event.error
                if event.reply is not None:
                    yield event.reply


def refuse_top_k(call: Call, where: str) -> None:
    if call.top_k:
        raise InputError(f"top_k needs a Triton server, and {where} is none. Use np.argsort on the output.")
