"""Saved runs: a Parquet table of requests, with everything else as JSON in its metadata.

Any column of one value for each request, and any fact that JSON can hold, comes back as it was saved. Format 2 has
each request's row and, for streams, a list of the times of its replies. Format 1 has neither.
"""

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

FORMAT = 2
_REPLIES = "reply_ms"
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


def save(
    requests: pd.DataFrame, facts: dict[str, Any], reply_ms: np.ndarray | None, path: StrPath, overwrite: bool
) -> Path:
    check_name(path, ".parquet")
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.Table.from_pandas(requests, preserve_index=False)
    if reply_ms is not None:
        offsets = np.concatenate([[0], np.cumsum(requests["replies"].to_numpy(np.int64))])
        table = table.append_column(_REPLIES, pa.LargeListArray.from_arrays(offsets, reply_ms))
    metadata = json.dumps({"format": FORMAT, **facts}, default=lambda value: value.tolist())  # numpy's values
    with files.atomic(path, overwrite) as scratch:
        pq.write_table(table.replace_schema_metadata({_KEY: metadata}), scratch)
    return files.local_path(path)


def read(path: StrPath) -> tuple[Columns, dict[str, Any], np.ndarray | None]:
    """The columns, the facts and the times of the replies, if the file has them."""
    import pandas as pd
    import pyarrow as pa
    import pyarrow.parquet as pq

    raw = files.read_bytes(path)
    try:
        table = pq.read_table(pa.BufferReader(raw))
        facts = json.loads(table.schema.metadata[_KEY])
        version = facts.pop("format")
        if version in (1, FORMAT):
            reply_ms = None
            if _REPLIES in table.column_names:
                lists = table[_REPLIES].combine_chunks()
                if not np.array_equal(lists.value_lengths(), table["replies"]):
                    raise ValueError("the replies do not match their counts")
                reply_ms = lists.flatten().to_numpy()
                table = table.drop_columns(_REPLIES)
            frame = table.to_pandas().drop(columns=["ok", "rows"])
            kinds = pd.Index(facts["kinds"][1:]).get_indexer(frame["error"].astype(object))  # -1 for no error
            frame["error"] = (kinds + 1).astype(np.uint8)
            names = ("start_s", "latency_ms", "from_send_ms", *frame)
            return {name: frame[name].to_numpy() for name in names}, facts, reply_ms
    except (pa.ArrowException, OSError, LookupError, TypeError, ValueError):
        raise FormatError(f"{path} is not a run written by Run.save, or it is damaged.") from None
    raise FormatError(
        f"{path} has the format {version}, and this workbench reads up to {FORMAT}. Upgrade the workbench."
    )
