"""Which versions a server has ready, so that all rows of one call come from the same ones.

A question that fails counts as unanswered: a gateway may let only inference through, or the server may be restarting.
"""

from __future__ import annotations

import contextlib

from ..errors import ModelChanged, WorkbenchError
from .caller import Caller

ASK_SECONDS = 5


def shown(version: str) -> int | str | None:
    """Triton's versions are numbers. Other servers' may be any text, such as v1.2.0 or 007."""
    is_number = version.isdecimal() and str(int(version)) == version
    return int(version) if is_number else version or None


def _served(caller: Caller, name: str) -> list[str]:
    management = caller.endpoint.management
    with contextlib.suppress(WorkbenchError):
        return management.versions(name, ASK_SECONDS) if management else []
    return []


def latest(caller: Caller, name: str) -> str:
    """The highest version of a model that is ready, or "" if the server does not say."""
    return max(_served(caller, name), key=int, default="")


def is_loading(caller: Caller) -> bool:
    """Whether the server says that the model is on its way."""
    management = caller.endpoint.management
    with contextlib.suppress(WorkbenchError):
        entries = management.repository_index(ASK_SECONDS) if management else []
        return any(entry["name"] == caller.name and entry["state"] in ("LOADING", "UNLOADING") for entry in entries)
    return False


def require_served(caller: Caller, version: str) -> None:
    """Raise if other versions have taken the place of this one."""
    served = _served(caller, caller.name) if version else []
    if served and version not in served:
        raise replaced(version, ", ".join(served))


def replaced(old: str | None, new: str | None) -> ModelChanged:
    return ModelChanged(f"version {old} was replaced by version {new} during the call. Run it again.")
