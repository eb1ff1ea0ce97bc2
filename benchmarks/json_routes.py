"""The two routes that go in JSON: tensors for a plain KServe v2 server, and streams over HTTP."""

import contextlib
import functools
import http.client
import json

import numpy as np
import tritonclient.http as stock

import workbench as wb
from workbench.client.model import caller_of

from .common import Rows, add_python, scratch, versus

SAME = "import triton_kit as kit\nTritonPythonModel = kit.model(lambda x: x)\n"
REPEAT = "import triton_kit as kit\ndef infer(x):\n    yield from [x] * 200\nTritonPythonModel = kit.model(infer)\n"


def stock_json(client: stock.InferenceServerClient, x: np.ndarray) -> np.ndarray:
    tensor = stock.InferInput("x", x.shape, "FP32").set_data_from_numpy(x, binary_data=False)
    return client.infer("same", [tensor], outputs=[stock.InferRequestedOutput("y", binary_data=False)]).as_numpy("y")


def by_hand(connection: http.client.HTTPConnection) -> list[np.ndarray]:
    """tritonclient has no streams over HTTP."""
    connection.request("POST", "/v2/models/repeat/generate_stream", json.dumps({"x": [1.0]}))
    return [np.float32(json.loads(line[5:])["y"]) for line in connection.getresponse() if line.startswith(b"data:")]


def rows() -> Rows:
    with scratch() as folder:
        add_python(folder, "same", SAME, [-1], dynamic_batching=False)
        add_python(folder, "repeat", REPEAT, [-1], max_batch_size=0, decoupled=True)
        with wb.serve(folder / "models") as server, wb.connect(server.http_url) as client:
            address = server.http_url.removeprefix("http://")
            model = client["same"]
            caller = caller_of(model)
            caller.plain = caller.plain._replace(as_json=True)  # as for a server with no binary tensors
            with stock.InferenceServerClient(address) as peer:
                for count in (16, 150_000):
                    x = np.random.default_rng(0).random((1, count), np.float32)
                    ours, theirs = functools.partial(model.infer, x), functools.partial(stock_json, peer, x)
                    yield versus(f"{count:,} floats there and back, in JSON", ours, "tritonclient", theirs)

            repeat = client["repeat"]
            with contextlib.closing(http.client.HTTPConnection(address)) as connection:
                yield versus(
                    "A stream of 200 replies over HTTP",
                    lambda: list(repeat.stream([1.0])),
                    "`http.client` by hand",
                    lambda: by_hand(connection),
                )
