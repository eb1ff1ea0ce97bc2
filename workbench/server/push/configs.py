"""The configs that a push writes in place of the repository's, which name the versions that may be loaded."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tritonclient.grpc.model_config_pb2 import ModelConfig

from ...config.model_config import Config
from ...errors import WorkbenchError

# Triton passes over a new model whose name is not its folder's. A failed load would make the server not ready.
NOT_YET = b"""\
# This model is being pushed. If that was interrupted, push again.
name: "(being pushed)"
version_policy { specific { } }
"""


@dataclass
class StoredConfig:
    """A model's config in the store. That of a model which has none is empty."""

    text: bytes

    @property
    def proto(self) -> ModelConfig | None:
        try:
            return Config.parse(self.text.decode("utf-8-sig", "replace")).proto
        except WorkbenchError:
            return None

    @property
    def is_ours(self) -> bool:
        """Whether `pinned` wrote it, and nobody has edited it since."""
        return self.text == _signed(self.text.partition(b"\n")[2])


def _signed(body: bytes) -> bytes:
    digest = hashlib.sha256(body).hexdigest()[:12]
    return f"# The versions in this file were set by workbench push ({digest}).\n".encode() + body


def pinned(proto: ModelConfig, versions: Iterable[int], steps: Mapping[str, int]) -> bytes:
    """A config that serves just `versions`, and as an ensemble calls these versions of `steps`."""
    copy = ModelConfig()
    copy.CopyFrom(proto)
    copy.version_policy.specific.SetInParent()
    copy.version_policy.specific.versions[:] = sorted(versions)
    for step in copy.ensemble_scheduling.step:
        step.model_version = steps.get(step.model_name, step.model_version)
    return _signed(str(Config(copy)).encode())


def same_but_for_versions(one: ModelConfig, other: ModelConfig, steps: Iterable[str]) -> bool:
    unpinned = dict.fromkeys(steps, -1)
    return pinned(one, [], unpinned) == pinned(other, [], unpinned)
