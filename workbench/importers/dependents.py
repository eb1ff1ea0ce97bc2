"""The ensembles of a repository that have a model as a step."""

from __future__ import annotations

import contextlib
from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelConfig

from .._helpers import files
from ..config import layout
from ..config.model_config import Config
from ..errors import WorkbenchError


def ensembles_with(model: Path) -> list[ModelConfig]:
    """The configs of the ensembles beside a model folder that call it."""
    found = []
    for folder in layout.models_in(model.parent):
        with contextlib.suppress(WorkbenchError):  # a config that cannot be read has no steps to protect
            raw = files.read_bytes(folder / "config.pbtxt", layout.MAX_CONFIG_BYTES)
            if folder != model and b"ensemble_scheduling" in raw:
                proto = Config.parse(raw.decode("utf-8-sig", "replace")).replace(name=folder.name).proto
                if any(step.model_name == model.name for step in proto.ensemble_scheduling.step):
                    found.append(proto)
    return found


def pinned_versions(ensembles: list[ModelConfig], name: str) -> set[int]:
    """The versions of a model that these ensembles call by number."""
    steps = [step for ensemble in ensembles for step in ensemble.ensemble_scheduling.step]
    return {step.model_version for step in steps if step.model_name == name and step.model_version != -1}
