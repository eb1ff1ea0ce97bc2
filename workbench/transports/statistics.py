"""Triton's statistics of one model version, as flat counters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

STAGES = {"queue": "queue", "input": "compute_input", "compute": "compute_infer", "output": "compute_output"}


def read_entry(entry: Mapping[str, Any]) -> dict[str, int]:
    """One model version's statistics, flat. Times are sums in nanoseconds. `requests` includes `cache_hits`."""
    stats = entry.get("inference_stats", {})

    def read(key: str, field: str) -> int:
        return int(stats.get(key, {}).get(field, 0))

    return {
        **{stage: read(key, "ns") for stage, key in STAGES.items()},
        "total": read("success", "ns"),
        "requests": read("success", "count"),
        "failed": read("fail", "count"),
        "cache_hits": read("cache_hit", "count"),
        "inferences": int(entry.get("inference_count", 0)),
        "executions": int(entry.get("execution_count", 0)),
    }
