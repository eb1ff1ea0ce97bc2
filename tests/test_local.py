"""Local engines, and the kit for Python backends."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import zoo
from conftest import eventually

import workbench as wb
from workbench.engines import kit

ROW = [1, 2, 3, 4]


@pytest.mark.parametrize("suffix", ["json", "pdmodel"])
def test_paddle_gives_its_own_answers_from_eight_threads_in_flat_memory(paddles, suffix):
    with np.load(paddles[suffix] / "own.npz") as own:
        x, k, *expected = own.values()

    def call(n):
        rows = slice(n % 20, n % 20 + 1 + n % 4)
        answers = model.infer(x[rows].tolist(), k[rows]).values()
        return all(
            a.dtype == b.dtype and np.abs(a.astype(float) - b[rows]).max() < 1e-5
            for a, b in zip(answers, expected, strict=True)
        )

    with wb.local(paddles[suffix] / "net", workers=2) as model, ThreadPoolExecutor(8) as pool:
        workers = [
            psutil.Process(engine._worker._child.pid) for engine in model._caller.endpoint._pool.engines.values()
        ]
        assert all(pool.map(call, range(500)))
        before = sum(worker.memory_info().rss for worker in workers)
        assert all(pool.map(call, range(10_000)))
        assert sum(worker.memory_info().rss for worker in workers) - before < 10e6
    assert not any(worker.is_running() or [*Path("/dev/shm").glob(f"*_{worker.pid}_*")] for worker in workers)


def test_a_paddle_graph_that_onednn_cannot_run(paddles):
    with wb.local(paddles["json"] / "grow.json", workers=1) as model:
        for _ in range(2):
            (answer,) = model.infer(np.ones((3, 8, 8))).values()
            np.testing.assert_allclose(answer, np.load(paddles["json"] / "grown.npy"), atol=1e-5)


def test_a_paddle_worker_is_replaced_after_a_crash_or_a_hang(paddles):
    with wb.local(paddles["json"] / "bare.json", workers=1) as model:
        engine = model._caller.endpoint._pool.engines[0]._worker
        engine._child.kill()
        engine._child.wait()
        assert len(model.infer([0] * 4)) == 1
        psutil.Process(engine._child.pid).suspend()
        with pytest.raises(wb.DeadlineError):
            model.infer([0] * 4, timeout=0.2)
        np.testing.assert_allclose(*model.infer(ROW).values(), np.square([ROW]), 1e-6)


def test_paddle_workers_end_with_a_killed_owner(paddles):
    file = str(paddles["pdmodel"] / "bare.pdmodel")
    script = f"import workbench as wb; m = wb.local({file!r}, 1); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        (worker,) = psutil.Process(owner.pid).children()
        owner.kill()
    eventually(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def test_the_pool_bounds_concurrency_and_survives_failures(repository):
    with wb.local(repository.path / "sleep", workers=1) as model:
        busy = threading.Thread(target=model.infer, args=[0.4])
        busy.start()
        eventually(lambda: model._caller.endpoint._pool._holders)
        with pytest.raises(wb.DeadlineError, match="stayed busy"):
            model.infer(0, timeout=0.05)
        busy.join()
        for _ in range(3):
            with pytest.raises(wb.ModelError, match="ValueError") as caught:
                model.infer(-1)
        assert isinstance(caught.value.__cause__, ValueError)  # for the debugger
        assert model.infer(0, timeout=1)["slept"].item() == 0
    with pytest.raises(wb.InputError, match="closed"):
        model.infer(0)


def test_everything_works_on_a_local_model(repository):
    with wb.local(repository.path / "add", version=1) as model, wb.local(repository.path / "count") as count:
        assert model.map(np.zeros((100, 4)))["y"].sum() == 400
        assert wb.bench(model, concurrency=2, requests=50, warmup=0).errors == 0
        assert [result["i"].item() for result in count.stream(3)] == [0, 1, 2]
        assert "worker(s)" in repr(model)
    for name, message in (
        ("total", "wb.serve"),
        ("liar", "Triton's own API"),
        ("none", "no model file"),
    ):
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.local(repository.path / name)


def test_models_have_their_own_files_modules_and_hooks(repo, tmp_path):
    source = """
        from helper import AMOUNT
        class TritonPythonModel(kit.Model):
            def setup(self):
                self.scale = float(self.path("scale.txt").read_text()) * int(self.parameters["sign"])
            def infer(self, x):
                x += AMOUNT
                return x * self.scale
            def teardown(self):
                (self.folder / "done").touch()
    """
    (tmp_path / "scale.txt").write_text("10")
    x = np.zeros(4, np.float32)
    for amount in (1, 2):
        (tmp_path / "helper.py").write_text(f"AMOUNT = {amount}")
        files = [tmp_path / "helper.py", tmp_path / "scale.txt"]
        folder = zoo.add_python(repo, "m", source, zoo.X, zoo.Y, files=files, parameters={"sign": -1})
        with wb.local(repo.path / "m", workers=1) as model:
            assert model.infer(x)["y"][0, 0] == -10 * amount
        assert (folder / "done").exists()
    with wb.serve(repo, arguments=zoo.FAST):
        (folder / "done").unlink()
    assert (folder / "done").exists()
    assert not x.any()


def started(function, inputs=zoo.X, outputs=zoo.Y, **options):
    model = kit.model(function, **options)()
    model.start(wb.Config.from_specs(inputs=inputs, outputs=outputs).to_dict(), None)
    return model


def test_the_kit_joins_a_batch_and_a_bad_request_fails_alone():
    sizes = []

    def infer(x):
        sizes.append(x.shape)
        return 1 // int(x.min()) * 0 + x

    model = started(infer, {"x": ("FP32", [-1])}, {"y": ("FP32", [-1])})
    arrays = [np.full(shape, n + 1, "f4") for n, shape in enumerate([(1, 2), (1, 3), (2, 2), (1, 2)])]
    answers = model.answer([kit.Request({"x": array}) for array in arrays])
    assert [answer["y"].tolist() for answer in answers] == [array.tolist() for array in arrays]
    assert sizes == [(4, 2), (1, 3)]
    arrays[2][:] = 0
    assert [type(a) for a in model.answer([kit.Request({"x": x}) for x in arrays])] == [
        dict,
        dict,
        ZeroDivisionError,
        dict,
    ]


def test_the_server_joins_concurrent_requests(client):
    run = wb.bench(client["add"], concurrency=16, requests=400, warmup=0)
    assert run.server["batch_size"] > 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[:, :3], r"shape \[2, 4\], got \[2, 3\]"),
        (lambda x: x[:1], r"shape \[2, 4\], got \[1, 4\]"),
        (lambda x: x + 0.5, "cannot hold the value 0.5"),
        (lambda x: {"z": x}, r"must return \['y'\], got \['z'\]"),
        (lambda x: (x, x), "got 2 value"),
        (lambda x: None, "NoneType"),
        (lambda x: x.astype(str), "must be int32"),
    ],
)
def test_the_kit_checks_outputs(function, message):
    (answer,) = started(function, outputs={"y": ("INT32", [4])}).answer([kit.Request({"x": np.zeros((2, 4), "f4")})])
    with pytest.raises((TypeError, ValueError), match=message):
        raise answer


def test_the_kit_never_binds_arguments_crosswise():
    with pytest.raises(TypeError, match="does not match"):
        started(lambda b, other: b, {"a": ("FP32", [4]), "b": ("FP32", [4])})


def test_inputs_by_name():
    request = kit.Request({"s": np.array([["é".encode(), b"\xff"]], object), "n": np.array([2**64 - 1], np.uint64)})
    assert (request["s"].datatype, request["s"].shape, request["s"].byte_size) == ("BYTES", (1, 2), 11)
    assert request["n"].uint64() == 2**64 - 1
    for read, message in (
        (lambda: request["z"], "no input 'z'"),
        (request["s"].uint64, "must be UINT64"),
        (request["s"].text, "UTF-8"),
    ):
        with pytest.raises(kit.InvalidArgument, match=message):
            read()


def test_a_bad_request_is_invalid_arg_on_the_wire(server):
    from tritonclient.grpc import InferInput
    from tritonclient.utils import InferenceServerException

    with wb.connect(server.grpc_url) as client, pytest.raises(InferenceServerException, match="INVALID_ARGUMENT"):
        client.tritonclient.infer(
            "double", [InferInput("x", [1, 4], "FP32").set_data_from_numpy(np.full((1, 4), 13, "f4"))]
        )
