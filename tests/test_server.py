"""The local Triton's life, model management, and what happens when a server or a model dies."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import zoo
from conftest import INSTALLED, after, eventually

import workbench as wb
from workbench.client.management.manager import Manager
from workbench.server import runtime

ROW = [1, 2, 3, 4]


def family(server):
    guard = psutil.Process(server._guard.pid)
    return [guard, *guard.children(recursive=True)]


def gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(alive, processes))


def leftovers(home):
    return [*Path("/dev/shm").glob(f"*{Path(home).name}*"), *filter(Path.exists, [Path(home)])]


def test_odd_paths_a_bare_model_and_a_cell_run_twice(tmp_path):
    folder = tmp_path / "Zoë's modèles"
    zoo.adder(folder / "bare/1/model.onnx")
    (folder / ".ipynb_checkpoints").mkdir()
    first = wb.serve(folder)
    assert (first.executable is not None) == INSTALLED
    processes = family(first)
    addresses = {c.laddr.ip.removeprefix("::ffff:") for c in processes[1].net_connections() if c.status == "LISTEN"}
    assert addresses == {"127.0.0.1"}
    with wb.connect(first.http_url) as http, wb.connect(first.grpc_url) as grpc:
        models = [http["bare"], grpc["bare"]]
        assert models[0].config.proto.HasField("dynamic_batching")
        with wb.serve(folder) as second:
            assert not first.running
            assert gone(processes)
            assert [model.infer(ROW)["y"].tolist() for model in models] == [[[2, 3, 4, 5]]] * 2
            processes = family(second)
    assert gone(processes)
    assert not leftovers(second._home)


def test_load_failures_give_their_causes(repo):
    zoo.add_python(repo, "imports", "import no_such_module\ndef infer(x): return x", zoo.X, zoo.Y)
    for name in ("syntax", "shape"):
        repo.add(name, zoo.adder(repo.path.parent / "add.onnx"), instances=1)
    file = repo.path / "shape/config.pbtxt"
    file.write_text(file.read_text().replace("[4]", "[5]"))
    shapes = r"\[-1,4\].*\[-1,5\]" if INSTALLED else r"Use dims: \[4\]"
    with pytest.raises(wb.ModelError, match=rf"(?s)'imports'.*no_such_module.*'shape'.*{shapes}") as caught:
        wb.serve(repo, arguments=zoo.FAST)
    assert str(caught.value).count("no_such_module") == 1
    (repo.path / "syntax/config.pbtxt").write_text("max_batch: 8")
    with pytest.raises(wb.ModelError, match='no field named "max_batch"'):
        wb.serve(repo, models=["syntax"])
    with wb.serve(repo, models=[]) as server, wb.connect(server.grpc_url) as client:
        with pytest.raises(wb.ModelError, match='no field named "max_batch"'):
            client.load("syntax")
        (repo.path / "imports/1/model.py").unlink()
        with pytest.raises(wb.ModelError, match=r"there is no .*model\.py"):
            client.load("imports")
        with pytest.raises(wb.ModelError, match="there is no" if INSTALLED else "model file not found"):
            wb.serve(repo, models=["imports"])
        with pytest.raises(wb.NotFoundError, match=r"client.load\('shape'\)"):
            client["shape"]


def test_bad_arguments(repository, server, tmp_path):
    (tmp_path / "a;b").mkdir()
    for path, options, message in [
        (tmp_path / "none", {}, "no folder"),
        (repository.path / "add", {}, "one model's folder"),
        (tmp_path, {}, "cannot start a model named"),
        (repository, {"http_port": server.ports[0]}, "cannot listen"),
        (repository, {"executable": "no-such-triton"}, "no program"),
        (repository, {"arguments": ["--no-such-flag"]}, "did not start"),
        (repository, {"arguments": "--log-verbose=1"}, r"arguments=\['--log-verbose=1'\]"),
        (repository, {"htp_port": 8000}, "Did you mean 'http_port'"),
        ("s3://bucket/models", {}, "s3:// URL"),
        (repository, {"executable": "https://example.com/tritonserver"}, "https:// URL"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.serve(path, **options)


def test_a_model_that_hangs_while_loading_is_stopped(repo):
    zoo.add_python(repo, "hang", "time.sleep(600)\ndef infer(x): return x", zoo.X, zoo.Y)
    before = set(psutil.pids())
    with pytest.raises(wb.DeadlineError, match="not ready"):
        wb.serve(repo, timeout=1, arguments=zoo.FAST)
    eventually(
        lambda: not [p for p in psutil.process_iter() if p.pid not in before and "triton" in p.name() and not gone([p])]
    )


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("platform", "darwin", "WORKBENCH_URL"), ("platform", "win32", "WSL2")],
)
def test_where_it_cannot_run_it_says_what_to_do(own_triton, monkeypatch, tmp_path, name, value, message):
    with monkeypatch.context() as patch, pytest.raises(wb.SetupError, match=message):
        patch.setattr(sys, name, value)
        wb.serve(tmp_path)


def test_an_interrupt_spares_the_server_and_a_killed_kernel_leaves_nothing(repository, server):
    script = f"""
import signal, time, workbench as wb
server = wb.serve({str(repository.path)!r}, models=["double"], arguments={zoo.FAST})
shared = wb.connect({server.http_url!r}, shared_memory=True)
shared["double"].infer({ROW})
try:
    print(server._home, flush=True)
    time.sleep(60)
except KeyboardInterrupt:
    time.sleep(0.3)
    print(wb.connect(server.http_url)["double"].infer({ROW})["y"].sum(), flush=True)
time.sleep(60)
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as kernel:
        home = kernel.stdout.readline().strip()
        processes = psutil.Process(kernel.pid).children(recursive=True)
        os.killpg(kernel.pid, signal.SIGINT)
        assert kernel.stdout.readline() == "20.0\n"
        os.killpg(kernel.pid, signal.SIGKILL)
    eventually(lambda: gone(processes) and not leftovers(home))
    with wb.connect(server.http_url, shared_memory=True) as client:
        client["double"].infer(ROW)  # clears the dead client's region away
        assert len(client.tritonclient.get_system_shared_memory_status()) == 1


@pytest.mark.own_triton("it installs that Triton")
def test_two_kernels_install_the_runtime_at_once_after_an_interrupted_try(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "a cache"))
    stale = runtime.folder().with_name(runtime.folder().name + ".partial-1")
    (stale / "site").mkdir(parents=True)
    zoo.adder(tmp_path / "models/add/1/model.onnx")
    monkeypatch.chdir(tmp_path)
    script = f"import workbench as wb; print(wb.connect(wb.serve('models'))['add'].infer({ROW})['y'].sum())"
    kernels = [
        subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        for _ in range(2)
    ]
    printed = "".join(kernel.communicate()[0] for kernel in kernels)
    assert (printed.count("14.0"), printed.count("Installing")) == (2, 1), printed
    assert not stale.exists()
    assert np.__version__ >= "2"


@pytest.mark.own_triton("it installs that Triton")
def test_offline_the_errors_say_what_to_fetch(tmp_path, monkeypatch):
    for name, value in {
        "WORKBENCH_CACHE": tmp_path,
        "HF_HUB_CACHE": tmp_path,
        "PIP_NO_INDEX": 1,
        "HF_HUB_OFFLINE": 1,
    }.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(wb.SetupError, match=r"pip download .*nvidia-pytriton.*PIP_FIND_LINKS"):
        runtime.install()
    done = subprocess.run([sys.executable, "-m", "workbench", "serve"], capture_output=True, text=True)
    assert "onnx/model.onnx, put it at" in done.stderr


@pytest.mark.own_triton("it makes a stock server out of that Triton")
def test_a_python_model_serves_where_workbench_cannot_be_imported(repo, tmp_path, monkeypatch):
    """An installed server, through executable=, whose Python has numpy and nothing else."""
    source = """
        from importlib.util import find_spec
        def infer(x):
            print("é")
            return x + (find_spec("workbench") is None and find_spec("stray") is None)
    """
    zoo.add_python(repo, "plain", source, zoo.X, zoo.Y)
    (home := tmp_path / "stock").mkdir()
    command, variables = runtime.lay_out(home)
    (packages,) = home.glob("python/lib/*/site-packages")
    (packages / "workbench.pth").write_text(str(home / "runtime"))
    (packages / "workbench").unlink()
    settings = " ".join(f"{name}='{value}'" for name, value in variables.items())
    (program := tmp_path / "tritonserver").write_text(
        f'#!/bin/sh\nexec env -u PYTHONPATH {settings} {" ".join(command)} "$@"\n'
    )
    program.chmod(0o755)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    Path("stray.py").touch()
    server = wb.serve("~/models", executable="~/tritonserver", arguments=[*zoo.FAST, "--log-file", "own.log"])
    with server, wb.connect(server.http_url) as client:
        assert client["plain"].infer(ROW)["y"].tolist() == [[2, 3, 4, 5]]
        assert "é" in server.log
        assert server.executable == program
        assert Path("own.log").exists()


@pytest.fixture(scope="module")
def spare(tmp_path_factory):
    """A server whose models the tests may change."""
    repo = wb.Repository(tmp_path_factory.mktemp("spare") / "models")
    zoo.add_python(repo, "same", "def infer(x): return x", zoo.X, zoo.Y, max_batch_size=8)
    zoo.add_python(repo, "liar", zoo.LIAR, zoo.X, zoo.Y, dynamic_batching=False)
    repo.add("markup", config=wb.Config.ensemble("markup", [repo["same"]]))
    repo["markup"].replace(name=None).write(repo.path / "markup", overwrite=True)
    (repo.path / "markup").rename(repo.path / "<img src=x onerror=alert(1)> $a$")
    with wb.serve(repo, arguments=zoo.FAST) as server:
        yield server


@pytest.mark.parametrize("protocol", ["http_url", "grpc_url"])
def test_reload_override_and_upload(spare, repository, protocol, monkeypatch):
    with wb.connect(getattr(spare, protocol)) as client, wb.connect(spare.http_url) as other:
        model = client["same"]
        other.load("same", model.config.replace(inputs={"x": ("FP64", [4])}))
        assert model.infer([0.5] * 4)["y"].sum() == 2  # refused as FP32, and sent again
        assert model.inputs["x"].datatype == "FP64"
        client.load("same")
        assert model.config.inputs["x"].datatype == "FP32"

        assert client.upload(repository.path / "double", name="sent").infer(ROW)["y"].sum() == 20
        assert "sent" in set(other.models()["name"])
        assert client.load("sent", client["sent"].config.replace(max_batch_size=2)).config.max_batch_size == 2
        monkeypatch.setattr(Manager, "server", None)
        with pytest.raises(wb.ExistsError, match="overwrite=True"):
            other.upload(repository.path / "double", name="sent")
        with pytest.raises(wb.InputError, match="could not be put back"):
            wb.tune(other["sent"], p99_ms=50, allow_reload=True)
        client.unload("sent")
        assert not client.ready("sent")


def test_markup_in_a_name_stays_text(spare):
    with wb.connect(spare.grpc_url) as client:
        model = client["<img src=x onerror=alert(1)> $a$"]
        run = wb.bench(model, requests=30, warmup=0)
        for shown in (client, spare, model, model.infer(ROW), run, model.config):
            assert "<img" not in shown._repr_html_()
            assert "&lt;img" in shown._repr_html_()


def test_a_crashed_model_is_an_error_and_a_load_mends_it(spare):
    with wb.connect(spare.http_url) as client:
        with pytest.raises(wb.ModelError, match="load the model again"):
            client["liar"].infer([5] * 4)
        with pytest.raises(wb.ModelError, match="load the model again") as caught:
            client["liar"].map([[0] * 4] * 2)
        assert caught.value.row is None
        assert client.load("liar").infer([0] * 4)["y"].sum() == 0


@pytest.mark.parametrize("protocol", ["http_url", "grpc_url"])
def test_the_server_is_killed_or_restarted_during_map_and_bench(repo, protocol):
    zoo.add_python(repo, "sleep", zoo.SLEEP, *zoo.SECONDS, max_batch_size=4, dynamic_batching=False)
    servers = [wb.serve(repo, arguments=zoo.FAST)]
    data = np.linspace(0.005, 0.006, 600, dtype=np.float32)

    def kill():
        family(servers[-1])[1].kill()

    def restart():
        kill()
        servers.append(wb.serve(repo, arguments=zoo.FAST))

    threads = set(threading.enumerate())
    try:
        with wb.connect(getattr(servers[0], protocol)) as client:
            model = client["sleep"]
            with after(0.3, restart):
                np.testing.assert_array_equal(model.map(data)["slept"][:, 0], data)
            with after(0.3, restart):
                run = wb.bench(model, data, concurrency=2, duration=3, warmup=0)
            assert run.errors_by_kind.get("unavailable")
            assert 0 < run.throughput < 200
            processes = family(servers[-1])
            with after(0.3, kill), pytest.raises(wb.UnavailableError) as caught:
                model.map(data, retries=1)
            partial = caught.value.partial
            assert len(partial.rows)
            np.testing.assert_array_equal(partial["slept"][:, 0], data[partial.rows])
    finally:
        servers[-1].stop()
    eventually(lambda: gone(processes) and set(threading.enumerate()) <= threads)
    assert not [path for server in servers for path in leftovers(server._home)]
