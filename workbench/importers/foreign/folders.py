"""A folder that transformers or sentence-transformers saved: its task, and loading it without running its code."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..._helpers import files
from ...config import layout
from ...errors import ConfigError, FormatError, SetupError, require
from . import exporting

_HEADS = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForImageClassification": "image-classification",
    "ForImageClassificationWithTeacher": "image-classification",
}
_LOADERS = {
    "text-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "image-classification": "AutoModelForImageClassification",
}
_PLAIN_MODULES = ("Transformer", "Pooling", "Dense", "Normalize", "LayerNorm", "Dropout")
_TRAINING_STATE = (".pt", ".pth")
TASKS = "text classification, reranking, sentence embeddings, token classification and image classification"
ANY_OTHER = "For another task, load the model yourself, and add the torch module with example=."


def _read(file: Path) -> Any:
    """A JSON file's content, or an empty dict if there is no such file."""
    try:
        return json.loads(files.read_text(file, 2**26)) if file.is_file() else {}
    except json.JSONDecodeError as error:
        raise FormatError(f"{file} is not JSON: {error}.") from None


def digest(folder: Path) -> str:
    """Of the files that loading reads. A trainer's checkpoints and optimizer are not among them."""
    contents = layout.files_in(folder)
    left_out = [name for name in contents if name.startswith(("checkpoint", "runs/")) or name.endswith(_TRAINING_STATE)]
    return digest_of({name: file for name, file in contents.items() if name not in left_out})


def digest_of(contents: Mapping[str, Path]) -> str:
    found = hashlib.sha256()
    for name, file in sorted(contents.items()):
        with files.os_errors("read", file), file.open("rb") as opened:
            found.update(name.encode(errors="replace") + hashlib.file_digest(opened, "sha256").digest())
    return found.hexdigest()


def task_of(folder: Path) -> str:
    """A pipeline's task, "embeddings" or "reranking". It needs neither the weights nor a framework."""
    config = _read(folder / "config.json")
    _refuse_own_code(folder, config)
    architecture = (config.get("architectures") or ["model with no head"])[0]
    task = next((task for ending, task in _HEADS.items() if architecture.endswith(ending)), None)
    saved_as = _read(folder / "config_sentence_transformers.json").get("model_type", "SentenceTransformer")
    is_cross_encoder = "sentence_transformers" in config or "sbert_ce_default_activation_function" in config
    has_one_logit = len(config.get("id2label", ())) == 1
    if task == "text-classification" and has_one_logit and (is_cross_encoder or saved_as == "CrossEncoder"):
        return "reranking"
    if (folder / "modules.json").is_file() and saved_as == "SentenceTransformer":
        return "embeddings"
    if "pretrained_cfg" in config and config.get("num_classes"):  # timm's
        return "image-classification"
    if task is None:
        raise ConfigError(
            f"it is a {architecture}, and whole ensembles are made for {TASKS}. {ANY_OTHER} "
            "To embed text with a plain encoder, add SentenceTransformer(its name)."
        )
    return task


def _refuse_own_code(folder: Path, config: dict[str, Any]) -> None:
    """sentence-transformers would import what a folder names, and transformers may take a built-in class for it."""
    named = [*config.get("auto_map", {}).values()]
    for module in _read(folder / "modules.json") or []:
        kind = module["type"]
        if not kind.startswith("sentence_transformers.") or kind.rpartition(".")[2] not in _PLAIN_MODULES:
            named.append(kind)
        named += _foreign_activations(_read(folder / module["path"] / "config.json"))
    named += _foreign_activations(config, config.get("sentence_transformers", {}))
    named += _foreign_activations(_read(folder / "config_sentence_transformers.json"))
    if named:
        raise ConfigError(
            f"it needs code of its own ({named[0]}), and no remote code is run here. If you trust it, load it "
            "yourself with trust_remote_code=True, and add the pipeline or the SentenceTransformer."
        )


def _foreign_activations(*configs: dict[str, Any]) -> list[str]:
    keys = ("activation_fn", "activation_function", "sbert_ce_default_activation_function")
    names = [config[key] for config in configs for key in keys if isinstance(config.get(key), str)]
    return [name for name in names if "." in name and not name.startswith("torch.nn.modules.")]


def require_libraries(task: str) -> None:
    with exporting.quietly("import its libraries", "Install them again with: pip install '.[hf]'"):
        require("torch", "hf")
        require("transformers" if task in _LOADERS else "sentence_transformers", "hf")


def load(folder: Path, task: str) -> Any:
    """The library's own object for the task: a pipeline, a SentenceTransformer or a CrossEncoder."""
    if not any(folder.glob("*.safetensors")) and not any(folder.glob("pytorch_model*.bin")):
        raise ConfigError(
            "it has no PyTorch weights here. If it has an ONNX file, add that file; if you are offline, fetch it first."
        )
    with exporting.quietly("load it", "Check that its own library can, and add the pipeline that it makes."):
        try:
            return _load(str(folder), task)
        except ImportError as error:
            missing = " ".join(str(error).split())[:300]
            raise SetupError(f"its library needs another package. Install it, and add it again: {missing}") from None


def _load(folder: str, task: str) -> Any:
    safely = {"trust_remote_code": False, "local_files_only": True}
    eager = {"attn_implementation": "eager"}  # a config could name a kernel to download
    if task not in _LOADERS:
        import sentence_transformers

        kind = sentence_transformers.SentenceTransformer if task == "embeddings" else sentence_transformers.CrossEncoder
        return kind(folder, device="cpu", model_kwargs=eager, **safely)

    import transformers

    loader = getattr(transformers, _LOADERS[task])
    model, report = loader.from_pretrained(folder, output_loading_info=True, **eager, **safely)
    if report["missing_keys"]:
        raise ConfigError(
            f"its files lack the weights {sorted(report['missing_keys'])[:3]}, which would be random. "
            "Add a model that was trained for the task."
        )
    if task == "image-classification":
        reader = {"image_processor": transformers.AutoImageProcessor.from_pretrained(folder, **safely)}
    else:
        reader = {"tokenizer": transformers.AutoTokenizer.from_pretrained(folder, **safely)}
    return transformers.pipeline(task, model=model, device="cpu", **reader)
