"""The implicit state of sequences, which Triton's Python backend has no way to hand back to Triton."""

from __future__ import annotations

import time

from ..engines.config_json import Fields
from ..engines.frameworks import Arrays
from ..errors import ModelError


class SequenceStates:
    """The state of each open sequence of one model instance. Triton sends a whole sequence to the same instance."""

    def __init__(self, config: Fields) -> None:
        batching = config["sequence_batching"]
        self._inputs = {state["output_name"]: state["input_name"] for state in batching["state"]}
        candidates = batching.get("oldest", {}).get("max_candidate_sequences", 0)
        self._slots = max(int(config["max_batch_size"]), int(candidates), 1)
        self._idle_seconds = int(batching.get("max_sequence_idle_microseconds") or 1_000_000) / 1e6
        self._open: dict[int | str, tuple[float, Arrays]] = {}  # least recently used first

    def inputs(self, sequence: int | str, start: bool) -> Arrays:
        """The state inputs of a request. Until a run has succeeded, the initial state that Triton sends stands."""
        if start:
            self._touch(sequence, {})
        elif sequence not in self._open:
            raise ModelError(f"sequence {sequence!r} was idle for so long that its state is gone. Start it again.")
        return self._open[sequence][1]

    def update(self, sequence: int | str, outputs: Arrays) -> None:
        self._touch(sequence, {name: outputs[output].copy() for output, name in self._inputs.items()})

    def end(self, sequence: int | str) -> None:
        self._open.pop(sequence, None)

    def _touch(self, sequence: int | str, state: Arrays) -> None:
        now = time.monotonic()
        self.end(sequence)
        self._open[sequence] = now, state
        # Triton does not say when it drops an idle sequence. It has dropped some once there are more than its slots.
        while len(self._open) > 2 * self._slots:
            oldest = next(iter(self._open))
            if now - self._open[oldest][0] < 2 * self._idle_seconds:
                break
            del self._open[oldest]
