"""A model's outputs as a DataFrame."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ... import tensors
from ...errors import InputError
from .saving import is_ragged

if TYPE_CHECKING:
    import pandas as pd


class Layout(NamedTuple):
    """How a result's arrays answer the rows of the data."""

    rows: int | None = None  # None where only the outputs can tell
    data_index: pd.Index | None = None
    ranked: bool = False  # whether the outputs are Triton's answer to top_k=


def decoded(array: np.ndarray) -> np.ndarray:
    """A BYTES output, ragged or not, with `str` in place of `bytes`."""
    items = [item.decode() if isinstance(item, bytes) else decoded(item) for item in array.flat]
    return tensors.objects(items).reshape(array.shape)


def is_text(array: np.ndarray) -> bool:
    """Whether an output is BYTES, ragged or not."""
    return (array.flat[0] if is_ragged(array) else array).dtype == object


def ranked_class(entry: str) -> tuple[int, str | None, float]:
    """The index, label and score in one entry of the answer to top_k=."""
    score, _, rest = entry.partition(":")
    index, _, label = rest.partition(":")
    # Triton splits its label file at line feeds, and keeps the rest of what Windows wrote.
    return int(index), label.removeprefix("\ufeff").rstrip("\r") or None, float(score)


def frame(outputs: Mapping[str, np.ndarray], layout: Layout, finished: np.ndarray | None) -> pd.DataFrame:
    """`finished` has the row numbers of a partial result."""
    import pandas as pd

    index = layout.data_index
    if finished is not None:
        index = pd.Index(finished) if index is None else index[finished]
    elif index is None:
        index = pd.RangeIndex(_shared_length(outputs) if layout.rows is None else layout.rows)
    columns: dict[str, np.ndarray] = {}
    for name, output in outputs.items():
        array = _by_row(name, output, len(index))
        if layout.ranked:
            columns |= {f"{name}_{field}": _column(values) for field, values in _ranked_fields(array).items()}
            continue
        if is_text(array):
            with contextlib.suppress(UnicodeDecodeError):  # binary data stays bytes, in every row
                array = decoded(array)
        columns[name] = _column(array)
    return pd.DataFrame(columns, index=index.copy())


def _shared_length(outputs: Mapping[str, np.ndarray]) -> int:
    lengths = {len(array) if array.ndim else 1 for array in outputs.values()}
    return lengths.pop() if len(lengths) == 1 else 1


def _by_row(name: str, array: np.ndarray, count: int) -> np.ndarray:
    if array.shape[:1] == (count,):
        return array
    if count != 1:
        raise InputError(
            f"output {name!r} has the shape {list(array.shape)} for {count} rows. Leave it out with outputs=."
        )
    return array[None]


def _ranked_fields(array: np.ndarray) -> dict[str, np.ndarray]:
    entries = [ranked_class(entry.decode()) for entry in array.flat]
    kinds = {"index": np.int64, "label": object, "score": np.float64}
    return {
        field: np.array([entry[place] for entry in entries], kind).reshape(array.shape)
        for place, (field, kind) in enumerate(kinds.items())
    }


def _column(array: np.ndarray) -> np.ndarray:
    """One scalar for each row if that is all it has, and else an array of its own."""
    if math.prod(array.shape[1:]) == 1 and not is_ragged(array):
        return array.reshape(len(array))
    return tensors.objects([row.copy() for row in array])
