"""A server's refusal as one of our errors. This is the only place that reads the words of Triton's messages."""

from __future__ import annotations

import json
import re

from ..errors import (
    ConnectError,
    DeadlineError,
    LoadFailed,
    ModelCrashed,
    ModelError,
    NotFoundError,
    PollFailed,
    RegionError,
    UnavailableError,
    WorkbenchError,
)
from .address import Address
from .http1 import Response
from .server_events import EventReader

_HINTS = {
    "Stub process": "The model's process has died; load the model again with client.load(name).",
    "if polling is enabled": "Start the server with --model-control-mode=explicit.",
    "failed to poll from model repository": "The cause is in the server's log; wb.lint finds most causes offline.",
    "must specify the START flag": "The sequence may have sat idle for longer than max_sequence_idle_microseconds.",
    "Unable to open shared memory": "Shared memory needs a server on this machine (in Docker: --ipc=host).",
    "allow-client-shm": "Or connect without shared_memory=True.",
    "exceeds the maximum allowed": "For large requests and uploads, connect over gRPC.",
    "decoupled transaction policy": "Use model.stream(...). bench needs its config: client.model(name, config=...).",
}
_RETRYABLE_HTTP = (408, 429, 502, 503, 504)
_ABSENT_HTTP = (404, 405, 501)

# gRPC's status codes
CANCELLED, DEADLINE_EXCEEDED, NOT_FOUND, PERMISSION_DENIED = 1, 4, 5, 7
UNIMPLEMENTED, UNAVAILABLE, UNAUTHENTICATED = 12, 14, 16
# What gRPC's own libraries say of a method that is not there, unless they say nothing.
_NO_METHOD = re.compile(r"method not (found|implemented)|unknown (service|method)", re.IGNORECASE)
# What other KServe v2 servers say of a model that is not there, with the status "not found".
_NO_MODEL = re.compile(r"Model .*(not found|does not exist)")
_RESTRICTED = re.compile(r"This (API|protocol) is restricted, expecting header '([^']*)'")


class Withheld(ConnectError):
    """The server, or a gateway before it, lacks this call or denies it. It may answer others."""


class Restricted(Withheld):
    """Triton keeps this call for holders of a header."""


def from_message(message: str, retryable: bool = False) -> WorkbenchError:
    """The error for a message from Triton itself."""
    restricted = _RESTRICTED.match(message)
    if restricted:
        return Restricted(f"the server restricts this call. Connect with headers={{{restricted[2]!r}: ...}}.")
    hints = [hint for sign, hint in _HINTS.items() if sign in message]
    text = " ".join([message.strip().rstrip(".") + ".", *hints])
    if re.match(r"Request for unknown model|requested model( version)? .*not available", message):
        return NotFoundError(text)
    if "failed to poll from model repository" in message:
        return PollFailed(text)
    failed = re.findall(r"version (\d+) is at UNAVAILABLE", message)
    if failed:
        error = LoadFailed(text)
        error.versions = tuple(sorted(set(map(int, failed))))
        return error
    if "Stub process" in message:
        return ModelCrashed(text)
    if re.search("shared.memory", message, re.IGNORECASE):
        return RegionError(text)
    return UnavailableError(text) if retryable else ModelError(text)


def page(address: Address, response: Response) -> str:
    """The status and the first words of a page that is not Triton's."""
    text = address.redact(bytes(response.body[:8192]).decode(errors="replace"))
    words = " ".join(re.sub(r"<[^<>]*>", " ", text).split())
    return f"HTTP {response.status} ({words[:200] or 'no text'})."


def from_response(address: Address, response: Response) -> WorkbenchError:
    """The error for an HTTP reply that is not the answer, from Triton or from a proxy."""
    status = response.status
    message = address.redact(_stated_error(bytes(response.body)))
    if status in (401, 403) and not _RESTRICTED.match(message):
        return Withheld(f"{address.url} denies access: {page(address, response)} Check token= or headers=.")
    if not message:
        return _from_page(address, response)
    if status == 404 and _NO_MODEL.match(message):
        return NotFoundError(message.rstrip(".") + ".")
    if message == "Not Found":
        message += " (check the URL's base path)"
    return from_message(message, status in _RETRYABLE_HTTP)


def _stated_error(body: bytes) -> str:
    """The message in a server's JSON, or "". A stream that fails at once has that as its first event."""
    events = EventReader().feed(body) if body.startswith(b"data:") else []
    try:
        return str(json.loads(events[0] if events else body)["error"])
    except (ValueError, LookupError, TypeError):
        return ""


def _from_page(address: Address, response: Response) -> WorkbenchError:
    message = f"{address.url} answered {page(address, response)}"
    moved = response.headers.get(b"location", b"").decode(errors="replace").partition("?")[0]
    if moved:
        message += f" It points to {address.redact(moved)}."
    elif response.status == 404:
        message += " Check the base path." if address.scheme.startswith("http") else " Check the port and the scheme."
    elif response.status == 413:
        message += " The request is larger than a proxy allows. Raise its limit, or connect over gRPC."
    if response.status in _RETRYABLE_HTTP:
        return UnavailableError(message)
    if response.status in _ABSENT_HTTP:
        return Withheld(message)
    return ModelError(message) if response.status in (413, 422, 500) else ConnectError(message)


def from_status(address: Address, code: int, message: str) -> WorkbenchError:
    """The error for a gRPC status other than OK."""
    url = address.url
    message = address.redact(message)
    if code == DEADLINE_EXCEEDED:
        return DeadlineError(f"{url} gave up waiting for the answer ({message or 'no reason given'}).")
    if code in (UNAUTHENTICATED, PERMISSION_DENIED):
        return Withheld(f"{url} denies access: {message}. Check token= or headers=.")
    if code == UNIMPLEMENTED and (not message or _NO_METHOD.search(message)):
        reason = message or "UNIMPLEMENTED"
        return Withheld(f"{url} does not offer this call ({reason}). Check the port and the scheme.")
    if (code == NOT_FOUND and _NO_MODEL.match(message)) or "mlserver.errors.ModelNotFound" in message:
        return NotFoundError(message.rstrip(".") + ".")
    if code == CANCELLED and address.scheme != "mindspore":  # which reports every failure so
        return UnavailableError(f"{url} cancelled the request ({message or 'no reason given'}).")
    name = "CANCELLED" if code == CANCELLED else f"gRPC status {code}"
    message = message or f"the server failed the request ({name}) and gave no reason"
    return from_message(message, retryable=code == UNAVAILABLE)
