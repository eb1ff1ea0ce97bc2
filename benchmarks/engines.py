"""Models with no Triton: the local engines and the MindSpore bridge."""

import functools
import subprocess
import sys

import numpy as np
import onnxruntime
from onnx import helper

import workbench as wb

from .common import Rows, alone, duration, interleaved, save_onnx, scratch, versus

PERCEPTRON = """
import sys, paddle
layers = [paddle.nn.Linear(*sizes) for sizes in [(16, 1024), *[(1024, 1024)] * 6, (1024, 4)]]
net = paddle.nn.Sequential(*(part for layer in layers for part in (layer, paddle.nn.ReLU())))
paddle.jit.save(net, sys.argv[1], [paddle.static.InputSpec([None, 16], "float32", "x")])
"""


def rows() -> Rows:
    with scratch() as folder:
        file, x = (
            save_onnx(folder / "relu.onnx", helper.make_node("Relu", ["x"], ["y"]), ["n", 4]),
            np.ones((1, 4), np.float32),
        )
        session = onnxruntime.InferenceSession(file)
        with wb.local(file) as model:
            ours, bare = interleaved(lambda: model.infer(x), lambda: session.run(None, {"x": x}))
        yield (
            "Time that a local ONNX call adds",
            duration(ours - bare),
            f"session.run {duration(bare)}",
            "",
            "under 30 µs",
        )

    with scratch() as folder:
        subprocess.run([sys.executable, "-c", PERCEPTRON, folder / "deep"], check=True, capture_output=True)
        with wb.local(folder / "deep", workers=2) as two, wb.local(folder / "deep", workers=1) as one:
            calls = [
                functools.partial(model.map, np.ones((4096, 16), np.float32), batch_size=128) for model in (two, one)
            ]
            yield versus("Two Paddle workers, a perceptron of 8 layers", calls[0], "one worker", calls[1], "1.7")

    images = np.resize(wb.examples.digits()[0], (10_000, 1, 28, 28))
    session = onnxruntime.InferenceSession(wb.examples.path("lenet.onnx"))
    for name, options in (("lenet.onnx", {}), ("lenet.pt", {"example": images[:1]}), ("lenet.json", {})):
        with wb.local(wb.examples.path(name), **options) as model:
            yield alone(f"Local `infer`, `{name}`, one image", functools.partial(model.infer, images[0]))
            whole = functools.partial(session.run, None, {"image": images})
            yield versus(
                f"Local `map`, `{name}`, 10,000 images",
                functools.partial(model.map, images),
                "one session.run",
                whole,
                rounds=3,
            )

    with wb.local(wb.examples.path("lenet.onnx")) as model, wb.mindspore.serve(model) as bridge:
        with wb.connect(bridge.url, config=model.config.replace(max_batch_size=256)) as client:
            remote = client.model()
            yield alone("`infer` over the MindSpore bridge, one image", lambda: remote.infer(images[0]))
            yield alone("`map` over the MindSpore bridge, 10,000 images", lambda: remote.map(images))
        yield alone(
            "`verify`, 10,000 images on two local models",
            lambda: wb.verify(model, wb.local(wb.examples.path("lenet.onnx")), images),
            rounds=3,
        )
