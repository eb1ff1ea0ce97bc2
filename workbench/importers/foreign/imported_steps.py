"""The steps of an imported ensemble, which go when it does. Its version and theirs must stay of one source."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path

from ..._helpers import files
from ...config import layout
from ...config.fields import owner
from ...config.model_config import Config
from ...errors import ConfigError, WorkbenchError
from .. import versions
from .records import FILE


def of(ensemble: Path) -> list[Path]:
    """The folders of the models that were imported with an ensemble."""
    if ensemble.is_symlink():
        return []
    models = layout.models_in(ensemble.parent)
    return [model for model in models if model.name.startswith(f"{ensemble.name}_") and _owner(model) == ensemble.name]


def _owner(model: Path) -> str:
    with contextlib.suppress(WorkbenchError):
        return owner(Config.read(model).proto)
    return ""


def versions_to_remove(model: Path, version: int) -> list[tuple[Path, int]]:
    """The steps' versions that go with a version of `model`, so that the one that is left answers as it did."""
    sources = _sources(model)
    ensemble = _owner(model)
    if ensemble and version == max(sources) and model.with_name(ensemble).is_dir():
        raise ConfigError(f"it is a step of {ensemble!r}. Remove a version of that, which takes its steps' with it.")
    gone = sources.pop(version)
    if not sources:
        return []
    found = []
    for step in of(model):
        of_step = _sources(step)
        if version < max(sources):  # it does not answer
            stays = max(of_step)
        else:
            stays = max((number for number in of_step if of_step[number] == sources[max(sources)]), default=0)
            if not stays or not _fits_its_config(step, stays):
                raise ConfigError(
                    f"version {max(sources)} cannot answer again, because the step {step.name!r} has changed since. "
                    "Add its source again, with overwrite=True."
                )
        for number, source in of_step.items():
            if number > stays or (number < stays and source == gone and gone not in sources.values()):
                found.append((step, number))
    return found


def _sources(model: Path) -> dict[int, bytes]:
    """Each version's record, which is empty for one that was not imported."""
    records = {number: model / str(number) / FILE for number in layout.versions_in(model)}
    return {number: files.read_bytes(file) if file.is_file() else b"" for number, file in records.items()}


def _fits_its_config(step: Path, version: int) -> bool:
    config = Config.read(step).replace(name=step.name)
    if config.labels:
        classes = json.loads(files.read_bytes(step / str(version) / "settings.json"))["classes"]
        return config.replace(labels={"scores": classes}).labels == config.labels
    return not versions.failure(config.proto, step / str(version))
