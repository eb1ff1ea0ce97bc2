"""A reference that is no `Model`: calling it, and matching its answers to a model's outputs."""

from __future__ import annotations

import difflib
import inspect
import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .. import tensors
from ..client import row_index
from ..client.model import Model
from ..client.result import Result
from ..client.result.frames import is_text
from ..client.result.saving import is_ragged
from ..errors import InputError, unknown
from ..plot import spans
from ..plot.data import as_rows, partial_rows
from ..tensors.tables import as_pandas
from .workload import positional


def call(function: Callable[..., object], model: Model, data: object, named: Mapping[str, Any]) -> object:
    """The function's answers. It gets the data as it was given, unless it is known to need another form."""
    owner = getattr(function, "__self__", function)
    kinds = [f"{kind.__module__}.{kind.__name__}" for kind in type(owner).__mro__]
    takes_text = any(spec.datatype == "BYTES" for spec in model.inputs)
    if owner is function and not takes_text and "torch.nn.modules.module.Module" in kinds:
        return _call_module(function, model, named)
    libraries = {kind.partition(".")[0] for kind in kinds} & {"transformers", "sentence_transformers"}
    if libraries and takes_text:
        return function(_as_list(named, pairs_are_dicts="sentence_transformers" not in libraries))
    if _takes(function, data):
        return function(data)
    if _takes(function, **named):
        return function(**named)
    return function(*(named.values() if isinstance(data, Mapping) else positional(model, data)))


def _as_list(named: Mapping[str, Any], pairs_are_dicts: bool) -> list[object]:
    """The rows as Hugging Face's libraries take them: texts, images, or pairs of texts."""
    columns = [[_text_or_image(row) for row in as_rows(column, name).ravel()] for name, column in named.items()]
    if len(columns) == 1:
        return columns[0]
    rows = zip(*columns, strict=True)
    return [dict(zip(named, row, strict=True)) if pairs_are_dicts else row for row in rows]


def _text_or_image(row: object) -> object:
    from PIL import Image

    if not isinstance(row, bytes):
        return str(row) if isinstance(row, np.str_) else row
    try:
        return row.decode()
    except UnicodeDecodeError:
        return Image.open(io.BytesIO(row))


def _takes(function: Callable[..., object], /, *arguments: object, **keywords: object) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    except ValueError:  # a built-in function may have no signature
        return True
    return True


def _call_module(module: Any, model: Model, named: Mapping[str, object]) -> object:
    """In evaluation mode, since training mode drops values out and changes the module's running statistics."""
    import torch

    weight = next(module.parameters(), torch.empty(0))
    inputs = {}
    for name, column in named.items():
        tensor = torch.tensor(tensors.convert(column, model.inputs[name].datatype), device=weight.device)
        inputs[name] = tensor.to(weight.dtype) if tensor.is_floating_point() else tensor
    modes = {part: part.training for part in module.modules()}
    try:
        with torch.no_grad():
            module.eval()
            return module(**inputs) if _takes(module.forward, **inputs) else module(*inputs.values())
    finally:
        for part, training in modes.items():
            part.training = training


def matched(answers: Any, actual: Result, computed: bool) -> dict[str, np.ndarray]:
    """The answers by the name of the output that each is for, with the rows and the axes of that output.

    `computed` says that a function has just made them from the data.
    """
    if partial_rows(answers) is not None:
        raise InputError("the reference is a partial result. Run map() to its end.")
    count = len(next(iter(actual.values())))
    answers = as_pandas(answers)
    index = actual._layout.data_index
    if hasattr(answers, "iloc"):
        answers = _in_order_of_data(answers, index, computed)
    elif isinstance(answers, Result) and index is not None:
        theirs = answers._layout.data_index
        if theirs is not None and len(theirs) == len(index):
            row_index.require_same(index, theirs, "the data and the reference")
    found = {}
    for name, value in _by_output(answers, actual).items():
        rows = _plain(as_rows(value, f"the reference's {name!r}"))
        if len(rows) != count:
            raise InputError(f"the reference has {len(rows)} row(s) for output {name!r}, and the data has {count}.")
        found[name] = _with_axes_of(actual[name], rows)
    return found


def _in_order_of_data(answers: Any, index: Any, computed: bool) -> Any:
    """A table that is only numbered goes by place, and any other by its labels.

    Ready answers whose numbers are also the labels of shuffled data could mean either, and are refused.
    """
    import pandas as pd

    if index is None or len(index) != len(answers) or answers.index.equals(index):
        return answers
    if answers.index.equals(pd.RangeIndex(len(answers))):
        if not computed and index.isin(answers.index).all():
            row_index.require_same(index, answers.index, "the data and the reference")
        return answers
    if answers.index.is_unique and index.isin(answers.index).all():
        return answers.loc[index]
    row_index.require_same(index, answers.index, "the data and the reference")
    return answers


def _by_output(answers: Any, actual: Result) -> Mapping[str, object]:
    if hasattr(answers, "columns") and any(column in actual for column in answers.columns):
        answers = {column: answers[column] for column in answers.columns}
    elif isinstance(answers, list) and answers:
        answers = _from_records(answers, actual)
    elif isinstance(answers, tuple) and all(getattr(part, "ndim", 0) for part in answers):
        answers = dict(enumerate(answers))  # an array for each output
    if answers is None:
        raise InputError("the reference gave None, so nothing was verified. Have it return its answers.")
    if not isinstance(answers, Mapping):
        return {_output_like(answers, actual): answers}

    given = {name: value for name, value in answers.items() if value is not None}
    shared = {name: given[name] for name in actual if name in given}
    if shared:
        strangers = [name for name in given if isinstance(name, str) and name not in actual]
        for name in actual.keys() - shared.keys():
            misspelt = difflib.get_close_matches(name, strangers, 1, 0.8)
            if misspelt:
                raise unknown("output", misspelt[0], actual).about("the reference")
        return shared
    if len(given) == 1:
        [value] = given.values()
        return {_output_like(value, actual): value}
    if len(given) == len(actual):
        return dict(zip(actual, given.values(), strict=True))
    raise InputError(
        f"the reference has {list(given)[:20]}, and the outputs are {list(actual)}, so nothing was verified. "
        "Give the answers in a dict by output name."
    )


def _from_records(rows: list[Any], actual: Result) -> object:
    """Columns, if each row is a dict, or a list of dicts as a transformers pipeline gives."""
    if all(isinstance(row, Mapping) for row in rows):
        for place, row in enumerate(rows):
            if row.keys() != rows[0].keys():
                raise InputError(f"row {place} of the reference has {list(row)}, and row 0 has {list(rows[0])}.")
        return {key: [row[key] for row in rows] for key in rows[0]}
    if not all(isinstance(row, list) and all(isinstance(item, Mapping) for item in row) for row in rows):
        return rows
    if all(spans.is_span(item) for row in rows for item in row):
        return {"entities": [spans.as_json(spans.read(row)) for row in rows]} if "entities" in actual else rows
    if not all(row and all({"label", "score"} <= item.keys() for item in row) for row in rows):
        return rows
    best = [max(row, key=lambda item: item["score"]) for row in rows]
    columns = {key: [item[key] for item in best] for key in ("label", "score")}
    by_label = [{item["label"]: item["score"] for item in row} for row in rows]
    if all(len(row) == len(actual.class_names) and row.keys() == set(actual.class_names) for row in by_label):
        columns["scores"] = [[row[name] for name in actual.class_names] for row in by_label]
    return columns


def _output_like(answers: object, actual: Result) -> str:
    """The output that answers with no name are for: the only one, or the only one of their kind and size."""
    if len(actual) == 1:
        return next(iter(actual))
    rows = _plain(as_rows(answers, "the reference"))
    alike = [name for name, output in actual.items() if len(rows) and _kind(output) == _kind(rows)]
    if len(alike) != 1:
        raise InputError(
            f"the reference's answers, of the shape {list(rows.shape)}, are not plainly for one of the outputs "
            f"{list(actual)}. Give them in a dict by output name, or choose the output with outputs=."
        )
    return alike[0]


def _kind(rows: np.ndarray) -> tuple[bool, bool, int]:
    """Whether rows hold text, whether floats, and how many values the first has."""
    dtype = rows[0].dtype if is_ragged(rows) else rows.dtype
    return is_text(rows), dtype.kind == "f", np.size(rows[0])


def _plain(rows: np.ndarray) -> np.ndarray:
    """As an output would hold these: numbers in a numeric array, and text as bytes."""
    if is_ragged(rows):
        return tensors.objects([_plain(np.asarray(row)) for row in rows])
    if rows.dtype.kind not in "OSUT":
        return rows
    items: Sequence[object] = rows.ravel().tolist()
    if all(isinstance(item, int | float | np.number | np.bool_) for item in items):
        return np.array(items).reshape(rows.shape)
    try:
        return tensors.convert(rows.astype(object), "BYTES")
    except InputError:
        stranger = next((item for item in items if not isinstance(item, str | bytes | int | float)), items[0])
        raise InputError(
            f"the reference's answers must be all numbers or all text, and one is {stranger!r:.60}. "
            "Give arrays, in a dict by output name."
        ) from None


def _with_axes_of(output: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Axes of size 1 do not count, since few libraries keep the one that Triton needs."""
    if is_ragged(output) or is_ragged(rows):
        return tensors.objects([_reshaped(rows[place], np.shape(output[place])) for place in range(len(rows))])
    return _reshaped(rows, output.shape)


def _reshaped(value: object, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(value, getattr(value, "dtype", object))
    return array.reshape(shape) if array.squeeze().shape == tuple(size for size in shape if size != 1) else array
