"""Decoding image files of any mode and depth to values from 0 to 255."""

from __future__ import annotations

import struct
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import FormatError, InputError, WorkbenchError
from .cropping import Box, Centre
from .target import listed

if TYPE_CHECKING:
    from PIL.Image import Image

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# The further frames of these are a camera's previews and depth maps, or the layers of the first.
_ONE_PICTURE = ("MPO", "PSD")
_TIFF_SUBFILE_TYPE, _TIFF_BITS, _TIFF_PHOTOMETRIC = 254, 258, 262
# Pillow's decoders raise all of these on damaged files.
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, TypeError, LookupError, RuntimeError, struct.error)


class Decoder:
    """Decodes files to one size and number of channels, and keeps what the user should be told about them."""

    def __init__(
        self, channels: int, height: int, width: int, background: Any, crop: Box | Centre | None, digit: bool
    ) -> None:
        import PIL.Image

        self.channels = channels
        self.height = height
        self.width = width
        self.background = background
        self.crop = crop
        self.digit = digit
        self._remarks: dict[str, dict[str, None]] = {}  # the files that each remark applies to
        if background is not None:
            try:
                opaque = PIL.Image.new("RGB", (1, 1), background).getpixel((0, 0))
            except (ValueError, TypeError):
                raise InputError(
                    f'background= takes a colour, such as "white" or (255, 255, 255), got {background!r}.'
                ) from None
            # Pillow would take a lone number for an amount of red.
            self.background = (background,) * 3 if isinstance(background, int) else opaque

    def notes(self) -> list[str]:
        return [f"{remark}: {listed(list(names), 5)}." for remark, names in self._remarks.items()]

    def _remark(self, name: str, remark: str) -> None:
        self._remarks.setdefault(remark, {})[name] = None

    def pages(self, file: Path, name: str) -> list[np.ndarray]:
        """Each page or frame, upright, as height by width by channels."""
        import PIL.Image

        too_large = (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning)
        try:
            with (
                warnings.catch_warnings(action="error", category=PIL.Image.DecompressionBombWarning),
                PIL.Image.open(file) as opened,
            ):
                pages = [self._pixels(page, file, name) for page in self._frames(opened, name)]
        except WorkbenchError as error:
            raise error if str(file) in str(error) else error.about(str(file)) from None
        except (*_DAMAGE, *too_large) as error:
            raise FormatError(f"{file} cannot be read as an image: {error}") from None
        if len(pages) > 1:
            self._remark(name, f"each of {len(pages)} pages or frames is a row")
        return pages

    def _frames(self, opened: Image, name: str) -> Iterator[Image]:
        yield opened
        for index in range(1, getattr(opened, "n_frames", 1)):
            if opened.format in _ONE_PICTURE:
                self._remark(name, "only the main picture is read")
                return
            opened.seek(index)
            if getattr(opened, "tag_v2", {}).get(_TIFF_SUBFILE_TYPE, 0) & 1:
                self._remark(name, "thumbnail pages are not read")
            else:
                yield opened

    def _pixels(self, page: Image, file: Path, name: str) -> np.ndarray:
        from PIL import ImageOps

        # PNG and PGM have no more than 16 bits, though Pillow may hold them in 32.
        is_16_bit = page.mode.startswith("I;16") or (page.mode == "I" and page.format in ("PNG", "PPM"))
        if page.mode in ("I", "F") and not is_16_bit:
            raise FormatError(
                f"{file} holds signed, 32-bit or float values, which have no fixed range from black to white. "
                "Read it with np.asarray(PIL.Image.open(path)), scale it yourself, and pass the array."
            )
        image = ImageOps.exif_transpose(page)
        if isinstance(self.crop, Box):
            self.crop.check(image.size)
            image = image.crop(self.crop.edges)
        if is_16_bit:
            image = self._from_16_bits(image, getattr(page, "tag_v2", {}), name)
            if image.mode == "F":
                return self._from_grey(image, name)
        if image.mode in ("CMYK", "LAB"):
            self._remark(name, f"converted from {image.mode}, without the file's colour profile")
            image = image.convert("RGB")
        if image.has_transparency_data and (self.channels < 4 or self.digit or self.background is not None):
            image = self._on_background(image.convert("RGBA"), file)
        if self.digit:
            return self._from_grey(image.convert("L"), name)
        mode = _MODES[self.channels]
        return self._resized(image if image.mode == mode else image.convert(mode))

    def _from_grey(self, image: Image, name: str) -> np.ndarray:
        grey = self._resized(self._digit_in(image, name) if self.digit else image)
        return np.dstack([grey, grey, grey, np.full_like(grey, 255)][: self.channels])

    def _digit_in(self, image: Image, name: str) -> Image:
        from . import ink, mnist

        mark = ink.find(image)
        if mark is None:
            raise InputError("digit=True found no writing in it. Use a darker pen, or take the picture from nearer.")
        if not mark.alone:
            self._remark(name, "only the heaviest of several marks is read; crop= takes a box around another")
        return mnist.draw(mark.ink, self.width, self.height)

    def _from_16_bits(self, image: Image, tiff_tags: Any, name: str) -> Image:
        """Scale grey values, which Pillow would clip to 8 bits. They stay floats unless one is transparent."""
        import PIL.Image

        white = 2 ** tiff_tags.get(_TIFF_BITS, (16,))[0] - 1
        self._remark(name, f"scaled with {white} as the brightest value")
        values = np.asarray(image)
        grey = values.astype(np.float32) / np.float32(white / 255)
        if tiff_tags.get(_TIFF_PHOTOMETRIC) == 0:  # zero is white, which Pillow heeds only up to 8 bits
            grey = 255 - grey
        if "transparency" not in image.info:
            return PIL.Image.fromarray(grey)
        opacity = np.where(values == image.info["transparency"], 0, 255)
        return PIL.Image.fromarray(np.dstack([np.rint(grey), opacity]).astype(np.uint8))

    def _on_background(self, image: Image, file: Path) -> Image:
        import PIL.Image

        if image.getchannel("A").getextrema() == (255, 255):
            return image
        if self.background is None:
            raise InputError(
                f'{file} has transparent pixels. Say what lies behind them: background="white" or "black".'
            )
        return PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, self.background), image)

    def _resized(self, image: Image) -> np.ndarray:
        import PIL.Image

        width = self.width if self.width > 0 else image.width
        height = self.height if self.height > 0 else image.height
        region = self.crop.region(image.size, (width, height)) if isinstance(self.crop, Centre) else None
        if region or image.size != (width, height):
            image = image.resize((width, height), PIL.Image.Resampling.BILINEAR, region)
        return np.asarray(image).astype(np.float32).reshape(height, width, -1)
