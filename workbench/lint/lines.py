"""The line of each field in a configuration's text. Protobuf's parser keeps none."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ..config.faults import Faults, warning
from ..config.source import STRING

_TOKEN = re.compile(rf"#.*|{STRING}|[\w.+-]+|\n|\S", re.ASCII)


@dataclass
class _Message:
    """A message whose closing bracket has not come yet."""

    prefix: str  # its path and a dot
    counts: Counter[str]  # how many messages each of its fields has had
    field: str = ""  # the field that is being read

    @property
    def field_path(self) -> str:
        return self.prefix + self.field


def _places(text: str) -> Iterator[tuple[str, int]]:
    """The path and the line of each field, message and map key."""
    line = 1
    opened = [_Message("", Counter())]
    after_colon = False
    in_list = False
    for token in _TOKEN.findall(text):
        message = opened[-1]
        if token == "\n":
            line += 1
        elif token in ("{", "<"):
            path = f"{message.field_path}[{message.counts[message.field]}]"
            yield path, line
            message.counts[message.field] += 1
            opened.append(_Message(f"{path}.", Counter()))
            after_colon = False
            in_list = False
        elif token in ("}", ">"):
            opened.pop()
        elif token in ("[", "]"):
            in_list = token == "["
            after_colon = False
        elif token == ":":
            after_colon = True
        elif token.startswith(("#", ",", ";")):
            continue
        elif after_colon or in_list or token.startswith(('"', "'")):  # a value
            if message.field == "key" and after_colon and len(opened) > 1:
                key = token.strip("\"'")
                yield f"{opened[-2].field_path}[key={key}]", line
            after_colon = False
        else:
            message.field = token
            yield message.field_path, line


class Lines:
    """Where each field stands in text that parses. A map entry's path has its key: `step[0].input_map[key=x]`."""

    def __init__(self, text: str) -> None:
        self._text = text

    @cached_property
    def _places(self) -> list[tuple[str, int]]:
        return list(_places(self._text))

    @cached_property
    def _first_lines(self) -> dict[str, int]:
        return dict(reversed(self._places))

    def find(self, path: str | int) -> int:
        """The line of a field or, if it is not written, of the nearest one that holds it."""
        if isinstance(path, int):
            return path
        parts = re.findall(r"\w+(?:\[[^\]]*\])?", path)
        while parts:
            holders = [part if part.endswith("]") else f"{part}[0]" for part in parts[:-1]]
            place = ".".join([*holders, parts[-1]])
            if place in self._first_lines:
                return self._first_lines[place]
            parts.pop()
        return 1

    def repeated_keys(self) -> Faults:
        if len(re.findall(r"\bkey\b", self._text)) < 2:  # most configs need no scan
            return
        seen = set()
        for place, line in self._places:
            entry = re.search(r"(\w+)\[key=(.*)\]$", place)
            if entry and place in seen:
                field, key = entry.groups()
                yield warning(
                    line, f"The key {key!r} is in {field} twice, and only the last one counts.", "Keep one of them."
                )
            seen.add(place)
