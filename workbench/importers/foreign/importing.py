"""One call of `Repository.add` for a model that has to be exported first."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..._helpers.display import Progress
from ..._helpers.files import local_path
from ...engines import batching, frameworks, probe
from ...engines.frameworks import Arrays
from ...errors import ConfigError, require
from .. import payload
from ..adding import Addition
from ..parts import Part
from . import ensembles, exporting, folders, hub, sources
from .records import FILE, Record
from .task import Task

_STAGES = ("fetching", "loading", "tracing", "exporting", "checking", "storing")
_BATCH_TOLERANCES = {"fp32": 1e-3, "int8": 1e-3, "fp16": 1e-2}  # of an output's largest value


def run(kind: sources.Kind, model: Any, precision: str, addition: Addition) -> tuple[Path, list[str]]:
    """`addition` has the rest of the call. Returns the answering version's folder, and what to warn of."""
    with (
        tempfile.TemporaryDirectory(prefix="workbench-import-", ignore_cleanup_errors=True) as scratch,
        Progress(addition.folder.name, len(_STAGES), "steps") as bar,
    ):
        job = _Import(addition, precision, Path(scratch), bar)
        job.begin("fetching")
        if kind in ("hub", "folder", "pipeline"):
            if addition.config is not None or addition.extras:
                raise ConfigError(
                    "an imported ensemble has configs and files of its own. Leave out config= and files=."
                )
            ensembles.check_options(addition.options)
        stored: Path = getattr(job, f"from_{kind}")(model)
        return stored, job.notes + addition.notes


@dataclass
class _Import:
    addition: Addition
    precision: str
    scratch: Path
    bar: Progress
    notes: list[str] = field(default_factory=list)

    def begin(self, stage: str) -> None:
        self.bar.update(_STAGES.index(stage), stage, at_once=stage not in ("fetching", "storing"))

    # Whole ensembles

    def from_hub(self, source: str) -> Path:
        snapshot = hub.Snapshot(source)
        record = Record(f"{sources.SCHEME}{snapshot.name}", snapshot.commit, self.precision)

        def load() -> Any:
            snapshot.fetch_descriptions()
            return self._load(snapshot.folder, snapshot.fetch_weights)

        return self._ensemble(record, load)

    def from_folder(self, source: str | Path) -> Path:
        folder = local_path(source)
        return self._ensemble(
            Record("a saved folder", folders.digest(folder), self.precision), lambda: self._load(folder)
        )

    def from_pipeline(self, pipeline: object) -> Path:
        return self._ensemble(Record(f"a {type(pipeline).__name__}", "", self.precision), lambda: pipeline)

    def _load(self, folder: Path, fetch_weights: Callable[[], None] | None = None) -> Any:
        task = folders.task_of(folder)
        folders.require_libraries(task)
        if fetch_weights:
            fetch_weights()
        self.begin("loading")
        return folders.load(folder, task)

    def _ensemble(self, record: Record, load: Callable[[], Any]) -> Path:
        """A record without a digest gets one once the model has been traced."""
        folder = self.addition.folder
        parts = ensembles.stored_parts(folder, record)
        if parts is None:
            task = _task_of(load(), self.scratch)
            self.begin("tracing")
            example = task.network_inputs(task.batches[0])
            program = _trace(task, example)
            if not record.digest:
                steps = [folders.digest(part.folder) for part in (task.before, task.after) if part]
                record.digest = hashlib.sha256(repr([exporting.digest(program), steps]).encode()).hexdigest()
            parts = ensembles.stored_parts(folder, record) or self._export(task, program, example)
        self.begin("storing")
        options = self.addition.options
        stored, notes = ensembles.store(folder, parts, record, options, self.addition.overwrite, self.scratch)
        self.notes += notes
        return stored

    def _export(self, task: Task, program: Any, example: Arrays) -> list[Part]:
        self.begin("exporting")
        file = exporting.save(exporting.to_onnx(program, list(example), [task.output]), self.scratch / "fp32")
        self.begin("checking")
        task.hold_to_library(file)
        file = exporting.variant(file, self.precision, [example], self.scratch)
        parts = task.parts(file)
        if self.precision == "int8":  # ONNX Runtime has its integer products only on the CPU
            parts[1].config = parts[1].config.replace(gpus=False)
        mixing = task.mixing(file, _BATCH_TOLERANCES[self.precision])
        if mixing:
            if self.addition.options.get("max_batch_size", 1) != 1:
                raise ConfigError(f"it cannot batch: {mixing}. Leave max_batch_size out.")
            self.notes.append(f"batching is off, and a request takes one row, because {mixing}.")
            for part in parts:
                part.config = batching.one_row_at_a_time(part.config)
        return parts

    # Networks alone

    def from_module(self, module: object) -> Path:
        from . import modules

        self.begin("tracing")
        options = self.addition.options
        dynamic_axes: Any = options.pop("dynamic_axes", None)
        traced = modules.from_module(module, options.get("example"), dynamic_axes)
        stored = self._network("a torch module", traced)
        left_open = {axis for axes in traced.open_axes().values() for axis in axes}
        for name, axes in (dynamic_axes or {}).items():
            self.notes += [f"its code fixes axis {axis} of {name!r}." for axis in axes if (name, axis) not in left_open]
        if not any(axis == 0 for _, axis in left_open):
            self.notes.append("it takes only the example's number of rows, because its code fixes that size.")
        return stored

    def from_pt2(self, source: Any) -> Path:
        require("torch", "torch")
        from . import modules

        if "dynamic_axes" in self.addition.options:
            raise ConfigError("an exported program has the axes that torch.export's dynamic_shapes= gave it.")
        self.begin("loading")
        is_program = sources.is_instance(source, "torch.export", "ExportedProgram")
        *opened, saved = modules.from_program(source if is_program else local_path(source))
        for traced in opened:
            if traced.open_axes():
                with contextlib.suppress(modules.Differs):
                    return self._network("an exported program", traced)
        if not saved.open_axes():
            self.notes.append("it takes only the shapes that it was exported with. Export it with dynamic_shapes=.")
        return self._network("an exported program", saved)

    def _network(self, source: str, traced: Any) -> Path:
        record = Record(source, exporting.digest(traced.program), self.precision)
        version = record.answers_in(self.addition.folder)
        if version is not None and (version / "model.onnx").is_file():
            return self._store(version / "model.onnx", record, traced.example)
        self.begin("exporting")
        file = traced.export(self.scratch / "fp32")
        self.begin("checking")
        trials = list(itertools.islice(traced.trials(), 2))
        return self._store(exporting.variant(file, self.precision, trials, self.scratch), record, traced.example)

    def from_onnx(self, source: str | Path) -> Path:
        file = local_path(source)
        onnx = frameworks.runtime("onnxruntime")
        graph = onnx.graph(file)
        record = Record("an ONNX file", folders.digest_of(onnx.files(file)), self.precision)
        example = self.addition.options.get("example")
        if example is None:
            arrays = probe.made_up(exporting.predictor(file), graph)
        else:
            arrays = batching.fit_example(example, graph.inputs)
        version = record.answers_in(self.addition.folder)
        if version is not None and (version / "model.onnx").is_file():
            return self._store(version / "model.onnx", record, example)
        self.begin("exporting")
        return self._store(exporting.variant(file, self.precision, [arrays], self.scratch), record, example)

    def _store(self, file: Path, record: Record, example: object) -> Path:
        self.begin("storing")
        extras = payload.join(self.addition.extras or {}, {FILE: record.write(self.scratch)})
        addition = replace(
            self.addition, model=file, extras=extras, options=self.addition.options | {"example": example}
        )
        return addition.run()


def _task_of(loaded: Any, scratch: Path) -> Task:
    from . import pictures, texts

    with exporting.quietly("read its settings", folders.ANY_OTHER):
        if sources.is_instance(loaded, "sentence_transformers", "SentenceTransformer"):
            return texts.embeddings(loaded, scratch)
        if sources.is_instance(loaded, "sentence_transformers", "CrossEncoder"):
            return texts.reranking(loaded, scratch)
        if sources.is_instance(loaded, "transformers", "TextClassificationPipeline"):
            return texts.classification(loaded, scratch)
        if sources.is_instance(loaded, "transformers", "TokenClassificationPipeline"):
            return texts.token_classification(loaded, scratch)
        if sources.is_instance(loaded, "transformers", "ImageClassificationPipeline"):
            return pictures.classification(loaded, scratch)
        if sources.is_instance(loaded, "transformers", "FeatureExtractionPipeline"):
            return texts.embeddings(texts.embedder_of(loaded), scratch)
    raise ConfigError(
        f"it is a {loaded.task} pipeline, and whole ensembles are made for {folders.TASKS}. {folders.ANY_OTHER}"
    )


def _trace(task: Task, example: Arrays) -> Any:
    from .modules import Flat

    flat = Flat(task.network, lambda network, tensors: task.forward(network, dict(zip(example, tensors, strict=True))))
    return exporting.trace(flat, example, {name: [0, 1] if array.ndim == 2 else [0] for name, array in example.items()})
