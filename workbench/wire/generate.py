"""Triton's `generate_stream`: a request and its replies as flat JSON objects, with no datatypes or shapes.

Each side works those out from the model's signature. What either could get wrong is refused before it is sent.
"""

from __future__ import annotations

import json
import math
from decimal import Decimal
from typing import Any

import numpy as np

from ..errors import FormatError, InputError, ModelError, WorkbenchError
from ..tensors import json_values
from ..tensors.json_values import EXACT_WHOLE, USE_GRPC
from ..tensors.shapes import Shape
from ..tensors.signature import Signature
from ..tensors.specs import TensorSpec
from . import refusals
from .address import Address
from .seam import Arrays, Call, Reply

_REQUEST_FIELDS = ("id", "parameters")
_REPLY_FIELDS = ("id", "model_name", "model_version")
_NOT_IN_JSON = ("FP16", "BF16")


def request_body(call: Call, arrays: Arrays) -> bytes:
    signature = call.signature
    assert signature is not None
    parameters = json.loads(call.parameters)
    _check_options(call, signature, parameters)
    fields: dict[str, object] = {"id": call.id} if call.id else {}
    if parameters:
        fields["parameters"] = parameters
    if not signature.inputs or not signature.outputs:
        raise _cannot_carry("tensors that the model does not state")
    for name, array in arrays.items():
        fields[name] = _input_values(signature.inputs[name], array)
    one_row = all(len(array) == 1 for name, array in arrays.items() if signature.is_batched(name))
    for spec in signature.outputs:
        _check_output(spec, call, known_axes=1 if signature.batching and one_row else 0)
    return json_values.dumps(fields)


def _cannot_carry(what: str, other_fix: str = "") -> InputError:
    return InputError(f"a stream over HTTP cannot carry {what}. {USE_GRPC}{other_fix}")


def _check_options(call: Call, signature: Signature, parameters: dict[str, Any]) -> None:
    """This route hands every parameter to the model, also those that Triton itself should act on."""
    if call.top_k:
        raise _cannot_carry("top_k")
    if "sequence_id" in parameters:
        raise _cannot_carry("a sequence")
    for name, value in parameters.items():
        if name in ("priority", "timeout") or name in signature.datatypes:
            raise _cannot_carry(f"the parameter {name!r}")
        if (type(value) is int and value >= 2**63) or (type(value) is float and not _is_read_exactly(value)):
            raise _cannot_carry(f"all digits of the parameter {name!r}, {value}", " Or round it to 15 digits.")


def _is_read_exactly(value: float) -> bool:
    """Triton reads a number as its digits times a power of ten, which is exact only if a double holds both."""
    _, digits, exponent = Decimal(repr(value)).as_tuple()
    if not isinstance(exponent, int):  # NaN or infinity
        return True
    return int("".join(map(str, digits))) < EXACT_WHOLE and abs(exponent) <= 22


def _input_values(spec: TensorSpec, array: np.ndarray) -> list[Any]:
    if spec.name in _REQUEST_FIELDS:
        raise _cannot_carry(f"an input named {spec.name!r}")
    if spec.datatype in _NOT_IN_JSON:
        raise _cannot_carry(f"input {spec.name!r}, which is {spec.datatype}")
    if not array.size:
        raise _cannot_carry(f"input {spec.name!r} when it is empty")
    guessed = _shape_of(array.size, spec.shape)
    if guessed != array.shape:
        raise _cannot_carry(
            f"the shape {list(array.shape)} of input {spec.name!r}, which would be read as {list(guessed or ())}"
        )
    values = json_values.to_values(array, spec.datatype, strict=False)
    if spec.datatype == "FP64":
        inexact = [value for value in values if not _is_read_exactly(value)]
        if inexact:
            raise _cannot_carry(f"all digits of {inexact[0]} in input {spec.name!r}, which is FP64")
    return values


def _check_output(spec: TensorSpec, call: Call, known_axes: int) -> None:
    """The server sends every output, whichever are asked for."""
    if spec.datatype in _NOT_IN_JSON:
        raise _cannot_carry(f"output {spec.name!r}, which is {spec.datatype}")
    if call.outputs and spec.name not in call.outputs:
        return
    without = " Or leave it out with outputs=."
    if spec.name in _REPLY_FIELDS and (spec.name != "id" or call.id):
        raise _cannot_carry(f"an output named {spec.name!r}", without)
    if spec.shape[known_axes:].count(-1) > 1:
        raise _cannot_carry(
            f"the shape of output {spec.name!r}, since {list(spec.shape)} has several open axes", without
        )


def _shape_of(count: int, dims: Shape) -> Shape | None:
    """Triton's rule: the last open axis takes what the fixed ones leave, and the other open axes are 1."""
    shape = [1 if size == -1 else size for size in dims]
    open_axes = [axis for axis, size in enumerate(dims) if size == -1]
    if open_axes:
        shape[open_axes[-1]] = count // max(math.prod(shape), 1)
    return tuple(shape) if math.prod(shape) == count else None


def decode(address: Address, data: bytes, call: Call) -> Reply:
    """One event's reply, or the model's error."""
    assert call.signature is not None
    try:
        fields = json_values.loads(data)
    except (ValueError, RecursionError):
        fields = None
    if isinstance(fields, dict) and "error" in fields and "model_name" not in fields:
        raise refusals.from_message(address.redact(str(fields["error"])))
    if not isinstance(fields, dict) or "model_name" not in fields:
        raise FormatError(
            f"an event of the stream is not a reply: {address.redact(data.decode(errors='replace')):.200}"
        )
    del fields["model_name"]
    version = str(fields.pop("model_version", ""))
    if call.id:
        fields.pop("id", None)
    outputs = {}
    for spec in call.signature.outputs:
        if spec.name in fields:
            values = fields.pop(spec.name)
            if not call.outputs or spec.name in call.outputs:
                outputs[spec.name] = _output(spec, values)
    return Reply(outputs, call.id, version, fields)


def _output(spec: TensorSpec, values: object) -> np.ndarray:
    try:
        flat = json_values.from_values(values, spec.datatype, exact=True)
    except WorkbenchError as error:
        raise error.about(f"output {spec.name!r}") from None
    shape = _shape_of(flat.size, spec.shape)
    if shape is None:
        raise ModelError(
            f"output {spec.name!r} should have the shape {list(spec.shape)}, but came with {flat.size} value(s). "
            "Mend the model or its config."
        )
    return flat.reshape(shape)
