"""The package for operations."""

import collections
import decimal
import fractions
import json
import os
import pickle
import random
import subprocess
import sys
import zlib
from importlib.metadata import version
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import yaml
import zoo
from conftest import eventually, free_port
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import workbench as wb
from workbench.server.package import pickles

PRICES = """
    import joblib
    from columns import frame
    class TritonPythonModel(kit.Model):
        def infer(self, x):
            return joblib.load(self.path("pipeline.joblib")).predict(frame(x)).astype("f4")
"""
COLUMNS = """
def frame(x):
    import pandas
    return pandas.DataFrame(x, columns=list("abcd"))
"""
ANSWER = """
import json, sys
from pathlib import Path
import numpy as np
sys.path.append(sys.argv[1])
from model import TritonPythonModel
model = TritonPythonModel()
model.start(json.loads(sys.argv[2]), Path(sys.argv[1]), None)
print(model.infer(np.array([[1, 2, 3, 4]], "f4")).tolist())
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def add_source(repo, source, **options):
    """Written past `add`, which would refuse some of these itself."""
    folder = zoo.add_python(repo, "m", "def infer(x): return x", zoo.X, zoo.Y, **options)
    (folder / "model.py").write_text((folder / "model.py").read_text() + source)
    return folder


def add_onnx(repo, name="m", amount=1.0, **options):
    return repo.add(name, zoo.adder(repo.path.parent / f"{amount}.onnx", amount), **options)


def pins(package):
    return dict(line.split("==") for line in (package.path / "requirements.txt").read_text().splitlines())


def tree(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Installs made-up distributions, in a folder of their own."""
    folder = tmp_path / "site"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)

    def install(name, number, module, headers="", **notes):
        info = folder / f"{name}-{number}.dist-info"
        info.mkdir()
        (folder / module).parent.mkdir(exist_ok=True)
        (folder / module).touch()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {number}\n{headers}")
        (info / "RECORD").write_text(f"{module},,\n")
        (info / "top_level.txt").write_text(Path(module).parts[0].removesuffix(".py"))
        (info / "INSTALLER").write_text(notes.get("installer", "pip"))
        if "origin" in notes:
            (info / "direct_url.json").write_text(json.dumps(notes["origin"]))

    return install


@pytest.mark.timeout(900)  # the first run downloads the requirements
def test_a_package_answers_from_an_environment_that_has_only_its_requirements(repo, tmp_path):
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 4)), columns=list("abcd"))
    pipeline = make_pipeline(StandardScaler(), LinearRegression()).fit(rows, rows * 3 + 1)
    joblib.dump(pipeline, tmp_path / "pipeline.joblib", compress=3)
    (tmp_path / "columns.py").write_text(COLUMNS)
    zoo.add_python(repo, "prices", PRICES, zoo.X, zoo.Y, files=[tmp_path / "pipeline.joblib", tmp_path / "columns.py"])

    package = repo.package(tmp_path / "deploy")
    for name in ("numpy", "pandas", "joblib", "scikit-learn", "scipy", "python-dateutil"):
        assert pins(package)[name] == version(name)
    assert not {"torch", "triton-workbench", "matplotlib", "pytest"} & pins(package).keys()
    assert package.requirements[f"scikit-learn=={version('scikit-learn')}"] == "prices"

    python = tmp_path / "clean/bin/python"
    run(sys.executable, "-m", "uv", "venv", "--python", sys.executable, tmp_path / "clean")
    run(sys.executable, "-m", "uv", "pip", "install", "--python", python, "-r", package.path / "requirements.txt")
    config = json.dumps(repo["prices"].to_dict())
    answer = run(python, "-I", "-B", "-c", ANSWER, package.path / "models/prices/1", config)
    np.testing.assert_allclose(json.loads(answer), [[4, 7, 10, 13]], rtol=1e-5)
    if os.environ.get("WORKBENCH_TRITON"):
        np.testing.assert_allclose(answer_of_triton(package, python), [[4, 7, 10, 13]], rtol=1e-5)


def answer_of_triton(package, python):
    """Started as the Dockerfile starts it: `wb.serve` would lend it this environment's packages."""
    port = free_port()
    flags = ["--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=false", "--allow-metrics=false"]
    command = [os.environ["WORKBENCH_TRITON"], f"--model-repository={package.path / 'models'}", *flags]
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables["PATH"] = os.pathsep.join([str(python.parent), os.environ["PATH"]])

    def answer():
        assert triton.poll() is None
        try:
            with wb.connect(f"http://127.0.0.1:{port}") as client:
                return client["prices"].infer([1, 2, 3, 4])["y"].tolist()
        except wb.ConnectError:
            return None

    with subprocess.Popen([*command, "--exit-timeout-secs=0"], env=variables, cwd=python.parent) as triton:
        try:
            return eventually(answer, 120)
        finally:
            triton.terminate()


def test_imports_are_traced_to_their_distributions(repo, tmp_path, site):
    site("space_one", "1.0", "space/one.py")
    site("space_two", "2.0", "space/two.py")
    needs = "Requires-Dist: below[more]\nRequires-Dist: unused; sys_platform == 'darwin'\n"
    site("odd_name", "3.0+cpu", "odd.py", needs)
    site("below", "4.0", "below.py", "Requires-Dist: deep; extra == 'more'\n")
    site("brewed", "5.0", "brewed.py", installer="conda", origin={"url": "file:///feedstock", "dir_info": {}})
    for name in ("deep", "unused", "hidden", "nice", "typed"):
        site(name, "6.0", f"{name}.py")
    source = """
import importlib, typing, brewed
from space import one
importlib.import_module("hid" + "den")
if typing.TYPE_CHECKING:
    import typed
def later():
    import odd
    try:
        import nice, not_anywhere
    except ImportError:
        pass
"""
    (add_source(repo, source) / "train.py").write_text("import unused")
    with pytest.warns(wb.WorkbenchWarning) as caught:
        package = repo.package(tmp_path / "deploy")
    assert pins(package) == {
        "numpy": version("numpy"),
        "space-one": "1.0",
        "odd-name": "3.0",
        "below": "4.0",
        "brewed": "5.0",
        "deep": "6.0",
        "hidden": "6.0",
        "nice": "6.0",
    }
    assert [str(warning.message).split()[0] for warning in caught] == ["brewed", "odd-name"]


def test_what_a_server_could_not_import_is_refused_all_at_once(repo, tmp_path, site):
    site("mine", "1.0", "mine.py", origin={"url": "file:///mine", "dir_info": {"editable": True}})
    site("future", "1.0", "future.py", "Requires-Python: >=3.13\n")
    (tmp_path / "site/loose.py").touch()
    folder = add_source(repo, "def later():\n    import mine, future, loose, absent\n")
    (folder / "a.pkl").write_bytes(b"\x80\x02c__main__\nScaler\nq\x00.")
    (folder / "b.bin").write_bytes(b"\x80\x02cworkbench.client\nModel\nq\x00.")
    with pytest.raises(wb.ConfigError) as caught:
        repo.package(tmp_path / "deploy")
    for reason in ("editable", "needs Python >=3.13", "loose.py", "absent is not", "a.pkl holds", "imports workbench"):
        assert reason in str(caught.value)
    assert not (tmp_path / "deploy").exists()

    (folder / "a.pkl").unlink()
    (folder / "b.bin").unlink()
    given = ["mine==1.1", "future==0.9", "loose: tight==2", "absent==3", "NumPy==2.0.0"]
    package = repo.package(tmp_path / "deploy", requirements=given)
    assert pins(package) == {"mine": "1.1", "future": "0.9", "tight": "2", "absent": "3", "NumPy": "2.0.0"}


def test_a_repository_that_would_not_load_is_refused(repo, tmp_path):
    with pytest.raises(wb.FileError, match="holds no models"):
        repo.package(tmp_path / "deploy")
    folder = add_onnx(repo)
    repo.add("chain", config=wb.Config.ensemble("chain", [repo["m"]]))
    for inside in (repo.path / "deploy", tmp_path):
        with pytest.raises(wb.FileError, match="overlap"):
            repo.package(inside)
    for options in ({"triton_version": "26.06\nRUN x"}, {"triton_version": "23.10"}, {"requirements": ["-e ."]}):
        with pytest.raises(wb.InputError):
            repo.package(tmp_path / "deploy", **options)
    for target, reason in ((tmp_path / "1.0.onnx", "outside"), (tmp_path / "gone", "not exist"), (folder, "holds it")):
        (folder / "link").symlink_to(target)
        with pytest.raises(wb.ConfigError, match=reason):
            repo.package(tmp_path / "deploy")
        (folder / "link").unlink()
    (repo.path / "m").rename(tmp_path / "m")
    with pytest.raises(wb.ConfigError, match="'m' is not available"):
        repo.package(tmp_path / "deploy")
    assert not (tmp_path / "deploy").exists()


def test_a_backend_that_the_image_lacks_is_warned_of(repo, tmp_path):
    (repo.path / "old/1/model.savedmodel").mkdir(parents=True)
    (repo.path / "old/1/model.savedmodel/saved_model.pb").touch()
    config = wb.Config.from_specs("old", inputs=zoo.X, outputs=zoo.Y).replace(backend="tensorflow")
    config.replace(platform="tensorflow_savedmodel").write(repo.path / "old/config.pbtxt")
    with pytest.warns(wb.WorkbenchWarning, match="no tensorflow backend, so the model 'old'"):
        repo.package(tmp_path / "deploy")


def test_the_server_is_on_loopback_and_has_a_gpu_only_where_wanted(repo, tmp_path):
    def service(**options):
        package = repo.package(tmp_path / "a $b: c", **options)
        return yaml.safe_load((package.path / "compose.yaml").read_text())["services"]["triton"]

    add_onnx(repo)
    assert service()["ports"] == [f"${{TRITON_BIND:-127.0.0.1}}:{port}:{port}" for port in (8000, 8001, 8002)]
    assert "deploy" not in service() and "deploy" in service(gpus=True)
    add_onnx(repo, "fast", gpus=True)
    assert service()["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"
    with pytest.raises(wb.ConfigError, match="'fast' needs a GPU"):
        service(gpus=False)


def test_packaging_again_follows_the_repository_and_keeps_what_is_the_users(repo, tmp_path):
    add_onnx(repo)
    add_onnx(repo, "old")
    folder = repo.package(tmp_path / "deploy").path
    (folder / "notes.txt").write_text("mine")
    (folder / "Dockerfile").write_text("# mine")
    repo.remove("old")
    add_onnx(repo, amount=2.0)
    with pytest.warns(wb.WorkbenchWarning, match="Dockerfile was edited"):
        repo.package(folder)
    assert tree(folder / "models") == tree(repo.path) and not (folder / "models/old").exists()

    before = tree(folder)
    with pytest.raises(wb.ExistsError, match="Dockerfile"):
        repo.package(folder, triton_version="26.06")
    assert tree(folder) == before and before["Dockerfile"] == b"# mine"
    repo.package(folder, triton_version="26.06", overwrite=True)
    assert "26.06" in (folder / "Dockerfile").read_text() and (folder / "notes.txt").read_text() == "mine"
    zoo.adder(folder / "models/m/7/model.onnx")
    with pytest.raises(wb.ExistsError, match="not from this repository"):
        repo.package(folder, overwrite=True)


def test_the_commands(repo, tmp_path):
    add_onnx(repo)
    workbench = [sys.executable, "-m", "workbench"]
    made = json.loads(run(*workbench, "package", "models", "--out", "deploy", "--gpus", "--json", cwd=tmp_path))
    assert (made["path"], made["models"], made["gpus"]) == ("deploy", ["m"], True)
    assert "Pushed 2 file(s)" in run(*workbench, "push", "models", "store", cwd=tmp_path)
    assert tree(tmp_path / "store") == tree(tmp_path / "deploy/models") == tree(repo.path)


def test_the_modules_of_any_pickle_are_found(tmp_path, monkeypatch):
    monkeypatch.setattr(pickles, "_CHUNK_BYTES", 500)
    chance = random.Random(0)
    values = [decimal.Decimal(1), fractions.Fraction(1, 3), collections.OrderedDict(), random.Random, json.dumps]
    for _ in range(200):
        chosen = chance.sample(values, chance.randrange(len(values)))
        mixed = [[chance.randbytes(chance.randrange(1, 3000)), value] for value in chosen]
        raw = pickle.dumps(mixed, chance.choice([2, 3, 4, 5]))
        (tmp_path / "file").write_bytes(chance.choice([raw, zlib.compress(raw)]))
        expected = {(value if callable(value) else type(value)).__module__ for value in chosen}
        assert pickles.modules(tmp_path / "file") - {"_codecs"} == expected
