"""Input for a load test that was given no data."""

from __future__ import annotations

import math
import secrets
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from .. import tensors
from ..errors import InputError, unknown
from ..tensors.shapes import Shape
from ..tensors.signature import Signature
from ..tensors.specs import TensorSpec

_TOKENS = 128
_WORDS_IN_A_TEXT, _MOST_TEXTS = 6, 4096
_WORDS = np.array(
    b"back bird blue boat book city cold door farm fire fish game gold hand hill home "
    b"king lake land line moon name park rain road rock ship snow song star tree wind".split(),
    object,
)
_TEXT_BYTES = 4 + 5 * _WORDS_IN_A_TEXT - 1  # the length prefix, and words of four letters with spaces between
_SERIAL_BITS, _LARGEST_DIGIT = 24, 2**15 - 1

_Kind = Literal["text", "floats", "ones", "bits", "serial"]


class MadeUp:
    """Rows that are valid for most models: floats from 0 to 1, random words, and integers that index any table.

    Integers are 0 or 1, and masks and lone integers, such as a count of tokens to write, are 1. With `unique`, no
    row is one that an earlier run sent, so that a cache cannot answer it; where a model takes only integers, one
    input then holds the digits of a serial number.
    """

    def __init__(self, signature: Signature, shapes: Mapping[str, Sequence[int]], unique: bool) -> None:
        self._shapes = _row_shapes(signature, shapes)
        self._kinds = {spec: _kind(spec, shape) for spec, shape in self._shapes.items()}
        self._random = np.random.default_rng(secrets.randbits(64) if unique else 0)
        self._serial = secrets.randbits(_SERIAL_BITS)
        if unique and not {"text", "floats"} & set(self._kinds.values()):
            integers = [spec for spec in self._shapes if "mask" not in spec.name]
            if integers:
                self._kinds[max(integers, key=self._size)] = "serial"

    def _size(self, spec: TensorSpec) -> int:
        return math.prod(self._shapes[spec])

    @property
    def row_bytes(self) -> int:
        return sum(
            self._size(spec) * (_TEXT_BYTES if kind == "text" else tensors.item_size(spec.datatype))
            for spec, kind in self._kinds.items()
        )

    @property
    def layout(self) -> str:
        """Each input's name and shape."""
        return ", ".join(f"{spec.name} {list(shape)}" for spec, shape in self._shapes.items())

    @property
    def stated_values(self) -> str:
        """The values of the scalars, which often decide how much work a request is, and of a serial number."""
        stated = []
        for spec, kind in self._kinds.items():
            if kind == "serial":
                stated.append(f"{spec.name} from 0 to {self._base(spec) - 1}")
            elif self._size(spec) == 1 and kind == "floats":
                stated.append(f"{spec.name} from 0 to 1")
            elif self._size(spec) == 1 and kind == "ones":
                stated.append(f"{spec.name} = {True if spec.datatype == 'BOOL' else 1}")
        return ", ".join(stated)

    def rows(self, count: int) -> dict[str, np.ndarray]:
        """The next `count` rows."""
        return {spec.name: self._column(spec, count) for spec in self._shapes}

    def _column(self, spec: TensorSpec, count: int) -> np.ndarray:
        shape, dtype = (count, *self._shapes[spec]), tensors.DTYPES[spec.datatype]
        kind = self._kinds[spec]
        if kind == "text":
            return self._texts(math.prod(shape)).reshape(shape)
        if kind == "ones":
            return np.ones(shape, dtype)
        if kind == "floats":
            return self._random.random(shape, np.float32).astype(dtype, copy=False)
        column = self._random.integers(0, 2, shape, dtype)
        if kind == "serial":
            serials = self._serial + np.arange(count)
            self._serial += count
            for digit in column.reshape(count, -1).T[:_SERIAL_BITS]:
                serials, digit[:] = np.divmod(serials, self._base(spec))
        return column

    def _base(self, spec: TensorSpec) -> int:
        """The smallest base in which the input's elements can hold a serial number."""
        largest = 1 if spec.datatype == "BOOL" else np.iinfo(tensors.DTYPES[spec.datatype]).max
        return min(math.ceil(2 ** (_SERIAL_BITS / max(self._size(spec), 1))), largest + 1, _LARGEST_DIGIT + 1)

    def _texts(self, count: int) -> np.ndarray:
        words = self._random.choice(_WORDS, (min(count, _MOST_TEXTS), _WORDS_IN_A_TEXT))
        texts = tensors.objects([b" ".join(row) for row in words.tolist()])
        return texts if count == len(texts) else self._random.choice(texts, count)


def _kind(spec: TensorSpec, shape: Shape) -> _Kind:
    if spec.datatype == "BYTES":
        return "text"
    if "mask" in spec.name:
        return "ones"
    if tensors.DTYPES[spec.datatype].kind == "f":
        return "floats"
    return "ones" if math.prod(shape) == 1 else "bits"


def _row_shapes(signature: Signature, shapes: Mapping[str, Sequence[int]]) -> dict[TensorSpec, Shape]:
    """The shape of one row of each input to send, with no axis left open."""
    specs = [spec for spec in signature.inputs if not spec.optional or spec.name in shapes]
    if not specs:
        raise InputError("it states no inputs, so none can be made up. Pass data.")
    if any(spec.name == "image" and spec.datatype == "BYTES" for spec in specs):
        raise InputError("input 'image' takes files, whose size decides the cost. Pass wb.read_inputs(folder, model).")
    strange = [name for name in shapes if name not in signature.datatypes]
    if strange:
        raise unknown("input", strange[0], signature.datatypes).about("shapes=")
    dims = {spec.name: tuple(map(int, shapes.get(spec.name, signature.dims(spec)))) for spec in specs}
    if dims.get("input_ids"):  # a transformer, whose inputs all have the length of its token ids
        length = dims["input_ids"][-1] if dims["input_ids"][-1] > 0 else _TOKENS
        dims = {name: (length,) if shape == (-1,) else shape for name, shape in dims.items()}
    opened = {name: list(shape) for name, shape in dims.items() if -1 in shape}
    if opened:
        places = []
        for name, shape in opened.items():
            places += [f"axis {axis} of {name!r} {shape}" for axis, size in enumerate(shape) if size < 0]
        axes = ", ".join(places)
        example = {name: [16 if size < 0 else size for size in shape] for name, shape in opened.items()}
        raise InputError(f"input cannot be made up while these are open: {axes}. Pass data, or shapes={example}.")
    return {spec: dims[spec.name] for spec in specs}


def check_shapes(signature: Signature, shapes: object) -> None:
    """Refuse a `shapes=` that is not a dict of input names to lists of sizes."""
    if shapes is None or (isinstance(shapes, Mapping) and all(map(_is_shape, shapes.values()))):
        return
    example = {spec.name: [16 if size < 0 else size for size in signature.dims(spec)] for spec in signature.inputs}
    raise InputError(
        f"shapes= takes a dict with a list of whole numbers for each input, got {shapes!r:.80}. "
        f"Pass, for example, shapes={example}."
    )


def _is_shape(shape: object) -> bool:
    sizes = shape.tolist() if isinstance(shape, np.ndarray) else shape
    return isinstance(sizes, list | tuple) and all(isinstance(size, int | np.integer) and size >= -1 for size in sizes)
