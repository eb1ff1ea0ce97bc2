"""Label files: one class name a line, counted from 0."""

from __future__ import annotations

import codecs
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .._helpers import files
from .._helpers.files import StrPath
from ..errors import ConfigError, FormatError
from .faults import Faults, warning

MAX_BYTES = 2**26


def class_counts(output: Any) -> list[int]:
    """The numbers of labels that fit an output: its last axis, or all of its values. Empty if they are open."""
    dims = list(output.dims)
    if not dims or dims[-1] < 1:
        return []
    if min(dims) < 1:
        return [dims[-1]]
    return [math.prod(dims), dims[-1]]


def read(path: StrPath, output: Any) -> list[str]:
    # Not splitlines(), which also splits at form feeds and U+2028, where Triton does not.
    return _without_blank_end(files.read_text(path, MAX_BYTES).split("\n"), output)


def _without_blank_end(lines: list[str], output: Any) -> list[str]:
    counts = class_counts(output)
    while lines and not lines[-1].strip():
        if lines[-1] and len(lines) in counts:  # an alphabet may end with the space
            break
        lines.pop()
    return lines


def given(labels: StrPath | Iterable[Any], output: Any) -> list[str]:
    """The labels of an output, from a file or from the names themselves."""
    if isinstance(labels, str | os.PathLike):
        names = read(labels, output)
        if not names:
            raise ConfigError(f"{labels} holds no labels for {output.name!r}. Write one class name a line.")
        return names
    if isinstance(labels, set | frozenset | bytes) or not isinstance(labels, Iterable):
        raise ConfigError(
            f"the labels of {output.name!r} are a file, or a list in the order of the classes, "
            f"got {type(labels).__name__}."
        )
    return _without_blank_end([_clean(label) for label in labels], output)


def _clean(label: object) -> str:
    text = files.decode_text(label, "a label") if isinstance(label, bytes) else str(label)
    text = text.removeprefix("\ufeff").rstrip("\r\n")
    if "\n" in text or "\r" in text:
        raise ConfigError(f"the label {text!r:.60} has a line break, which would shift the labels after it.")
    return text


def encode(labels: Iterable[str]) -> bytes:
    return "".join(f"{_clean(label)}\n" for label in labels).encode()


def _count_faults(at: str, output: Any, labels: list[str]) -> Faults:
    counts = class_counts(output)
    if counts and len(labels) not in counts:
        problem = f"{output.label_filename!r} has {len(labels)} label(s), but {output.name!r} has {counts[0]} classes."
        yield warning(at, problem, "Give one line for each class, in order, with no header.")


def file_faults(at: str, output: Any, file: Path) -> Faults:
    """Triton takes each line's bytes as they are, so none of these stops a load."""
    name = output.label_filename
    try:
        labels = read(file, output)
    except FormatError as error:
        yield warning(at, "The labels cannot be read:", str(error))
        return
    raw = files.read_bytes(file)
    if raw.startswith(codecs.BOM_UTF8):
        problem = f"{name!r} starts with a byte-order mark, which becomes part of the first label."
        yield warning(at, problem, "Save it as UTF-8 without BOM.")
    if b"\r" in raw:
        problem = f"{name!r} has carriage returns (CRLF line ends), which become part of the labels."
        yield warning(at, problem, "Save it with LF line ends.")
    padded = [number for number, label in enumerate(labels, 1) if label.strip() and label != label.rstrip(" \t")]
    if padded:
        problem = f"Line {padded[0]} of {name!r} ends in a space, which becomes part of the label."
        yield warning(at, problem, "Remove it, unless it is meant.")
    yield from _count_faults(at, output, labels)
