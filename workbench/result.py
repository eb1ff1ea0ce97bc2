"""`Result`: a model's outputs, by name."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from . import display, files, tensors
from .display import Shown, Table, number, preview
from .errors import FormatError, InputError, unknown
from .files import StrPath

if TYPE_CHECKING:
    import pandas as pd


class Result(Shown, Mapping[str, np.ndarray]):
    """A mapping of output names to writable arrays. BYTES outputs hold `bytes`; `text` decodes them."""

    # Set on the partial result of a `map` only: `result[name][k]` belongs to row `rows[k]` of the data.
    rows: np.ndarray | None = None

    def __init__(
        self,
        outputs: dict[str, np.ndarray],
        model: str,
        latency_ms: float,
        request_id: str = "",
        version: str = "",
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        self._outputs, self.model, self.latency_ms = outputs, model, latency_ms
        self.request_id, self.version, self.parameters = request_id, version, dict(parameters or ())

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

    def text(self, name: str | None = None) -> np.ndarray:
        """A BYTES output as an object array of `str`."""
        name = self._one(name)

        def decoded(array: np.ndarray) -> np.ndarray:
            if array.dtype != object:
                raise InputError(f"model {self.model!r}: output {name!r} holds {array.dtype} numbers, not text.")
            items = [item.decode() if isinstance(item, bytes) else decoded(item) for item in array.flat]
            return tensors.objects(items).reshape(array.shape)

        try:
            return decoded(self[name])
        except UnicodeDecodeError as error:
            raise FormatError(
                f"model {self.model!r}: output {name!r} holds {error.object[:40]!r}, which is not UTF-8. "
                f"result[{name!r}] has the bytes."
            ) from None

    def astype(self, name: str, datatype: Any) -> np.ndarray:
        """An output in another numeric type. Floats may round; any other change of a value is an error."""
        array, datatype = self[name], tensors.datatype_of(datatype)
        try:
            if _is_ragged(array):
                return tensors.objects([tensors.convert(row, datatype) for row in array])
            return tensors.convert(array, datatype)
        except InputError as error:
            raise error.about(f"model {self.model!r}: output {name!r}") from None

    def labels(self, name: str | None = None) -> pd.DataFrame:
        """The answer to `infer(..., top_k=)`: for each row and rank, the class's index, label and score."""
        import pandas as pd

        text, records = self.text(name), []
        try:
            for (row, rank), entry in np.ndenumerate(text.reshape(-1, text.shape[-1])):
                score, index, *label = entry.split(":", 2)
                records.append((row, rank + 1, int(index), label[0] if label else None, float(score)))
        except (ValueError, TypeError):
            raise InputError(f"model {self.model!r}: labels() reads the answer to infer(..., top_k=k).") from None
        return pd.DataFrame(records, columns=["row", "rank", "index", "label", "score"])

    def save(self, path: StrPath, overwrite: bool = False) -> Path:
        """Write the outputs to a `.npz` file or, under any other ending, as their raw bytes one after another.

        An archive holds no pickles: text is stored as `str`, and rows of several shapes as `name/0`, `name/1`, ...
        """
        archive = Path(path).suffix.lower() == ".npz"
        arrays: dict[str, np.ndarray] = {}
        for name, array in self.items():
            array = self.text(name) if archive and (array[0] if _is_ragged(array) else array).dtype == object else array
            arrays |= (
                {f"{name}/{index}": row for index, row in enumerate(array)} if _is_ragged(array) else {name: array}
            )
        with files.atomic(path, overwrite) as scratch, scratch.open("wb") as file:
            if not archive:
                file.writelines(map(tensors.encode, arrays.values()))
                return Path(path)
            with zipfile.ZipFile(file, "w") as members:  # np.savez cannot take an output named "file"
                for name, array in arrays.items():
                    if array.dtype == object and any(text.endswith("\0") for text in array.flat):
                        raise InputError(
                            f"output {name!r} has text that ends in NUL, which .npz drops. Save it as .bin."
                        )
                    with members.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array.astype(str) if array.dtype == object else array)
        return Path(path)

    def preview(self, values: int = 100) -> str:
        """The text repr, with this many values of each output."""
        return display.text(*self._view(values))

    def _view(self, values: int = 6) -> tuple[Any, ...]:
        def row(name: str, array: np.ndarray) -> tuple[str, ...]:
            sample = array[0] if (ragged := _is_ragged(array)) else array
            shape = f"[{len(array)}, rows of several shapes]" if ragged else str(list(array.shape))
            return name, tensors.datatype_of(sample.dtype), shape, preview(sample, values)

        partial = "" if self.rows is None else f", partial: {len(self.rows)} rows"
        table = Table(["output", "datatype", "shape", "first values"], [row(*item) for item in self.items()])
        return f"Result of {self.model} in {number(self.latency_ms)} ms{partial}", table


def _is_ragged(array: np.ndarray) -> bool:
    return array.dtype == object and array.size > 0 and isinstance(array.flat[0], np.ndarray)
