"""`tune`: the batch size, queue delay and instance count that give the most throughput within a latency limit."""

from __future__ import annotations

import contextlib
import math
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from ..config.model_config import Config
from ..display import Progress, Shown, Table, number
from ..errors import InputError, ModelError, WorkbenchError, WorkbenchWarning, positive
from ..model import Model
from .benchmark import make_run
from .comparison import Comparison, of_runs
from .load import Load, Records, drive, warm_up
from .run import Run
from .trial import LiveModel
from .workload import Workload

if TYPE_CHECKING:
    import pandas as pd

_PROBE, _FINAL = 0.5, 2.0  # seconds of load for a step of the search, and for a run that decides


class Setting(NamedTuple):
    max_batch_size: int
    queue_delay_ms: float | None  # None: no dynamic batching
    instances: int


class Trial(NamedTuple):
    stage: str
    setting: Setting
    run: Run | None
    within: bool
    note: str = ""

    @property
    def score(self) -> float:
        """The throughput if the limit is met; else below zero, and the higher the nearer it came."""
        if self.run is None or self.run.errors:
            return -math.inf
        # A delay slows down a lone client, so it has to win by more than noise.
        return (
            self.run.throughput * (0.97 if self.setting.queue_delay_ms else 1)
            if self.within
            else -self.run.percentile(99)
        )


@dataclass(repr=False)
class Tuning(Shown):
    """`best` is ready to write. It is the starting config, unless fresh runs confirmed that another beats it."""

    p99_ms: float
    best: Config
    trials: list[Trial] = field(default_factory=list)
    winner: Trial | None = None
    comparison: Comparison | None = None  # of the search's favourite with the starting config
    improved: bool = False
    interrupted: bool = False

    @property
    def met(self) -> bool:
        """Whether `best` was seen to keep the latency limit."""
        return self.winner is not None and self.winner.within

    @property
    def table(self) -> pd.DataFrame:
        """One row for each config tried, at the concurrency that suited it best."""
        import pandas as pd

        def row(trial: Trial) -> dict[str, Any]:
            figures = trial.run.summary() if trial.run else {}
            shown = {
                key: figures.get(key, math.nan) for key in ("concurrency", "throughput", "p50_ms", "p99_ms", "errors")
            }
            return {
                "stage": trial.stage,
                **trial.setting._asdict(),
                **shown,
                "within_limit": trial.within,
                "note": trial.note,
            }

        return pd.DataFrame(map(row, self.trials))

    def plot(self, ax: Any = None) -> Any:
        from .. import plot

        ran = [(trial, trial.run) for trial in self.trials if trial.run and len(trial.run.latencies)]
        marks = {"start": next((i for i, (t, _) in enumerate(ran) if t.stage == "start"), None)}
        marks["best"] = next((i for i, (t, _) in enumerate(ran) if t is self.winner), None)
        return plot.trials(
            [run.throughput for _, run in ran], [run.percentile(99) for _, run in ran], self.p99_ms, marks, ax=ax
        )

    def _view(self) -> tuple[Any, ...]:
        if self.interrupted or not self.winner or not self.winner.run:
            return (
                "Tuning was interrupted",
                f"best is the starting config; table has the {len(self.trials)} trial(s) so far.",
            )
        run, setting = self.winner.run, self.winner.setting
        verdict = "No other config was confirmed to beat the starting one, so best is that."
        if self.improved and self.comparison:
            verdict = f"In fresh runs it gave {self.comparison.ratio:.2f} times the starting config's throughput."
        if not self.met:
            verdict = f"No config met the limit. {verdict}"
        title = f"Best within a p99 of {self.p99_ms:g} ms" if self.met else f"Nothing keeps a p99 of {self.p99_ms:g} ms"
        figures = f"{number(run.throughput)} rows/s at {run.concurrency} in flight; p99 {number(run.value('p99'))} ms."
        return (
            title,
            Table(Setting._fields, [["-" if value is None else value for value in setting]]),
            f"{figures} {verdict}",
        )


class _Search:
    def __init__(self, live: LiveModel, workload: Workload, tuning: Tuning, most: int, bar: Progress) -> None:
        self.live, self.workload, self.tuning, self.most, self.bar = live, workload, tuning, most, bar
        config = self.base = live.original.without_defaults()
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

    def _measure(self, flight: Any, concurrency: int, seconds: float) -> Run:
        def enough(records: Records) -> bool:
            return records.elapsed >= seconds and len(records.error) >= 3 * concurrency

        load = Load(concurrency)
        records = warm_up(self.workload, flight, load, 0.05)
        run = make_run(
            self.workload, load, [records if records.interrupted else drive(self.workload, flight, load, enough)], {}
        )
        if run.interrupted:
            raise KeyboardInterrupt
        return run

    def trial(self, stage: str, setting: Setting, concurrency: int, seconds: float = _PROBE) -> Trial:
        """Load a setting and find its best concurrency. By Little's law, latency past saturation grows with it."""
        limit, tried = self.tuning.p99_ms, dict[int, Trial]()
        try:
            self.live.use(self.config(setting))
        except ModelError as error:
            tried[0] = Trial(stage, setting, None, False, str(error)[:200])
        else:
            # Beyond a batch running in each instance and a few waiting, more requests only queue.
            joined = setting.max_batch_size // self.workload.size if setting.queue_delay_ms is not None else 1
            most = min(self.most, 4 * max(joined, 1) * setting.instances)
            concurrency = min(concurrency, most)
            with contextlib.closing(self.workload.flight()) as flight:
                while len(tried) < (4 if stage in ("start", "search") else 3):
                    run = self._measure(flight, concurrency, seconds)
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
            trial = self.trial("search", setting, (leader.run.concurrency if leader.run else 1) * (1 + grown))
            turns[name] += not (
                name == "instances" and trial.score > 1.3 * abs(leader.score)
            )  # keep going while it pays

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
        tuning.winner = start = self.again("confirm", start)
        if finalists and start.run:
            favourite = self.again("confirm", max(finalists, key=lambda trial: trial.score))
            if favourite.run:
                tuning.comparison = of_runs(start.run, favourite.run, "throughput", 0.02)
                if favourite.within and (tuning.comparison.verdict == "faster" or not start.within):
                    tuning.winner, tuning.best, tuning.improved = favourite, self.config(favourite.setting), True


def tune(
    model: Model,
    data: Any = None,
    *,
    p99_ms: float,
    allow_reload: bool = False,
    max_batch_sizes: Sequence[int] | None = None,
    queue_delays_ms: Sequence[float] | None = None,
    instances: Sequence[int] = (1, 2, 4, 8),
    max_concurrency: int = 256,
    budget: float = 40,
    progress: bool | None = None,
    **options: Any,
) -> Tuning:
    """Search the live model's settings for `budget` seconds, confirm the winner, and put the live config back.

    On a server that this process did not start, it needs `allow_reload=True`. Other options are `bench`'s, for the
    requests. An interrupt returns the trials so far.
    """
    try:
        positive(p99_ms=p99_ms or 0, budget=budget)
        for count in (max_concurrency, *instances, *(max_batch_sizes or ())):
            positive(whole=True, **{"each batch size, instance count and concurrency": count})
        live = LiveModel(model, allow_reload)
        workload = Workload(model, data, **options)
        axes: dict[str, list[Any]] = {"instances": sorted(instances)}
        if limit := model.signature.max_batch_size:
            least = max(live.smallest_batch(), workload.size)
            sizes = sorted(
                size for size in max_batch_sizes or {limit, *(2**power for power in range(9))} if size >= least
            )
            if not sizes:
                raise InputError(
                    f"max_batch_sizes needs a size of {least} or more, for the requests and the ensembles."
                )
            delays = sorted(queue_delays_ms or [0, round(p99_ms / 50, 1), round(p99_ms / 10, 1)])
            axes = {"max_batch_size": sizes, **axes, "queue_delay_ms": delays}
        tuning = Tuning(p99_ms, live.original.without_defaults())
        with live, Progress(f"tune {model.name}", None, "configs", progress) as bar:
            search, deadline = _Search(live, workload, tuning, max_concurrency, bar), time.monotonic() + budget
            try:
                if (first := search.trial("start", search.start, 8)).run and not len(first.run.latencies):
                    raise ModelError(f"every request fails, so there is nothing to tune: {first.note}")
                search.climb(axes, deadline)
                search.decide()
            except KeyboardInterrupt:
                tuning.interrupted, tuning.winner = True, None
    except WorkbenchError as error:
        raise error.about(f"model {model.name!r}") from None
    if not tuning.met and not tuning.interrupted:
        warnings.warn(
            f"no config of {model.name!r} kept a p99 of {p99_ms:g} ms; best is the starting one.",
            WorkbenchWarning,
            stacklevel=2,
        )
    return tuning
