"""What all plots share: their figure, colours and text."""

from __future__ import annotations

from typing import IO, Any

import numpy as np

from .._helpers import files
from ..errors import InputError

BLUE, ORANGE, GREEN, RED, GREY = "#0072b2", "#e69f00", "#009e73", "#d5381b", "#777777"
PALETTE = (BLUE, ORANGE, GREEN, "#cc79a7", "#56b4e9", RED, GREY)  # told apart with colour blindness too
_DPI = 130


def plain(text: Any, limit: int = 60) -> str:
    """Text that matplotlib will not read as a formula."""
    text = text.decode(errors="replace") if isinstance(text, bytes) else str(text)
    return (text if len(text) <= limit else text[: limit - 1] + "…").replace("$", r"\$")


def axes(ax: Any, size: tuple[float, float] = (6.4, 3.8), title: str = "", x: str = "", y: str = "") -> Any:
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=size, layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_title(plain(title, 90), loc="left")
    ax.set(xlabel=x, ylabel=y)
    return ax


def panels(count: int, title: str = "") -> Any:
    """Axes side by side in one figure."""
    import matplotlib.pyplot as plt

    figure, grid = plt.subplots(1, count, figsize=(6.4 if count == 1 else 12, 3.8), layout="constrained", squeeze=False)
    if title:
        figure.suptitle(plain(title, 120), fontweight="bold")
    return grid[0]


def save(ax: Any, file: files.StrPath | IO[bytes], overwrite: bool = False) -> None:
    """Write a figure, and close it.

    Args:
        ax: The figure's Axes, or several of them as `panels` gives.
        file: A path, whose ending names the format, such as .png, .svg or .pdf. With no ending, or into an open
            file, a PNG is written.
        overwrite: Whether to replace a file that has other content. Default: False.
    """
    import matplotlib.pyplot as plt

    figure = np.ravel(ax)[0].figure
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
