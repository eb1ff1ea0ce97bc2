"""A model's config and files, as the parameters of Triton's load call."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ... import tensors
from ..._helpers import files
from ...config import layout
from ...errors import InputError
from ...wire.management import LoadParameters

if TYPE_CHECKING:
    from ...config.model_config import Config


def config_parameter(config: Config, name: str) -> LoadParameters:
    return {"config": json.dumps(config.replace(name=name).to_dict())}


def config_in(parameters: LoadParameters) -> Config:
    from ...config.model_config import Config

    return Config.from_dict(json.loads(parameters["config"]))


def steps_of(config: Config | None) -> list[str]:
    """The models that an ensemble calls, each once."""
    return [] if config is None else list(dict.fromkeys(step.model_name for step in config.ensemble_scheduling.step))


def forcing_a_reload(config: Config) -> Config:
    """A config that Triton takes for a new one, and that serves alike: it names a file for a GPU that does not exist.

    Triton keeps the running model, whatever files it is sent, unless more than the instances or versions change.
    """
    return config.replace(cc_model_filenames={**config.cc_model_filenames, "0.0": "unused"})


def in_version(path: str, version: int | None) -> bool:
    """Whether a file, by its path in a model's folder, belongs to one version or to all. None is any version."""
    top, separator, _ = path.partition("/")
    return version is None or not (separator and top.isdecimal()) or top == str(version)


def paths_in(folder: Path, version: int | None = None) -> dict[str, Path]:
    """The files that a model needs beside its config, by their paths in its folder."""
    with files.os_errors("read", folder):
        found = layout.files_in(folder)
    return {key: path for key, path in found.items() if key != "config.pbtxt" and in_version(key, version)}


def file_parameters(folder: Path, version: int | None = None) -> LoadParameters:
    paths = paths_in(folder, version)
    with files.os_errors("read", folder):
        size = sum(path.stat().st_size for path in paths.values())
    if size > tensors.MAX_BYTES - 2**20:  # the rest is for the config and the files' names
        raise InputError(f"{folder} holds {size / 2**30:.2f} GiB, and Triton takes less than 2 GiB in one upload.")
    parameters: LoadParameters = {f"file:{key}": files.read_bytes(path) for key, path in paths.items()}
    for number in layout.versions_in(folder):
        # Only files travel, and an ensemble's version folder is usually empty.
        if version in (None, number) and not any(key.startswith(f"{number}/") for key in paths):
            parameters[f"file:{number}/.keep"] = b"\n"
    return parameters


def files_of(parameters: Mapping[str, str | bytes], version: int) -> LoadParameters:
    """The files of an earlier upload that one version needs."""
    return {
        key: content
        for key, content in parameters.items()
        if key.startswith("file:") and in_version(key.removeprefix("file:"), version)
    }
