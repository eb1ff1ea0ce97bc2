"""What `tune` returns: the configs that it tried, and the best of them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

from .._helpers import files
from .._helpers.display import Part, Shown, Table, number
from .._helpers.files import StrPath
from ..config.model_config import Config
from ..errors import ConfigError, names_misspelt_options, unknown
from ..tensors.description import Description
from .comparison import Comparison
from .run import Run

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_FIGURES = ("concurrency", "throughput", "p50_ms", "p99_ms", "errors")
_RESOURCES = ("cpu_percent", "memory_gb", "gpu_percent", "gpu_memory_gb", "gpu_watts", "rows_per_joule")


class Setting(NamedTuple):
    max_batch_size: int
    queue_delay_ms: float | None  # None: no dynamic batching
    instances: int  # in each group

    @classmethod
    def of(cls, config: Config) -> Setting:
        description = Description(config.to_dict())
        delay = description.queue_delay_ms if description.dynamic_batching else None
        instances = max((group.size for group in description.instance_groups), default=1)
        return cls(config.max_batch_size, delay, instances)

    @property
    def joins(self) -> bool:
        """Whether the server may put several requests into one batch."""
        return self.queue_delay_ms is not None and self.max_batch_size > 1

    def batches_like(self, other: Setting) -> bool:
        """Whether the two differ in their instances at most."""
        return (self.max_batch_size, self.queue_delay_ms) == (other.max_batch_size, other.queue_delay_ms)

    @property
    def rows_at_once(self) -> int:
        return max(self.max_batch_size, 1) * self.instances


Plan = tuple[Setting, ...]  # a candidate: the model's setting, or one for each step of an ensemble


class Trial(NamedTuple):
    stage: str
    plan: Plan
    run: Run | None  # None if the plan was left out
    within: bool = False  # whether this run's p99 kept the limit
    proven: bool = False  # and whether it had enough requests to show that the true p99 does
    note: str = ""


class TunedConfig(Config):
    """A config that tuning made from a live one. Writing it does not choose which versions serve."""

    def __init__(self, config: Config, live_versions: tuple[int, ...]) -> None:
        super().__init__(config.proto, config.labels)
        object.__setattr__(self, "_live_versions", live_versions)  # a Config takes no other attributes

    @names_misspelt_options
    def write(self, path: StrPath, overwrite: bool = False) -> Path:
        """Write the pbtxt, with the version policy of the file that it replaces.

        Args:
            path: A model folder, or a file.
            overwrite: Whether to replace a file with other content. Default False.
        """
        return self._fitted_to(files.local_path(path)).write(path, overwrite)

    def _fitted_to(self, target: Path) -> Config:
        config = Config(self.proto, self.labels)
        try:
            existing = Config.read(target)
        except (ConfigError, OSError, ValueError):  # there is nothing to keep
            return config
        folder = target if target.is_dir() else target.parent
        if Setting.of(self).joins and not Setting.of(existing).joins and self._serves_newer(existing, folder):
            raise ConfigError(
                f"model {self.name!r}: {folder} serves a version that was not tuned, and does not join its requests, "
                f"as this config would. Serve it with client.load({self.name!r}), and tune that."
            )
        config.proto.ClearField("version_policy")
        if existing.proto.HasField("version_policy"):
            config.proto.version_policy.CopyFrom(existing.version_policy)
        return config

    def _serves_newer(self, existing: Config, folder: Path) -> bool:
        on_disk = [int(entry.name) for entry in folder.iterdir() if entry.name.isdecimal()]
        served = existing.version_policy.specific.versions or on_disk
        return max(served, default=0) > max(self._live_versions)


class TunedSteps(Shown, Mapping[str, TunedConfig]):
    """The config of each step of an ensemble, by the step's name. `changed` names those that tuning changed."""

    def __init__(self, ensemble: str, configs: Mapping[str, TunedConfig], changed: Sequence[str]) -> None:
        self._ensemble, self._configs = ensemble, configs
        self.changed = list(changed)

    def __getitem__(self, step: str) -> TunedConfig:
        if step not in self._configs:
            raise unknown("step", step, self._configs)
        return self._configs[step]

    def __iter__(self) -> Iterator[str]:
        return iter(self._configs)

    def __len__(self) -> int:
        return len(self._configs)

    @names_misspelt_options
    def write(self, path: StrPath, overwrite: bool = False) -> list[Path]:
        """Write the config of each step that changed into the step's folder. Returns the files.

        Args:
            path: The repository's folder, or the ensemble's folder in it.
            overwrite: Whether to replace files with other content. Default False.
        """
        folder = files.local_path(path)
        if (folder / "config.pbtxt").is_file():
            folder = folder.resolve().parent
        missing = [step for step in self.changed if not (folder / step).is_dir()]
        if missing:
            raise ConfigError(
                f"ensemble {self._ensemble!r}: {folder} has no folder for its step(s) {missing}. Pass the "
                f"repository's folder, or write one step with tuning.best[{missing[0]!r}].write(folder)."
            )
        configs = {folder / step: self[step]._fitted_to(folder / step) for step in self.changed}
        for target, config in configs.items():  # before any is written
            file = target / "config.pbtxt"
            if file.is_file() and not files.holds(file, config.files()[file.name]):
                files.refuse_existing(file, overwrite)
        return [config.write(target, overwrite) for target, config in configs.items()]

    def _view(self) -> tuple[Part, ...]:
        rows = [
            (step, *_cells(Setting.of(config)), "yes" if step in self.changed else "no")
            for step, config in self.items()
        ]
        return f"The steps of {self._ensemble}", Table(["step", *Setting._fields, "changed"], rows)


def _cells(setting: Setting) -> list[object]:
    return ["-" if value is None else value for value in setting]


@dataclass(repr=False)
class Tuning(Shown):
    """`best` is ready to write: a config, or for an ensemble one for each step.

    It is the starting one, unless fresh runs confirmed that another beats it.
    """

    p99_ms: float
    best: TunedConfig | TunedSteps
    trials: list[Trial] = field(default_factory=list)
    winner: Trial | None = None
    comparison: Comparison | None = None  # of the search's favourite with the starting config
    improved: bool = False
    interrupted: bool = False
    left_out: str = ""  # why batching was not tuned

    @property
    def met(self) -> bool:
        """Whether `best` was shown to keep the latency limit, by enough requests to know its p99."""
        return self.winner is not None and self.winner.proven

    @property
    def table(self) -> pd.DataFrame:
        """A typical run of each config at each stage. An ensemble has columns such as "bert.instances"."""
        import pandas as pd

        prefixes = [f"{step}." for step in self.best] if isinstance(self.best, TunedSteps) else [""]
        rows = []
        for trial in self.trials:
            figures = {} if trial.run is None else trial.run.summary()
            row: dict[str, object] = {"stage": trial.stage}
            for prefix, setting in zip(prefixes, trial.plan, strict=True):
                row |= {prefix + name: value for name, value in setting._asdict().items()}
            for name in (*_FIGURES, *_RESOURCES):
                row[name] = figures.get(name, math.nan)
            rows.append(row | {"within_limit": trial.within, "note": trial.note})
        table = pd.DataFrame(rows)
        return table.drop(columns=[name for name in _RESOURCES if name in table and table[name].isna().all()])

    @names_misspelt_options
    def plot(self, ax: Axes | None = None) -> Axes:
        """Each trial's p99 against its throughput, with the limit.

        Args:
            ax: The axes to draw on. By default, those of a new figure.
        """
        from .. import plot

        throughputs: list[float] = []
        latencies: list[float] = []
        marks: dict[str, int | None] = {"start": None, "best": None}
        for trial in self.trials:
            if trial.run is None or not len(trial.run.latencies):
                continue
            if trial.stage == "start":
                marks["start"] = len(throughputs)
            if trial is self.winner:
                marks["best"] = len(throughputs)
            throughputs.append(trial.run.throughput)
            latencies.append(trial.run.percentile(99))
        return plot.trials(throughputs, latencies, self.p99_ms, marks, ax=ax)

    def _view(self) -> tuple[Part, ...]:
        if self.interrupted or self.winner is None or self.winner.run is None:
            so_far = f"best is the starting config; table has the {len(self.trials)} trial(s) so far."
            return "Tuning was interrupted", so_far
        run = self.winner.run
        sentences = [
            f"{number(run.throughput)} rows/s at {run.concurrency} in flight; p99 {number(run.value('p99'))} ms."
        ]
        if self.met:
            title = "Best within"
        elif self.winner.within:
            title = "Not shown to keep"
            sentences.append(f"The run kept the limit, but {self.winner.note}. Raise budget=.")
        else:
            title = "Nothing keeps"
            sentences.append("No config met the limit.")
        if self.improved and self.comparison and self.comparison.verdict == "faster":
            low, high = map(number, self.comparison.interval)
            sentences.append(
                f"In fresh runs it gave {number(self.comparison.ratio)} times the starting config's throughput "
                f"(95% interval {low} to {high})."
            )
        elif self.improved:
            sentences.append("The starting config did not keep the limit.")
        else:
            sentences.append("No other config was confirmed to beat the starting one, so best is that.")
        if self.left_out:
            sentences.append(f"Batching was left as it is, because {self.left_out.rstrip('.')}.")
        if isinstance(self.best, TunedSteps):
            settings = self.best._view()[1]
        else:
            settings = Table(Setting._fields, [_cells(Setting.of(self.best))])
        figures = run.summary()
        known = [name for name in _RESOURCES if not math.isnan(cast(float, figures.get(name, math.nan)))]
        resources = Table(known, [[figures[name] for name in known]] if known else [])
        return f"{title} a p99 of {self.p99_ms:g} ms", settings, " ".join(sentences), resources
