"""What all plots share: their figure, colours and text."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from .._helpers import files
from ..errors import InputError, names_misspelt_options
from .data import as_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BLUE = "#0072b2"
ORANGE = "#e69f00"
GREEN = "#009e73"
PINK = "#cc79a7"
SKY = "#56b4e9"
RED = "#d5381b"
GREY = "#777777"
PALETTE = (BLUE, ORANGE, GREEN, PINK, SKY, RED, GREY)  # told apart with colour blindness too
_LEGEND_LINES = 14  # as many as fit beside the Axes
_DPI = 130


def plain(value: object, limit: int = 60) -> str:
    """Text of at most `limit` characters, which matplotlib will not read as a formula."""
    text = as_text(value)
    if len(text) > limit:
        text = text[: limit - 1] + "…"
    return text.replace("$", r"\$")


def axes(ax: Axes | None, size: tuple[float, float] = (6.4, 3.8), title: str = "", x: str = "", y: str = "") -> Axes:
    """The caller's Axes, or those of a new figure of `size` inches, with a title and the names of the axes."""
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=size, layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_title(plain(title, 90), loc="left")
    ax.set(xlabel=x, ylabel=y)
    return ax


def legend_below(ax: Axes) -> None:
    """One row of short entries under the x axis. Inside the Axes, no place is sure to be free of data."""
    ax.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=3.3, ncols=4)


def legend_beside(ax: Axes, reverse: bool = False, title: str | None = None) -> None:
    """Columns of entries to the right of the Axes."""
    handles, names = ax.get_legend_handles_labels()
    if not handles:
        return
    columns = legend_columns(names)
    legend = ax.legend(
        title=title, frameon=False, loc="upper left", bbox_to_anchor=(1, 1), ncols=columns, reverse=reverse
    )
    for entry in legend.texts:
        entry.set_text(entry.get_text().lstrip())  # see `legend_name`


def legend_columns(names: Iterable[str]) -> int:
    lines = sum(name.count("\n") + 1 for name in names)
    return math.ceil(lines / _LEGEND_LINES)


def legend_name(value: object) -> str:
    """A user's name for a legend entry, in lines short enough to leave room for the data."""
    name = plain(textwrap.fill(as_text(value), 22))
    return f" {name}" if name.startswith("_") else name  # matplotlib would leave out the entry


@names_misspelt_options
def panels(count: int, title: str = "") -> np.ndarray:
    """Axes side by side in one figure, as an array.

    Args:
        count: How many.
        title: The figure's title. Default: none.
    """
    import matplotlib.pyplot as plt

    figure, grid = plt.subplots(1, count, figsize=(6.4 if count == 1 else 12, 3.8), layout="constrained", squeeze=False)
    if title:
        figure.suptitle(plain(title, 120), fontweight="bold")
    return grid[0]


@names_misspelt_options
def save(ax: Axes | Sequence[Axes] | np.ndarray, file: files.StrPath | IO[bytes], overwrite: bool = False) -> None:
    """Write a figure, and close it.

    Args:
        ax: The figure's Axes, or several of them as `panels` gives; or what `entities` gives.
        file: A path, whose ending names the format, such as .png, .svg or .pdf. With no ending, or into an open
            file, a PNG is written.
        overwrite: Whether to replace a file that has other content. Default: False.
    """
    import matplotlib.pyplot as plt

    drawn: Any = np.asarray(ax).flat[0]
    figure = (drawn if hasattr(drawn, "figure") else drawn.plot()).figure
    if hasattr(file, "write"):
        figure.savefig(file, format="png", dpi=_DPI)
    else:
        path = files.local_path(file)
        format = path.suffix.lower().lstrip(".") or "png"
        formats = sorted(figure.canvas.get_supported_filetypes())
        if format not in formats:
            raise InputError(f"{path}: a plot cannot be saved as .{format}. The formats are {', '.join(formats)}.")
        with files.atomic(path, overwrite) as scratch:
            figure.savefig(scratch, format=format, dpi=_DPI)
    plt.close(figure)
