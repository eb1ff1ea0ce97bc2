"""Finding the one written mark in a photograph, whatever the paper and the light."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageFilter

_SMALLEST, _LARGEST = 256, 1024  # the long side at which a picture is searched, in pixels
_CELLS = 128  # along that side, in the grid on which strokes are joined
_FAINTEST = 10  # grey levels between ink and paper, at the least
# Shares of the strongest ink that count as a stroke. A higher one drops a page's ruling, but may break a faint stroke.
_THRESHOLDS = (0.35, 0.5, 0.65)


@dataclass
class Mark:
    ink: np.ndarray  # from 0 to 1, cut to the mark
    contrast: float  # grey levels by which it is darker than what it lies on
    alone: bool  # whether the picture has no other mark of its weight


@dataclass
class _Patch:
    """Cells with ink that touch each other."""

    cells: np.ndarray  # a row and a column for each
    weight: float
    at_edge: bool

    @property
    def is_doubtful(self) -> bool:
        """What runs off the picture, or lies flat, is more often a shadow, a ruled line or the edge of the page."""
        height, width = np.ptp(self.cells, axis=0) + 1
        return self.at_edge or width > 4 * height


def find(picture: Image.Image) -> Mark | None:
    """The main mark of a grey picture: dark on light, or light on dark if that stands out far more."""
    scale = np.clip(max(picture.size), _SMALLEST, _LARGEST) / max(picture.size)
    size = (max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
    resized = picture.resize(size, Image.Resampling.BILINEAR, reducing_gap=2).convert("L")
    grey = np.asarray(resized.filter(ImageFilter.GaussianBlur(0.8)))
    dark = _dark_mark(grey)
    light = _dark_mark(255 - grey)
    if light is not None and light.contrast > max(2 * dark.contrast if dark else 0, _FAINTEST):
        return light
    return dark


def _dark_mark(grey: np.ndarray) -> Mark | None:
    paper = _paper(grey).astype(np.float32)
    depth = paper - grey
    depth -= np.median(depth[::4, ::4])  # the paper is estimated from the brightest of its grain
    if depth.max() < _FAINTEST:
        return None
    # Ink takes a share of the light, so it is fainter in a shadow. The constant keeps down the noise of dark areas.
    ink = depth / (paper + 64)

    step = max(grey.shape) // _CELLS
    padded = np.pad(ink, [(0, -side % step) for side in ink.shape])
    grid = np.maximum.reduce([padded[row::step, column::step] for row in range(step) for column in range(step)])
    strongest = float(np.sort(grid, axis=None)[-min(6, grid.size)])  # a speck may be darker than the ink
    if strongest <= 0:
        return None
    for share in _THRESHOLDS:
        patches = _patches(grid, share * strongest)
        if not patches[0].is_doubtful:
            break
    else:
        share = _THRESHOLDS[0]
        patches = _patches(grid, share * strongest)
    cells, others = _gather(patches)

    chosen = np.zeros(grid.shape, bool)
    chosen[cells[:, 0], cells[:, 1]] = True
    inside = chosen.repeat(step, axis=0).repeat(step, axis=1)[: ink.shape[0], : ink.shape[1]]
    stroke = inside & (ink >= share * strongest)
    grain = float(np.median(abs(depth[::4, ::4])))
    if np.median(depth[stroke]) < max(6 * grain, _FAINTEST):
        return None
    rows, columns = np.nonzero(stroke)
    box = np.s_[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    stretched = np.where(stroke[box], ink[box] / np.median(ink[stroke]), 0).clip(0, 1)
    contrast = _ground(grey, box) - np.median(grey[stroke])
    alone = all(other.is_doubtful or other.weight < patches[0].weight / 3 for other in others)
    return Mark(stretched, float(contrast), alone)


def _paper(grey: np.ndarray) -> np.ndarray:
    """The picture without anything dark and narrow. Shadows and the table stay, and keep their sharp edges."""
    reach = max(grey.shape) // 8
    extended = np.pad(grey, 2 * reach, mode="edge")
    return 255 - local_maximum(255 - local_maximum(extended, reach), reach)


def local_maximum(values: np.ndarray, reach: int) -> np.ndarray:
    """The maximum within `reach` pixels, for all but a border of that width. Pillow's filter takes far longer."""
    for _ in range(2):
        covered = 1
        while covered < 2 * reach + 1:
            shift = min(covered, 2 * reach + 1 - covered)
            values = np.maximum(values[shift:], values[:-shift])
            covered += shift
        values = values.T
    return values


def _patches(grid: np.ndarray, threshold: float) -> list[_Patch]:
    """The patches of ink, the likeliest first."""
    remaining = {(row, column) for row, column in np.argwhere(grid >= threshold).tolist()}
    patches = []
    while remaining:
        found = [remaining.pop()]
        for row, column in found:  # the list grows as it is walked
            touching = remaining & {(row + down, column + right) for down in (-1, 0, 1) for right in (-1, 0, 1)}
            remaining -= touching
            found += touching
        cells = np.array(found)
        at_edge = bool(cells.min() == 0 or (cells.max(axis=0) + 1 == grid.shape).any())
        weight = float(np.square(grid[cells[:, 0], cells[:, 1]]).sum())
        patches.append(_Patch(cells, weight, at_edge))
    return sorted(patches, key=lambda patch: patch.weight / (20 if patch.is_doubtful else 1), reverse=True)


def _gather(patches: list[_Patch]) -> tuple[np.ndarray, list[_Patch]]:
    """The cells of the first patch and of the strokes near it, such as the bar of a 5. Also the other patches."""
    main = patches[0]
    cells = main.cells
    others = [patch for patch in patches[1:] if patch.weight > main.weight / 30 and (main.at_edge or not patch.at_edge)]
    while True:
        first, last = cells.min(axis=0), cells.max(axis=0)
        reach = 0.3 * (last - first).max() + 1
        gaps = [np.maximum(first - patch.cells, patch.cells - last).max(axis=1).min() for patch in others]
        if not gaps or min(gaps) > reach:
            return cells, others
        cells = np.concatenate([cells, others.pop(int(np.argmin(gaps))).cells])


def _ground(grey: np.ndarray, box: tuple[slice, slice]) -> float:
    """A cautious grey level for what a mark lies on: most of its area, and nearly all around it, is as light."""
    rows, columns = box
    margin = max(rows.stop - rows.start, columns.stop - columns.start) // 8 + 2
    area = grey[
        max(rows.start - margin, 0) : rows.stop + margin, max(columns.start - margin, 0) : columns.stop + margin
    ]
    frame = np.concatenate([area[0], area[-1], area[:, 0], area[:, -1]])
    return float(min(np.percentile(frame, 15), np.percentile(area, 40)))
