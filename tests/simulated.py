"""A simulated clock for the in-memory endpoint, so that load tests take no time and come out the same every time."""

import time
from types import SimpleNamespace

import memory
import numpy as np

from workbench.measure import comparison, load

ROWS = np.arange(1000, dtype="f4")[:, None]


def use_clock(monkeypatch):
    """Time passes only by waiting, and by a microsecond each time that it is read."""
    now = [0.0]

    def sleep(seconds):
        now[0] += seconds

    def read():
        sleep(1e-6)
        return now[0]

    clock = SimpleNamespace(perf_counter=read, monotonic=read, sleep=sleep, process_time=lambda: 0.0, time=time.time)
    for module in (memory, load, comparison):
        monkeypatch.setattr(module, "time", clock)


def model(seconds):
    """A model of one instance that takes `seconds(row)` for the row with that value."""
    return memory.model(lambda x: x, lambda x: seconds(int(x.flat[0])), dims=[1])[0]


def with_slow_rows(usual, slow, every=50):
    return model(lambda row: slow if row % every == 7 else usual)


def noisy(seconds, seed, spread=0.2):
    random = np.random.default_rng(seed)
    return model(lambda row: seconds * random.lognormal(0, spread))
