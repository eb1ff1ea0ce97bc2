"""What a run costs the server's machine, from Triton's Prometheus metrics."""

from __future__ import annotations

import _thread
import contextlib
import http.client
import math
import threading
import time
from collections.abc import Iterator
from typing import TypeVar

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from .._helpers.display import number
from ..client.model import Model, manager_of
from ..errors import InputError
from ..wire.address import Address
from .measurements import Measurements

AnyRun = TypeVar("AnyRun", bound=Measurements)
Samples = dict[str, list[float | None]]  # by column; `time_s` counts from the start of the run

# Triton's metric, our column, and the factor between their units. A GPU's number goes in the braces.
_METRICS = {
    "nv_cpu_utilization": ("cpu_percent", 100),
    "nv_cpu_memory_used_bytes": ("memory_gb", 1e-9),
    "nv_gpu_utilization": ("gpu{}_percent", 100),
    "nv_gpu_memory_used_bytes": ("gpu{}_memory_gb", 1e-9),
    "nv_gpu_power_usage": ("gpu{}_watts", 1),
}
_SECONDS = 0.2  # between readings, at first
_ANSWER_SECONDS = 1
_MOST_BYTES = 2**25
_IDLE_PERCENT = 30  # a GPU that is busy for less of the time is said to sit idle


def parse(text: str, gpus: list[str]) -> dict[str, float]:
    """One reading by column. `gpus` has the ids that have been numbered so far, and gains any new ones."""
    lines = [line for line in text.splitlines() if line.startswith(tuple(_METRICS))]  # the rest can be megabytes
    families = text_string_to_metric_families("\n".join(lines))
    found = [sample for family in families for sample in family.samples if sample.name in _METRICS]
    gpus += sorted({sample.labels["gpu_uuid"] for sample in found if "gpu_uuid" in sample.labels} - set(gpus))
    reading = {}
    for sample in found:
        column, factor = _METRICS[sample.name]
        gpu = gpus.index(sample.labels["gpu_uuid"]) if "gpu_uuid" in sample.labels else 0
        if math.isfinite(sample.value):
            reading[column.format(gpu)] = sample.value * factor
    return reading


class Sampler:
    """Reads the metrics in a thread while its `with` block runs. A port that does not answer gives no samples."""

    def __init__(self, model: Model, metrics_url: str | None = None) -> None:
        self._asked = metrics_url is not None
        if metrics_url is None:
            manager = manager_of(model)
            server = manager.server if manager else None
            metrics_url = server.metrics_url if server else None
        elif not isinstance(metrics_url, str) or metrics_url.startswith("grpc"):
            raise InputError("metrics_url= is that of Triton's metrics, such as http://host:8002/metrics.")
        self._address = Address.parse(metrics_url) if metrics_url else None
        self._readings: list[dict[str, float]] = []
        self._running = threading.Lock()  # held until the block ends
        self._sampling = threading.Lock()  # and until the thread has

    @property
    def samples(self) -> Samples:
        readings = list(self._readings)
        columns = dict.fromkeys(column for reading in readings for column in reading)
        return {column: [reading.get(column) for reading in readings] for column in columns}

    def add_to(self, run: AnyRun) -> AnyRun:
        run.facts |= {"resources": self.samples, "metrics_asked": self._asked}
        return run

    def __enter__(self) -> Sampler:
        if self._address is not None:
            self._running.acquire()
            self._sampling.acquire()
            # An interrupt inside threading.Thread.start can leave one of its locks in a broken state.
            _thread.start_new_thread(self._sample, (self._address, time.perf_counter()))
        return self

    def __exit__(self, *_: object) -> None:
        if self._running.locked():
            self._running.release()
            self._sampling.acquire(timeout=_SECONDS)

    def _sample(self, address: Address, origin: float) -> None:
        kind = http.client.HTTPSConnection if address.tls else http.client.HTTPConnection
        gpus: list[str] = []
        last = None
        connection = kind(address.host, address.port, timeout=_ANSWER_SECONDS)
        with contextlib.ExitStack() as ending:
            ending.callback(self._sampling.release)
            ending.callback(connection.close)
            while True:
                elapsed = time.perf_counter() - origin
                try:
                    connection.request("GET", address.base or "/metrics", headers=dict(address.headers))
                    reading = parse(connection.getresponse().read(_MOST_BYTES).decode(errors="replace"), gpus)
                except (OSError, ValueError, http.client.HTTPException):
                    connection.close()
                else:
                    # Triton renews its figures on a clock of its own. One that has not changed may predate the run.
                    if last is not None and reading and reading != last:
                        self._readings.append({"time_s": elapsed, **reading})
                    last = reading
                if self._running.acquire(timeout=max(_SECONDS, elapsed / 200)):
                    return


def summary(run: Measurements) -> dict[str, float]:
    """Means, but the peaks of memory. The GPUs' use is the busiest one's, and their memory and power are sums."""
    samples: Samples = run.facts.get("resources", {})

    def of(ending: str, peak: bool = False) -> list[float]:
        start = "gpu" if ending.startswith("_") else ending
        columns = [values for name, values in samples.items() if name.startswith(start) and name.endswith(ending)]
        known = [np.array([value for value in values if value is not None]) for values in columns]
        return [float(values.max() if peak else values.mean()) for values in known] or [math.nan]

    watts = sum(of("_watts"))
    return {
        "cpu_percent": max(of("cpu_percent")),
        "memory_gb": max(of("memory_gb", peak=True)),
        "gpu_percent": max(of("_percent")),
        "gpu_memory_gb": sum(of("_memory_gb", peak=True)),
        "gpu_watts": watts,
        "rows_per_joule": run.throughput / watts if watts else math.nan,
    }


def sentences(run: Measurements) -> Iterator[str]:
    samples: Samples = run.facts.get("resources", {})
    figures = summary(run)
    if run.facts.get("metrics_asked") and not samples:
        yield "There are no resource figures: the metrics did not answer, or were not renewed during the run."
    if math.isnan(figures["gpu_percent"]):
        return
    if figures["gpu_percent"] < _IDLE_PERCENT and len(samples["time_s"]) > 2:
        yield (
            f"The GPU sits idle {100 - figures['gpu_percent']:.0f}% of the time. If the model's instances are on it, "
            "more requests in flight or larger batches would use it better."
        )
    if not math.isnan(figures["rows_per_joule"]):
        watts, rows = number(figures["gpu_watts"]), number(figures["rows_per_joule"])
        yield f"The server's GPUs drew {watts} W, which is {rows} rows a joule."
