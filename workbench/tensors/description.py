"""`Description`: what a model's config says, as typed values. Callers read these, and not the config's JSON."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from .signature import UNKNOWN_LIMIT, Signature

PLATFORMS = {
    "tensorrt_plan": "tensorrt",
    "onnxruntime_onnx": "onnxruntime",
    "pytorch_libtorch": "pytorch",
    "torch_aoti": "pytorch",
    "tensorflow_savedmodel": "tensorflow",
    "tensorflow_graphdef": "tensorflow",
}
FILES = {
    "model.plan": "tensorrt",
    "model.onnx": "onnxruntime",
    "model.pt": "pytorch",
    "model.pt2": "pytorch",
    "model.savedmodel": "tensorflow",
    "model.graphdef": "tensorflow",
    "model.xml": "openvino",
    "model.py": "python",
}
# These take their inputs only from what the model's author wrote. Other backends may fill them in, in any order.
_AUTHORED = ("ensemble", "python", "pytorch", "tensorrtllm", "vllm")


def backend_of(backend: str, platform: str, filename: str) -> str:
    """The backend that Triton works out from these three fields of a config, or ""."""
    if platform == "ensemble":
        return "ensemble"
    if platform:
        return backend or PLATFORMS.get(platform, "")
    return backend or FILES.get(filename, "")


class Step(NamedTuple):
    """One step of an ensemble. The maps go from the model's tensors to the ensemble's."""

    model: str
    version: str  # "" for the latest
    input_map: Mapping[str, str]
    output_map: Mapping[str, str]

    @property
    def takes(self) -> list[str]:
        return sorted(self.input_map.values())

    @property
    def gives(self) -> list[str]:
        return sorted(self.output_map.values())


class InstanceGroup(NamedTuple):
    size: int
    kind: str  # "CPU", "GPU" or "MODEL"


class Fallback(NamedTuple):
    """What is known of a server that does not give a model's config."""

    reason: str  # why it does not
    triton: bool | None  # None if it does not say what it is
    binary: bool  # whether it takes binary tensors over HTTP


def config_from_metadata(name: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """As much of a config as KServe v2's metadata has. An axis 0 that is open in every tensor may count rows."""
    sides = {side: metadata.get(f"{side}s") or () for side in ("input", "output")}
    batching = all(tensor["shape"][:1] == [-1] for tensors in sides.values() for tensor in tensors)
    platform = metadata.get("platform") or ""
    config = {"name": name, "backend": PLATFORMS.get(platform, platform)}
    config["max_batch_size"] = UNKNOWN_LIMIT if batching else 0
    first = 1 if batching else 0
    for side, tensors in sides.items():
        config[side] = [
            {"name": tensor.get("name", ""), "data_type": tensor.get("datatype", ""), "dims": tensor["shape"][first:]}
            for tensor in tensors
        ]
    return config


class Description:
    """A model, from its config in JSON form."""

    def __init__(
        self,
        config: Mapping[str, Any],
        ordered: bool = False,
        newer_fields: bool = False,
        fallback: Fallback | None = None,
    ) -> None:
        """`ordered` says that the inputs are known to be in their author's order, whatever the backend.

        `newer_fields` says that the server sent settings which the JSON form could not hold.
        `fallback` says that the config is not the server's: it is the user's, or made from metadata.
        """
        self.config = config
        self.newer_fields = newer_fields
        self.fallback = fallback
        self.name: str = config.get("name", "")
        self.backend = backend_of(
            config.get("backend", ""), config.get("platform", ""), config.get("default_model_filename", "")
        )
        self._ordered = ordered or self.backend in _AUTHORED

    @cached_property
    def signature(self) -> Signature:
        return Signature(self.config, self._ordered)

    @property
    def dynamic_batching(self) -> bool:
        return "dynamic_batching" in self.config

    @property
    def queue_delay_ms(self) -> float:
        return int(self.config.get("dynamic_batching", {}).get("max_queue_delay_microseconds", 0)) / 1000

    @property
    def instance_groups(self) -> list[InstanceGroup]:
        groups = self.config.get("instance_group", ())
        return [InstanceGroup(group.get("count", 1), group.get("kind", "").removeprefix("KIND_")) for group in groups]

    @property
    def instances(self) -> int:
        return sum(group.size for group in self.instance_groups)

    @property
    def cached(self) -> bool:
        """Whether the model asks for the response cache."""
        return bool(self.config.get("response_cache", {}).get("enable"))

    @property
    def steps(self) -> list[Step]:
        """An ensemble's steps; none for any other model."""
        return [_step(entry) for entry in self.config.get("ensemble_scheduling", {}).get("step", ())]

    @property
    def sequence_id_type(self) -> str:
        """The config type in which a stateful model is given its sequence's id, or "" if it is given none."""
        for entry in self.config.get("sequence_batching", {}).get("control_input", ()):
            for control in entry.get("control", ()):
                if control.get("kind") == "CONTROL_SEQUENCE_CORRID":
                    return str(control.get("data_type", ""))
        return ""


def _step(entry: Mapping[str, Any]) -> Step:
    version = int(entry.get("model_version", 0))
    maps = entry.get("input_map", {}), entry.get("output_map", {})
    return Step(entry.get("model_name", ""), "" if version == -1 else str(version), *maps)
