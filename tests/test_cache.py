"""The cache when it is damaged or read-only, and the examples when Hugging Face cannot be reached."""

import http.server
import json
import os
import shutil
import subprocess
import sys
import threading

import pytest

import workbench as wb
from workbench.server import runtime

pytestmark = pytest.mark.own_triton("the cache holds that Triton")

LENET = "print(wb.examples.connect()['lenet'].infer(wb.examples.digits()[0][:1])['logits'].shape)"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A cache of the test's own, with a copy of the runtime."""
    installed = runtime.install()
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    shutil.copytree(installed, runtime.folder())
    yield tmp_path / "cache"
    subprocess.run(["chmod", "-R", "u+w", tmp_path], check=True)
    shutil.rmtree(tmp_path / "cache")


def python(script, launcher=()):
    command = [*launcher, sys.executable, "-c", f"import workbench as wb\n{script}"]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_a_damaged_runtime_is_mended_or_named(cache, monkeypatch):
    folder = runtime.folder()
    stub = next(folder.glob("pytriton/tritonserver/backends/python/*_stub"))
    whole = stub.read_bytes()
    with monkeypatch.context() as offline:
        offline.setenv("PIP_NO_INDEX", "1")
        stub.write_bytes(whole[:100])
        (folder / "pytriton/tritonserver/bin/tritonserver").chmod(0o644)
        runtime.install()
        assert stub.read_bytes() == whole
        assert os.access(folder / "pytriton/tritonserver/bin/tritonserver", os.X_OK)
        shutil.rmtree(folder / "numpy")
        with pytest.raises(wb.SetupError, match=f"{folder} has lost numpy/"):
            wb.serve(cache.parent, models=[])
    runtime.install()
    assert (folder / "numpy/__init__.py").exists()


def test_a_damaged_example_repository_is_mended(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    folder = wb.examples.repository()
    damaged = [folder / name for name in ("lenet/1/model.onnx", "pool/1/triton_kit.py", "embed/config.pbtxt")]
    whole = [file.read_bytes() for file in damaged]
    damaged[0].write_bytes(whole[0][:1000])
    damaged[1].unlink()
    damaged[2].unlink()
    shutil.rmtree(tmp_path / "locks")
    assert wb.examples.repository() == folder
    assert [file.read_bytes() for file in damaged] == whole


def test_a_read_only_cache_serves_what_it_has_and_is_named_otherwise(cache, monkeypatch):
    monkeypatch.setenv("WORKBENCH_MINILM", str(cache))
    with pytest.warns(wb.WorkbenchWarning, match="'bert' and 'embed' are left out"):
        folder = wb.examples.repository()
    without_root = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.getuid() == 0 else []
    subprocess.run(["chmod", "-R", "a-w", cache], check=True)
    script = f"{LENET}\nwb.examples.connect()['bert']"
    done = python(script, without_root)
    assert done.stdout == "(1, 10)\n", done.stderr
    assert f"cannot build the examples in the cache {cache}" in done.stderr.splitlines()[-1]
    (folder / "lenet").chmod(0o755)
    (folder / "lenet/config.pbtxt").unlink()
    assert "Set WORKBENCH_CACHE" in python(LENET, without_root).stderr.splitlines()[-1]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Hugging Face on loopback. It misbehaves while a file named `stall`, `stall_body` or `refuse` exists."""
    served = {name: wb.examples.minilm(name) for name in ("onnx/model.onnx", "tokenizer.json")}
    finished = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            if (tmp_path / "stall").exists():
                finished.wait()
                return None
            file = served.get(self.path.partition("/resolve/")[2].partition("/")[2])
            if file is None or (tmp_path / "refuse").exists():
                self.send_error(503 if file else 404)
                return None
            self.send_response(200)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", f'"{file.stat().st_size}"')
            self.send_header("Content-Length", str(file.stat().st_size))
            self.end_headers()
            return file

        def do_GET(self):
            file = self.do_HEAD()
            if file and (tmp_path / "stall_body").exists():
                (tmp_path / "stall_body").write_text((tmp_path / "stall_body").read_text() + "GET")
                finished.wait()
            elif file:
                self.wfile.write(file.read_bytes())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "WORKBENCH_MINILM"):
            monkeypatch.delenv(name, raising=False)
        yield tmp_path
        finished.set()
        server.shutdown()


def test_without_the_hub_lenet_works_and_the_rest_comes_later(hub, cache):
    (hub / "stall").touch()
    script = f"""
import os
client = wb.examples.connect()
print(client["lenet"].infer(wb.examples.digits()[0][:1])["logits"].shape)
os.rename({str(hub / "stall")!r}, {str(hub / "refuse")!r})
for name in ("bert", "embed"):
    try:
        client[name]
    except wb.SetupError as error:
        print(name in str(error) and "WORKBENCH_MINILM" in str(error))
os.remove({str(hub / "refuse")!r})
print(wb.examples.connect()["embed"].infer("hello")["embedding"].shape, "bert" in client)
"""
    done = python(script)
    assert done.stdout == "(1, 10)\nTrue\nTrue\n(1, 384) True\n", done.stderr


def test_without_the_hub_the_demo_draws_lenet(hub, cache):
    (hub / "refuse").touch()
    command = [sys.executable, "-m", "workbench", "demo", "--out", hub / "plots", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "the sentences are left out: the example 'embed' is missing" in done.stderr
    assert json.loads(done.stdout)["accuracy"] >= 0.98
    assert len(list((hub / "plots").iterdir())) == 4


def test_a_download_that_stalls_is_tried_once(hub, monkeypatch):
    (hub / "stall_body").touch()
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1")
    assert "SetupError: cannot download tokenizer.json" in python("wb.examples.minilm('tokenizer.json')").stderr
    assert (hub / "stall_body").read_text() == "GET"
