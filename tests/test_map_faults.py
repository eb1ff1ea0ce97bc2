"""`map` while the server or the model changes under it."""

import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import zoo
from conftest import after

import workbench as wb

ONE = {"x": ("FP32", [1])}, {"y": ("FP32", [1])}
ROWS = np.arange(800, dtype=np.float32)[:, None]
SLOW_START = """
    class TritonPythonModel(kit.Model):
        def setup(self):
            time.sleep(0.5)
        def infer(self, x):
            time.sleep(0.01)
            return x
"""
FIVE_AT_MOST = """
    def infer(x):
        if len(x) > 5:
            raise MemoryError("too many rows")
        return x
"""


def add_version(repo, name, amount, **options):
    source = f"def infer(x):\n    time.sleep(0.01)\n    return x + {amount}"
    zoo.add_python(repo, name, source, *ONE, max_batch_size=4, dynamic_batching=False, overwrite=True, **options)


@pytest.fixture(params=["http_url", "grpc_url"])
def protocol(request):
    return request.param


def test_a_reload_and_a_restart_are_waited_for(repo, protocol):
    zoo.add_python(repo, "same", SLOW_START, *ONE, max_batch_size=4, dynamic_batching=False)
    servers = [wb.serve(repo, arguments=zoo.FAST)]

    def reload_then_restart():
        client.unload("same")
        client.load("same")
        time.sleep(0.5)
        servers.append(wb.serve(repo, models=[], arguments=zoo.FAST))
        time.sleep(0.5)
        client.load("same")

    try:
        with wb.connect(getattr(servers[0], protocol)) as client, after(0.2, reload_then_restart):
            np.testing.assert_array_equal(client["same"].map(ROWS)["y"], ROWS)
    finally:
        servers[-1].stop()
    assert len(servers) == 2


def test_all_rows_come_from_the_version_that_began(repo, protocol):
    add_version(repo, "add", 0, versions="all")
    with wb.serve(repo, arguments=zoo.FAST) as server, wb.connect(getattr(server, protocol)) as client:
        add_version(repo, "add", 1000, versions="all")
        with after(0.1, lambda: client.load("add")):
            result = client["add"].map(ROWS)
        np.testing.assert_array_equal(result["y"], ROWS)
        assert (result.version, client["add"].infer(0).version) == ("1", "2")


@pytest.mark.parametrize("name", ["add", "outer"])
def test_a_version_that_is_replaced_is_an_error_and_mixes_no_rows(repo, name):
    add_version(repo, "add", 0, versions="latest")
    repo.add("outer", config=wb.Config.ensemble("outer", [repo["add"]]))
    with wb.serve(repo, arguments=zoo.FAST) as server, wb.connect(server.http_url) as client:
        add_version(repo, "add", 1000, versions="latest")
        with (
            after(1.3, lambda: client.load("add")),
            pytest.raises(wb.ModelError, match="replaced by version 2") as error,
        ):
            client[name].map(np.tile(ROWS, (8, 1)))
    partial = error.value.partial
    np.testing.assert_array_equal(partial["y"][:, 0], partial.rows % len(ROWS))


@pytest.mark.parametrize(("name", "shared"), [("add", False), ("add", True), ("outer", False)])
def test_other_files_under_the_same_version_are_an_error_and_mix_no_rows(repo, name, shared):
    def replace():
        # Early in an executor's first shard, so that few of the batches that are kept come from before.
        while client.statistics("add")["inferences"].item() < 200:
            time.sleep(0.02)
        source = repo.path / "add/1/model.py"
        source.write_text(source.read_text().replace("x + 0", "x + 1000 * (x > 10)"))  # the first batches stay
        client.load("add")

    add_version(repo, "add", 0)
    repo.add("outer", config=wb.Config.ensemble("outer", [repo["add"]]))
    with (
        wb.serve(repo, arguments=zoo.FAST) as server,
        wb.connect(server.grpc_url) as client,
        ThreadPoolExecutor(1) as pool,
        after(0, replace),
        pytest.raises(wb.ModelError, match="other answers than when the call began") as error,
    ):
        client[name].map(np.tile(ROWS, (8, 1)), executor=pool if shared else None)
    partial = error.value.partial
    np.testing.assert_array_equal(partial["y"][:, 0], partial.rows % len(ROWS))


def test_a_killed_server_is_not_waited_for_because_its_models_live_on(repo):
    add_version(repo, "add", 0)
    with wb.serve(repo, arguments=zoo.FAST) as server, wb.connect(server.http_url, timeout=20) as client:
        client["add"].map(ROWS[:40])
        client.unload("add")
        model = client.load("add")  # its process inherits the connections that are open
        children = psutil.Process().children(recursive=True)
        port = server.http_url.rpartition(":")[2]
        (triton,) = [each for each in children if each.name() == "tritonserver" and port in " ".join(each.cmdline())]
        with after(0.3, triton.kill), pytest.raises(wb.UnavailableError):
            model.map(ROWS, retries=0)


def test_no_row_goes_twice_while_the_model_stays(repo, protocol):
    add_version(repo, "add", 0)
    with wb.serve(repo, arguments=zoo.FAST) as server, wb.connect(getattr(server, protocol)) as client:
        for _ in range(20):
            client["add"].map(ROWS[:12])
        client["add"].map(ROWS)  # it lasts long enough to be checked on its way
        assert client.statistics("add")["inferences"].item() == 240 + len(ROWS)


@pytest.mark.parametrize("shared", [False, True], ids=["here", "executor"])
def test_the_batch_size_that_worked_is_kept_and_said_once(repo, shared):
    zoo.add_python(repo, "small", FIVE_AT_MOST, *ONE, max_batch_size=32, dynamic_batching=False)
    with wb.serve(repo, arguments=zoo.FAST) as server, wb.connect(server.http_url) as client:
        with warnings.catch_warnings(record=True, action="always") as caught, ThreadPoolExecutor(1) as pool:
            result = client["small"].map(ROWS, executor=pool if shared else None)
        failed = client.statistics("small")["failed"].item()
    np.testing.assert_array_equal(result["y"], ROWS)
    assert failed < 40  # halving each of the 47 batches would fail over 300 times
    (message,) = [str(warning.message) for warning in caught]
    assert "batch_size=4" in message
    assert "too many rows" in message
