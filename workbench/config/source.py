"""A configuration's text: protobuf parses it, and this explains its errors and finds the line of each field."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import DataType, ModelConfig

from ..errors import nearest
from .faults import Fault, warning

_STRING = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""
_TOKEN = re.compile(rf"#.*|{_STRING}|[\w.+-]+|\n|\S", re.ASCII)
_PLACEHOLDER = r"\$\{[^}\n]*\}|\{\{[^{}\n]*\}\}|\{%.*?%\}"
_BARE = r"\$\w+|<[A-Za-z_][\w -]*>|@\w+@|%\(\w+\)[sd]|%[sd]\b|\{[A-Za-z_]\w*\}"  # only out of quotes
_SPECIAL = re.compile(rf"(#.*)|({_STRING})|({_PLACEHOLDER}|{_BARE})|([^\x00-\x7f])")
_TYPE_NAMES = {"BYTES": "STRING", "FLOAT": "FP32", "FLOAT32": "FP32", "FLOAT16": "FP16", "DOUBLE": "FP64"}


def parse(text: str) -> tuple[Any, list[Fault]]:
    """The message, or None if Triton could not parse the text, and the faults in the text itself, errors first."""
    faults = sorted(_special(text), key=lambda fault: fault.severity)
    if faults and faults[0].severity == "error":
        return None, faults
    try:
        return text_format.Parse(text, ModelConfig()), faults
    except text_format.ParseError as error:
        return None, [_explain(error, text), *faults]
    except (ValueError, RecursionError) as error:
        return None, [Fault(1, f"Syntax: {error}.", "Mend the text."), *faults]


def _special(text: str) -> Iterator[Fault]:
    """Unfilled placeholders, and characters that Python's parser would pass over but Triton's does not."""
    for number, line in enumerate(text.split("\n"), 1):
        for _, string, placeholder, stray in _SPECIAL.findall(line):
            if placeholder:
                yield Fault(number, f"Unfilled template placeholder {placeholder}.", "Fill in its value.")
            if stray:
                yield Fault(number, f"Stray character {stray!r} (U+{ord(stray):04X}).", "Retype it in plain ASCII.")
            for found in re.findall(rf"{_PLACEHOLDER}|^.<[A-Z_]+>.$", string):
                yield warning(number, f"Unfilled template placeholder {found} in a string.", "Fill in its value.")


def _explain(error: Any, text: str) -> Fault:
    message = re.sub(r"^\d+:\d+ : ('.*?': )?", "", str(error), flags=re.DOTALL).replace("inference.", "").rstrip(".")
    fix = "Look for a missing or extra comma, colon, quote or bracket here or just before."
    if match := re.search(r'Enum type "(.+)" has no value named (\S+)', message):
        enum = ModelConfig.DESCRIPTOR.file.pool.FindEnumTypeByName(f"inference.{match[1]}")
        bare = match[2].strip("\"'").upper().removeprefix("TYPE_")
        meant = f"TYPE_{_TYPE_NAMES.get(bare, bare)}"
        fix = f"Write {meant}." if meant in DataType.keys() else nearest(match[2], enum.values_by_name)  # noqa: SIM118
    elif match := re.search(r'Message type "(.+)" has no field named "(.+)"', message):
        holder = ModelConfig.DESCRIPTOR.file.pool.FindMessageTypeByName(f"inference.{match[1]}")
        fix = nearest(match[2], holder.fields_by_name)
    elif re.search(r"parse (integer|float): [A-Za-z_]", message):
        fix = "If that is an unfilled template placeholder, fill in its number."
    elif "multiple" in message or "oneof" in message:
        fix = "Keep only one of them."
    return Fault(error.GetLine() or text.rstrip().count("\n") + 1, f"Syntax: {message}.", fix)


class Lines:
    """Where each field stands in text that parses. A map entry's path has its key: `step[0].input_map[x]`."""

    def __init__(self, text: str) -> None:
        self._text = text

    @cached_property
    def _places(self) -> list[tuple[str, int]]:
        places, line = [], 1
        stack: list[tuple[str, str, Counter[str]]] = []
        prefix, field, counts, expects_value, listing = "", "", Counter[str](), False, False
        for token in _TOKEN.findall(self._text):
            if token == "\n":
                line += 1
            elif token in "{<":
                path = f"{prefix}{field}[{counts[field]}]"
                places.append((path, line))
                counts[field] += 1
                stack.append((prefix, field, counts))
                prefix, counts, expects_value, listing = path + ".", Counter(), False, False
            elif token in "}>":
                prefix, field, counts = stack.pop()
            elif token in "[]":
                listing, expects_value = token == "[", False
            elif token == ":":
                expects_value = True
            elif token[0] in "#,;":
                continue
            elif expects_value or listing or token[0] in "\"'":
                if field == "key" and expects_value and stack:
                    key = token.strip("\"'")
                    places.append((f"{stack[-1][0]}{stack[-1][1]}[key={key}]", line))
                expects_value = False
            else:
                field = token
                places.append((prefix + field, line))
        return places

    def find(self, path: str | int) -> int:
        """The line of a field or, if it is not written, of the nearest one that holds it."""
        if isinstance(path, int):
            return path
        lines: dict[str, int] = {}
        for place, line in self._places:
            lines.setdefault(place, line)
        parts = re.findall(r"\w+(?:\[[^\]]*\])?", path)
        while parts:
            full = [part if part.endswith("]") else part + "[0]" for part in parts[:-1]]
            if (key := ".".join([*full, parts[-1]])) in lines:
                return lines[key]
            parts.pop()
        return 1

    def repeated_keys(self) -> Iterator[Fault]:
        if len(re.findall(r"\bkey\b", self._text)) < 2:
            return
        seen = set()
        for place, line in self._places:
            if (match := re.search(r"(\w+)\[key=(.*)\]$", place)) and place in seen:
                problem = f"The key {match[2]!r} is in {match[1]} twice, and only the last one counts."
                yield warning(line, problem, "Keep one of them.")
            seen.add(place)
