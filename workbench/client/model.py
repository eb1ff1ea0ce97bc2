"""`Model`: one class for inference, whatever runs behind it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._helpers.display import Part, Shown, Table
from ..errors import InputError, ModelError, NotFoundError, WorkbenchError, names_misspelt_options
from ..tensors import binding
from ..tensors.signature import Signature
from ..tensors.specs import Specs
from ..wire.seam import Call, Endpoint
from . import ensembles, label_files, mapping, versions
from .caller import REQUEST_OPTIONS, Caller, Names
from .management.manager import Manager
from .result import Result
from .result.frames import Layout
from .row_index import shared_index
from .sequence import ModelSequence

if TYPE_CHECKING:
    from ..config.model_config import Config

_MAP_OPTIONS = (*REQUEST_OPTIONS, *mapping.OPTIONS)


class Model(Shown):
    """A model on a Triton or MindSpore server, or on this machine. It can be shared by threads, and pickled.

    `client[name]` and `wb.local(path)` make one.
    """

    def __init__(self, endpoint: Endpoint[Any], manager: Manager | None = None) -> None:
        self.name = endpoint.name
        self.version = versions.shown(endpoint.version)
        self._caller = Caller(endpoint)
        self._manager = manager
        self._partials = mapping.Partials()
        self._class_names: tuple[Signature | None, Sequence[str]] = (None, ())  # as read for this signature

    @property
    def _signature(self) -> Signature:
        return self._caller.signature

    @property
    def inputs(self) -> Specs:
        """A `TensorSpec` for each input, by place or by name."""
        return self._signature.inputs

    @property
    def outputs(self) -> Specs:
        """A `TensorSpec` for each output, by place or by name."""
        return self._signature.outputs

    @property
    def config(self) -> Config:
        """The config that is live now, with all that the server has filled in."""
        from ..config.model_config import Config

        self.refresh()
        fallback = self._caller.description.fallback
        if fallback:
            raise InputError(f"model {self.name!r} has no config to show: {fallback.reason} See .inputs and .outputs.")
        return Config.from_dict(self._caller.description.config)

    @property
    def check_outputs(self) -> bool:
        """Whether each reply is held to the config's names, datatypes and shapes. It is, unless you set this False."""
        return self._caller.check_outputs

    @check_outputs.setter
    def check_outputs(self, check: bool) -> None:
        self._caller.check_outputs = check

    @property
    def partial(self) -> Result | None:
        """The finished rows of this thread's last `map`, if it did not end well.

        A thread that has run no `map` sees those of the last one that failed in any thread.
        """
        return self._partials.get()

    def refresh(self) -> bool:
        """Read the config again, and say whether it has changed. A call that does not fit does this by itself."""
        return self._caller.refresh()

    def metadata(self) -> dict[str, Any]:
        """The server's own description: the name, versions, platform, inputs and outputs."""
        endpoint = self._caller.endpoint
        if endpoint.management is None:
            raise InputError(f"{endpoint.url} has no metadata; that needs a Triton server. See .inputs and .outputs.")
        return endpoint.management.model_metadata(self.name, endpoint.version)

    def infer(self, /, *inputs: object, outputs: Names = None, timeout: float | None = None, **keywords: Any) -> Result:
        """Send one request, and return its reply.

        Args:
            *inputs: The inputs in order, or one dict of them. One value beside rows is repeated.
            outputs: The outputs to return, in this order. Default: all, in the config's order.
            timeout: Seconds to wait. Default: the client's.
            **keywords: Inputs by name, and these options, none of which is set by default: `request_id` (text),
                `parameters` (a dict for the model), `priority` (1 is the highest) and `top_k` (a number of classes,
                for `Result.labels`).
        """
        if outputs is not None or timeout is not None:
            keywords = _given(keywords, outputs=outputs, timeout=timeout)
        signature = self._caller.signature
        try:
            try:
                return self._infer(inputs, keywords)
            except (InputError, NotFoundError, ModelError) as error:
                # The request may not fit because the model was reloaded with other tensors.
                reloaded = self._caller.signature is not signature or self._caller.was_reloaded()
                in_sequence = "sequence_id" in (keywords.get("parameters") or ())
                if not reloaded or (in_sequence and isinstance(error, ModelError)):  # it may have run
                    raise
            return self._infer(inputs, keywords)
        except WorkbenchError as error:
            raise error.about(f"model {self.name!r}") from error.__cause__

    def _infer(self, inputs: Sequence[object], keywords: Mapping[str, object]) -> Result:
        caller = self._caller
        started = time.perf_counter()
        call = caller.plain
        timeout = caller.endpoint.timeout
        named = None
        if keywords:
            named, options = self._split(inputs, keywords, REQUEST_OPTIONS)
            if options:
                call = caller.call(options)
                timeout = caller.timeout(options.get("timeout"))
        caller.require_fitting(call)
        signature = caller.signature.for_values(inputs)
        arrays, rows = signature.fit(inputs, named)
        count = rows or signature.open_rows(arrays) or 1
        index = shared_index((*inputs, *named.values()) if named else inputs, count)
        raw = caller.send(caller.endpoint.prepare(call, arrays, signature.datatypes), timeout)
        return self._result(raw, call, rows, started, Layout(count, index, call.top_k > 0))

    def _split(
        self, inputs: Sequence[object], keywords: Mapping[str, object], options: Sequence[str]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The keywords that are inputs, and those that are options."""
        return binding.split_keywords(self._signature.datatypes, bool(inputs), keywords, options)

    def _result(
        self, raw: object, call: Call, rows: int | None, started: float, layout: Layout | None = None
    ) -> Result:
        caller = self._caller
        try:
            outputs, request_id, version, parameters = caller.decode(raw, call, rows)
        except ModelError:
            if not caller.was_reloaded():
                raise
            outputs, request_id, version, parameters = caller.decode(raw, call, rows)
        latency_ms = (time.perf_counter() - started) * 1e3
        datatypes = caller.signature.output_datatypes
        if layout is None:
            layout = Layout(None if caller.signature.batching else 1, ranked=call.top_k > 0)
        elif rows is None and any(array.shape[:1] != (layout.rows,) for array in outputs.values()):
            layout = layout if layout.rows == 1 else Layout(1, ranked=layout.ranked)  # one answer for all of axis 0
        return self._with_class_names(
            Result(outputs, self.name, latency_ms, request_id, version, parameters, datatypes=datatypes, layout=layout)
        )

    def _with_class_names(self, result: Result) -> Result:
        signature = self._caller.signature
        if signature.label_files:
            if self._class_names[0] is not signature:
                self._class_names = signature, label_files.class_names(self._manager, self.name, signature)
            result.class_names = self._class_names[1]
        return result

    def map(
        self,
        /,
        *data: object,
        outputs: Names = None,
        batch_size: int | None = None,
        pad: object = None,
        trim: mapping.Trim = None,
        concurrency: int | None = None,
        retries: int | None = None,
        timeout: float | None = None,
        executor: object = None,
        progress: bool | None = None,
        **keywords: object,
    ) -> Result:
        """Run a whole data set, whose axis 0 counts rows, and return the rows in order.

        After an error or an interrupt, the finished rows are in the exception's `partial`, and in `model.partial`.

        Args:
            *data: The inputs in order; or one dict, DataFrame or Dataset of them. One value beside rows is repeated.
            outputs: The outputs to return, in this order. Default: all, in the config's order.
            batch_size: Rows in a request. Default: the model's limit, within 16 MB. Where the server states none,
                a short trial finds a size that leaves the answers unchanged.
            pad: One value, or a dict by input, with which rows of different lengths fill up a batch. Default: only
                rows of equal shape share one.
            trim: The outputs from which the padding is cut off again; or a dict that gives, for each, the padded
                input whose lengths it has. Default: none.
            concurrency: Requests in flight. Default: 8, or a local model's workers.
            retries: How often a request goes again while the server or the model is away. Default: 5, over 8 s.
            timeout: Seconds for each request. Default: the client's.
            executor: A Dask client or a process pool that shares the work. Default: none.
            progress: Whether to show a bar. Default: after a second, in a terminal or a notebook.
            **keywords: Inputs by name, and the options `request_id`, `parameters`, `priority` and `top_k` of `infer`.
        """
        keywords = _given(
            keywords,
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
        try:
            self.refresh()
            named, options = self._split(data, keywords, _MAP_OPTIONS)
            return self._with_class_names(mapping.run(self._caller, data, named, options, self._partials))
        except WorkbenchError as error:
            raise error.about(f"model {self.name!r}") from error.__cause__

    def stream(
        self, /, *inputs: object, outputs: Names = None, timeout: float | None = None, **keywords: object
    ) -> Iterator[Result]:
        """Send one request to a decoupled model, and yield its replies. It goes out when the first is asked for.

        Args:
            *inputs: The inputs in order, or one dict of them.
            outputs: The outputs to return, in this order. Default: all, in the config's order.
            timeout: Seconds for the whole stream. Default: the client's.
            **keywords: Inputs by name, and the options `request_id`, `parameters`, `priority` and `top_k` of `infer`.
        """
        caller = self._caller
        try:
            self.refresh()
            named, options = self._split(inputs, _given(keywords, outputs=outputs, timeout=timeout), REQUEST_OPTIONS)
            call = caller.call(options, streams=True)
            caller.require_fitting(call)
            signature = caller.signature.for_values(inputs)
            arrays = {name: array.copy() for name, array in signature.fit(inputs, named)[0].items()}
            request = caller.endpoint.prepare(call, arrays, signature.datatypes)
            return self._results(caller.stream(request, caller.timeout(options.get("timeout"))), call)
        except WorkbenchError as error:
            raise error.about(f"model {self.name!r}") from None

    def _results(self, raws: Generator[object, None, None], call: Call) -> Iterator[Result]:
        started = time.perf_counter()
        try:
            with contextlib.closing(raws):
                for raw in raws:
                    result = self._result(raw, call, None, started)
                    if result:  # a reply with no outputs only marks the end
                        yield result
        except WorkbenchError as error:
            raise error.about(f"model {self.name!r}") from error.__cause__

    def inspect(self, /, *inputs: object, timeout: float | None = None, **keywords: object) -> Result:
        """Send one request through an ensemble's steps, and return every tensor, by its name in the ensemble.

        Each step is called in turn, so nothing changes on the server. If one fails, the error's `partial` has the
        tensors up to it.

        Args:
            *inputs: The inputs in order, or one dict of them.
            timeout: Seconds for all steps together. Default: the client's.
            **keywords: Inputs by name, and the options `request_id`, `parameters` and `priority` of `infer`.
        """
        try:
            self.refresh()
            named, options = self._split(inputs, _given(keywords, timeout=timeout), ensembles.INSPECT_OPTIONS)
            service = self._manager.service if self._manager else None
            return ensembles.inspect(self._caller, service, inputs, named, options)
        except WorkbenchError as error:
            raise error.about(f"model {self.name!r}") from error.__cause__

    @names_misspelt_options
    def sequence(self, id: int | str | None = None) -> ModelSequence:
        """A series of requests that share a stateful model's state. Use it in a `with` block.

        Args:
            id: The sequence's id on the server. Default: a random one.
        """
        return ModelSequence(self._caller, self, id)

    def close(self) -> None:
        """Stop a local model's workers. A served model's connections belong to its client."""
        if not self._caller.endpoint.remote:
            self._caller.endpoint.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _view(self) -> tuple[Part, ...]:
        endpoint = self._caller.endpoint
        description = self._caller.description
        version = f", version {endpoint.version}" if endpoint.version else ""
        tensors = [
            (side, f"{spec.name} (optional)" if spec.optional else spec.name, spec.datatype, list(spec.shape))
            for side, specs in (("input", self.inputs), ("output", self.outputs))
            for spec in specs
        ]
        steps = [(step.model, ", ".join(step.takes), ", ".join(step.gives)) for step in description.steps]
        return (
            f"Model {self.name}{version} at {endpoint.url}",
            ", ".join(_facts(self._caller)),
            Table(["", "name", "datatype", "shape"], tensors),
            Table(["step", "takes", "gives"], steps),
        )


def _facts(caller: Caller) -> Iterator[str]:
    endpoint = caller.endpoint
    description = caller.description
    signature = caller.signature
    if description.backend or not description.fallback:
        yield description.backend
    if signature.unknown_limit:
        yield "batch limit unknown (map tries batches first, unless you pass batch_size=)"
    elif not endpoint.batch_rows:
        yield f"batches of up to {signature.max_batch_size}" if signature.batching else "no batching"
    if not endpoint.remote:
        yield f"{endpoint.in_flight} worker(s)"
    else:
        if description.queue_delay_ms:
            yield f"dynamic batching (waits up to {description.queue_delay_ms:g} ms)"
        elif description.dynamic_batching:
            yield "dynamic batching"
        for group in description.instance_groups:
            yield f"{group.size} {group.kind} instance(s)"
    if signature.decoupled:
        yield "decoupled"
    if signature.stateful:
        yield "stateful"
    if description.fallback:
        yield "no config from the server"


def _given(keywords: dict[str, Any], **declared: object) -> dict[str, Any]:
    """All keywords of a call. Those that the method declares count too, since a model may have an input so named."""
    return keywords | {name: value for name, value in declared.items() if value is not None}


def caller_of(model: object) -> Caller:
    """The way in for an add-on that sends requests of its own."""
    if not isinstance(model, Model):
        raise InputError(f"expected a Model, such as client['lenet'], got {type(model).__name__}.")
    return model._caller


def manager_of(model: Model) -> Manager | None:
    """What the model's client knows about its server; None for a local model."""
    return model._manager
