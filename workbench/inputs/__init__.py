"""`read_inputs`: from files to what `infer`, `map` and `bench` take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import files, tensors
from ..errors import FileError, InputError, WorkbenchError
from ..files import StrPath
from ..signature import Samples, Signature
from . import formats, images
from .formats import MAX_BYTES

Sources = StrPath | Sequence[StrPath] | Mapping[str, StrPath]


def read_inputs(source: Sources, model: Any, *, format: str | None = None, **image_options: Any) -> Samples:
    """Read a file, a folder of images, or a list or dict of them, for a `Model` or a `Config`.

    The result is a dict by input name whose axis 0 counts rows. A list has one file for each input; for a model
    with one input, its files' rows are joined. `format` overrides the file's ending: "npy", "npz", "txt", "bin",
    "json" (perf_analyzer's), "records" (MindSpore's) or "image". Images take `mean`, `std`, `invert` and `background`.
    """
    signature = Signature(model.to_dict()) if hasattr(model, "proto") else model.signature
    if isinstance(source, Mapping):
        plan: list[Any] = signature.bind([source]) if signature.inputs else [(None, path) for path in source.values()]
    else:
        paths = list(source) if isinstance(source, list | tuple) else [source]
        if not paths or 1 < len(signature.inputs) < len(paths):
            raise InputError(
                f"expected one file, or one for each of the inputs {signature.inputs.names}, got {len(paths)}."
            )
        specs = signature.inputs
        plan = [
            (specs[0] if len(specs) == 1 else specs[i] if specs and len(paths) > 1 else None, path)
            for i, path in enumerate(paths)
        ]
    samples, notes, names = Samples(), dict[str, None](), list[str]()
    for spec, path in plan:
        path = Path(path).expanduser()
        try:
            with files.os_errors("read", path):
                part = _read(path, formats.Target(signature, spec, len(samples)), format, image_options)
            if not all(map(len, part.values())):
                raise InputError("it holds no samples.")
        except WorkbenchError as error:
            raise error if str(path) in str(error) else error.about(str(path)) from None
        for name, rows in part.items():
            samples[name] = [*samples[name], *rows] if name in samples else rows
        notes[part.note], names = None, [*names, *part.names]
    for name, rows in samples.items():
        samples[name] = tensors.stacked(rows)
    samples.note, samples.names = " ".join(filter(None, notes)), names
    return samples


def _read(path: Path, target: formats.Target, format: str | None, image_options: dict[str, Any]) -> Samples:
    kind = (format or path.suffix).lower().lstrip(".")
    if path.stat().st_size > MAX_BYTES:
        raise FileError(f"it is past the limit of {MAX_BYTES // 2**30} GiB. Pass map() a memory-mapped array instead.")
    if path.is_dir() or kind == "image" or f".{kind}" in images.SUFFIXES:
        return images.read(path, target, **image_options)
    if image_options:
        raise InputError(f"{list(image_options)} apply only to images.")
    if kind not in formats.READERS:
        table = kind in ("csv", "tsv", "parquet", "xlsx", "jsonl")
        fix = (
            "Read tables with pandas, and pass the DataFrame or a column."
            if table
            else f"Pass format=: one of {[*formats.READERS, 'image']}."
        )
        raise InputError(f"there is no reader for {kind or 'files with no ending'!r}. {fix}")
    return Samples(formats.READERS[kind](path, target))
