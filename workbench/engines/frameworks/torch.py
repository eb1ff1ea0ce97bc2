"""TorchScript models, bound to their tensors' names as Triton's PyTorch backend binds them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...errors import ConfigError, FormatError, require, unknown
from ...tensors import as_array, datatype_of, objects
from ...tensors.specs import TensorSpec
from . import Arrays, DynamicAxes, Graph, Predictor, last_line, name_example, torchscript

if TYPE_CHECKING:
    from torch import Tensor

_FIRST_PROCESS = os.getpid()


def files(path: Path) -> dict[str, Path]:
    return {"model.pt": path}


def needs_own_process(path: Path) -> bool:
    forward = torchscript.read(path)
    return forward is not None and forward.loops


def positions(names: Sequence[str], arguments: Sequence[str] = ()) -> list[int]:
    """Where each tensor goes: by argument name if all match, else by `name__index` if all have one, else in order."""
    if all(name in arguments for name in names):
        return [arguments.index(name) for name in names]
    suffixes = [name.partition("__")[2] or "0" for name in names]  # Triton reads "name__" as "name__0"
    if all("__" in name for name in names) and all(suffix.isdecimal() for suffix in suffixes):
        return [int(suffix) for suffix in suffixes]
    return list(range(len(names)))


class _Module:
    """A loaded module that Triton could serve. Like Triton, this leaves it in the mode in which it was saved."""

    def __init__(self, path: Path, device: str = "cpu") -> None:
        self.torch = require("torch", "torch")
        self.device = device
        try:
            with warnings.catch_warnings(action="ignore"), path.open("rb") as file:  # torch.jit is deprecated
                self.module = self.torch.jit.load(file, map_location=device)
        except (RuntimeError, ValueError) as error:
            raise FormatError(
                f"{path} is not TorchScript ({str(error).splitlines()[0][:120]}). "
                "Save the model with torch.jit.script(model).save(path), not torch.save."
            ) from None
        forward = torchscript.read(path)
        if forward is None:
            raise FormatError(f"{path} has no forward(). Save a module with torch.jit.script(model).save(path).")
        refusals = [f"{problem} {fix}" for _, problem, fix in forward.refusals()]
        if refusals:
            raise ConfigError(f"{path}: {' '.join(dict.fromkeys(refusals))}")
        self.arguments = list(forward.arguments)
        self.takes_dict = forward.takes_dict

    def _value(self, array: np.ndarray) -> Tensor | list[str]:
        if array.dtype == object:
            return [item.decode() if isinstance(item, bytes) else item for item in array.flat]
        return self.torch.from_numpy(array.copy()).to(self.device)  # a model may write to its input

    def _array(self, value: object) -> np.ndarray:
        if self.torch.is_tensor(value):
            return as_array(value).copy()  # it may be a buffer of the module, which the next run overwrites
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            return objects(value)
        raise ConfigError(f"forward() returns a {type(value).__name__}, which Triton refuses. Return only tensors.")

    def __call__(self, arrays: Arrays) -> list[np.ndarray]:
        values = {name: self._value(array) for name, array in arrays.items()}
        with self.torch.inference_mode():
            if self.takes_dict:
                answer = self.module(values)
            else:
                names = [self.arguments[place] for place in positions(list(values), self.arguments)]
                answer = self.module(**dict(zip(names, values.values(), strict=True)))
        return [self._array(value) for value in (answer if isinstance(answer, tuple) else [answer])]


class NoAxes(ConfigError):
    """`forward` gave a 0-d tensor."""


def _require_axes(name: str, array: np.ndarray) -> np.ndarray:
    if not array.ndim:
        raise NoAxes(" ".join(torchscript.no_axes(name)))
    return array


def _example_arrays(example: object, module: _Module) -> Arrays:
    if not module.takes_dict:
        values = name_example(example, module.arguments)
    elif isinstance(example, Mapping):
        values = dict(example)
    else:
        raise ConfigError("forward() takes a dict of tensors, so example= must be a dict of arrays.")
    if not module.takes_dict and len(values) < len(module.arguments):
        raise ConfigError(
            f"example= has {list(values)}, but forward() takes {module.arguments}, and Triton passes every argument, "
            "with a default or not. Give them all, or save a wrapper module whose forward() takes fewer."
        )
    arrays = {}
    for name, value in values.items():
        array = as_array(value)
        plain_floats = not hasattr(value, "dtype") and array.dtype == float
        arrays[name] = array.astype(np.float32) if plain_floats else array
    return arrays


def _doubled(arrays: Arrays, axes: DynamicAxes) -> Arrays:
    longer = dict(arrays)
    for name, opened in axes.items():
        if name not in arrays:
            raise unknown("input", name, arrays)
        for axis in opened:
            longer[name] = np.concatenate([longer[name]] * 2, axis)
    return longer


def _spec(name: str, arrays: Sequence[np.ndarray]) -> TensorSpec:
    """A tensor whose axes are open where these values of it differ."""
    shapes = [array.shape for array in arrays if array.ndim == arrays[0].ndim]
    shape = tuple(sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes, strict=True))
    return TensorSpec(name, datatype_of(arrays[0].dtype), shape)


def graph(path: Path, example: object = None, dynamic_axes: DynamicAxes | None = None) -> Graph:
    """TorchScript states no types or shapes, so run the example, longer dynamic axes, and more rows."""
    module = _Module(path)
    if example is None:
        raise ConfigError(
            f"{path}: TorchScript states no types or shapes. Pass example=, one batch of input for "
            f"forward({', '.join(module.arguments)}): an array, a tuple of them or a dict."
        )
    arrays = _example_arrays(example, module)
    given = [arrays, _doubled(arrays, dynamic_axes)] if dynamic_axes else [arrays]
    try:
        answers = [module(batch) for batch in given]
    except Exception as error:
        shapes = {name: f"{array.dtype}{list(array.shape)}" for name, array in arrays.items()}
        raise ConfigError(f"{path} fails on the example {shapes}: {last_line(error)}") from None
    for index, array in enumerate(answers[0]):
        _require_axes(f"OUTPUT__{index}", array)

    counts_other = ""
    # Triton's PyTorch backend takes text only as a flat list, so a model with text has no batch axis.
    if all(array.dtype != object and array.ndim for array in (*arrays.values(), *answers[0])):
        more_rows = _doubled(arrays, dict.fromkeys(arrays, (0,)))
        try:
            answers.append(module(more_rows))
            given.append(more_rows)
        except Exception as error:
            counts_other = f"it fails on twice the rows of the example ({last_line(error)})"
    return Graph(
        [_spec(name, [batch[name] for batch in given]) for name in arrays],
        [_spec(f"OUTPUT__{index}", values) for index, values in enumerate(zip(*answers, strict=True))],
        counts_other=counts_other,
        example=arrays,
    )


def has_gpu() -> bool:
    return bool(require("torch", "torch").cuda.is_available())


def load(path: Path, inputs: Sequence[str], outputs: Sequence[str], threads: int, gpu: int | None) -> Predictor:
    module = _Module(path, "cpu" if gpu is None else f"cuda:{gpu}")
    torch = module.torch
    if not module.takes_dict and len(inputs) != len(module.arguments):
        raise ConfigError(f"{path}: forward() takes {module.arguments}, but the config has the inputs {list(inputs)}.")
    places = dict(zip(outputs, positions(outputs), strict=True))
    if os.getpid() != _FIRST_PROCESS:
        threads = 1  # in a forked child, OpenMP would wait for ever for the parent's threads

    def predict(arrays: Arrays) -> Arrays:
        before = torch.get_num_threads()
        try:
            if before != threads:
                torch.set_num_threads(threads)
            answers = module({name: arrays[name] for name in inputs})
        finally:
            if before != threads:  # the setting is the whole process's, and the notebook may train too
                torch.set_num_threads(before)
        if max(places.values()) >= len(answers):
            raise ConfigError(f"forward() returns {len(answers)} tensor(s), too few for the outputs {list(places)}.")
        return {name: _require_axes(name, answers[place]) for name, place in places.items()}

    return predict
