"""What an imported ensemble consists of, and the check of the whole against the model's own library."""

from __future__ import annotations

import contextlib
import copy
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ...client.model import Model
from ...config.model_config import Config
from ...engines.endpoint import open_endpoint
from ...engines.frameworks import Arrays
from ...errors import ConfigError
from ...tensors import objects
from ..parts import Part
from . import exporting

Row = dict[str, str | bytes]  # the ensemble's inputs
Answer = dict[str, Any]  # its outputs
Copied = TypeVar("Copied")


@dataclass
class Task:
    before: Part  # makes the network's inputs
    network: Any  # a torch module
    forward: Callable[[Any, dict[str, Any]], Any]  # from the network and its inputs to its one output
    output: str
    output_dims: list[int]
    after: Part | None
    batches: Sequence[Sequence[Row]]  # to try it on; the first is also the example that is traced
    library: Callable[[Row], Answer]  # the original's answer
    tolerance: float = 1e-3

    @property
    def network_config(self) -> Config:
        return Config.from_specs(
            inputs=[spec for spec in self.before.config.outputs if spec.name != "spans"],
            outputs={self.output: ("FP32", self.output_dims)},
            backend="onnxruntime",
            instances=1,
        )

    def network_inputs(self, rows: Sequence[Row]) -> Arrays:
        with Chain([self.before]) as chain:
            tensors = chain.run(rows)
        return {spec.name: tensors[spec.name] for spec in self.network_config.inputs}

    def parts(self, network: Path) -> list[Part]:
        found = [self.before, Part("network", self.network_config, network.parent), self.after]
        return [part for part in found if part is not None]

    def hold_to_library(self, network: Path) -> None:
        """Refuse an ensemble that answers any single row otherwise than the original does."""
        with Chain(self.parts(network)) as chain:
            for row in (row for batch in self.batches for row in batch):
                with exporting.quietly("run it in its own library", "Mend that first."):
                    expected = self.library(row)
                problem = _problem(chain.run([row]), expected, self.tolerance)
                if problem:
                    raise ConfigError(
                        f"its export differs from the original: for {row!r:.120}, {problem}. "
                        "Serve it from a Python file that calls its library; see docs/backends.md."
                    )

    def mixing(self, network: Path, tolerance: float) -> str:
        """How a row's answer moves when it has neighbours, and their padding; or "" if it does not."""
        with Chain(self.parts(network)[:2]) as chain:
            for rows in (batch for batch in self.batches if len(batch) > 1):
                try:
                    together = chain.run(rows)[self.output]
                except Exception:
                    return "it fails on several rows at once"
                for place, row in enumerate(rows):
                    alone = chain.run([row])[self.output][0]
                    difference = exporting.difference(together[place, : len(alone)], alone, tolerance)
                    if difference:
                        return f"in a batch, a row's output {self.output!r} {difference}"
        return ""


class Chain(contextlib.ExitStack):
    """Steps that run in this process, each on the tensors that the earlier ones made."""

    def __init__(self, parts: Sequence[Part]) -> None:
        super().__init__()
        self._models = []
        for part in parts:
            file = part.folder / ("model.onnx" if part.role == "network" else "model.py")
            self._models.append(
                self.enter_context(Model(open_endpoint(file, config=part.config.replace(name=part.role), workers=1)))
            )

    def run(self, rows: Sequence[Row]) -> Arrays:
        tensors = {name: objects([row[name] for row in rows])[:, None] for name in rows[0]}
        for model in self._models:
            tensors |= model.infer({spec.name: tensors[spec.name] for spec in model.inputs if spec.name in tensors})
        return tensors


def _problem(tensors: Arrays, expected: Answer, tolerance: float) -> str:
    for name, value in expected.items():
        given = tensors[name][0]
        if name == "entities":
            difference = _other_entities(json.loads(given[0]), value, tolerance)
        else:
            difference = exporting.difference(given, np.asarray(value, np.float32), tolerance)
        if difference:
            return f"output {name!r} {difference}"
    return ""


def _other_entities(given: list[Answer], expected: list[Answer], tolerance: float) -> str:
    def places(entities: list[Answer]) -> list[tuple[str, int, int]]:
        return [(entity["label"], entity["start"], entity["end"]) for entity in entities]

    def scores(entities: list[Answer]) -> np.ndarray:
        return np.array([entity["score"] for entity in entities], np.float32)

    if places(given) != places(expected):
        return f"has {places(given)!r:.100} in place of {places(expected)!r:.100}"
    return exporting.difference(scores(given), scores(expected), tolerance)


def own_copy(network: Copied) -> Copied:
    """In FP32 on the CPU, for inference. The user's model stays as it is."""
    with exporting.quietly("copy it", "Save it with save_pretrained, and add the folder."):
        own: Any = copy.deepcopy(network)
        own = own.cpu().float().eval()
        for module in own.modules():
            if hasattr(module, "set_attn_implementation"):
                with contextlib.suppress(ValueError):  # it has only one kind
                    module.set_attn_implementation("eager")  # which exports to the fewest operators
    return own


def class_names(config: Any) -> list[str]:
    return [str(config.id2label[number]) for number in range(config.num_labels)]


def score_function(pipeline: Any) -> str:
    """How a pipeline makes scores of logits."""
    chosen = pipeline._postprocess_params.get("function_to_apply")
    config = pipeline.model.config
    if chosen is not None:
        return str(getattr(chosen, "value", chosen))
    if config.problem_type == "regression":
        return "none"
    return "sigmoid" if config.problem_type == "multi_label_classification" or config.num_labels == 1 else "softmax"


def scores_of(pipeline: Any, value: object, function: str, **options: object) -> list[float]:
    """A pipeline's score for each class, in the classes' order. Its own answer is sorted, and names may repeat."""
    outputs = pipeline.forward(pipeline.preprocess(value, **options))
    order = outputs["logits"][0].argsort(descending=True, stable=True).tolist()
    how = pipeline._sanitize_parameters(function_to_apply=function, top_k=len(order))[2]
    ranked = pipeline.postprocess(outputs, **how)
    by_class = {number: entry["score"] for number, entry in zip(order, ranked, strict=True)}
    return [by_class[number] for number in range(len(order))]
