"""A figure for each pair of levels, as a heat map."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from .._helpers.display import number
from .canvas import GREEN, axes, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def heat_map(
    values: np.ndarray,
    ticks: Mapping[str, Sequence[str]],
    title: str,
    framed: Sequence[tuple[int, ...]],
    crossed: Sequence[tuple[int, ...]],
    ax: Axes,
) -> None:
    """`ticks` has the levels of the rows, then of the columns. `crossed` cells have their figure in brackets."""
    from matplotlib.patches import Rectangle

    (down, rows), (across, columns) = ticks.items()
    axes(ax, title=title, x=across.replace("_", " "), y=down.replace("_", " "))
    # Levels tend to double, so the shades are logarithmic. Figures that hardly differ get shades that hardly do.
    logs = np.log(np.where(values > 0, values, np.nan))
    known = logs[~np.isnan(logs)]
    shades = (logs - known.min()) / max(np.ptp(known), np.log(2)) if known.size else logs
    ax.imshow(shades, cmap="Oranges" if title.endswith("ms") else "Blues", vmin=-0.1, vmax=1.1, aspect="auto")
    for (row, column), value in np.ndenumerate(values):
        text = f"({number(value)})" if (row, column) in crossed else number(value)
        colour = "white" if shades[row, column] > 0.6 else "black"
        ax.text(column, row, text, ha="center", va="center", color=colour, fontsize=10 if len(columns) < 6 else 7)
    for row, column in framed:
        ax.add_patch(Rectangle((column - 0.47, row - 0.47), 0.94, 0.94, fill=False, edgecolor=GREEN, linewidth=2.5))
    ax.set_xticks(range(len(columns)), [plain(each, 24) for each in columns])
    ax.set_yticks(range(len(rows)), [plain(each, 24) for each in rows])
    ax.spines[:].set_visible(False)
