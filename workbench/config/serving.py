"""What Triton makes of a model folder: which versions it loads, and with which backend."""

from __future__ import annotations

from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelVersionPolicy

from ..tensors.description import FILES
from . import fields
from .layout import versions_in


def served_versions(proto: ModelConfig, folder: Path) -> list[int]:
    """The versions in a model folder that Triton loads. The last one answers requests that name none."""
    return selected(proto.version_policy, versions_in(folder))


def selected(policy: ModelVersionPolicy, present: list[int]) -> list[int]:
    """Those of the `present` versions, in rising order, that a version policy selects."""
    if policy.HasField("specific"):
        return [version for version in present if version in policy.specific.versions]
    if policy.HasField("all"):
        return list(present)
    count = policy.latest.num_versions if policy.HasField("latest") else 1
    return present[max(len(present) - count, 0) :]


def infer_backend(proto: ModelConfig, folder: Path) -> None:
    """Fill in the backend as Triton does, from the first version's files or the name's suffix."""
    if fields.backend(proto):
        return
    versions = versions_in(folder)
    if versions and not proto.platform and not proto.default_model_filename:
        for name, backend in FILES.items():
            if (folder / str(versions[0]) / name).exists():
                proto.backend = backend
                return
    proto.backend = folder.name.partition(".")[2]
