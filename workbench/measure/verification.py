"""`verify`: whether two models, or one at several batch sizes, give the same answers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._helpers.display import Part, Shown, Table
from ..client.model import Model, caller_of
from ..client.result import Result
from ..client.rows import Rows
from ..errors import InputError, ModelError, WorkbenchError, check_options, positive
from .workload import by_name, for_both, positional

if TYPE_CHECKING:
    import pandas as pd


_CALL_OPTIONS = ("outputs", "request_id", "parameters", "priority", "top_k")
_MAP_OPTIONS = ("batch_size", "pad", "trim", "concurrency", "retries", "timeout", "executor", "progress")


class Difference(NamedTuple):
    output: str
    ok: bool
    max_abs: float  # infinite for rows of different shapes or text, and for a NaN on one side
    worst_row: int  # the row furthest beyond the tolerance, or nearest to it
    rows_off: int
    batch_size: int | None  # at which the worst row was seen; None for `map`'s own choice
    note: str = ""


class Verification(Shown):
    """What `verify` found: `ok`, and the `differences` by output. It is true if the answers agree."""

    def __init__(self, subject: str, differences: Mapping[str, Difference]) -> None:
        self.subject = subject
        self.differences = dict(differences)
        self.ok = all(difference.ok for difference in self.differences.values())

    def __bool__(self) -> bool:
        return self.ok

    @property
    def table(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(list(self.differences.values()))

    def _view(self) -> tuple[Part, ...]:
        rows = [
            (d.output, "yes" if d.ok else "NO", d.max_abs, d.worst_row, d.rows_off, d.note)
            for d in self.differences.values()
        ]
        table = Table(["output", "agrees", "largest difference", "worst row", "rows off", ""], rows)
        return f"{'Same' if self.ok else 'Different'} answers: {self.subject}", table


def verify(
    model: Model,
    reference: object = None,
    data: object = None,
    *,
    rtol: float = 1e-3,
    atol: float = 1e-4,
    batch_sizes: Sequence[int] | None = None,
    **options: Any,
) -> Verification:
    """Run both on the data. Floats must agree within `atol + rtol * abs(reference)`, and all else exactly.

    Tensors are matched by name or, where no name is shared, in order.

    Args:
        model: The model to check.
        reference: The model whose answers are right. By default, the model's batched answers are held to its
            answers for one row at a time, and it is an error if no rows can be batched.
        data: The rows, as `map` takes them. There is no default.
        rtol: The difference allowed, as a share of the reference's value. Default 0.001.
        atol: The difference allowed on top of that. Default 0.0001.
        batch_sizes: The rows in a request to `model`; each size is tried. By default, `map` chooses.
        **options: Those of `map`: `batch_size`, `pad`, `trim`, `concurrency`, `retries`, `timeout`, `executor`,
            `progress`, `outputs`, `request_id`, `parameters`, `priority` and `top_k`.
    """
    check_options(options, ["rtol", "atol", "batch_sizes", *_MAP_OPTIONS, *_CALL_OPTIONS])
    if data is None and not isinstance(reference, Model):
        reference, data = None, reference
    if data is None or not isinstance(model, Model) or not isinstance(reference, Model | None):
        raise InputError("call verify(model, reference, data), or verify(model, data) to compare batch sizes.")
    positive(rtol=rtol or None, atol=atol or None)
    size = options.pop("batch_size", None)
    if batch_sizes is not None and np.ndim(batch_sizes) != 1:
        raise InputError(f"batch_sizes= takes a list, such as [2, 32], got {batch_sizes!r}.")
    sizes = list(batch_sizes) if batch_sizes is not None and len(batch_sizes) else [size]
    try:
        if reference is None or reference is model:
            reference, named = None, by_name(model, data, options.get("pad"))
            subject = f"{model.name} in batches and row by row{_require_batches(model, named, sizes, options)}"
        else:
            named, theirs = for_both(model, reference, data, options.get("pad"))
            subject = " and ".join(f"{side.name} at {caller_of(side).endpoint.url}" for side in (model, reference))
    except WorkbenchError as error:
        raise error.about(f"model {model.name!r}") from None
    if reference is None:
        alone: dict[str, Any] = options | {"batch_size": 1, "concurrency": 1}
        expected = model.map(named, **alone)
    else:
        expected = reference.map(*positional(reference, theirs), **options)
    worst: dict[str, tuple[float, Difference]] = {}
    for size in sizes:
        actual = model.map(named, batch_size=size, **options)
        for name, score, difference in _differences(actual, expected, rtol, atol):
            if name not in worst or score > worst[name][0]:
                worst[name] = score, difference._replace(batch_size=size)
    return Verification(subject, {name: difference for name, (_, difference) in worst.items()})


def _require_batches(
    model: Model, data: Mapping[str, object], sizes: Sequence[int | None], options: dict[str, Any]
) -> str:
    """Refuse a check in which every row would run alone. If only some would, return a remark that says so."""
    caller = caller_of(model)
    if caller.signature.max_batch_size < 2:
        raise InputError("it does not batch, so there are no batch sizes to compare. Give a reference.")
    caller.require_fitting(caller.plain)
    rows = Rows(caller.signature, [data], options.get("pad"))
    largest = max(rows.batch_size(size, caller.endpoint.batch_rows) for size in sizes)
    pair, batched = None, 0
    for batch in rows.batches(largest):
        if len(batch) > 1:
            pair = pair or batch[:2]
            batched += len(batch)
    if pair is None:
        if rows.count == 1:
            reason = "the data has one row. Give several"
        elif largest == 1:
            reason = "the batch size is 1. Pass batch_sizes=[2] or more"
        else:
            reason = "no two rows have the same shape. Add rows of equal shape, or pass pad="
        raise InputError(f"nothing could be batched, so nothing was verified: {reason}.")

    # `map` halves a batch that is refused, and would end up comparing lone rows with lone rows.
    call = caller.call(options)
    try:
        request = caller.prepare_batch(call, rows, pair)
        caller.decode(caller.send(request, caller.timeout(options.get("timeout"))), call, 2)
    except ModelError as error:
        raise error.about(f"rows {pair.index.tolist()} could not be run as a batch") from None
    return "" if batched == rows.count else f" ({batched} of {rows.count} rows could be batched)"


def _differences(actual: Result, expected: Result, rtol: float, atol: float) -> list[tuple[str, float, Difference]]:
    theirs = dict(expected)
    if len(actual) == len(expected) and not actual.keys() & expected.keys():
        theirs = dict(zip(actual, expected.values(), strict=True))
    found = []
    for name in {**actual, **theirs}:
        if name not in actual or name not in theirs:
            note = "only one of the two has it; choose with outputs="
            found.append((name, math.inf, Difference(name, False, math.inf, 0, 0, None, note)))
            continue
        a, b = actual[name], theirs[name]
        gaps, excess = _all_rows(a, b, rtol, atol)
        row = int(excess.argmax())
        shapes = np.shape(a[row]), np.shape(b[row])
        note = f"its shape is {list(shapes[0])}, not {list(shapes[1])}" if shapes[0] != shapes[1] else ""
        off = int((excess > 1).sum())
        found.append((name, float(excess[row]), Difference(name, not off, float(gaps.max()), row, off, None, note)))
    return found


def _all_rows(a: np.ndarray, b: np.ndarray, rtol: float, atol: float) -> np.ndarray:
    """`_rows` for whole outputs: a block at a time to save memory, or a row at a time where shapes may differ."""
    parts = []
    if a.dtype != object and b.dtype != object:
        for first in range(0, len(a), 256):
            parts.append(_rows(a[first : first + 256], b[first : first + 256], rtol, atol))
    else:
        for ours, theirs in zip(a, b, strict=True):
            parts.append(_rows(_as_batch(ours), _as_batch(theirs), rtol, atol))
    return np.concatenate(parts, axis=1)


def _as_batch(row: object) -> np.ndarray:
    return np.array(row, getattr(row, "dtype", object))[None]


def _rows(a: np.ndarray, b: np.ndarray, rtol: float, atol: float) -> np.ndarray:
    """For each row, its largest difference, and that as a multiple of what is allowed."""
    if a.shape != b.shape:
        return np.full((2, len(a)), math.inf)
    a, b = a.reshape(len(a), -1), b.reshape(len(b), -1)
    with np.errstate(all="ignore"):
        if object in (a.dtype, b.dtype):
            gap = excess = np.where(a == b, 0, math.inf)
        else:
            same = (a == b) | ((a != a) & (b != b))
            gap = np.abs(a.astype(float) - b)
            excess = gap + 2  # integers must be equal, even where a float cannot show their difference
            if "f" in (a.dtype.kind, b.dtype.kind):
                excess = gap / (atol + rtol * np.abs(b.astype(float)))
            gap = np.where(same, 0, np.where(np.isnan(gap), math.inf, gap))
            excess = np.where(same, 0, np.where(np.isnan(excess), math.inf, excess))
    return np.array([gap.max(axis=1, initial=0), excess.max(axis=1, initial=0)])
