"""Which versions a server has ready, so that all rows of one call come from the same ones.

A question that fails counts as unanswered: a gateway may let only inference through, or the server may be restarting.
"""

from __future__ import annotations

import contextlib
import time

import numpy as np

from ..errors import ModelChanged, WorkbenchError
from .answers import Answers
from .caller import Caller

_ASK_SECONDS = 5


def _served(caller: Caller, name: str) -> list[str]:
    management = caller.endpoint.management
    with contextlib.suppress(WorkbenchError):
        return management.versions(name, _ASK_SECONDS) if management else []
    return []


def is_loading(caller: Caller) -> bool:
    """Whether the server says that the model is on its way."""
    management = caller.endpoint.management
    with contextlib.suppress(WorkbenchError):
        entries = management.repository_index(_ASK_SECONDS) if management else []
        return any(entry["name"] == caller.name and entry["state"] in ("LOADING", "UNLOADING") for entry in entries)
    return False


def require_served(caller: Caller, version: str) -> None:
    """Raise if other versions have taken the place of this one."""
    served = _served(caller, caller.name) if version else []
    if served and version not in served:
        raise replaced(version, ", ".join(served))


def replaced(old: str | None, new: str | None) -> ModelChanged:
    return ModelChanged(f"version {old} was replaced by version {new} during the call. Run it again.")


class StepWatch:
    """An ensemble's replies do not say which version of each step ran, so this asks the server once a second."""

    def __init__(self, caller: Caller, answers: Answers) -> None:
        self._caller, self._answers = caller, answers
        management = caller.endpoint.management
        steps = management.all_steps(caller.description, _ASK_SECONDS) if management and len(answers.done) > 1 else ()
        latest = {step.model: self._latest(step.model) for step, _ in steps if not step.version}
        self._versions = {name: version for name, version in latest.items() if version}
        self._confirmed = np.zeros(len(answers.done) if self._versions else 0, bool)
        self._due = time.monotonic() + 1

    def _latest(self, name: str) -> str:
        return max(_served(self._caller, name), key=int, default="")

    def check(self, now: bool = False) -> None:
        """Raise if a step has a new latest version, and take back the rows that may have come from it."""
        if not self._versions or not (now or time.monotonic() > self._due):
            return
        self._due = time.monotonic() + 1
        latest = {name: self._latest(name) for name in self._versions}
        for name, version in self._versions.items():
            if latest[name] not in ("", version):
                self._answers.done[:] = self._confirmed
                raise replaced(version, latest[name]).about(f"step {name!r}")
        if all(latest.values()):
            self._confirmed[:] = self._answers.done
