"""Image files, sized and laid out for a model's input."""

from __future__ import annotations

from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from ... import tensors
from ..._helpers import files
from ...errors import InputError
from ..shapes import fit_row
from ..specs import TensorSpec
from . import cropping, folders, pixels
from .target import Part, Target, listed

_COLOURS = {1: "grey", 3: "RGB", 4: "RGBA"}
# Pillow knows these by name, but they hold data or drawings, or it needs another program to decode them.
_NOT_PICTURES = {"BUFR", "EPS", "FITS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}


@dataclass
class Options:
    """What `read_inputs` was asked to do to images."""

    mean: object = 0
    std: object = 1
    invert: bool = False
    background: object = None
    crop: object = None
    digit: bool = False

    def change_pixels(self) -> bool:
        cropped = cropping.parse(self.crop) is not None
        return _is_scaled(self.mean, self.std) or self.invert or self.background is not None or cropped or self.digit


OPTIONS = tuple(option.name for option in fields(Options))


def suffixes() -> set[str]:
    """The endings of all the image files that Pillow reads, with any plugin that has been registered."""
    from PIL import Image

    known = Image.registered_extensions()
    readable = {*Image.OPEN, "MPO"} - _NOT_PICTURES  # the reader for JPEG opens MPO
    return {suffix for suffix, format in known.items() if format in readable}


@dataclass
class Layout:
    channels: int
    height: int  # -1 keeps each image's own
    width: int
    order: str  # "HW", "CHW" or "HWC"

    def arrange(self, image: np.ndarray) -> np.ndarray:
        """An image of height by width by channels, in this order."""
        if self.order == "HW":
            return image[..., 0]
        return image.transpose(2, 0, 1) if self.order == "CHW" else image


def _layout(target: Target, spec: TensorSpec) -> Layout:
    dims = target.dims(spec)
    if len(dims) == 4 and dims[0] in (1, -1):
        dims = dims[1:]
    if len(dims) == 2:
        return Layout(1, dims[0], dims[1], "HW")
    if len(dims) == 3:
        formats = target.signature.formats
        first = dims[0] in _COLOURS
        last = dims[2] in _COLOURS
        if first and (formats.get(spec.name) == "FORMAT_NCHW" or not last):
            return Layout(dims[0], dims[1], dims[2], "CHW")
        if last and (formats.get(spec.name) == "FORMAT_NHWC" or not first):
            return Layout(dims[2], dims[0], dims[1], "HWC")
    raise InputError(
        f"input {spec.name!r} has the shape {list(spec.shape)}, which is not plainly an image's. It takes 1, 3 or 4 "
        "channels, first or last; `format` in the config says which."
    )


def read(path: Path, target: Target, options: Options) -> Part:
    """Float inputs get (pixel / 255 - mean) / std, integer inputs 0 to 255, and BYTES inputs the file as it is."""
    found, unread = _find(path)
    spec = target.one()
    if spec.datatype != "BYTES":
        part = _decode(found, target, spec, options)
    elif options.change_pixels():
        raise InputError(f"input {spec.name!r} takes image files as they are. Leave out {', '.join(OPTIONS)}.")
    else:
        rows = [target.row(spec, [files.read_bytes(file)]) for file in found.values()]
        part = Part({spec.name: rows}, names=list(found), treatment="Image files are sent as they are.")
    part.notes += unread
    return part


def _find(path: Path) -> tuple[dict[str, Path], list[str]]:
    """The image files in row order, and a note on any others."""
    if not path.is_dir():
        return {path.name: path}, []
    entries = folders.entries(path)
    endings = suffixes()
    found = {}
    for name in folders.in_natural_order(entries):
        file = entries[name]
        if file.suffix.lower() in endings and not file.name.startswith(".") and file.is_file():
            found[name] = file
    if not found:
        raise InputError(
            f"the folder holds no images, and no raw tensors under the names of the inputs. It has "
            f"{listed(sorted(entries)) or 'no files'}. Pass other files in a list, with format= if they have no ending."
        )
    return found, folders.not_read(entries.keys() - found.keys())


def _is_scaled(mean: object, std: object) -> bool:
    return bool(np.any(np.asarray(mean) != 0) or np.any(np.asarray(std) != 1))


def _scaling(mean: object, std: object, channels: int, floats: bool) -> tuple[np.ndarray, np.ndarray]:
    wrong = InputError(f"mean= and std= need a float input, and 1 or {channels} numbers each, with no std of 0.")
    try:
        offset = np.asarray(mean, np.float32).ravel()
        spread = np.asarray(std, np.float32).ravel()
    except (TypeError, ValueError):
        raise wrong from None
    if not {offset.size, spread.size} <= {1, channels} or not np.isfinite([*offset, *spread]).all() or not spread.all():
        raise wrong
    if not floats and _is_scaled(offset, spread):
        raise wrong
    return offset, spread


def _crop(options: Options, layout: Layout, spec: TensorSpec) -> cropping.Box | cropping.Centre | None:
    """The crop, once it is known to suit the input and the other options."""
    crop = cropping.parse(options.crop)
    centred = isinstance(crop, cropping.Centre)
    if options.digit and options.invert:
        raise InputError("digit=True gives white on black, whatever the colour of the ink. Leave out invert.")
    if options.digit and centred:
        raise InputError("digit=True finds the digit by itself. Leave out crop, or give it a box around the digit.")
    if (options.digit or centred) and min(layout.height, layout.width) < 0:
        raise InputError(
            f"{'crop' if centred else 'digit'}= needs a height and a width, and input {spec.name!r} has the shape "
            f"{list(spec.shape)}. Give the shape of one row with shapes={{{spec.name!r}: [...]}} (--shape)."
        )
    return crop


def _decode(found: dict[str, Path], target: Target, spec: TensorSpec, options: Options) -> Part:
    layout = _layout(target, spec)
    crop = _crop(options, layout, spec)
    dims = target.dims(spec)
    floats = tensors.DTYPES[spec.datatype].kind == "f"
    offset, spread = _scaling(options.mean, options.std, layout.channels, floats)
    decoder = pixels.Decoder(layout.channels, layout.height, layout.width, options.background, crop, options.digit)
    rows = []
    names = []
    for name, file in found.items():
        for image in decoder.pages(file, name):
            if options.invert:
                image[..., :3] = 255 - image[..., :3]  # a fourth channel is opacity, not colour
            image = (image / 255 - offset) / spread if floats else np.rint(image)
            row = tensors.convert(layout.arrange(image), spec.datatype)
            rows.append(row.reshape(fit_row(row.shape, dims) or (1, *row.shape)))
            names.append(name)

    colours = _COLOURS[layout.channels] + (", inverted" if options.invert else "")
    if crop is not None:
        colours += f", {crop}"
    if options.digit:
        colours += ", cut to the digit, redrawn white on black and centred as in MNIST"
    if max(layout.height, layout.width) > 0:
        width = layout.width if layout.width > 0 else "their own width"
        height = layout.height if layout.height > 0 else "their own height"
        size = f"resized to {width} x {height}"
    else:
        size = "at their own size"
    scale = "0 to 1" if floats else "0 to 255"
    if _is_scaled(offset, spread):
        scale = f"(pixel / 255 - {options.mean}) / {options.std}"
    treatment = f"Images are {colours}, {size}, in {layout.order} order, with values {scale}."
    return Part({spec.name: rows}, decoder.notes(), names, treatment=treatment)
