"""Label files: one class name a line, counted from 0."""

from __future__ import annotations

import codecs
import math
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelOutput

from .._helpers import files
from .._helpers.files import StrPath
from ..errors import ConfigError, FormatError, unknown
from .faults import Faults, warning

MAX_BYTES = 2**26


def class_counts(output: ModelOutput) -> list[int]:
    """The numbers of labels that fit an output: its last axis, or all of its values. Empty if they are open."""
    dims = list(output.dims)
    if not dims or dims[-1] < 1:
        return []
    if min(dims) < 1:
        return [dims[-1]]
    return [math.prod(dims), dims[-1]]


def read(path: StrPath, output: ModelOutput) -> list[str]:
    # Not splitlines(), which also splits at form feeds and U+2028, where Triton does not.
    return _without_blank_end(files.read_text(path, MAX_BYTES).split("\n"), output)


def _without_blank_end(lines: list[str], output: ModelOutput) -> list[str]:
    counts = class_counts(output)
    while lines and not lines[-1].strip():
        if lines[-1] and len(lines) in counts:  # an alphabet may end with the space
            break
        lines.pop()
    return lines


def attach(proto: ModelConfig, labels: object) -> dict[str, list[str]]:
    """Name a label file in each output that the `labels` option is for, and return the lines of each file."""
    outputs = {output.name: output for output in proto.output}
    contents = {}
    for name, value in _by_output(labels, list(outputs)).items():
        filename = "labels.txt" if len(outputs) == 1 else f"labels_{list(outputs).index(name)}.txt"
        outputs[name].label_filename = filename
        contents[filename] = _names(value, outputs[name])
    return contents


def _by_output(labels: object, outputs: list[str]) -> Mapping[str, object]:
    """A dict is by output if all its keys name outputs. Exporters do give outputs names such as "495"."""
    if isinstance(labels, Mapping):
        strangers = [key for key in labels if key not in outputs]
        if not strangers:
            return labels
        if not _is_by_class(labels) and not _is_by_label(labels):
            raise unknown("output", strangers[0], outputs)
    if len(outputs) != 1:
        raise ConfigError(f"say which of {outputs} the labels are for: labels={{output: labels}}.")
    return {outputs[0]: labels}


def _is_number(value: object) -> bool:
    """Whether it is an integer, or one that JSON has turned into text."""
    return re.fullmatch(r"-?[0-9]{1,18}", str(value)) is not None


def _is_by_class(labels: Mapping[object, object]) -> bool:
    """Whether it is like Hugging Face's `id2label`."""
    names_are_single = all(isinstance(name, str | bytes) or not isinstance(name, Iterable) for name in labels.values())
    return names_are_single and all(map(_is_number, labels))


def _is_by_label(labels: Mapping[object, object]) -> bool:
    """Whether it is like Hugging Face's `label2id`."""
    return all(map(_is_number, labels.values()))


def _names(labels: object, output: ModelOutput) -> list[str]:
    """The labels of one output, from a file, a list, or a dict by class number."""
    if isinstance(labels, str | os.PathLike):
        return _from_file(labels, output)
    is_table = hasattr(labels, "columns")  # iterating would give the names of its columns
    if is_table or isinstance(labels, set | frozenset | bytes) or not isinstance(labels, Iterable):
        raise ConfigError(
            f"the labels of {output.name!r} are a file, a list in the order of the classes, or a dict from class "
            f"number to name, got {type(labels).__name__}."
        )
    if isinstance(labels, Mapping):
        labels = _in_class_order(labels, output)
    elif is_shuffled_series(labels):
        raise ConfigError(
            f"the labels of {output.name!r} could go by place or by their index. "
            "Pass labels.tolist() or labels.to_dict()."
        )
    return _without_blank_end([_clean(label) for label in labels], output)


def is_shuffled_series(names: object) -> bool:
    """Whether it is a pandas object whose index holds the numbers from 0 in another order."""
    if not (hasattr(names, "iloc") and hasattr(names, "index")):
        return False
    index = list(names.index)
    places = list(range(len(index)))
    return index != places and set(index) == set(places)


def _from_file(path: StrPath, output: ModelOutput) -> list[str]:
    if Path(path).suffix.lower() == ".json":
        raise ConfigError(
            f"{path} is JSON, and a label file has one class name a line. Read it with json.load, and pass its list "
            f"of names or its id2label as the labels of {output.name!r}."
        )
    names = read(path, output)
    if not names:
        raise ConfigError(f"{path} holds no labels for {output.name!r}. Write one class name a line.")
    return names


def _in_class_order(labels: Mapping[object, object], output: ModelOutput) -> list[object]:
    subject = f"the labels of {output.name!r}"
    if not _is_by_class(labels):
        raise ConfigError(
            f"{subject} must go from class number to name, as in {{0: 'cat', 1: 'dog'}}, got {labels!r:.60}. "
            "Turn a dict by name around with {number: name for name, number in labels.items()}."
        )
    by_number = {int(str(key)): name for key, name in labels.items()}
    if len(by_number) < len(labels):
        raise ConfigError(f"{subject} have a class twice, in keys such as 0 and '0'. Give each class one name.")
    if min(by_number, default=0) < 0:
        raise ConfigError(f"{subject} have the class {min(by_number)}, but classes count from 0. Leave it out.")
    count = max(len(by_number), 1)
    if len(output.dims) == 1:  # with more axes, any of them could count the classes
        count = max(count, output.dims[0])
    missing = next((number for number in range(count) if number not in by_number), None)
    if missing is not None:
        raise ConfigError(
            f"{subject} have no name for class {missing}. "
            f"Number the classes from 0 to {count - 1}, in the order of the scores, and name each."
        )
    return [by_number[number] for number in range(count)]


def _clean(label: object) -> str:
    text = files.decode_text(label, "a label") if isinstance(label, bytes) else str(label)
    text = text.removeprefix("\ufeff").rstrip("\r\n")
    if "\n" in text or "\r" in text:
        raise ConfigError(f"the label {text!r:.60} has a line break, which would shift the labels after it.")
    return text


def encode(labels: Iterable[str]) -> bytes:
    return "".join(f"{_clean(label)}\n" for label in labels).encode()


def _count_faults(at: str, output: ModelOutput, labels: list[str]) -> Faults:
    counts = class_counts(output)
    if counts and len(labels) not in counts:
        problem = f"{output.label_filename!r} has {len(labels)} label(s), but {output.name!r} has {counts[0]} classes."
        yield warning(at, problem, "Give one line for each class, in order, with no header.")


def file_faults(at: str, output: ModelOutput, file: Path) -> Faults:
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
