"""An installed `tritonserver`, named by WORKBENCH_TRITON."""

import json
import shlex
import subprocess
import sys

import pytest
import zoo

import workbench as wb
from workbench.server import installed, runtime, startup

NEW_OPTIONS = ["--allow-client-shm", "--http-max-input-size"]


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def fake(root, *options):
    """A program that knows `options`, and prints its arguments in place of serving."""
    usage = " ".join(["--model-repository", "--backend-directory", *options])
    return script(root / "bin/tritonserver", f'[ "$1" = --help ] && echo {usage} >&2 || echo "$@"; exit 1')


@pytest.mark.own_triton("it makes an installed server out of that Triton")
def test_the_variable_names_the_server_and_the_argument_wins(repo, tmp_path, monkeypatch):
    repo.add("add", zoo.adder(tmp_path / "add.onnx"), instances=1)
    (home := tmp_path / "stock").mkdir()
    command, variables = runtime.lay_out(home)
    settings = [f"{name}={value}" for name, value in variables.items()]
    program = script(tmp_path / "tritonserver", f'exec env -u PYTHONPATH {shlex.join([*settings, *command])} "$@"')
    monkeypatch.setenv("WORKBENCH_TRITON", str(program))
    with wb.serve(repo, arguments=zoo.FAST) as server, wb.connect(server.http_url) as client:
        assert server.executable == program
        assert client["add"].infer([1, 2, 3, 4])["y"].tolist() == [[2, 3, 4, 5]]
    other = fake(tmp_path / "other")
    assert installed.find(other).program == other


@pytest.mark.parametrize("known", [[], NEW_OPTIONS])
def test_a_server_gets_the_options_that_it_knows_and_the_users_come_last(tmp_path, monkeypatch, known):
    monkeypatch.setenv("WORKBENCH_TRITON", str(fake(tmp_path / "triton", *known)))
    (tmp_path / "triton/backends").mkdir()
    (tmp_path / "models").mkdir()
    with pytest.raises(wb.SetupError, match="did not start") as caught:
        wb.serve(tmp_path / "models", arguments=["--log-verbose=1"])
    (given,) = [line.split() for line in str(caught.value).splitlines() if "--id=" in line]
    expected = ["--allow-client-shm=true", "--http-max-input-size=2147483647"] if known else []
    assert [option for option in given if option.partition("=")[0] in NEW_OPTIONS] == expected
    assert f"--backend-directory={tmp_path}/triton/backends" in given
    assert given[-1] == "--log-verbose=1"


def test_a_wrong_value_says_so(tmp_path, monkeypatch):
    broken = script(tmp_path / "broken", "echo 'libtritonserver.so: cannot open' >&2; exit 127")
    for value, message in [
        (tmp_path / "none", "there is no program .*WORKBENCH_TRITON"),
        (tmp_path, "there is no program .*bin/tritonserver"),
        (broken, "WORKBENCH_TRITON names, is not a working tritonserver.*cannot open"),
    ]:
        monkeypatch.setenv("WORKBENCH_TRITON", str(value))
        with pytest.raises(wb.SetupError, match=message):
            wb.serve(tmp_path)


def test_a_model_is_refused_by_name_if_the_server_lacks_its_backend(repo, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_TRITON", str(fake(tmp_path / "triton")))
    (tmp_path / "triton/backends/python").mkdir(parents=True)
    (repo.path / "net/1").mkdir(parents=True)
    (repo.path / "net/config.pbtxt").write_text('backend: "paddle"')
    with pytest.raises(wb.ModelError, match=r"'net' needs the 'paddle' backend.* only python\. .*own Triton has it"):
        wb.serve(repo)
    (tmp_path / "more/paddle").mkdir(parents=True)
    with pytest.raises(wb.SetupError, match="did not start"):  # so the model was let through
        wb.serve(repo, arguments=["--backend-directory", str(tmp_path / "more")])


def test_an_installed_server_needs_no_particular_platform(own_triton, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        with pytest.raises(wb.SetupError, match="only on Linux"):
            runtime.check_platform()
        patch.setenv("WORKBENCH_TRITON", "tritonserver")
        runtime.check_platform()


@pytest.mark.parametrize("same_python", [True, False])
def test_a_stub_of_the_same_python_sees_the_notebooks_packages_behind_its_own(tmp_path, same_python):
    (tmp_path / "stubs").mkdir()
    (tmp_path / "packages").mkdir()
    python = "{}.{}".format(*sys.version_info) if same_python else "3.0"
    code = f"""
import json, os, runpy, sys
sys.builtin_module_names += ("c_python_backend_utils",)
prepare = runpy.run_path({startup.__file__!r})["prepare_installed"]
prepare({str(tmp_path)!r}, [{str(tmp_path / "packages")!r}], {python!r})
print(json.dumps([sys.path[-1], os.listdir({str(tmp_path / "stubs")!r}) == [str(os.getpid())]]))
"""
    last, on_record = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert (last == str(tmp_path / "packages")) == same_python
    assert on_record
    assert not list((tmp_path / "stubs").iterdir())  # it did not crash
