"""Which of a caller's values is meant for which input."""

from __future__ import annotations

import difflib
import keyword
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from .. import tensors
from ..errors import InputError, WorkbenchError, nearest, unknown
from .shapes import Shape
from .specs import Specs, TensorSpec
from .tables import as_pandas


def split_keywords(
    inputs: Collection[str], positional: bool, keywords: Mapping[str, object], options: Collection[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords that are inputs, and those that are options.

    A name that could be either, such as `top_k`, is an input if the call gives its inputs by keyword.
    """
    for name in keywords:
        if name not in inputs and name not in options:
            raise InputError(f"there is no input or option {name!r}. {nearest(name, [*inputs, *options])}")
    by_keyword = not positional or any(name not in options for name in keywords)
    named = {name: value for name, value in keywords.items() if by_keyword and name in inputs}
    return named, {name: value for name, value in keywords.items() if name not in named}


def _column_names(value: object) -> list[Hashable] | None:
    """The names in a table or in a named tuple, or None for any other value."""
    if isinstance(value, tuple):
        return list(value._fields) if hasattr(value, "_fields") else None
    if hasattr(value, "column_names"):  # pyarrow
        return list(value.column_names)
    return list(value.columns) if hasattr(value, "columns") else None


def has_names(inputs: Specs, value: object) -> bool:
    """Whether a lone value holds inputs by name. If not, a table's columns are the features of one input."""
    if type(value) in (np.ndarray, dict):  # the usual two, told apart quickly
        return type(value) is dict
    names = _column_names(value)
    if names is None:
        return isinstance(value, Mapping)
    return len(inputs) > 1 or any(name in inputs.names for name in names)


def named_values(inputs: Specs, value: Any) -> Mapping[str, object]:
    """The inputs in a value for which `has_names` holds."""
    names = None if type(value) is dict else _column_names(value)
    if names is None:
        mapping: Mapping[str, object] = value
        return mapping
    by_name = value._asdict() if hasattr(value, "_asdict") else as_pandas(value)
    return {name: by_name[name] for name in input_columns(inputs, names)}


def input_columns(inputs: Specs, columns: Sequence[Any]) -> list[str]:
    """The columns of a table that are inputs. It may have others, unless one of them could be a misspelt input."""
    others = {str(column).lower(): column for column in columns if column not in inputs.names}
    for spec in inputs:
        close = difflib.get_close_matches(spec.name.lower(), others, 1, 0.8) if spec.name not in columns else ()
        if close:
            raise unknown("input", others[close[0]], inputs.names)
    found = [name for name in inputs.names if name in columns]
    if not found:
        raise InputError(f"no column is named after an input: expected {inputs.names}, got {list(columns)[:20]}.")
    return found


def by_place(inputs: Specs, values: Sequence[object]) -> dict[str, Any]:
    if len(values) > len(inputs):
        raise InputError(f"expected {len(inputs)} input(s), {inputs.names}, got {len(values)}.")
    return dict(zip(inputs.names, values, strict=False))


def by_name(
    inputs: Specs, named: Mapping[str, object], keywords: Mapping[str, object] | None = None
) -> list[tuple[TensorSpec, Any]]:
    """Each input that is given, with its value, in the model's order."""
    if keywords:
        twice = [name for name in keywords if name in named]
        if twice:
            raise InputError(f"input {twice[0]!r} is given twice. Name each input once: {example_call(inputs)}.")
        named = {**named, **keywords}
    pairs = [(spec, named[spec.name]) for spec in inputs if spec.name in named]
    if len(pairs) < len(named):
        raise unknown("input", next(name for name in named if name not in inputs.names), inputs.names)
    if len(pairs) < len(inputs):
        missing = [spec for spec in inputs if spec.name not in named and not (spec.optional and pairs)]
        if missing:
            raise InputError(f"missing input(s) {missing}. Pass each by name: {example_call(inputs)}.")
    return pairs


def example_call(inputs: Specs, method: str = "infer") -> str:
    if all(name.isidentifier() and not keyword.iskeyword(name) for name in inputs.names):
        return f"model.{method}({', '.join(f'{name}=...' for name in inputs.names)})"
    return f"model.{method}({{{', '.join(f'{name!r}: ...' for name in inputs.names)}}})"


def unknown_order(inputs: Specs, fix: str) -> InputError:
    return InputError(
        f"the server lists the inputs as {inputs.names}, which may not be their author's order, "
        f"so values given by place could be swapped. {fix}"
    )


def refuse_swaps(
    inputs: Specs, values: Sequence[object], takes: Callable[[TensorSpec, Shape], bool], rows: bool = False
) -> None:
    """Refuse values given by place that would fit the inputs in another order too.

    NVIDIA's ONNX backend, for one, lists inputs in hash order when the config leaves them out.
    """
    if len(inputs) < 2 or len(values) > len(inputs):
        return
    elsewhere = [
        [other for other, spec in enumerate(inputs) if other != place and _could_be(spec, sample, takes)]
        for place, sample in enumerate(_sample(value, rows) for value in values)
    ]
    # A value can move to an input that is left out, or whose own value can move.
    if any(other >= len(values) or elsewhere[other] for others in elsewhere for other in others):
        call = example_call(inputs, "map" if rows else "infer")
        raise unknown_order(inputs, f"Pass them by keyword, {call}, or in one dict.")


def _sample(value: Any, rows: bool) -> np.ndarray | None:
    try:
        return tensors.as_array(getattr(value, "iloc", value)[0] if rows else value)
    except (WorkbenchError, TypeError, LookupError):
        return None


def _could_be(spec: TensorSpec, sample: np.ndarray | None, takes: Callable[[TensorSpec, Shape], bool]) -> bool:
    if sample is None or not sample.size:
        return True
    if isinstance(sample.flat[0], str | bytes) != (spec.datatype == "BYTES"):
        return False
    if sample.dtype.kind == "f" and tensors.DTYPES[spec.datatype].kind != "f":
        return False
    return takes(spec, sample.shape)
