"""A classifier's predictions beside the true labels, in a form that can be compared between models."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..client.model import Model, caller_of
from ..client.result import Result
from ..errors import InputError, ModelError
from ..plot import classes, classifiers
from ..plot.data import as_rows


class Judged(NamedTuple):
    predicted: np.ndarray  # class names if the labels are names, and else class numbers
    true: np.ndarray
    names: dict[int, str]  # the model's own, as far as they are known


def judge(answers: object, known: dict[int, str], labels: np.ndarray, names: object) -> Judged:
    """`known` are the class names that the model has, and `names` those that the user gave."""
    rows = as_rows(answers, "predictions")
    if len(rows) != len(labels):
        raise InputError(f"there are {len(rows)} predictions for {len(labels)} labels.")
    if known and names is not None and set(known.values()) <= set(classes.Names(names).by_index.values()):
        # The model's classes may stand in another order than the user's.
        best, _, name = classes.compare(rows, None, None, known)
        rows = as_rows([name(index) for index in np.asarray(best)], "predictions")
    predicted, true, name = classes.compare_both(rows, labels, names, known)
    if classes.read_labels(labels, "labels").is_text:
        predicted, true = (np.array([name(value) for value in side], object) for side in (predicted, true))
        knows_all = names is None and len(known) == np.size(rows[0])
        _refuse_strangers(set(predicted), set(true), known if knows_all else {})
    elif names is None and any(text.isdecimal() and int(text) != index for index, text in known.items()):
        raise InputError(
            f"its classes are named {_some(known.values())}, so the labels could be those names or their places. "
            "Pass names as text, or say what the numbers stand for with names=."
        )
    if not set(predicted.tolist()) & set(true.tolist()):
        raise InputError(
            f"no prediction is among the labels: it gave {_some(predicted.tolist())}, and the labels are "
            f"{_some(true.tolist())}. Rename the labels, or pass names= with the name of each class in order."
        )
    return Judged(predicted, true, known)


def _refuse_strangers(predicted: set[str], true: set[str], every_class: dict[int, str]) -> None:
    """A label that the model can never give would count as its mistake in every row."""
    spellings = {name.strip().casefold() for name in predicted}
    for label in sorted(true - predicted):
        is_stranger = label not in every_class.values() if every_class else label.strip().casefold() in spellings
        if is_stranger:
            raise InputError(
                f"the label {label!r} is none of its classes, {_some(every_class.values() or predicted)}. "
                "Rename the labels, or pass names= with the name of each class in order."
            )


def _some(values: Iterable[Any]) -> str:
    distinct = sorted(set(values))
    return ", ".join(map(repr, distinct[:8])) + (", ..." if len(distinct) > 8 else "")


def predictions(
    model: Model, result: Result, first_row: dict[str, object], options: dict[str, Any]
) -> tuple[object, dict[int, str]]:
    """The output that holds the model's prediction, and the names of its classes."""
    chosen, known = classifiers.predictions(result)
    assert isinstance(chosen, Result | dict)
    if len(chosen) != 1:
        raise InputError(
            f"it is not clear which of the outputs {list(result)} is the prediction. "
            "Say it with predict=, as in predict=lambda result: result[name]."
        )
    [(output, scores)] = chosen.items()
    count = np.size(scores[0])
    caller = caller_of(model)
    may_have_file = output in caller.signature.label_files or bool(caller.description.steps)  # a step's is passed on
    if may_have_file and count > max(len(known or ()), 1):
        # Triton gives the names in a label file only with a ranking. A local model has none to give.
        with contextlib.suppress(InputError, ModelError):
            every_class: dict[str, Any] = options | {"outputs": output, "top_k": count}
            ranking = model.map(first_row, **every_class).labels()
            listed = ranking.dropna().set_index("index")["label"].to_dict()
            known = listed | (known or {})
    return chosen, known or {}


def require_one_order(judged: Mapping[str, Judged]) -> None:
    """Class numbers mean one thing only if the last model numbers its classes like those before it."""
    *earlier, (_, last) = judged.items()
    for title, other in earlier:
        places = {name: index for index, name in other.names.items()}
        for index, name in last.names.items():
            if name in places and other.names.get(index) != name:
                raise InputError(
                    f"{name!r} is its class {index}, and class {places[name]} of {title!r}. "
                    "Pass the labels as names, or say what the numbers stand for with names=."
                )
