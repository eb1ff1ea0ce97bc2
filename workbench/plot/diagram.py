"""A diagram of an ensemble."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..errors import names_misspelt_options
from .canvas import BLUE, GREY, axes, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.text import Text

Step = tuple[str, Sequence[str], Sequence[str]]  # its name, and the tensors that it takes and gives
Edges = dict[tuple[int, int], list[str]]  # the tensors that pass from one box to another, by the boxes' indexes
_NAME_LENGTH = 24


@names_misspelt_options
def pipeline(
    inputs: Sequence[str], steps: Sequence[Step], outputs: Sequence[str], *, title: str = "", ax: Axes | None = None
) -> Axes:
    """Steps from left to right, with the tensors that pass between them.

    Args:
        inputs: The names of the tensors that go in.
        steps: For each step, its name, the tensors that it takes and the tensors that it gives.
        outputs: The names of the tensors that come out.
        title: The title. Default: none.
        ax: The Axes to draw on. Default: those of a new figure.
    """
    nodes: list[Step] = [(name, [], [name]) for name in inputs]
    nodes += steps
    nodes += [(name, [name], []) for name in outputs]
    step_indexes = range(len(inputs), len(inputs) + len(steps))
    edges = _edges(nodes)
    columns = _columns(len(nodes), edges)
    tallest = max(columns.count(column) for column in columns)

    ax = axes(ax, (2.5 * (max(columns) + 1), 1.7 + 0.9 * tallest), title)
    boxes = []
    for index, (name, _, _) in enumerate(nodes):
        column = columns[index]
        top = (columns.count(column) - 1) / 2
        above = columns[:index].count(column)
        boxes.append(_box(ax, column, top - above, name, is_step=index in step_indexes))
    for (start, end), tensors in edges.items():
        between_steps = start in step_indexes and end in step_indexes
        _arrow(ax, boxes[start], boxes[end], tensors if between_steps else [])
    ax.set(xlim=(-0.4, max(columns) + 0.4), ylim=(-tallest / 2 - 0.6, tallest / 2 + 0.2))
    ax.set_axis_off()
    return ax


def _edges(nodes: Sequence[Step]) -> Edges:
    sources = {}
    for index, (_, _, gives) in enumerate(nodes):
        sources.update(dict.fromkeys(gives, index))
    edges: Edges = {}
    for index, (_, takes, _) in enumerate(nodes):
        for tensor in takes:
            if tensor in sources:
                edges.setdefault((sources[tensor], index), []).append(tensor)
    return edges


def _columns(count: int, edges: Edges) -> list[int]:
    """Each box stands to the right of all that feed it. The limit of `count` ends a cycle."""
    columns = [0] * count
    for _ in range(count):
        for start, end in edges:
            columns[end] = max(columns[end], min(columns[start] + 1, count))
    return columns


def _box(ax: Axes, x: float, y: float, name: str, is_step: bool) -> Text:
    style = {"boxstyle": "round,pad=0.6", "facecolor": BLUE if is_step else "#eeeeee", "edgecolor": "none"}
    colour = "white" if is_step else "black"
    return ax.text(x, y, plain(name, _NAME_LENGTH), ha="center", va="center", color=colour, bbox=style)


def _arrow(ax: Axes, start: Text, end: Text, tensors: Sequence[str]) -> None:
    """An arrow that skips a column bends below it, and has its tensors' names underneath."""
    x0, y0 = start.get_position()
    x1, y1 = end.get_position()
    skips = x1 - x0 > 1
    bend = 0.6 / (x1 - x0) if skips else 0
    style = {
        "arrowstyle": "-|>",
        "color": GREY,
        "patchA": start.get_bbox_patch(),
        "patchB": end.get_bbox_patch(),
        "connectionstyle": f"arc3,rad={bend}",
    }
    ax.annotate("", (x1, y1), (x0, y0), arrowprops=style)
    if tensors:
        ax.annotate(
            "\n".join(plain(name, _NAME_LENGTH) for name in tensors),
            ((x0 + x1) / 2, (y0 + y1) / 2),
            (0, -58) if skips else (0, 6),
            textcoords="offset points",
            ha="center",
            va="top" if skips else "bottom",
            fontsize=9,
        )
