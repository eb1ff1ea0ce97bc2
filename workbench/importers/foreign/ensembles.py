"""Storing an imported model as an ensemble with its steps: all of them, or none."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..._helpers.files import lock
from ...config.fields import PART_OF, owner
from ...config.model_config import Config
from ...errors import ConfigError, ExistsError, WorkbenchError
from ...lint import folder_rules
from .. import settings
from ..adding import Addition, read_config
from ..parts import Part
from .records import FILE, Record

NETWORK_OPTIONS = ("instances", "gpus", "dynamic_batching", "queue_delay_ms", "warmup", "parameters")


def check_options(options: Mapping[str, object]) -> None:
    others = [name for name in options if name not in (*NETWORK_OPTIONS, "max_batch_size")]
    if others:
        raise ConfigError(
            f"{others[0]}= does not apply to an imported ensemble, whose tensors and labels come from the model's "
            f"files. It takes max_batch_size, {', '.join(NETWORK_OPTIONS)}, precision and overwrite."
        )
    if options.get("max_batch_size") == 0:
        raise ConfigError("its steps need a batch axis. To join no rows, pass max_batch_size=1.")


def stored_parts(folder: Path, record: Record) -> list[Part] | None:
    """The parts of the ensemble in `folder`, if they all came from this source and none has lost a file."""
    if record.answers_in(folder) is None:
        return None
    parts = []
    for step in read_config(folder).ensemble_scheduling.step:
        model = folder.with_name(step.model_name)
        version = record.answers_in(model)
        if version is None:
            return None
        config = read_config(model)
        if any(fault.severity == "error" for fault in folder_rules.version_faults(config.proto, version)):
            return None
        parts.append(Part(step.model_name.rpartition("_")[2], config, version))
    return parts


def store(
    folder: Path, parts: Sequence[Part], record: Record, options: Mapping[str, object], overwrite: bool, scratch: Path
) -> tuple[Path, list[str]]:
    """Nothing is stored until every part has been checked, since new weights must never meet an old tokenizer."""
    configs = [_step_config(folder, part, options) for part in parts]
    last = configs[-1]
    ensemble = Config.ensemble(folder.name, configs, outputs=[spec.name for spec in last.outputs], versions="latest")
    for output in last.proto.output:
        if output.label_filename:
            ensemble = ensemble.replace(labels={output.name: last.labels[output.label_filename]})

    additions = []
    for part, config in zip(parts, configs, strict=True):
        main = part.folder / ("model.onnx" if part.role == "network" else "model.py")
        extras = {file.name: file for file in part.folder.iterdir() if file.is_file() and "model." not in file.name}
        extras[FILE] = record.write(scratch)
        additions.append(
            Addition(folder.with_name(config.name), main, config, None, extras, overwrite, {}, is_part=True)
        )
    additions.sort(key=lambda addition: not addition.folder.name.endswith("_network"))  # the slow copy comes first
    additions.append(Addition(folder, None, ensemble, None, {FILE: record.write(scratch)}, overwrite, {}, is_part=True))

    with contextlib.ExitStack() as locks:
        for addition in additions[:-1]:
            locks.enter_context(lock(addition.folder))
        stores = [addition.prepare() for addition in additions]
        versions = [store() for store in stores]
    return versions[-1], [note for addition in additions for note in addition.notes]


def _step_config(ensemble: Path, part: Part, options: Mapping[str, object]) -> Config:
    """What was tuned in a step's stored config stays, if that config still fits."""
    name = f"{ensemble.name}_{part.role}"
    config = part.config
    if ensemble.with_name(name).exists():
        old = _own_config(ensemble, name)
        fits = settings.interface(old.replace(max_batch_size=config.max_batch_size)) == settings.interface(config)
        if fits and old.labels == config.labels and config.max_batch_size > 1:
            config = old
    chosen = {key: value for key, value in options.items() if part.role == "network" or key == "max_batch_size"}
    config = settings.changed(config, chosen)
    return settings.changed(config, {"name": name, "versions": "latest", "parameters": {PART_OF: ensemble.name}})


def _own_config(ensemble: Path, name: str) -> Config:
    with contextlib.suppress(WorkbenchError):
        old = read_config(ensemble.with_name(name))
        if owner(old.proto) == ensemble.name:
            return old
    raise ExistsError(
        f"one of its steps would be named {name!r}, and another model has that name. Choose another name."
    )
