"""Latency against the rate of requests, beside its limits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from .._helpers.display import number
from .canvas import BLUE, GREEN, GREY, ORANGE, PINK, RED, axes, legend_below, legend_beside

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def against_limits(
    rates: Sequence[float],
    lines: Mapping[str, tuple[Sequence[float], float]],
    held: float,
    peak: float,
    title: str,
    ax: Axes | None,
) -> Axes:
    """`lines` has each metric's milliseconds at the `rates`, and its limit. A rate of 0 is one request at a time."""
    ax = axes(ax, (7.5, 3.8), title, x="requests/s, at random (0: one at a time)", y="latency (ms)")
    for (name, (values, limit)), colour in zip(lines.items(), (BLUE, ORANGE, PINK), strict=False):
        ax.plot(rates, values, "o", color=colour, label=name, clip_on=False)
        ax.axhline(limit, color=colour, linestyle="--", label=f"limit: {limit:g} ms")
    if held > 0:
        ax.axvspan(0, held, color=GREEN, alpha=0.12, linewidth=0, label=f"holds {number(held)}/s")
        ax.axvline(peak, color=GREY, linestyle=":", label=f"peak: {number(peak)}/s")
    highest = max(np.nanmax([*values, limit]) for values, limit in lines.values())
    ax.set(xlim=(0, 1.08 * max([peak, *rates]) or 1), ylim=(0, 1.15 * highest))
    legend_beside(ax)
    return ax


def mark_limit(ax: Axes, limit_ms: float) -> None:
    """Add a limit to a curve of latencies."""
    ax.axhline(limit_ms, color=RED, linestyle="--", label=f"limit: {limit_ms:g} ms")
    ax.set_ylim(top=max(ax.get_ylim()[1], 1.1 * limit_ms))
    legend_below(ax)
