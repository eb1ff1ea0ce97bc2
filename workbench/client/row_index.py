"""The pandas index of a call's data. Rows are paired by place, which is right only if their indexes agree."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import InputError

if TYPE_CHECKING:
    import pandas as pd


def shared_index(values: Iterable[object], count: int) -> pd.Index | None:
    """The index of the Series and DataFrames of `count` rows among these values or in their dicts, if there are any."""
    first = None
    for index in _indexes(values):
        if len(index) != count:  # a Series that holds the features of one row
            continue
        if first is None:
            first = index
        elif count > 1:
            require_same(first, index, "two inputs")
    return first


def _indexes(values: Iterable[Any]) -> Iterator[pd.Index]:
    for value in values:
        if type(value) is np.ndarray:
            continue
        if hasattr(value, "iloc"):
            yield value.index
        elif isinstance(value, Mapping):
            yield from _indexes(value.values())
        elif isinstance(value, tuple) and hasattr(value, "_fields"):
            yield from _indexes(value)


def require_same(first: pd.Index, second: pd.Index, subject: str) -> None:
    """Refuse two indexes of one length that differ. `subject` says whose they are."""
    if first.equals(second):
        return
    pairs = enumerate(zip(first, second, strict=True))
    for row, (ours, theirs) in pairs:
        if repr(ours) != repr(theirs):  # a missing label cannot be compared with ==
            raise InputError(
                f"{subject} have different pandas indexes: row {row} is {ours!r} in one and {theirs!r} in the other. "
                "To pair them by label, pass second.loc[first.index]; by place, second.to_numpy()."
            )
