"""How often `run.tail()` names a cause that was planted."""

import numpy as np

import workbench as wb

from .common import FIXED_COST, Rows, add_python, scratch

SLOW_ROWS = """
import time
import triton_kit as kit

def infer(x):
    time.sleep(0.04 if x.max() > 0 else 0.002)
    return x

TritonPythonModel = kit.model(infer)
"""
SLOW_AT_TIMES = """
import random
import time
import triton_kit as kit

def infer(x):
    time.sleep(0.04 if random.random() < 0.03 else 0.001)
    return x

TritonPythonModel = kit.model(infer)
"""
PLANTED = [17, 58]
TIMES = 3


def rows() -> Rows:
    data = np.zeros((100, 1), np.float32)
    data[PLANTED] = 1
    with scratch() as folder:
        add_python(folder, "rows", SLOW_ROWS, [1], dynamic_batching=False)
        add_python(folder, "batched", SLOW_ROWS, [1], dynamic_batching=True)
        add_python(folder, "moody", SLOW_AT_TIMES, [1], dynamic_batching=False)
        add_python(folder, "first", FIXED_COST, [1], parameters={"ms": 2}, dynamic_batching=False)
        add_python(folder, "fixed", FIXED_COST, [1], parameters={"ms": 5}, dynamic_batching=False)
        repo = wb.Repository(folder / "models")
        steps = wb.Config.ensemble("steps", [repo["first"], repo["moody"]], wires={"moody.x": "y"})
        repo.add("steps", config=steps)
        bursts = {"rate": 130, "poisson": True, "requests": 250}
        cases = [
            ("Slow rows, one at a time, no trace", "rows", {"requests": 300}, ("rows", None, PLANTED)),
            ("Slow rows with others queued behind, no trace", "rows", {"concurrency": 4}, ("rows", None, PLANTED)),
            ("Slow rows in batches", "batched", {"concurrency": 4, "trace": True}, ("rows", "batched", PLANTED)),
            ("A slow step, 3 in flight", "steps", {"concurrency": 3, "trace": True}, ("compute", "moody", [])),
            ("Queueing, no trace", "fixed", bursts, ("queueing", None, [])),
            ("Queueing", "fixed", bursts | {"trace": True}, ("queueing", "fixed", [])),
        ]
        with wb.serve(repo) as server, wb.connect(server.http_url) as client:
            for measure, name, load, planted in cases:
                options = {"requests": 300, "warmup": 0.05, **load}
                tails = [wb.bench(client[name], data, **options).tail() for _ in range(TIMES)]
                right = sum((tail.cause, tail.step, sorted(tail.rows)) == planted for tail in tails)
                yield f"{measure}: named, in {TIMES}", str(right), "", "", "each time"
