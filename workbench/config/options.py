"""Short options, and any other field by its own name, applied to a ModelConfig message."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message
from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInstanceGroup

from ..errors import ConfigError, nearest, positive
from . import generate


def as_dict(message: Message) -> dict[str, Any]:
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def _as_json(value: object) -> object:
    """Messages, arrays and other containers as the dicts and lists that protobuf's JSON parser takes."""
    if isinstance(value, Message):
        return as_dict(value)
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [_as_json(item) for item in value]
    return value


def check_names(given: Iterable[str], *own: str) -> None:
    """Refuse a name that is no option, no field and none of the caller's `own` parameters."""
    valid = dict.fromkeys([*own, *OPTIONS, "labels", *ModelConfig.DESCRIPTOR.fields_by_name])
    misspelt = [name for name in given if name not in valid]
    if misspelt:
        raise ConfigError(f"there is no option or field {misspelt[0]!r}. {nearest(misspelt[0], valid)}")


def set_field(proto: ModelConfig, name: str, value: object) -> None:
    value = _as_json(value)
    proto.ClearField(name)
    try:
        json_format.ParseDict({name: value}, proto)
    except (json_format.ParseError, TypeError) as error:
        raise ConfigError(f"{name}={value!r:.80} is not valid: {error}") from None


def _max_batch_size(proto: ModelConfig, size: int) -> None:
    if list(proto.dynamic_batching.preferred_batch_size) == [proto.max_batch_size]:
        del proto.dynamic_batching.preferred_batch_size[:]  # servers fill this in, and it would block a lower limit
    set_field(proto, "max_batch_size", size)


def _inputs(proto: ModelConfig, specs: generate.Tensors) -> None:
    set_field(proto, "input", generate.from_specs(specs, batches=proto.max_batch_size > 0))


def _outputs(proto: ModelConfig, specs: generate.Tensors) -> None:
    set_field(proto, "output", generate.from_specs(specs, batches=proto.max_batch_size > 0))


def _dynamic_batching(proto: ModelConfig, value: object) -> None:
    """True, False, or the fields of `dynamic_batching`."""
    if isinstance(value, bool):
        value = {} if value else None
    set_field(proto, "dynamic_batching", value)


def _queue_delay(proto: ModelConfig, milliseconds: float) -> None:
    if not proto.max_batch_size or proto.WhichOneof("scheduling_choice") not in (None, "dynamic_batching"):
        raise ConfigError("queue_delay_ms needs dynamic batching: a plain model with a max_batch_size above 0.")
    positive(queue_delay_ms=milliseconds or None)
    proto.dynamic_batching.max_queue_delay_microseconds = round(milliseconds * 1000)


def _groups(proto: ModelConfig) -> Sequence[ModelInstanceGroup]:
    """The instance groups, of which a config that has none gets one."""
    if not proto.instance_group:
        proto.instance_group.add()
    return proto.instance_group


def _instances(proto: ModelConfig, count: int) -> None:
    positive(whole=True, instances=count)
    for group in _groups(proto):
        group.count = count


def _gpus(proto: ModelConfig, gpus: object) -> None:
    """True for every GPU, False for the CPU, or a list of GPU ids."""
    if not isinstance(gpus, bool | list | tuple | range):
        raise ConfigError(f"gpus is True (all), False (the CPU) or a list of GPU ids such as [0], got {gpus!r}.")
    for group in _groups(proto):
        group.kind = ModelInstanceGroup.KIND_GPU if gpus else ModelInstanceGroup.KIND_CPU
        group.gpus[:] = [] if isinstance(gpus, bool) else gpus


def _versions(proto: ModelConfig, versions: object) -> None:
    if not isinstance(versions, int | str):
        set_field(proto, "version_policy", {"specific": {"versions": versions}})
    elif versions == "all":
        set_field(proto, "version_policy", {"all": {}})
    elif versions == "latest":
        set_field(proto, "version_policy", {"latest": {"num_versions": 1}})
    else:
        raise ConfigError(f'versions is "all", "latest" or a list of version numbers, got {versions!r}.')


def _warmup(proto: ModelConfig, on: bool) -> None:
    """One request of zeros, with size 1 on open axes, before the model counts as ready."""
    proto.ClearField("model_warmup")
    if not on:
        return
    sample = proto.model_warmup.add(name="zeros", batch_size=1)
    for tensor in proto.input:
        zeros = sample.inputs[tensor.name]
        zeros.data_type = tensor.data_type
        zeros.dims[:] = [max(dim, 1) for dim in tensor.dims]
        zeros.zero_data = True


def _parameters(proto: ModelConfig, values: Mapping[str, object] | None) -> None:
    parameters: dict[str, object] = {}
    for key, value in (values or {}).items():
        if isinstance(value, Mapping | Message):  # in Triton's own form already
            parameters[key] = value
        elif isinstance(value, bool):
            parameters[key] = {"string_value": "true" if value else "false"}
        else:
            parameters[key] = {"string_value": str(value)}
    set_field(proto, "parameters", parameters)


def _decoupled(proto: ModelConfig, on: bool) -> None:
    set_field(proto, "model_transaction_policy", {"decoupled": True} if on else None)


# In the order in which they apply: some read what earlier ones have set.
OPTIONS: dict[str, Callable[[ModelConfig, Any], None]] = {
    "max_batch_size": _max_batch_size,
    "inputs": _inputs,
    "outputs": _outputs,
    "dynamic_batching": _dynamic_batching,
    "queue_delay_ms": _queue_delay,
    "instances": _instances,
    "gpus": _gpus,
    "versions": _versions,
    "warmup": _warmup,
    "parameters": _parameters,
    "decoupled": _decoupled,
}


def apply(proto: ModelConfig, options: Mapping[str, object]) -> None:
    """Set the fields, and then the short options, in place."""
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
