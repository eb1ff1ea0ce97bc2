"""`workbench demo`: the first job, done without a browser."""

from __future__ import annotations

import warnings
from typing import Any

from .. import plot
from .._helpers import files
from .._helpers.files import StrPath
from ..errors import FileError, NotFoundError, SetupError, WorkbenchWarning
from ..measure.benchmark import bench
from . import connect, digits, sentences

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
