"""Running an ensemble from here, one step at a time: for `Model.inspect`, and where there is no server."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import ConfigError, DeadlineError, InputError, ModelError, WorkbenchError
from ..tensors.description import Description, Step
from ..tensors.reshapes import reshapes
from ..tensors.specs import TensorSpec
from ..wire.seam import Arrays, Call, Service
from .caller import Caller
from .result import Result

INSPECT_OPTIONS = ("request_id", "parameters", "priority", "timeout")


def inspect(
    caller: Caller,
    service: Service | None,
    inputs: Sequence[object],
    named: Mapping[str, object],
    options: Mapping[str, Any],
) -> Result:
    ensemble = caller.description
    if service is None or not ensemble.steps:
        raise InputError("it is not an ensemble, or its server does not show its steps. Use infer.")
    call = caller.call(options)
    caller.require_fitting(call)
    started = time.perf_counter()
    arrays, _ = caller.signature.fit(inputs, named)
    for reshape in reshapes(ensemble.config, "input"):
        reshape.apply(arrays)
    tensors = {name: array.copy() for name, array in arrays.items()}

    def result() -> Result:
        return Result(tensors, caller.name, (time.perf_counter() - started) * 1e3)

    walk = Walk(ensemble, lambda step: Caller(service.endpoint(step.model, step.version)))
    try:
        list(walk.run(call, arrays, caller.timeout(options.get("timeout")), seen=tensors))
    except WorkbenchError as error:
        error.partial = result()
        raise
    return result()


class Walk:
    def __init__(self, ensemble: Description, caller_for: Callable[[Step], Caller]) -> None:
        self._inputs = set(ensemble.signature.inputs.names)
        self._steps = []
        for step in _in_order(ensemble.steps, self._inputs):
            try:
                self._steps.append((step, caller_for(step)))
            except WorkbenchError as error:
                raise error.about(f"step {step.model!r}") from error.__cause__

    @property
    def callers(self) -> list[Caller]:
        return [caller for _, caller in self._steps]

    def _needed_for(self, outputs: Sequence[str]) -> list[tuple[Step, Caller]]:
        """Triton leaves out the steps that lead to none of the outputs that were asked for."""
        if not outputs:
            return self._steps
        wanted = set(outputs)
        needed = []
        for step, caller in reversed(self._steps):
            if wanted.intersection(step.gives):
                wanted.update(step.takes)
                needed.append((step, caller))
        return needed[::-1]

    def run(
        self, call: Call, arrays: Arrays, timeout: float, seen: Arrays | None = None
    ) -> Generator[Arrays, None, None]:
        """Every tensor by its name in the ensemble: once, or once for each reply of a decoupled step.

        Each is also put into `seen` as soon as it is made.
        """
        left_out = self._inputs - arrays.keys()  # optional ones
        deadline = time.monotonic() + timeout
        steps = self._needed_for(call.outputs)

        def from_step(place: int, tensors: Arrays) -> Generator[Arrays, None, None]:
            if place == len(steps):
                yield tensors
                return
            step, caller = steps[place]
            if any(name not in tensors and name not in left_out for name in step.takes):
                yield from from_step(place + 1, tensors)  # a stream's reply lacked an output
                return
            for key, name in step.input_map.items():
                if name in left_out and not caller.signature.inputs[key].optional:
                    raise InputError(f"input {name!r} is missing, and the step {step.model!r} needs it.")
            given = {key: tensors[name] for key, name in step.input_map.items() if name in tensors}
            with contextlib.closing(_replies(step, caller, given, call, deadline)) as replies:
                for outputs in replies:
                    made = {step.output_map[key]: array for key, array in outputs.items() if key in step.output_map}
                    if seen is not None:
                        seen.update(made)
                    yield from from_step(place + 1, tensors | made)

        return from_step(0, arrays)


def _in_order(steps: Sequence[Step], inputs: set[str]) -> list[Step]:
    """Each after those whose tensors it takes. A config may list them in any order."""
    known = set(inputs)
    waiting = list(steps)
    ordered = []
    while waiting:
        step = next((step for step in waiting if known.issuperset(step.takes)), None)
        if step is None:
            lacking = sorted(set(waiting[0].takes) - known)
            raise ConfigError(f"step {waiting[0].model!r} takes {lacking}, which nothing before it gives.")
        waiting.remove(step)
        ordered.append(step)
        known.update(step.gives)
    return ordered


def _replies(step: Step, caller: Caller, given: Arrays, call: Call, deadline: float) -> Generator[Arrays, None, None]:
    """As Triton does, it hands the request's id and parameters on to each step."""
    signature = caller.signature
    try:
        timeout = deadline - time.monotonic()
        if timeout <= 0:
            raise DeadlineError("the earlier steps took all of the time. Raise timeout=.")
        own = caller.plain._replace(id=call.id, parameters=call.parameters, streams=signature.decoupled)
        request = _prepare(caller, own, given)
        if not signature.decoupled:
            yield caller.decode(caller.send(request, timeout), own, None).outputs
            return
        with contextlib.closing(caller.stream(request, timeout)) as raws:
            for raw in raws:
                yield caller.decode(raw, own, None).outputs
    except WorkbenchError as error:
        raise error.about(f"step {step.model!r}") from error.__cause__


def _prepare(caller: Caller, call: Call, given: Arrays) -> object:
    signature = caller.signature
    rows = max(
        (len(array) for name, array in given.items() if array.ndim == len(signature.inputs[name].shape)), default=0
    )
    if signature.batching and rows > signature.max_batch_size:
        raise ModelError(f"it is given {rows} rows, and its max_batch_size is {signature.max_batch_size}. Send fewer.")
    try:
        caller.require_fitting(call)
        arrays, _ = signature.fit([{key: without_lone_batch(given[key], signature.inputs[key]) for key in given}])
    except InputError as error:  # the ensemble's own inputs did fit, so the model is at fault
        raise ModelError(str(error)) from None
    return caller.endpoint.prepare(call, arrays, signature.datatypes)


def without_lone_batch(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """Triton drops a batch axis of one row for a model that does not batch."""
    return array[0, ...] if array.ndim == len(spec.shape) + 1 and len(array) == 1 else array
