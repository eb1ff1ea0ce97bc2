"""Options and output that the commands share."""

import json
import math
from typing import Annotated

import numpy as np
import typer

from ..errors import InputError

Json = Annotated[bool, typer.Option("--json", help="Print JSON for scripts.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace files that exist.")]


def plain(value: object) -> object:
    """Strict JSON's values: no NaN, bytes or arrays. Bytes that are not UTF-8 keep their value as surrogate escapes."""
    if isinstance(value, np.ndarray | np.generic):
        simple = value.dtype.kind in "biu" or (value.dtype.kind == "f" and math.isfinite(value.sum(dtype=float)))
        return value.tolist() if simple else plain(value.tolist())
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def show(as_json: bool, data: object, text: object) -> None:
    print(json.dumps(plain(data), default=str) if as_json else text, flush=True)


def numbers(text: str, option: str) -> list[float]:
    try:
        return [int(part) if part.strip().lstrip("-").isdigit() else float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"{option} takes numbers with commas between them, got {text!r}.") from None


def shapes(entries: list[str] | None) -> dict[str, list[int]]:
    """The values of `--shape`, by input name."""
    found = {}
    for entry in entries or ():
        name, _, text = entry.rpartition(":")
        sizes = [size.strip() for size in text.split(",")]
        if not name or not all(size.isdecimal() for size in sizes):
            raise InputError(f"--shape takes an input's name and its sizes, such as x:3,224,224, got {entry!r}.")
        found[name] = [int(size) for size in sizes]
    return found
