"""A model's inputs and outputs, and fitting a caller's values to them."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .. import tensors
from ..errors import InputError, ModelError, WorkbenchWarning, unknown
from . import binding, repeats
from .shapes import Shape, agrees, fit_request, fit_row, misfit
from .specs import Samples, Specs, TensorSpec

UNKNOWN_LIMIT = 2**31  # a max_batch_size that no config can have: axis 0 is open, and may or may not count rows


class Signature:
    """What a model takes and gives, read from its configuration in JSON form."""

    def __init__(self, config: Mapping[str, Any], ordered: bool = True) -> None:
        """`ordered` says whether the inputs are known to stand in their author's order."""
        self._config = config
        self.ordered = ordered
        self.name: str = config.get("name", "")
        self.max_batch_size = int(config.get("max_batch_size", 0))
        self.batching = self.max_batch_size > 0
        self.unknown_limit = self.max_batch_size == UNKNOWN_LIMIT
        self.decoupled = bool(config.get("model_transaction_policy", {}).get("decoupled"))
        # Triton itself makes the sequences of an iterative model, each from one plain request.
        self.stateful = "sequence_batching" in config and not config["sequence_batching"].get("iterative_sequence")
        inputs = config.get("input", ())
        outputs = config.get("output", ())
        # A shape input describes the whole batch, so it has no batch axis of its own. A shape output has one.
        self.shape_inputs = {tensor["name"] for tensor in inputs if tensor.get("is_shape_tensor")}
        self.inputs = Specs(_spec(tensor, self.is_batched(tensor["name"])) for tensor in inputs)
        self.outputs = Specs(_spec(tensor, self.batching) for tensor in outputs)
        self.formats: dict[str, str] = {tensor["name"]: tensor["format"] for tensor in inputs if "format" in tensor}
        self.label_files: dict[str, str] = {
            tensor["name"]: tensor["label_filename"] for tensor in outputs if tensor.get("label_filename")
        }
        self.datatypes = {spec.name: spec.datatype for spec in self.inputs}
        self.output_datatypes = {spec.name: spec.datatype for spec in self.outputs}
        self._outputs = {spec.name: spec for spec in self.outputs}

    def is_batched(self, name: str) -> bool:
        """Whether an input has the batch axis."""
        return self.batching and name not in self.shape_inputs

    def dims(self, spec: TensorSpec) -> Shape:
        """The shape of one row."""
        return spec.shape[1:] if self.is_batched(spec.name) else spec.shape

    def unbatched(self) -> Signature:
        """The same tensors, with axis 0 as a part of each row."""
        sides = {
            side: [{"name": spec.name, "data_type": spec.datatype, "dims": spec.shape} for spec in specs]
            for side, specs in (("input", self.inputs), ("output", self.outputs))
        }
        return Signature({**self._config, **sides, "max_batch_size": 0}, self.ordered)

    def for_values(self, values: Sequence[Any], rows: bool = False) -> Signature:
        """This signature or, for a server that states none, one that fits these values as they are."""
        if self.inputs or not values:
            return self
        named = values[0] if isinstance(values[0], Mapping) else {f"input_{i}": v for i, v in enumerate(values)}
        inputs = []
        rows = rows or type(named) is Samples
        for name, value in named.items():
            if rows and len(value):
                value = value[0] if isinstance(value, list | tuple) else tensors.as_array(value[:1])[0]
            array = tensors.as_array(value)
            plain = {"f": "FP32", "i": "INT32"}.get(array.dtype.kind) if not hasattr(value, "dtype") else None
            inputs.append({"name": name, "data_type": plain or array.dtype, "dims": [-1] * array.ndim})
        base = self.unbatched() if self.unknown_limit and not rows else self
        return Signature({**base._config, "input": inputs})

    def bind(
        self,
        values: Sequence[object],
        keywords: Mapping[str, object] | None = None,
        rows: bool = False,
        padded: bool = False,
    ) -> list[tuple[TensorSpec, Any]]:
        """Pair values with their inputs: by place, by keyword, or from one dict or DataFrame.

        With `rows`, axis 0 of each value counts rows; with `padded`, their shapes say nothing of their inputs.
        """
        if len(values) == 1 and binding.has_names(self.inputs, values[0]):
            return binding.by_name(self.inputs, binding.named_values(self.inputs, values[0]), keywords)
        if self.ordered and not keywords and len(values) == len(self.inputs) > 0:
            return list(zip(self.inputs, values, strict=True))
        places = self.inputs
        if not self.ordered:
            places = Specs(spec for spec in self.inputs if spec.name not in (keywords or ()))
            samples = list(values)
            for place, (spec, value) in enumerate(zip(places, values, strict=False)):
                if rows and repeats.is_one_value(value, self.dims(spec)):
                    samples[place] = [value]
            binding.refuse_swaps(places, samples, lambda spec, shape: padded or self._takes(spec, shape, rows), rows)
        return binding.by_name(self.inputs, binding.by_place(places, values), keywords)

    def _takes(self, spec: TensorSpec, shape: Shape, row: bool) -> bool:
        if row:
            return fit_row(shape, self.dims(spec)) is not None
        return fit_request(shape, spec.shape, self.is_batched(spec.name)) is not None

    def convert(self, spec: TensorSpec, value: object) -> np.ndarray:
        array = tensors.as_array(value, spec.datatype)
        if array.size > 2**24 and spec.datatype != "BYTES":
            tensors.check_size(tensors.wire_size(array, spec.datatype))
        if array.dtype == np.uint8 and tensors.DTYPES[spec.datatype].kind == "f":
            warnings.warn(
                f"model {self.name!r}, input {spec.name!r} takes {spec.datatype} but was given uint8. "
                "Pixels usually need scaling: divide by 255, or cast to float to send them as they are.",
                WorkbenchWarning,
                stacklevel=5,
            )
        return tensors.convert(array, spec.datatype)

    def fit(
        self, values: Sequence[object], keywords: Mapping[str, object] | None = None
    ) -> tuple[dict[str, np.ndarray], int | None]:
        """The arrays of one request, and its batch size if the model batches."""
        arrays = {}
        rows = None
        lone = []  # the inputs that were given one value, which any rows beside them share
        if not self.batching and values and type(values[0]) is Samples:
            if any(len(column) != 1 for column in values[0].values()):
                raise InputError("the data has several rows, and the model does not batch. Use map().")
            values = [{name: column[0] for name, column in values[0].items()}]
        pairs = self.bind(values, keywords)
        for spec, given in pairs:
            array = given
            batched = self.batching and spec.name not in self.shape_inputs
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
                if batched and len(pairs) > 1 and shape != array.shape and repeats.is_one_value(given, spec.shape[1:]):
                    lone.append(spec.name)
                elif batched and shape[0] != rows:
                    rows = self._check_rows(shape[0], rows)
            except InputError as error:
                where = "" if error.row is None else f", row {error.row}"
                raise error.about(f"input {spec.name!r}{where}") from None
            arrays[spec.name] = array if shape == array.shape else array.reshape(shape)
        for name in lone:
            rows = rows or 1
            arrays[name] = arrays[name].repeat(rows, axis=0)
        return arrays, None if self.unknown_limit else rows

    def open_rows(self, arrays: Mapping[str, np.ndarray]) -> int | None:
        """For a model that does not batch: the length of axis 0, if it is open in every tensor and these share it."""
        if any(spec.shape[:1] != (-1,) for spec in (*self.inputs, *self.outputs)):
            return None
        lengths = {len(array) for array in arrays.values()}
        return lengths.pop() if len(lengths) == 1 else None

    def _check_rows(self, rows: int, others: int | None) -> int:
        if others is not None and not self.unknown_limit:
            raise InputError(f"it has {rows} row(s) where the inputs before it have {others}. {repeats.ADVICE}")
        if rows > self.max_batch_size:
            raise InputError(
                f"{rows} rows are more than the max_batch_size of {self.max_batch_size}. Use map(), which splits them."
            )
        return rows

    def choose(self, outputs: str | Sequence[str] | None) -> tuple[str, ...]:
        """The names of the outputs asked for; none means all."""
        if not isinstance(outputs, Iterable | None):
            raise InputError(f"outputs are chosen by name, got {outputs!r}. The names are {self.outputs.names}.")
        names = (outputs,) if isinstance(outputs, str) else tuple(dict.fromkeys(outputs or ()))
        for name in names:
            if self.outputs and name not in self._outputs:
                raise unknown("output", name, self._outputs)
        return names

    def check(self, outputs: Mapping[str, np.ndarray], asked: Sequence[str], rows: int | None) -> None:
        """Hold a reply to the configuration, which Triton does not do for Python models."""
        for name in asked or self._outputs:
            spec = self._outputs.get(name)
            array = outputs.get(name)
            if array is None:
                if self.decoupled or (outputs and not asked):  # a model may have outputs that it gives only sometimes
                    continue
                problem = f"the reply lacks output {name!r} (it has {list(outputs)})"
            elif spec is None:
                continue
            else:
                shape = (rows, *spec.shape[1:]) if rows and not (self.decoupled or self.unknown_limit) else spec.shape
                if array.dtype == tensors.DTYPES[spec.datatype] and self._has_shape(array, shape):
                    continue
                problem = (
                    f"output {name!r} should be {spec.datatype} {list(shape)}, "
                    f"but came as {tensors.datatype_of(array.dtype)} {list(array.shape)}"
                )
            raise ModelError(
                f"{problem}. Mend the model or its config; model.check_outputs = False takes replies as they come."
            )

    def _has_shape(self, array: np.ndarray, shape: Shape) -> bool:
        # A decoupled model answers each request apart, and some leave out the batch axis.
        return agrees(array.shape, shape) or (self.decoupled and self.batching and agrees(array.shape, shape[1:]))


def _spec(tensor: Mapping[str, Any], batched: bool) -> TensorSpec:
    dims = tuple(map(int, tensor.get("dims", ())))
    datatype = tensors.datatype_of(tensor.get("data_type", "TYPE_INVALID"))
    return TensorSpec(tensor["name"], datatype, (-1, *dims) if batched else dims, tensor.get("optional", False))
