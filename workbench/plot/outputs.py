"""Plots of what classifiers and embedding models answer.

Data may be arrays, lists, pandas objects (taken by place), torch tensors, or a `Result` or `read_inputs`' data with one
tensor. Of a classifier's several outputs, `label` and `scores` are read. A partial result picks its own rows from the
other arguments.
"""

from __future__ import annotations

import itertools
import math
import textwrap
from typing import TYPE_CHECKING

import numpy as np

from ..errors import InputError, names_misspelt_options, positive
from . import classes, classifiers, data
from .canvas import BLUE, GREEN, PALETTE, RED, axes, legend_beside, legend_columns, legend_name, plain
from .pictures import as_list, pixels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NAME_LENGTH = 20
_CAPTION_LENGTH = 11  # the characters that fit above one image
_MOST_TICKS = 30
_MARKERS = "os^Dv"
_MOST_GROUPS_NAMED = len(PALETTE) * len(_MARKERS)  # past it, colours and markers repeat


@names_misspelt_options
def images(
    pictures: object,
    predictions: object = None,
    labels: object = None,
    *,
    names: object = None,
    limit: int = 40,
    columns: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """A grid of images under their predictions, with mistakes framed in red.

    Args:
        pictures: For each row an array (channels first or last), a Pillow image, an image file or its bytes.
        predictions: For each row a class or a score for each class, or a `Result`. Default: none.
        labels: The true class of each row: a number, a name or a one-hot row. Default: none.
        names: The names of the classes in order, or a dict by class number. Default: the result's, or the numbers.
        limit: The most images to draw; past it, mistakes come first. Default: 40.
        columns: Images side by side. Default: 10.
        ax: The Axes to draw on. Default: those of a new figure.
    """
    from matplotlib.patches import Rectangle

    positive(whole=True, limit=limit, columns=columns)
    if pictures is None:
        raise InputError("expected images, got None.")
    predictions, known = classifiers.predictions(predictions)
    given, remark = data.aligned(images=as_list(pictures), predictions=predictions, labels=labels)
    said, truth, name = classes.compare(given.get("predictions"), given.get("labels"), names, known)
    count = len(given["images"])
    judged = said is not None and truth is not None
    wrong = np.asarray(said != truth) if judged else np.zeros(count, bool)
    shown = np.argsort(~wrong, kind="stable")[:limit] if count > limit else np.arange(count)

    title = [f"{count - wrong.sum()} of {count} right"] if judged else []
    if count > limit:
        title.append(f"{limit} shown, mistakes first" if wrong.any() else f"{limit} shown")
    captions = []
    for row in shown:
        if said is not None and truth is not None and wrong[row]:
            captions.append(_caption(name(said[row]), instead_of=name(truth[row])))
        elif said is not None:
            captions.append(_caption(name(said[row])))
        elif truth is not None:
            captions.append(_caption(name(truth[row])))
    drawn = [pixels(given["images"][row], row) for row in shown]

    columns = min(columns, len(shown))
    rows = math.ceil(len(shown) / columns)
    headroom = 0.2 + 0.2 * max((caption.count("\n") + 1 for caption in captions), default=1)
    size = (max(0.9 * columns, 2.5), 1.15 * (1 + headroom) / 1.4 * rows + 0.4)
    ax = axes(ax, size, ("; ".join(title) + remark).strip())
    for place, row in enumerate(shown):
        x = place % columns * 1.1
        y = place // columns * (1 + headroom)
        ax.imshow(drawn[place], cmap="gray", vmin=0, vmax=1, extent=(x, x + 1, y + 1, y))
        if captions:
            caption = ax.text(x + 0.5, y - 0.06, captions[place], ha="center", va="bottom", fontsize=10)
            if wrong[row]:
                caption.set(color=RED, fontweight="bold")
        if wrong[row]:
            ax.add_patch(Rectangle((x, y), 1, 1, fill=False, edgecolor=RED, linewidth=3))
    ax.set(xlim=(-0.05, columns * 1.1 - 0.05), ylim=(rows * (1 + headroom) - headroom + 0.05, 0.05 - headroom))
    ax.set_axis_off()
    return ax


def _caption(said: str, instead_of: str | None = None) -> str:
    """A class, and the true one if that differs, in lines that do not run into the next image's."""
    caption = plain(said, _NAME_LENGTH)
    if instead_of is not None:
        caption += f", not {plain(instead_of, _NAME_LENGTH)}"
    return textwrap.fill(caption, _CAPTION_LENGTH, break_long_words=False, break_on_hyphens=False)


@names_misspelt_options
def top_k(scores: object, k: int = 5, *, names: object = None, label: object = None, ax: Axes | None = None) -> Axes:
    """The likeliest classes of one row.

    Args:
        scores: A score for each class, or a `Result` with one row. Unless they sum to 1, they go through a softmax.
        k: How many classes to draw. Default: 5.
        names: The names of the classes in order, or a dict by class number. Default: the result's, or the numbers.
        label: The true class, whose bar is green: a number, a name or a one-hot row. Default: none.
        ax: The Axes to draw on. Default: those of a new figure.
    """
    positive(whole=True, k=k)
    values = _scores_of_one_row(classifiers.scores(scores))
    known = classifiers.class_names(scores)
    if names is None and known:
        names = {index: known.get(index, str(index)) for index in range(len(values))}
    name = classes.Names(names, len(values))
    true = None if label is None else _one_label(label, name, len(values))
    unit = "probability (%)"
    if not classifiers.are_probabilities(scores, values):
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


def _scores_of_one_row(scores: object) -> np.ndarray:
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


def _one_label(label: object, name: classes.Names, count: int) -> int:
    truth = classes.read_labels(data.as_rows(label, "label").reshape(1, -1), "label")
    index = name.indexes(truth.values, "label") if truth.is_text else truth.values
    classes.check_range(index, count)
    return int(index[0])


@names_misspelt_options
def confusion(labels: object, predictions: object, *, names: object = None, ax: Axes | None = None) -> Axes:
    """How often each true class was given each prediction.

    Args:
        labels: The true class of each row: a number, a name or a one-hot row.
        predictions: For each row a class or a score for each class, or a `Result`.
        names: The names of the classes in order, or a dict by class number. Default: the result's, or the numbers.
        ax: The Axes to draw on. Default: those of a new figure.
    """
    if labels is None or predictions is None:
        raise InputError("expected both labels and predictions, got None.")
    predictions, known = classifiers.predictions(predictions)
    given, remark = data.aligned(labels=labels, predictions=predictions)
    said, truth, name = classes.compare_both(given["predictions"], given["labels"], names, known)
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
        for row, column in np.argwhere(counts).tolist():
            colour = "black" if row == column else RED
            if counts[row, column] > counts.max() / 2:
                colour = "white"
            ax.text(column, row, counts[row, column], ha="center", va="center", color=colour, fontweight="bold")
    return ax


def _vectors(array: np.ndarray | None) -> np.ndarray:
    if array is None:
        raise InputError("expected one vector for each row, got None.")
    if array.ndim < 2 and not isinstance(array[0], np.ndarray):
        raise InputError(f"expected one vector for each row, got the shape {list(array.shape)}.")
    vectors = data.as_floats(data.as_table(array, "vectors", "one vector (pool over tokens first)"), "vectors")
    finite = np.isfinite(vectors).all(axis=1)
    if not finite.all():
        raise InputError(f"vectors: row {np.argmin(finite)} holds NaN or infinity. Leave it out.")
    return vectors


@names_misspelt_options
def similarity(vectors: object, texts: object = None, *, ax: Axes | None = None) -> Axes:
    """The cosine similarity of every pair of rows.

    Args:
        vectors: One vector for each row, or a `Result`.
        texts: A name for each row, shown for up to 25 rows. Default: none.
        ax: The Axes to draw on. Default: those of a new figure.
    """
    given, remark = data.aligned(vectors=vectors, texts=texts)
    array = _vectors(given.get("vectors"))
    row_texts = data.as_texts(given["texts"], "texts") if "texts" in given else []
    lengths = np.linalg.norm(array, axis=1, keepdims=True)
    unit = array / np.where(lengths > 0, lengths, 1)
    scores = unit @ unit.T
    count = len(unit)
    ax = axes(ax, (5.5, 4.5) if texts is None else (9, 4.8), f"Similarity of each pair{remark}", "row")
    image = ax.imshow(scores, cmap="Blues", aspect="auto", vmin=min(scores.min(), 0), vmax=1)
    ax.figure.colorbar(image, ax=ax, label="cosine similarity")

    row_numbers = data.partial_rows(vectors)
    if row_numbers is None:
        row_numbers = np.arange(count)
    places = range(0, count, 1 if count <= 25 else math.ceil(count / 10))
    ticks = [str(row_numbers[place]) for place in places]
    ax.set_xticks(places, ticks)
    if row_texts and count <= 25:
        ticks = [f"{plain(text, 55)}  {tick}" for text, tick in zip(row_texts, ticks, strict=True)]
    ax.set_yticks(places, ticks)
    if count <= 10:
        for (row, column), score in np.ndenumerate(scores):
            colour = "white" if score > 0.6 else "black"
            ax.text(column, row, f"{score:z.2f}", ha="center", va="center", fontsize=8, color=colour)
    return ax


@names_misspelt_options
def embeddings(vectors: object, groups: object = None, *, texts: object = None, ax: Axes | None = None) -> Axes:
    """Vectors on their first two principal components.

    Args:
        vectors: One vector for each row, or a `Result`.
        groups: The group of each row, which sets its colour: any value, or a one-hot row. Default: one group.
        texts: A text to write beside each point, where there is room for it. Default: none.
        ax: The Axes to draw on. Default: those of a new figure.
    """
    from .point_labels import PointLabels

    given, remark = data.aligned(vectors=vectors, groups=groups, texts=texts)
    array = _vectors(given.get("vectors"))
    members = np.array(_group_names(given["groups"]) if "groups" in given else [""] * len(array), object)
    row_texts = data.as_texts(given["texts"], "texts") if "texts" in given else []
    distinct = list(dict.fromkeys(members))

    points, shares = _principal_components(array)
    x = f"component 1 ({shares[0]:.0%} of the variance)"
    y = f"component 2 ({shares[1]:.0%} of the variance)"
    named = distinct[:_MOST_GROUPS_NAMED]
    width = 5 + 2 * max(legend_columns(map(legend_name, named)), 1)
    ax = axes(ax, (width, 4.6), f"Embeddings in two dimensions{remark}", x, y)
    for group, colour, marker in zip(distinct, itertools.cycle(PALETTE), itertools.cycle(_MARKERS)):
        own = points[members == group]
        label = legend_name(group) if group in named else None
        ax.scatter(own[:, 0], own[:, 1], color=colour, marker=marker, s=45, label=label)
    if row_texts:
        PointLabels(ax, points, [plain(text, 30) for text in row_texts], font_size=8, gap=5)
    if groups is not None:
        legend_beside(ax, title=f"{len(named)} of {len(distinct)} groups" if named != distinct else None)
    return ax


def _group_names(groups: np.ndarray) -> list[str]:
    is_one_hot = groups.size > len(groups)
    return data.as_texts(classes.read_labels(groups, "groups").values if is_one_hot else groups, "groups")


def _principal_components(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows on the first two components, and each component's share of the variance. A missing one is 0."""
    left, strengths, _ = np.linalg.svd(vectors - vectors.mean(axis=0), full_matrices=False)
    points = np.pad(left * strengths, ((0, 0), (0, 1)))[:, :2]
    shares = np.pad(strengths**2 / (np.sum(strengths**2) or 1), (0, 1))
    return points, shares
