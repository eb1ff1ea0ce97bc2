"""A model's inputs and outputs, and fitting a caller's values to them."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from . import tensors
from .errors import InputError, ModelError, WorkbenchWarning, unknown

Shape = tuple[int, ...]


@dataclass(frozen=True)
class TensorSpec:
    """One input or output. `shape` is the whole shape, with -1 for the batch axis and for any other open axis."""

    name: str
    datatype: str
    shape: Shape
    optional: bool = False

    def __repr__(self) -> str:
        return f"{self.name}: {self.datatype} {list(self.shape)}" + " (optional)" * self.optional


class Specs(tuple[TensorSpec, ...]):
    """Tensor specs in order, which can also be looked up by name."""

    @property
    def names(self) -> list[str]:
        return [spec.name for spec in self]

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        for spec in self:
            if spec.name == key:
                return spec
        raise unknown("tensor", key, self.names)

    def __contains__(self, key: object) -> bool:
        return key in self.names or super().__contains__(key)

    def _ipython_key_completions_(self) -> list[str]:
        return self.names


class Samples(dict[str, Any]):
    """Inputs by name, read from files. Axis 0 counts rows, also for `infer` on a model that does not batch."""

    note = ""  # what was done to the values, such as the scaling of pixels
    names: Sequence[str] = ()  # the file of each row, where each has its own


def matches(shape: Sequence[int], dims: Sequence[int]) -> bool:
    return len(shape) == len(dims) and all(dim in (size, -1) for size, dim in zip(shape, dims, strict=True))


@lru_cache(maxsize=4096)
def fit_row(shape: Shape, dims: Shape) -> Shape | None:
    """`shape` with the axes of size 1 that make it match `dims`, or None."""

    def fill(shape: Shape, dims: Shape) -> Shape | None:
        if len(shape) >= len(dims):
            return shape if matches(shape, dims) else None
        if shape and dims[0] in (shape[0], -1) and (rest := fill(shape[1:], dims[1:])) is not None:
            return (shape[0], *rest)
        return (1, *rest) if dims[0] == 1 and (rest := fill(shape, dims[1:])) is not None else None

    fitted = fill(shape, dims)
    if fitted is None and dims[:1] == (-1,) and -1 not in dims[1:]:
        return fill(shape, (1, *dims[1:]))  # one item along the only open axis
    return fitted


@lru_cache(maxsize=4096)
def fit_request(shape: Shape, whole: Shape, batching: bool) -> Shape | None:
    if matches(shape, whole):
        return shape
    if not batching:
        return fit_row(shape, whole)
    if (row := fit_row(shape, whole[1:])) is not None:
        return (1, *row)
    return (shape[0], *row) if shape and (row := fit_row(shape[1:], whole[1:])) is not None else None


@lru_cache(maxsize=4096)
def _agrees(shape: Shape, expected: Shape) -> bool:
    """Whether a reply has the promised shape, give or take axes of size 1, which Python models often leave out."""
    return matches(shape, expected) or any(
        fit_row(tuple(size for size in shape if size != 1), dims) is not None
        for dims in (expected, tuple(dim for dim in expected if dim != 1))
    )


def misfit(shape: Shape, dims: Shape, what: str = "shape") -> InputError:
    fixed, given = (sorted(size for size in sizes if size > 1) for sizes in (dims, shape))
    fix = "Reshape or resize the data; only axes of size 1 are added for you."
    if len(fixed) > 1 and fixed in (given, sorted(size for size in shape[1:] if size > 1)):
        fix = "The axes may be in another order: transpose the data, which is never done for you."
    return InputError(f"expected {what} {list(dims)}{' (-1 is any size)' * (-1 in dims)}, got {list(shape)}. {fix}")


class Signature:
    """What a model takes and gives, read from its configuration in JSON form."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config
        self.name: str = config.get("name", "")
        self.max_batch_size = int(config.get("max_batch_size", 0))
        self.batching = self.max_batch_size > 0
        self.decoupled = bool(config.get("model_transaction_policy", {}).get("decoupled"))
        self.stateful = "sequence_batching" in config
        self.inputs, self.outputs = (Specs(map(self._spec, config.get(side, ()))) for side in ("input", "output"))
        self.datatypes = {spec.name: spec.datatype for spec in self.inputs}
        self._outputs = {spec.name: spec for spec in self.outputs}
        # A shape tensor describes the whole batch, so it has no batch axis of its own.
        self._unbatched = {tensor["name"] for tensor in config.get("input", ()) if tensor.get("is_shape_tensor")}

    def _spec(self, tensor: Mapping[str, Any]) -> TensorSpec:
        batch = (-1,) * (self.batching and not tensor.get("is_shape_tensor"))
        shape = (*batch, *map(int, tensor.get("dims", ())))
        datatype = tensors.datatype_of(tensor.get("data_type", "TYPE_INVALID"))
        return TensorSpec(tensor["name"], datatype, shape, tensor.get("optional", False))

    def dims(self, spec: TensorSpec) -> Shape:
        """The shape of one row."""
        return spec.shape[1:] if self.batching else spec.shape

    def for_values(self, values: Sequence[Any], rows: bool = False) -> Signature:
        """This signature or, for a server that states none, one that fits these values as they are."""
        if self.inputs or not values:
            return self
        named = values[0] if isinstance(values[0], Mapping) else {f"input_{i}": v for i, v in enumerate(values)}
        inputs, rows = [], rows or type(named) is Samples
        for name, value in named.items():
            if rows and len(value):
                value = value[0] if isinstance(value, list | tuple) else tensors.as_array(value[:1])[0]
            array = tensors.as_array(value)
            plain = {"f": "FP32", "i": "INT32"}.get(array.dtype.kind) if not hasattr(value, "dtype") else None
            inputs.append({"name": name, "data_type": plain or array.dtype, "dims": [-1] * array.ndim})
        return Signature({**self.config, "input": inputs})

    def bind(self, values: Sequence[Any]) -> list[tuple[TensorSpec, Any]]:
        """Pair positional values, or those of one dict or DataFrame, with their inputs."""
        if len(values) == 1 and type(first := values[0]) is not np.ndarray and self._is_named(first):
            names = list(first.keys())
            # A table may have other columns too, unless one of them could be a misspelt input.
            if not (hasattr(first, "columns") and self.datatypes.keys() <= set(names)):
                for name in (name for name in names if name not in self.datatypes):
                    raise unknown("input", name, self.datatypes)
            pairs = [(spec, first[spec.name]) for spec in self.inputs if spec.name in names]
        elif len(values) == len(self.inputs) and values:
            return list(zip(self.inputs, values, strict=True))
        elif len(values) > len(self.inputs):
            raise InputError(f"expected {len(self.inputs)} input(s), {self.inputs.names}, got {len(values)}.")
        else:
            pairs = list(zip(self.inputs, values, strict=False))
        given = [spec for spec, _ in pairs]
        if missing := [spec for spec in self.inputs if spec not in given and not (spec.optional and given)]:
            raise InputError(f"missing input(s) {missing}. Pass {self.inputs.names} in that order, or one dict.")
        return pairs

    def _is_named(self, value: Any) -> bool:
        if hasattr(value, "columns") and hasattr(value, "iloc"):  # else the columns are the features of one input
            return len(self.inputs) > 1 or any(name in self.datatypes for name in value.columns)
        return isinstance(value, Mapping)

    def convert(self, spec: TensorSpec, value: Any) -> np.ndarray:
        array = tensors.as_array(value, text=spec.datatype == "BYTES")
        if array.size > 2**24 and spec.datatype != "BYTES":
            check_size(tensors.wire_size(array, spec.datatype))
        if array.dtype == np.uint8 and tensors.DTYPES[spec.datatype].kind == "f":
            warnings.warn(
                f"model {self.name!r}, input {spec.name!r} takes {spec.datatype} but was given uint8. "
                "Pixels usually need scaling: divide by 255, or cast to float to send them as they are.",
                WorkbenchWarning,
                stacklevel=5,
            )
        return tensors.convert(array, spec.datatype)

    def fit(self, values: Sequence[Any]) -> tuple[dict[str, np.ndarray], int | None]:
        """The arrays of one request, and its batch size if the model batches."""
        arrays, rows = {}, None
        if not self.batching and values and type(values[0]) is Samples:
            if any(len(column) != 1 for column in values[0].values()):
                raise InputError("the data has several rows, and the model does not batch. Use map().")
            values = [{name: column[0] for name, column in values[0].items()}]
        for spec, given in self.bind(values):
            array, batched = given, self.batching and spec.name not in self._unbatched
            try:
                if (
                    type(array) is not np.ndarray
                    or tensors.DATATYPES.get(array.dtype) != spec.datatype
                    or (spec.datatype == "BYTES")
                ):
                    array = self.convert(spec, array)
                shape = fit_request(array.shape, spec.shape, batched)
                meant = isinstance(given, np.ndarray) and shape == array.shape  # some models take empty tensors
                if not array.size and not (meant and (len(array) or not batched)):
                    raise InputError(f"the data is empty; expected shape {list(spec.shape)}.")
                if shape is None:
                    raise misfit(array.shape, spec.shape)
                if batched and shape[0] != rows:
                    rows = self._check_rows(shape[0], rows)
            except InputError as error:
                where = "" if error.row is None else f", row {error.row}"
                raise error.about(f"input {spec.name!r}{where}") from None
            arrays[spec.name] = array if shape == array.shape else array.reshape(shape)
        return arrays, rows

    def _check_rows(self, rows: int, others: int | None) -> int:
        if others is not None:
            raise InputError(f"it has {rows} row(s) where the inputs before it have {others}. Make them equal.")
        if rows > self.max_batch_size:
            raise InputError(
                f"{rows} rows are more than the max_batch_size of {self.max_batch_size}. Use map(), which splits them."
            )
        return rows

    def choose(self, outputs: str | Sequence[str] | None) -> tuple[str, ...]:
        """The names of the outputs asked for; none means all."""
        names = (outputs,) if isinstance(outputs, str) else tuple(dict.fromkeys(outputs or ()))
        for name in names:
            if self.outputs and name not in self._outputs:
                raise unknown("output", name, self._outputs)
        return names

    def check(self, outputs: Mapping[str, np.ndarray], asked: Sequence[str], rows: int | None) -> None:
        """Hold a reply to the configuration, which Triton does not do for Python models."""
        for name in asked or self._outputs:
            spec, array = self._outputs.get(name), outputs.get(name)
            if array is None:
                if self.decoupled or (outputs and not asked):  # a model may have outputs that it gives only sometimes
                    continue
                problem = f"the reply lacks output {name!r} (it has {list(outputs)})"
            elif spec is None:
                continue
            else:
                shape = (rows, *spec.shape[1:]) if rows and not self.decoupled else spec.shape
                if array.dtype == tensors.DTYPES[spec.datatype] and _agrees(array.shape, shape):
                    continue
                problem = (
                    f"output {name!r} should be {spec.datatype} {list(shape)}, "
                    f"but came as {tensors.datatype_of(array.dtype)} {list(array.shape)}"
                )
            raise ModelError(
                f"{problem}. Mend the model or its config; model.check_outputs = False takes replies as they come."
            )


def check_size(size: int) -> None:
    if size > tensors.MAX_BYTES - 2**16:  # the rest is for the request's header
        raise InputError(
            f"the request would take {size / 2**30:.2f} GiB, past Triton's limit of 2 GiB. "
            "Send fewer rows at a time, for example with map()."
        )
