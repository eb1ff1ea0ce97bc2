"""Putting the rows of several files together: one after another, or side by side."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np

from ...errors import InputError
from .target import Column, Part


def combine(parts: Sequence[Part]) -> Part:
    """Join files that hold the same inputs, or pair the rows of files that hold different ones."""
    if len(parts) == 1:
        return parts[0]
    if all(part.columns.keys() == parts[0].columns.keys() for part in parts):
        return _join(parts)
    return _pair(parts)


def _join(parts: Sequence[Part]) -> Part:
    joined = Part(_concatenate([part.columns for part in parts]), [note for part in parts for note in part.notes])
    if any(part.names for part in parts):
        for part in parts:
            joined.names += part.names or [part.path.name] * part.row_count

    if any(part.sequences for part in parts):
        start = 0
        for part in parts:
            if not part.sequences:
                raise InputError(f"{part.path} holds no sequences, and another of the files does. Read them apart.")
            joined.sequences += [range(start + rows.start, start + rows.stop) for rows in part.sequences]
            start += part.row_count

    if all(part.expected.keys() == parts[0].expected.keys() for part in parts):
        joined.expected = _concatenate([part.expected for part in parts])
    else:
        joined.notes.append("The files do not all have the same validation data, so .expected is empty after all.")
    return joined


def _concatenate(tables: Sequence[dict[str, Column]]) -> dict[str, Column]:
    joined: dict[str, Column] = {}
    for name in tables[0]:
        columns = [table[name] for table in tables]
        if all(isinstance(column, np.ndarray) for column in columns) and len({c[0].shape for c in columns}) == 1:
            joined[name] = np.concatenate(columns)
        else:
            joined[name] = [np.asarray(row) for column in columns for row in column]
    return joined


def _pair(parts: Sequence[Part]) -> Part:
    for first, second in itertools.combinations(parts, 2):
        _check_inputs(first, second)
        _check_lines(first, second)
        _check_file_names(first, second)
        _check_rows(first, second)
    paired = Part({})
    for part in parts:
        paired.columns |= part.columns
        paired.expected |= part.expected
        paired.notes += part.notes
        paired.names = paired.names or part.names
        paired.sequences = paired.sequences or part.sequences
    return paired


def _check_inputs(first: Part, second: Part) -> None:
    shared = [name for name in first.columns if name in second.columns]
    if shared:
        raise InputError(
            f"{first.path} and {second.path} both hold input {shared[0]!r}. Pass a dict with one file for each input."
        )


def _check_lines(first: Part, second: Part) -> None:
    """A line that is blank in one text file alone would shift all the rows after it."""
    shared_lines = min(first.line_count, second.line_count)
    differing = [line for line in set(first.blank_lines) ^ set(second.blank_lines) if line <= shared_lines]
    if differing:
        line = min(differing)
        blank, filled = (first, second) if line in first.blank_lines else (second, first)
        raise InputError(
            f"line {line} is blank in {blank.path} but not in {filled.path}, so their lines cannot be paired. "
            "Fill that line, or delete it from both files."
        )


def _check_file_names(first: Part, second: Part) -> None:
    """Two folders of images are paired by file name, whatever the endings."""
    if not (first.names and second.names and first.path.is_dir() and second.path.is_dir()):
        return
    for row, names in enumerate(itertools.zip_longest(first.names, second.names)):
        if None in names or len({PurePosixPath(name).with_suffix("") for name in names}) > 1:
            one, other = ("no file" if name is None else repr(name) for name in names)
            raise InputError(
                f"row {row} would pair {one} of {first.path} with {other} of {second.path}. "
                "Give the files of a row the same name in each folder; their endings may differ."
            )


def _check_rows(first: Part, second: Part) -> None:
    if first.row_count != second.row_count:
        raise InputError(
            f"{first.path} has {first.row_count} row(s) for {list(first.columns)}, and {second.path} has "
            f"{second.row_count} for {list(second.columns)}. Make them equal."
        )
    if first.sequences and second.sequences and first.sequences != second.sequences:
        raise InputError(f"the sequences of {first.path} and {second.path} differ in length. Make them equal.")
