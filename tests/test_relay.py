"""On the local Triton, a model written with the kit runs with the notebook's own Python and packages."""

import contextlib
import json
import os
import shutil
import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pyarrow
import pytest
import zoo
from conftest import eventually
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from test_server import family, gone, leftovers

import workbench as wb
from workbench.server import stub_python
from workbench.tensors import DTYPES

pytestmark = pytest.mark.own_triton("the relay is part of that Triton")

ONE = {"x": ("INT32", [1])}, {"y": ("INT32", [1])}
ABOUT = {"x": ("INT32", [1])}, {"json": ("BYTES", [1])}
VERSIONS = """
    import json, sys, pandas, pyarrow
    def infer(x):
        print("asked for versions, é")
        paths = [os.environ["PATH"], os.environ["LD_LIBRARY_PATH"]]
        return json.dumps([sys.executable, np.__version__, pandas.__version__, pyarrow.__version__, *paths])
"""
PIPELINE = """
    import joblib, pandas as pd
    class TritonPythonModel(kit.Model):
        def setup(self):
            self.pipeline = joblib.load(self.path("pipeline.joblib"))
        def infer(self, age, city):
            return self.pipeline.predict_proba(pd.DataFrame({"age": age[:, 0], "city": city[:, 0]}))
"""
COMPLETES = """
    class TritonPythonModel(kit.Model):
        @staticmethod
        def auto_complete_config(config):
            config.add_input({"name": "x", "data_type": "TYPE_INT32", "dims": [1]})
            config.add_output({"name": "y", "data_type": "TYPE_INT32", "dims": [int(np.__version__[0])]})
            return config
        def infer(self, x):
            return np.concat([x, x])
"""
ECHO = "def infer(**arrays): return {name.lower(): array.T for name, array in arrays.items()}"
FRAGILE = """
    import ctypes, sys
    def infer(x):
        if x.item() == 1:
            if not os.fork():  # a child that outlives it
                time.sleep(600)
            ctypes.string_at(0)
        if x.item() == 2:
            sys.exit("enough")
        return x + len(sys.stdin.read())
"""
ENDLESS = """
    def infer(x):
        try:
            while True:
                yield x
                if x.item() == 1:
                    os._exit(3)
                time.sleep(0.01)
        finally:
            print("stream closed")
"""
OWN_API = """
    import triton_python_backend_utils as pb
    {}
    class TritonPythonModel:
        def initialize(self, args):
            {}
        def execute(self, requests):
            {}
"""
CALLS = """
    import triton_python_backend_utils as pb
    def infer(x):
        reply = pb.InferenceRequest(model_name="old", inputs=[pb.Tensor("x", x)], requested_output_names=["y"]).exec()
        return reply.output_tensors()[0].as_numpy() * 10
"""
HANGS = """
    import ctypes
    def infer(x):
        open(f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_0", "w").close()  # as OpenMP does
        print("hanging in", os.getpid())
        ctypes.PyDLL(None).sleep(600)  # with the GIL held
"""


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    return wb.Repository(tmp_path_factory.mktemp("relay") / "models")


@pytest.fixture(scope="module")
def client(repo, tmp_path_factory):
    """Of a server whose working folder has since been removed."""
    repo.path.mkdir(exist_ok=True)
    folder = tmp_path_factory.mktemp("removed")
    with contextlib.chdir(folder):
        server = wb.serve(repo, models=[])
    folder.rmdir()
    with server, wb.connect(server.grpc_url, timeout=60) as client:
        yield client
        family(server)[1].kill()  # an orderly stop takes a second for each model


@pytest.fixture
def load(repo, client):
    def add_and_load(name, source, inputs, outputs, **options):
        zoo.add_python(repo, name, source, inputs, outputs, **options)
        return client.load(name)

    return add_and_load


def test_a_model_has_the_notebooks_python_and_packages(load, client):
    answer = json.loads(load("versions", VERSIONS, *ABOUT).infer(1).text().item())
    paths = [os.environ["PATH"], os.environ.get("LD_LIBRARY_PATH", "")]
    assert answer == [sys.executable, np.__version__, pd.__version__, pyarrow.__version__, *paths]
    assert "asked for versions, é\n" in client.server.log


def test_a_scikit_learn_pipeline_over_a_table_gives_the_notebooks_answers(load, tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"age": random.uniform(18, 80, 200), "city": random.choice(["Oslo", "Zürich", "Lima"], 200)})
    columns = make_column_transformer((StandardScaler(), ["age"]), (OneHotEncoder(), ["city"]))
    pipeline = make_pipeline(columns, LogisticRegression()).fit(table, (table.age > 50) ^ (table.city == "Lima"))
    joblib.dump(pipeline, tmp_path / "pipeline.joblib")
    inputs = {"age": ("FP64", [1]), "city": ("BYTES", [1])}
    model = load("table", PIPELINE, inputs, {"chances": ("FP64", [2])}, files=[tmp_path / "pipeline.joblib"])
    np.testing.assert_allclose(model.map(table)["chances"], pipeline.predict_proba(table), rtol=1e-12)


def test_every_datatype_and_size_passes_unchanged(load):
    datatypes = [name for name in DTYPES if name != "BF16"]
    inputs = {name: (name, [-1, -1]) for name in datatypes}
    source = f"{ECHO}\nTritonPythonModel = kit.model(infer, binary=['BYTES'])"
    model = load("echo", source, inputs, {name.lower(): spec for name, spec in inputs.items()}, max_batch_size=0)
    random = np.random.default_rng(0)
    for shape in [(0, 3), (1, 1), (2, 3), (300, 200)]:
        arrays = {name: random.integers(0, 100, shape).astype(DTYPES[name]) for name in datatypes}
        arrays["BYTES"] = random.choice(np.array([b"", b"\xff\0", "é".encode()], object), shape)
        result = model.infer(arrays)
        for name, array in arrays.items():
            np.testing.assert_array_equal(result[name.lower()], array.T, strict=True)


def test_a_model_completes_its_own_config(repo, client):
    zoo.add_python(repo, "completes", COMPLETES, *ONE)
    (repo.path / "completes/config.pbtxt").write_text('backend: "python"')
    assert client.load("completes").infer([7])["y"].tolist() == [7, 7]


def test_the_first_releases_kit_is_relayed_and_a_model_that_uses_tritons_api_can_call_it(repo, client, load):
    folder = zoo.add_python(repo, "old", "def infer(x): return x + int(np.__version__[0])", *ONE)
    shutil.copyfile(Path(__file__).with_name("saved") / "triton_kit_0.1.0.txt", folder / "triton_kit.py")
    assert client.load("old").map([1, 2, 3])["y"].ravel().tolist() == [3, 4, 5]
    assert load("calls", CALLS, *ONE).infer(1)["y"].item() == 30


def test_a_dead_worker_is_an_error_until_the_model_is_loaded_again(load, client):
    model = load("fragile", FRAGILE, *ONE)
    with pytest.raises(wb.ModelError, match="SystemExit: enough"):
        model.infer(2)
    assert model.infer(5)["y"].item() == 5
    assert not client.server.has_crashed("fragile")
    for value in (1, 5):
        with pytest.raises(wb.ModelError, match=r"'fragile'.*status -11.*load the model again"):
            model.infer(value)
    assert client.server.has_crashed("fragile")
    assert 'fragile/1/model.py", line 10 in infer' in client.server.log
    assert client.load("fragile").infer(5)["y"].item() == 5
    eventually(lambda: not client.server.has_crashed("fragile"))


def test_a_stream_ends_when_it_is_closed_or_its_worker_dies(load, client):
    model = load("endless", ENDLESS, *ONE, max_batch_size=0, decoupled=True)
    replies = model.stream(7)
    assert next(replies)["y"].item() == 7
    replies.close()
    eventually(lambda: "stream closed" in client.server.log)
    replies = model.stream(1)
    assert next(replies)["y"].item() == 1
    with pytest.raises(wb.ModelError, match="status 3"):
        next(replies)


@pytest.mark.parametrize(
    ("name", "line", "cause"),
    [
        (
            "raises",
            "1 / 0",
            r"version 1: ZeroDivisionError: division by zero\s+At:\s+\S+/raises/1/model\.py\(4\): <module>$",
        ),
        ("exits", "os._exit(4)", r"its process died as it loaded \(status 4\)\.$"),
    ],
)
def test_a_failure_to_load_gives_its_cause(repo, name, line, cause):
    zoo.add_python(repo, name, f"{line}\ndef infer(x): return x", *ONE)
    with pytest.raises(wb.ModelError, match=cause):
        wb.serve(repo, models=[name], arguments=zoo.FAST)


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("top", ("import pandas", "pass", "pass")),
        ("start", ("import importlib", "importlib.import_module('pandas')", "pass")),
        ("late", ("", "pass", "import pandas")),
        ("newer", ("", "pass", "np.concat")),
    ],
)
def test_a_model_with_tritons_own_api_is_told_of_the_old_numpy(load, name, lines):
    with pytest.raises(wb.ModelError, match=r"numpy 1\.26, where .* Write it with triton_kit") as caught:
        load(name, OWN_API.format(*lines), *ONE).infer(1)
    assert str(caught.value).count("Write it with triton_kit") == 1


@pytest.mark.parametrize("victim", ["server", "stub"])
def test_a_hung_worker_ends_with_the_server_and_leaves_nothing(tmp_path, victim):
    repo = wb.Repository(tmp_path / "models")
    zoo.add_python(repo, "hangs", HANGS, *ONE)
    with wb.serve(repo, arguments=zoo.FAST) as server, wb.connect(server.http_url) as client:
        with pytest.raises(wb.DeadlineError):
            client["hangs"].infer(1, timeout=0.5)
        eventually(lambda: "hanging in" in server.log)
        processes = family(server)
        _, triton, stub, worker = processes
        assert f"hanging in {worker.pid}" in server.log
        {"server": triton, "stub": stub}[victim].kill()
        eventually(lambda: gone([worker]))
    eventually(lambda: gone(processes))
    assert not leftovers(server._home)
    assert not list(Path("/dev/shm").glob(f"__KMP_REGISTERED_LIB_{worker.pid}_*"))


def test_with_no_python_for_the_stub_the_error_says_how_to_get_one(tmp_path, monkeypatch):
    (tmp_path / "uv").write_text("#!/bin/sh\necho no network >&2; exit 1")
    (tmp_path / "uv").chmod(0o755)
    for name in ("PATH", "PYENV_ROOT", "UV_PYTHON_INSTALL_DIR", "WORKBENCH_CACHE"):
        monkeypatch.setenv(name, str(tmp_path))
    for name in ("CONDA_EXE", "MAMBA_EXE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(stub_python, "find", stub_python.find.__wrapped__)
    with monkeypatch.context() as patch, pytest.raises(wb.SetupError, match=r"3\.11 or 3\.12.*no network.*on PATH"):
        patch.setattr(sys, "version_info", (3, 13))
        wb.serve(tmp_path, models=[])
