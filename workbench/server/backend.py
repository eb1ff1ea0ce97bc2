"""The local server's `onnxruntime`, `pytorch` and `paddle` backends: the kit around a runtime."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..config import generate
from ..engines import backend_rules, config_json, frameworks, from_files, kit, model_rules
from ..engines.config_json import Fields
from ..errors import ConfigError, ModelError
from ..tensors.description import Description
from .state import SequenceStates

if TYPE_CHECKING:
    from triton_python_backend_utils import InferenceRequest, InferenceResponse, ModelConfig

NOTICE = "workbench notice: "


def _tell(name: str, notice: str) -> None:
    """Write a line to the server's log that `wb.serve` turns into a warning."""
    line = f"{NOTICE}model {name!r}: {' '.join(notice.split())}"
    print(line.encode("ascii", "backslashreplace").decode(), flush=True)  # the stub's output may be ASCII


class RuntimeModel(kit.Model):
    backend: str

    @classmethod
    def auto_complete_config(cls, holder: ModelConfig) -> ModelConfig:
        """Like NVIDIA's backends, fill in a config that has no inputs or no outputs."""
        config = holder.as_dict()
        if cls.backend == "pytorch" or (config["input"] and config["output"]):
            return holder
        import triton_python_backend_utils

        model_rules.refuse_unsupported(config)
        folder = Path(triton_python_backend_utils.get_model_dir())
        fields, notice = from_files.complete(config, cls.backend, cls._file(folder, config))
        if notice:
            _tell(config["name"], notice)
        holder.set_max_batch_size(fields["max_batch_size"])
        config["input"] = fields["input"]
        config["output"] = fields["output"]
        if fields["max_batch_size"] > 1 and "sequence_batching" not in config:
            holder.set_dynamic_batching()
        return holder

    @classmethod
    def _file(cls, folder: Path, config: Fields) -> Path:
        return frameworks.model_file(folder, cls.backend, config.get("default_model_filename", ""))

    def setup(self) -> None:
        runtime = frameworks.runtime(self.backend)
        file = self._file(self.folder, self.config)
        for caution in model_rules.require_runnable(self.config, self.backend, file):
            _tell(self.config["name"], caution)
        if self.gpu is not None and not runtime.has_gpu():
            _tell(self.config["name"], f"it runs on the CPU: the installed {self.backend} has no GPU support.")
            self.gpu = None
        instances = Description(self.config).instances
        threads = backend_rules.whole_number(self.parameters.get("intra_op_thread_count", "")) or 0
        if threads < 1:
            threads = max(frameworks.cores() // instances, 1)
        self.binary = self.input_names
        self._predict = runtime.load(file, self.input_names, list(self.outputs), threads, self.gpu)
        self._states = SequenceStates(self.config) if config_json.states(self.config) else None
        if self._states and self.decoupled:
            raise ConfigError("the local Triton's backends lack sequence state in a decoupled model. Remove decoupled.")

    def infer(self, /, **arrays: np.ndarray) -> kit.Arrays:
        outputs = self._predict(arrays)
        if self.backend == "pytorch":  # the kit would cast, where NVIDIA's backend refuses
            for name, array in outputs.items():
                if array.dtype != self._dtypes[name]:
                    wanted = self.outputs[name]["data_type"]
                    given = generate.config_type(array.dtype)
                    raise ModelError(f"output {name!r} is {wanted} in the config, but forward() returns {given}.")
        return outputs

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse] | None:
        if self._states is None:
            return super().execute(requests)
        return [self._response(self._step(request, self._states)) for request in requests]

    def _step(self, request: InferenceRequest, states: SequenceStates) -> kit.Arrays | Exception:
        """Answer one request of a sequence, with the state that the last one left."""
        sequence = request.correlation_id()
        flags = request.flags()
        if not sequence:  # Triton fills the idle slots of a batch with requests whose answers it drops
            return {}
        try:
            given = self._request(request)
            given.arrays |= states.inputs(sequence, bool(flags & self._triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START))
            (answer,) = self.answer([given])
            if isinstance(answer, Exception):
                return answer
            states.update(sequence, answer)
            return {tensor["name"]: answer[tensor["name"]] for tensor in self.config["output"]}
        except ModelError as error:
            return error
        finally:
            if flags & self._triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
                states.end(sequence)
