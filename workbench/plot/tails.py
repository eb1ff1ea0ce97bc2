"""Plots of why some requests are slow."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from .._helpers.display import number
from ..errors import InputError, names_misspelt_options
from .canvas import BLUE, ORANGE, PALETTE, axes, legend_below, legend_name, plain
from .latency import Measured

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_DOTS = 20_000
_BINS = 12


@names_misspelt_options
def waterfall(requests: Mapping[str, Mapping[str, float]], *, title: str = "", ax: Axes | None = None) -> Axes:
    """The stages of a few requests, each bar starting where the one before it ended.

    Args:
        requests: By the name of a request, the milliseconds of its stages in order.
        title: The plot's title. Default: none.
        ax: The Axes to draw on. Default: those of a new figure.
    """
    stages = list(dict.fromkeys(stage for request in requests.values() for stage in request))
    if not stages:
        raise InputError('a waterfall needs stages, such as {"typical": {"queue": 1, "compute": 4}}.')
    ax = axes(ax, (7.5, 1.8 + 0.22 * len(stages) * len(requests)), title, x="latency, stage after stage (ms)")
    height = 0.8 / len(requests)
    for index, (name, request) in enumerate(requests.items()):
        lengths = np.array([request.get(stage, 0) for stage in stages], float)
        places = np.arange(len(stages)) - 0.4 + height * (index + 0.5)
        colour = PALETTE[index % len(PALETTE)]
        label = f"{legend_name(name)}: {number(lengths.sum())} ms"
        bars = ax.barh(
            places, lengths, height, left=np.cumsum(lengths) - lengths, color=colour, edgecolor=colour, label=label
        )
        ax.bar_label(bars, [number(round(length, 2) + 0.0) for length in lengths], padding=3, fontsize="small")
    ax.set_yticks(range(len(stages)), [plain(stage, 45) for stage in stages])
    ax.set_ylim(len(stages) - 0.5, -0.5)
    ax.set_xlim(0, 1.1 * max(sum(request.values()) for request in requests.values()) or 1)
    legend_below(ax)
    return ax


@names_misspelt_options
def by_size(run: Measured, *, ax: Axes | None = None) -> Axes:
    """Each successful request's latency against the size of its input, with the median at each size.

    Args:
        run: A `Run`.
        ax: The Axes to draw on. Default: those of a new figure.
    """
    if not isinstance(run, Measured):
        raise InputError(f"by_size takes a run from wb.bench, got {type(run).__name__}.")
    ax = axes(ax, title="Latency by input size", x="input (bytes)", y="latency (ms)")
    ok = run.columns["error"] == 0
    if "input_bytes" not in run.columns or not ok.any():
        note = "the run records no differences in size" if ok.any() else "no request succeeded"
        ax.text(0.5, 0.5, note, ha="center", transform=ax.transAxes)
        return ax
    sizes, latencies = run.columns["input_bytes"][ok], run.columns["latency_ms"][ok]
    stride = len(sizes) // _MOST_DOTS + 1
    shown = (np.arange(len(sizes)) % stride == 0) | (latencies > np.percentile(latencies, 99))
    ax.plot(sizes[shown], latencies[shown], ".", color=BLUE, alpha=0.35, markersize=4, label="a request")
    bins = np.digitize(sizes, np.linspace(sizes.min(), sizes.max(), _BINS + 1)[1:-1])
    medians = [(np.median(sizes[bins == each]), np.median(latencies[bins == each])) for each in np.unique(bins)]
    ax.plot(*zip(*medians, strict=True), "o-", color=ORANGE, label="median")
    ax.set_ylim(bottom=0)
    legend_below(ax)
    return ax
