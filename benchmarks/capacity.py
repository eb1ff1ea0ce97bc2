"""`capacity` on a fixed-cost model, against a simulated queue and perf_analyzer's binary search."""

import re
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import workbench as wb

from .common import FIXED_COST, Rows, add_python, duration, scratch
from .peers import _perf_analyzer

LIMITS_MS = (50, 42, 46, 54, 58, 62, 66, 70, 80, 100)  # each gives other arrivals; the peer has the first
PATIENCE = 270  # seconds for the peer


def cost_and_transit(model: wb.Model) -> tuple[float, float]:
    """The milliseconds for which a request holds the model, and the rest of its time. They drift with the machine."""
    cost_ms = 1e3 / wb.bench(model, concurrency=4, duration=1, warmup=0.1).throughput
    return cost_ms, max(wb.bench(model, duration=0.5, warmup=0).value("mean") - cost_ms, 0)


def true_rate(cost_ms: float, transit_ms: float, limit_ms: float) -> float:
    """By bisection on two million random arrivals at a queue with this fixed cost."""
    arrivals = np.random.default_rng(1).exponential(size=2_000_000).cumsum()
    low, high = 0.0, 1e3 / cost_ms
    for _ in range(11):
        rate = (low + high) / 2
        ahead = cost_ms * np.arange(len(arrivals)) - arrivals * 1e3 / rate
        p99 = np.percentile(ahead - np.minimum.accumulate(ahead), 99) + cost_ms + transit_ms
        low, high = (rate, high) if p99 <= limit_ms else (low, rate)
    return (low + high) / 2


def binary_search(url: str, model: str, limit_ms: int) -> tuple[float | None, float]:
    """The highest rate that perf_analyzer found within the limit, or None if it did not finish, and its seconds.

    It is told a range that holds the answer and a step of about 5% of it. Its windows are the default ones. Its test
    of stability is loosened from 10% to 50%, since it otherwise gives up on a p99 of random arrivals.
    """
    search = ["--request-rate-range=40:130:4", "--binary-search", f"--latency-threshold={limit_ms}", "--percentile=99"]
    target = ["-m", model, "-u", url.partition("://")[2], "--async", "--request-distribution=poisson"]
    search.append("--stability-percentage=50")
    started = time.perf_counter()
    try:
        done = subprocess.run([*_perf_analyzer(), *target, *search], capture_output=True, text=True, timeout=PATIENCE)
    except subprocess.TimeoutExpired:
        return None, PATIENCE
    levels = re.findall(r"Request Rate: ([\d.]+), throughput: .*, latency (\d+) usec", done.stdout)
    kept = [float(rate) for rate, micros in levels if int(micros) <= 1000 * limit_ms]
    return max(kept, default=None), time.perf_counter() - started


def rows() -> Rows:
    _perf_analyzer()
    with scratch() as folder:
        for name in ("ours", "theirs"):  # they sleep, so the two searches can go side by side
            add_python(folder, name, FIXED_COST, [1], parameters={"ms": "7"}, dynamic_batching=False, instances=1)
        with wb.serve(folder / "models") as server, wb.connect(server.http_url) as client, ThreadPoolExecutor() as pool:
            model = client["ours"]
            peer = pool.submit(binary_search, server.http_url, "theirs", LIMITS_MS[0])
            costs, found, seconds = [cost_and_transit(model)], [], []
            for limit in LIMITS_MS:
                started = time.perf_counter()
                found.append(wb.capacity(model, p99_ms=limit, progress=False).rate)
                seconds.append(time.perf_counter() - started)
                costs.append(cost_and_transit(model))
            their_rate, their_seconds = peer.result()
    truths = [true_rate(*np.mean(costs[n : n + 2], axis=0), limit) for n, limit in enumerate(LIMITS_MS)]
    ratios = np.divide(found, truths)
    yield (
        "`capacity` on a fixed-cost model, as a share of a simulated queue's rate",
        f"{ratios.min():.2f} to {ratios.max():.2f}; {np.sum((ratios >= 0.9) & (ratios <= 1.05))} of 10 on target",
        f"perf_analyzer {their_rate / truths[0]:.2f}" if their_rate else "perf_analyzer gave no answer",
        "",
        "0.9 to 1.05, in 9 of 10",
    )
    ours = statistics.median(seconds)
    over = "over " if their_seconds >= PATIENCE else ""
    yield (
        "Time to that answer",
        duration(ours),
        f"perf_analyzer's binary search {over}{duration(their_seconds)}",
        f"{over}{their_seconds / ours:.1f}",
        "4",
    )
