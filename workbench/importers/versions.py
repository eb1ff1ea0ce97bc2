"""Which versions of a model are served after one is added or removed.

Two facts about Triton shape this. The highest served version answers the requests that name none. And if one served
version fails to load, the whole model fails.
"""

from __future__ import annotations

import functools
import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelVersionPolicy

from ..config import fields, layout, serving
from ..config.options import as_dict
from ..config.serving import selected
from ..engines import config_json, frameworks, worker
from ..engines.config_json import Fields
from ..errors import ConfigError
from ..lint import folder_rules
from ..tensors import DTYPES, datatype_of
from . import payload

ALL = ModelVersionPolicy(all={})
_NEEDED_TO_LOAD = ("input", "output", "max_batch_size", "model_warmup")


def policy_of(config: ModelConfig) -> ModelVersionPolicy | None:
    return config.version_policy if config.HasField("version_policy") else None


def policy_for(
    served: list[int], present: list[int], preferred: ModelVersionPolicy | None
) -> ModelVersionPolicy | None:
    """A version policy that selects just `served`: the `preferred` one if it does. None stands for the latest."""
    if selected(preferred or ModelVersionPolicy(), present) == served:
        return preferred
    return ModelVersionPolicy(specific={"versions": served})


def can_be_tried(config: ModelConfig) -> bool:
    """Whether loading a version here shows that Triton will load it. A Python model's code is never run."""
    backend = fields.backend(config)
    return backend == "ensemble" or (
        backend in frameworks.BACKENDS and not config.runtime and config.platform != "torch_aoti"
    )


def failure(config: ModelConfig, folder: Path) -> str:
    """Why the version in `folder` would not load under `config`, as far as can be seen here; else ""."""
    for fault in folder_rules.version_faults(config, folder):
        if fault.severity != "error":
            continue
        if fault.problem.endswith(":"):  # the cause follows in place of a fix
            return f"{fault.problem} {fault.fix}"
        return f"{fault.problem.rstrip('.')}."
    backend = fields.backend(config)
    if backend not in frameworks.BACKENDS or not can_be_tried(config):
        return ""
    file = frameworks.model_file(folder, backend, config.default_model_filename)
    stats = [path.stat() for path in layout.files_in(folder).values()]
    state = tuple((stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats)
    needs = {key: value for key, value in as_dict(config).items() if key in _NEEDED_TO_LOAD}
    return _load_failure(backend, file.absolute(), json.dumps(needs), state)


@functools.lru_cache(maxsize=4096)
def _load_failure(backend: str, file: Path, needs_json: str, files_state: object) -> str:
    """Load a model file and warm it up. `files_state` is part of the cache's key."""
    config = json.loads(needs_json)
    inputs = config_json.names(config, "input")
    outputs = config_json.names(config, "output")
    try:
        with worker.predictor(backend, file, inputs, outputs, threads=1) as predict:
            for sample in config.get("model_warmup", ()):
                if sample.get("batch_size"):
                    predict({tensor["name"]: _zeros(tensor, sample, config) for tensor in config["input"]})
    except Exception as error:  # each framework has a tree of its own
        return f"{frameworks.last_line(error)}."
    return ""


def _zeros(tensor: Fields, sample: Fields, config: Fields) -> np.ndarray:
    dims = [int(dim) for dim in sample["inputs"][tensor["name"]]["dims"]]
    rows = [sample["batch_size"]] if config.get("max_batch_size") else []
    datatype = datatype_of(tensor["data_type"])
    array = np.full([*rows, *dims], b"" if datatype == "BYTES" else 0, DTYPES[datatype])
    if "reshape" in tensor:
        return array.reshape([*rows, *config_json.model_dims(tensor)])
    return array


@dataclass
class Plan:
    """Where an addition is stored, and what is served then."""

    version: int
    policy: ModelVersionPolicy | None
    served: list[int]
    notes: list[str] = field(default_factory=list)  # what the user should be told


@dataclass
class History:
    """The versions that a model folder holds, as `config` is about to apply to them."""

    folder: Path
    config: ModelConfig
    policy: ModelVersionPolicy | None  # the caller's, else the stored one
    asked: bool  # whether the caller gave the policy
    other_tensors: bool  # whether the earlier versions were added for other tensors
    pinned: set[int]  # the versions that ensembles name

    def __post_init__(self) -> None:
        self.present = layout.versions_in(self.folder)

    def _selected(self, present: list[int]) -> list[int]:
        return selected(self.policy or ModelVersionPolicy(), present)

    def files(self, version: int) -> payload.Payload:
        return payload.stored(self.folder / str(version), self.config)

    def holder(self, files: payload.Payload, among: list[int]) -> int | None:
        """The last of these versions that has just these files."""
        return next((version for version in reversed(among) if payload.equal(self.files(version), files)), None)

    def _reusable(self, files: payload.Payload) -> int | None:
        """A version that has these files already: the one that answers, or else the highest."""
        answering = self._selected(self.present)[-1:]
        others = [version for version in self.present if version not in answering]
        return self.holder(files, others + answering)

    def plan(self, files: payload.Payload) -> Plan:
        """Make these files the ones that answer, and keep serving the earlier versions that cannot block them."""
        version = self._reusable(files)
        if version is None or not self._can_return_to(version):
            version = max(self.present, default=0) + 1
        present = sorted({*self.present, version})
        chosen = self._selected(present)
        trusted = self.asked and chosen[-1:] == [version]
        served = []
        notes = []
        candidates = [other for other in present if other < version and (other in chosen or other in self.pinned)]
        for earlier in candidates:
            reason = self._why_not_served(earlier, trusted)
            if not reason:
                served.append(earlier)
            elif self._would_be_missed(earlier):
                notes.append(f"version {earlier} is not served{reason}")
        if self.other_tensors and notes and not served:
            notes = ["the earlier versions have other tensors, so only the latest is served now."]
        served.append(version)
        policy = policy_for(served, present, self.policy)
        if not can_be_tried(self.config) and policy is not self.policy and served == present[-1:]:
            policy = None
        return Plan(version, policy, served, notes)

    def plan_as_told(self, files: payload.Payload | None) -> Plan:
        """Keep the policy as it is. Without `files`, no version is added."""
        version = None
        if files is not None:
            version = self._reusable(files)
            if version is None:
                version = max(self.present, default=0) + 1
        present = self.present if version is None else sorted({*self.present, version})
        served = self._selected(present)
        if not served:
            raise ConfigError(
                f"its version policy selects none of its versions, {present}. Pass versions=[one of them]."
            )
        notes = [
            f"an ensemble calls version {other}, which is not served." for other in sorted(self.pinned - {*served})
        ]
        if version not in (None, served[-1]):
            notes.append(f"this is version {version}, but versions= makes version {served[-1]} the one that answers.")
        for other in served:
            cause = failure(self.config, self.folder / str(other)) if self.asked and other != version else ""
            if cause:
                raise ConfigError(f"version {other} would not load: {cause} Leave it out of versions=, or remove it.")
        return Plan(served[-1] if version is None else version, self.policy, served, notes)

    def _why_not_served(self, version: int, trusted: bool) -> str:
        """The end of a sentence on why an earlier version could keep the model from loading; else ""."""
        wanted = trusted or version in self.pinned
        if self.other_tensors and not wanted:
            return ": it was added for other tensors."
        if not can_be_tried(self.config) and not wanted:
            return ', since one that fails to load would block the model. To serve it, pass versions="all".'
        cause = failure(self.config, self.folder / str(version))
        return f", since it would not load: {cause}" if cause else ""

    def _would_be_missed(self, version: int) -> bool:
        """Whether to tell the user that a version is dropped: not if the model serves one at a time anyway."""
        listed = set(self.policy.specific.versions) if self.policy else set()
        return can_be_tried(self.config) or listed - self.pinned != {version}

    def _can_return_to(self, version: int) -> bool:
        """Whether a version can answer again, which means that no higher one is served."""
        higher = [other for other in self.present if other > version]
        if not higher:
            return True
        if self.pinned & set(higher):
            return False
        if self.asked:
            return self._selected(self.present)[-1:] == [version]
        if not can_be_tried(self.config):
            return True
        if self.policy is None or self.policy.HasField("latest"):
            return False
        served = self._selected(self.present)
        lower = [version, *(other for other in served if other < version)]
        return all(
            self.holder(self.files(other), lower) is not None or self._why_not_served(other, trusted=False)
            for other in served
            if other > version
        )


def policy_without(version: int, config: ModelConfig, folder: Path) -> ModelVersionPolicy | None:
    """The policy for a model that loses a version. An unserved one takes its place only if it would load."""
    remaining = [other for other in layout.versions_in(folder) if other != version]
    before = serving.served_versions(config, folder)
    served = [
        other
        for other in selected(config.version_policy, remaining)
        if other in before or not failure(config, folder / str(other))
    ]
    if not served:
        fallback = next((other for other in reversed(remaining) if not failure(config, folder / str(other))), None)
        if fallback is None:
            raise ConfigError(
                f"it has no other version than {version} that would load. Add one first, "
                f"or remove the whole model with remove({folder.name!r})."
            )
        served = [fallback]
    if config.version_policy.HasField("specific"):
        return ModelVersionPolicy(specific={"versions": served})
    return policy_for(served, remaining, policy_of(config))
