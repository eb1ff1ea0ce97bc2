"""`tune` beside a grid of the same settings."""

import itertools
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import workbench as wb
from workbench._helpers.display import number

from .common import FIXED_COST, Rows, add_python, duration, scratch

LIMIT = 50


class Entrant(NamedTuple):
    configs: Mapping[str, wb.Config]  # by the model or step that each is for
    concurrency: int


def within_limit(model: wb.Model, data: Any, concurrency: int, seconds: float) -> float:
    """Rows a second. A run over the limit counts for the share of its load that would have kept it."""
    run = wb.bench(model, data, concurrency=concurrency, duration=seconds, warmup=0.05)
    return run.throughput * min(LIMIT / run.percentile(99), 1)


def tuned(model: wb.Model, data: Any) -> tuple[Entrant, float]:
    """What `tune` chooses, and the seconds that it takes."""
    started = time.perf_counter()
    tuning = wb.tune(model, data, p99_ms=LIMIT)
    seconds = time.perf_counter() - started
    assert tuning.winner and tuning.winner.run
    configs = {model.name: tuning.best} if isinstance(tuning.best, wb.Config) else tuning.best
    return Entrant(configs, tuning.winner.run.concurrency), seconds


def in_turns(client: wb.Client, model: Path, data: Any, entrants: Sequence[Entrant], seconds: float) -> list[float]:
    """Each entrant's median rows a second, uploaded side by side and measured in turns."""
    copies = []
    for place, entrant in enumerate(entrants):
        for name, config in entrant.configs.items():
            config.write(model.with_name(name), overwrite=True)
        copies.append(client.upload(model, name=f"entrant{place}"))
    scores: list[list[float]] = [[] for _ in entrants]
    for _ in range(7):
        for copy, entrant, samples in zip(copies, entrants, scores, strict=True):
            samples.append(within_limit(copy, data, entrant.concurrency, seconds))
    return [statistics.median(samples) for samples in scores]


def add_lenet(repo: wb.Repository) -> None:
    repo.add("lenet", wb.examples.path("lenet.onnx"), max_batch_size=1, instances=1, overwrite=True)


def rows() -> Rows:
    # Neighbours in a grid differ in more than their instances, so that Triton makes every instance anew.
    one_model = [
        {"instances": count, "queue_delay_ms": delay, "max_batch_size": size}
        for count, delay, size in itertools.product((1, 2, 4), (0, 1), (64, 256))
    ]
    one_model += [{"instances": 2, "max_batch_size": 16}, {"instances": 8, "max_batch_size": 64}]
    network = [{"instances": count, "queue_delay_ms": delay} for count, delay in itertools.product((1, 2, 4), (1, 0))]
    with scratch() as folder:
        repo = wb.examples.build(folder / "models")
        add_lenet(repo)
        add_python(folder, "fixed_cost", FIXED_COST, [4], parameters={"ms": 10}, max_batch_size=1, instances=1)
        cases = [
            ("lenet", "lenet", wb.examples.digits()[0], one_model, (128, 256), 0.4, 30),
            ("fixed_cost", "fixed_cost", None, one_model, (128, 256), 0.4, 30),
            ("embed", "bert", wb.examples.sentences()[0], network, (3, 6, 12), 0.6, 60),
        ]
        for name, step, data, grid, levels, look, target in cases:
            with wb.serve(repo, models=[name]) as server, wb.connect(server.http_url) as client:
                ours, seconds = tuned(client[name], data)
                started = time.perf_counter()
                leaders = _grid_leaders(client, name, step, data, grid, levels, look)
                beside = f"a grid of {len(grid)} configs {duration(time.perf_counter() - started)}"
                yield f"Time to tune {name}", duration(seconds), beside, "", f"under {target} s"

                # The grid's best is the luckiest of many short runs, so its leaders and ours are measured again.
                *others, mine = in_turns(client, repo.path / name, data, [*leaders, ours], 1.5 * look)
                beside = f"the grid's best {number(max(others))}"
                yield f"Rows/s of the tuned {name}", number(mine), beside, f"{mine / max(others):.2f}", "0.97"


def _grid_leaders(
    client: wb.Client, name: str, step: str, data: Any, grid: Sequence[Any], levels: Sequence[int], look: float
) -> list[Entrant]:
    """The best two of a grid of one step's settings, by a short look at each."""
    base, found = client[step].config.without_defaults(), []
    for settings in grid:
        config = base.replace(**settings)
        client.load(step, config)
        score, level = max((within_limit(client[name], data, level, look), level) for level in levels)
        found.append((score, Entrant({step: config}, level)))
    return [entrant for _, entrant in sorted(found, key=lambda entry: -entry[0])[:2]]
