"""The main job without a browser, and the notebooks laid out in a folder of the user's."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .. import files, plot
from ..config.layout import files_in
from ..measure.benchmark import bench
from . import connect, digits, sentences, shipped

PLOTS = ("digits", "top_k", "confusion", "similarity", "embeddings", "lenet_latency", "embed_latency")


def demo(out: Path, overwrite: bool = False) -> dict[str, Any]:
    """Send digits and sentences to the examples, write the plots, and return the figures."""
    paths = [out / f"{name}.png" for name in PLOTS]
    for path in paths:
        files.refuse_existing(path, overwrite)
    (images, labels), (texts, topics) = digits(), sentences()
    with connect() as client:
        lenet, embed = client["lenet"], client["embed"]
        logits, vectors = lenet.map(images)["logits"], embed.map(texts)["embedding"]
        runs = {"lenet": bench(lenet, images, concurrency=4, duration=1.5), "embed": bench(embed, texts, duration=1.5)}
    drawn = (
        plot.images(images, logits, labels),
        plot.top_k(logits[0], label=labels[0]),
        plot.confusion(labels, logits),
        plot.similarity(vectors[::4], texts[::4]),
        plot.embeddings(vectors, topics),
        *(run.plot() for run in runs.values()),
    )
    for path, ax in zip(paths, drawn, strict=True):
        with files.atomic(path, overwrite) as scratch:
            plot.save(ax, scratch)
    accuracy = float((logits.argmax(axis=1) == labels).mean())
    return {"accuracy": accuracy, "digits": len(labels), "sentences": len(texts), "runs": runs, "plots": paths}


def init(folder: Path) -> tuple[list[Path], list[Path]]:
    """Copy the notebooks and the data. Returns the files written, and those left alone because they exist."""
    written, kept = list[Path](), list[Path]()
    for part in ("notebooks", "data"):
        for name, source in files_in(shipped(part)).items():
            target = folder / part / name
            if target.exists() or target.is_symlink():
                kept.append(target)
            else:
                written.append(files.write(target, files.read_bytes(source)))
    return written, kept
