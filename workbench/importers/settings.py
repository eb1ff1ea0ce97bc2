"""Which config a model gets from `Repository.add`: the given one, the stored one with changes, or a new one."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tritonclient.grpc.model_config_pb2 import ModelInput, ModelOutput

from ..config import fields
from ..config.model_config import Config
from ..engines import frameworks, model_rules
from ..errors import ConfigError
from ..tensors.description import FILES, PLATFORMS
from ..tensors.signature import Signature
from . import payload

FILE_OPTIONS = ("example", "dynamic_axes")  # they describe a model file, and are no part of a config


def choose(name: str, model: Path | None, config: Config | None, old: Config | None, options: dict[str, Any]) -> Config:
    """`config` and `options` are the caller's, and `old` is the config that the model has."""
    options = {key: value for key, value in options.items() if key != "name"}  # the folder's name counts
    changes = {key: value for key, value in options.items() if key not in FILE_OPTIONS}
    if config is not None:
        return config.replace(name=name, **changes)
    if {"inputs", "outputs"} <= options.keys():
        changes.setdefault("backend", _backend(model, changes.get("platform")))
        return Config.from_specs(name, **changes)
    if model is None or payload.is_python(model):
        if old is None:
            raise ConfigError("there is no model file to read a config from. Pass config=, or inputs= and outputs=.")
        return changed(old, changes)
    if old is not None and changes == options and _fits(old, model):
        return changed(old, changes)
    new = Config.from_model(model, name=name, **options)
    if old is not None and interface(old) == interface(new):
        return changed(old, changes)
    return new


def _backend(model: Path | None, platform: object) -> str:
    """The backend for `inputs=` and `outputs=` that come with none."""
    if isinstance(platform, str) and platform in PLATFORMS:
        return PLATFORMS[platform]
    suffix = model.suffix.lower() if model else ""
    return frameworks.SUFFIXES.get(suffix) or FILES.get(f"model{suffix}", "python")


def _fits(config: Config, model: Path) -> bool:
    if fields.backend(config.proto) not in ("", "python", "ensemble", *frameworks.BACKENDS):
        return model.suffix.lower() not in frameworks.SUFFIXES  # a file such as TensorRT's, which is not read here
    backend, file = frameworks.identify(model)
    if backend != fields.backend(config.proto):
        return False
    return not any(fault.severity == "error" for fault in model_rules.faults(config.to_dict(), backend, file))


def interface(config: Config) -> tuple[object, ...]:
    """What a config asks of a model's files. Versions that were added under another one may not suit it."""
    signature = Signature(config.to_dict())
    return fields.backend(config.proto), signature.inputs, signature.outputs, config.default_model_filename


def changed(old: Config, changes: dict[str, Any]) -> Config:
    size = changes.get("max_batch_size", old.max_batch_size)
    if bool(size) != bool(old.max_batch_size):
        old = _with_batch_axis_moved(old, size)
    elif old.max_batch_size == 1 and size != 1 and not old.proto.WhichOneof("scheduling_choice"):
        changes = {"dynamic_batching": "sequence_batching" not in changes} | changes  # it took one row at a time
    if changes.get("parameters"):
        changes = changes | {"parameters": dict(old.parameters) | dict(changes["parameters"])}
    return old.replace(**changes)


def _with_batch_axis_moved(old: Config, max_batch_size: int | None) -> Config:
    """Turn batching on or off, and keep the shapes that the model sees."""
    config = old.replace(max_batch_size=max_batch_size)
    proto = config.proto
    for _, who, tensor in fields.tensors(proto):
        if not max_batch_size:
            _add_batch_axis(tensor)
        elif tensor.dims[:1] == fields.model_dims(tensor)[:1] == [-1]:
            _remove_batch_axis(tensor)
        else:
            raise ConfigError(
                f"max_batch_size={max_batch_size} needs an open first axis on every tensor. {who} has dims "
                f"{tensor.dims}. Give inputs= and outputs=, or export the model with a dynamic batch axis."
            )
    for sample in proto.model_warmup:
        for tensor in proto.input:
            if tensor.name in sample.inputs:
                given = sample.inputs[tensor.name]
                given.dims[:] = _warmup_dims(given.dims, batching=bool(max_batch_size))
    if proto.WhichOneof("scheduling_choice") in (None, "dynamic_batching"):
        return config.replace(dynamic_batching=bool(max_batch_size))
    return config


def _warmup_dims(dims: Sequence[int], batching: bool) -> list[int]:
    if not batching:
        return [1, *dims]
    return list(dims[1:]) or [1]


def _add_batch_axis(tensor: ModelInput | ModelOutput) -> None:
    if tensor.HasField("reshape") and not tensor.reshape.shape:  # a scalar for each row
        tensor.ClearField("reshape")
        tensor.dims[:] = [-1]
        return
    tensor.dims.insert(0, -1)
    if tensor.HasField("reshape"):
        tensor.reshape.shape.insert(0, -1)


def _remove_batch_axis(tensor: ModelInput | ModelOutput) -> None:
    del tensor.dims[0]
    if tensor.HasField("reshape"):
        del tensor.reshape.shape[0]
    if not tensor.dims:  # Triton has no scalars
        tensor.dims.append(1)
        tensor.reshape.SetInParent()
