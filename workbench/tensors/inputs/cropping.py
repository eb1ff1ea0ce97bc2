"""The `crop=` option: which part of a picture is kept."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from ...errors import InputError

Size = tuple[int, int]  # width and height


@dataclass
class Box:
    """Pixels of the upright picture. The right and bottom ones are not included."""

    edges: tuple[int, int, int, int]  # left, top, right, bottom

    def __str__(self) -> str:
        return f"cropped to the box {self.edges}"

    def check(self, picture: Size) -> None:
        if self.edges[2] > picture[0] or self.edges[3] > picture[1]:
            raise InputError(
                f"crop={self.edges} reaches outside the picture, which is {picture[0]} wide and {picture[1]} high "
                "when upright. The box is (left, top, right, bottom)."
            )


@dataclass
class Centre:
    """The middle of a picture, after it has been resized to cover the input's size divided by `share`."""

    share: float

    def __str__(self) -> str:
        return "cropped to their centre" + ("" if self.share == 1 else f" ({self.share:.4g} of what would fit)")

    def region(self, picture: Size, wanted: Size) -> tuple[float, float, float, float]:
        """What resizing and then cropping would keep, in the picture's own pixels. It rounds as torchvision does."""
        width, height = picture
        least_width, least_height = (round(side / self.share) for side in wanted)
        if width * least_height <= height * least_width:
            resized = (least_width, height * least_width // width)
        else:
            resized = (width * least_height // height, least_height)
        left = round((resized[0] - wanted[0]) / 2)
        top = round((resized[1] - wanted[1]) / 2)
        return (
            left * width / resized[0],
            top * height / resized[1],
            (left + wanted[0]) * width / resized[0],
            (top + wanted[1]) * height / resized[1],
        )


def parse(crop: object) -> Box | Centre | None:
    if crop is None or crop is False:
        return None
    if isinstance(crop, Real) and 0 < float(crop) <= 1:  # True is 1
        return Centre(float(crop))
    edges = crop.tolist() if isinstance(crop, np.ndarray) else crop
    if isinstance(edges, list | tuple) and len(edges) == 4 and all(isinstance(edge, Integral) for edge in edges):
        left, top, right, bottom = map(int, edges)
        if 0 <= left < right and 0 <= top < bottom:
            return Box((left, top, right, bottom))
    raise InputError(
        "crop= takes True for the centre, the share of it to keep (224 / 256 resizes to 256 and keeps 224), or a box "
        f"of whole pixels (left, top, right, bottom), got {crop!r:.60}."
    )
