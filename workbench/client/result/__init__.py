"""`Result`: a model's outputs, by name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ... import tensors
from ..._helpers import display
from ..._helpers.display import Shown, Table, View, number, preview
from ..._helpers.files import StrPath
from ...errors import FormatError, InputError, names_misspelt_options, unknown
from ...wire.seam import Parameters
from . import frames, saving
from .frames import Layout
from .saving import is_ragged

if TYPE_CHECKING:
    import pandas as pd


class Result(Shown, Mapping[str, np.ndarray]):
    """A mapping of output names to writable arrays. BYTES outputs hold `bytes`; `text` decodes them."""

    # Set on the partial result of a `map` only: `result[name][k]` belongs to row `rows[k]` of the data.
    rows: np.ndarray | None = None
    # The names in the label file of a classifier that gives `label` and `scores`, where that file is on this machine.
    class_names: Sequence[str] = ()
    _layout = Layout()

    def __init__(
        self,
        outputs: dict[str, np.ndarray],
        model: str,
        latency_ms: float,
        request_id: str = "",
        version: str = "",
        parameters: Parameters | None = None,
        *,
        datatypes: Mapping[str, str] | None = None,
        layout: Layout = _layout,
    ) -> None:
        self._outputs = outputs
        self._layout = layout
        self.model = model
        self.latency_ms = latency_ms
        self._datatypes = datatypes or {}  # Triton's, by output name: float32 holds both FP32 and BF16
        self.request_id = request_id
        self.version = version
        self.parameters = dict(parameters or ())

    def __getitem__(self, name: str) -> np.ndarray:
        try:
            return self._outputs[name]
        except KeyError:
            raise unknown("output", name, self._outputs).about(f"model {self.model!r}") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)

    def _one(self, name: str | None) -> str:
        if name is None and len(self) != 1:
            raise InputError(f"model {self.model!r}: name one of the outputs {list(self)}.")
        return next(iter(self)) if name is None else name

    @names_misspelt_options
    def text(self, name: str | None = None) -> np.ndarray:
        """A BYTES output as an object array of `str`.

        Args:
            name: The output. Default: the only one.
        """
        name = self._one(name)
        array = self[name]
        if not frames.is_text(array):
            dtype = array[0].dtype if is_ragged(array) else array.dtype
            raise InputError(f"model {self.model!r}: output {name!r} holds {dtype} numbers, not text.")
        try:
            return frames.decoded(array)
        except UnicodeDecodeError as error:
            raise FormatError(
                f"model {self.model!r}: output {name!r} holds {error.object[:40]!r}, which is not UTF-8. "
                f"result[{name!r}] has the bytes."
            ) from None

    def astype(self, name: str, datatype: object) -> np.ndarray:
        """An output in another numeric type. Floats may round; any other change of a value is an error.

        Args:
            name: The output.
            datatype: Triton's name for the type, such as "INT32", or a numpy dtype.
        """
        array = self[name]
        datatype = tensors.datatype_of(datatype)
        try:
            if is_ragged(array):
                return tensors.objects([tensors.convert(row, datatype) for row in array])
            return tensors.convert(array, datatype)
        except InputError as error:
            raise error.about(f"model {self.model!r}: output {name!r}") from None

    @names_misspelt_options
    def labels(self, name: str | None = None) -> pd.DataFrame:
        """The answer to `infer(..., top_k=)`: for each row and rank, the class's index, label and score.

        Args:
            name: The output. Default: the only one.
        """
        import pandas as pd

        text = np.atleast_1d(self.text(name))
        records = []
        try:
            for (row, rank), entry in np.ndenumerate(text.reshape(-1, text.shape[-1])):
                records.append((row, rank + 1, *frames.ranked_class(entry)))
        except (ValueError, AttributeError):
            raise InputError(f"model {self.model!r}: labels() reads the answer to infer(..., top_k=k).") from None
        return pd.DataFrame(records, columns=["row", "rank", "index", "label", "score"])

    def to_pandas(self) -> pd.DataFrame:
        """A row for each row of the data, on the data's index, and a column for each output.

        Text is decoded, and bytes that are not UTF-8 stay bytes. An output with one value a row is a column of
        scalars, and any other has an array in each cell. With `top_k=`, an output gives the columns `NAME_index`,
        `NAME_label` and `NAME_score`. A partial result has only its finished rows.
        """
        try:
            return frames.frame(self._outputs, self._layout, self.rows)
        except InputError as error:
            raise error.about(f"model {self.model!r}") from None

    @staticmethod
    def check_path(path: StrPath) -> Path:
        """`path` as `save` would use it, or the error for a name that it never takes. Nothing is written.

        Args:
            path: The file, as for `save`.
        """
        return saving.check_path(path)

    @names_misspelt_options
    def save(self, path: StrPath, overwrite: bool = False) -> Path:
        """Write the outputs in the format that the file's ending names, and return its path.

        A format that cannot hold the result is refused; `.npz` holds any. A partial result's row numbers are saved
        as "rows".

        Args:
            path: A `.npz`, `.npy`, `.csv` or `.json` file; or `.bin`, `.raw` or no ending, for raw bytes.
            overwrite: Whether to replace a file that has other content. Default: False.
        """
        path = self.check_path(path)
        try:
            saving.save(saving.Content(self._outputs, self.rows, self._datatypes), path, overwrite)
        except InputError as error:
            raise error.about(f"model {self.model!r}, saving {path}") from None
        return path

    @names_misspelt_options
    def preview(self, values: int = 100) -> str:
        """The text repr, with more or fewer values.

        Args:
            values: How many to show of each output. Default: 100.
        """
        return display.text(*self._view(values))

    def _view(self, values: int = 6) -> View:
        def row(name: str, array: np.ndarray) -> tuple[str, ...]:
            ragged = is_ragged(array)
            sample = array[0] if ragged else array
            shape = f"[{len(array)}, rows of several shapes]" if ragged else str(list(array.shape))
            return name, tensors.datatype_of(sample.dtype), shape, preview(sample, values)

        partial = "" if self.rows is None else f", partial: {len(self.rows)} rows"
        table = Table(["output", "datatype", "shape", "first values"], [row(*item) for item in self.items()])
        return f"Result of {self.model} in {number(self.latency_ms)} ms{partial}", table
