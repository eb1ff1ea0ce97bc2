"""Telling what `Repository.add` was given, without importing a framework."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from ..._helpers.files import local_path
from ...errors import ConfigError, InputError

Kind = Literal["hub", "folder", "pipeline", "module", "pt2", "onnx"]
SCHEME = "hf://"
PRECISIONS = ("fp32", "fp16", "int8")
_OWN_CONFIG = ("backend", "platform", "inputs", "outputs")
_PIPELINES = [
    ("transformers.pipelines", "Pipeline"),
    ("sentence_transformers", "SentenceTransformer"),
    ("sentence_transformers", "CrossEncoder"),
]


def kind_of(model: object, has_config: bool, options: Mapping[str, object], precision: str) -> Kind | None:
    """None for what is stored as it is, such as a folder or a .pt2 file for a backend that the caller names."""
    if isinstance(model, str) and model.lower().startswith(SCHEME):
        return "hub"
    if any(is_instance(model, *name) for name in _PIPELINES):
        return "pipeline"
    if is_instance(model, "torch.nn", "Module"):
        return "module"
    if is_instance(model, "torch.export", "ExportedProgram"):
        return "pt2"
    if model is not None and not isinstance(model, str | os.PathLike):
        raise InputError(
            "expected a file or folder, an hf:// name, a transformers pipeline or a torch module, got "
            f"{type(model).__name__}. Serve anything else from a Python file that loads it; see docs/backends.md."
        )
    if model is not None:
        path = local_path(model)
        as_it_is = has_config or any(name in options for name in _OWN_CONFIG)
        if path.suffix.lower() == ".pt2" and not as_it_is:
            return "pt2"
        if _is_saved_by_transformers(path) and not as_it_is:
            return "folder"
        if path.suffix.lower() == ".onnx" and precision != "fp32":
            return "onnx"
    if precision != "fp32":
        raise ConfigError(f"precision={precision!r} needs a model to convert: an ONNX file, or one that is imported.")
    return None


def is_instance(value: object, module: str, name: str) -> bool:
    """A value cannot be of a class whose module nobody has imported."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _is_saved_by_transformers(folder: Path) -> bool:
    if not (folder / "config.json").is_file() or (folder / "model.py").exists() or any(folder.glob("*.onnx")):
        return False
    return any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
