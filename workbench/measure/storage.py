"""Saved runs: a Parquet table of requests, with everything else as JSON in its metadata."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .._helpers import files
from .._helpers.files import StrPath
from ..errors import FormatError, InputError
from .load import Columns

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
_KEY = b"workbench.run"
_KNOWN_ENDINGS = {".parquet", ".csv", ".tsv", ".json", ".jsonl", ".html", ".txt", ".npy", ".npz", ".xlsx", ".png"}


def check_name(path: StrPath, ending: str) -> None:
    """Refuse a name that promises another format than the one with this ending."""
    file = files.local_path(path)
    if file.suffix.lower() in _KNOWN_ENDINGS - {ending}:
        raise InputError(
            f"{path} would not hold what its name says: a run is saved as Parquet, and a sweep as CSV. "
            f"Name it {file.with_suffix(ending)}."
        )


def save(requests: pd.DataFrame, facts: dict[str, Any], path: StrPath, overwrite: bool) -> Path:
    check_name(path, ".parquet")
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.Table.from_pandas(requests, preserve_index=False)
    with files.atomic(path, overwrite) as scratch:
        pq.write_table(table.replace_schema_metadata({_KEY: json.dumps({"format": FORMAT, **facts})}), scratch)
    return files.local_path(path)


def read(path: StrPath) -> tuple[Columns, dict[str, Any]]:
    import pandas as pd
    import pyarrow as pa
    import pyarrow.parquet as pq

    raw = files.read_bytes(path)
    try:
        table = pq.read_table(pa.BufferReader(raw))
        facts = json.loads(table.schema.metadata[_KEY])
        version = facts.pop("format")
        if version == FORMAT:
            frame = table.to_pandas().drop(columns=["ok", "rows"])
            kinds = pd.Index(facts["kinds"][1:]).get_indexer(frame["error"].astype(object))  # -1 for no error
            frame["error"] = (kinds + 1).astype(np.uint8)
            return {name: frame[name].to_numpy() for name in ("start_s", "latency_ms", "from_send_ms", *frame)}, facts
    except (pa.ArrowException, OSError, LookupError, TypeError, ValueError):
        raise FormatError(f"{path} is not a run written by Run.save, or it is damaged.") from None
    raise FormatError(f"{path} has the format {version}, and this workbench reads {FORMAT}. Upgrade the workbench.")
