"""One call at a time, beside tritonclient."""

import functools
import importlib
import subprocess
import sys
import time
from typing import Any

import numpy as np
from tritonclient import utils

import workbench as wb

from .common import IDENTITY, Rows, add_python, duration, scratch, versus

SIZES = {"64 B": 16, "37 kB": 9_300, "600 kB": 150_000, "19 MB": 4_750_000, "190 MB": 47_500_000}
TARGETS = {
    "http": {"64 B": "2.9", "600 kB": "8", "19 MB": "4.6"},
    "grpc": {"64 B": "1.3", "600 kB": "1.5", "19 MB": "4"},
}


def stock_infer(client: wb.Client, name: str, tensors: dict[str, np.ndarray], output: str) -> np.ndarray:
    protocol = importlib.import_module(f"tritonclient.{client.url.partition(':')[0]}")
    inputs = [
        protocol.InferInput(key, x.shape, utils.np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for key, x in tensors.items()
    ]
    return client.tritonclient.infer(name, inputs).as_numpy(output)


def rows() -> Rows:
    with scratch() as folder:
        add_python(folder, "identity", IDENTITY, [-1], max_batch_size=0)
        with wb.serve(folder / "models") as server:
            for protocol in ("http", "grpc"):
                yield from _calls(protocol, getattr(server, f"{protocol}_url"))
    for count in (100, 100_000, 1_000_000):
        words = np.array(["é" * (n % 7) + "word " * (n % 11) for n in range(count)], object)
        raw = wb.encode_bytes(words)
        target = "2" if count == 100_000 else ""
        encoders = (
            functools.partial(wb.encode_bytes, words),
            "tritonclient",
            functools.partial(utils.serialize_byte_tensor, words),
        )
        decoders = (
            functools.partial(wb.decode_bytes, raw),
            "tritonclient",
            functools.partial(utils.deserialize_bytes_tensor, raw),
        )
        yield versus(f"Encode {count:,} strings", *encoders, target)
        yield versus(f"Decode {count:,} strings", *decoders, target)

    def start(code: str) -> Any:
        return functools.partial(subprocess.run, [sys.executable, "-c", code], check=True)

    yield versus(
        "Python with `import workbench`",
        start("import workbench"),
        "tritonclient.http",
        start("import tritonclient.http"),
        "under 0.3 s",
    )
    yield versus(
        "The same, up to `wb.connect`",
        start("from workbench import connect"),
        "tritonclient.http",
        start("import tritonclient.http"),
    )


def _calls(protocol: str, url: str) -> Rows:
    with wb.connect(url) as client, wb.connect(url, shared_memory=True) as shared:
        for label, size in SIZES.items():
            x = np.random.default_rng(0).random(size, np.float32)
            ours = functools.partial(client["identity"].infer, x)
            theirs = functools.partial(stock_infer, client, "identity", {"x": x}, "y")
            options: dict[str, Any] = {"clock": time.process_time, "rounds": 3 if size > 1e7 else 15}
            yield versus(
                f"CPU per `infer`, {protocol}, {label}",
                ours,
                "tritonclient",
                theirs,
                TARGETS[protocol].get(label, ""),
                **options,
            )
            if label == "19 MB":
                through = functools.partial(shared["identity"].infer, x)
                yield versus(
                    f"Round trip in shared memory, {protocol}, {label}", through, "tritonclient, plain", theirs, "5"
                )
        stock = client.tritonclient
        for name, mine, other in (
            ("live()", client.live, stock.is_server_live),
            ("model(name)", lambda: client["identity"], lambda: stock.get_model_config("identity")),
            ("models()", client.models, stock.get_model_repository_index),
            ("statistics()", client.statistics, stock.get_inference_statistics),
        ):
            yield versus(f"`client.{name}`, {protocol}", mine, "tritonclient", other, rounds=5)
        started = time.perf_counter()
        client.load("identity", client["identity"].config.replace(parameters={"over": protocol}))
        yield f"`client.load`, {protocol}", duration(time.perf_counter() - started)
