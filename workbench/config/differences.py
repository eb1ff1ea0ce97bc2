"""Comparing configurations field by field."""

from __future__ import annotations

import copy
from collections.abc import Mapping, MutableSequence
from typing import NamedTuple

from google.protobuf.message import Message
from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInstanceGroup

from . import fields

# The file name that a server fills in for each backend.
_USUAL_FILES = {"python": "model.py", "onnxruntime": "model.onnx", "pytorch": "model.pt", "paddle": "model.pdmodel"}
_EMPTY = "{}"  # the value of a message that is set, but has no fields


class Difference(NamedTuple):
    field: str  # a path such as `input[0].dims`
    this: object  # None where the field is not set
    other: object


def _flatten(message: Message, prefix: str = "") -> dict[str, object]:
    """The value of each field that is set, by its path."""
    values: dict[str, object] = {}
    for field, value in message.ListFields():
        path = prefix + field.name
        if field.enum_type:
            values[path] = field.enum_type.values_by_number[value].name
        elif not field.message_type:
            values[path] = list(value) if isinstance(value, MutableSequence) else value
        elif isinstance(value, Message):
            values |= _flatten(value, f"{path}.") or {path: _EMPTY}
        else:
            entries = sorted(value.items()) if isinstance(value, Mapping) else enumerate(value)
            for key, entry in entries:
                if isinstance(entry, Message):
                    values |= _flatten(entry, f"{path}[{key}].")
                else:
                    values[f"{path}[{key}]"] = entry
    return values


def between(this: ModelConfig, other: ModelConfig) -> list[Difference]:
    left, right = _flatten(this), _flatten(other)
    paths = list(left | right)
    found = []
    for path in paths:
        values = (left.get(path), right.get(path))
        # Where only one side's message is empty, the other side's fields are the differences.
        has_fields = _EMPTY in values and any(inner.startswith(f"{path}.") for inner in paths)
        if values[0] != values[1] and not has_fields:
            found.append(Difference(path, *values))
    return found


def without_defaults(served: ModelConfig) -> ModelConfig:
    """A copy without the values that a server fills in by itself."""
    proto = copy.deepcopy(served)
    if proto.default_model_filename == _USUAL_FILES.get(fields.backend(proto)):
        proto.ClearField("default_model_filename")
    if proto.runtime == "model.py":  # the local server's own backends
        proto.ClearField("runtime")
    if proto.version_policy.latest.num_versions == 1:
        proto.ClearField("version_policy")
    for side in ("input_pinned_memory", "output_pinned_memory"):
        if getattr(proto.optimization, side).enable:
            proto.optimization.ClearField(side)
    for name in ("optimization", "model_transaction_policy"):
        if not getattr(proto, name).ListFields():
            proto.ClearField(name)
    if list(proto.dynamic_batching.preferred_batch_size) == [proto.max_batch_size]:
        del proto.dynamic_batching.preferred_batch_size[:]
    if proto.sequence_batching.max_sequence_idle_microseconds == 1_000_000:
        proto.sequence_batching.ClearField("max_sequence_idle_microseconds")
    for index, group in enumerate(proto.instance_group):
        if group.name in (proto.name, f"{proto.name}_{index}"):
            group.ClearField("name")
    return proto


def with_live(config: ModelConfig, served: ModelConfig) -> list[Difference]:
    """The differences that the server's own filling in does not explain."""
    this, live = without_defaults(config), without_defaults(served)
    backend = fields.backend(this)
    if backend in ("", fields.backend(live)):
        this.backend, this.platform = live.backend, live.platform
    this.name = this.name or live.name
    if live.instance_group and not this.instance_group:
        this.instance_group.add()
    for group, real in zip(this.instance_group, live.instance_group, strict=False):
        group.kind = group.kind or real.kind
        group.gpus[:] = list(group.gpus or real.gpus)
        if not group.count:
            gets_two = backend in ("onnxruntime", "tensorflow") and real.kind == ModelInstanceGroup.KIND_CPU
            group.count = 2 if gets_two else 1
    return between(this, live)
