"""Arrays, image files and their bytes, as pixels to draw."""

from __future__ import annotations

import io
import os
from typing import TYPE_CHECKING, TypeGuard

import numpy as np

from .. import tensors
from .._helpers import files
from ..errors import FormatError, InputError
from .data import as_floats

if TYPE_CHECKING:
    from PIL import Image

_CHANNELS = (1, 3, 4)
_LARGEST_SIDE = 512  # in pixels; a cell of the grid is smaller


def as_list(pictures: object) -> object:
    """One image that plainly is no batch, in a list; anything else as it is."""
    shape: tuple[int, ...] = getattr(pictures, "shape", ())
    is_one_array = len(shape) == 3 and shape[2] in _CHANNELS and min(shape[:2]) > max(_CHANNELS)
    return [pictures] if is_one_array or _is_pillow(pictures) else pictures


def _is_pillow(value: object) -> TypeGuard[Image.Image]:
    return hasattr(value, "getbands")


def pixels(picture: object, row: int) -> np.ndarray:
    """Height by width, or by 3 or 4 channels too, with values from 0 to 1."""
    if isinstance(picture, np.ndarray) and picture.size == 1 and picture.dtype.kind in "OSU":
        picture = picture.item()  # a row of a BYTES input
    if isinstance(picture, str | bytes | os.PathLike):
        array = _open(picture, row)
    elif _is_pillow(picture):
        array = _from_pillow(picture)
    else:
        array = _channels_last(tensors.as_array(picture))

    values = as_floats(array, f"images, row {row}")
    colours = values[..., :3] if values.ndim == 3 else values
    finite = colours[np.isfinite(colours)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    if low == high:  # one shade has no range of its own to stretch
        low, high = 0, 255 if high > 1 else 1
    colours[...] = (colours - low) / (high - low)
    if values.ndim == 3 and values.shape[2] == 4 and values[..., 3].max() > 1:
        values[..., 3] /= 255
    return values.clip(0, 1)


def _channels_last(given: np.ndarray) -> np.ndarray:
    array = given
    while array.ndim > 3 and array.shape[0] == 1:
        array = array[0]
    if array.ndim == 3 and array.shape[0] in _CHANNELS:
        first, last = array.shape[0], array.shape[2]
        if last not in _CHANNELS or first <= last:  # if both could be channels, the smaller is
            array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        return array[..., 0]
    if array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS):
        return array
    raise InputError(
        "expected images with a height, a width and perhaps 1, 3 or 4 channels, first or last, "
        f"got rows of the shape {list(given.shape)}. Axis 0 counts images: put a single one in a list."
    )


def _open(source: str | bytes | os.PathLike[str], row: int) -> np.ndarray:
    from PIL import Image, ImageOps

    file = io.BytesIO(source) if isinstance(source, bytes) else files.local_path(source)
    try:
        with Image.open(file) as image:
            return _from_pillow(ImageOps.exif_transpose(image))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise FormatError(
            f"images, row {row}: {source!r:.80} cannot be read as an image ({type(error).__name__}). "
            "Pass arrays, image files or their bytes; read a folder with read_inputs()."
        ) from None


def _from_pillow(image: Image.Image) -> np.ndarray:
    if image.mode[0] in "IF":  # deeper than 8 bits, which converting would clip
        return np.asarray(image)
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    return np.asarray(image)
