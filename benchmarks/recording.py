"""What it costs a load test at its peak to record each request's row, and to sample the server's resources."""

import statistics
import timeit

import numpy as np

import workbench as wb
from workbench._helpers.display import number
from workbench.measure.load import Records
from workbench.measure.workload import Workload

from .common import IDENTITY, Rows, add_python, scratch

DATA = np.ones((1000, 4), np.float32)


def rows() -> Rows:
    with scratch() as folder:
        add_python(folder, "tiny", IDENTITY, [4], max_batch_size=64)
        models = folder / "models"
        with wb.serve(models) as sampled, wb.serve(models, arguments=["--allow-metrics=false"]) as plain:
            for protocol in ("http", "grpc"):
                on, off = (wb.connect(getattr(server, f"{protocol}_url"))["tiny"] for server in (sampled, plain))
                rates = [(_peak(on), _peak(off, metrics_url="")) for _ in range(12)]
                with_metrics, without = map(statistics.median, zip(*rates, strict=True))
                ratio = statistics.median(first / second for first, second in rates)
                measure = f"Peak requests/s while resources are sampled, {protocol}"
                yield measure, number(with_metrics), f"with no metrics {number(without)}", f"{ratio:.3f}", "0.97"

                # Rows are always recorded, so that step of the loop is timed by itself.
                names = {"records": Records(), "rows": Workload(on, DATA).first_rows}
                seconds = timeit.timeit("records.row.append(next(rows))", globals=names, number=10**6) / 10**6
                yield f"Recording its row, as a share of a request's time, {protocol}", f"{seconds * with_metrics:.2%}"


def _peak(model: wb.Model, metrics_url: str | None = None) -> float:
    return wb.bench(model, DATA, concurrency=128, duration=0.8, warmup=0.1, metrics_url=metrics_url).throughput
