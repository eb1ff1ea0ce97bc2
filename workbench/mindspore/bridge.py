"""A server that answers `MSService` calls with any `Model`."""

from __future__ import annotations

import math
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from .._helpers.display import Shown
from ..client.model import Model, caller_of
from ..errors import (
    DeadlineError,
    FormatError,
    InputError,
    SetupError,
    UnavailableError,
    WorkbenchError,
    names_misspelt_options,
)
from ..tensors.shapes import fit_request
from ..tensors.specs import TensorSpec

if TYPE_CHECKING:
    import grpc

_CODES = {
    InputError: "INVALID_ARGUMENT",
    FormatError: "INVALID_ARGUMENT",
    DeadlineError: "DEADLINE_EXCEEDED",
    UnavailableError: "UNAVAILABLE",
}


def _unflatten(model: Model, spec: TensorSpec, array: np.ndarray) -> np.ndarray:
    """The stock client sends an image file as one flat list, which gets the model's shape back here."""
    signature = caller_of(model).signature
    if array.ndim != 1 or fit_request(array.shape, spec.shape, signature.batching) is not None:
        return array
    dims = signature.dims(spec)
    shape = (1, *dims) if signature.batching and -1 in dims else spec.shape
    unit = math.prod(size for size in shape if size != -1)
    fills = array.size % unit == 0 if -1 in shape else array.size == unit
    if shape.count(-1) > 1 or not array.size or not fills:
        needed = f"a multiple of {unit}" if -1 in shape else str(unit)
        raise InputError(
            f"model {model.name!r}: input {spec.name!r} came as {array.size} flat values, which do not fill its shape "
            f"{list(spec.shape)} in one clear way: that takes {needed}."
        )
    return array.reshape(shape)


class Bridge(Shown):
    """It listens at `url` until `stop()`, the end of its `with` block, or the end of this process."""

    def __init__(self, model: Model, host: str, port: int, workers: int) -> None:
        import grpc

        from . import endpoint as wire

        caller = caller_of(model)

        def predict(request: bytes, context: grpc.ServicerContext) -> bytes:
            try:
                arrays = wire.unpack(request)
                if len(arrays) <= len(model.inputs):
                    arrays = [_unflatten(model, *pair) for pair in zip(model.inputs, arrays, strict=False)]
                seconds = min(context.time_remaining() or math.inf, caller.endpoint.timeout)
                result = model.infer(*arrays, timeout=max(seconds, 1e-3))
                return wire.pack(result[name] for name in model.outputs.names or result)
            except WorkbenchError as error:
                return context.abort(grpc.StatusCode[_CODES.get(type(error), "INTERNAL")], str(error)[:2000])

        for spec in (*model.inputs, *model.outputs):
            if spec.datatype == "BYTES":
                raise InputError(f"model {model.name!r}: {spec.name!r} is BYTES, and MSService has no such datatype.")
        caller.require_fitting(caller.plain)
        methods = {"Predict": predict, "Test": lambda request, context: b""}
        handlers = {name: grpc.unary_unary_rpc_method_handler(method) for name, method in methods.items()}
        options = [("grpc.max_receive_message_length", -1), ("grpc.so_reuseport", 0)]
        pool = ThreadPoolExecutor(workers, "workbench-bridge")
        server = grpc.server(pool, [grpc.method_handlers_generic_handler(wire.SERVICE, handlers)], options=options)
        try:
            port = server.add_insecure_port(f"{host}:{port}")
        except RuntimeError:
            raise SetupError(f"cannot listen on {host}:{port}. Choose another port, or leave it out.") from None
        server.start()
        self.model = model
        self.url = f"mindspore://{host}:{port}"
        self.stop = weakref.finalize(self, _stop, server, pool)

    def __enter__(self) -> Bridge:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _view(self) -> tuple[str]:
        return (f"MSService bridge to {self.model.name} at {self.url}, {'running' if self.stop.alive else 'stopped'}",)


def _stop(server: grpc.Server, pool: ThreadPoolExecutor) -> None:
    server.stop(0.5).wait(2)
    pool.shutdown(wait=False, cancel_futures=True)


@names_misspelt_options
def serve(model: Model, port: int = 0, host: str = "127.0.0.1", workers: int = 32) -> Bridge:
    """Answer MindSpore Serving's clients. Keep the result: the bridge stops when nothing refers to it any more.

    Args:
        model: The model that answers. It may have no BYTES tensor.
        port: The port to listen on. Default: 0, for any free one.
        host: The address to listen on. Default: loopback.
        workers: The most requests to work on at once. Default: 32.
    """
    return Bridge(model, host, port, workers)
