"""Which of a classifier's several outputs holds its prediction, and what its classes are called."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from .data import as_rows, as_texts, chosen

_CLASSES = ("label", "labels")
_SCORES = ("scores", "probabilities", "logits")


def predictions(value: object) -> tuple[object, dict[int, str] | None]:
    """The output to judge a result by, and the class names that the result tells. Other values are left as they are.

    The scores stand for a `label` that is just the name of the best, since class numbers can be compared with them too.
    """
    if not isinstance(value, Mapping):
        return value, None
    names = class_names(value)
    return (scores(value), names) if names else (chosen(value, (*_CLASSES, *_SCORES)), None)


def scores(value: object) -> object:
    """The output with a score for each class."""
    return chosen(value, _SCORES) if isinstance(value, Mapping) else value


def class_names(result: object) -> dict[int, str] | None:
    """The names by class number: all of the label file if the rows bear it out, or else those that some row has won."""
    if not isinstance(result, Mapping) or "label" not in result or "scores" not in result:
        return None
    labels, table = as_rows(result["label"], "label"), as_rows(result["scores"], "scores")
    if table.ndim != 2 or table.dtype == object or not labels.size or not isinstance(labels.flat[0], str | bytes):
        return None
    pairs = set(zip(table.argmax(axis=1).tolist(), as_texts(labels, "label"), strict=True))
    won = dict(pairs)
    if len(won) < len(pairs) or table.shape[1] < 2:  # the label is more than the name of the best score
        return None
    listed = dict(enumerate(getattr(result, "class_names", ())))
    return listed if len(listed) == table.shape[1] and won.items() <= listed.items() else won


def are_probabilities(result: object, values: np.ndarray) -> bool:
    """Whether one row's scores need no softmax. A multi-label model's do not sum to 1, but `score` is the best."""
    if values.min() < 0:
        return False
    has_best = isinstance(result, Mapping) and "score" in result and np.allclose(result["score"], values.max())
    return bool(abs(values.sum() - 1) <= 1e-2 or (has_best and values.max() <= 1))
