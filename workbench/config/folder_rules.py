"""Lint rules that hold a configuration to the files in its model folder."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

from .. import runtimes
from ..errors import FileError
from ..tensors import datatype_of, item_size
from . import fields, model_rules
from .fields import FILES, type_name
from .findings import Fault, Faults, warning
from .layout import versions_in
from .options import as_dict


def served_versions(c: Any, folder: Path) -> list[int]:
    present, policy = versions_in(folder), c.version_policy
    if policy.HasField("specific"):
        return [version for version in present if version in policy.specific.versions]
    count = policy.latest.num_versions if policy.HasField("latest") else 1
    return present if policy.HasField("all") else present[::-1][:count][::-1]


def infer_backend(c: Any, folder: Path) -> None:
    """Fill in the backend as Triton does, from the first version's files or the name's suffix."""
    if not fields.backend(c):
        first = [folder / str(version) for version in versions_in(folder)[:1]]
        found = [FILES[name] for name in FILES for version in first if (version / name).exists()]
        plain = not (c.platform or c.default_model_filename)
        c.backend = found[0] if found and plain else folder.name.partition(".")[2]


def completes(c: Any, folder: Path) -> bool | None:
    """Whether a Python model fills in its own config; None for other backends."""
    if fields.backend(c) != "python":
        return None
    sources = [folder / str(version) / (c.default_model_filename or "model.py") for version in versions_in(folder)]
    return any(source.is_file() and b"auto_complete_config" in source.read_bytes() for source in sources)


def faults(c: Any, folder: Path) -> Faults:
    backend, served = fields.backend(c), served_versions(c, folder)
    if c.name != folder.name:
        problem = f"The name {c.name!r} is not the folder's, {folder.name!r}."
        yield Fault("name", problem, "Make them equal, or leave name out.")
    if not backend and not c.platform:
        yield Fault(1, "Nothing says which backend serves this model.", 'Add one, such as backend: "onnxruntime".')
    if backend == "tensorflow" and not c.platform and not any(folder.glob("*/model.[sg]*")):
        yield Fault("backend", "TensorFlow needs a platform.", 'Add platform: "tensorflow_savedmodel".')
    if not served:
        problem = (
            "The version policy selects no version folder." if versions_in(folder) else "There is no version folder."
        )
        fix = "An ensemble needs one too: add 1/.gitkeep." if backend == "ensemble" else "Put the model file in 1/."
        yield Fault("version_policy", problem, fix + " Names such as 01 and v1 do not count.")
    elif absent := sorted(set(c.version_policy.specific.versions) - set(served)):
        yield warning("version_policy", f"The versions {absent} have no folder.", "Remove them from the list.")
    for version in served:
        yield from _model_file(c, backend, folder / str(version))
    yield from _named_files(c, folder)


def _model_file(c: Any, backend: str, folder: Path) -> Faults:
    usual = [name for name, owner in FILES.items() if owner == backend]
    if backend in runtimes.BACKENDS and c.platform != "torch_aoti" and not c.runtime.endswith(".py"):
        try:
            file = runtimes.model_file(folder, backend, c.default_model_filename)
        except FileError as error:
            yield Fault("default_model_filename", str(error), "Add the file, or name it in default_model_filename.")
            return
        for fault in model_rules.faults(as_dict(c), backend, file):
            yield fault._replace(problem=f"Version {folder.name}: {fault.problem}")
    elif usual and not c.cc_model_filenames and not c.runtime:
        names = [c.default_model_filename] if c.default_model_filename else usual
        if not any((folder / name).exists() for name in names):
            problem = f"{folder} holds no {' or '.join(names)}."
            yield Fault("default_model_filename", problem, "Add the file, or name it in default_model_filename.")


def _named_files(c: Any, folder: Path) -> Faults:
    def need(at: str, name: str, tensor: Any = None) -> Faults:
        path = folder / name
        if not Path(os.path.abspath(path)).is_relative_to(os.path.abspath(folder)):  # noqa: PTH100
            yield Fault(at, f"{name!r} lies outside the model folder.", "Move it inside.")
        elif not path.is_file():
            yield Fault(at, f"The file {name!r} is not in the model folder.", "Add it, or mend the name.")
        elif tensor and type_name(tensor) not in ("TYPE_STRING", "TYPE_INVALID"):
            size = math.prod(tensor.dims) * item_size(datatype_of(type_name(tensor)))
            if path.stat().st_size < size:
                yield Fault(at, f"{name!r} has {path.stat().st_size} bytes.", f"The shape {tensor.dims} needs {size}.")

    for index, output in enumerate(c.output):
        if output.label_filename:
            yield from need(f"output[{index}].label_filename", output.label_filename)
    for index, sample in enumerate(c.model_warmup):
        for key, given in sample.inputs.items():
            if sample.batch_size and given.input_data_file:
                yield from need(f"model_warmup[{index}].inputs[key={key}]", f"warmup/{given.input_data_file}", given)
    for index, state in enumerate(c.sequence_batching.state):
        for first in (first for first in state.initial_state if first.data_file):
            yield from need(f"sequence_batching.state[{index}]", f"initial_state/{first.data_file}", first)
    values = {key: value.string_value for key, value in c.parameters.items()}
    if (key := "TRITON_BATCH_STRATEGY_PATH") in values:
        yield from need(f"parameters[key={key}]", values[key])
    if (key := "EXECUTION_ENV_PATH") in values:
        path = Path(values[key].replace("$$TRITON_MODEL_DIRECTORY", str(folder)))
        if not (path.is_file() or (path / "bin/activate").exists()):
            severity = "error" if "$$" in values[key] else "warning"  # another path may exist on the server
            problem = f"The environment {values[key]!r} is missing, or has no bin/activate."
            yield Fault(f"parameters[key={key}]", problem, "Add it, or mend the path.", severity)
