"""A config's `reshape`: a model sees a tensor in another shape than its clients do."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np


class Reshape(NamedTuple):
    """Of one tensor. The open axes of the two shapes pair up in order."""

    name: str
    source: list[int]
    target: list[int]
    batching: bool

    def apply(self, arrays: dict[str, np.ndarray]) -> None:
        """Put the reshaped array in the place of the tensor's, if it is among these."""
        if self.name not in arrays:
            return
        array = arrays[self.name]
        rows = array.shape[:1] if self.batching else ()
        row_shape = array.shape[len(rows) :]
        open_sizes = iter([size for size, dim in zip(row_shape, self.source, strict=False) if dim == -1])
        shape = [next(open_sizes) if dim == -1 else dim for dim in self.target]
        arrays[self.name] = array.reshape((*rows, *shape))


def reshapes(config: Mapping[str, Any], side: str) -> list[Reshape]:
    """Inputs go from their `dims` to what the model sees, and outputs the other way."""
    found = []
    for tensor in config.get(side, ()):
        if "reshape" in tensor:
            outer = [int(dim) for dim in tensor["dims"]]
            inner = [int(dim) for dim in tensor["reshape"].get("shape", ())]
            source, target = (outer, inner) if side == "input" else (inner, outer)
            found.append(Reshape(tensor["name"], source, target, int(config.get("max_batch_size", 0)) > 0))
    return found
