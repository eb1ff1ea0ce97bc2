"""`run.resources`: from the local Triton, and from GPU metrics in Triton's format."""

import contextlib
import http.server
import itertools
import math
import socket
import threading

import psutil
import pytest
from conftest import after, free_port, interrupt
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from workbench.measure import resources

GPUS = """# HELP nv_gpu_utilization GPU utilization rate [0.0 - 1.0)
# TYPE nv_gpu_utilization gauge
nv_gpu_utilization{{gpu_uuid="GPU-b"}} {busy}
nv_gpu_utilization{{gpu_uuid="GPU-a"}} 0
nv_gpu_memory_total_bytes{{gpu_uuid="GPU-a"}} 8e+10
nv_gpu_memory_used_bytes{{gpu_uuid="GPU-a"}} 1e+9
nv_gpu_memory_used_bytes{{gpu_uuid="GPU-b"}} 3e+9
nv_gpu_power_usage{{gpu_uuid="GPU-a"}} 50
nv_gpu_power_usage{{gpu_uuid="GPU-b"}} 150
nv_gpu_power_limit{{gpu_uuid="GPU-a"}} 700
nv_cpu_memory_used_bytes {memory}
"""


@contextlib.contextmanager
def metrics(busy, renews=True):
    readings = itertools.count()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(GPUS.format(busy=busy, memory=next(readings) if renews else 0).encode())

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_the_local_server_gives_cpu_and_memory_and_a_saved_run_keeps_them(http, tmp_path):
    run = wb.bench(http["double"], concurrency=4, duration=1.2)
    assert list(run.resources) == ["cpu_percent", "memory_gb"]
    assert run.resources.index.is_monotonic_increasing
    assert 20 < run.summary()["cpu_percent"] * psutil.cpu_count() <= 100 * psutil.cpu_count()
    assert 0 < run.summary()["memory_gb"] < psutil.virtual_memory().total / 1e9
    assert math.isnan(run.summary()["rows_per_joule"])
    assert "GPU" not in run.explain()
    assert wb.Run.read(run.save(tmp_path / "run.parquet")).resources.equals(run.resources)


@pytest.mark.parametrize(("busy", "idle"), [(0.1, True), (0.9, False)])
def test_each_gpu_has_its_columns_and_an_idle_one_is_named(http, busy, idle):
    with metrics(busy) as url:
        run = wb.bench(http["double"], duration=1.2, metrics_url=url)
    columns = ["gpu0_percent", "gpu1_percent", "gpu1_memory_gb", "gpu1_watts"]
    assert run.resources[columns].iloc[0].tolist() == pytest.approx([0, 100 * busy, 3, 150])
    figures = run.summary()
    assert [figures[name] for name in ("gpu_percent", "gpu_memory_gb", "gpu_watts")] == pytest.approx(
        [100 * busy, 4, 200]
    )
    assert figures["rows_per_joule"] == pytest.approx(run.throughput / 200)
    assert ("The GPU sits idle 90% of the time" in run.explain()) == idle


def test_metrics_that_are_stale_absent_or_silent_give_no_figures_and_no_error(http):
    with metrics(0, renews=False) as stale, socket.create_server(("127.0.0.1", 0)) as silent:
        for url in (stale, f"127.0.0.1:{free_port()}", f"127.0.0.1:{silent.getsockname()[1]}"):
            run = wb.bench(http["double"], duration=0.4, metrics_url=url)
            assert (run.errors, run.resources.empty) == (0, True)
            assert "no resource figures" in run.explain()
            assert "idle" not in run.explain()


def test_an_interrupted_run_keeps_the_servers_figures(http):
    def then_interrupt(run):
        interrupt()
        return False

    with after(60, interrupt):
        run = wb.bench(http["sleep"], [[0.005]], concurrency=4, until=then_interrupt)
    assert run.interrupted
    assert run.server["compute_ms"] >= 5
    assert not run.server["other_requests"]


@given(st.dictionaries(st.uuids().map(str), st.floats(0, 1000), max_size=8), st.text())
def test_a_gpu_keeps_its_number_whatever_else_is_in_the_text(watts, other):
    lines = [f'nv_gpu_power_usage{{gpu_uuid="{gpu}"}} {value!r}' for gpu, value in watts.items()]
    gpus = []
    first = resources.parse("\n".join([other, *lines]), gpus)
    assert first == resources.parse("\n".join(reversed(lines)), gpus)
    assert [first[f"gpu{gpus.index(gpu)}_watts"] for gpu in watts] == list(watts.values())
