"""Plots of a run of streams."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from .._helpers.display import number
from . import latency
from .canvas import RED, legend_below

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def first_replies(first_ms: np.ndarray, ax: Axes) -> None:
    latency.histogram(first_ms, ax=ax)
    _name(ax, "First reply", xlabel="time to the first reply (ms)", ylabel="streams")


def gaps(gaps_ms: np.ndarray, at_s: np.ndarray, longest: tuple[float, float], axes: Iterable[Axes]) -> None:
    """The percentiles of the gaps, and then each gap at its time. `longest` is the time and length of one to circle."""
    panels = list(axes)
    if panels:
        latency.percentiles(gaps_ms, ax=panels[0])
        _name(panels[0], "Gaps between replies", ylabel="gap (ms)")
    if len(panels) > 1:
        ax = latency.timeline(gaps_ms, at_s, ax=panels[1])
        _name(ax, "Each gap", ylabel="gap (ms)")
        ax.scatter(*longest, s=90, facecolors="none", edgecolors=RED, label=f"longest: {number(longest[1])} ms")
        ax.set_ylim(0, 1.1 * longest[1] or 1)
        legend_below(ax)


def _name(ax: Axes, title: str, **labels: str) -> None:
    ax.set_title(title, loc="left")
    ax.set(**labels)
