"""Shared memory gives the answers that the socket gives, and leaves no region behind."""

from pathlib import Path

import numpy as np
import pytest
import zoo
from conftest import after, interrupt

import workbench as wb
from workbench.wire.management import Management

SOMETIMES = """
    import triton_python_backend_utils as pb
    class TritonPythonModel:
        def execute(self, requests):
            x = requests[0].inputs()[0].as_numpy()
            extra = [pb.Tensor("extra", np.repeat(x, int(x.item())))] if x.item() else []
            return [pb.InferenceResponse([pb.Tensor("y", x), *extra])]
"""


def echo(client, datatype, value):
    return client["echo"].infer({datatype: value})[datatype.lower()]


def regions(client):
    return len(client.tritonclient.get_system_shared_memory_status())


def test_an_empty_tensor_goes_through_the_socket(url):
    with wb.connect(url, shared_memory=True) as client:
        for datatype, dtype in (("FP32", np.float32), ("BYTES", object)):
            assert echo(client, datatype, np.empty(0, dtype)).shape == (0,)


def test_shared_memory_leaves_nothing(url, http):
    with wb.connect(url, shared_memory=True) as client:
        model, results = client["double"], []
        for n in range(100):
            if n == 13:
                with pytest.raises(wb.ModelError):
                    model.infer([n] * 4)
            else:
                results.append(model.infer([n] * 4))
        assert [result["y"][0, 0] for result in results] == [2 * n for n in range(100) if n != 13]
        assert 1 <= regions(http) <= 2  # the first, outgrown one stays for now if the server was still holding it
        for _ in range(2):
            assert client["shout"].infer("é").text().item() == "é!"
            assert echo(client, "BF16", [1, 2]).tolist() == [1, 2]
            assert echo(client, "FP32", np.ones(2**20)).sum() == 2**20
        assert model.map(np.ones((100, 4)))["y"].sum() == 800
        with pytest.raises(wb.DeadlineError):
            client["sleep"].infer(0.1, timeout=0.02)
        client["sleep"].infer(0)
    assert not http.tritonclient.get_system_shared_memory_status()
    assert not list(Path("/dev/shm").glob("workbench_*"))
    assert "/dev/shm/workbench_" not in Path("/proc/self/maps").read_text()


def test_outputs_that_come_and_go_and_grow(repo):
    outputs = {"y": ("FP32", [1]), "extra": ("FP32", [-1])}
    zoo.add_python(repo, "sometimes", SOMETIMES, {"x": ("FP32", [1])}, outputs, max_batch_size=0)
    with wb.serve(repo, arguments=zoo.FAST) as server:
        for url in (server.http_url, server.grpc_url):
            with wb.connect(url, shared_memory=True) as client:
                model = client["sometimes"]
                for n in (0, 0, 2, 2, 0, 500, 1):
                    got = {name: array.tolist() for name, array in model.infer([n]).items()}
                    assert got == ({"y": [n], "extra": [n] * n} if n else {"y": [0]})


def test_regions_stay_few_through_timeouts_interrupts_and_growth(url, http):
    with wb.connect(url, shared_memory=True) as client:
        sleep, most = client["sleep"], 0
        for _ in range(30):
            with pytest.raises(wb.DeadlineError):
                sleep.infer(0.03, timeout=0.005)
            most = max(most, regions(http))
        for _ in range(3):
            with pytest.raises(KeyboardInterrupt), after(0.05, interrupt):
                sleep.map(np.full(10_000, 0.01))
            most = max(most, regions(http))
        for size in range(1, 60):
            assert echo(client, "FP32", np.ones(size * 1000)).sum() == size * 1000
            most = max(most, regions(http))
        with pytest.raises(wb.DeadlineError):
            sleep.infer(0.5, timeout=0.05)  # the server still uses this one's region when the client closes
    assert most <= 16
    assert regions(http) == 0


def test_regions_stay_few_on_a_server_that_puts_their_release_off(http, monkeypatch):
    """Triton 2.70 agrees to unregister a region that is in use, and holds it until the request has ended."""
    with wb.connect(http.url, shared_memory=True) as client, monkeypatch.context() as patch:
        patch.setattr(Management, "unregister_region", lambda *_, **__: None)
        for size in range(1, 30):  # each outgrows the last one's region
            assert echo(client, "FP32", np.ones(size * 1000)).sum() == size * 1000
        assert 0 < regions(http) <= 9
    assert regions(http) == 0
