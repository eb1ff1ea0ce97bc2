"""The package as users get it."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import zoo
from conftest import program

ROOT = Path(__file__).parents[1]


def output(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def uv(*arguments):
    return output(sys.executable, "-m", "uv", "-q", *arguments, cwd=ROOT)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    uv("build", "--wheel", "--out-dir", folder)
    return next(folder.glob("*.whl"))


@pytest.mark.timeout(900)  # the first run downloads every dependency
def test_the_wheel_works_in_a_fresh_environment_outside_the_checkout(wheel, tmp_path):
    # On the oldest Python that we support, if this machine has it: the other tests run on the newest.
    found = subprocess.run(
        [sys.executable, "-m", "uv", "python", "find", "--system", "3.11"], capture_output=True, text=True
    )
    uv("venv", "--python", found.stdout.strip() or sys.executable, tmp_path / "env")
    uv("pip", "install", "--python", tmp_path / "env", "-c", "requirements.lock", wheel)
    workbench = tmp_path / "env/bin/workbench"
    assert json.loads(output(workbench, "demo", "--out", "plots", "--json", cwd=tmp_path))["accuracy"] >= 0.98
    assert [path.read_bytes()[:4] for path in (tmp_path / "plots").iterdir()] == [b"\x89PNG"] * 7
    output(workbench, "init", "project", cwd=tmp_path)
    assert {path.name for path in tmp_path.glob("project/*/*.ipynb")} == {
        path.name for path in ROOT.glob("notebooks/*.ipynb")
    }
    done = subprocess.run([workbench, "config", "project/data/lenet.pt"], cwd=tmp_path, capture_output=True, text=True)
    assert "pip install '.[torch]'" in done.stderr


def python_3_13(folder):
    """One that is installed, or else one from conda-forge."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    for python in [*pyenv.glob("versions/3.13.*/bin/python"), shutil.which("python3.13")]:
        if python and subprocess.run([python, "-V"], capture_output=True).returncode == 0:
            return python
    conda = shutil.which("conda") or program("micromamba")
    output(conda, "create", "--yes", "--prefix", folder, "--override-channels", "-c", "conda-forge", "python=3.13")
    return folder / "bin/python"


@pytest.mark.timeout(900)
def test_the_local_triton_serves_from_python_3_13(wheel, repo, tmp_path, monkeypatch):
    python = tmp_path / "ein Ördner/bin/python"
    uv("venv", "--python", python_3_13(tmp_path / "conda"), python.parents[1])
    needed = ["filelock", "httptools", "jh2", "numpy", "onnx", "onnxruntime", "platformdirs", "tritonclient[grpc]"]
    uv("pip", "install", "--python", python, "-c", "requirements.lock", *needed)
    uv("pip", "install", "--python", python, "--no-deps", wheel)
    source = "import sys\ndef infer(x): return x * sys.version_info.minor + int(np.__version__[0])"
    zoo.add_python(repo, "kit", source, zoo.X, zoo.Y)
    zoo.adder(repo.path / "bare/1/model.onnx")
    script = """
import workbench as wb
with wb.serve("models", timeout=120) as server, wb.connect(server.http_url) as client:
    print([client[name].infer([0, 1, 2, 3])["y"].tolist() for name in ("kit", "bare")])
"""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)  # which has a Python for the stub
    assert output(python, "-c", script, cwd=tmp_path) == "[[[2.0, 15.0, 28.0, 41.0]], [[1.0, 2.0, 3.0, 4.0]]]\n"


@pytest.mark.parametrize("platform", ["aarch64-apple-darwin", "x86_64-pc-windows-msvc"])
def test_dependencies_resolve_elsewhere(platform, monkeypatch):
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", "14.0")
    pins = uv(
        "pip", "compile", "pyproject.toml", "--python-platform", platform, "--only-binary=:all:", "-o", "/dev/stdout"
    )
    assert int(re.search(r"tritonclient==2\.(\d+)", pins)[1]) >= 60


def test_it_holds_back_none_of_the_users_libraries(tmp_path):
    theirs = tmp_path / "requirements.in"
    theirs.write_text("transformers\nsentence-transformers\nscikit-learn\npandas\n")

    def pins(*files):
        uv("pip", "compile", "--no-annotate", "--no-header", *files, "-o", tmp_path / f"{len(files)}.txt")
        return set((tmp_path / f"{len(files)}.txt").read_text().split())

    alone = pins(theirs)
    assert any(pin.startswith("tokenizers==") for pin in alone)
    assert alone <= pins(theirs, "pyproject.toml")


def test_imports_are_light_and_need_nothing_unix_only(server):
    script = f"""
import os, select, sys
sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pwd", "grp"]))
for module, names in ((os, "fork killpg posix_fallocate sched_getaffinity"), (select, "epoll poll")):
    for name in names.split():
        delattr(module, name)
import workbench as wb
assert "numpy" not in sys.modules
model = wb.connect({server.http_url!r})["double"]
assert model.map([[1, 2, 3, 4]] * 50)["y"].sum() == 1000 and not wb.bench(model, rate=500, requests=9).errors
print([name for name in ("pandas", "matplotlib", "grpc", "onnx", "onnxruntime", "torch") if name in sys.modules])
"""
    assert output(sys.executable, "-c", script) == "[]\n"


def test_the_fixture_for_teams(repo, tmp_path):
    repo.add("lenet", ROOT / "data/lenet.onnx", instances=1)
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["workbench.testing"]')
    (tmp_path / "test_it.py").write_text("def test_it(triton): assert triton.ready('lenet')")
    assert "1 passed" in output(sys.executable, "-m", "pytest", cwd=tmp_path)


def test_make_uses_inherited_variables_only_if_they_lead_to_programs(tmp_path):
    def planned(**variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "MFLAGS"))}
        return output("make", "--dry-run", "--always-make", "test", "lab", cwd=ROOT, env=inherited | variables)

    conda = tmp_path / "mini conda/bin/conda"
    conda.parent.mkdir(parents=True)
    conda.touch(0o755)
    for value in (conda, conda.parents[1]):
        assert f'"{conda}" env create' in planned(CONDA=str(value))
    assert str(tmp_path) not in planned(CONDA=str(tmp_path), PYTHON=str(tmp_path), ARGS=str(tmp_path))
    assert f'"{sys.executable}" -m venv' in planned(CONDA="", PYTHON=sys.executable)
    for value in (str(tmp_path), "3.12", "false"):
        python = re.search(r'"(.+)" -m venv', planned(CONDA="", PYTHON=value))[1]
        assert output(python, "-c", "print(1)") == "1\n"
