"""Telling one server from several behind a load balancer, where a load or an unload would reach only one of them."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import tensors
from ..errors import InputError, WorkbenchError
from ..model import Model
from ..transports.base import Transport

_CONNECTIONS = 8
_SECONDS = 5

Counters = dict[tuple[str, str, str], int]  # nanoseconds, by model, version and outcome


class SeveralServers(InputError):
    """More than one server answers at a URL."""

    @classmethod
    def at(cls, url: str) -> SeveralServers:
        return cls(
            f"several servers answer at {url}, as behind a load balancer, and a change would reach only one of them. "
            "Connect to each server's own address, for example through kubectl port-forward."
        )


def new_connections(transport: Transport) -> Iterator[Transport]:
    """Connections of their own, since some balancers choose a server once for each connection."""
    for _ in range(_CONNECTIONS):
        with contextlib.closing(copy.copy(getattr(transport, "wire", transport))) as connection:
            yield connection


def _sample(transport: Transport, method: str) -> list[dict[str, Any]]:
    """Many answers to one call in a row. Another call in between could keep it on one server of a round robin."""
    answers = []
    with contextlib.suppress(WorkbenchError):  # a server may restrict the call
        for connection in new_connections(transport):
            answers += [connection.ask(method, _SECONDS), connection.ask(method, _SECONDS)]
    return answers


def _counters(statistics: dict[str, Any]) -> Counters:
    counters = {}
    for entry in statistics.get("model_stats", ()):
        for outcome in ("success", "fail"):
            spent = entry.get("inference_stats", {}).get(outcome, {}).get("ns", 0)
            counters[entry["name"], entry.get("version", ""), outcome] = int(spent)
    return counters


def _compare_counters(transport: Transport) -> bool:
    """Refuse if the statistics run backwards. Returns whether they have counted any request."""
    samples = [_counters(answer) for answer in _sample(transport, "ModelStatistics")]
    falls = 0
    for earlier, later in itertools.pairwise(samples):
        if any(later.get(key, -1) < spent for key, spent in earlier.items()):
            falls += 1
    if falls > 1:  # on one server they fall once if someone reloads or unloads a model just now
        raise SeveralServers.at(transport.url)
    return any(any(sample.values()) for sample in samples)


def _send_zeros(transport: Transport, name: str) -> bool:
    """Make one server's statistics differ from any other's. Returns whether the model can take such a request."""
    try:
        model = Model(transport, name)
    except WorkbenchError:
        return False
    if model.signature.stateful or model.signature.decoupled:
        return False
    zeros = {}
    for spec in model.inputs:
        shape = [max(size, 1) for size in spec.shape]
        zeros[spec.name] = np.full(shape, b"" if spec.datatype == "BYTES" else 0, tensors.DTYPES[spec.datatype])
    with contextlib.suppress(WorkbenchError):  # a failed request is counted too
        model.infer(zeros, timeout=_SECONDS)
    return True


def require_one_server(transport: Transport, idle_model: str | None = None) -> bool:
    """Refuse if several servers answer. Returns whether that is ruled out.

    Replicas that have never had a request look alike. Then `idle_model`, if it is given, gets one request of zeros.
    """
    descriptions = _sample(transport, "ServerMetadata")
    if any(description != descriptions[0] for description in descriptions):
        raise SeveralServers.at(transport.url)
    if _compare_counters(transport):
        return True
    return idle_model is not None and _send_zeros(transport, idle_model) and _compare_counters(transport)
