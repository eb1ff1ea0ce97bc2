"""`read_inputs`: from files to what `infer`, `map` and `bench` take."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from ... import tensors
from ..._helpers import files
from ..._helpers.files import StrPath
from ...errors import InputError, WorkbenchError, check_options
from ..signature import Signature
from ..specs import Samples, TensorSpec
from . import combining, formats, images, perf_analyzer
from .target import Part, Target, check_shapes, listed, unstated_input

Sources = StrPath | Iterable[StrPath] | Mapping[str, StrPath]

_READERS: dict[str, Callable[[Path, Target], Part]] = {
    "npy": formats.read_numpy,
    "npz": formats.read_numpy,
    "txt": formats.read_text,
    "bin": formats.read_binary,
    "raw": formats.read_binary,
    "json": perf_analyzer.read_json,
    "records": formats.read_records,
}
_TABLES = ("csv", "tsv", "parquet", "xlsx", "jsonl")


def read_inputs(
    source: Sources,
    model: object,
    *,
    format: str | None = None,
    shapes: Mapping[str, Iterable[int]] | None = None,
    **image_options: object,
) -> Samples:
    """Read files as rows for a model.

    Args:
        source: A file, a folder of images or of raw tensors, a dict of these by input name, or a list. A list has
            one file for each input, or files that each hold all inputs, whose rows are then joined.
        model: A `Model` or a `Config`.
        format: "npy", "npz", "txt", "bin", "json" (perf_analyzer's), "records" (MindSpore's) or "image".
            Default: the file's ending.
        shapes: The shape of one row by input name, for inputs with open axes. A JSON entry's own shape comes first.
            Default: none, and a row's shape comes from its file.
        **image_options: `mean` (default 0) and `std` (1), for values from 0 to 1, each one number or one for each
            channel; `invert` (False); `background`, the colour behind transparent pixels (none); `crop` (none), which
            is True for the centre, the share of that to keep, such as 224 / 256, or a box of pixels (left, top, right,
            bottom); `digit` (False), to find a handwritten digit in a photograph and redraw it as MNIST's are. A BYTES
            input gets each file as it is, and takes none of these.

    Returns:
        A dict by input name whose axis 0 counts rows. Its `note` says what was done to the values, and what was not
        read. `names` has the file of each row of images, `sequences` a `range` of rows for each stream of a JSON
        file, and `expected` the validation data by output name. Each is empty where it does not apply.
    """
    check_options(image_options, ["format", "shapes", *images.OPTIONS])
    signature = _signature(model)
    row_shapes = check_shapes(shapes, signature)
    plan = _plan(source, signature)
    paths = [path for _, path in plan]
    parts: list[Part] = []
    for chosen, path in plan:
        place = len(parts) if signature.inputs else sum(len(part.columns) for part in parts)
        target = Target(signature, row_shapes, chosen, paths, place)
        try:
            with files.os_errors("read", path):
                parts.append(_read(path, target, format, image_options))
        except WorkbenchError as error:
            raise error if str(path) in str(error) else error.about(str(path)) from None
    if image_options and not any(part.names for part in parts):
        raise InputError(f"{list(image_options)} apply only to images.")
    return _samples(combining.combine(parts), signature)


def _signature(model: Any) -> Signature:
    if hasattr(model, "proto"):
        return Signature(model.to_dict())
    signature = getattr(model, "_signature", None)
    if not isinstance(signature, Signature):
        raise InputError(f"expected a Model or a Config, such as client['name'], got {type(model).__name__}.")
    return signature


def _plan(source: Sources, signature: Signature) -> list[tuple[TensorSpec | None, Path]]:
    """Each path, with the input that the caller named for it."""
    plan: list[tuple[TensorSpec | None, Any]]
    if isinstance(source, Mapping) and signature.inputs:
        plan = list(signature.bind([source]))
    elif isinstance(source, Mapping):
        plan = [(unstated_input(name), path) for name, path in source.items()]
    elif isinstance(source, Iterable) and not isinstance(source, str | bytes | set):
        plan = [(None, path) for path in source]
    else:
        plan = [(None, source)]
    if not plan:
        raise InputError(f"expected one file, or one for each of the inputs {signature.inputs.names}, got 0.")
    return [(spec, files.local_path(path)) for spec, path in plan]


def _read(path: Path, target: Target, format: str | None, image_options: dict[str, Any]) -> Part:
    formats.check_size(path)
    kind = _kind(path, target, format)
    if kind == "image":
        part = images.read(path, target, images.Options(**image_options))
    else:
        part = perf_analyzer.read_folder(path, target) if path.is_dir() else _READERS[kind](path, target)
    if target.chosen is not None:
        _keep_one_input(part, target.chosen.name)
    counts = {name: len(rows) for name, rows in (part.expected | part.columns).items()}
    if not part.columns or 0 in counts.values():
        raise InputError("it holds no samples.")
    if len(set(counts.values())) > 1:
        raise InputError(f"its tensors have different numbers of rows: {counts}. Make them equal.")
    part.path = path
    part.notes = [f"{path}: {note}" for note in part.notes]
    if part.treatment:
        part.notes.insert(0, part.treatment)
    return part


def _kind(path: Path, target: Target, format: str | None) -> str:
    """The reader for a path: "image", or a key of `_READERS`."""
    if path.is_dir() and not format:
        return "raw" if perf_analyzer.is_tensor_folder(path, target) else "image"
    kind = str(format or path.suffix).lower().lstrip(".")
    if kind in _READERS:
        if path.is_dir() and kind not in ("bin", "raw"):
            raise InputError(f"a folder holds images or raw tensors. Pass its {kind} files in a list.")
        return kind
    if kind == "image" or f".{kind}" in images.suffixes():
        return "image"
    if kind in _TABLES:
        fix = "Read tables with pandas, and pass the DataFrame or a column."
    else:
        fix = f"Pass format=: one of {[*_READERS, 'image']}."
    raise InputError(f"there is no reader for {kind or 'files with no ending'!r}. {fix}")


def _keep_one_input(part: Part, name: str) -> None:
    if name not in part.columns:
        raise InputError(f"it was given for input {name!r}, but holds {list(part.columns)}.")
    others = [other for other in part.columns if other != name]
    if others:
        part.notes.append(f"inputs not read, since it was given for {name!r}: {listed(others)}.")
        part.columns = {name: part.columns[name]}


def _samples(part: Part, signature: Signature) -> Samples:
    names = [name for name in signature.inputs.names if name in part.columns] or list(part.columns)
    samples = Samples({name: tensors.stacked(part.columns[name]) for name in names})
    samples.note = " ".join(dict.fromkeys(part.notes))
    samples.names = part.names
    samples.sequences = part.sequences
    samples.expected = {name: tensors.stacked(rows) for name, rows in part.expected.items()}
    return samples
