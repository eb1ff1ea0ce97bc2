"""The spans that a token classifier finds in a text, read from its JSON or from a transformers pipeline's dicts."""

from __future__ import annotations

import json
import math
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError
from .data import as_text

_LABEL_KEYS = ("label", "entity_group", "entity")


class Span(NamedTuple):
    start: int  # in characters
    end: int
    label: str
    score: float = math.nan


def is_span(value: object) -> bool:
    return isinstance(value, Mapping) and "start" in value and "end" in value


def read(value: Any) -> list[Span]:
    """One text's spans, in the order of their places."""
    if isinstance(value, np.ndarray) and value.size == 1 and not is_span(value.item()):
        value = value.item()
    if isinstance(value, str | bytes):
        try:
            value = json.loads(value)
        except ValueError:
            raise InputError(f"expected a JSON list of entities, got {value!r:.60}.") from None
    if not isinstance(value, list | tuple | np.ndarray):
        raise InputError(f"expected a list of entities, got {value!r:.60}.")
    return sorted(map(_span, value))


def _span(entity: Any) -> Span:
    try:
        label = next(entity[key] for key in _LABEL_KEYS if key in entity)
        start, end = operator.index(entity["start"]), operator.index(entity["end"])
        return Span(start, end, as_text(label), float(entity.get("score", math.nan)))
    except (StopIteration, LookupError, TypeError, ValueError):
        raise InputError(f"expected an entity with a label, a start and an end, got {entity!r:.80}.") from None


def as_json(spans: list[Span]) -> str:
    """In the form that an imported token classifier gives."""
    return json.dumps([span._asdict() for span in spans])
