"""`Batch`: the rows of one request, with their places in the data."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..tensors.shapes import Shape


@dataclass
class Batch:
    index: np.ndarray  # each row's place in the data
    arrays: dict[str, np.ndarray]  # axis 0 counts rows, also for a model that does not batch
    shapes: dict[str, list[Shape]]  # of each row before padding, for the inputs that were padded

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, part: slice | np.ndarray) -> Batch:
        places = np.arange(len(self))[part]
        shapes = {name: [shapes[place] for place in places] for name, shapes in self.shapes.items()}
        return Batch(self.index[part], {name: array[part] for name, array in self.arrays.items()}, shapes)
