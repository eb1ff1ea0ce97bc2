"""Drawing a mark as MNIST draws its digits: white on black, fitted in 20 pixels of 28, and centred by mass."""

from __future__ import annotations

import numpy as np
from PIL import Image

from .ink import local_maximum

_FILL = 20 / 28
_STROKE = 0.12  # the usual width of a stroke in MNIST, as a share of the digit's long side
_WORKING_SIDE = 120  # pixels


def draw(ink: np.ndarray, width: int, height: int) -> Image.Image:
    """A picture with values from 0 to 255, from ink of 0 to 1 that is cut to the mark."""
    bold = _thickened(_scaled(ink, _WORKING_SIDE / max(ink.shape)))
    small = _scaled(bold, _FILL * min(height / bold.shape[0], width / bold.shape[1]))
    rows, columns = np.indices(small.shape)
    top = np.clip(round(height / 2 - np.average(rows, weights=small)), 0, height - small.shape[0])
    left = np.clip(round(width / 2 - np.average(columns, weights=small)), 0, width - small.shape[1])
    canvas = np.zeros((height, width), np.float32)
    canvas[top : top + small.shape[0], left : left + small.shape[1]] = small / small.max() * 255
    return Image.fromarray(canvas)


def _scaled(ink: np.ndarray, scale: float) -> np.ndarray:
    size = (max(1, round(ink.shape[1] * scale)), max(1, round(ink.shape[0] * scale)))
    return np.asarray(Image.fromarray(ink.astype(np.float32)).resize(size, Image.Resampling.HAMMING))


def _thickened(ink: np.ndarray) -> np.ndarray:
    """A pen's line is far thinner than MNIST's, and would fade away at 20 pixels."""
    ink = ink / ink.max()
    outline = np.hypot(*np.gradient(np.pad(ink, 2))).sum()
    stroke = 2 * ink.sum() / outline
    reach = max(0, round((_STROKE * _WORKING_SIDE - stroke) / 2))
    return local_maximum(np.pad(ink, 2 * reach), reach)
