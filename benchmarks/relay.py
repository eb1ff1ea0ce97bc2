"""What it costs to run a kit model in a worker, beside the same model in Triton's stub."""

import functools
import shutil
import statistics
import timeit
from pathlib import Path

import numpy as np

import workbench as wb

from .common import Rows, add_python, duration, interleaved, scratch

SAME = "import triton_kit as kit\nTritonPythonModel = kit.model(lambda x: x)\n"
WORDS = "the quick brown fox jumps over a lazy dog while seven wizards quietly judge boxing matches".split()  # noqa: SIM905


def copy_for_the_stub(repository: Path, copy: Path) -> Path:
    """A model that imports Triton's own API is not relayed."""
    shutil.copytree(repository, copy)
    for file in copy.glob("*/*/model.py"):
        file.write_text(f"{file.read_text()}\nimport triton_python_backend_utils\n")
    return copy


def median_latencies(models: list[wb.Model], row: object, per_turn: int) -> list[float]:
    """The models take many short turns, since the difference is small beside the machine's drift."""
    times: list[list[float]] = [[] for _ in models]
    for _ in range(40):
        for model, samples in zip(models, times, strict=True):
            samples += timeit.repeat(functools.partial(model.infer, row), number=1, repeat=per_turn)
    return [statistics.median(samples) for samples in times]


def rows() -> Rows:
    with scratch() as folder:
        add_python(folder, "same", SAME, [-1], dynamic_batching=False)
        stub = copy_for_the_stub(folder / "models", folder / "stub")
        with wb.serve(folder / "models") as first, wb.serve(stub) as second:
            models = [wb.connect(server.http_url)["same"] for server in (first, second)]
            for size, values, target in (("16 bytes", 4, "under 150 µs"), ("600 kB", 150_000, "")):
                x = np.ones((1, values), np.float32)
                relayed, direct = median_latencies(models, x, per_turn=50)
                measure = f"Time that the relay adds to a request of {size}"
                yield measure, duration(relayed - direct), f"in the stub {duration(direct)}", "", target

    random = np.random.default_rng(0)
    sentences = [" ".join(random.choice(WORDS, length)) for length in random.integers(4, 40, 320)]
    with scratch() as folder:
        examples = wb.examples.repository()
        stub = copy_for_the_stub(examples, folder / "stub")
        with wb.serve(examples, models=["embed"]) as first, wb.serve(stub, models=["embed"]) as second:
            models = [wb.connect(server.http_url)["embed"] for server in (first, second)]
            maps = [functools.partial(model.map, sentences) for model in models]
            for measure, (relayed, direct) in {
                "`embed`, one sentence": median_latencies(models, sentences[0], per_turn=10),
                "`embed`, `map` of 320 sentences": interleaved(*maps),
            }.items():
                yield measure, duration(relayed), f"in the stub {duration(direct)}", f"{direct / relayed:.2f}", "0.95"
