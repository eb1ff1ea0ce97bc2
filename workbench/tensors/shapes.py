"""Fitting shapes to a model's dims, in which -1 is any size. Only axes of size 1 are ever supplied."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from ..errors import InputError

Shape = tuple[int, ...]


def matches(shape: Sequence[int], dims: Sequence[int]) -> bool:
    return len(shape) == len(dims) and all(dim in (size, -1) for size, dim in zip(shape, dims, strict=True))


@lru_cache(maxsize=4096)
def fit_row(shape: Shape, dims: Shape) -> Shape | None:
    """`shape` with the axes of size 1 that make it match `dims`, or None."""
    fitted = _fill(shape, dims)
    if fitted is None and dims[:1] == (-1,) and -1 not in dims[1:]:
        return _fill(shape, (1, *dims[1:]))  # one item along the only open axis
    return fitted


def _fill(shape: Shape, dims: Shape) -> Shape | None:
    """Each axis of `dims` takes the next axis of `shape` if it can, and is otherwise supplied if its size is 1."""
    if len(shape) >= len(dims):
        return shape if matches(shape, dims) else None
    if shape and dims[0] in (shape[0], -1):
        rest = _fill(shape[1:], dims[1:])
        if rest is not None:
            return (shape[0], *rest)
    rest = _fill(shape, dims[1:]) if dims[0] == 1 else None
    return None if rest is None else (1, *rest)


@lru_cache(maxsize=4096)
def fit_request(shape: Shape, whole: Shape, batching: bool) -> Shape | None:
    """As `fit_row`, for a whole request: one row gets a batch axis, and a batch keeps its own."""
    if matches(shape, whole):
        return shape
    if not batching:
        return fit_row(shape, whole)
    as_one_row = fit_row(shape, whole[1:])
    if as_one_row is not None:
        return (1, *as_one_row)
    each_row = fit_row(shape[1:], whole[1:]) if shape else None
    return None if each_row is None else (shape[0], *each_row)


@lru_cache(maxsize=4096)
def agrees(shape: Shape, expected: Shape) -> bool:
    """Whether a reply has the promised shape, give or take axes of size 1, which Python models often leave out."""
    return matches(shape, expected) or any(
        fit_row(tuple(size for size in shape if size != 1), dims) is not None
        for dims in (expected, tuple(dim for dim in expected if dim != 1))
    )


def misfit(shape: Shape, dims: Shape, what: str = "shape") -> InputError:
    """The error for a shape that does not fit, with the fix that this very shape needs."""
    legend = " (-1 is any size)" if -1 in dims else ""
    return InputError(f"expected {what} {list(dims)}{legend}, got {list(shape)}. {_advice(shape, dims)}")


def _advice(shape: Shape, dims: Shape) -> str:
    for axis, size in enumerate(shape):
        if size == 1 and matches(shape[:axis] + shape[axis + 1 :], dims):
            return f"It has an axis too many: drop axis {axis}, with data.squeeze({axis})."
    if len(dims) > 1 and dims[0] > 0 and len(shape) == len(dims) and matches(shape[1:], dims[1:]):
        if dims[0] == 1:
            return "The model takes one row at a time. Use map(), which sends any number of rows."
        return f"Axis 0 is fixed at {dims[0]}. Cut or fill the data to that size, and pass the pieces to map()."
    if len(shape) == len(dims) + 1 and matches(shape[1:], dims):
        if dims[:1] == (-1,):
            return "It has an axis too many. If it holds several batches, join them with np.concatenate(data)."
        return "It has an axis too many. If axis 0 counts rows, pass the data to map() as it is."
    for given, wanted in ((shape, dims), (shape[1:], dims), (shape, dims[1:])):
        if _is_transposed(given, wanted):
            return "The axes may be in another order: transpose the data, which is never done for you."
    return "Reshape or resize the data; only axes of size 1 are added for you."


def _is_transposed(shape: Shape, dims: Shape) -> bool:
    """Whether the shape has all the fixed sizes of `dims`, but in other places."""
    left = list(shape)
    for dim in dims:
        if dim in left:
            left.remove(dim)
    return len(shape) == len(dims) and len(left) == dims.count(-1) and not matches(shape, dims)
