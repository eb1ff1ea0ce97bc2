"""`bench` beside the real perf_analyzer, on one server."""

import statistics
import time

import workbench as wb
from workbench._helpers.display import number

from .common import FIXED_COST, IDENTITY, Rows, add_python, duration, scratch
from .peers import perf_analyzer

QUICK = ("--measurement-interval=1000", "--stability-percentage=999")


def rows() -> Rows:
    with scratch() as folder:
        add_python(folder, "steady", FIXED_COST, [4], parameters={"ms": 10}, dynamic_batching=False)
        add_python(folder, "tiny", IDENTITY, [4], max_batch_size=64)
        with wb.serve(folder / "models") as server:
            for protocol, target in (("http", "2"), ("grpc", "1.5")):
                with wb.connect(getattr(server, f"{protocol}_url")) as client:
                    yield from _agreement(protocol, client)
                    yield from _peak(protocol, client, target)
            with wb.connect(server.http_url) as client:
                capacity = wb.bench(client["steady"], concurrency=4).throughput
                run = wb.bench(client["steady"], rate=1.5 * capacity, duration=6)
            theory = (
                0.99 * 6 * 0.5 + 1 / capacity
            ) * 1e3  # a request that is due at time t finds t / 2 seconds of work
            ours = run.percentile(99)
            yield (
                "p99 at 1.5 times capacity, for 6 s",
                f"{number(ours)} ms",
                f"queueing theory {number(theory)} ms",
                f"{ours / theory:.3f}",
                "0.9 to 1.1",
            )


def _agreement(protocol: str, client: wb.Client) -> Rows:
    started = time.perf_counter()
    run = wb.bench(client["steady"], concurrency=2)
    seconds = time.perf_counter() - started
    throughput, p50, their_seconds = perf_analyzer(client.url, "steady", 2)
    for name, ours, theirs, unit in (
        ("Throughput", run.throughput, throughput, "rows/s"),
        ("p50", run.percentile(50), p50, "ms"),
    ):
        yield (
            f"{name} of a steady model, {protocol}",
            f"{number(ours)} {unit}",
            f"perf_analyzer {number(theirs)} {unit}",
            f"{ours / theirs:.3f}",
            "0.95 to 1.05",
        )
    yield (
        f"Time to that answer, {protocol}",
        duration(seconds),
        f"perf_analyzer {duration(their_seconds)}",
        f"{their_seconds / seconds:.1f}",
        "6",
    )


def _peak(protocol: str, client: wb.Client, target: str) -> Rows:
    """Each tool at its own best concurrency, and perf_analyzer in the better of its two modes."""
    ours: dict[int, list[float]] = {}
    theirs: dict[tuple[int, str], list[float]] = {}
    for _ in range(3):
        for level in (32, 128):
            ours.setdefault(level, []).append(wb.bench(client["tiny"], concurrency=level, duration=3).throughput)
            for mode in ("--sync", "--async"):
                theirs.setdefault((level, mode), []).append(perf_analyzer(client.url, "tiny", level, mode, *QUICK)[0])
    mine, other = (max(map(statistics.median, side.values())) for side in (ours, theirs))
    yield (
        f"Peak requests/s on a tiny model, {protocol}",
        number(mine),
        f"perf_analyzer {number(other)}",
        f"{mine / other:.2f}",
        target,
    )
