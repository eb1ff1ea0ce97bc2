"""Texts beside points, kept clear of the points and of each other. Importing this imports matplotlib."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.transforms import Bbox


class PointLabels(Artist):
    """Places the texts each time the Axes are drawn, since only then are their sizes known.

    A text that finds no room is hidden. Earlier texts choose first.
    """

    def __init__(self, ax: Axes, points: np.ndarray, texts: Sequence[str], font_size: float, gap: float) -> None:
        """`font_size` and the `gap` between a point and its text are in typographic points."""
        super().__init__()
        self._ax = ax
        self._points = points
        self._gap = gap
        self._labels = [
            ax.annotate(text, (x, y), (gap, 0), textcoords="offset points", fontsize=font_size, va="bottom")
            for text, (x, y) in zip(texts, points, strict=True)
        ]
        for label in self._labels:
            label.set_in_layout(False)
        self.set_in_layout(False)
        self.set_zorder(0)  # before the texts
        ax.add_artist(self)

    def draw(self, renderer: RendererBase) -> None:
        scale = float(np.asarray(renderer.points_to_pixels(1.0)))  # pixels in a typographic point
        pixels = self._ax.transData.transform(self._points)
        taken: list[Bbox] = []
        for label, point in zip(self._labels, pixels, strict=True):
            label.set_visible(True)  # a hidden text has no size
            width, height = label.get_window_extent(renderer).size
            around = _boxes_around(point, width, height, self._gap * scale)
            place = next((box for box in around if self._is_free(box.padded(scale), taken, pixels)), None)
            if place is None:
                label.set_visible(False)
            else:
                x, y = (place.p0 - point) / scale
                label.set_position((x, y))
                taken.append(place)

    def _is_free(self, box: Bbox, taken: list[Bbox], points: np.ndarray) -> bool:
        frame = self._ax.bbox
        inside = frame.contains(box.x0, box.y0) and frame.contains(box.x1, box.y1)
        return inside and not box.count_overlaps(taken) and not box.count_contains(points)


def _boxes_around(point: np.ndarray, width: float, height: float, gap: float) -> Iterator[Bbox]:
    """The places for a point's text, in pixels, the best first. All are next to it, so it is plain whose text it is."""
    x, y = point
    left, centre, right = x - gap - width, x - width / 2, x + gap
    below, level, above = y - gap / 2 - height, y - height / 2, y + gap / 2
    corners = [
        (right, below),
        (right, level),
        (centre, below - gap / 2),
        (left, below),
        (right, above),
        (centre, above + gap / 2),
        (left, level),
        (left, above),
    ]
    for x0, y0 in corners:
        yield Bbox.from_bounds(x0, y0, width, height)
