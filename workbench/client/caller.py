"""`Caller`: one endpoint with its signature. Every request of `infer`, `map`, `stream` and `bench` passes here."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import InputError, WorkbenchError, positive
from ..tensors.description import Description
from ..wire.seam import Arrays, Call, Endpoint, Reply, all_replies, only_reply
from .batch import Batch
from .rows import Rows

Names = str | Sequence[str] | None

REQUEST_OPTIONS = ("outputs", "request_id", "parameters", "priority", "top_k", "timeout")


class Caller:
    def __init__(self, endpoint: Endpoint[Any]) -> None:
        self.endpoint = endpoint
        self.name = endpoint.name
        self.check_outputs = True
        self.plain = Call(endpoint.name, endpoint.version)  # the call with no options
        self._ordered: bool | None = None  # what is known of the inputs' order, beyond what the endpoint says
        self.description = Description({})
        self.signature = self.description.signature
        self.refresh()

    def refresh(self) -> bool:
        """Ask the endpoint for its description again, and say whether that has changed."""
        description = self.endpoint.describe()
        fallback = description.fallback
        if description.config == self.description.config and bool(fallback) == bool(self.description.fallback):
            return False
        signature = description.signature
        old_names = self.signature.inputs.names
        new_names = signature.inputs.names
        if any(old != new and old in new_names for old, new in zip(old_names, new_names, strict=False)):
            self._ordered = False  # an input has moved, and the user may mean either order
        if self._ordered is not None:
            signature.ordered = self._ordered
        as_json = fallback is not None and not fallback.binary
        self.plain = self.plain._replace(all_outputs=tuple(signature.outputs.names), as_json=as_json)
        self.signature = signature
        self.description = description
        return True

    def was_reloaded(self) -> bool:
        """Whether a failure may be due to a reload with another config."""
        with contextlib.suppress(WorkbenchError):
            return self.refresh()
        return False

    def trust_order(self) -> None:
        """Note that the server lists the inputs as their author did."""
        self._ordered = self.signature.ordered = True

    def timeout(self, seconds: float | None) -> float:
        positive(timeout=seconds)
        return self.endpoint.timeout if seconds is None else seconds

    def call(self, options: Mapping[str, Any], streams: bool = False) -> Call:
        """The part of a request that is not its tensors, from a user's options."""
        top_k = options.get("top_k")
        priority = options.get("priority")
        positive(whole=True, top_k=top_k, priority=priority or None)
        given = options.get("parameters") or {}
        if not isinstance(given, Mapping):
            raise InputError(f"parameters= takes a dict, got {type(given).__name__}.")
        parameters = {str(key): _parameter(key, value) for key, value in given.items()}
        if top_k:
            self.require_triton("top_k", " Use np.argsort on the output.")
        if streams:
            self.require_triton("a stream", declared=self.signature.decoupled)
        if priority:
            self.require_triton("priority")
            parameters["priority"] = int(priority)
        outputs = options.get("outputs") or (self.signature.outputs.names if top_k else None)
        return self.plain._replace(
            outputs=self.signature.choose(outputs),
            id=str(options.get("request_id", "")),
            parameters=json.dumps(parameters) if parameters else "{}",
            top_k=int(top_k or 0),
            repeatable=not parameters.get("sequence_id"),
            streams=streams,
            signature=self.signature if streams else None,
        )

    def require_triton(self, what: str, advice: str = "", declared: bool = False) -> None:
        """Refuse what another KServe v2 server would ignore. `declared` is evidence from the user's own config."""
        fallback = self.description.fallback
        if fallback is None or fallback.triton or (fallback.triton is None and declared):
            return
        state = "does not say that it is" if fallback.triton is None else "is not"
        raise InputError(f"{what} needs a Triton extension, and {self.endpoint.url} {state} a Triton.{advice}")

    def require_fitting(self, call: Call) -> None:
        """Refuse a call of a kind that the model does not take, and name the kind that it does."""
        signature = self.signature
        lacks_sequence = signature.stateful and call.repeatable
        if not lacks_sequence and (call.streams or not signature.decoupled):
            return
        if not signature.stateful:
            raise InputError("it is decoupled, so it gives any number of replies. Use: for result in model.stream(...)")
        if signature.decoupled:
            raise InputError("it is stateful and decoupled. Use: with model.sequence() as seq: seq.stream(...)")
        raise InputError("it is stateful. Use: with model.sequence() as seq: seq.infer(...)")

    def prepare_batch(self, call: Call, rows: Rows, batch: Batch) -> object:
        return self.endpoint.prepare(call, rows.request_arrays(batch), rows.signature.datatypes)

    def send(self, request: object, timeout: float) -> object:
        """The undecoded reply to one plain request."""
        return only_reply(self.endpoint.dispatcher(timeout, True), request)

    def stream(self, request: object, timeout: float) -> Generator[object, None, None]:
        """The undecoded replies to one request that streams. It is sent when the first is asked for."""
        yield from all_replies(self.endpoint.dispatcher(timeout, True), request)

    def decode(self, raw: object, call: Call, rows: int | None) -> Reply:
        """A reply, held to the config and in its order. It makes no call, so it is safe inside a load test."""
        reply = self.endpoint.decode(raw, call)
        outputs = reply.outputs
        if self.check_outputs and not call.top_k and (outputs or not call.streams or not self.description.fallback):
            self.signature.check(outputs, call.outputs, rows)
        wanted = call.outputs or self.plain.all_outputs
        if len(outputs) < 2 or tuple(outputs) == wanted:
            return reply
        ordered: Arrays = {name: outputs[name] for name in wanted if name in outputs}
        return reply._replace(outputs=ordered if call.outputs else ordered | outputs)


def _parameter(key: object, value: object) -> bool | int | float | str:
    plain = value.item() if isinstance(value, np.generic) else value
    if isinstance(plain, bool | str) or (isinstance(plain, int | float) and -(2**63) <= plain < 2**64):
        return plain
    raise InputError(f"parameter {key!r} must be text, a bool or a 64-bit number, got {value!r:.40}.")
