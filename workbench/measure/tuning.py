"""`tune`: the batch size, queue delay and instance count that give the most throughput within a latency limit."""

from __future__ import annotations

import contextlib
import inspect
import time
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from .._helpers.display import Progress, number
from ..client.model import Model
from ..config.model_config import Config
from ..errors import InputError, ModelError, WorkbenchError, WorkbenchWarning, check_options, positive
from ..wire.seam import Dispatcher
from .benchmark import make_run
from .comparison import of_runs
from .load import Load, Records, drive, warm_up
from .run import Run
from .trial import LiveModel, Subject
from .tuned import Setting, Trial, Tuning
from .workload import Workload

_PROBE, _FINAL = 0.5, 2.0  # seconds of load for a step of the search, and for a run that decides
_REQUEST_OPTIONS = ("batch_size", "shapes", "pad", "timeout", "outputs", "parameters", "priority")


class _Search:
    def __init__(self, subject: Subject, workload: Workload, tuning: Tuning, most: int, bar: Progress) -> None:
        self.subject, self.workload, self.tuning, self.most, self.bar = subject, workload, tuning, most, bar
        config = self.base = tuning.best
        delay = (
            config.dynamic_batching.max_queue_delay_microseconds / 1000
            if config.proto.HasField("dynamic_batching")
            else None
        )
        self.start = Setting(config.max_batch_size, delay, max(group.count for group in config.instance_group))
        self.seen: dict[Setting, Trial] = {}

    def config(self, setting: Setting) -> Config:
        if setting == self.start:
            return self.base
        config = self.base.replace(max_batch_size=setting.max_batch_size, instances=setting.instances)
        if setting.queue_delay_ms is not None:
            config = config.replace(queue_delay_ms=setting.queue_delay_ms)
            sizes = config.dynamic_batching.preferred_batch_size
            sizes[:] = [size for size in sizes if size <= setting.max_batch_size]
        return config

    def _measure(self, dispatcher: Dispatcher[object], concurrency: int, seconds: float) -> Run:
        def enough(records: Records) -> bool:
            return records.elapsed >= seconds and len(records.error) >= 3 * concurrency

        load = Load(concurrency)
        records = warm_up(self.workload, dispatcher, load, 0.05)
        run = make_run(
            self.workload,
            load,
            [records if records.interrupted else drive(self.workload, dispatcher, load, enough)],
            {},
        )
        if run.interrupted:
            raise KeyboardInterrupt
        return run

    def trial(self, stage: str, setting: Setting, concurrency: int, seconds: float) -> Trial:
        """Load a setting and find its best concurrency. By Little's law, latency past saturation grows with it."""
        limit, tried = self.tuning.p99_ms, dict[int, Trial]()
        try:
            self.subject.use(self.config(setting))
        except ModelError as error:
            tried[0] = Trial(stage, setting, None, False, str(error)[:200])
        else:
            # Beyond a batch running in each instance and a few waiting, more requests only queue.
            joined = setting.max_batch_size // self.workload.size if setting.queue_delay_ms is not None else 1
            most = min(self.most, 4 * max(joined, 1) * setting.instances)
            concurrency = min(concurrency, most)
            with contextlib.closing(self.workload.dispatcher()) as dispatcher:
                while len(tried) < (4 if stage in ("start", "search") else 3):
                    run = self._measure(dispatcher, concurrency, seconds)
                    within = not run.errors and run.percentile(99) <= limit
                    tried[concurrency] = Trial(
                        stage, setting, run, within, next(iter(run.facts["messages"].values()), "")
                    )
                    factor = 0.5 if run.errors else min(0.9 * limit / run.percentile(99), 8)
                    following = max(min(int(concurrency * factor), most), 1)
                    if following in tried or (within and (factor < 1.15 or stage == "confirm")):
                        break
                    concurrency = following
        best = max(tried.values(), key=lambda trial: trial.score)
        self.tuning.trials.append(best)
        self.seen[setting] = best
        self.bar.update(len(self.tuning.trials), f"best {number(max(self.leader().score, 0))} rows/s")
        return best

    def leader(self) -> Trial:
        return max(self.seen.values(), key=lambda trial: trial.score)

    def again(self, stage: str, trial: Trial) -> Trial:
        return self.trial(stage, trial.setting, trial.run.concurrency if trial.run else 1, _FINAL)

    def climb(self, axes: dict[str, list[Any]], deadline: float) -> None:
        """Try the neighbours of the best setting so far, giving each axis its turn."""
        turns = dict.fromkeys(axes, 0)
        while time.monotonic() < deadline:
            leader = self.leader()
            moves = []
            for name, values in axes.items():
                now = getattr(leader.setting, name)
                above, below = (
                    [v for v in values if now is None or v > now],
                    [v for v in values if now is not None and v < now],
                )
                base = {key: options[0] for key, options in axes.items() if getattr(leader.setting, key) is None}
                # A batch limit that is never reached does no harm, so the largest comes first, and then large steps.
                steps = (
                    [*above[-1:], *below[-2:], *above[:1]] if name == "max_batch_size" else [*above[:1], *below[-1:]]
                )
                moves += [(turns[name], name, leader.setting._replace(**base | {name: value})) for value in steps]
            moves = [move for move in moves if move[2] not in self.seen]
            if not moves:
                return
            _, name, setting = min(moves, key=lambda move: move[0])
            grown = (
                max(setting.max_batch_size, 1) * setting.instances
                > max(leader.setting.max_batch_size, 1) * leader.setting.instances
            )
            concurrency = leader.run.concurrency if leader.run else 1
            trial = self.trial("search", setting, 2 * concurrency if grown else concurrency, _PROBE)
            if name != "instances" or trial.score <= 1.3 * abs(leader.score):  # add instances for as long as it pays
                turns[name] += 1

    def decide(self) -> None:
        """The search's favourite owes some of its lead to luck, so longer, fresh runs choose and then confirm."""
        start = self.seen[self.start]
        ranked = sorted((t for t in self.seen.values() if t.setting != self.start and t.run), key=lambda t: -t.score)
        finalists = [
            self.again("final", trial)
            for trial in ranked[:3]
            if trial is ranked[0] or trial.score > 0.88 * ranked[0].score
        ]
        tuning = self.tuning
        winner = start = self.again("confirm", start)
        if finalists and start.run:
            favourite = self.again("confirm", max(finalists, key=lambda trial: trial.score))
            if favourite.run:
                tuning.comparison = of_runs(start.run, favourite.run, "throughput", 0.02)
                if favourite.within and (tuning.comparison.verdict == "faster" or not start.within):
                    winner, tuning.best, tuning.improved = favourite, self.config(favourite.setting), True
        tuning.winner = winner

    def run(self, axes: dict[str, list[Any]], budget: float) -> None:
        deadline = time.monotonic() + budget
        first = self.trial("start", self.start, 8, _PROBE)
        if first.run is None:
            raise ModelError(f"its own config does not load again: {first.note}")
        if not len(first.run.latencies):
            raise ModelError(f"every request fails, so there is nothing to tune: {first.note}")
        self.climb(axes, deadline)
        self.decide()


def _batch_sizes(wanted: Sequence[int] | None, live_size: int, least: int) -> list[int]:
    candidates = wanted or {live_size, *(2**power for power in range(9))}
    sizes = sorted(size for size in candidates if size >= least)
    if not sizes:
        raise InputError(f"max_batch_sizes needs a size of {least} or more, for the requests and the ensembles.")
    return sizes


def _numbers(name: str, values: Iterable[Any] | None, whole: bool) -> list[Any]:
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
    data: Any = None,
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
    An interrupt returns the trials so far.

    `model` is a model on a Triton server.
    `data` is what `map` takes (default: made-up input).
    `p99_ms` is the limit on the 99th percentile of latency, in milliseconds. It must be given.
    `allow_reload=True` lets it reload the live model where no copy can be had (default: that is refused).
    `max_batch_sizes` are the batch limits to try, in rows (default: the live one, and powers of two up to 256).
    `queue_delays_ms` are the batcher's delays to try, in milliseconds (default: 0, and 2% and 10% of `p99_ms`).
    `instances` are the instance counts to try (default: 1, 2, 4 and 8).
    `max_concurrency` is the most requests to keep in flight (default 256).
    `budget` is how long to search, in seconds (default 40). Confirming the winner takes some more.
    `progress` shows or hides the progress bar (default: shown in a notebook or a terminal).
    `batch_size`, `shapes`, `pad`, `timeout`, `outputs`, `parameters` and `priority` shape the requests, as in `bench`.
    """
    if not isinstance(model, Model):
        raise InputError(f"expected a Model, such as client['lenet'], got {type(model).__name__}.")
    try:
        named = [name for name in inspect.signature(tune).parameters if name != "options"]
        check_options(options, [*named, *_REQUEST_OPTIONS])
        if p99_ms is None:
            raise InputError("give the latency limit in milliseconds, such as p99_ms=50.")
        positive(p99_ms=p99_ms, budget=budget or 0)
        positive(whole=True, max_concurrency=max_concurrency or 0)
        sizes = _numbers("max_batch_sizes", max_batch_sizes, whole=True)
        delays = _numbers("queue_delays_ms", queue_delays_ms, whole=False)
        counts = _numbers("instances", instances, whole=True)

        live = LiveModel(model)
        tuning = Tuning(p99_ms, live.config.without_defaults())
        with (
            contextlib.suppress(KeyboardInterrupt),
            live.subject(allow_reload) as subject,
            Progress(f"tune {model.name}", None, "configs", progress) as bar,
        ):
            workload = Workload(subject.model, data, **options)
            axes = {"instances": counts}
            if live.config.max_batch_size:
                least = max(live.smallest_batch(), workload.size)
                axes = {
                    "max_batch_size": _batch_sizes(sizes, live.config.max_batch_size, least),
                    "instances": counts,
                    "queue_delay_ms": delays or [0, round(p99_ms / 50, 1), round(p99_ms / 10, 1)],
                }
            _Search(subject, workload, tuning, max_concurrency, bar).run(axes, budget)
        tuning.interrupted = tuning.winner is None
    except WorkbenchError as error:
        raise error.about(f"model {model.name!r}") from None
    if not tuning.met and not tuning.interrupted:
        warnings.warn(
            f"no config of {model.name!r} kept a p99 of {p99_ms:g} ms; best is the starting one.",
            WorkbenchWarning,
            stacklevel=2,
        )
    return tuning
