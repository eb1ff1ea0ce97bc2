"""An ensemble whose steps run in this process."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator

from ..client.caller import Caller
from ..client.ensembles import Walk, without_lone_batch
from ..engines.config_json import Fields
from ..engines.dispatchers import LocalRequest
from ..engines.endpoint import InProcessEndpoint
from ..tensors.description import Description, Step
from ..wire.seam import Arrays


class EnsembleEndpoint(InProcessEndpoint):
    def __init__(self, config: Fields, version: str, caller_for: Callable[[Step], Caller], timeout: float) -> None:
        self._walk = Walk(Description(config), caller_for)
        steps = self._walk.callers
        if any(step.signature.decoupled for step in steps):
            config = {**config, "model_transaction_policy": {"decoupled": True}}
        # One request more than the steps have workers lets a tokenizer run while the network does.
        in_flight = max(step.endpoint.in_flight for step in steps) + 1
        super().__init__(config, f"local:{config['name']}", version, in_flight, timeout)

    def run(self, request: LocalRequest, timeout: float) -> Arrays:
        (outputs,) = self.stream(request, timeout)
        return outputs

    def stream(self, request: LocalRequest, timeout: float) -> Generator[Arrays, None, None]:
        signature = self.describe().signature
        with contextlib.closing(self._walk.run(request.call, request.arrays, timeout)) as walk:
            for tensors in walk:
                outputs = {}
                for spec in (spec for spec in signature.outputs if spec.name in tensors):
                    array = without_lone_batch(tensors[spec.name], spec)
                    lacks_batch = signature.batching and array.ndim == len(spec.shape) - 1
                    is_reshaped = any(reshape.name == spec.name for reshape in self._output_reshapes)
                    outputs[spec.name] = array[None] if lacks_batch and not is_reshaped else array
                yield outputs

    def close(self) -> None:
        """Its steps are models in their own right, and are closed by their service."""
