"""`tune`: the batch size, queue delay and instance count that give the most throughput within a latency limit."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from .._helpers.display import Progress, number
from ..client.model import Model
from ..errors import InputError, WorkbenchError, WorkbenchWarning, check_options, positive
from .candidates import Candidates
from .search import Choices, Search
from .trial import LiveModel
from .tuned import TunedConfig, Tuning
from .workload import OPTIONS, Workload

Number = TypeVar("Number", int, float)

_PROOF_SECONDS = 40  # how long a run may take to judge the p99, unless the budget is larger


def _batch_sizes(wanted: Sequence[int] | None, live_size: int, least: int) -> list[int]:
    candidates = wanted or {live_size, *(2**power for power in range(9))}
    sizes = sorted(size for size in candidates if size >= least)
    if not sizes:
        raise InputError(f"max_batch_sizes needs a size of {least} or more, for the requests and the ensembles.")
    return sizes


def _numbers(name: str, values: Iterable[Number] | None, whole: bool) -> list[Number]:
    """The values to try for one setting, checked and in order."""
    if values is None:
        return []
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"{name} is a list of the values to try, such as [1, 2], got {values!r}.")
    numbers = list(values)
    for value in numbers:
        if whole or value != 0:  # a delay may be 0
            positive(whole, **{f"each of {name}": 0 if value is None else value})
    return sorted(numbers)


def tune(
    model: Model,
    data: object = None,
    *,
    p99_ms: float | None = None,
    allow_reload: bool = False,
    max_batch_sizes: Sequence[int] | None = None,
    queue_delays_ms: Sequence[float] | None = None,
    instances: Sequence[int] = (1, 2, 4, 8),
    max_concurrency: int = 256,
    budget: float = 40,
    progress: bool | None = None,
    **options: Any,
) -> Tuning:
    """Find the config that gives the most throughput within a latency limit, and leave the server as it was.

    It tunes a private copy of the live version if this process started the server or this client uploaded the model.
    A config that joins more requests than the live one is tried only if rows keep their answers when they are joined.
    An interrupt returns the trials so far.

    Args:
        model: A model on a Triton server.
        data: The rows to send, as `map` takes them. By default, input is made up.
        p99_ms: The limit on the 99th percentile of latency, in milliseconds. It has no default.
        allow_reload: Whether to reload the live model where no copy can be had. By default, that is refused.
        max_batch_sizes: The batch limits to try, in rows. By default, the live one and powers of two up to 256.
        queue_delays_ms: The batcher's delays to try, in milliseconds. By default 0, and 2% and 10% of `p99_ms`.
        instances: The instance counts to try. By default 1, 2, 4 and 8.
        max_concurrency: The most requests to keep in flight. Default 256.
        budget: How long to search, in seconds. Default 40. Confirming the winner takes some more: for a slow model,
            up to this long again (or 40 seconds) for each run.
        progress: Whether to show a bar. By default, in a terminal or a notebook.
        **options: `batch_size`, `shapes`, `pad`, `timeout`, `outputs`, `parameters` and `priority`, as in `bench`.
    """
    if not isinstance(model, Model):
        raise InputError(f"expected a Model, such as client['lenet'], got {type(model).__name__}.")
    try:
        named = [name for name in inspect.signature(tune).parameters if name != "options"]
        check_options(options, [*named, *OPTIONS])
        if p99_ms is None:
            raise InputError("give the latency limit in milliseconds, such as p99_ms=50.")
        positive(p99_ms=p99_ms, budget=budget or 0)
        positive(whole=True, max_concurrency=max_concurrency or 0)
        sizes = _numbers("max_batch_sizes", max_batch_sizes, whole=True)
        delays = _numbers("queue_delays_ms", queue_delays_ms, whole=False)
        counts = _numbers("instances", instances, whole=True)

        live = LiveModel(model)
        base = live.config.without_defaults()
        tuning = Tuning(p99_ms, TunedConfig(base, live.versions))
        with (
            contextlib.suppress(KeyboardInterrupt),
            live.subject(allow_reload) as subject,
            Progress(f"tune {model.name}", None, "configs", progress) as bar,
        ):
            workload = Workload(subject.model, data, **options)
            choices = Choices([], [], counts)
            if base.max_batch_size:
                least = max(live.smallest_batch(), workload.size)
                usual_delays = [0, round(p99_ms / 50, 1), round(p99_ms / 10, 1)]
                choices = Choices(_batch_sizes(sizes, base.max_batch_size, least), delays or usual_delays, counts)
            candidates = Candidates(subject, workload, live, p99_ms, max(budget, _PROOF_SECONDS))
            search = Search(candidates.measure, candidates.start, choices, p99_ms, max_concurrency, workload.size)
            search.on_trial = lambda: bar.update(
                len(search.trials), f"best {number(max(search.leader().score, 0))} rows/s"
            )
            tuning.trials = search.trials
            search.run(budget)
            tuning.winner = search.winner
            tuning.comparison = search.comparison
            tuning.left_out = search.left_out
            if search.winner is not None and search.winner.setting != candidates.start:
                tuning.best = TunedConfig(candidates.config(search.winner.setting), live.versions)
                tuning.improved = True
        tuning.interrupted = tuning.winner is None
    except WorkbenchError as error:
        raise error.about(f"model {model.name!r}") from None
    if tuning.winner is not None and not tuning.met:
        if tuning.winner.within:
            outcome = f"was shown to keep a p99 of {p99_ms:g} ms: {tuning.winner.note}. Raise budget=."
        else:
            outcome = f"kept a p99 of {p99_ms:g} ms; best is the starting one."
        warnings.warn(f"no config of {model.name!r} {outcome}", WorkbenchWarning, stacklevel=2)
    return tuning
