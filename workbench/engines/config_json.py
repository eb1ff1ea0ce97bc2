"""The parts of a config's JSON form that concern a model's files, which `Description` does not cover."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

Fields = Mapping[str, Any]  # a config, or a message inside one, as Triton hands it to a backend


def max_batch_size(config: Fields) -> int:
    return int(config.get("max_batch_size", 0))


def names(config: Fields, side: str) -> list[str]:
    """`side` is "input" or "output"."""
    return [tensor.get("name", "") for tensor in config.get(side, ())]


def model_dims(tensor: Fields) -> list[int]:
    """A tensor's dims as the model sees them, which is after any `reshape`."""
    dims = tensor["reshape"].get("shape", ()) if "reshape" in tensor else tensor.get("dims", ())
    return [int(dim) for dim in dims]


def states(config: Fields) -> list[Fields]:
    return list(config.get("sequence_batching", {}).get("state", ()))


def supplied_inputs(config: Fields) -> list[str]:
    """The inputs that Triton feeds by itself."""
    supplied = names(config.get("sequence_batching", {}), "control_input")
    supplied += [state.get("input_name", "") for state in states(config)]
    for entry in config.get("batch_input", ()):
        supplied += entry.get("target_name", ())
    return supplied
