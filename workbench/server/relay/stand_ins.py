"""In a worker, the objects of Triton's API that the kit and the local backends use."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...engines.worker import ask
from . import messages


class Tensor:
    def __init__(self, name: str, array: np.ndarray) -> None:
        self._name = name
        self._array = array

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> np.ndarray:
        return self._array


class TritonError:
    INTERNAL = "INTERNAL"
    INVALID_ARG = "INVALID_ARG"

    def __init__(self, message: str, code: str = INTERNAL) -> None:
        self.packed = message.encode(errors="backslashreplace").decode(), code == self.INVALID_ARG


class InferenceResponse:
    def __init__(self, output_tensors: Sequence[Tensor] = (), error: TritonError | None = None) -> None:
        outputs = {tensor.name(): messages.pack(tensor.as_numpy()) for tensor in output_tensors}
        self.packed: messages.Response = outputs, None if error is None else error.packed


class InferenceRequest:
    """A request, which is also its own response sender. `index` is its place in the batch."""

    def __init__(self, index: int, packed: messages.Request) -> None:
        self._index = index
        inputs, self._parameters, self._id, self._correlation_id, self._flags = packed
        self._inputs = [Tensor(name, messages.unpack(array)) for name, array in inputs.items()]

    def inputs(self) -> list[Tensor]:
        return self._inputs

    def parameters(self) -> str:
        return self._parameters

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def get_response_sender(self) -> InferenceRequest:
        return self

    def is_cancelled(self) -> bool:
        return ask(("is_cancelled", self._index, None, 0))

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        ask(("send", self._index, None if response is None else response.packed, flags))
