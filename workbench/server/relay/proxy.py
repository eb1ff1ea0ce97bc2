"""The stub's side: a Python model that hands each of Triton's calls to a worker."""

from __future__ import annotations

import contextlib
import json
import math
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...engines.worker import Worker, WorkerDied
from ...errors import DeadlineError
from . import host, messages
from .messages import RelayedError, Source

if TYPE_CHECKING:
    from triton_python_backend_utils import InferenceRequest, InferenceResponse, ModelConfig

_EXIT_SECONDS = 3


class Proxy:
    """One instance of a model. A worker that dies is not replaced, since what the model remembered went with it."""

    home: Path  # the server's own folder
    command_line: bytes  # the stub's
    may_complete: bool  # whether the model's code has an auto_complete_config

    def __init__(self) -> None:
        import triton_python_backend_utils

        self._triton = triton_python_backend_utils
        self._death = ""
        # It stays in the server's process group, so that whatever it starts is killed with the server.
        self._worker: Worker[host.Call, Any] = Worker(
            partial(host.Host, Source.of_stub(self.command_line)),
            load_seconds=math.inf,
            python=["/bin/sh", str(self.home / "worker.sh")],
            own_session=False,
        )
        self._record = self.home / "workers" / str(self._worker.pid)
        self._record.write_bytes(self.command_line)

    @classmethod
    def auto_complete_config(cls, holder: ModelConfig) -> ModelConfig:
        config = holder.as_dict()
        if not cls.may_complete and config["input"] and config["output"]:
            return holder
        proxy = cls()
        completed = proxy._load("complete", json.dumps(config))
        proxy._end()
        return proxy._triton.ModelConfig(completed)

    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        self._name = config["name"]
        self._instance = args["model_instance_name"]
        self._decoupled = self._triton.using_decoupled_model_transaction_policy(config)
        self._load("initialize", args)

    def _load(self, step: str, argument: object) -> Any:
        try:
            return self._worker.call((step, argument))
        except BaseException as error:
            self._record.unlink()
            self._worker.close()
            if isinstance(error, WorkerDied):
                raise RelayedError(f"its process died as it loaded (status {error.status}).") from None
            raise

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse] | None:
        self._requests = requests
        self._unfinished = set(range(len(requests)))
        try:
            if not self._death:
                responses = self._worker.call(("execute", [_packed(each) for each in requests]), reply=self._reply)
                return None if responses is None else [self._response(each) for each in responses]
        except WorkerDied as error:
            self._report_death(error.status)
        finally:
            self._requests = []  # Triton frees a request only once Python has let go of it
        failed: messages.Response = ({}, (self._death, False))
        if not self._decoupled:
            return [self._response(failed) for _ in requests]
        for index in self._unfinished:
            sender = requests[index].get_response_sender()
            sender.send(self._response(failed), flags=self._triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        return None

    def _report_death(self, status: int | None) -> None:
        # Clients know a crashed model by Triton's words for it, "Stub process".
        self._death = (
            f"model {self._name!r}: Stub process {self._instance!r} has lost the worker that ran the model's code "
            f"(status {status}; the server's log may say why)."
        )
        print(self._death)
        try:
            os.utime(self._triton.get_model_dir())  # Triton loads a model again only if its folder has changed
        except OSError:
            self._death += " Its folder is read-only, so unload it first."

    def _reply(self, question: tuple[str, int, messages.Response | None, int]) -> bool:
        """Do what the model asks of a request's response sender."""
        action, index, response, flags = question
        sender = self._requests[index].get_response_sender()
        if action == "is_cancelled":
            return sender.is_cancelled()
        sender.send(None if response is None else self._response(response), flags=flags)
        if flags & self._triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL:
            self._unfinished.discard(index)
        return True

    def _response(self, response: messages.Response) -> InferenceResponse:
        triton = self._triton
        outputs, error = response
        if error is None:
            tensors = [triton.Tensor(name, messages.unpack(packed)) for name, packed in outputs.items()]
            return triton.InferenceResponse(tensors)
        text, invalid = error
        code = triton.TritonError.INVALID_ARG if invalid else triton.TritonError.INTERNAL
        return triton.InferenceResponse(error=triton.TritonError(text, code))

    def finalize(self) -> None:
        try:
            if not self._death:
                self._worker.call(("finalize", None))
        except WorkerDied as error:
            self._death = str(error)
        finally:
            self._end()

    def _end(self) -> None:
        """Let the worker exit as a program does, so that its files are flushed and its exit handlers run."""
        self._record.unlink()
        if not self._death:
            with contextlib.suppress(WorkerDied, DeadlineError):
                self._worker.call(("exit", None), _EXIT_SECONDS)
        self._worker.close()


def _packed(request: InferenceRequest) -> messages.Request:
    inputs = {tensor.name(): messages.pack(tensor.as_numpy()) for tensor in request.inputs()}
    return inputs, request.parameters(), request.request_id(), request.correlation_id(), request.flags()
