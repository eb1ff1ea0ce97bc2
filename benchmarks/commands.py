"""Each subcommand, from the start of Python to its exit."""

import functools
import subprocess
import sys
from typing import Any

import numpy as np

import workbench as wb

from .common import Rows, alone, scratch, versus

STOCK = """
import sys, numpy as np, tritonclient.{protocol} as t
client, x = t.InferenceServerClient(sys.argv[1]), np.load(sys.argv[2])
for at in range(0, len(x), 256):
    part = x[at : at + 256]
    client.infer("lenet", [t.InferInput("image", part.shape, "FP32").set_data_from_numpy(part)]).as_numpy("logits")
"""


def python(*arguments: Any) -> Any:
    return functools.partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)


def rows() -> Rows:
    command, lenet = functools.partial(python, "-m", "workbench"), wb.examples.path("lenet.onnx")
    with scratch() as folder:
        for protocol in ("http", "grpc"):
            with wb.examples.connect(protocol) as client:
                url = client.url
            yield alone(f"`status`, {protocol}", command("status", url))
            for count in (1, 10_000, 100_000):
                np.save(file := folder / "digits.npy", np.resize(wb.examples.digits()[0], (count, 1, 28, 28)))
                stock = python("-c", STOCK.format(protocol=protocol), url.partition("://")[2], file)
                yield versus(
                    f"`infer`, {count:,} image(s), {protocol}",
                    command("infer", "lenet", file, "--url", url),
                    "a tritonclient script",
                    stock,
                    rounds=3,
                )
            yield alone(
                f"`bench --requests 1000`, {protocol}",
                command("bench", "lenet", "--requests=1000", "--url", url),
                rounds=3,
            )
        yield alone("`infer` on a local ONNX file", command("infer", lenet, wb.examples.path("digit.png")))
        yield alone("`config`", command("config", lenet))
        yield alone("`lint`, the example repository", command("lint", wb.examples.repository()))
        yield alone("`init`", command("init", folder / "project"))
        yield alone(
            "`demo`, with the start of `serve`", command("demo", "--out", folder / "demo", "--overwrite"), rounds=1
        )
