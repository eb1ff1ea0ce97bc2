"""A real MLServer on loopback. Its bounds clash with ours, so it has an environment of its own in the cache."""

import contextlib
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from conftest import eventually, free_port, program

import workbench as wb
from workbench._helpers import files
from workbench.tensors import DTYPES

LOCK = Path(__file__).with_name("mlserver.lock")
DATATYPES = [name for name in DTYPES if name != "BF16"]  # MLServer has no BF16

RUNTIMES = """
import numpy as np
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.errors import InferenceError
from mlserver.types import InferenceResponse, ResponseOutput

FUNCTIONS = {
    "double": lambda x: x * 2,
    "bare": lambda x: x @ np.ones((x.shape[1], 1), x.dtype),
    "centre": lambda x: x - x.mean(0),
    "rows": lambda x: np.full_like(x, len(x)),
    "inverse": lambda x: 1 / x,
    "positive": lambda x: x[x > 0],
}

SIZES = globals().get("SIZES", [])  # MLServer runs this module again for each model

class Function(MLModel):
    async def predict(self, request):
        x = NumpyCodec.decode_input(request.inputs[0])
        if (x == -13).any():
            raise InferenceError("-13 is unlucky")
        if self.name == "double" and len(x) > 20:
            raise InferenceError("too many rows")
        SIZES.append(len(x))
        y = FUNCTIONS[self.name](x) + (100 if self.version == "v1.10.0" else 0)
        return InferenceResponse(
            model_name=self.name, model_version=self.version, outputs=[NumpyCodec.encode_output("y", y)]
        )

class Sizes(MLModel):
    async def predict(self, request):
        sizes = np.array([0, *SIZES])
        SIZES.clear()
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("sizes", sizes)])

class Echo(MLModel):
    async def predict(self, request):
        (x,) = request.inputs
        y = ResponseOutput(name="y", datatype=x.datatype, shape=x.shape, data=x.data)
        return InferenceResponse(model_name=self.name, outputs=[y])
"""


def environment():
    folder = files.cache_dir() / f"mlserver-{hashlib.sha256(LOCK.read_bytes()).hexdigest()[:12]}"
    python = folder / "bin" / "python"
    with files.lock(folder):
        if not ((folder / "complete").exists() and python.exists()):
            uv = program("uv")
            base = sys.executable if sys.version_info < (3, 13) else "3.12"
            subprocess.run([uv, "venv", "--quiet", "--clear", "--python", base, folder], check=True)
            subprocess.run([uv, "pip", "sync", "--quiet", "--python", python, LOCK], check=True)
            (folder / "complete").touch()
    return folder


def write_models(folder):
    def add(name, runtime="Function", shape=None, datatype="FP32", version=None):
        settings = {"name": name, "implementation": f"runtimes.{runtime}", "parameters": {"version": version}}
        if shape:
            tensor = {"datatype": datatype, "shape": shape}
            settings |= {"inputs": [{"name": "x", **tensor}], "outputs": [{"name": "y", **tensor}]}
        if name == "centre":
            settings["parameters"]["content_type"] = "np"
            settings["inputs"][0]["parameters"] = {"content_type": "np"}
        path = folder / f"{name}{version or ''}" / "model-settings.json"
        path.parent.mkdir()
        path.write_text(json.dumps(settings))

    (folder / "runtimes.py").write_text(RUNTIMES)
    add("double", shape=[-1, 4], version="v1.2.0")
    add("double", shape=[-1, 4], version="v1.10.0")
    for name in ("centre", "rows", "inverse"):
        add(name, shape=[-1, 4])
    add("positive", shape=[-1])
    add("bare")
    add("sizes", "Sizes")
    for datatype in DATATYPES:
        add(datatype, "Echo", [-1], datatype)


@contextlib.contextmanager
def serve(folder):
    write_models(folder)
    command = [environment() / "bin" / "mlserver", "start", folder]
    ports = {"http_port": free_port(), "grpc_port": free_port()}
    settings = {"host": "127.0.0.1", "parallel_workers": 0, "metrics_endpoint": None, "debug": False, **ports}
    (folder / "settings.json").write_text(json.dumps(settings))
    urls = SimpleNamespace(
        http_url=f"http://127.0.0.1:{ports['http_port']}", grpc_url=f"grpc://127.0.0.1:{ports['grpc_port']}"
    )
    count = len(list(folder.glob("*/model-settings.json")))
    log = folder / "log"

    def is_ready(url):
        assert process.poll() is None, log.read_text()
        with wb.connect(url) as client:
            return client.live() and sum(entry["state"] == "READY" for entry in client.index()) == count

    variables = os.environ | {"PYTHONPATH": str(folder)}
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=folder, env=variables, stdout=output, stderr=output) as process,
    ):
        try:
            eventually(lambda: is_ready(urls.http_url) and is_ready(urls.grpc_url), seconds=90)
            yield urls
        finally:
            process.kill()
