"""The sample files that ship with the package."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from .._helpers import files
from ..errors import names_misspelt_options, unknown

_HERE = Path(__file__).parent


@names_misspelt_options
def shipped(folder: str) -> Path:
    """A folder that comes with the workbench: inside an installed package, or at the top of a checkout.

    Args:
        folder: "data" or "notebooks".
    """
    return _HERE / folder if (_HERE / folder).is_dir() else _HERE.parents[1] / folder


@names_misspelt_options
def path(name: str) -> Path:
    """The path of a sample file.

    Args:
        name: Its name, such as "lenet.onnx" or "sentences.txt".
    """
    file = shipped("data") / name
    if not file.exists():
        raise unknown("sample file", name, sorted(entry.name for entry in shipped("data").iterdir()))
    return file


def digits() -> tuple[np.ndarray, np.ndarray]:
    """500 MNIST digits that LeNet was not trained on: float32 images [500, 1, 28, 28] from 0 to 1, and labels."""
    with np.load(path("digits.npz")) as saved:
        return saved["images"].astype(np.float32) / 255, saved["labels"].astype(np.int64)


def sentences() -> tuple[list[str], list[str]]:
    """Short sentences on a few topics, and the topic of each."""
    texts, topics = (files.read_text(path(name)).splitlines() for name in ("sentences.txt", "topics.txt"))
    return texts, topics
