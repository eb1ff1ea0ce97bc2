"""Comparing configurations field by field."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

from . import fields

# The file name that a server fills in for each backend.
_USUAL_FILES = {"python": "model.py", "onnxruntime": "model.onnx", "pytorch": "model.pt", "paddle": "model.pdmodel"}


def _fields(message: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for field, value in message.ListFields():
        path = prefix + field.name
        if field.enum_type:
            yield path, field.enum_type.values_by_number[value].name
        elif not field.message_type:
            yield path, list(value) if hasattr(value, "append") else value
        elif hasattr(value, "ListFields"):
            yield from list(_fields(value, path + ".")) or [(path, "{}")]
        else:
            for key, item in sorted(value.items()) if hasattr(value, "items") else enumerate(value):
                nested = hasattr(item, "ListFields")
                yield from _fields(item, f"{path}[{key}].") if nested else [(f"{path}[{key}]", item)]


def between(this: Any, other: Any) -> list[tuple[str, Any, Any]]:
    """(field, this value, other value), with None for a field that is not set."""
    left, right = dict(_fields(this)), dict(_fields(other))
    return [
        (path, left.get(path), right.get(path))
        for path in left | right
        if left.get(path) != right.get(path)
        and not ("{}" in (left.get(path), right.get(path)) and any(p.startswith(path + ".") for p in left | right))
    ]


def without_defaults(served: Any) -> Any:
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


def with_live(config: Any, served: Any) -> list[tuple[str, Any, Any]]:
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
        twice = backend in ("onnxruntime", "tensorflow") and real.kind == real.KIND_CPU
        group.count = group.count or 1 + twice
    return between(this, live)
