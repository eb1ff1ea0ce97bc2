"""Plots of what classifiers and embedding models answer.

Data may be arrays, lists, pandas objects (taken by place), torch tensors, or a `Result` or `read_inputs`' data with one
tensor. A partial result picks its own rows from the other arguments.
"""

from __future__ import annotations

import itertools
import math
import textwrap
from typing import Any

import numpy as np

from ..errors import InputError, positive
from . import classes, data
from .canvas import BLUE, GREEN, PALETTE, RED, axes, plain
from .pictures import as_list, pixels

_NAME_LENGTH = 20
_CAPTION_LENGTH = 11  # the characters that fit above one image
_MOST_TICKS = 30


def images(
    pictures: Any,
    predictions: Any = None,
    labels: Any = None,
    *,
    names: Any = None,
    limit: int = 40,
    columns: int = 10,
    ax: Any = None,
) -> Any:
    """A grid of images under their predictions, with mistakes framed in red.

    Args:
        pictures: For each row an array (channels first or last), a Pillow image, an image file or its bytes.
        predictions: For each row a class or a score for each class, or a `Result`. Default: none.
        labels: The true class of each row: a number, a name or a one-hot row. Default: none.
        names: The names of the classes in order, or a dict by class number. Default: the numbers.
        limit: The most images to draw; past it, mistakes come first. Default: 40.
        columns: Images side by side. Default: 10.
        ax: The Axes to draw on. Default: those of a new figure.
    """
    from matplotlib.patches import Rectangle

    positive(whole=True, limit=limit, columns=columns)
    pictures = as_list(pictures)
    (pictures, predictions, labels), remark = data.aligned(images=pictures, predictions=predictions, labels=labels)
    said, truth, name = classes.compare(predictions, labels, names)
    count = len(pictures)
    judged = said is not None and truth is not None
    wrong = said != truth if judged else np.zeros(count, bool)
    shown = np.argsort(~wrong, kind="stable")[:limit] if count > limit else np.arange(count)

    title = [f"{count - wrong.sum()} of {count} right"] if judged else []
    if count > limit:
        title.append(f"{limit} shown, mistakes first" if wrong.any() else f"{limit} shown")
    captioned = truth if said is None else said
    captions = []
    for row in shown if captioned is not None else ():
        caption = name(captioned[row])
        captions.append(_caption(caption, name(truth[row]) if wrong[row] else None))
    drawn = [pixels(pictures[row], row) for row in shown]

    columns = min(columns, len(shown))
    rows = math.ceil(len(shown) / columns)
    headroom = 0.2 + 0.2 * max((caption.count("\n") + 1 for caption in captions), default=1)
    size = (max(0.9 * columns, 2.5), 1.15 * (1 + headroom) / 1.4 * rows + 0.4)
    ax = axes(ax, size, ("; ".join(title) + remark).strip())
    for place, row in enumerate(shown):
        x, y = place % columns * 1.1, place // columns * (1 + headroom)
        ax.imshow(drawn[place], cmap="gray", vmin=0, vmax=1, extent=(x, x + 1, y + 1, y))
        if captions:
            style = {"color": RED, "fontweight": "bold"} if wrong[row] else {}
            ax.text(x + 0.5, y - 0.06, captions[place], ha="center", va="bottom", fontsize=10, **style)
        if wrong[row]:
            ax.add_patch(Rectangle((x, y), 1, 1, fill=False, edgecolor=RED, linewidth=3))
    ax.set(xlim=(-0.05, columns * 1.1 - 0.05), ylim=(rows * (1 + headroom) - headroom + 0.05, 0.05 - headroom))
    ax.set_axis_off()
    return ax


def _caption(said: str, instead_of: str | None) -> str:
    """A class, and the true one if that differs, in lines that do not run into the next image's."""
    caption = plain(said, _NAME_LENGTH)
    if instead_of is not None:
        caption += f", not {plain(instead_of, _NAME_LENGTH)}"
    return textwrap.fill(caption, _CAPTION_LENGTH, break_long_words=False, break_on_hyphens=False)


def top_k(scores: Any, k: int = 5, *, names: Any = None, label: Any = None, ax: Any = None) -> Any:
    """The likeliest classes of one row.

    Args:
        scores: A score for each class, or a `Result` with one row. Unless they sum to 1, they go through a softmax.
        k: How many classes to draw. Default: 5.
        names: The names of the classes in order, or a dict by class number. Default: the numbers.
        label: The true class, whose bar is green: a number, a name or a one-hot row. Default: none.
        ax: The Axes to draw on. Default: those of a new figure.
    """
    positive(whole=True, k=k)
    values = _scores_of_one_row(scores)
    name = classes.Names(names, len(values))
    true = None if label is None else _one_label(label, name, len(values))
    unit = "probability (%)"
    if values.min() < 0 or abs(values.sum() - 1) > 1e-2:
        values = np.exp(values - values.max())
        values /= values.sum()
        unit = "probability after a softmax (%)"
    best = np.argsort(-values, kind="stable")[:k]
    ticks = [plain(name(index), _NAME_LENGTH) for index in best]
    ax = axes(ax, (5, 0.4 * len(best) + 1.2), f"The {len(best)} likeliest classes", unit, "class")
    bars = ax.barh(range(len(best)), 100 * values[best], color=[GREEN if index == true else BLUE for index in best])
    ax.bar_label(bars, fmt="%.1f", padding=3)
    ax.set_yticks(range(len(best)), ticks)
    ax.set(xlim=(0, 110), ylim=(len(best) - 0.5, -0.5))
    return ax


def _scores_of_one_row(scores: Any) -> np.ndarray:
    array = data.as_rows(scores, "scores")
    if np.squeeze(array).ndim != 1 or array.size < 2 or isinstance(array.flat[0], np.ndarray):
        raise InputError(
            f"expected the scores of one row, one for each class, got the shape {list(array.shape)}. "
            "Choose a row, as in scores[0]. For a model with one probability p, pass [1 - p, p]."
        )
    if isinstance(array.flat[0], str | bytes):
        raise InputError("expected a score for each class, got text. Call the model without top_k=.")
    values = data.as_floats(array, "scores").ravel()
    if not np.isfinite(values.max()):
        raise InputError(f"expected finite scores, got {values.max()}.")
    return values


def _one_label(label: Any, name: classes.Names, count: int) -> int:
    truth = classes.read_labels(data.as_rows(label, "label").reshape(1, -1), "label")
    index = name.indexes(truth.values, "label") if truth.is_text else truth.values
    classes.check_range(index, count)
    return int(index[0])


def confusion(labels: Any, predictions: Any, *, names: Any = None, ax: Any = None) -> Any:
    """How often each true class was given each prediction.

    Args:
        labels: The true class of each row: a number, a name or a one-hot row.
        predictions: For each row a class or a score for each class, or a `Result`.
        names: The names of the classes in order, or a dict by class number. Default: the numbers.
        ax: The Axes to draw on. Default: those of a new figure.
    """
    if labels is None or predictions is None:
        raise InputError("expected both labels and predictions, got None.")
    (labels, predictions), remark = data.aligned(labels=labels, predictions=predictions)
    said, truth, name = classes.compare(predictions, labels, names)
    count = len(truth)
    present, codes = np.unique(np.concatenate([truth, said]), return_inverse=True)
    counts = np.zeros((len(present), len(present)), int)
    np.add.at(counts, (codes[:count], codes[count:]), 1)
    places = range(0, len(present), math.ceil(len(present) / _MOST_TICKS))
    ticks = [plain(name(present[place]), _NAME_LENGTH) for place in places]

    accuracy = counts.trace() / count
    if accuracy < 1:
        accuracy = min(accuracy, 0.999)  # never rounded up to 100%
    ax = axes(ax, (5, 4.8), f"Accuracy {accuracy:.1%} on {count} rows{remark}", "predicted class", "true class")
    ax.imshow(counts, cmap="Blues", vmin=0)
    crowded = len(ticks) * max(map(len, ticks)) > 30 or max(map(len, ticks)) > 3
    ax.set_xticks(places, ticks, rotation=90 if crowded else 0)
    ax.set_yticks(places, ticks)
    if len(present) <= _MOST_TICKS:
        for row, column in np.argwhere(counts):
            colour = "black" if row == column else RED
            if counts[row, column] > counts.max() / 2:
                colour = "white"
            ax.text(column, row, counts[row, column], ha="center", va="center", color=colour, fontweight="bold")
    return ax


def _vectors(array: np.ndarray) -> np.ndarray:
    if array.ndim < 2 and not isinstance(array[0], np.ndarray):
        raise InputError(f"expected one vector for each row, got the shape {list(array.shape)}.")
    vectors = data.as_floats(data.as_table(array, "vectors", "one vector (pool over tokens first)"), "vectors")
    finite = np.isfinite(vectors).all(axis=1)
    if not finite.all():
        raise InputError(f"vectors: row {np.argmin(finite)} holds NaN or infinity. Leave it out.")
    return vectors


def similarity(vectors: Any, texts: Any = None, *, ax: Any = None) -> Any:
    """The cosine similarity of every pair of rows.

    Args:
        vectors: One vector for each row, or a `Result`.
        texts: A name for each row, shown for up to 25 rows. Default: none.
        ax: The Axes to draw on. Default: those of a new figure.
    """
    (array, texts), remark = data.aligned(vectors=vectors, texts=texts)
    array = _vectors(array)
    texts = None if texts is None else data.as_texts(texts, "texts")
    lengths = np.linalg.norm(array, axis=1, keepdims=True)
    unit = array / np.where(lengths > 0, lengths, 1)
    scores = unit @ unit.T
    count = len(unit)
    ax = axes(ax, (5.5, 4.5) if texts is None else (9, 4.8), f"Similarity of each pair{remark}", "row")
    image = ax.imshow(scores, cmap="Blues", aspect="auto", vmin=min(scores.min(), 0), vmax=1)
    ax.figure.colorbar(image, ax=ax, label="cosine similarity")

    row_numbers = vectors.rows if data.is_partial(vectors) else range(count)
    places = range(0, count, 1 if count <= 25 else math.ceil(count / 10))
    ticks = [str(row_numbers[place]) for place in places]
    ax.set_xticks(places, ticks)
    if texts is not None and count <= 25:
        ticks = [f"{plain(text, 55)}  {tick}" for text, tick in zip(texts, ticks, strict=True)]
    ax.set_yticks(places, ticks)
    if count <= 10:
        for (row, column), score in np.ndenumerate(scores):
            colour = "white" if score > 0.6 else "black"
            ax.text(column, row, f"{score:z.2f}", ha="center", va="center", fontsize=8, color=colour)
    return ax


def embeddings(vectors: Any, groups: Any = None, *, texts: Any = None, ax: Any = None) -> Any:
    """Vectors on their first two principal components.

    Args:
        vectors: One vector for each row, or a `Result`.
        groups: The group of each row, which sets its colour: any value, or a one-hot row. Default: one group.
        texts: A text to write beside each point. Default: none.
        ax: The Axes to draw on. Default: those of a new figure.
    """
    (array, groups, texts), remark = data.aligned(vectors=vectors, groups=groups, texts=texts)
    array = _vectors(array)
    if groups is not None and groups.size > len(groups):
        groups = classes.read_labels(groups, "groups").values
    members = np.array([""] * len(array) if groups is None else data.as_texts(groups, "groups"), object)
    texts = [] if texts is None else data.as_texts(texts, "texts")

    left, strengths, _ = np.linalg.svd(array - array.mean(axis=0), full_matrices=False)
    points = np.pad(left * strengths, ((0, 0), (0, 1)))[:, :2]
    shares = np.pad(strengths**2 / (np.sum(strengths**2) or 1), (0, 1))
    x, y = (f"component {index + 1} ({shares[index]:.0%} of the variance)" for index in (0, 1))
    ax = axes(ax, (7, 4.6), f"Embeddings in two dimensions{remark}", x, y)
    styles = zip(itertools.cycle(PALETTE), itertools.cycle("os^Dv"))
    dots = {}
    for group, (colour, marker) in zip(dict.fromkeys(members), styles, strict=False):
        dots[group] = ax.scatter(*points[members == group].T, color=colour, marker=marker, s=45, label=plain(group))
    for text, point in zip(texts, points, strict=False):
        ax.annotate(plain(text, 30), point, xytext=(5, 4), textcoords="offset points", fontsize=8)
    if groups is not None:
        legend = ax.legend(dots.values(), [" "] * len(dots), frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
        for entry, group in zip(legend.texts, dots, strict=True):
            entry.set_text(plain(group))  # matplotlib would leave out a name that begins with an underscore
    return ax
