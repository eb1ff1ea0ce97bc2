"""The local server's `onnxruntime`, `pytorch` and `paddle` backends: the kit around a runtime."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .. import backend as kit
from .. import runtimes
from ..config import generate, model_rules
from ..errors import ConfigError

NOTICE = "workbench notice: "


class RuntimeModel(kit.Model):
    backend: str

    @classmethod
    def auto_complete_config(cls, holder: Any) -> Any:
        """Like NVIDIA's backends, fill in a config that has no inputs or no outputs."""
        config = holder.as_dict()
        if cls.backend == "pytorch" or (config["input"] and config["output"]):
            return holder
        import triton_python_backend_utils

        folder = Path(triton_python_backend_utils.get_model_dir())
        graph = runtimes.runtime(cls.backend).graph(cls._file(folder, config))
        declared = bool(config["input"] or config["output"])
        size = config["max_batch_size"] or (0 if declared else None)
        fields = generate.from_graph(graph, cls.backend, size)
        holder.set_max_batch_size(fields["max_batch_size"])
        for side in ("input", "output"):
            config[side] = config[side] or fields[side]
        if fields["max_batch_size"] > 1 and "sequence_batching" not in config:
            holder.set_dynamic_batching()
        return holder

    @classmethod
    def _file(cls, folder: Path, config: dict[str, Any]) -> Path:
        return runtimes.model_file(folder, cls.backend, config.get("default_model_filename", ""))

    def setup(self) -> None:
        runtime, file = runtimes.runtime(self.backend), self._file(self.folder, self.config)
        faults = model_rules.faults(self.config, self.backend, file)
        if errors := [f"{fault.problem} {fault.fix}" for fault in faults if fault.severity == "error"]:
            raise ConfigError(" ".join(errors))
        if self.gpu is not None and not runtime.has_gpu():
            print(f"{NOTICE}{self.config['name']!r} runs on the CPU: the installed {self.backend} has no GPU support.")
            self.gpu = None
        instances = sum(group["count"] for group in self.config["instance_group"])
        threads = int(self.parameters.get("intra_op_thread_count", 0)) or max(runtimes.cores() // instances, 1)
        self.binary = self.input_names
        self._predict = runtime.load(file, self.input_names, list(self.outputs), threads, self.gpu)

    def infer(self, /, **arrays: Any) -> kit.Arrays:
        return self._predict(arrays)
