"""Limits on the p99 of a request, of its first reply and of the gaps between replies."""

from __future__ import annotations

from ..errors import InputError, positive
from . import stats
from .run import Run

GAPS = "between_replies_p99"
NAMES = {"p99": "p99", "first_reply_p99": "first reply's p99", GAPS: "p99 between replies"}
FEWEST_STREAMS = 20  # whose gaps can show that a limit is kept


class Limits:
    """`ms` has each limit that was given, by the name of its metric."""

    def __init__(self, streams: bool, **limits_ms: float | None) -> None:
        positive(False, **limits_ms)
        self.ms = {name.removesuffix("_ms"): float(ms) for name, ms in limits_ms.items() if ms is not None}
        for_streams = [metric for metric in self.ms if metric != "p99"]
        if for_streams and not streams:
            raise InputError(f"{for_streams[0]}_ms= is for a model that streams, and this one does not. Use p99_ms=.")

    def __str__(self) -> str:
        return " and ".join(f"the {NAMES[metric]} within {ms:g} ms" for metric, ms in self.ms.items())

    def exceeded(self, run: Run) -> list[str]:
        """The metrics that a run measured above their limits, on however few requests."""
        return [metric for metric, ms in self.ms.items() if run.value(metric) > ms]

    def kept(self, run: Run) -> bool | None:
        """Whether a run kept every limit, or None if it has too few requests to tell."""
        if run.errors or run.overloaded:
            return False
        verdicts = [within(run, metric, ms) for metric, ms in self.ms.items()]
        if False in verdicts:
            return False
        return None if None in verdicts else True


def within(run: Run, metric: str, limit_ms: float) -> bool | None:
    """Whether the true p99 is within the limit, or None if the run is too short to tell."""
    if metric != GAPS:
        return stats.p99_within(run.samples(metric), limit_ms)
    if len(run.latencies) >= stats.FAIR_SAMPLE:  # the gaps of one stream are alike, so it is the streams that count
        return run.value(metric) <= limit_ms
    if len(run.latencies) < FEWEST_STREAMS:
        return None
    low, high = run.interval(metric)
    if low > limit_ms:
        return False
    return True if high <= limit_ms and not run.too_few_rows else None
