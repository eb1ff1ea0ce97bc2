"""Tables and columns of libraries other than pandas, turned into pandas' own with no value changed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..errors import InputError

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa


def as_pandas(value: Any) -> Any:
    """A pyarrow or Polars table or column as a DataFrame or a Series. Any other value is returned as it is."""
    library = type(value).__module__.partition(".")[0]
    if library in ("dask", "dask_expr") and hasattr(value, "npartitions") and hasattr(value, "index"):
        raise InputError("a Dask table has no rows by place. Pass data.compute(), or call this in map_partitions().")
    if library == "polars" and hasattr(value, "collect"):
        raise InputError("a LazyFrame has no rows yet. Pass data.collect().")
    if library == "polars" and hasattr(value, "to_arrow"):
        return as_pandas(value.to_arrow())
    if library != "pyarrow" or not hasattr(value, "to_pandas"):
        return value
    if not hasattr(value, "column_names"):
        return _series(value)

    import pandas as pd

    frame = pd.DataFrame(dict(enumerate(map(_series, value.columns))))
    return frame.set_axis(value.column_names, axis="columns")


def _series(column: pa.Array) -> pd.Series:
    """Arrow's own conversion would turn a null into NaN, and round the integers beside it."""
    import pandas as pd

    return pd.Series(column.to_pylist(), dtype=object) if _has_nulls(column) else column.to_pandas()


def _has_nulls(column: pa.Array) -> bool:
    import pyarrow as pa
    import pyarrow.compute

    if column.null_count:
        return True
    holds_lists = pa.types.is_nested(column.type) and hasattr(column.type, "value_type")
    return holds_lists and _has_nulls(pyarrow.compute.list_flatten(column))
