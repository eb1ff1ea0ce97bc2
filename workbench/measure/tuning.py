"""`tune`: the batch size, queue delay and instance count that give the most throughput within a latency limit."""

from __future__ import annotations

import contextlib
import functools
import inspect
import time
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from .._helpers.display import Progress
from ..client.model import Model
from ..errors import InputError, WorkbenchError, WorkbenchWarning, check_options, positive
from .candidates import Candidates
from .moves import Choices
from .resources import Sampler
from .search import Search
from .trial import LiveModel
from .tuned import Plan, TunedConfig, TunedSteps, Tuning
from .workload import OPTIONS

Number = TypeVar("Number", int, float)

_MODEL_SECONDS, _ENSEMBLE_SECONDS = 30, 60
_PROOF_SECONDS = 40  # how far a slow model may overrun the default budget, to show its p99
_CLEAN_UP = 0.12  # the share of the budget that is kept for putting the server back
_CLEAN_UP_SECONDS = 5  # at most


def _batch_sizes(name: str, wanted: Sequence[int] | None, live_size: int, least: int) -> list[int]:
    candidates = wanted or {live_size, *(2**power for power in range(9))}
    sizes = sorted(size for size in candidates if size >= least)
    if not sizes:
        raise InputError(
            f"max_batch_sizes needs a size of {least} or more, for the requests and the ensembles that call {name!r}."
        )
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
    budget: float | None = None,
    metrics_url: str | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Tuning:
    """Find the config that gives the most throughput within a latency limit, and leave the server as it was.

    Of an ensemble, it tunes the steps under the ensemble's load.
    It tunes private copies of the live version if this process started the server or this client uploaded the model.
    A config that joins more requests than the live one is tried only if rows keep their answers when they are joined.
    An interrupt returns the trials so far.

    Args:
        model: A model or an ensemble on a Triton server.
        data: The rows to send, as `map` takes them. By default, input is made up.
        p99_ms: The limit on the 99th percentile of latency, in milliseconds. It has no default.
        allow_reload: Whether to reload the live model where no copy can be had. By default, that is refused.
        max_batch_sizes: The batch limits to try, in rows. By default, the live one and powers of two up to 256.
        queue_delays_ms: The batcher's delays to try, in milliseconds. By default 0, and 2% and 10% of `p99_ms`.
        instances: The instance counts to try. By default 1, 2, 4 and 8.
        max_concurrency: The most requests to keep in flight. Default 256.
        budget: About how long the whole call may take, in seconds. By default 30, or 60 for an ensemble, and up to
            40 more if a slow model needs them to show its p99. It ends sooner when nothing is left to tell apart.
        metrics_url: Triton's Prometheus metrics, such as "http://host:8002/metrics", for each trial's CPU, memory and
            GPU figures. By default, those of a server that this process started.
        progress: Whether to show a bar. By default, in a terminal or a notebook.
        **options: `batch_size`, `shapes`, `pad`, `timeout`, `outputs`, `parameters` and `priority`, as in `bench`.
    """
    if not isinstance(model, Model):
        raise InputError(f"expected a Model, such as client['lenet'], got {type(model).__name__}.")
    began = time.monotonic()
    try:
        named = [name for name in inspect.signature(tune).parameters if name != "options"]
        check_options(options, [*named, *OPTIONS])
        if p99_ms is None:
            raise InputError("give the latency limit in milliseconds, such as p99_ms=50.")
        positive(p99_ms=p99_ms, budget=budget)
        positive(whole=True, max_concurrency=max_concurrency or 0)
        sizes = _numbers("max_batch_sizes", max_batch_sizes, whole=True)
        delays = _numbers("queue_delays_ms", queue_delays_ms, whole=False)
        counts = _numbers("instances", instances, whole=True)

        sampler = functools.partial(Sampler, model, metrics_url)
        sampler()  # refuses a bad address before anything is loaded

        live = LiveModel(model)
        seconds = budget or (_ENSEMBLE_SECONDS if live.is_ensemble else _MODEL_SECONDS)
        deadline = began + seconds - min(_CLEAN_UP * seconds, _CLEAN_UP_SECONDS)
        delays = delays or [0, round(p99_ms / 50, 1), round(p99_ms / 10, 1)]
        candidates = Candidates(live.tunable, data, options, p99_ms, sampler)
        search = None
        with (
            contextlib.suppress(KeyboardInterrupt),
            Progress(f"tune {model.name}", round(seconds), "s", progress) as bar,
        ):

            def tell(doing: str) -> None:
                bar.update(min(round(time.monotonic() - began), round(seconds)), doing, at_once=True)

            with live.subject(allow_reload, tell) as subject:
                rows = candidates.begin(subject)
                choices = []
                for name, member in live.tunable.items():
                    live_size = member.config.max_batch_size
                    if live_size:
                        least = max(live.smallest_batch(name), min(rows, live_size))
                        choices.append(Choices(name, _batch_sizes(name, sizes, live_size, least), delays, counts))
                    else:
                        choices.append(Choices(name, [], [], counts))
                search = Search(candidates, choices, p99_ms, max_concurrency, rows, tell)
                search.run(seconds, deadline, overtime=0 if budget else _PROOF_SECONDS)
    except WorkbenchError as error:
        raise error.about(f"model {model.name!r}") from None
    tuning = _result(model.name, live, candidates, search, p99_ms)
    if tuning.winner is not None and not tuning.met:
        if tuning.winner.within:
            outcome = f"was shown to keep a p99 of {p99_ms:g} ms: {tuning.winner.note}. Raise budget=."
        else:
            outcome = f"kept a p99 of {p99_ms:g} ms; best is the starting one."
        warnings.warn(f"no config of {model.name!r} {outcome}", WorkbenchWarning, stacklevel=2)
    return tuning


def _result(name: str, live: LiveModel, candidates: Candidates, search: Search | None, p99_ms: float) -> Tuning:
    """What the search found, or had found when it was interrupted."""
    winner = search.winner if search else None
    plan = winner.plan if winner else candidates.start
    tuning = Tuning(p99_ms, _best(name, live, candidates, plan), winner=winner)
    tuning.improved = plan != candidates.start
    tuning.interrupted = winner is None
    if search:
        tuning.trials = search.trials
        tuning.comparison = search.comparison
        reasons = [f"in {step!r}, {why}" if live.is_ensemble else why for step, why in search.left_out.items()]
        tuning.left_out = "; ".join(reasons)
    return tuning


def _best(name: str, live: LiveModel, candidates: Candidates, plan: Plan) -> TunedConfig | TunedSteps:
    configs = candidates.configs(plan)
    tuned = {step: TunedConfig(config, live.tunable[step].versions) for step, config in configs.items()}
    if not live.is_ensemble:
        return tuned[name]
    changed = [step for step, new, old in zip(tuned, plan, candidates.start, strict=True) if new != old]
    return TunedSteps(name, tuned, changed)
