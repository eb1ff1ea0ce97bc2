"""One value that stands beside many rows, and is meant for each of them."""

from __future__ import annotations

from numbers import Number
from typing import Any

import numpy as np

from .shapes import Shape, fit_row

ADVICE = "Make them equal. To repeat one row, pass it alone if it is one text or number, and else as [row] * count."


def is_one_value(value: object, dims: Shape) -> bool:
    """Whether a value is one row of these dims, and cannot be read as rows.

    A list of one text is not: it may be data that was cut short. Nor is a vector for an open axis, or a pandas column.
    """
    shape = _shape(value)
    if shape is None or fit_row(shape, dims) is None:
        return False
    return not shape or fit_row(shape[1:], dims) is None


def has_axes(value: object, count: int) -> bool:
    """Whether a value is an array or a nested list with this many axes."""
    shape = _shape(value)
    return shape is not None and len(shape) == count


def _shape(value: Any) -> Shape | None:
    """The shape of a scalar, an array or a nested list, going by its first items. None for anything else."""
    if isinstance(value, str | bytes | bytearray | Number | np.generic):
        return ()
    if isinstance(value, list | tuple) and value:
        outer, inner = (len(value),), _shape(value[0])
    elif isinstance(value, np.ndarray) and value.dtype == object and value.size:
        outer, inner = value.shape, _shape(value.flat[0])
    else:
        return tuple(value.shape) if isinstance(value, np.ndarray) or hasattr(value, "detach") else None
    return None if inner is None else (*outer, *inner)
