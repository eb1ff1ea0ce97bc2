"""How a model's tensors, and values for them, are named."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import SupportsIndex, overload

from ..errors import unknown
from .shapes import Shape
from .values import Column


@dataclass(frozen=True)
class TensorSpec:
    """One input or output. `shape` is the whole shape, with -1 for the batch axis and for any other open axis."""

    name: str
    datatype: str
    shape: Shape
    optional: bool = False

    def __repr__(self) -> str:
        text = f"{self.name}: {self.datatype} {list(self.shape)}"
        return f"{text} (optional)" if self.optional else text


class Specs(tuple[TensorSpec, ...]):
    """Tensor specs in order, which can also be looked up by name."""

    @property
    def names(self) -> list[str]:
        return [spec.name for spec in self]

    @overload
    def __getitem__(self, key: str | SupportsIndex) -> TensorSpec: ...

    @overload
    def __getitem__(self, key: slice) -> tuple[TensorSpec, ...]: ...

    def __getitem__(self, key: str | SupportsIndex | slice) -> TensorSpec | tuple[TensorSpec, ...]:
        if not isinstance(key, str):
            return super().__getitem__(key)
        for spec in self:
            if spec.name == key:
                return spec
        raise unknown("tensor", key, self.names)

    def __contains__(self, key: object) -> bool:
        return key in self.names or super().__contains__(key)

    def _ipython_key_completions_(self) -> list[str]:
        return self.names


class Samples(dict[str, Column]):
    """Inputs by name, read from files. Axis 0 counts rows, also for `infer` on a model that does not batch."""

    note = ""  # what was done to the values, such as the scaling of pixels
    names: Sequence[str] = ()  # the file of each row, where each has its own
    sequences: Sequence[range] = ()  # the rows of each stream of a perf_analyzer file
    expected: Mapping[str, Column] = {}  # its validation data, by output name
