"""`tune` beside a full grid of the same settings."""

import itertools
import statistics
import time
from typing import Any

import workbench as wb
from workbench._helpers.display import number

from .common import FIXED_COST, Rows, add_python, duration, scratch

LIMIT = 50


def best_load(model: wb.Model, data: Any, levels: Any, seconds: float) -> tuple[float, int]:
    """The most throughput within the limit, and its concurrency."""
    found = [(0.0, 1)]
    for level in levels:
        run = wb.bench(model, data, concurrency=level, duration=seconds, warmup=0.1)
        if run.percentile(99) > 1.5 * LIMIT:
            break
        found += [(run.throughput, level)] * (run.percentile(99) <= LIMIT)
    return max(found)


def rows() -> Rows:
    with scratch() as folder:
        add_python(folder, "fixed_cost", FIXED_COST, [4], parameters={"ms": 10}, max_batch_size=1, instances=1)
        wb.Repository(folder / "models").add("lenet", wb.examples.path("lenet.onnx"), max_batch_size=1, instances=1)
        with wb.serve(folder / "models") as server, wb.connect(server.http_url) as client:
            for name, data in (("lenet", wb.examples.digits()[0]), ("fixed_cost", None)):
                yield from _against_grid(client, name, data)


def _against_grid(client: wb.Client, name: str, data: Any) -> Rows:
    base, started = client[name].config, time.perf_counter()
    tuning = wb.tune(client[name], data, p99_ms=LIMIT)
    seconds, started = time.perf_counter() - started, time.perf_counter()
    grid = []
    for size, delay, count in itertools.product((4, 16, 64, 256), (0, 1, 5), (1, 2, 4, 8)):
        config = base.replace(max_batch_size=size, queue_delay_ms=delay, instances=count)
        grid.append((*best_load(client.load(name, config), data, (16, 64, 128, 256), 0.6), config))
    yield (
        f"Time to tune {name}",
        duration(seconds),
        f"a grid of {len(grid)} configs {duration(time.perf_counter() - started)}",
        "",
        "under 90 s",
    )

    # The grid's best is the luckiest of many short runs, so its leaders and ours are measured again, in turns.
    assert tuning.winner and tuning.winner.run
    entrants = [
        (tuning.winner.run.concurrency, tuning.best),
        *(entry[1:] for entry in sorted(grid, key=lambda e: -e[0])[:3]),
    ]
    scores: list[list[float]] = [[] for _ in entrants]
    for _ in range(5):
        for (level, config), samples in zip(entrants, scores, strict=True):
            samples.append(best_load(client.load(name, config), data, [level], 2)[0])
    ours, *others = map(statistics.median, scores)
    yield (
        f"Rows/s of the tuned {name}",
        number(ours),
        f"the grid's best {number(max(others))}",
        f"{ours / max(others):.2f}",
        "0.95",
    )
