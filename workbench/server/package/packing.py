"""`Repository.package`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelInstanceGroup

from ..._helpers import files
from ...config import fields
from ...config.handed_over import Package
from ...errors import FileError, InputError
from . import contents, docker, writing
from .contents import Content, StoredModel
from .needs import Needs, Search
from .pins import Pins

_FIRST_WITH_PYTHON_3_12 = "24.11"
_KNOWN_TO_TAKE_NUMPY_2 = "26.06"
_OWN_ENVIRONMENT = "EXECUTION_ENV_PATH"


def package(
    repository: Path, folder: Path, gpus: bool | None, release: str, requirements: Sequence[str], overwrite: bool
) -> Package:
    _check_arguments(repository, folder, gpus, release)
    needs = Needs()
    pins = Pins(needs, [requirements] if isinstance(requirements, str) else requirements)
    with files.os_errors("package", repository):
        models = contents.read(repository)
        for model in models:
            needs.warnings += _warnings(model)
            if fields.backend(model.proto) == "python" and _OWN_ENVIRONMENT not in model.proto.parameters:
                for version in model.served:
                    Search(model, version, needs).run()
    lines = pins.lines()
    if needs.modules and release < _KNOWN_TO_TAKE_NUMPY_2:
        needs.warnings.append(
            f"Under numpy 2, the Python backend of older releases returns empty outputs. {_KNOWN_TO_TAKE_NUMPY_2} is "
            f"known to work, and {release} is not."
        )
    on_gpu = [model.name for model in models if _needs_gpu(model)]
    if on_gpu and gpus is False:
        needs.problems.append(f"The model {on_gpu[0]!r} needs a GPU. Leave gpus=False out, or serve it on the CPU.")
    contents.refuse(repository, needs.problems)

    with_gpus = bool(gpus or on_gpu)
    wanted: dict[str, Content] = {
        f"{writing.MODELS}/{model.name}/{name}": content for model in models for name, content in model.files.items()
    }
    wanted.update(docker.files(release, with_gpus, lines))
    with files.lock(folder), files.os_errors("write", folder):
        needs.warnings += writing.update(folder, wanted, overwrite)
    names = [model.name for model in models]
    image = docker.IMAGE.format(release=release)
    return Package(folder, names, image, with_gpus, lines, list(dict.fromkeys(needs.warnings)))


def _check_arguments(repository: Path, folder: Path, gpus: object, release: object) -> None:
    if gpus is not None and not isinstance(gpus, bool):
        raise InputError(f"gpus is True, False or None, got {gpus!r}. A model's config chooses among the GPUs.")
    if not isinstance(release, str) or not re.fullmatch(r"[0-9]{2}\.[0-9]{2}", release):
        raise InputError(f"triton_version is a release of NVIDIA's image, such as '26.06', got {release!r}.")
    if release < _FIRST_WITH_PYTHON_3_12:
        raise InputError(f"triton_version must be {_FIRST_WITH_PYTHON_3_12} or later, which have Python 3.12.")
    copy, original = (folder / writing.MODELS).resolve(), repository.resolve()
    if copy.is_relative_to(original) or original.is_relative_to(copy):
        raise FileError(f"a package in {folder} would overlap the repository {repository}. Choose a folder beside it.")


def _needs_gpu(model: StoredModel) -> bool:
    groups = model.proto.instance_group
    asked = any(group.kind == ModelInstanceGroup.KIND_GPU or group.gpus for group in groups)
    return asked or fields.backend(model.proto) == "tensorrt"


def _warnings(model: StoredModel) -> Iterator[str]:
    backend = fields.backend(model.proto)
    brings_it = any(Path(name).name == f"libtriton_{backend}.so" for name in model.files)
    if backend not in docker.BACKENDS and not brings_it:
        yield (
            f"NVIDIA's image has no {backend} backend, so the model {model.name!r} will not load and the server will "
            "not start. Export the model to ONNX, or add the backend to the Dockerfile."
        )
    if model.proto.runtime.endswith(".py") or (backend == "pytorch" and f"{model.served[-1]}/model.py" in model.files):
        yield f"The model {model.name!r} has a Python runtime, whose packages are not looked for. Use requirements=."
    if _OWN_ENVIRONMENT in model.proto.parameters:
        path = model.proto.parameters[_OWN_ENVIRONMENT].string_value
        if not path.startswith("$$TRITON_MODEL_DIRECTORY"):
            yield f"The model {model.name!r} runs in the environment {path}, which is not in the package. Mount it."
