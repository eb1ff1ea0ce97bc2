"""Image files, sized and laid out for a model's input."""

from __future__ import annotations

import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from .. import files, tensors
from ..config.layout import files_in
from ..errors import FormatError, InputError
from ..signature import Samples, TensorSpec, fit_row
from .formats import Target

SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def _natural(name: str) -> list[Any]:
    return [int(part) if index % 2 else part.lower() for index, part in enumerate(re.split(r"([0-9]+)", name))]


def _layout(target: Target, spec: TensorSpec) -> tuple[int, int, int, str]:
    """The channels, height and width of an input, and their order."""
    dims = target.dims(spec)
    dims = dims[1:] if len(dims) == 4 and dims[0] in (1, -1) else dims
    if len(dims) == 2:
        return 1, dims[0], dims[1], "HW"
    stated = {tensor["name"]: tensor.get("format") for tensor in target.signature.config.get("input", ())}.get(
        spec.name
    )
    first, last = (len(dims) == 3 and dims[axis] in _MODES for axis in (0, -1))
    if first and (stated == "FORMAT_NCHW" or not last):
        return dims[0], dims[1], dims[2], "CHW"
    if last and (stated == "FORMAT_NHWC" or not first):
        return dims[2], dims[0], dims[1], "HWC"
    raise InputError(
        f"input {spec.name!r} has the shape {list(spec.shape)}, which is not plainly an image's. It takes 1, 3 or 4 "
        "channels, first or last; `format` in the config says which."
    )


def read(
    path: Path, target: Target, mean: Any = 0, std: Any = 1, invert: bool = False, background: Any = None
) -> Samples:
    """Float inputs get (pixel / 255 - mean) / std, integer inputs 0 to 255, and BYTES inputs the file as it is."""
    spec = target.one()
    found = files_in(path) if path.is_dir() else {path.name: path}
    names = [n for n in sorted(found, key=_natural) if found[n].suffix.lower() in SUFFIXES and found[n].name[0] != "."]
    names = names if path.is_dir() else [path.name]
    if not names:
        raise InputError(f"the folder holds no images ({', '.join(sorted(SUFFIXES))}).")
    if spec.datatype == "BYTES":
        rows = [target.row(spec, [files.read_bytes(found[name])]) for name in names]
        note = "Image files are sent as they are."
    else:
        channels, height, width, order = _layout(target, spec)
        floats = tensors.DTYPES[spec.datatype].kind == "f"
        scaled = bool(np.any(np.asarray(mean) != 0) or np.any(np.asarray(std) != 1))
        if (scaled and not floats) or {np.size(mean), np.size(std)} - {1, channels} or not np.all(std):
            raise InputError(f"mean= and std= need a float input, and 1 or {channels} values each, with no std of 0.")
        rows = []
        for name in names:
            pixels = _pixels(found[name], channels, height, width, background)
            pixels = 255 - pixels if invert else pixels
            pixels = (pixels / 255 - np.float32(mean)) / np.float32(std) if floats else np.rint(pixels)
            pixels = {"HW": pixels[..., 0], "CHW": pixels.transpose(2, 0, 1), "HWC": pixels}[order]
            rows.append(tensors.convert(pixels, spec.datatype).reshape(fit_row(pixels.shape, target.dims(spec)) or ()))
        scale = "0 to 255" if not floats else f"(pixel / 255 - {mean}) / {std}" if scaled else "0 to 1"
        size = f"resized to {width} x {height}" if min(height, width) > 0 else "at their own size"
        colours = _MODES[channels].replace("L", "grey") + ", inverted" * invert
        note = f"Images are {colours}, {size}, in {order} order, with values {scale}."
    samples = Samples({spec.name: rows})
    samples.note, samples.names = note, names
    return samples


def _pixels(file: Path, channels: int, height: int, width: int, background: Any) -> np.ndarray:
    """Height by width by channels, as floats from 0 to 255."""
    from PIL import Image, ImageOps

    try:
        with (
            warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning),
            Image.open(file) as opened,
        ):
            image: Any = ImageOps.exif_transpose(opened)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise FormatError(f"{file} cannot be read as an image: {error}") from None
    if image.mode == "F" or (image.mode == "I" and not 0 <= np.min(image) <= np.max(image) < 2**16):
        raise FormatError(f"{file} holds 32-bit values with no fixed range. Scale them yourself, and pass the array.")
    if image.mode.startswith("I"):  # 16 bits, which Pillow would clip to 8 instead of scaling
        image = Image.fromarray(np.asarray(image, np.float32) / 257)
    elif (
        channels < 4 and image.has_transparency_data and np.min((image := image.convert("RGBA")).getchannel("A")) < 255
    ):
        if background is None:
            raise InputError(
                f'{file} has transparent pixels. Say what lies behind them: background="white" or "black".'
            )
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image)
    image = image if image.mode == "F" and channels == 1 else image.convert(_MODES[channels])
    image = image.resize(
        (width if width > 0 else image.width, height if height > 0 else image.height), Image.Resampling.BILINEAR
    )
    return np.asarray(image, np.float32).reshape(image.height, image.width, channels)
