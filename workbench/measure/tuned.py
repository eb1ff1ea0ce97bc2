"""What `tune` returns: the configs that it tried, and the best of them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from .._helpers.display import Shown, Table, number
from ..config.model_config import Config
from .comparison import Comparison
from .run import Run

if TYPE_CHECKING:
    import pandas as pd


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
