"""Image classification: finding the settings with which the picture step gives a processor's pixels."""

from __future__ import annotations

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from PIL import Image

from ...errors import ConfigError
from .. import parts
from .task import Answer, Chain, Row, Task, class_names, own_copy, score_function, scores_of

_SIZES = [(403, 301), (157, 530), (64, 64)]  # odd, so that each way of rounding a crop shows
_PIXEL_TOLERANCE = 0.5  # mean levels of 255; PIL and torchvision round a resized pixel apart


def classification(pipeline: Any, scratch: Path) -> Task:
    processor = pipeline.image_processor
    model = own_copy(pipeline.model)
    own = transformers.pipeline(pipeline.task, model=model, image_processor=processor, device="cpu")
    function = score_function(pipeline)
    classes = class_names(model.config)
    pictures = [_made_up(size, seed) for seed, size in enumerate(_SIZES)]
    rows: list[Row] = [{"image": _as_png(picture)} for picture in pictures]

    def library(row: Row) -> Answer:
        assert isinstance(row["image"], bytes)
        return {"scores": scores_of(own, Image.open(io.BytesIO(row["image"])), function)}

    def logits(network: Any, inputs: dict[str, Any]) -> Any:
        return network(**inputs, return_dict=True).logits

    before = _picture_step(processor, pictures, rows, scratch)
    after = parts.classify(scratch, classes, function)
    return Task(before, model, logits, "logits", [len(classes)], after, [rows], library, tolerance=0.05)


def _made_up(size: tuple[int, int], seed: int) -> Image.Image:
    """Patches of colour, with edges that show a shift of one pixel."""
    patches = np.random.default_rng(seed).integers(0, 256, (19, 23, 3), np.uint8)
    return Image.fromarray(patches).resize(size, Image.Resampling.NEAREST)


def _as_png(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


def _pixels(processor: Any, picture: Image.Image) -> np.ndarray:
    return processor(images=picture, return_tensors="pt")["pixel_values"][0].numpy()


def _picture_step(processor: Any, pictures: list[Image.Image], rows: list[Row], scratch: Path) -> parts.Part:
    """Each family of processors reads its settings its own way, so each way is tried against this one's pixels."""
    expected = [_pixels(processor, picture) for picture in pictures]
    if len({pixels.shape for pixels in expected}) == 1:
        crop = expected[0].shape[1:]
        colours = _colours(processor)
        for resize, resample, rounds in _geometries(processor, crop):
            settings = {"resize": resize, "resample": resample, "crop": crop, "rounds": rounds, **colours}
            part = parts.picture(scratch, settings, expected[0].shape)
            with Chain([part]) as chain:
                errors = np.abs(chain.run(rows)["pixel_values"] - expected).mean(axis=(1, 2, 3))
            if errors.max() < _PIXEL_TOLERANCE * np.abs(colours["scale"]).mean():
                return part
    raise ConfigError(
        f"its {type(processor).__name__} does more than resize, crop to the middle and scale. "
        "Add the torch module with example=, and send it the processor's pixels."
    )


def _colours(processor: Any) -> dict[str, Any]:
    """For each of the network's channels: which of red, green and blue it is, and its scale and offset."""

    def middle(colour: str) -> np.ndarray:
        pixels = _pixels(processor, Image.new("RGB", (256, 256), colour))
        return pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2].astype(np.float64)

    black = middle("black")
    rises = np.array([middle(colour) - black for colour in ("red", "lime", "blue")])
    return {
        "channels": np.abs(rises).argmax(axis=0).tolist(),
        "scale": (rises.sum(axis=0) / 255).tolist(),
        "offset": black.tolist(),
    }


def _geometries(processor: Any, crop: tuple[int, ...]) -> Iterator[tuple[int | list[int], int, bool]]:
    """Sizes to resize to (the shorter side, or both sides), each with its filter and whether the crop rounds."""
    timm = getattr(processor, "data_config", None)
    if timm:
        resample = int(Image.Resampling[timm["interpolation"].upper()])
        sides = [int(side / timm["crop_pct"]) for side in crop]
        yield sides[0], resample, True
        yield sides, resample, True
        return
    size = dict(processor.size)
    resample = int(processor.resample)
    for share in (getattr(processor, "crop_pct", None) or 1, 1, 224 / 256):
        sides = [int(size[name] / share) for name in ("shortest_edge", "height", "width") if size.get(name)]
        if sides and sides[0] >= max(crop):
            yield sides[0], resample, False
            yield sides[0], resample, True
        if sides and sides[0] >= crop[0] and sides[-1] >= crop[1]:
            yield [sides[0], sides[-1]], resample, False
