"""Paddle Inference models, in the `.json` and the older `.pdmodel` format."""

from __future__ import annotations

import json
import warnings
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

from ..._helpers.files import read_bytes
from ...errors import FileError, FormatError, require
from ...tensors.specs import TensorSpec
from . import Arrays, DynamicAxes, Graph, Predictor

_JSON_TYPES = {"f": "FP", "bf": "BF", "i": "INT", "ui": "UINT", "bool": "BOOL"}


class _Program(NamedTuple):
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    has_weights: bool


def _import(module: str) -> ModuleType:
    with warnings.catch_warnings(action="ignore"):  # Paddle warns of a missing compiler cache
        return require(module, "paddle")


def files(path: Path) -> dict[str, Path]:
    weights = path.with_suffix(".pdiparams")
    if not weights.exists() and _program(path).has_weights:
        raise FileError(f"{path} has weights, but {weights.name} is not beside it.")
    return {f"model{file.suffix.lower()}": file for file in (path, weights) if file.exists()}


def _program(path: Path) -> _Program:
    """The inputs and outputs, which a predictor does not report until it has run, and whether there are weights."""
    from google.protobuf.message import DecodeError

    parse = _from_json if path.suffix.lower() == ".json" else _from_protobuf
    try:
        found = parse(read_bytes(path))
        if found.outputs:
            return found
    except (ValueError, LookupError, TypeError, DecodeError):
        pass
    raise FormatError(f"{path} is not a Paddle Inference program. Save the model with paddle.jit.save.")


def _from_json(raw: bytes) -> _Program:
    """In this format, "#" is a kind, "A" attributes, "N" a name, "O" outputs, "AT" and "TT" types, and "D" data."""
    ops = json.loads(raw)["program"]["regions"][0]["blocks"][0]["ops"]

    def specs(*kinds: str) -> list[TensorSpec]:
        found: list[tuple[int, TensorSpec]] = []
        for op in ops:
            if op["#"] not in kinds:
                continue
            attributes = {attribute["N"]: attribute["AT"].get("D") for attribute in op["A"]}
            element, shape = op["O"][0]["TT"]["D"][:2]
            code = element["#"].removeprefix("0.t_")
            family = code.rstrip("0123456789")
            spec = TensorSpec(attributes["name"], _JSON_TYPES[family] + code[len(family) :], tuple(shape))
            found.append((attributes.get("col", len(found)), spec))
        return [spec for _, spec in sorted(found, key=lambda pair: pair[0])]

    has_weights = any(op["#"] == "p" for op in ops)
    return _Program(specs("1.data", "1.feed"), specs("1.fetch"), has_weights)


def _from_protobuf(raw: bytes) -> _Program:
    proto = _import("paddle.base.proto.framework_pb2")
    block = proto.ProgramDesc.FromString(raw).blocks[0]
    tensors = {var.name: var.type.dense_tensor.tensor for var in block.vars}

    def specs(kind: str, side: str) -> list[TensorSpec]:
        columns = {}
        for op in block.ops:
            if op.type == kind:
                column = next(attribute.i for attribute in op.attrs if attribute.name == "col")
                columns[column] = getattr(op, side)[0].arguments[0]
        return [
            TensorSpec(name, proto.VarType.Type.Name(tensors[name].data_type), tuple(tensors[name].dims))
            for _, name in sorted(columns.items())
        ]

    weights = any(var.persistable and var.name not in ("feed", "fetch") for var in block.vars)
    return _Program(specs("feed", "outputs"), specs("fetch", "inputs"), weights)


def graph(path: Path, example: object = None, dynamic_axes: DynamicAxes | None = None) -> Graph:
    inputs, outputs, _ = _program(path)
    return Graph(inputs, outputs)


def needs_own_process(path: Path) -> bool:
    return True  # Paddle aborts on some bad input, and installs signal handlers when it is imported


def has_gpu() -> bool:
    return bool(_import("paddle").is_compiled_with_cuda())


def load(path: Path, inputs: Sequence[str], outputs: Sequence[str], threads: int, gpu: int | None) -> Predictor:
    """oneDNN is several times faster, but fails on some legal graphs. It is dropped once a run needs that."""
    plain = cache(partial(_predictor, path, outputs, threads, gpu, onednn=False))
    try:
        current = _predictor(path, outputs, threads, gpu, onednn=True) if gpu is None else plain()
    except Exception:
        current = plain()

    def predict(arrays: Arrays) -> Arrays:
        nonlocal current
        try:
            return current(arrays)
        except Exception:
            if current is plain():
                raise
        answer = plain()(arrays)
        current = plain()
        return answer

    return predict


def _predictor(path: Path, outputs: Sequence[str], threads: int, gpu: int | None, onednn: bool) -> Predictor:
    inference = _import("paddle.inference")
    weights = files(path).get("model.pdiparams")
    config = inference.Config()
    config.set_prog_file(str(path))
    config.set_params_file(str(weights or ""))
    config.disable_glog_info()
    if onednn:
        config.set_onednn_cache_capacity(8)  # it keeps kernels for each input shape, without limit by default
    else:
        config.disable_onednn()
    config.set_cpu_math_library_num_threads(threads)
    if gpu is not None:
        config.enable_use_gpu(256, gpu)
    predictor = inference.create_predictor(config)
    declared = graph(path)
    # Paddle's passes may rename outputs, but they keep the order.
    handles = dict(zip((spec.name for spec in declared.outputs), predictor.get_output_names(), strict=True))

    def predict(arrays: Arrays) -> Arrays:
        for spec in declared.inputs:  # all of them: a run would silently reuse the last value of one left out
            array = np.ascontiguousarray(arrays[spec.name])
            predictor.get_input_handle(spec.name).copy_from_cpu(array if spec.shape else array.reshape(()))
        try:
            predictor.run()
            return {name: np.atleast_1d(predictor.get_output_handle(handles[name]).copy_to_cpu()) for name in outputs}
        finally:
            predictor.clear_intermediate_tensor()
            predictor.try_shrink_memory()

    return predict
