"""A configuration's text: parsing and writing it, and explaining its syntax errors."""

from __future__ import annotations

import re
from collections.abc import Iterator

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import DataType, ModelConfig

from ..errors import nearest
from .faults import Fault, warning

STRING = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""
_PLACEHOLDER = r"\$\{[^}\n]*\}|\{\{[^{}\n]*\}\}|\{%.*?%\}"
_BARE = r"\$\w+|<[A-Za-z_][\w -]*>|@\w+@|%\(\w+\)[sd]|%[sd]\b|\{[A-Za-z_]\w*\}"  # only out of quotes
_SPECIAL = re.compile(rf"(#.*)|({STRING})|({_PLACEHOLDER}|{_BARE})|([^\x00-\x7f])")
_TYPE_NAMES = {"BYTES": "STRING", "FLOAT": "FP32", "FLOAT32": "FP32", "FLOAT16": "FP16", "DOUBLE": "FP64"}


def parse(text: str) -> tuple[ModelConfig | None, list[Fault]]:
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


def render(proto: ModelConfig) -> str:
    """The pbtxt, with short messages on one line."""
    text = text_format.MessageToString(proto, use_short_repeated_primitives=True, use_index_order=True)
    text = re.sub(r"\{\n\s*\}", "{}", text)  # no field
    text = re.sub(r"\{\n\s*(key: .*)\n\s*(value: .*)\n\s*\}", r"{ \1 \2 }", text)  # a map's entry
    return re.sub(r"\{\n\s*(.*)\n\s*\}", r"{ \1 }", text)  # one field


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


def _explain(error: text_format.ParseError, text: str) -> Fault:
    message = re.sub(r"^\d+:\d+ : ('.*?': )?", "", str(error), flags=re.DOTALL)  # without the place and the quoted line
    message = message.replace("inference.", "").rstrip(".")
    last_line = text.rstrip().count("\n") + 1
    return Fault(error.GetLine() or last_line, f"Syntax: {message}.", _fix(message))


def _fix(message: str) -> str:
    """What to do about one of protobuf's errors, which differ only in their words."""
    pool = ModelConfig.DESCRIPTOR.file.pool
    unknown_value = re.search(r'Enum type "(.+)" has no value named (\S+)', message)
    if unknown_value:
        enum, value = unknown_value.groups()
        bare = value.strip("\"'").upper().removeprefix("TYPE_")
        meant = f"TYPE_{_TYPE_NAMES.get(bare, bare)}"
        if meant in DataType.DESCRIPTOR.values_by_name:
            return f"Write {meant}."
        return nearest(value, pool.FindEnumTypeByName(f"inference.{enum}").values_by_name)
    unknown_field = re.search(r'Message type "(.+)" has no field named "(.+)"', message)
    if unknown_field:
        holder, name = unknown_field.groups()
        return nearest(name, pool.FindMessageTypeByName(f"inference.{holder}").fields_by_name)
    if re.search(r"parse (integer|float): [A-Za-z_]", message):
        return "If that is an unfilled template placeholder, fill in its number."
    if "multiple" in message or "oneof" in message:
        return "Keep only one of them."
    return "Look for a missing or extra comma, colon, quote or bracket here or just before."
