"""`sweep`: a load test at each level of one list of options, or of two."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..client.model import Model, caller_of
from ..client.rows import Rows
from ..errors import InputError, WorkbenchError, check_options, positive
from .benchmark import BENCH_OPTIONS, bench
from .grids import Grid
from .limits import Limits
from .load import check_concurrency
from .made_up import MadeUp, check_shapes
from .run import Run
from .sampling import check_request
from .sweeps import LEVELS, Level, Sweep
from .workload import by_name


def sweep(
    model: Model,
    data: object = None,
    *,
    p99_ms: float | None = None,
    first_reply_p99_ms: float | None = None,
    between_replies_p99_ms: float | None = None,
    **options: Any,
) -> Sweep:
    """Run `bench` at each level of a list, or at each pair from two. An interrupt keeps the levels that were done.

    Args:
        model: The model to measure.
        data: The rows to send, as `map` takes them. By default, input is made up.
        p99_ms: The highest p99, in milliseconds, of the level that is named as the best. By default, there is none.
        first_reply_p99_ms: For streams, such a limit on the first reply, in milliseconds. By default, none.
        between_replies_p99_ms: For streams, such a limit on the gaps, in milliseconds. By default, none.
        **options: A list for one or two of `concurrency` (default 1, 2, 4, 8, 16 and 32), `rate` (requests a second),
            `batch_size` (rows) and `shapes` (a dict for each level). The others are as in `bench`, for each level:
            `poisson`, `duration`, `requests`, `until`, `warmup`, `max_in_flight`, `executor`, `progress`,
            `metrics_url`, `trace`, `pad`, `timeout`, `outputs`, `parameters` and `priority`.
    """
    streams = caller_of(model).signature.decoupled
    try:
        check_options(options, [*BENCH_OPTIONS, "p99_ms", "first_reply_p99_ms", "between_replies_p99_ms"])
        limits = Limits(
            streams, p99_ms=p99_ms, first_reply_p99_ms=first_reply_p99_ms, between_replies_p99_ms=between_replies_p99_ms
        )
        lists = _lists(options)
        _check(model, lists)
        if data is not None:
            data = by_name(model, data, options.get("pad"))
    except WorkbenchError as error:
        raise error.about(f"model {model.name!r}") from None
    if limits.ms and all(options.get(name) is None for name in ("duration", "requests", "until", "executor")):
        options["until"] = lambda run: limits.kept(run) is not None
    levels = [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]
    runs: list[Run] = []
    try:
        for level in levels:
            runs.append(bench(model, data, **options | level))
            if runs[-1].interrupted:
                break
    except KeyboardInterrupt:
        if not runs:
            raise
    kind = Grid if len(lists) == 2 else Sweep
    return kind(" and ".join(lists), runs, len(runs) < len(levels), [_shown(level) for level in levels], limits)


def _lists(options: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The options that vary, and their values."""
    lists = {name: list(options[name]) for name in LEVELS if _is_list(options.get(name))}
    if not lists and not options.keys() & {"concurrency", "rate"}:
        return {"concurrency": [1, 2, 4, 8, 16, 32]}
    if len(lists) not in (1, 2) or not all(lists.values()) or lists.keys() == {"concurrency", "rate"}:
        raise InputError(
            "give a list for one of concurrency=, rate=, batch_size= and shapes=, such as concurrency=[1, 2, 4]. "
            "Two lists make a grid, but concurrency= and rate= do not go together."
        )
    return lists


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (not isinstance(value, Mapping) and np.ndim(value) == 1)


def _check(model: Model, lists: Mapping[str, Sequence[Any]]) -> None:
    """Every level is checked before any is run."""
    signature = caller_of(model).signature
    for name in lists.keys() - {"shapes"}:
        for level in lists[name]:
            positive(whole=name != "rate", **{name: level or 0})
    check_concurrency(model, max(lists.get("concurrency", [1])))
    rows = max(lists.get("batch_size", [1]))
    if rows > max(signature.max_batch_size, 1):
        raise InputError(f"batch_size={rows} is more than the max_batch_size of {signature.max_batch_size}.")
    check_request(rows, row_bytes=0)
    for shapes in lists.get("shapes", ()):
        check_shapes(signature, shapes)
        made_up = MadeUp(signature, shapes or {}, unique=False)
        check_request(rows, made_up.row_bytes)
        list(Rows(signature, [made_up.rows(1)], None).batches(1))  # raises if the model takes no such row


def _shown(level: Level) -> Level:
    """The level with its shapes in words: "[16]" if all inputs have that one, and else "[16] ids, [4] types"."""
    if "shapes" not in level:
        return level
    sizes = {name: str([int(size) for size in shape]) for name, shape in (level["shapes"] or {}).items()}
    if len(set(sizes.values())) > 1:
        return {**level, "shapes": ", ".join(f"{shape} {name}" for name, shape in sizes.items())}
    return {**level, "shapes": next(iter(sizes.values()), "the model's own")}
