"""Something that is wrong with a config, and its fix."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple


class Fault(NamedTuple):
    """What a rule yields. `at` is a line, or a field's path such as `input[0].dims`."""

    at: str | int
    problem: str
    fix: str
    severity: str = "error"


Faults = Iterator[Fault]


def warning(at: str | int, problem: str, fix: str) -> Fault:
    return Fault(at, problem, fix, "warning")
