"""What a reader is given, and what it returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError, unknown
from .. import binding
from ..shapes import Shape, fit_request, fit_row, misfit
from ..signature import Signature
from ..specs import TensorSpec

Column = np.ndarray | list[np.ndarray]  # axis 0, or the list, counts rows


@dataclass
class Part:
    """The rows of one file or folder, by input name, and what else is known about them."""

    columns: dict[str, Column]
    notes: list[str] = field(default_factory=list)  # about this file, such as what was not read
    names: list[str] = field(default_factory=list)  # the file of each row, for images
    sequences: list[range] = field(default_factory=list)  # the rows of each stream
    expected: dict[str, Column] = field(default_factory=dict)  # by output name
    blank_lines: list[int] = field(default_factory=list)  # of a text file, counted from 1
    line_count: int = 0
    treatment: str = ""  # what was done to the values, in a sentence
    path: Path = field(default_factory=Path)

    @property
    def row_count(self) -> int:
        return max(map(len, self.columns.values()), default=0)


@dataclass
class Target:
    """The model that a file is read for, and what the caller said about the file."""

    signature: Signature
    shapes: Mapping[str, Shape]  # of one row, where the caller fixed it
    chosen: TensorSpec | None = None  # the input that the caller named for this file
    paths: Sequence[Path] = ()  # all the files of the call
    place: int = 0  # of this file in `paths`; for a model that states no inputs, of its first tensor

    def one(self) -> TensorSpec:
        """The input for a file that holds one tensor with no name."""
        inputs = self.signature.inputs
        if self.chosen is not None:
            return self.chosen
        if not inputs:
            return unstated_input(f"input_{self.place}")
        if len(inputs) > 1 and len(self.paths) > 1:
            return self.by_place(len(self.paths))[self.place]
        required = [spec for spec in inputs if not spec.optional] or list(inputs)
        if len(required) > 1:
            raise InputError(f"it holds one tensor, and the model takes {inputs.names}. Give a file for each.")
        return required[0]

    def by_place(self, count: int) -> list[TensorSpec]:
        """The inputs for tensors that have an order but no names."""
        if not self.signature.inputs:
            return [unstated_input(f"input_{self.place + index}") for index in range(count)]
        inputs = self.signature.inputs
        if len(inputs) > 1 and not self.signature.ordered:
            raise binding.unknown_order(inputs, "Pass the files in a dict by input name, or as NAME=FILE.")
        return [spec for spec, _ in self.signature.bind([np.empty(0)] * count)]

    def dims(self, spec: TensorSpec) -> Shape:
        """The shape of one row."""
        if not self.signature.inputs:
            return self.shapes.get(spec.name, spec.shape)
        return self.shapes.get(spec.name, self.signature.dims(spec))

    def rows(self, spec: TensorSpec, array: np.ndarray) -> np.ndarray:
        """An array that is one sample or many, with axis 0 counting them."""
        if not self.signature.inputs:
            return array[None]
        try:
            shape = fit_request(array.shape, (-1, *self.dims(spec)), True)
            if shape is None:
                raise misfit(array.shape, self.dims(spec), "one or more rows of shape")
            return self.signature.convert(spec, array).reshape(shape)
        except InputError as error:
            where = "" if error.row is None else f", row {error.row}"
            raise error.about(f"input {spec.name!r}{where}") from None

    def row(self, spec: TensorSpec, values: object, shape: Shape | None = None) -> np.ndarray:
        """One sample from its values. Flat ones fill `shape`, or else the input's; nested ones are never reshaped."""
        dims = self.dims(spec) if shape is None else self.signature.dims(spec)
        try:
            array = self.signature.convert(spec, values)
            array = _fill(array, dims if shape is None else shape)
            fitted = fit_row(array.shape, dims)
            if fitted is None:
                raise misfit(array.shape, dims)
        except InputError as error:
            error.row = None  # it counts the values of this sample, not rows
            raise error.about(f"{self._side(spec)} {spec.name!r}") from None
        return array.reshape(fitted)

    def _side(self, spec: TensorSpec) -> str:
        return "output" if any(spec is output for output in self.signature.outputs) else "input"


def _fill(array: np.ndarray, shape: Shape) -> np.ndarray:
    is_flat = array.ndim < 2 or array.size in array.shape
    if array.ndim > 1 and fit_row(array.shape, shape) is not None:
        return array
    if not is_flat:
        if array.shape[0] == 1:
            return _fill(array[0], shape)
        raise misfit(array.shape, shape)
    if shape.count(-1) > 1:
        raise InputError(
            f"{array.size} values do not say how to fill the shape {list(shape)}, which has several open axes. "
            'Pass shapes={name: dims} (--shape), or give each JSON entry a "shape".'
        )
    try:
        return array.reshape(shape)
    except ValueError:
        raise InputError(f"{array.size} values do not fill the shape {list(shape)}.") from None


def unstated_input(name: str) -> TensorSpec:
    """An input of a model that does not say what it takes."""
    return TensorSpec(name, "FP32", (-1,))


def as_shape(dims: Any, what: str) -> Shape:
    """A shape that a user wrote, in which -1 is an open axis."""
    sizes = list(dims) if isinstance(dims, list | tuple | np.ndarray) else [dims]
    if not all(isinstance(size, int | np.integer) and not isinstance(size, bool) and size >= -1 for size in sizes):
        raise InputError(f"{what} takes a list of whole numbers, such as [3, 224, 224], got {dims!r:.60}.")
    return tuple(map(int, sizes))


def check_shapes(shapes: object, signature: Signature) -> dict[str, Shape]:
    """The `shapes=` option, held to the model's inputs."""
    if shapes is None:
        return {}
    if not isinstance(shapes, Mapping):
        raise InputError(f"shapes= takes a dict by input name, such as {{'x': [2, 3]}}, got {shapes!r:.60}.")
    checked = {name: as_shape(dims, f"shapes= for {name!r}") for name, dims in shapes.items()}
    if not signature.inputs:
        return checked
    for name, shape in checked.items():
        if name not in signature.inputs.names:
            raise unknown("input", name, signature.inputs.names).about("shapes=")
        dims = signature.dims(signature.inputs[name])
        fitted = fit_row(shape, dims)
        if fitted is None:
            raise InputError(
                f"shapes= gives input {name!r} the shape {list(shape)}, but one row of it is {list(dims)}. "
                "Give the shape of one row, and change only the axes of -1."
            )
        checked[name] = fitted
    return checked


def listed(items: Sequence[object], limit: int = 10) -> str:
    """The first of some names or numbers, for a note."""
    text = ", ".join(map(repr, items[:limit]))
    return text if len(items) <= limit else f"{text} and {len(items) - limit} more"
