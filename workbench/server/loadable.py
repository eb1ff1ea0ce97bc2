"""What a repository must hold before the local Triton is asked to load it, since it hangs on some faults."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .._helpers import files
from ..config import layout
from ..engines import frameworks
from ..errors import ConfigError, FileError, ModelError, unknown

if TYPE_CHECKING:
    from tritonclient.grpc.model_config_pb2 import ModelConfig


def choose(repository: Path, models: Sequence[str] | None) -> list[str]:
    """The models to load at the start: those named, or all."""
    if not repository.is_dir():
        raise FileError(f"there is no folder {repository}. Make a repository with wb.Repository(path).add(...).")
    if layout.is_model(repository):
        raise ConfigError(f"{repository} is one model's folder. Serve its parent, with models=[{repository.name!r}].")
    present = [folder.name for folder in layout.models_in(repository)]
    if isinstance(models, str):
        models = [models]
    chosen = present if models is None else list(models)
    for name in chosen:
        if name not in present:
            raise unknown("model", name, present)
    for name in present:  # all of them, since an ensemble or a later load may start any
        if not layout.PLAIN_NAME.fullmatch(name) and not _is_ensemble(repository / name):
            raise ConfigError(f"Triton cannot start a model named {name!r}. Use ASCII letters, digits and _ . + -")
    return chosen


def require_source(repository: Path, name: str, config: ModelConfig | None, backends: Sequence[str] | None) -> None:
    """Refuse a Python model that lacks the file of a version to be served, and an ensemble with such a step.

    `config` is a ModelConfig message that is loaded in place of the model's file. If the server's `backends` are
    known, a model for any other is refused too.
    """
    from ..config import fields, serving

    pending = [name]
    seen = set()
    while pending:
        model = pending.pop()
        folder = repository / model
        if model in seen or not folder.is_dir():
            continue
        seen.add(model)
        proto = config if model == name and config is not None else _read(folder)
        if proto is None:
            continue
        serving.infer_backend(proto, folder)
        pending += [step.model_name for step in proto.ensemble_scheduling.step]
        if backends is not None and proto is not config:  # `tune` sends a config with a made-up backend, to be refused
            _require_backend(folder, fields.backend(proto), backends)
        if fields.backend(proto) != "python":
            continue
        for version in serving.served_versions(proto, folder):
            file = folder / str(version) / (proto.default_model_filename or "model.py")
            if not file.exists():
                raise ModelError(f"model {name!r} did not load: there is no {file}.")


def _require_backend(folder: Path, backend: str, backends: Sequence[str]) -> None:
    if backend in ("", "ensemble", *backends) or any(folder.glob("**/libtriton_*.so")):  # a model may bring its own
        return
    fix = "Install that backend"
    if backend in frameworks.BACKENDS:
        fix = "The workbench's own Triton has it: leave WORKBENCH_TRITON and executable= out"
    raise ModelError(
        f"model {folder.name!r} needs the {backend!r} backend, and this tritonserver has only "
        f"{', '.join(backends) or 'ensembles'}. {fix}, or serve the other models with models=[...]."
    )


def _is_ensemble(folder: Path) -> bool:
    from ..config import fields

    proto = _read(folder)
    return proto is not None and fields.backend(proto) == "ensemble"


def _read(folder: Path) -> ModelConfig | None:
    """A model's ModelConfig message: empty if it has no file, and None if Triton will refuse the file by itself."""
    from google.protobuf import text_format
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    file = folder / "config.pbtxt"
    if not file.is_file():
        return ModelConfig()
    text = files.read_bytes(file, layout.MAX_CONFIG_BYTES).decode("utf-8", "replace")
    try:
        return text_format.Parse(text, ModelConfig(), allow_unknown_field=True)
    except (text_format.ParseError, ValueError, RecursionError):
        return None
