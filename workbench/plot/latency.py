"""Plots of latency and throughput. The first three take a `Run`, or latencies in milliseconds."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from .._helpers.display import number
from ..errors import names_misspelt_options
from .canvas import BLUE, GREEN, GREY, ORANGE, PALETTE, RED, SKY, axes, legend_below, legend_beside, legend_name, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The percentile axis counts nines: 1 is p90, and 2 is p99.
_PERCENTILE_TICKS = {0: "0", np.log10(2): "50", 1: "90", 2: "99", 3: "99.9", 4: "99.99", 5: "99.999"}
_MOST_DOTS = 20_000


@runtime_checkable
class Measured(Protocol):
    """What the timeline needs of a `Run`."""

    @property
    def columns(self) -> Mapping[str, np.ndarray]: ...


def _latencies(source: object, ax: Axes) -> np.ndarray:
    values = np.asarray(getattr(source, "latencies", source), float).ravel()
    if not values.size:
        ax.text(0.5, 0.5, "no request succeeded", ha="center", transform=ax.transAxes)
    return values


def _use_log_scale(ax: Axes, which: Literal["x", "y"]) -> None:
    from matplotlib import ticker

    ax.set(**{f"{which}scale": "log"})
    axis = ax.xaxis if which == "x" else ax.yaxis
    low, high = axis.get_view_interval()
    axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(ticker.NullFormatter())


@names_misspelt_options
def histogram(latencies: object, *, ax: Axes | None = None) -> Axes:
    """How many requests took how long; on a log axis if the tail is long.

    Args:
        latencies: A `Run`, or latencies in milliseconds.
        ax: The Axes to draw on. Default: those of a new figure.
    """
    ax = axes(ax, title="Distribution", x="latency (ms)", y="requests")
    values = _latencies(latencies, ax)
    if not values.size:
        return ax
    if values.max() > 6 * np.median(values) and values.min() > 0:
        ax.hist(values, np.geomspace(values.min(), values.max(), 50).tolist(), color=BLUE)
        _use_log_scale(ax, "x")
    else:
        ax.hist(values, 40, color=BLUE)
    for percent, colour in ((50, GREEN), (99, ORANGE)):
        value = float(np.percentile(values, percent))
        ax.axvline(value, color=colour, linestyle="--", label=f"p{percent}: {number(value)} ms")
    legend_below(ax)
    return ax


@names_misspelt_options
def percentiles(latencies: object, *, ax: Axes | None = None) -> Axes:
    """Latency by percentile, with the tail stretched. The line is dotted where fewer than ten requests lie beyond.

    Args:
        latencies: A `Run`, or latencies in milliseconds. A dict of those draws one line for each name.
        ax: The Axes to draw on. Default: those of a new figure.
    """
    ax = axes(ax, title="Percentiles", x="percentile", y="latency (ms)")
    named = latencies if isinstance(latencies, Mapping) else {"": latencies}
    most_nines = 1.0
    for (name, source), colour in zip(named.items(), itertools.cycle(PALETTE)):
        values = _latencies(source, ax)
        if not values.size:
            continue
        nines = np.linspace(0, np.log10(max(values.size, 2)), 200)
        line = np.quantile(values, 1 - 10**-nines)
        reliable = nines <= max(nines[-1] - 1, 0)
        ax.plot(nines[reliable], line[reliable], color=colour, linewidth=2, label=legend_name(name))
        ax.plot(nines, line, color=colour, linestyle=":")
        most_nines = max(most_nines, nines[-1])
    ticks = {at: text for at, text in _PERCENTILE_TICKS.items() if at <= most_nines}
    ax.set_xticks(list(ticks), list(ticks.values()))
    if isinstance(latencies, Mapping):
        _use_log_scale(ax, "y")
        legend_beside(ax)
    else:
        ax.set_ylim(bottom=0)
    return ax


@names_misspelt_options
def timeline(latencies: object, times: ArrayLike | None = None, *, ax: Axes | None = None) -> Axes:
    """Each request's latency at its start time, with failures in red.

    Args:
        latencies: A `Run`, or latencies in milliseconds.
        times: When each request started, in seconds. Default: a `Run`'s own, or else the requests' numbers.
        ax: The Axes to draw on. Default: those of a new figure.
    """
    if isinstance(latencies, Measured) and isinstance(latencies.columns, Mapping):  # a DataFrame has columns too
        values = np.asarray(latencies.columns["latency_ms"], float)
        times = latencies.columns["start_s"]
        failed = latencies.columns["error"] > 0
    else:
        values = np.asarray(latencies, float)
        failed = np.zeros(len(values), bool)
    ax = axes(ax, title="Timeline", x="request" if times is None else "time (s)", y="latency (ms)")
    starts = np.arange(len(values)) if times is None else np.asarray(times)
    if not failed.all():
        rows = thinned(np.flatnonzero(~failed), values)
        ax.scatter(starts[rows], values[rows], color=BLUE, s=5, linewidths=0, alpha=0.5, rasterized=True)
    if failed.any():
        rows = thinned(np.flatnonzero(failed), values)
        ax.scatter(starts[rows], values[rows], color=RED, marker="x", label="failed", alpha=0.5, rasterized=True)
        legend_below(ax)
    ax.set_ylim(bottom=0)
    return ax


def thinned(rows: np.ndarray, latencies: np.ndarray) -> np.ndarray:
    """Of too many rows to draw, evenly spaced ones and the slowest."""
    if len(rows) <= _MOST_DOTS:
        return rows
    spaced = rows[:: len(rows) // 10_000]
    slowest = rows[np.argpartition(latencies[rows], -2000)[-2000:]]
    return np.union1d(spaced, slowest)


@names_misspelt_options
def curve(
    throughput: Sequence[float],
    latencies: Mapping[str, Sequence[float]],
    levels: Sequence[str],
    *,
    knee: int | None = None,
    flagged: Sequence[bool] = (),
    ax: Axes | None = None,
) -> Axes:
    """Latency against throughput, with each point named by its level of load.

    Args:
        throughput: Rows a second, at each level.
        latencies: For each line, such as "p50", the milliseconds at each level. The first line carries the marks.
        levels: The name of each level. One that has no room beside its point is left out.
        knee: The index of the level to circle. Default: none.
        flagged: For each level, whether to cross it out as doubtful. Default: none is.
        ax: The Axes to draw on. Default: those of a new figure.
    """
    from .point_labels import PointLabels

    ax = axes(ax, title="Latency against throughput", x="throughput (rows/s)", y="latency (ms)")
    for (name, values), colour in zip(latencies.items(), PALETTE, strict=False):
        ax.plot(throughput, values, "o-", color=colour, label=legend_name(name))
    points = np.column_stack([throughput, next(iter(latencies.values()))])
    PointLabels(ax, points, [plain(level) for level in levels], font_size=9, gap=8)
    if knee is not None:
        _circle(ax, points[knee, 0], points[knee, 1], "knee", GREEN, 220)
    if any(flagged):
        doubtful = points[list(flagged)]
        ax.scatter(doubtful[:, 0], doubtful[:, 1], s=90, marker="x", color=RED, zorder=3, label="flagged")
    known = [value for value in itertools.chain(*latencies.values()) if value > 0]
    ax.set_ymargin(0.12)  # room for the names under the lowest points
    if known and max(known) > 30 * min(known):
        _use_log_scale(ax, "y")
    else:
        ax.set_ylim(bottom=0)
    ax.set_xlim(0, 1.1 * max(throughput) or 1)
    legend_below(ax)
    return ax


def _circle(ax: Axes, x: float, y: float, name: str, colour: str, size: int) -> None:
    ax.scatter(x, y, s=size, facecolors="none", edgecolors=colour, linewidths=2, label=legend_name(name))


@names_misspelt_options
def breakdown(
    levels: Sequence[str], parts: Mapping[str, ArrayLike], label: str = "", *, ax: Axes | None = None
) -> Axes:
    """A request's mean time at each level, stacked by where it is spent.

    Args:
        levels: The name of each level of load.
        parts: For each part of a request, from the bottom up, its milliseconds at each level.
        label: What the levels are of, such as "concurrency". Default: nothing.
        ax: The Axes to draw on. Default: those of a new figure.
    """
    ax = axes(ax, title="Where the time goes", x=label, y="mean time per request (ms)")
    bottom = np.zeros(len(levels))
    for (name, values), colour in zip(parts.items(), itertools.cycle((GREY, ORANGE, SKY, BLUE, GREEN))):
        ax.bar(range(len(levels)), values, bottom=bottom, color=colour, label=legend_name(name))
        bottom = bottom + np.asarray(values, float)
    ax.set_xticks(range(len(levels)), [plain(level) for level in levels], rotation=90 if len(levels) > 10 else 0)
    ax.set_ylim(0, 1.05 * np.nanmax(bottom, initial=1e-3))
    legend_beside(ax, reverse=True)
    return ax


@names_misspelt_options
def trials(
    throughput: Sequence[float],
    p99: Sequence[float],
    limit: float,
    marks: Mapping[str, int | None],
    *,
    ax: Axes | None = None,
) -> Axes:
    """The configs of a tuning run against the latency limit.

    Args:
        throughput: Each trial's rows a second.
        p99: Each trial's 99th percentile of latency, in milliseconds.
        limit: The highest p99 that is allowed, in milliseconds.
        marks: Up to two trials to circle, as `{name: index}`. An index of None is passed over.
        ax: The Axes to draw on. Default: those of a new figure.
    """
    ax = axes(ax, title="Configs tried", x="throughput (rows/s)", y="p99 latency (ms)")
    ax.scatter(throughput, p99, color=[BLUE if value <= limit else GREY for value in p99], label="trial")
    ax.axhline(limit, color=RED, linestyle="--", label=f"limit: {limit:g} ms")
    for (name, index), colour, size in zip(marks.items(), (ORANGE, GREEN), (160, 280), strict=False):
        if index is not None:
            _circle(ax, throughput[index], p99[index], name, colour, size)
    ax.set(xlim=(0, 1.1 * max(throughput, default=1)), ylim=(0, 1.15 * max([limit, *p99])))
    legend_beside(ax)
    return ax
