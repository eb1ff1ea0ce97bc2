"""The files that a configuration names in its model folder: labels, warm-up data and initial states."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelOutput, ModelSequenceBatching, ModelWarmup

from ..config import labels
from ..config.faults import Fault, Faults
from ..config.fields import type_name
from ..config.layout import stays_inside
from ..tensors import datatype_of, item_size


class NamedFile(NamedTuple):
    at: str  # the field that names it
    name: str  # its path in the model folder
    output: ModelOutput | None = None  # the output, if it holds labels
    tensor: ModelWarmup.Input | ModelSequenceBatching.InitialState | None = None  # if it holds a tensor


def named_by(proto: ModelConfig) -> Iterator[NamedFile]:
    for index, output in enumerate(proto.output):
        if output.label_filename:
            yield NamedFile(f"output[{index}].label_filename", output.label_filename, output=output)
    for index, sample in enumerate(proto.model_warmup):
        for key, given in sample.inputs.items():
            if sample.batch_size and given.input_data_file:
                at = f"model_warmup[{index}].inputs[key={key}]"
                yield NamedFile(at, f"warmup/{given.input_data_file}", tensor=given)
    for index, state in enumerate(proto.sequence_batching.state):
        for first in state.initial_state:
            if first.data_file:
                yield NamedFile(f"sequence_batching.state[{index}]", f"initial_state/{first.data_file}", tensor=first)
    key = "TRITON_BATCH_STRATEGY_PATH"
    if key in proto.parameters:
        yield NamedFile(f"parameters[key={key}]", proto.parameters[key].string_value)


def faults(proto: ModelConfig, folder: Path) -> Faults:
    for named in named_by(proto):
        name = named.name
        if Path(name).is_absolute():
            name = os.path.relpath(name, folder)
        if not stays_inside(name):
            yield Fault(named.at, f"{named.name!r} lies outside the model folder.", "Move it inside.")
        elif not (folder / name).is_file():
            yield Fault(named.at, f"The file {name!r} is not in the model folder.", "Add it, or mend the name.")
        else:
            yield from content_faults(named, folder / name)


def content_faults(named: NamedFile, file: Path) -> Faults:
    if named.output is not None:
        yield from labels.file_faults(named.at, named.output, file)
    tensor = named.tensor
    if tensor is None or type_name(tensor) == "TYPE_INVALID" or min(tensor.dims, default=1) < 0:
        return
    count = math.prod(tensor.dims)
    if type_name(tensor) == "TYPE_STRING":
        if not _holds_texts(file, count):
            problem = f"{named.name!r} does not hold {count} text(s), each after its length in 4 bytes."
            yield Fault(named.at, problem, 'Write it with Path(file).write_bytes(wb.encode_bytes(["a text"])).')
        return
    size = file.stat().st_size
    needed = count * item_size(datatype_of(type_name(tensor)))
    if size < needed:
        yield Fault(named.at, f"{named.name!r} has {size} bytes.", f"The shape {tensor.dims} needs {needed}.")


def _holds_texts(file: Path, count: int) -> bool:
    """Whether the file is just `count` length-prefixed texts. Only the lengths are read."""
    size = file.stat().st_size
    end = 0
    with file.open("rb") as stream:
        for _ in range(count):
            if end + 4 > size:
                return False
            stream.seek(end)
            end += 4 + int.from_bytes(stream.read(4), "little")
    return end == size
