"""TorchScript models, bound to their tensors' names as Triton's PyTorch backend binds them."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import ConfigError, FormatError, require, unknown
from ..signature import TensorSpec
from ..tensors import as_array, datatype_of, objects
from . import Arrays, Graph, Predictor


def files(path: Path) -> dict[str, Path]:
    return {"model.pt": path}


def positions(names: Sequence[str], arguments: Sequence[str] = ()) -> list[int]:
    """Where each tensor goes: by argument name if all match, else by `name__index` if all have one, else in order."""
    if all(name in arguments for name in names):
        return [arguments.index(name) for name in names]
    suffixes = [re.fullmatch(r"\d+", name.partition("__")[2]) for name in names]
    return [int(suffix[0]) for suffix in suffixes if suffix] if all(suffixes) else list(range(len(names)))


def _open(path: Path, device: str = "cpu") -> tuple[Any, list[Any]]:
    torch = require("torch", "torch")
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:  # torch.jit is deprecated
            module = torch.jit.load(file, map_location=device).eval()
    except (RuntimeError, ValueError) as error:
        raise FormatError(
            f"{path} is not TorchScript ({str(error).splitlines()[0][:120]}). "
            "Save the model with torch.jit.script(model).save(path), not torch.save."
        ) from None
    return module, module.forward.schema.arguments[1:]


def _call(module: Any, arguments: list[Any], arrays: Arrays, device: str = "cpu") -> list[np.ndarray]:
    import torch

    def tensor(array: np.ndarray) -> Any:
        if array.dtype == object:
            return [item.decode() if isinstance(item, bytes) else item for item in array.flat]
        return torch.from_numpy(array.copy()).to(device)  # a model may write to its input

    values = {name: tensor(array) for name, array in arrays.items()}
    with torch.inference_mode():
        if _takes_dict(arguments):
            answer = module(values)
        else:
            names = [argument.name for argument in arguments]
            places = positions(list(values), names)
            answer = module(**{names[place]: value for place, value in zip(places, values.values(), strict=True)})
    if isinstance(answer, dict):
        raise ConfigError("forward() returns a dict, and Triton binds outputs by position. Return a tuple.")
    single = torch.is_tensor(answer) or (isinstance(answer, list) and all(isinstance(x, str) for x in answer))
    parts = [answer] if single else answer
    return [objects(part) if isinstance(part, list) else as_array(part) for part in parts]


def _takes_dict(arguments: list[Any]) -> bool:
    return len(arguments) == 1 and arguments[0].type.kind() == "DictType"


def _example_arrays(example: Any, arguments: list[Any]) -> Arrays:
    names = [argument.name for argument in arguments]
    if not isinstance(example, Mapping):
        several = isinstance(example, tuple) or (isinstance(example, list) and hasattr(example[0], "shape"))
        values = list(example) if several else [example]
        if len(values) > len(names):
            raise ConfigError(f"example= has {len(values)} inputs, but forward() takes {names}.")
        example = dict(zip(names, values, strict=False))
    if not _takes_dict(arguments):
        for name in example.keys() - set(names):
            raise unknown("forward() argument", name, names)
        example = {name: example[name] for name in names if name in example}
    arrays = {name: as_array(value) for name, value in example.items()}
    plain = {name for name, value in example.items() if not hasattr(value, "dtype") and arrays[name].dtype == float}
    return {name: array.astype(np.float32) if name in plain else array for name, array in arrays.items()}


def graph(path: Path, example: Any = None, dynamic_axes: Mapping[str, Sequence[int]] | None = None) -> Graph:
    """TorchScript states no types or shapes, so run the example, a larger batch, and longer dynamic axes."""
    module, arguments = _open(path)
    if example is None:
        raise ConfigError(
            f"{path}: TorchScript states no types or shapes. Pass example=, one batch of input for "
            f"forward({', '.join(argument.name for argument in arguments)}): an array, a tuple of them or a dict."
        )
    arrays = _example_arrays(example, arguments)
    axes = dict(dynamic_axes or {})
    longer = dict(arrays)
    for name, opened in axes.items():
        if name not in arrays:
            raise unknown("input", name, arrays)
        for axis in opened:
            longer[name] = np.concatenate([longer[name]] * 2, axis)
    try:
        answers = _call(module, arguments, arrays)
        stretched = _call(module, arguments, longer) if axes else answers
    except Exception as error:
        shapes = {name: f"{array.dtype}{list(array.shape)}" for name, array in arrays.items()}
        raise ConfigError(f"{path} fails on the example {shapes}: {str(error).strip().splitlines()[-1]}") from None
    batches = _batches(module, arguments, arrays, answers)

    def spec(name: str, array: np.ndarray, other: np.ndarray) -> TensorSpec:
        shape = [size if size == grown else -1 for size, grown in zip(array.shape, other.shape, strict=True)]
        return TensorSpec(name, datatype_of(array.dtype), (-1, *shape[1:]) if batches else tuple(shape))

    return Graph(
        [spec(name, array, longer[name]) for name, array in arrays.items()],
        [spec(f"OUTPUT__{index}", *pair) for index, pair in enumerate(zip(answers, stretched, strict=True))],
        batches,
    )


def _batches(module: Any, arguments: list[Any], arrays: Arrays, answers: list[np.ndarray]) -> bool:
    """Whether the example's rows keep their answers when other rows join them."""
    if any(array.dtype == object or not array.ndim for array in (*arrays.values(), *answers)):
        return False  # Triton's PyTorch backend takes text only as a flat list
    rows = len(next(iter(arrays.values())))
    joined = {name: np.concatenate([x, np.ones_like(x), np.zeros_like(x)]) for name, x in arrays.items()}
    try:
        larger = _call(module, arguments, joined)
    except Exception:
        return False
    return all(
        len(alone) == rows
        and together.shape == (3 * rows, *alone.shape[1:])
        and np.allclose(together[:rows], alone, rtol=1e-2, atol=1e-3, equal_nan=True)
        for alone, together in zip(answers, larger, strict=True)
    )


def has_gpu() -> bool:
    return bool(require("torch", "torch").cuda.is_available())


def load(path: Path, inputs: Sequence[str], outputs: Sequence[str], threads: int, gpu: int | None) -> Predictor:
    torch = require("torch", "torch")
    device = "cpu" if gpu is None else f"cuda:{gpu}"
    module, arguments = _open(path, device)
    needed = sum(not argument.has_default_value() for argument in arguments)
    if not _takes_dict(arguments) and not needed <= len(inputs) <= len(arguments):
        names = [argument.name for argument in arguments]
        raise ConfigError(f"{path}: forward() takes {names}, but the config has the inputs {list(inputs)}.")
    places = dict(zip(outputs, positions(outputs), strict=True))

    def predict(arrays: Arrays) -> Arrays:
        before = torch.get_num_threads()
        if before != threads:
            torch.set_num_threads(threads)
        try:
            answers = _call(module, arguments, {name: arrays[name] for name in inputs}, device)
        finally:
            if before != threads:  # the setting is the whole process's, and the notebook may train too
                torch.set_num_threads(before)
        if max(places.values()) >= len(answers):
            raise ConfigError(f"forward() returns {len(answers)} tensor(s), too few for the outputs {list(places)}.")
        return {name: np.atleast_1d(answers[place]) for name, place in places.items()}

    return predict
