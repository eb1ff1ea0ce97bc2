"""`Model`: one class for inference, whatever runs behind it."""

from __future__ import annotations

import contextlib
import json
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from . import mapping, runtimes
from .display import Shown, Table
from .errors import InputError, ModelError, NotFoundError, WorkbenchError, positive
from .files import StrPath
from .result import Result
from .rows import Rows
from .signature import Signature, Specs
from .transports.base import Call, Reply, Transport

if TYPE_CHECKING:
    from .config.model_config import Config

Names = str | Sequence[str] | None


class Model(Shown):
    """A model on a Triton or MindSpore server, or on this machine. It can be shared by threads, and pickled."""

    check_outputs = True  # whether a reply is held to the config's names, datatypes and shapes
    partial: Result | None = None  # the finished rows of the last `map`, if it did not end well

    def __init__(self, transport: Transport, name: str, version: int | str | None = None) -> None:
        if version is not None and not str(version).isdecimal():
            raise InputError(f"model {name!r}: a version is a whole number, got {version!r}.")
        self.transport, self.name, self.version = transport, name, None if version is None else int(version)
        self._plain = Call(name, "" if version is None else str(self.version))
        self.signature = Signature({})
        self.refresh()

    def refresh(self) -> bool:
        """Read the config again, and say whether it has changed. A call that does not fit does this by itself."""
        config = self.transport.ask("ModelConfig", name=self.name, version=self._plain.version).get("config", {})
        changed = config != self.signature.config
        if changed:
            self.signature = Signature(config)
        return changed

    @property
    def inputs(self) -> Specs:
        return self.signature.inputs

    @property
    def outputs(self) -> Specs:
        return self.signature.outputs

    @property
    def config(self) -> Config:
        """The config that is live now, with all that the server has filled in."""
        from .config.model_config import Config

        self.refresh()
        return Config.from_dict(self.signature.config)

    def metadata(self) -> dict[str, Any]:
        """Triton's own description: the name, versions, platform, inputs and outputs."""
        answer = self.transport.ask("ModelMetadata", name=self.name, version=self._plain.version)
        for tensor in (*answer.get("inputs", ()), *answer.get("outputs", ())):
            tensor["shape"] = [int(size) for size in tensor.get("shape", ())]
        return answer

    def call(
        self,
        outputs: Names = None,
        request_id: str = "",
        parameters: Mapping[str, Any] | None = None,
        priority: int | None = None,
        top_k: int | None = None,
    ) -> Call:
        """The part of a request that is not its tensors."""
        if not (outputs or request_id or parameters) and priority is None and top_k is None:
            return self._plain
        positive(whole=True, top_k=top_k, priority=priority or None)
        named = {**(parameters or {}), **({"priority": priority} if priority else {})}
        values = {str(key): value.item() if isinstance(value, np.generic) else value for key, value in named.items()}
        for key, value in values.items():
            if not (type(value) in (bool, str) or (type(value) in (int, float) and -(2**63) <= value < 2**64)):
                raise InputError(f"parameter {key!r} must be text, a bool or a 64-bit number, got {value!r:.40}.")
        chosen = self.signature.choose(outputs or (self.outputs.names if top_k else None))
        repeatable = not values.get("sequence_id")
        return Call(
            self.name, self._plain.version, chosen, str(request_id), json.dumps(values), int(top_k or 0), repeatable
        )

    def decode(self, raw: Any, call: Call, rows: int | None) -> Reply:
        """A reply, held to the config. It makes no call, so it is safe inside a load test."""
        reply = self.transport.decode(raw)
        if self.check_outputs and not call.top_k:
            self.signature.check(reply.outputs, call.outputs, rows)
        if call.outputs and len(reply.outputs) > len(call.outputs):
            missing = set(call.outputs) - reply.outputs.keys()
            return reply._replace(outputs={name: reply.outputs[name] for name in call.outputs if name not in missing})
        return reply

    def _decode_after_any_reload(self, raw: Any, call: Call, rows: int | None) -> Reply:
        try:
            return self.decode(raw, call, rows)
        except ModelError:
            if not self._changed():
                raise
        return self.decode(raw, call, rows)

    def _changed(self) -> bool:
        """Whether a failure may be due to a reload with another signature."""
        before = self.signature
        with contextlib.suppress(WorkbenchError):
            self.refresh()
        return self.signature is not before

    def _timeout(self, timeout: float | None) -> float:
        if timeout is None:
            return self.transport.timeout
        positive(timeout=timeout)
        return timeout

    def require_plain(self, call: Call | None = None) -> None:
        if self.signature.decoupled:
            raise InputError("it is decoupled, so it gives any number of replies. Use: for result in model.stream(...)")
        if self.signature.stateful and (call is None or call.repeatable):
            raise InputError("it is stateful. Use: with model.sequence() as seq: seq.infer(...)")

    def infer(self, *inputs: Any, outputs: Names = None, timeout: float | None = None, **options: Any) -> Result:
        """Send one request: the inputs in order, or one dict of them.

        Options: `request_id`, `parameters`, `priority`, and `top_k`, whose answer `Result.labels` reads.
        """
        try:
            for last in (False, True):
                call, signature, started = None, self.signature, time.perf_counter()
                try:
                    call = self._call(outputs, options)
                    self.require_plain(call)
                    fitting = signature.for_values(inputs)
                    arrays, rows = fitting.fit(inputs)
                    raw = self.transport.send(
                        self.transport.prepare(call, arrays, fitting.datatypes), self._timeout(timeout)
                    )
                    break
                except (InputError, NotFoundError, ModelError) as error:
                    ran = isinstance(error, ModelError) and call is not None and not call.repeatable
                    if last or not (self.signature is not signature or self._changed()) or ran:
                        raise
            assert call is not None
            return self._result(self._decode_after_any_reload(raw, call, rows), started)
        except WorkbenchError as error:
            raise error.about(f"model {self.name!r}") from error.__cause__

    def _call(self, outputs: Names, options: dict[str, Any]) -> Call:
        if options and (strange := options.keys() - {"request_id", "parameters", "priority", "top_k"}):
            raise InputError(f"there is no option {strange.pop()!r}. Inputs go in order, or in one dict.")
        return self.call(outputs, **options)

    def _result(self, reply: Reply, started: float) -> Result:
        return Result(reply[0], self.name, (time.perf_counter() - started) * 1e3, *reply[1:])

    def map(
        self,
        *data: Any,
        outputs: Names = None,
        batch_size: int | None = None,
        pad: Any = None,
        trim: Names = None,
        concurrency: int | None = None,
        retries: int = 5,
        timeout: float | None = None,
        executor: Any = None,
        progress: bool | None = None,
        **options: Any,
    ) -> Result:
        """Run a whole data set, whose axis 0 counts rows, and return the rows in order.

        Rows of equal shape are batched together. With `pad`, one value or one for each input, rows are sorted by
        length and padded instead; `trim` names the outputs to cut back. `timeout` is for each request. After an error
        or an interrupt, the finished rows are in the exception's `partial`, and in `model.partial`.
        """
        try:
            positive(whole=True, concurrency=concurrency, retries=retries or None)
            self.refresh()
            self.require_plain()
            if trim and pad is None:
                raise InputError("trim= cuts padding off again, so it needs pad=.")
            rows = Rows(self.signature, data, pad)
            job = mapping.Job(
                self,
                self._call(outputs, options),
                rows.batch_size(batch_size, self.transport.batch_rows),
                self.signature.choose(trim),
                concurrency or self.transport.in_flight,
                retries,
                self._timeout(timeout),
            )
            return mapping.run(job, rows, executor, progress)
        except WorkbenchError as error:
            raise error.about(f"model {self.name!r}") from error.__cause__

    def stream(
        self, *inputs: Any, outputs: Names = None, timeout: float | None = None, **options: Any
    ) -> Iterator[Result]:
        """Send one request to a decoupled model, and yield its replies. `timeout` is for the whole stream."""
        try:
            self.refresh()
            call, (arrays, _) = self._call(outputs, options), self.signature.fit(inputs)
            raws = self.transport.stream(
                self.transport.prepare(call, arrays, self.signature.datatypes), self._timeout(timeout)
            )
        except WorkbenchError as error:
            raise error.about(f"model {self.name!r}") from None

        def results() -> Iterator[Result]:
            started = time.perf_counter()
            try:
                for raw in raws:
                    yield self._result(self._decode_after_any_reload(raw, call, None), started)
            except WorkbenchError as error:
                raise error.about(f"model {self.name!r}") from error.__cause__

        return results()

    def sequence(self, id: int | str | None = None) -> ModelSequence:
        """A series of requests that share a stateful model's state. Use it in a `with` block."""
        return ModelSequence(self, id)

    def close(self) -> None:
        """Stop a local model's workers. A served model's connections belong to its client."""
        if not self.transport.remote:
            self.transport.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "partial": None}

    def _view(self) -> tuple[Any, ...]:
        signature, config = self.signature, self.signature.config
        facts = [runtimes.backend_of(config)]
        if not self.transport.batch_rows:
            facts.append(f"batches of up to {signature.max_batch_size}" if signature.batching else "no batching")
        if not self.transport.remote:
            facts.append(f"{self.transport.in_flight} worker(s)")
        else:
            if "dynamic_batching" in config:
                delay = int(config["dynamic_batching"].get("max_queue_delay_microseconds", 0))
                facts.append("dynamic batching" + f" (waits up to {delay / 1000:g} ms)" * (delay > 0))
            for group in config.get("instance_group", ()):
                facts.append(f"{group.get('count', 1)} {group.get('kind', '').removeprefix('KIND_')} instance(s)")
        facts += ["decoupled"] * signature.decoupled + ["stateful"] * signature.stateful
        tensors = [
            (side, spec.name + " (optional)" * spec.optional, spec.datatype, list(spec.shape))
            for side, specs in (("input", self.inputs), ("output", self.outputs))
            for spec in specs
        ]
        steps = [
            (
                step.get("model_name"),
                *(", ".join(sorted(step.get(side, {}).values())) for side in ("input_map", "output_map")),
            )
            for step in config.get("ensemble_scheduling", {}).get("step", ())
        ]
        return (
            f"Model {self.name}{f', version {self.version}' * (self.version is not None)} at {self.transport.url}",
            ", ".join(facts),
            Table(["", "name", "datatype", "shape"], tensors),
            Table(["step", "takes", "gives"], steps),
        )


class ModelSequence(Shown):
    """Requests under one sequence id. None is ever sent twice.

    Triton ends a sequence only with a request. If none had `end=True`, leaving the block sends one of zeros, whose
    answer is dropped, so that the model's slot is free at once.
    """

    def __init__(self, model: Model, id: int | str | None = None) -> None:
        self.model, self.id = model, sequence_id(model) if id is None else id
        if not self.id:
            raise InputError(f"model {model.name!r}: a sequence id must not be 0 or empty.")
        self._last: Sequence[Any] | None = None
        self._ended = False

    def _flags(self, end: bool, options: dict[str, Any]) -> dict[str, Any]:
        if self._ended:
            raise InputError(f"model {self.model.name!r}: the sequence has ended. Start another with model.sequence().")
        flags = {"sequence_id": self.id, "sequence_start": self._last is None, "sequence_end": bool(end)}
        return options | {"parameters": {**(options.get("parameters") or {}), **flags}}

    def infer(self, *inputs: Any, end: bool = False, **options: Any) -> Result:
        """As `Model.infer`. `end=True` marks the last request."""
        options = self._flags(end, options)
        try:
            result = self.model.infer(*inputs, **options)
        except WorkbenchError as error:
            if not isinstance(error, InputError | NotFoundError):  # it may have run
                self._last, self._ended = inputs, end
            raise
        self._last, self._ended = inputs, end
        return result

    def __enter__(self) -> ModelSequence:
        return self

    def __exit__(self, *_: object) -> None:
        if self._last is not None and not self._ended:
            with contextlib.suppress(WorkbenchError):  # then the server's idle limit ends it
                arrays, _rows = self.model.signature.fit(self._last)
                zeros = {name: np.full_like(a, b"" if a.dtype == object else 0) for name, a in arrays.items()}
                self.infer(zeros, end=True, timeout=min(self.model.transport.timeout, 5))
        self._ended = True

    def _view(self) -> tuple[Any, ...]:
        return (f"Sequence {self.id} of {self.model.name}, {'ended' if self._ended else 'open'}",)


def sequence_id(model: Model) -> int | str:
    """A random id that fits the model's control tensor."""
    entries = model.signature.config.get("sequence_batching", {}).get("control_input", ())
    kinds = {c.get("data_type") for entry in entries for c in entry.get("control", ()) if "CORRID" in c.get("kind", "")}
    if "TYPE_STRING" in kinds:
        return secrets.token_hex(8)
    return 1 + secrets.randbits(30 if kinds & {"TYPE_INT32", "TYPE_UINT32"} else 52)


def local(
    path: StrPath,
    workers: int | None = None,
    *,
    threads: int | None = None,
    version: int | None = None,
    config: Config | None = None,
    timeout: float = 60,
    **options: Any,
) -> Model:
    """Run a model on this machine with no server: an ONNX, TorchScript, Paddle or Python file, or a model folder.

    At most `workers` calls run at once (default: one for each core). Each has `threads`: by default its share
    of the cores or, for Paddle, that framework's own default of one.
    Other options go to `Config.from_model`, such as `example=` for TorchScript.
    """
    from .transports.local import Local, resolve

    try:
        positive(whole=True, workers=workers, threads=threads)
        positive(timeout=timeout or 0)
        backend, file, config = resolve(Path(path).expanduser().absolute(), version, config, options)
        workers = workers or runtimes.cores()
        threads = threads or (1 if backend == "paddle" else max(runtimes.cores() // workers, 1))
        return Model(Local(backend, file, config.to_dict(), workers, threads, timeout), config.name)
    except WorkbenchError as error:
        raise error.about(str(path)) from error.__cause__
