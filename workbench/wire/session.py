"""What the event loop asks of a protocol. A session turns requests into bytes and bytes into replies, with no I/O."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

from ..tensors import Buffer


class Request(NamedTuple):
    """A request, ready to send any number of times."""

    chunks: Sequence[Buffer]
    repeatable: bool = True  # false where running twice would change the model's state
    path: str = ""  # gRPC's method; an HTTP/1.1 request has its path in `chunks`
    streams: bool = False  # whether it has any number of replies, and then `END`


class Exchange:
    """One request that is in flight."""

    __slots__ = ("answered", "deadline", "refusals", "repeated", "request", "token")

    def __init__(self, request: Request, token: object, deadline: float) -> None:
        self.request = request
        self.token = token
        self.deadline = deadline
        self.answered = False  # whether any part of a reply has come
        self.repeated = False  # whether it was sent again after a dropped connection
        self.refusals = 0  # how often the server has handed it back unprocessed


END = object()  # the last outcome of a stream that ended well
UNPROCESSED = object()  # the server guarantees that it did not look at the request

# The request; its reply, its error or one of the two marks above; and whether nothing more will come for it.
Outcome = tuple[Exchange, object, bool]


class Session(Protocol):
    """The state of one connection."""

    usable: bool  # false once it will take no more requests
    expected: int  # how many bytes are sure to come, where that is known

    @property
    def exchanges(self) -> Collection[Exchange]:
        """The requests that it holds."""

    @property
    def has_room(self) -> bool:
        """Whether it takes another request now."""

    @property
    def closes_gently(self) -> bool:
        """Whether the server should be left to finish its work before the connection is closed."""

    def begin(self, exchange: Exchange) -> bool:
        """Take a request, and say whether to write at once. Else it goes out with the next ones."""

    def cancel(self, exchange: Exchange) -> None:
        """Give up a request. The connection takes no new ones afterwards."""

    def ping(self) -> bool:
        """Ask the server for a sign of life, and say whether that could be done."""

    def outgoing(self) -> Buffer:
        """The next bytes to write, or none."""

    def buffer(self) -> memoryview:
        """Where the next bytes that are read should go."""

    def received(self, count: int) -> list[Outcome]:
        """Take `count` bytes from `buffer()`; 0 is the end of the connection. Raises if the connection has failed."""
