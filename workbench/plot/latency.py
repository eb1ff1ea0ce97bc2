"""Plots of latency and throughput. The first three take a `Run`, or latencies in milliseconds."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._helpers.display import number
from .canvas import BLUE, GREEN, GREY, ORANGE, PALETTE, RED, axes, plain


def _latencies(source: Any, ax: Any) -> np.ndarray:
    values = np.asarray(getattr(source, "latencies", source), float).ravel()
    if not values.size:
        ax.text(0.5, 0.5, "no request succeeded", ha="center", transform=ax.transAxes)
    return values


def _log(ax: Any, axis: str) -> None:
    from matplotlib import ticker

    ax.set(**{f"{axis}scale": "log"})
    scale = getattr(ax, f"{axis}axis")
    low, high = scale.get_view_interval()
    scale.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    scale.set_major_formatter("{x:g}")
    scale.set_minor_formatter(ticker.NullFormatter())


def histogram(latencies: Any, *, ax: Any = None) -> Any:
    """How many requests took how long; on a log axis if the tail is long."""
    ax = axes(ax, title="Distribution", x="latency (ms)", y="requests")
    if (values := _latencies(latencies, ax)).size:
        wide = values.max() > 6 * np.median(values) and values.min() > 0
        ax.hist(values, np.geomspace(values.min(), values.max(), 50) if wide else 40, color=BLUE)
        if wide:
            _log(ax, "x")
        for percent, colour in ((50, GREEN), (99, ORANGE)):
            value = np.percentile(values, percent)
            ax.axvline(value, color=colour, linestyle="--", label=f"p{percent}: {number(value)} ms")
        ax.legend(edgecolor="none", framealpha=1)
    return ax


def percentiles(latencies: Any, *, ax: Any = None) -> Any:
    """Latency by percentile, with the tail stretched. A dict draws one line for each entry."""
    ax = axes(ax, title="Percentiles", x="percentile", y="latency (ms)")
    named, deepest = latencies if isinstance(latencies, Mapping) else {"": latencies}, 1.0
    for (name, source), colour in zip(named.items(), itertools.cycle(PALETTE)):
        if (values := _latencies(source, ax)).size:
            depth = np.linspace(0, np.log10(max(values.size, 2)), 200)  # 1 is p90, 2 is p99
            line, sound = np.quantile(values, 1 - 10**-depth), depth <= max(depth[-1] - 1, 0)
            ax.plot(depth[sound], line[sound], color=colour, linewidth=2, label=plain(name))
            ax.plot(depth, line, color=colour, linestyle=":")  # too few samples lie beyond this part
            deepest = max(deepest, depth[-1])
    ticks = {0: "0", np.log10(2): "50", 1: "90", 2: "99", 3: "99.9", 4: "99.99", 5: "99.999"}
    ax.set_xticks([at for at in ticks if at <= deepest], [text for at, text in ticks.items() if at <= deepest])
    if isinstance(latencies, Mapping):
        _log(ax, "y")
        ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    else:
        ax.set_ylim(bottom=0)
    return ax


def timeline(latencies: Any, times: Any = None, *, ax: Any = None) -> Any:
    """Each request's latency at its start time in seconds, with failures in red."""
    columns = getattr(latencies, "columns", None)
    values = np.asarray(columns["latency_ms"] if columns else latencies, float)
    times = columns["start_s"] if columns else times
    ax = axes(ax, title="Timeline", x="request" if times is None else "time (s)", y="latency (ms)")
    times = np.arange(len(values)) if times is None else np.asarray(times)
    failed = columns["error"] > 0 if columns else np.zeros(len(values), bool)
    for chosen, style in (
        (~failed, {"color": BLUE, "s": 5, "linewidths": 0}),
        (failed, {"color": RED, "marker": "x", "label": "failed"}),
    ):
        index = np.flatnonzero(chosen)
        if len(index) > 20_000:  # thin out the crowd, and keep the slowest
            index = np.union1d(index[:: len(index) // 10_000], index[np.argpartition(values[index], -2000)[-2000:]])
        if len(index):
            ax.scatter(times[index], values[index], alpha=0.5, rasterized=True, **style)
    if failed.any():
        ax.legend(frameon=False)
    ax.set_ylim(bottom=0)
    return ax


def curve(
    throughput: Sequence[float],
    latencies: Mapping[str, Sequence[float]],
    levels: Sequence[str],
    *,
    knee: int | None = None,
    flagged: Sequence[bool] = (),
    ax: Any = None,
) -> Any:
    """Latency against throughput, with each point named by its level of load."""
    ax = axes(ax, title="Latency against throughput", x="throughput (rows/s)", y="latency (ms)")
    for (name, values), colour in zip(latencies.items(), PALETTE, strict=False):
        ax.plot(throughput, values, "o-", color=colour, label=name)
    points = np.column_stack([throughput, next(iter(latencies.values()))])
    for level, point in zip(levels, points, strict=True):
        ax.annotate(plain(level), point, xytext=(7, -11), textcoords="offset points", fontsize=9)
    if knee is not None:
        ax.scatter(*points[knee], s=220, facecolors="none", edgecolors=GREEN, linewidths=2, label="knee")
    if any(flagged):
        ax.scatter(*points[list(flagged)].T, s=90, marker="x", color=RED, zorder=3, label="flagged")
    known = [value for values in latencies.values() for value in values if value > 0]
    if known and max(known) > 30 * min(known):
        _log(ax, "y")
    else:
        ax.set_ylim(bottom=0)
    ax.set_xlim(0, 1.1 * max(throughput) or 1)
    ax.legend(frameon=False)
    return ax


def breakdown(levels: Sequence[str], parts: Mapping[str, Any], label: str = "", *, ax: Any = None) -> Any:
    """A request's mean time at each level, stacked by where it is spent."""
    ax = axes(ax, title="Where the time goes", x=label, y="mean time per request (ms)")
    bottom = np.zeros(len(levels))
    for (name, values), colour in zip(parts.items(), itertools.cycle((GREY, ORANGE, "#56b4e9", BLUE, GREEN))):
        ax.bar(range(len(levels)), values, bottom=bottom, color=colour, label=plain(name))
        bottom = bottom + values
    ax.set_xticks(range(len(levels)), list(map(plain, levels)))
    ax.set_ylim(0, 1.05 * np.nanmax(bottom, initial=1e-3))
    ax.legend(frameon=False, reverse=True)
    return ax


def trials(
    throughput: Sequence[float], p99: Sequence[float], limit: float, marks: Mapping[str, int | None], *, ax: Any = None
) -> Any:
    """The configs of a tuning run against the latency limit. `marks` names some of them."""
    ax = axes(ax, title="Configs tried", x="throughput (rows/s)", y="p99 latency (ms)")
    ax.scatter(throughput, p99, color=[BLUE if value <= limit else GREY for value in p99], label="trial")
    ax.axhline(limit, color=RED, linestyle="--", label=f"limit: {limit:g} ms")
    for (name, index), colour, size in zip(marks.items(), (ORANGE, GREEN), (160, 280), strict=False):
        if index is not None:
            ax.scatter(
                throughput[index], p99[index], s=size, facecolors="none", edgecolors=colour, linewidths=2, label=name
            )
    ax.set(xlim=(0, 1.1 * max(throughput, default=1)), ylim=(0, 1.15 * max([limit, *p99])))
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax
