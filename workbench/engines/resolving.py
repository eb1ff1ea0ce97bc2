"""Which file `wb.local` runs for a path, and with which config. For a model folder, the choice is Triton's."""

from __future__ import annotations

import copy
import warnings
from pathlib import Path
from typing import Any

from tritonclient.grpc.model_config_pb2 import ModelConfig

from ..config import fields, generate, layout, serving
from ..config.model_config import Config
from ..config.options import OPTIONS
from ..errors import ConfigError, FileError, InputError, WorkbenchWarning, check_options, unknown
from . import batching, frameworks, from_files, model_rules, python_rules

NO_LIMIT = 2**20  # the max_batch_size of a model file, which sets no limit on the batch

_OWN_OPTIONS = ("workers", "threads", "version", "config", "timeout")
_FILE_OPTIONS = ("example", "dynamic_axes")


def resolve(
    path: Path, version: int | None, config: Config | None, options: dict[str, Any]
) -> tuple[str, Path, Config]:
    """The backend, the file and the config of a model file, or of a model folder of a repository."""
    check_options(options, [*_OWN_OPTIONS, *_FILE_OPTIONS, *OPTIONS, "labels", *ModelConfig.DESCRIPTOR.fields_by_name])
    if config is None and (path / "config.pbtxt").is_file():
        config = Config.read(path)
    name = path.name if path.is_dir() else path.stem
    of_config = {key: value for key, value in options.items() if key not in _FILE_OPTIONS}
    if config is not None:
        config = config.replace(**of_config)

    place = _version_folder(path, version, config or Config())
    backend = _backend(path, place, config or Config())
    if config is None and backend in frameworks.BACKENDS:
        file = _model_file(place, backend, "")
        config = _from_file(backend, file, {"name": name, **options})
    else:
        if config is None and not {"inputs", "outputs"} <= options.keys():
            raise ConfigError("a Python file does not state its tensors. Pass config=, or inputs= and outputs=.")
        default_batching = config is None and not batching.is_chosen(options)
        config = config or Config.from_specs(**of_config)
        config = config.replace(name=config.name or name)
        if not fields.backend(config.proto):
            config = config.replace(backend=backend)
        if config.proto.HasField("sequence_batching") or backend not in ("python", *frameworks.BACKENDS):
            lacking = "sequences" if config.proto.HasField("sequence_batching") else f"the {backend} backend"
            raise ConfigError(f"only Triton has {lacking}. Serve the repository with wb.serve.")
        if backend == "python":
            file = _python_file(place, config)
            if default_batching:
                config = _probed(file, config, options.get("example"))
            return backend, file, config
        file = _model_file(place, backend, config.default_model_filename)
        config = _completed(backend, file, config, unbatched=options.get("max_batch_size") == 0)

    for caution in model_rules.require_runnable(config.to_dict(), backend, file):
        warnings.warn(caution, WorkbenchWarning, stacklevel=3)
    return backend, file, config


def version_of(file: Path, name: str) -> str:
    """The version that a file of the model `name` belongs to, or "" if it lies in no model folder."""
    for folder in file.parents[:2]:  # a model may be a folder in its version folder
        if folder.name.isdecimal() and (folder.parent.name == name or (folder.parent / "config.pbtxt").is_file()):
            return folder.name
    return ""


def _version_folder(path: Path, version: int | None, config: Config) -> Path:
    """The version asked for, or else the one that Triton would answer with. A path with no versions is its own."""
    present = layout.versions_in(path)
    if version is not None:
        if not present:
            raise InputError(f"version= needs a model folder with version folders, and {path} is none.")
        if str(version) not in map(str, present):
            raise unknown("version", str(version), map(str, present))
        return path / str(version)
    if not present:
        return path
    served = serving.served_versions(config.proto, path)
    if not served:
        raise ConfigError(f"its version_policy selects none of the versions {present}. Mend it, or pass version=.")
    return path / str(max(served))


def _backend(path: Path, place: Path, config: Config) -> str:
    proto = copy.copy(config.proto)
    if place != path:
        serving.infer_backend(proto, path)
    named = fields.backend(proto) or proto.platform
    if named in ("python", *frameworks.BACKENDS) or fields.backend(config.proto) or config.platform:
        return named
    script = _script(place, config)
    if script.suffix == ".py" and (script == place or script.is_file()):
        return "python"
    return frameworks.identify(place)[0]


def _script(place: Path, config: Config) -> Path:
    """Where a Python model's file would be."""
    if not place.is_dir():
        return place
    return place / (config.default_model_filename or "model.py")


def _python_file(place: Path, config: Config) -> Path:
    file = _script(place, config)
    if not file.is_file():
        raise FileError(f"there is no file {file}.")
    in_bf16 = [spec.name for spec in config.inputs + config.outputs if spec.datatype == "BF16"]
    if in_bf16:
        raise ConfigError(f"the kit lacks BF16 ({in_bf16[0]!r}), as numpy does. Use FP32, or Triton's own API.")
    stored_kit = file.with_name("triton_kit.py")
    fault = next(
        python_rules.binding_faults(config.to_dict(), file, stored_kit if stored_kit.is_file() else None), None
    )
    if fault is not None:
        raise ConfigError(f"{fault.problem} {fault.fix}")
    return file


def _probed(file: Path, config: Config, example: object) -> Config:
    """A Python model's config, which joins rows only if they are seen to be independent."""
    verdict = batching.examine(config.to_dict(), "python", file, example)
    if verdict is None or verdict.independent:
        return config
    warnings.warn(f"{file}: {batching.one_row_notice(verdict)}", WorkbenchWarning, stacklevel=4)
    return batching.one_row_at_a_time(config)


def _model_file(place: Path, backend: str, filename: str) -> Path:
    """The file that Triton would open. Where a folder has no such file, its only model file will do."""
    has_usual_file = any((place / name).exists() for name in frameworks.BACKENDS[backend].file_names)
    if place.is_dir() and (filename or has_usual_file):
        return frameworks.model_file(place, backend, filename)
    return frameworks.identify(place)[1]


def _from_file(backend: str, file: Path, options: dict[str, Any]) -> Config:
    if backend != "pytorch":  # before the probe, which would only say that the model does not run
        graph = frameworks.runtime(backend).graph(file)
        model_rules.refuse_unsupported({"input": generate.from_specs(graph.inputs + graph.outputs, False)})
    config = Config.from_model(file, **options)
    if config.max_batch_size and options.get("max_batch_size") is None:
        return config.replace(max_batch_size=NO_LIMIT)
    return config


def _completed(backend: str, file: Path, config: Config, unbatched: bool) -> Config:
    """With the tensors that it leaves out, as on the local Triton."""
    if config.input and config.output:
        return config
    if backend == "pytorch":
        raise ConfigError("TorchScript states no tensors, so its config must. Make one with Config.from_model.")
    model_rules.refuse_unsupported(config.to_dict())
    found, notice = from_files.complete(config.to_dict(), backend, file, unbatched)
    batching.warn(file, notice)
    return config.replace(**found)
