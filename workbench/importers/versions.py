"""Which versions of a model are served after one is added or removed.

Two facts about Triton shape this. The highest served version answers the requests that name none. And if one served
version fails to load, the whole model fails.
"""

from __future__ import annotations

import functools
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tritonclient.grpc.model_config_pb2 import ModelVersionPolicy

from ..config import fields, layout, serving
from ..config.options import as_dict
from ..config.serving import selected
from ..engines import frameworks, worker
from ..errors import ConfigError
from ..lint import folder_rules
from ..tensors import DTYPES, datatype_of
from . import payload

ALL = ModelVersionPolicy(all={})
_NEEDED_TO_LOAD = ("input", "output", "max_batch_size", "model_warmup")


def policy_of(c: Any) -> Any:
    return c.version_policy if c.HasField("version_policy") else None


def policy_for(served: list[int], present: list[int], preferred: Any) -> Any:
    """A version policy that selects just `served`: the `preferred` one if it does. None stands for the latest."""
    if selected(preferred or ModelVersionPolicy(), present) == served:
        return preferred
    return ModelVersionPolicy(specific={"versions": served})


def can_be_tried(c: Any) -> bool:
    """Whether loading a version here shows that Triton will load it. A Python model's code is never run."""
    backend = fields.backend(c)
    return backend == "ensemble" or (backend in frameworks.BACKENDS and not c.runtime and c.platform != "torch_aoti")


def failure(c: Any, folder: Path) -> str:
    """Why the version in `folder` would not load under the config `c`, as far as can be seen here; else ""."""
    for fault in folder_rules.version_faults(c, folder):
        if fault.severity == "error":
            return fault.problem.rstrip(":.") + (f": {fault.fix}" if fault.problem.endswith(":") else ".")
    backend = fields.backend(c)
    if backend not in frameworks.BACKENDS or not can_be_tried(c):
        return ""
    file = frameworks.model_file(folder, backend, c.default_model_filename)
    stats = [path.stat() for path in layout.files_in(folder).values()]
    state = tuple((stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats)
    needs = {key: value for key, value in as_dict(c).items() if key in _NEEDED_TO_LOAD}
    return _load_failure(backend, file.absolute(), json.dumps(needs), state)


@functools.lru_cache(maxsize=4096)
def _load_failure(backend: str, file: Path, config_json: str, files_state: object) -> str:
    """Load a model file and warm it up. `files_state` is part of the cache's key."""
    config = json.loads(config_json)
    inputs, outputs = ([tensor["name"] for tensor in config.get(side, ())] for side in ("input", "output"))
    try:
        with worker.predictor(backend, file, inputs, outputs, threads=1) as predict:
            for sample in config.get("model_warmup", ()):
                if sample.get("batch_size"):
                    predict({tensor["name"]: _zeros(tensor, sample, config) for tensor in config["input"]})
    except Exception as error:  # each framework has a tree of its own
        return f"{frameworks.last_line(error)}."
    return ""


def _zeros(tensor: dict[str, Any], sample: dict[str, Any], config: dict[str, Any]) -> np.ndarray:
    dims = [int(dim) for dim in sample["inputs"][tensor["name"]]["dims"]]
    rows = [sample["batch_size"]] if config.get("max_batch_size") else []
    datatype = datatype_of(tensor["data_type"])
    array = np.full([*rows, *dims], b"" if datatype == "BYTES" else 0, DTYPES[datatype])
    if "reshape" in tensor:
        return array.reshape([*rows, *map(int, tensor["reshape"].get("shape", ()))])
    return array


@dataclass
class Plan:
    """Where an addition is stored, and what is served then."""

    version: int
    policy: Any
    served: list[int]
    notes: list[str] = field(default_factory=list)  # what the user should be told


@dataclass
class History:
    """The versions that a model folder holds, as the config `c` is about to apply to them."""

    folder: Path
    c: Any
    policy: Any  # the caller's, else the stored one
    asked: bool  # whether the caller gave the policy
    reshaped: bool  # whether the earlier versions were added for other tensors
    pinned: set[int]  # the versions that ensembles name

    def __post_init__(self) -> None:
        self.present = layout.versions_in(self.folder)

    def files(self, version: int) -> payload.Payload:
        return payload.stored(self.folder / str(version), self.c)

    def holder(self, files: payload.Payload, among: list[int]) -> int | None:
        """The last of these versions that has just these files."""
        return next((version for version in reversed(among) if payload.equal(self.files(version), files)), None)

    def _reusable(self, files: payload.Payload) -> int | None:
        answering = selected(self.policy or ModelVersionPolicy(), self.present)[-1:]
        return self.holder(files, sorted(self.present, key=lambda version: version in answering))

    def plan(self, files: payload.Payload) -> Plan:
        """Make these files the ones that answer, and keep serving the earlier versions that cannot block them."""
        version = self._reusable(files)
        if version is None or not self._can_return_to(version):
            version = max(self.present, default=0) + 1
        present = sorted({*self.present, version})
        chosen = selected(self.policy or ModelVersionPolicy(), present)
        trusted = self.asked and chosen[-1:] == [version]
        served, notes = [], []
        for earlier in sorted({*chosen, *self.pinned} & set(present[: present.index(version)])):
            reason = self._doubt(earlier, trusted)
            if not reason:
                served.append(earlier)
            elif self._was_promised(earlier):
                notes.append(f"version {earlier} is not served{reason}")
        if self.reshaped and notes and not served:
            notes = ["the earlier versions have other tensors, so only the latest is served now."]
        served.append(version)
        policy = policy_for(served, present, self.policy)
        if not can_be_tried(self.c) and policy is not self.policy and served == present[-1:]:
            policy = None
        return Plan(version, policy, served, notes)

    def plan_as_told(self, files: payload.Payload | None) -> Plan:
        """Keep the policy as it is. Without `files`, no version is added."""
        policy = self.policy or ModelVersionPolicy()
        version = None
        if files is not None:
            version = self._reusable(files)
            if version is None:
                version = max(self.present, default=0) + 1
        present = self.present if version is None else sorted({*self.present, version})
        served = selected(policy, present)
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
            cause = failure(self.c, self.folder / str(other)) if self.asked and other != version else ""
            if cause:
                raise ConfigError(f"version {other} would not load: {cause} Leave it out of versions=, or remove it.")
        return Plan(served[-1] if version is None else version, self.policy, served, notes)

    def _doubt(self, version: int, trusted: bool) -> str:
        """The end of a sentence on why an earlier version could keep the model from loading; else ""."""
        wanted = trusted or version in self.pinned
        if self.reshaped and not wanted:
            return ": it was added for other tensors."
        if not can_be_tried(self.c) and not wanted:
            return ', since one that fails to load would block the model. To serve it, pass versions="all".'
        cause = failure(self.c, self.folder / str(version))
        return f", since it would not load: {cause}" if cause else ""

    def _was_promised(self, version: int) -> bool:
        """False for the only served version of a model that serves one at a time."""
        listed = set(self.policy.specific.versions) if self.policy else set()
        return can_be_tried(self.c) or listed - self.pinned != {version}

    def _can_return_to(self, version: int) -> bool:
        """Whether a version can answer again, which means that no higher one is served."""
        higher = [other for other in self.present if other > version]
        if not higher:
            return True
        if self.pinned & set(higher):
            return False
        if self.asked:
            return selected(self.policy or ModelVersionPolicy(), self.present)[-1:] == [version]
        if not can_be_tried(self.c):
            return True
        if self.policy is None or self.policy.HasField("latest"):
            return False
        served = selected(self.policy, self.present)
        lower = [version, *(other for other in served if other < version)]
        return all(
            self.holder(self.files(other), lower) is not None or self._doubt(other, trusted=False)
            for other in served
            if other > version
        )


def policy_without(version: int, c: Any, folder: Path) -> Any:
    """The policy for a model that loses a version. An unserved one takes its place only if it would load."""
    remaining = [other for other in layout.versions_in(folder) if other != version]
    before = serving.served_versions(c, folder)
    served = [
        other
        for other in selected(c.version_policy, remaining)
        if other in before or not failure(c, folder / str(other))
    ]
    if not served:
        fallback = next((other for other in reversed(remaining) if not failure(c, folder / str(other))), None)
        if fallback is None:
            raise ConfigError(
                f"it has no other version than {version} that would load. Add one first, "
                f"or remove the whole model with remove({folder.name!r})."
            )
        served = [fallback]
    if c.version_policy.HasField("specific"):
        return ModelVersionPolicy(specific={"versions": served})
    return policy_for(served, remaining, policy_of(c))
