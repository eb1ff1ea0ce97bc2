"""Configs, repositories and files, beside the bare library call where there is one."""

import functools
import itertools
import shutil
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from google.protobuf import text_format
from onnx import helper
from PIL import Image
from tritonclient.grpc.model_config_pb2 import ModelConfig

import workbench as wb
from workbench.engines.frameworks.onnx import _outline
from workbench.engines.probe import _verdicts

from .common import Rows, alone, save_onnx, scratch, versus


def cold(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    """The call as it is the first time, before the workbench remembers a large ONNX file."""

    def call() -> Any:
        _outline.cache_clear()
        return function(*arguments)

    return call


def probed(path: Any, **options: Any) -> Callable[[], Any]:
    """`Config.from_model` before the workbench remembers the probe's verdict."""

    def call() -> Any:
        _verdicts.clear()
        return wb.Config.from_model(path, **options)

    return call


def rows() -> Rows:
    examples = wb.Repository(wb.examples.repository())
    with scratch() as folder:
        for index, name in zip(range(4000), itertools.cycle(examples)):
            (folder / f"{index}.pbtxt").write_text(str(examples[name]))
        for count in (400, 4000):
            paths = [folder / f"{index}.pbtxt" for index in range(count)]
            ours = functools.partial(lambda paths: [wb.lint(path) for path in paths], paths)
            theirs = functools.partial(
                lambda paths: [text_format.Parse(p.read_text(), ModelConfig()) for p in paths], paths
            )
            yield versus(
                f"`lint`, {count:,} configs",
                ours,
                "protobuf's parsing alone",
                theirs,
                "under 2 s" * (count == 400),
                rounds=3,
            )
        yield alone("`lint`, the example repository with its model files", cold(wb.lint, examples))

        weights = [np.ones((16384, 16384), np.float32)]
        big = save_onnx(
            folder / "big.onnx",
            helper.make_node("MatMul", ["x", "w"], ["y"]),
            ["n", 16384],
            weights,
            save_as_external_data=True,
        )
        for label, path in (("1 GB of external weights", big), ("BERT, 90 MB", wb.examples.minilm())):
            yield versus(
                f"`Config.from_model` without the probe, {label}",
                cold(functools.partial(wb.Config.from_model, max_batch_size=0), path),
                "onnx.load",
                functools.partial(onnx.load, path),
                rounds=3,
            )
        for label, path, options in (
            ("LeNet as ONNX", wb.examples.path("lenet.onnx"), {}),
            ("LeNet as TorchScript", wb.examples.path("lenet.pt"), {"example": wb.examples.digits()[0][:1]}),
            ("LeNet as Paddle", wb.examples.path("lenet.json"), {}),
            ("BERT, 90 MB", wb.examples.minilm(), {}),
            ("1 GB of external weights", big, {}),
        ):
            yield alone(f"`Config.from_model` with the batching probe, {label}", probed(path, **options), rounds=3)
        steps = [examples[name] for name in ("tokenize", "bert", "pool")]
        yield alone("`Config.ensemble`", lambda: wb.Config.ensemble("embed", steps))
        yield alone(
            "`Config.from_description`", lambda: wb.Config.from_description(wb.examples.path("description.json"))
        )

        def add() -> None:
            wb.Repository(folder / "new").add("bert", wb.examples.minilm())
            shutil.rmtree(folder / "new")

        yield alone("`Repository.add`, BERT, once probed", cold(add))

        images = np.resize(wb.examples.digits()[0], (100_000, 1, 28, 28))
        np.save(folder / "digits.npy", images)
        lenet = examples["lenet"]
        yield versus(
            "`read_inputs`, 314 MB `.npy`",
            lambda: wb.read_inputs(folder / "digits.npy", lenet),
            "np.load",
            lambda: np.load(folder / "digits.npy"),
            rounds=3,
        )
        (folder / "lines.txt").write_text("\n".join(wb.examples.sentences()[0] * 25_000))
        yield alone(
            "`read_inputs`, 1,000,000 lines of text",
            lambda: wb.read_inputs(folder / "lines.txt", examples["embed"]),
            rounds=3,
        )
        (folder / "png").mkdir()
        for index in range(2000):
            Image.fromarray((images[index, 0] * 255).astype(np.uint8)).save(folder / f"png/{index}.png")
        yield versus(
            "`read_inputs`, 2,000 PNG files",
            lambda: wb.read_inputs(folder / "png", lenet),
            "a Pillow loop",
            lambda: np.stack([np.asarray(Image.open(path), np.float32) / 255 for path in (folder / "png").iterdir()]),
            rounds=3,
        )
        records = wb.mindspore.write_records(folder / "big.records", [images[:25_000]] * 4)
        yield versus(
            "`read_records`, 314 MB",
            lambda: wb.mindspore.read_records(records),
            "reading the bytes",
            records.read_bytes,
            rounds=3,
        )
