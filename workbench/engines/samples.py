"""Rows for the batching probe: made up to fit a model's inputs, or drawn from the user's example."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from ..tensors import DTYPES, objects
from ..tensors.shapes import Shape
from ..tensors.specs import TensorSpec

Random = np.random.Generator
Values = Callable[[Random, Shape], np.ndarray]  # makes one input's values for a batch of that shape

# Sizes for open axes, in the order of trying: a short sequence, images that survive pooling, then anything small.
_SIZES = (7, 64, 224, 1024, 4, 3, 2, 1, 5, 6, 8, 10, 16)
_MAX_ROW_ELEMENTS = 2**19
_WORDS = ("a", "the cat", "Dog", "good", "bad", "no", "1", "two words", "é", "")


def row_shapes(inputs: Sequence[TensorSpec]) -> Iterator[dict[str, Shape]]:
    """Guesses at the shape of one row of each input, the likeliest first."""
    tried: list[dict[str, Shape]] = []
    for size in _SIZES:
        for channels in (3, 1, size):
            shapes = {spec.name: _row_shape(spec, size, channels) for spec in inputs}
            small = all(math.prod(shape) <= _MAX_ROW_ELEMENTS for shape in shapes.values())
            if shapes not in tried and (small or not tried):
                tried.append(shapes)
                yield shapes


def _row_shape(spec: TensorSpec, size: int, channels: int) -> Shape:
    dims = list(spec.shape[1:])
    if dims == [-1, -1, -1]:
        dims[0] = channels
    return tuple(size if dim == -1 else dim for dim in dims)


def _per_row(shape: Shape) -> Shape:
    return (shape[0],) + (1,) * (len(shape) - 1)


def normal(random: Random, shape: Shape) -> np.ndarray:
    """Values near zero. Rows differ in level and spread, so that pooling does not make them alike."""
    spread = random.uniform(0.3, 1.5, _per_row(shape))
    level = random.normal(0, 0.5, _per_row(shape))
    return random.normal(size=shape) * spread + level


def fractions(random: Random, shape: Shape) -> np.ndarray:
    """Values between 0 and 1, for logarithms, roots and pixels."""
    return random.uniform(0.01, 1, shape) * random.uniform(0.1, 1, _per_row(shape))


def wide(random: Random, shape: Shape, digits: int) -> np.ndarray:
    """Values of either sign and of every size up to 10**digits, which cross a model's thresholds."""
    sizes = 10 ** (random.uniform(0, digits, _per_row(shape)) - random.exponential(0.5, shape))
    negative = random.random(shape) < random.choice([0, 0.5, 1], _per_row(shape))
    return np.where(negative, -sizes, sizes)


def tiny(random: Random, shape: Shape) -> np.ndarray:
    """Values that do not saturate a model with large weights."""
    return wide(random, shape, 4) * 1e-6


def larger(random: Random, shape: Shape) -> np.ndarray:
    """Values that move any scale which a model takes from a batch of `normal` ones."""
    return normal(random, shape) * 2


# The values of two batches that are blended, and whether they are extreme.
KINDS_OF_FLOATS: list[tuple[Values, Values, bool]] = [
    (normal, larger, False),
    (fractions, fractions, False),
    (partial(wide, digits=3), partial(wide, digits=3), True),
    (tiny, tiny, True),
    (partial(wide, digits=7), partial(wide, digits=7), True),
]


def whole(random: Random, shape: Shape, low: int, high: int) -> np.ndarray:
    """Integers from `low` to `high`. Both are among them, so one run shows whether the model takes the range."""
    values = random.integers(low, high + 1, shape)
    values.flat[random.permutation(values.size)[:2]] = [high, low][: values.size]
    return values


def mask(random: Random, shape: Shape) -> np.ndarray:
    """Ones and then zeros along the last axis, as padding makes them."""
    if len(shape) < 2 or shape[-1] < 2:
        return whole(random, shape, 0, 1)
    return np.arange(shape[-1]) < random.integers(1, shape[-1] + 1, (*shape[:-1], 1))


def drawn(random: Random, shape: Shape, choices: np.ndarray) -> np.ndarray:
    """Single values out of `choices`."""
    return random.choice(choices.ravel(), shape)


def jittered(random: Random, shape: Shape, example: np.ndarray) -> np.ndarray:
    """Rows that are like the example's but differ from one another, even if it has only one."""
    if example.dtype.kind != "f":
        return drawn(random, shape, example)
    rows = example[random.integers(len(example), size=shape[0])]
    return rows * random.uniform(0.5, 1.5, _per_row(shape)) * random.uniform(0.9, 1.1, shape)


def _padded(array: np.ndarray, value: int, axis: int, at_end: bool) -> np.ndarray:
    """Each row cut to a quarter or a half of its length along an axis, and filled up again with `value`."""
    if array.dtype == object or array.ndim < 2 or (value < 0 and array.dtype.kind in "ub"):
        return array
    padded = array.copy()
    for index, row in enumerate(np.moveaxis(padded, axis, 1)):
        kept = max(len(row) // (4 if index % 4 < 2 else 2), 1)
        row[slice(kept, None) if at_end else slice(len(row) - kept)] = value
    return padded


def _missing(array: np.ndarray, value: float) -> np.ndarray:
    """Every other element replaced by a `value` that stands for a missing one, if the datatype can hold that."""
    if array.dtype.kind not in ("if" if math.isfinite(value) else "f"):
        return array
    rows = array.reshape(len(array), -1).copy()
    shifts = np.arange(len(rows))[:, None] // 2
    rows[(np.arange(rows.shape[1]) + shifts) % 2 == 0] = value
    return rows.reshape(array.shape)


# The commonest two come first.
_KINDS_OF_GAPS: list[Callable[[np.ndarray], np.ndarray]] = [
    partial(_padded, value=0, axis=1, at_end=True),
    partial(_missing, value=math.nan),
    partial(_padded, value=0, axis=-1, at_end=True),
    partial(_padded, value=0, axis=1, at_end=False),
    partial(_padded, value=1, axis=1, at_end=True),
    partial(_padded, value=-1, axis=1, at_end=True),
    partial(_missing, value=math.inf),
    partial(_missing, value=0),
    partial(_missing, value=-1),
]


def with_gaps(batch: dict[str, np.ndarray], every_kind: bool) -> Iterator[dict[str, np.ndarray]]:
    """Copies of a batch with padding or missing values: of `every_kind`, or only trailing zeros and NaN."""
    for make_gaps in _KINDS_OF_GAPS if every_kind else _KINDS_OF_GAPS[:2]:
        gapped = {name: make_gaps(array) for name, array in batch.items()}
        if any(gapped[name] is not array for name, array in batch.items()):
            yield gapped


def is_real(spec: TensorSpec) -> bool:
    """Whether an input takes any floating-point values."""
    return DTYPES[spec.datatype].kind == "f" and "mask" not in spec.name.lower()


def choices(spec: TensorSpec, words: Sequence[str]) -> list[Values]:
    """Ways to make an input's values, the most varied first. The last is the likeliest to run."""
    kind = DTYPES[spec.datatype].kind
    if is_real(spec):
        return [fractions]
    if kind == "O":
        texts = objects([word.encode() for word in words or _WORDS])
        not_empty = objects([word.encode() for word in _WORDS if word])
        numerals = objects([str(number).encode() for number in range(100)])
        return [partial(drawn, choices=group) for group in (texts, not_empty, numerals)]
    if kind == "b":
        return [partial(whole, low=0, high=1)]
    if "mask" in spec.name.lower():
        return [mask]
    # Integers are often indexes into a table, and sometimes lengths or divisors, which cannot be 0.
    ranges = [(0, 127), (0, 9), (1, 7), (0, 2), (0, 1), (1, 1)]
    return [partial(whole, low=low, high=high) for low, high in ranges]


def as_datatype(values: np.ndarray, datatype: str) -> np.ndarray:
    dtype = DTYPES[datatype]
    if dtype.kind in "iuf" and values.dtype.kind == "f":
        limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        values = values.clip(float(limits.min), float(limits.max))
    return values.astype(dtype)
