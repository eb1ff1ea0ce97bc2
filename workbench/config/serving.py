"""What Triton makes of a model folder: which versions it loads, and with which backend."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..tensors.description import FILES
from . import fields
from .layout import versions_in


def served_versions(c: Any, folder: Path) -> list[int]:
    """The versions in a model folder that Triton loads. The last one answers requests that name none."""
    return selected(c.version_policy, versions_in(folder))


def selected(policy: Any, present: list[int]) -> list[int]:
    """Those of the `present` versions, in rising order, that a version policy selects."""
    if policy.HasField("specific"):
        return [version for version in present if version in policy.specific.versions]
    if policy.HasField("all"):
        return list(present)
    count = policy.latest.num_versions if policy.HasField("latest") else 1
    return present[max(len(present) - count, 0) :]


def infer_backend(c: Any, folder: Path) -> None:
    """Fill in the backend as Triton does, from the first version's files or the name's suffix."""
    if not fields.backend(c):
        first = [folder / str(version) for version in versions_in(folder)[:1]]
        found = [FILES[name] for name in FILES for version in first if (version / name).exists()]
        plain = not (c.platform or c.default_model_filename)
        c.backend = found[0] if found and plain else folder.name.partition(".")[2]
