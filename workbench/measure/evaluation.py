"""`evaluate`: the accuracy and the latency of several models, side by side."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._helpers.display import Part, Progress, Shown, Table
from ..client import datasets, row_index
from ..client.model import Model, caller_of
from ..client.result import Result
from ..client.rows import Rows
from ..errors import InputError, WorkbenchError, check_options, names_misspelt_options, positive, unknown
from ..plot import classes, judging
from ..plot.data import as_rows
from . import accuracy, stats
from .accuracy import Judged
from .load import check_concurrency
from .run import Run
from .turns import take_turns
from .workload import Workload, by_name, for_another

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

OPTIONS = ("pad", "timeout", "outputs", "parameters", "priority")
_SECONDS_EACH = 1.0


class Evaluation(Shown):
    """What `evaluate` found: the `table`, the `predictions` of each model, and each model's timed `runs`."""

    def __init__(self, judged: Mapping[str, Judged], runs: Mapping[str, Run], index: pd.Index | None) -> None:
        import pandas as pd

        self.runs = dict(runs)
        self.predictions = pd.DataFrame({name: each.predicted for name, each in judged.items()}, index=index)
        first = next(iter(judged.values()))
        rows = [_accuracy(each, first) | _speed(runs[name]) for name, each in judged.items()]
        self.table = pd.DataFrame(rows, pd.Index(list(judged), name="name"))

    @names_misspelt_options
    def plot(self, ax: Axes | None = None) -> Axes:
        """Accuracy against latency. The best model is at the top left.

        Args:
            ax: The Axes to draw on. Default: those of a new figure.
        """
        return judging.trade_off(self.table, f"Accuracy on {len(self.predictions):,} rows, against latency", ax)

    def _notes(self) -> Iterator[str]:
        first = next(iter(self.runs.values()))
        yield f"Timed in turns, with {first.load}: {len(first):,} requests each, on {first.settings['data']}."
        if not first.reliable(99):
            yield "That is too few to rely on the p99; raise duration= for it."
        for name, run in self.runs.items():
            if run.cached:
                yield f"{name} has no latency, since its response cache may have answered. Turn that off."
            if run.version_changed:
                yield f"{name} has no latency, since its version changed while it was timed."

    def _view(self) -> tuple[Part, ...]:
        percent = judging.percent
        rows = [
            (
                name,
                percent(row["accuracy"]),
                f"{percent(row['accuracy_low'])} to {percent(row['accuracy_high'])}",
                percent(row["agreement"]),
                *(float(row[column]) for column in ("p50_ms", "p99_ms", "throughput")),
            )
            for name, row in self.table.iterrows()
        ]
        header = ["", "accuracy", "95% interval", f"agrees with {self.table.index[0]}", "p50 ms", "p99 ms", "rows/s"]
        return f"Evaluation on {len(self.predictions):,} rows", Table(header, rows), " ".join(self._notes())


def _accuracy(judged: Judged, first: Judged) -> dict[str, float]:
    count = len(judged.true)
    figures: dict[str, float] = {}
    for name, same in (
        ("accuracy", judged.predicted == judged.true),
        ("agreement", judged.predicted == first.predicted),
    ):
        low, high = stats.share_interval(int(same.sum()), count)
        figures |= {name: float(same.mean()), f"{name}_low": low, f"{name}_high": high}
    return figures | {"agreement_low": 1.0} if judged is first else figures


def _speed(run: Run) -> dict[str, float]:
    figures = {f"{metric}_ms": run.value(metric) for metric in ("p50", "p90", "p99", "mean")}
    figures["throughput"] = run.throughput
    if run.cached or run.version_changed:
        figures = dict.fromkeys(figures, math.nan)
    return figures | {"requests": len(run)}


def evaluate(
    models: Mapping[str, Model] | Sequence[Model] | Model,
    data: object,
    labels: object,
    *,
    names: object = None,
    predict: Callable[[Result], object] | None = None,
    batch_size: int = 1,
    concurrency: int = 1,
    duration: float | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Evaluation:
    """Score classifiers on all of the data, and then time them in turns on the same requests.

    Args:
        models: The models by name, or in a list. The others' agreement is with the first.
        data: The rows, as `map` takes them.
        labels: The true class of each row: a number, a name or a one-hot row. Or the name of a column of `data`.
        names: The names of the classes in order, or a dict by class number. Default: the model's own.
        predict: A function from a `Result` to each row's class or scores, such as `lambda r: r["score"] > 0.5`.
            Default: the output `label`, `scores`, `probabilities` or `logits`, or the only one.
        batch_size: Rows in each timed request. Default 1.
        concurrency: How many timed requests to keep in flight. Default 1.
        duration: Seconds of timing in all, or as long as two rounds take. Default: 1 for each model.
        progress: Whether to show a bar. By default, in a terminal or a notebook.
        **options: `pad`, `timeout` (seconds), `outputs`, `parameters` and `priority`, as in `map`.
    """
    check_options(options, ["names", "predict", "batch_size", "concurrency", "duration", "progress", *OPTIONS])
    positive(whole=True, batch_size=batch_size, concurrency=concurrency)
    positive(duration=duration)
    if predict is not None and not callable(predict):
        raise InputError(f"predict= takes a function of a Result, got {predict!r:.40}.")
    by_title = _by_title(models)
    title, first = next(iter(by_title.items()))
    pad = options.get("pad")
    data = datasets.as_column(data) if isinstance(data, Iterator) else data
    judged: dict[str, Judged] = {}
    workloads = []
    try:
        named = by_name(first, data, pad)
        rows = Rows(caller_of(first).signature, [named], pad)
        truth = _truth(labels, data, rows)
        inputs = {}
        for title, model in by_title.items():  # what can be refused is, before the long part
            check_concurrency(model, concurrency)
            inputs[title] = by_name(model, for_another(model, named, data), pad)
            workloads.append(Workload(model, inputs[title], batch_size, **options))
        for title, model in by_title.items():
            result = model.map(inputs[title], progress=progress, **options)
            if predict is None:
                first_row = {name: datasets.take(column, slice(1)) for name, column in inputs[title].items()}
                answers, known = accuracy.predictions(model, result, first_row, options)
            else:
                answers, known = predict(result), {}
            judged[title] = accuracy.judge(answers, known, truth, names)
            if names is None and judged[title].true.dtype != object:
                accuracy.require_one_order(judged)
    except WorkbenchError as error:
        raise error.about(f"model {title!r}") from None
    with Progress("evaluate", None, "rounds", progress) as bar:
        runs = take_turns(workloads, concurrency, duration or _SECONDS_EACH * len(workloads), bar)
    return Evaluation(judged, dict(zip(by_title, runs, strict=True)), rows.index)


def _by_title(models: Any) -> dict[str, Model]:
    if isinstance(models, Model):
        models = [models]
    if isinstance(models, list | tuple):
        by_title = {caller_of(model).name: model for model in models}
        if len(by_title) < len(models):
            raise InputError('two models have one name. Name them in a dict, as in {"old": a, "new": b}.')
        models = by_title
    if not isinstance(models, Mapping) or not models:
        raise InputError(f'expected models by name, as in {{"fp32": a, "int8": b}}, got {models!r:.60}.')
    for model in models.values():
        caller_of(model)
    return dict(models)


def _truth(labels: Any, data: Any, rows: Rows) -> np.ndarray:
    if isinstance(labels, str):
        columns = list(getattr(data, "column_names", getattr(data, "columns", ())))
        if labels not in columns:
            raise unknown("column", labels, map(str, columns)).about("labels")
        labels = data[labels]
    truth = as_rows(labels, "labels")
    if len(truth) != rows.count:
        raise InputError(f"there are {len(truth)} labels for {rows.count} rows. Give one for each row.")
    if rows.index is not None and hasattr(labels, "iloc"):
        row_index.require_same(rows.index, labels.index, "the data and the labels")
    classes.read_labels(truth, "labels")
    return truth
