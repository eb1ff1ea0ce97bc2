"""Timing side by side, and the models that the benchmarks serve."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto, helper

import workbench as wb
from workbench._helpers.display import number

Row = tuple[str, ...]
Rows = Iterator[Row]

IDENTITY = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        return [pb.InferenceResponse([pb.Tensor("y", request.inputs()[0].as_numpy())]) for request in requests]
"""
FIXED_COST = """
import time
import triton_kit as kit

class TritonPythonModel(kit.Model):
    def infer(self, x):
        time.sleep(float(self.parameters["ms"]) / 1000)
        return x
"""


def show(title: str, rows: Iterable[Row]) -> None:
    print(f"\n### {title}\n\n| Measure | Workbench | Beside | Ratio | Target |\n|---|---|---|---|---|", flush=True)
    for cells in rows:
        print("| " + " | ".join((*cells, "", "", "")[:5]) + " |", flush=True)


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{number(seconds * scale)} {unit}"


def interleaved(
    *calls: Callable[[], Any], rounds: int = 9, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """Each call's median time, taking turns so that drift hits all alike. A turn lasts about 0.1 s, or one call."""
    counts = []
    for call in calls:
        call()
        started = time.perf_counter()
        call()
        counts.append(max(int(0.1 / (time.perf_counter() - started)), 1))
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, count, samples in zip(calls, counts, times, strict=True):
            time.sleep(0.1)  # ONNX Runtime's threads spin for a while after a run
            started = clock()
            for _ in range(count):
                call()
            samples.append((clock() - started) / count)
    return [statistics.median(samples) for samples in times]


def versus(
    measure: str, ours: Callable[[], Any], peer: str, theirs: Callable[[], Any], target: str = "", **options: Any
) -> Row:
    """The ratio is the peer's time over ours: above 1, the workbench is faster."""
    mine, other = interleaved(ours, theirs, **options)
    return measure, duration(mine), f"{peer} {duration(other)}", f"{other / mine:.2f}", target


def alone(measure: str, call: Callable[[], Any], target: str = "", rounds: int = 5) -> Row:
    return measure, duration(interleaved(call, rounds=rounds)[0]), "", "", target


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def add_python(folder: Path, name: str, source: str, dims: list[int], **options: Any) -> None:
    file = folder / f"{name}.py"
    file.write_text(source)
    options.setdefault("max_batch_size", 32)
    wb.Repository(folder / "models").add(
        name, file, inputs={"x": ("FP32", dims)}, outputs={"y": ("FP32", dims)}, **options
    )


def save_onnx(path: Path, node: Any, shape: list[Any], weights: Iterable[Any] = (), **options: Any) -> Path:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in "xy")
    graph = helper.make_graph([node], path.stem, [x], [y], [onnx.numpy_helper.from_array(w, "w") for w in weights])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path, **options)
    return path
