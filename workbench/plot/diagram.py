"""A diagram of an ensemble."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .canvas import BLUE, GREY, axes, plain

Step = tuple[str, Sequence[str], Sequence[str]]  # its name, and the tensors that it takes and gives


def pipeline(
    inputs: Sequence[str], steps: Sequence[Step], outputs: Sequence[str], *, title: str = "", ax: Any = None
) -> Any:
    """Steps from left to right, with the tensors that pass between them."""
    nodes: list[Step] = [*((name, (), (name,)) for name in inputs), *steps, *((name, (name,), ()) for name in outputs)]
    source = {tensor: index for index, (*_, gives) in enumerate(nodes) for tensor in gives}
    edges: dict[tuple[int, int], list[str]] = {}
    for index, (_, takes, _) in enumerate(nodes):
        for tensor in (tensor for tensor in takes if tensor in source):
            edges.setdefault((source[tensor], index), []).append(tensor)
    depth = [0] * len(nodes)
    for _ in nodes:
        for start, end in edges:
            depth[end] = max(depth[end], min(depth[start] + 1, len(nodes)))
    places = [(level, (depth.count(level) - 1) / 2 - depth[:index].count(level)) for index, level in enumerate(depth)]
    tallest = max(map(depth.count, depth))
    ax = axes(ax, (2.5 * (max(depth) + 1), 1.7 + 0.9 * tallest), title)
    is_step = [len(inputs) <= index < len(inputs) + len(steps) for index in range(len(nodes))]
    boxes = []
    for (name, *_), place, step in zip(nodes, places, is_step, strict=True):
        box = {"boxstyle": "round,pad=0.6", "facecolor": BLUE if step else "#eeeeee", "edgecolor": "none"}
        boxes.append(
            ax.text(*place, plain(name, 24), ha="center", va="center", color="white" if step else "black", bbox=box)
        )
    for (start, end), names in edges.items():
        (x0, y0), (x1, y1) = places[start], places[end]
        skips = x1 - x0 > 1
        arrow = {
            "arrowstyle": "-|>",
            "color": GREY,
            "patchA": boxes[start].get_bbox_patch(),
            "patchB": boxes[end].get_bbox_patch(),
        }
        ax.annotate(
            "",
            (x1, y1),
            (x0, y0),
            arrowprops=arrow | {"connectionstyle": f"arc3,rad={0.6 / (x1 - x0) if skips else 0}"},
        )
        if is_step[start] and is_step[end]:
            label, offset = "\n".join(plain(name, 24) for name in names), (0, -58) if skips else (0, 6)
            ax.annotate(
                label,
                ((x0 + x1) / 2, (y0 + y1) / 2),
                offset,
                textcoords="offset points",
                ha="center",
                va="top" if skips else "bottom",
                fontsize=9,
            )
    ax.set(xlim=(-0.4, max(depth) + 0.4), ylim=(-tallest / 2 - 0.6, tallest / 2 + 0.2))
    ax.set_axis_off()
    return ax
