"""`Model`: one class for inference, whatever runs behind it."""

from __future__ import annotations

import contextlib
import json
import threading
import time
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from . import binding, mapping, runtimes
from .display import Shown, Table
from .errors import InputError, ModelError, NotFoundError, WorkbenchError, positive
from .files import StrPath, local_path
from .result import Result
from .rows import REQUEST_BYTES, Rows
from .sender import Job
from .sequence import ModelSequence
from .signature import Signature
from .specs import Specs
from .transports.base import Arrays, Call, Reply, Transport

if TYPE_CHECKING:
    from .config.model_config import Config

Names = str | Sequence[str] | None

_CALL_OPTIONS = ("outputs", "request_id", "parameters", "priority", "top_k")
_INFER_OPTIONS = (*_CALL_OPTIONS, "timeout")
_MAP_OPTIONS = (*_INFER_OPTIONS, "batch_size", "pad", "trim", "concurrency", "retries", "executor", "progress")


class _Partials:
    """The partial results of `map`. They stay behind when the model is pickled."""

    def __init__(self) -> None:
        self.by_thread: weakref.WeakKeyDictionary[threading.Thread, Result | None] = weakref.WeakKeyDictionary()
        self.latest: Result | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Partials, ()


class Model(Shown):
    """A model on a Triton or MindSpore server, or on this machine. It can be shared by threads, and pickled."""

    check_outputs = True  # whether a reply is held to the config's names, datatypes and shapes

    def __init__(
        self, transport: Transport, name: str, version: int | str | None = None, ordered: bool | None = True
    ) -> None:
        """`ordered` says whether the inputs are listed in their author's order. With None, the backend decides."""
        if version is not None and not str(version).isdecimal():
            raise InputError(f"model {name!r}: a version is a whole number, got {version!r}.")
        self.transport, self.name, self.version = transport, name, None if version is None else int(version)
        self._plain = Call(name, "" if version is None else str(self.version))
        self._ordered = ordered
        self._partials = _Partials()
        self.signature = Signature({})
        self.refresh()

    def refresh(self) -> bool:
        """Read the config again, and say whether it has changed. A call that does not fit does this by itself."""
        config = self.transport.ask("ModelConfig", name=self.name, version=self._plain.version).get("config", {})
        if config == self.signature.config:
            return False
        names = [tensor["name"] for tensor in config.get("input", ())]
        if any(old != new and old in names for old, new in zip(self.inputs.names, names, strict=False)):
            self._ordered = False  # an input has moved, and the caller may mean either order
        signature = Signature(config, self._ordered)
        self._plain = self._plain._replace(all_outputs=tuple(signature.outputs.names))
        self.signature = signature
        return True

    def _trust_order(self) -> None:
        self._ordered = self.signature.ordered = True

    @property
    def partial(self) -> Result | None:
        """The finished rows of this thread's last `map`, if it did not end well.

        A thread that has run no `map` sees those of the last one that failed in any thread.
        """
        return self._partials.by_thread.get(threading.current_thread(), self._partials.latest)

    @partial.setter
    def partial(self, result: Result | None) -> None:
        partials, thread = self._partials, threading.current_thread()
        if result is not None or partials.by_thread.get(thread) is partials.latest:
            partials.latest = result
        partials.by_thread[thread] = result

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
        return self._plain._replace(
            outputs=chosen,
            id=str(request_id),
            parameters=json.dumps(values),
            top_k=int(top_k or 0),
            repeatable=not values.get("sequence_id"),
        )

    def decode(self, raw: Any, call: Call, rows: int | None) -> Reply:
        """A reply, held to the config and in its order. It makes no call, so it is safe inside a load test."""
        reply = self.transport.decode(raw)
        outputs = reply.outputs
        if self.check_outputs and not call.top_k:
            self.signature.check(outputs, call.outputs, rows)
        wanted = call.outputs or self._plain.all_outputs
        if len(outputs) < 2 or tuple(outputs) == wanted:
            return reply
        ordered = {name: outputs[name] for name in wanted if name in outputs}
        return reply._replace(outputs=ordered if call.outputs else ordered | outputs)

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
            caller = "seq" if self.signature.stateful else "model"
            raise InputError(
                f"it is decoupled, so it gives any number of replies. Use: for result in {caller}.stream(...)"
                + (", inside: with model.sequence() as seq" if self.signature.stateful else "")
            )
        self._require_sequence(call, "infer")

    def _require_sequence(self, call: Call | None, method: str) -> None:
        if self.signature.stateful and (call is None or call.repeatable):
            raise InputError(f"it is stateful. Use: with model.sequence() as seq: seq.{method}(...)")

    def _split(
        self, inputs: Sequence[Any], keywords: dict[str, Any], valid: Collection[str], **declared: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The keywords that are inputs, and the options. `declared` are those that the method's signature names."""
        keywords = keywords | {name: value for name, value in declared.items() if value is not None}
        return binding.split_keywords(self.signature.datatypes, bool(inputs), keywords, valid)

    def _arguments(self, inputs: Sequence[Any], keywords: dict[str, Any]) -> tuple[Arrays, dict[str, Any]]:
        """The arrays and the options of one request."""
        try:
            named, options = self._split(inputs, keywords, _INFER_OPTIONS)
            return self.signature.for_values(inputs).fit(inputs, named)[0], options
        except WorkbenchError as error:
            raise error.about(f"model {self.name!r}") from None

    def _call(self, options: Mapping[str, Any]) -> Call:
        return self.call(**{name: options[name] for name in _CALL_OPTIONS if name in options})

    def _result(self, reply: Reply, started: float) -> Result:
        latency_ms = (time.perf_counter() - started) * 1e3
        return Result(reply[0], self.name, latency_ms, *reply[1:], datatypes=self.signature.output_datatypes)

    def infer(self, /, *inputs: Any, outputs: Names = None, timeout: float | None = None, **keywords: Any) -> Result:
        """Send one request, and return its reply.

        Args:
            inputs: The inputs in order, or one dict of them.
            outputs: The outputs to return, in this order. Default: all, in the config's order.
            timeout: Seconds to wait. Default: the client's.
            keywords: Inputs by name, and these options: `request_id` (text), `parameters` (a dict for the model),
                `priority` (1 is the highest) and `top_k` (a number of classes, for `Result.labels`).
        """
        has_keywords = bool(keywords) or outputs is not None or timeout is not None
        try:
            for last in (False, True):
                call, signature, started = self._plain, self.signature, time.perf_counter()
                named, seconds = None, self.transport.timeout
                try:
                    if has_keywords:
                        named, options = self._split(inputs, keywords, _INFER_OPTIONS, outputs=outputs, timeout=timeout)
                        call, seconds = self._call(options), self._timeout(options.get("timeout"))
                    self.require_plain(call)
                    fitting = signature.for_values(inputs)
                    arrays, rows = fitting.fit(inputs, named)
                    raw = self.transport.send(self.transport.prepare(call, arrays, fitting.datatypes), seconds)
                    break
                except (InputError, NotFoundError, ModelError) as error:
                    ran = isinstance(error, ModelError) and not call.repeatable
                    if last or not (self.signature is not signature or self._changed()) or ran:
                        raise
            return self._result(self._decode_after_any_reload(raw, call, rows), started)
        except WorkbenchError as error:
            raise error.about(f"model {self.name!r}") from error.__cause__

    def map(
        self,
        /,
        *data: Any,
        outputs: Names = None,
        batch_size: int | None = None,
        pad: Any = None,
        trim: Names = None,
        concurrency: int | None = None,
        retries: int | None = None,
        timeout: float | None = None,
        executor: Any = None,
        progress: bool | None = None,
        **keywords: Any,
    ) -> Result:
        """Run a whole data set, whose axis 0 counts rows, and return the rows in order.

        After an error or an interrupt, the finished rows are in the exception's `partial`, and in `model.partial`.

        Args:
            data: The inputs in order; or one dict, DataFrame or Dataset of them.
            outputs: The outputs to return, in this order. Default: all, in the config's order.
            batch_size: Rows in a request. Default: the model's limit, within 16 MB.
            pad: One value, or a dict by input, with which rows of different lengths fill up a batch. Default: only
                rows of equal shape share one.
            trim: The outputs from which the padding is cut off again. Default: none.
            concurrency: Requests in flight. Default: 8, or a local model's workers.
            retries: How often a request goes again while the server or the model is away. Default: 5, over 8 s.
            timeout: Seconds for each request. Default: the client's.
            executor: A Dask client or a process pool that shares the work. Default: none.
            progress: Whether to show a bar. Default: after a second, in a terminal or a notebook.
            keywords: Inputs by name, and the options `request_id`, `parameters`, `priority` and `top_k` of `infer`.
        """
        try:
            self.refresh()
            named, options = self._split(
                data,
                keywords,
                _MAP_OPTIONS,
                outputs=outputs,
                batch_size=batch_size,
                pad=pad,
                trim=trim,
                concurrency=concurrency,
                retries=retries,
                timeout=timeout,
                executor=executor,
                progress=progress,
            )
            self.require_plain()
            rows = Rows(self.signature, data, options.get("pad"), keywords=named)
            return mapping.run(self._job(rows, options), rows, options.get("executor"), options.get("progress"))
        except WorkbenchError as error:
            raise error.about(f"model {self.name!r}") from error.__cause__

    def _job(self, rows: Rows, options: Mapping[str, Any]) -> Job:
        concurrency, retries = options.get("concurrency", self.transport.in_flight), options.get("retries", 5)
        positive(whole=True, concurrency=concurrency, retries=retries or None)
        if options.get("trim") and "pad" not in options:
            raise InputError("trim= cuts padding off again, so it needs pad=.")
        return Job(
            self,
            self._call(options),
            size=rows.batch_size(options.get("batch_size"), self.transport.batch_rows),
            most_bytes=None if "batch_size" in options else REQUEST_BYTES,
            trim=self.signature.choose(options.get("trim")),
            concurrency=concurrency,
            retries=retries,
            timeout=self._timeout(options.get("timeout")),
        )

    def stream(
        self, /, *inputs: Any, outputs: Names = None, timeout: float | None = None, **keywords: Any
    ) -> Iterator[Result]:
        """Send one request to a decoupled model, and yield its replies.

        The arguments are those of `infer`, but `timeout` is for the whole stream.
        """
        try:
            self.refresh()
            named, options = self._split(inputs, keywords, _INFER_OPTIONS, outputs=outputs, timeout=timeout)
            call, (arrays, _) = self._call(options), self.signature.fit(inputs, named)
            self._require_sequence(call, "stream")
            arrays = {name: array.copy() for name, array in arrays.items()}  # they go out with the first read
            prepared = self.transport.prepare(call, arrays, self.signature.datatypes)
            raws = self.transport.stream(prepared, self._timeout(options.get("timeout")))
        except WorkbenchError as error:
            raise error.about(f"model {self.name!r}") from None

        def results() -> Iterator[Result]:
            started = time.perf_counter()
            try:
                with contextlib.closing(raws):  # type: ignore[type-var]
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
        backend, file, config = resolve(local_path(path).absolute(), version, config, options)
        workers = workers or runtimes.cores()
        threads = threads or (1 if backend == "paddle" else max(runtimes.cores() // workers, 1))
        return Model(Local(backend, file, config.to_dict(), workers, threads, timeout), config.name)
    except WorkbenchError as error:
        raise error.about(str(path)) from error.__cause__
