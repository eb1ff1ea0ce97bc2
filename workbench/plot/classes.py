"""The classes that predictions and labels stand for. What could be read in two ways is refused."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

import numpy as np

from ..config.labels import is_shuffled_series
from ..errors import InputError
from .data import as_floats, as_rows, as_table, as_text, as_texts

# Triton's answer to top_k=: a score, the class's index and perhaps its label.
_RANKED = re.compile(r"-?(?:\d+\.\d{6}|inf|nan):(\d+)(?::\ufeff?(.*?)\r?)?")
_ONE_SCORE = (
    "For a model with one score, pass `logits > 0` or `probabilities > 0.5`; for several, one row of them each."
)


@dataclass
class Classes:
    values: np.ndarray  # one for each row: integers, booleans or text
    count: int | None = None  # of all classes, where scores tell it
    names: dict[int, str] | None = None  # as the server gave them

    @property
    def is_text(self) -> bool:
        return self.values.dtype == object


class Names:
    """The name of each class index."""

    def __init__(self, names: object, count: int | None = None) -> None:
        self.by_index = {} if names is None else _by_index(names)
        is_list = names is not None and not isinstance(names, Mapping)
        if is_list and count is not None and len(self.by_index) != count:
            raise InputError(f"names= has {len(self.by_index)} names, and there are {count} classes. Give one each.")

    def __call__(self, value: str | int | np.integer) -> str:
        if not self.by_index or isinstance(value, str):
            return str(value)
        if int(value) not in self.by_index:
            raise InputError(f"names= has {len(self.by_index)} names, and none for class {value}. Give one each.")
        return self.by_index[int(value)]

    def indexes(self, texts: np.ndarray, what: str) -> np.ndarray:
        """The class indexes that texts stand for: by name, or else as numerals."""
        known = {name: index for index, name in self.by_index.items()}
        distinct = dict.fromkeys(texts)
        if distinct.keys() <= known.keys():
            repeated = [name for index, name in self.by_index.items() if known[name] != index and name in distinct]
            if repeated:
                raise InputError(f"names= has {repeated[0]!r} twice, so {what} must be class numbers.")
            return np.array([known[text] for text in texts])
        if all(re.fullmatch(r"-?[0-9]{1,18}", text) for text in distinct):
            return np.array([int(text) for text in texts])
        stranger = next(text for text in distinct if text not in known)
        fix = "It is not among names=." if known else "Pass names=, with the name of each class in order."
        raise InputError(f"{what} has the text {stranger!r:.40}, to compare with class numbers. {fix}")


def _by_index(names: object) -> dict[int, str]:
    if isinstance(names, Mapping):
        try:
            return {int(index): as_text(name) for index, name in names.items()}
        except (TypeError, ValueError):
            raise InputError("names= takes a list in class order, or a dict from class number to name.") from None
    if is_shuffled_series(names):
        raise InputError("names= could go by place or by its index. Pass names.tolist() or names.to_dict().")
    rows = as_rows(list(names) if isinstance(names, str) else names, "names")
    return dict(enumerate(as_texts(rows, "names")))


def compare(
    predictions: np.ndarray | None, labels: np.ndarray | None, names: object, known: dict[int, str] | None = None
) -> tuple[np.ndarray | None, np.ndarray | None, Names]:
    """As `compare_both`, where either may be missing."""
    if predictions is not None and labels is not None:
        return compare_both(predictions, labels, names, known)
    if predictions is not None:
        said = _read_predictions(predictions, None)
        return said.values, None, Names(said.names or known if names is None else names, said.count)
    if labels is not None:
        truth = read_labels(labels, "labels")
        return None, truth.values, Names(names, truth.count)
    return None, None, Names(None)


def compare_both(
    predictions: np.ndarray, labels: np.ndarray, names: object, known: dict[int, str] | None = None
) -> tuple[np.ndarray, np.ndarray, Names]:
    """The predicted and the true classes, in a form in which equal classes are equal, and their names.

    `known` has the names that the model itself gives to some or all of its classes.
    """
    truth = read_labels(labels, "labels")
    said = _read_predictions(predictions, truth)
    said.names = said.names or known
    if names is None and said.names:
        if truth.is_text:
            texts = [said.names.get(index, str(index)) for index in said.values.tolist()]
            return np.array(texts, object), truth.values, Names(None)
        names = {int(index): str(index) for index in [*said.values, *truth.values]} | said.names
    if said.count and truth.count and said.count != truth.count:
        raise InputError(f"the predictions have {said.count} scores a row, and the one-hot labels {truth.count}.")
    name = Names(names, said.count or truth.count)
    if said.is_text and truth.is_text:
        return said.values, truth.values, name
    predicted = name.indexes(said.values, "predictions") if said.is_text else said.values
    true = name.indexes(truth.values, "labels") if truth.is_text else truth.values
    if said.count:
        check_range(true, said.count)
    if predicted.dtype != true.dtype:
        predicted, true = predicted.astype(int), true.astype(int)
    return predicted, true, name


def check_range(labels: np.ndarray, count: int) -> None:
    outside = labels[(labels < 0) | (labels >= count)]
    if outside.size:
        raise InputError(
            f"there is a label {outside[0]}, and the scores are for the classes 0 to {count - 1}. "
            "Number the labels from 0, and leave out rows that have none."
        )


def read_labels(array: np.ndarray, what: str) -> Classes:
    table = as_table(array, what, "one class")
    if table.shape[1] == 1:
        return Classes(_column(table[:, 0], what, "Pass class numbers or names."))
    shares = as_floats(table, what)
    tops = (shares == shares.max(axis=1, keepdims=True)).sum(axis=1)
    sound = (tops == 1) & (shares >= 0).all(axis=1) & (abs(shares.sum(axis=1) - 1) < 0.01)
    if not sound.all():
        raise InputError(
            f"{what}: row {np.argmin(sound)} has {table.shape[1]} values that are not one-hot. Pass one class a row."
        )
    return Classes(shares.argmax(axis=1), table.shape[1])


def _read_predictions(array: np.ndarray, truth: Classes | None) -> Classes:
    table = as_table(array, "predictions", "one class, or one score for each class,")
    if isinstance(table[0, 0], str | bytes):
        ranked = [_RANKED.fullmatch(as_text(item)) for item in table[:, 0]]
        matches = [match for match in ranked if match]
        if len(matches) == len(table):
            names = {int(match[1]): match[2] or match[1] for match in matches}
            labelled = any(match[2] for match in matches)
            return Classes(np.array([int(match[1]) for match in matches]), names=names if labelled else None)
    if table.shape[1] > 1:
        return Classes(_best(table), table.shape[1])

    classes = Classes(_column(table[:, 0], "predictions", _ONE_SCORE))
    if table.dtype.kind == "f":  # whole numbers, which may be scores all the same
        true = set() if truth is None or truth.is_text else set(truth.values.tolist())
        two_classes = bool(true) and true <= {0, 1}
        for value in set(classes.values.tolist()) - true:
            if value < 0 or (two_classes and value > 1):
                raise InputError(f"predictions: expected classes, got the score {value:.1f}. {_ONE_SCORE}")
    return classes


def _best(table: np.ndarray) -> np.ndarray:
    """The class with the highest score in each row."""
    scores = as_floats(table, "predictions")
    if np.isnan(scores).any():
        raise InputError(f"predictions: row {np.isnan(scores).any(axis=1).argmax()} has a score of NaN. Leave it out.")
    one_hot = np.isin(scores, (0, 1)).all() and (scores.sum(axis=1) == 1).all()
    if table.dtype == bool and not one_hot:
        raise InputError("predictions: expected one class for each row, got several or none. Pass the scores.")
    could_be_indexes = table.dtype.kind in "iu" and table.dtype.itemsize >= 4  # narrower ones are quantized scores
    if could_be_indexes and not one_hot and scores.min() >= 0 and np.diff(np.sort(scores, axis=1), axis=1).all():
        raise InputError(
            f"predictions: {table.shape[1]} integers a row could be scores or the best classes in order. "
            "Pass predictions.astype(float) for scores, or predictions[:, 0] for classes."
        )
    return scores.argmax(axis=1)


def _column(values: np.ndarray, what: str, fix: str) -> np.ndarray:
    """One class for each row, as integers, booleans or an object array of `str`."""
    if values.dtype.kind in "biu":
        return values
    items = values.tolist()
    if all(isinstance(item, str | bytes) for item in items):
        return np.array([as_text(item) for item in items], object)
    if all(isinstance(item, bool | np.bool_) for item in items):
        return np.array(items)
    has_text = any(isinstance(item, str | bytes) for item in items)
    for row, item in enumerate(items):
        is_class = isinstance(item, str | bytes) if has_text else _is_whole(item)
        if not is_class:
            raise InputError(f"{what}: expected a class for each row, got {item!r:.40} in row {row}. {fix}")
    return np.array(items).astype(int)


def _is_whole(item: object) -> bool:
    return isinstance(item, Real) and float(item).is_integer() and abs(float(item)) < 2**63
