"""Plots of what classifiers and embedding models answer."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import InputError
from .canvas import BLUE, GREEN, PALETTE, RED, axes, plain


def _classes(values: Any) -> np.ndarray:
    """Classes, from classes or from one score for each."""
    array = np.asarray(values)
    return array.argmax(axis=1) if array.ndim == 2 and array.shape[1] > 1 else array.reshape(-1)


def _same_length(**named: Any) -> int:
    counts = {name: len(values) for name, values in named.items() if values is not None}
    if len(set(counts.values())) != 1 or 0 in counts.values():
        raise InputError(f"expected one entry for each row, and at least one row, got {counts}.")
    return max(counts.values())


def _name(names: Sequence[Any] | None, index: Any) -> str:
    return plain(index if names is None else names[int(index)], 20)


def images(
    pictures: Any,
    predictions: Any = None,
    labels: Any = None,
    *,
    names: Sequence[Any] | None = None,
    limit: int = 40,
    columns: int = 10,
    ax: Any = None,
) -> Any:
    """A grid of images under their predictions (classes or scores). Mistakes are framed in red, and are shown first
    if there are more than `limit` images."""
    from matplotlib.patches import Rectangle

    said, truth = (None if values is None else _classes(values) for values in (predictions, labels))
    count = _same_length(images=pictures, predictions=said, labels=truth)
    wrong = said != truth if said is not None and truth is not None else np.zeros(count, bool)
    shown = np.argsort(~wrong, kind="stable")[:limit] if count > limit else np.arange(count)
    columns = min(columns, len(shown))
    rows = math.ceil(len(shown) / columns)
    title = f"{count - wrong.sum()} of {count} right" if said is not None and truth is not None else ""
    title += f"{'; ' * bool(title)}{len(shown)} shown{', mistakes first' * bool(wrong.any())}" * (count > limit)
    ax = axes(ax, (max(0.9 * columns, 2.5), 1.15 * rows + 0.4), title)
    captions = said if said is not None else truth
    for place, index in enumerate(shown):
        picture = np.asarray(pictures[index], float)
        picture = np.squeeze(
            picture.transpose(1, 2, 0) if picture.ndim == 3 and picture.shape[0] in (3, 4) else picture
        )
        if picture.ndim not in (2, 3):
            raise InputError(
                f"expected images with a height and a width, got the shape {list(np.shape(pictures[index]))}."
            )
        x, y = place % columns * 1.1, place // columns * 1.4
        ax.imshow((picture - picture.min()) / (np.ptp(picture) or 1), cmap="gray", extent=(x, x + 1, y + 1, y))
        if captions is not None:
            caption = _name(names, captions[index]) + (
                f", not {_name(names, truth[index])}" if truth is not None and wrong[index] else ""
            )
            style = {"color": RED, "fontweight": "bold"} if wrong[index] else {}
            ax.text(x + 0.5, y - 0.06, caption, ha="center", va="bottom", fontsize=10, **style)
        if wrong[index]:
            ax.add_patch(Rectangle((x, y), 1, 1, fill=False, edgecolor=RED, linewidth=3))
    ax.set(xlim=(-0.05, columns * 1.1 - 0.05), ylim=(rows * 1.4 - 0.35, -0.35))
    ax.set_axis_off()
    return ax


def top_k(
    scores: Any, k: int = 5, *, names: Sequence[Any] | None = None, label: int | None = None, ax: Any = None
) -> Any:
    """The likeliest classes of one row. Scores that are not probabilities go through a softmax; `label` is green."""
    values = np.squeeze(np.asarray(scores, float))
    if values.ndim != 1:
        raise InputError(f"expected the scores of one row, got the shape {list(np.shape(scores))}.")
    if values.min() < 0 or abs(values.sum() - 1) > 1e-2:
        values = np.exp(values - values.max())
        values /= values.sum()
    best = np.argsort(-values)[:k]
    ax = axes(ax, (5, 0.4 * len(best) + 1.2), f"The {len(best)} likeliest classes", "probability (%)", "class")
    bars = ax.barh(range(len(best)), 100 * values[best], color=[GREEN if index == label else BLUE for index in best])
    ax.bar_label(bars, fmt="%.1f", padding=3)
    ax.set_yticks(range(len(best)), [_name(names, index) for index in best])
    ax.set(xlim=(0, 110), ylim=(len(best) - 0.5, -0.5))
    return ax


def confusion(labels: Any, predictions: Any, *, names: Sequence[Any] | None = None, ax: Any = None) -> Any:
    """How often each true class was given each prediction (classes or scores)."""
    truth, said = _classes(labels), _classes(predictions)
    count = _same_length(labels=truth, predictions=said)
    classes, codes = np.unique(np.concatenate([truth, said]), return_inverse=True)
    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, (codes[:count], codes[count:]), 1)
    ax = axes(ax, (5, 4.8), f"Accuracy {counts.trace() / count:.1%} on {count} rows", "predicted class", "true class")
    ax.imshow(counts, cmap="Blues")
    if len(classes) <= 30:
        ticks = [_name(names, value) for value in classes]
        ax.set_xticks(range(len(classes)), ticks, rotation=90 * (max(map(len, ticks)) > 3))
        ax.set_yticks(range(len(classes)), ticks)
        for row, column in np.argwhere(counts):
            colour = "white" if counts[row, column] > counts.max() / 2 else "black" if row == column else RED
            ax.text(column, row, counts[row, column], ha="center", va="center", color=colour, fontweight="bold")
    return ax


def _vectors(vectors: Any, **others: Any) -> np.ndarray:
    array = np.asarray(vectors, float)
    if array.ndim != 2:
        raise InputError(f"expected one vector for each row, got the shape {list(array.shape)}.")
    _same_length(vectors=array, **others)
    return array


def similarity(vectors: Any, texts: Sequence[Any] | None = None, *, ax: Any = None) -> Any:
    """The cosine similarity of every pair of rows."""
    array = _vectors(vectors, texts=texts)
    unit = array / np.maximum(np.linalg.norm(array, axis=1, keepdims=True), 1e-12)
    scores, count = unit @ unit.T, len(unit)
    ax = axes(ax, (9, 4.8) if texts is not None else (5.5, 4.5), "Similarity of each pair", "row")
    ax.figure.colorbar(
        ax.imshow(scores, cmap="Blues", aspect="auto", vmin=min(scores.min(), 0), vmax=1),
        ax=ax,
        label="cosine similarity",
    )
    if texts is not None and count <= 25:
        ax.set_yticks(range(count), [f"{plain(text, 55)}  {index}" for index, text in enumerate(texts)])
        ax.set_xticks(range(count))
    for (row, column), score in np.ndenumerate(scores if count <= 10 else np.empty((0, 0))):
        ax.text(
            column,
            row,
            f"{score:z.2f}",
            ha="center",
            va="center",
            fontsize=8,
            color="white" if score > 0.6 else "black",
        )
    return ax


def embeddings(
    vectors: Any, groups: Sequence[Any] | None = None, *, texts: Sequence[Any] | None = None, ax: Any = None
) -> Any:
    """Vectors on their first two principal components, coloured by group and annotated with `texts`."""
    array = _vectors(vectors, groups=groups, texts=texts)
    centred = array - array.mean(axis=0)
    left, strengths, _ = np.linalg.svd(centred, full_matrices=False)
    points, shares = (
        np.pad(left * strengths, ((0, 0), (0, 1)))[:, :2],
        np.pad(strengths**2 / (np.sum(strengths**2) or 1), (0, 1)),
    )
    x, y = (f"component {index + 1} ({shares[index]:.0%} of the variance)" for index in (0, 1))
    ax = axes(ax, (7, 4.6), "Embeddings in two dimensions", x, y)
    members = np.zeros(len(array)) if groups is None else np.asarray(groups)
    styles = zip(itertools.cycle(PALETTE), itertools.cycle("os^Dv"))
    for group, (colour, marker) in zip(dict.fromkeys(members.tolist()), styles, strict=False):
        ax.scatter(*points[members == group].T, color=colour, marker=marker, s=45, label=plain(group))
    for text, point in zip(() if texts is None else texts, points, strict=False):
        ax.annotate(plain(text, 30), point, xytext=(5, 4), textcoords="offset points", fontsize=8)
    if groups is not None:
        ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax
