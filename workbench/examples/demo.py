"""The main job without a browser, and the notebooks laid out in a folder of the user's."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

from .. import plot
from .._helpers import files
from .._helpers.files import StrPath
from ..config.layout import files_in
from ..errors import FileError, NotFoundError, SetupError, WorkbenchWarning
from ..measure.benchmark import bench
from . import connect, digits, sentences, shipped

PLOTS = ("digits", "top_k", "confusion", "similarity", "embeddings", "lenet_latency", "embed_latency")


def demo(out: StrPath, overwrite: bool = False) -> dict[str, Any]:
    """Send digits and sentences to the examples, write the plots in the folder `out`, and return the figures.

    `overwrite` replaces plots that exist (default: refuse). If `embed` is missing, a warning says why, and the
    sentences are left out.
    """
    folder = files.local_path(out)
    paths = {name: folder / f"{name}.png" for name in PLOTS}
    for path in paths.values():
        files.refuse_existing(path, overwrite)
    images, labels = digits()
    texts, topics = sentences()
    with connect() as client:
        lenet = client["lenet"]
        logits = lenet.map(images)["logits"]
        runs = {"lenet": bench(lenet, images, concurrency=4, duration=1.5)}
        drawn = {
            "digits": plot.images(images, logits, labels),
            "top_k": plot.top_k(logits[0], label=labels[0]),
            "confusion": plot.confusion(labels, logits),
        }
        try:
            embed = client["embed"]
        except (SetupError, FileError, NotFoundError) as error:
            warnings.warn(f"the sentences are left out: {error}", WorkbenchWarning, stacklevel=2)
            texts = []
        else:
            vectors = embed.map(texts)["embedding"]
            runs["embed"] = bench(embed, texts, duration=1.5)
            drawn["similarity"] = plot.similarity(vectors[::4], texts[::4])
            drawn["embeddings"] = plot.embeddings(vectors, topics)
    for name, run in runs.items():
        drawn[f"{name}_latency"] = run.plot()
    for name, ax in drawn.items():
        with files.atomic(paths[name], overwrite) as scratch:
            plot.save(ax, scratch)
    return {
        "accuracy": float((logits.argmax(axis=1) == labels).mean()),
        "digits": len(labels),
        "sentences": len(texts),
        "runs": runs,
        "plots": [paths[name] for name in drawn],
    }


def init(folder: StrPath) -> tuple[list[Path], list[Path]]:
    """Copy the notebooks and the data into `folder`. Returns the files written, and those left because they exist."""
    root = files.local_path(folder)
    # Only the notebooks themselves: running them leaves files beside them.
    sources = {f"notebooks/{file.name}": file for file in sorted(shipped("notebooks").glob("*.ipynb"))}
    sources |= {f"data/{name}": file for name, file in files_in(shipped("data")).items()}
    written: list[Path] = []
    kept: list[Path] = []
    for name, source in sources.items():
        target = root / name
        if target.exists() or target.is_symlink():
            kept.append(target)
        else:
            written.append(files.write(target, files.read_bytes(source)))
    return written, kept
