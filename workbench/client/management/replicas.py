"""Telling one server from several behind a load balancer, where a load or an unload would reach only one of them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from ... import tensors
from ...errors import InputError, WorkbenchError
from ...wire.management import Management, Statistics
from ...wire.seam import Service
from ...wire.triton import Triton
from ..caller import Caller

Answer = TypeVar("Answer")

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


def new_connections(service: Service) -> Iterator[Management]:
    """Connections of their own, since some balancers choose a server once for each connection."""
    for _ in range(_CONNECTIONS):
        with contextlib.closing(Triton(service.address)) as connection:
            yield connection.management


def _sample(service: Service, ask: Callable[[Management], Answer]) -> list[Answer]:
    """Many answers to one call in a row. Another call in between could keep it on one server of a round robin."""
    answers = []
    with contextlib.suppress(WorkbenchError):  # a server may restrict the call
        for management in new_connections(service):
            answers += [ask(management), ask(management)]
    return answers


def _counters(statistics: list[Statistics]) -> Counters:
    return {
        (each.name, each.version, key): each.counts[key] for each in statistics for key in ("total", "failed_total")
    }


def _compare_counters(service: Service) -> bool:
    """Refuse if the statistics run backwards. Returns whether they have counted any request."""
    samples = [_counters(answer) for answer in _sample(service, lambda server: server.statistics(timeout=_SECONDS))]
    falls = 0
    for earlier, later in itertools.pairwise(samples):
        if any(later.get(key, -1) < spent for key, spent in earlier.items()):
            falls += 1
    if falls > 1:  # on one server they fall once if someone reloads or unloads a model just now
        raise SeveralServers.at(service.address.url)
    return any(any(sample.values()) for sample in samples)


def _send_zeros(service: Service, name: str) -> bool:
    """Make one server's statistics differ from any other's. Returns whether the model can take such a request."""
    try:
        caller = Caller(service.endpoint(name))
    except WorkbenchError:
        return False
    if caller.signature.stateful or caller.signature.decoupled:
        return False
    zeros = {}
    for spec in caller.signature.inputs:
        shape = [max(size, 1) for size in spec.shape]
        zeros[spec.name] = np.full(shape, b"" if spec.datatype == "BYTES" else 0, tensors.DTYPES[spec.datatype])
    with contextlib.suppress(WorkbenchError):  # a failed request is counted too
        caller.send(caller.endpoint.prepare(caller.plain, zeros, caller.signature.datatypes), _SECONDS)
    return True


def require_one_server(service: Service, idle_model: str | None = None) -> bool:
    """Refuse if several servers answer. Returns whether that is ruled out.

    Replicas that have never had a request look alike. Then `idle_model`, if it is given, gets one request of zeros.
    """
    if service.management is None:  # it takes no changes at all
        return True
    descriptions = _sample(service, lambda server: server.server_metadata(_SECONDS))
    if any(description != descriptions[0] for description in descriptions):
        raise SeveralServers.at(service.address.url)
    if _compare_counters(service):
        return True
    return idle_model is not None and _send_zeros(service, idle_model) and _compare_counters(service)
