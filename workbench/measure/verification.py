"""`verify`: whether a model gives the answers of a reference, or its own at other batch sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._helpers.display import Part, Shown, Table
from ..client import batch_trial, datasets
from ..client.model import Model, caller_of
from ..client.result import Result
from ..client.rows import Rows
from ..errors import InputError, ModelError, WorkbenchError, check_options, names_misspelt_options, positive
from ..plot import judging
from . import differences, references
from .differences import Difference
from .workload import by_name, for_another, positional

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


_CALL_OPTIONS = ("outputs", "request_id", "parameters", "priority", "top_k")
_MAP_OPTIONS = ("batch_size", "pad", "trim", "concurrency", "retries", "timeout", "executor", "progress")


class Verification(Shown):
    """What `verify` found: `ok`, and the `differences` by output. It is true if the answers agree."""

    def __init__(
        self,
        subject: str,
        differences: Mapping[str, Difference],
        by_row: Mapping[str, np.ndarray] | None = None,
        not_compared: Sequence[str] = (),
    ) -> None:
        """`by_row` has each row's difference as a multiple of what is allowed."""
        self.subject = subject
        self.differences = dict(differences)
        self.not_compared = list(not_compared)  # the outputs for which the reference had no answers
        self.ok = bool(differences) and all(difference.ok for difference in self.differences.values())
        self._by_row = dict(by_row or {})

    def __bool__(self) -> bool:
        return self.ok

    @property
    def table(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(list(self.differences.values()))

    @names_misspelt_options
    def plot(self, ax: Axes | None = None) -> Axes:
        """Each row's difference in each output, against what is allowed.

        Args:
            ax: The Axes to draw on. Default: those of a new figure.
        """
        return judging.differences(self._by_row, "Same answers" if self.ok else "Different answers", ax)

    def _view(self) -> tuple[Part, ...]:
        rows = [
            (d.output, "yes" if d.ok else "NO", d.max_abs, d.worst_row, d.rows_off, d.note)
            for d in self.differences.values()
        ]
        table = Table(["output", "agrees", "largest difference", "worst row", "rows off", ""], rows)
        notes = [f"The reference has no answers for {', '.join(self.not_compared)}."] if self.not_compared else []
        return f"{'Same' if self.ok else 'Different'} answers: {self.subject}", table, *notes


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
        reference: What is right: a `Model`; a function of the data, such as a transformers pipeline or a torch module;
            or its answers, as an array, a list of dicts, or a dict, DataFrame or `Result` with some of the outputs.
            By default, the model's batched answers are held to its answers for one row at a time, and it is an
            error if no rows can be batched.
        data: The rows, as `map` takes them. There is no default.
        rtol: The difference allowed, as a share of the reference's value. Default 0.001.
        atol: The difference allowed on top of that. Default 0.0001.
        batch_sizes: The rows in a request to `model`; each size is tried. By default, `map` chooses.
        **options: Those of `map`: `batch_size`, `pad`, `trim`, `concurrency`, `retries`, `timeout`, `executor`,
            `progress`, `outputs`, `request_id`, `parameters`, `priority` and `top_k`.
    """
    check_options(options, ["rtol", "atol", "batch_sizes", *_MAP_OPTIONS, *_CALL_OPTIONS])
    if data is None and not callable(reference) and not isinstance(reference, Model | Result):
        reference, data = None, reference
    if data is None or not isinstance(model, Model):
        raise InputError("call verify(model, reference, data), or verify(model, data) to compare batch sizes.")
    positive(rtol=rtol or None, atol=atol or None)
    size = options.pop("batch_size", None)
    if batch_sizes is not None and np.ndim(batch_sizes) != 1:
        raise InputError(f"batch_sizes= takes a list, such as [2, 32], got {batch_sizes!r}.")
    sizes = list(batch_sizes) if batch_sizes is not None and len(batch_sizes) else [size]
    pad = options.get("pad")
    data = datasets.as_column(data) if isinstance(data, Iterator) else data
    expected: Mapping[str, np.ndarray] | None = None
    worst: dict[str, tuple[Difference, np.ndarray]] = {}
    try:
        named = by_name(model, data, pad)
        if reference is None or reference is model:
            sizes = [size or _batch_size_to_check(model, named, options) for size in sizes]
            subject = f"{model.name} in batches and row by row{_require_batches(model, named, sizes, options)}"
            alone: dict[str, Any] = options | {"batch_size": 1, "concurrency": 1}
            expected = model.map(named, **alone)
        elif isinstance(reference, Model):
            subject = " and ".join(f"{side.name} at {caller_of(side).endpoint.url}" for side in (model, reference))
        else:
            subject = f"{model.name} and the reference {'function' if callable(reference) else 'answers'}"
    except WorkbenchError as error:
        raise error.about(f"model {model.name!r}") from None
    if expected is None and isinstance(reference, Model):
        expected = reference.map(*positional(reference, for_another(reference, named, data)), **options)
    not_compared: list[str] = []
    for size in sizes:
        result = model.map(named, batch_size=size, **options)
        if expected is None:
            expected = _answers(reference, model, data, named, result)
            not_compared = [name for name in result if name not in expected]
        actual = {name: output for name, output in result.items() if name not in not_compared}
        for difference, by_row in differences.between(actual, expected, rtol, atol):
            name = difference.output
            if name not in worst or by_row.max() > worst[name][1].max():
                worst[name] = difference._replace(batch_size=size), by_row
    found = {name: difference for name, (difference, _) in worst.items()}
    return Verification(subject, found, {name: by_row for name, (_, by_row) in worst.items()}, not_compared)


def _answers(
    reference: object, model: Model, data: object, named: Mapping[str, object], result: Result
) -> dict[str, np.ndarray]:
    """Those of a reference that is no `Model`, by output. An error inside the user's function is left as it is."""
    answers = references.call(reference, model, data, named) if callable(reference) else reference
    try:
        return references.matched(answers, result, computed=callable(reference))
    except WorkbenchError as error:
        raise error.about(f"model {model.name!r}") from None


def _batch_size_to_check(model: Model, data: Mapping[str, object], options: dict[str, Any]) -> int | None:
    """None leaves it to `map`. With an unknown limit, `map` would send rows alone if batches change their answers."""
    caller = caller_of(model)
    if not caller.signature.unknown_limit:
        return None
    rows = Rows(caller.signature, [data], options.get("pad"))
    if not rows.signature.batching:
        return None
    timeout = caller.timeout(options.get("timeout"))
    return max(batch_trial.find_sizes(caller, caller.call(options), rows, timeout).accepted, 2)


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
