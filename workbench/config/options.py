"""Short options, and any other field by its own name, applied to a ModelConfig message."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message
from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInstanceGroup

from ..errors import ConfigError, nearest, positive
from . import generate


def as_dict(message: Any) -> dict[str, Any]:
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def _plain(value: Any) -> Any:
    if isinstance(value, Message):
        return as_dict(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return value.tolist()
    return [_plain(item) for item in value] if hasattr(value, "__iter__") and not isinstance(value, str) else value


def check_names(given: Iterable[str], *own: str) -> None:
    """Refuse a name that is no option, no field and none of the caller's `own` parameters."""
    fields = ModelConfig.DESCRIPTOR.fields_by_name
    for name in given:
        if name not in OPTIONS and name not in fields and name not in ("labels", *own):
            valid = dict.fromkeys([*own, *OPTIONS, "labels", *fields])
            raise ConfigError(f"there is no option or field {name!r}. {nearest(name, valid)}")


def set_field(proto: Any, name: str, value: Any) -> None:
    value = _plain(value)
    proto.ClearField(name)
    try:
        json_format.ParseDict({name: value}, proto)
    except (json_format.ParseError, TypeError) as error:
        raise ConfigError(f"{name}={value!r:.80} is not valid: {error}") from None


def _max_batch_size(proto: Any, size: int) -> None:
    if list(proto.dynamic_batching.preferred_batch_size) == [proto.max_batch_size]:
        del proto.dynamic_batching.preferred_batch_size[:]  # servers fill this in, and it would block a lower limit
    set_field(proto, "max_batch_size", size)


def _dynamic_batching(proto: Any, value: Any) -> None:
    set_field(proto, "dynamic_batching", {} if value is True else None if value is False else value)


def _queue_delay(proto: Any, milliseconds: float) -> None:
    if not proto.max_batch_size or proto.WhichOneof("scheduling_choice") not in (None, "dynamic_batching"):
        raise ConfigError("queue_delay_ms needs dynamic batching: a plain model with a max_batch_size above 0.")
    positive(queue_delay_ms=milliseconds or None)
    proto.dynamic_batching.max_queue_delay_microseconds = round(milliseconds * 1000)


def _groups(proto: Any) -> Any:
    return proto.instance_group or [proto.instance_group.add()]


def _instances(proto: Any, count: int) -> None:
    positive(whole=True, instances=count)
    for group in _groups(proto):
        group.count = count


def _gpus(proto: Any, gpus: Any) -> None:
    """True for every GPU, False for the CPU, or a list of GPU ids."""
    if not isinstance(gpus, bool | list | tuple | range):
        raise ConfigError(f"gpus is True (all), False (the CPU) or a list of GPU ids such as [0], got {gpus!r}.")
    for group in _groups(proto):
        group.kind = ModelInstanceGroup.KIND_GPU if gpus else ModelInstanceGroup.KIND_CPU
        group.gpus[:] = [] if isinstance(gpus, bool) else gpus


def _versions(proto: Any, versions: Any) -> None:
    """ "all", "latest", or a list of version numbers."""
    named = {"all": {"all": {}}, "latest": {"latest": {"num_versions": 1}}}
    if isinstance(versions, int) or (isinstance(versions, str) and versions not in named):
        raise ConfigError(f'versions is "all", "latest" or a list of version numbers, got {versions!r}.')
    policy = named[versions] if isinstance(versions, str) else {"specific": {"versions": versions}}
    set_field(proto, "version_policy", policy)


def _warmup(proto: Any, on: bool) -> None:
    """One request of zeros, with size 1 on open axes, before the model counts as ready."""
    inputs = {
        tensor.name: {"data_type": tensor.data_type, "dims": [max(dim, 1) for dim in tensor.dims], "zero_data": True}
        for tensor in proto.input
    }
    set_field(proto, "model_warmup", [{"name": "zeros", "batch_size": 1, "inputs": inputs}] if on else None)


def _parameters(proto: Any, values: Mapping[str, Any] | None) -> None:
    def wrap(value: Any) -> Any:
        text = str(value).lower() if isinstance(value, bool) else str(value)
        return value if isinstance(value, Mapping | Message) else {"string_value": text}

    set_field(proto, "parameters", {key: wrap(value) for key, value in (values or {}).items()})


# In the order in which they apply: some read what earlier ones have set.
OPTIONS: dict[str, Callable[[Any, Any], None]] = {
    "max_batch_size": _max_batch_size,
    "inputs": lambda proto, specs: set_field(proto, "input", generate.from_specs(specs, proto.max_batch_size > 0)),
    "outputs": lambda proto, specs: set_field(proto, "output", generate.from_specs(specs, proto.max_batch_size > 0)),
    "dynamic_batching": _dynamic_batching,
    "queue_delay_ms": _queue_delay,
    "instances": _instances,
    "gpus": _gpus,
    "versions": _versions,
    "warmup": _warmup,
    "parameters": _parameters,
    "decoupled": lambda proto, on: set_field(proto, "model_transaction_policy", {"decoupled": True} if on else None),
}


def apply(proto: Any, options: Mapping[str, Any]) -> None:
    check_names(options)
    for name, value in options.items():
        if name not in OPTIONS:
            set_field(proto, name, value)
    for name, setter in OPTIONS.items():
        if name in options:
            try:
                setter(proto, options[name])
            except (TypeError, AttributeError) as error:
                raise ConfigError(f"{name}={options[name]!r:.80} is not valid: {error}") from None
