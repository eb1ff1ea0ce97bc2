"""The pictures of `verify` and `evaluate`."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from .._helpers.display import number
from .canvas import PALETTE, RED, axes, legend_beside, legend_name
from .latency import thinned

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_MARKERS = "os^Dv"


def differences(by_output: Mapping[str, np.ndarray], title: str, ax: Axes | None) -> Axes:
    """Each row's difference as a multiple of what is allowed. A log axis has no 0 or infinity, so they get its ends."""
    ax = axes(ax, (7, 3.8), title, "row", "difference, as a multiple of what is allowed")
    every = np.concatenate([[1.0], *by_output.values()])
    powers = np.log10(every[(every > 0) & np.isfinite(every)])
    low, high = int(np.floor(powers.min())), int(np.ceil(powers.max()))
    step = max((high - low) // 5, 1)
    equal, unlike = low - step, high + step
    styles = zip(itertools.cycle(PALETTE), itertools.cycle(_MARKERS), itertools.cycle((44, 22, 10)))
    for (name, excess), (colour, marker, size) in zip(by_output.items(), styles, strict=False):
        rows = thinned(np.arange(len(excess)), excess)
        heights = np.clip(excess[rows], 10.0**equal, 10.0**unlike)
        area = size if len(rows) <= 200 else size / 3
        ax.scatter(rows, heights, area, color=colour, marker=marker, linewidths=0, label=legend_name(name))
    ax.axhline(1, color=RED, linestyle="--", label="allowed")
    ax.set(yscale="log", ylim=(10 ** (equal - step / 3), 10 ** (unlike + step / 3)))
    ticks = [power for power in range(low, high + 1) if power % step == 0]
    names = ["equal", *(f"{10.0**power:g}" for power in ticks), "unlike"]
    ax.set_yticks([10.0**power for power in (equal, *ticks, unlike)], names)
    ax.minorticks_off()
    ax.locator_params(axis="x", integer=True)
    legend_beside(ax)
    return ax


def trade_off(table: pd.DataFrame, title: str, ax: Axes | None) -> Axes:
    """Each model's accuracy, with its interval, against its median latency."""
    ax = axes(ax, (7, 4), title, "median latency (ms)", "accuracy (%), with its 95% interval")
    styles = zip(itertools.cycle(PALETTE), itertools.cycle(_MARKERS))
    for (name, row), (colour, marker) in zip(table.iterrows(), styles, strict=False):
        accuracy, low, high = (100 * row[column] for column in ("accuracy", "accuracy_low", "accuracy_high"))
        latency = "latency unknown" if np.isnan(row["p50_ms"]) else f"{number(row['p50_ms'])} ms"
        label = f"{legend_name(name)}\n{percent(row['accuracy'])}, {latency}"
        ax.vlines(row["p50_ms"], low, high, color=colour)
        ax.plot(row["p50_ms"], accuracy, marker, color=colour, markersize=9, label=label)
    ax.set_xlim(0, 1.15 * np.nanmax(table["p50_ms"].to_numpy(), initial=1e-3))
    legend_beside(ax)
    return ax


def percent(share: float) -> str:
    """Never rounded up to 100%."""
    return f"{min(share, 0.999) if share < 1 else share:.1%}"
