import json
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

import workbench as wb
from workbench.cli import app

path = wb.examples.path


def run(*arguments, status=0):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def test_errors_are_one_line_and_a_failing_status(server):
    done = subprocess.run(
        [sys.executable, "-m", "workbench", "infer", "dubble", "--values=[1]", "--url", server.http_url],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "Did you mean 'double'" in done.stderr


def test_serve_and_status(repo):
    repo.add("lenet", path("lenet.onnx"), instances=1)
    with subprocess.Popen(
        [sys.executable, "-m", "workbench", "serve", repo.path, "--json"], stdout=subprocess.PIPE
    ) as serving:
        try:
            url = json.loads(serving.stdout.readline())["grpc_url"]
            status = run("status", url)
        finally:
            serving.terminate()
    assert (status["ready"], status["models"][0]["name"]) == (True, "lenet")
    with pytest.raises(wb.UnavailableError):
        run("status", url)


def test_infer(url, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_URL", url)
    assert run("infer", "shout", "--text", "é", "--text", "b")["outputs"]["loud"]["data"] == [["é!"], ["b!"]]
    (file := tmp_path / "x.txt").write_text("1 2 3 nan\n" * 20)
    assert run("infer", "double", f"x={file}", "--out", tmp_path / "y.bin")["outputs"]["y"]["data"][19] == [
        2,
        4,
        6,
        None,
    ]
    assert np.fromfile(tmp_path / "y.bin", "f4").shape == (80,)
    with pytest.raises(wb.ExistsError):
        run("infer", "double", file, "--out", tmp_path / "y.bin")
    assert np.argmax(run("infer", path("lenet.onnx"), path("digit.png"))["outputs"]["logits"]["data"]) == 4


def test_the_four_modes_of_mindspores_client(examples, http, tmp_path):
    def through(model, *arguments):
        with wb.mindspore.serve(model) as bridge:
            return run("infer", bridge.url, *arguments)["outputs"]["output_0"]

    with wb.local(path("add.onnx")) as add:
        assert through(add, path("add.npy"), path("add.npy"))["data"] == [[[[2, 4], [6, 8]]]]
    (tmp_path / "input206.json").write_bytes(path("bert.records").read_bytes())
    assert through(examples["bert"], tmp_path / "input206.json", "--out", tmp_path / "out.npz")["shape"] == [1, 10, 384]
    with np.load(tmp_path / "out.npz") as saved:
        assert saved["output_0"].shape == (1, 10, 384)
    assert np.argmax(through(examples["lenet"], path("lenet_img.bin"))["data"]) == 4
    np.ones(8, "f4").tofile(tmp_path / "any.dat")
    assert through(http["double"], tmp_path / "any.dat", "--format=bin")["data"] == [[2] * 4] * 2


def test_bench_gates_and_reports(server, tmp_path):
    for name, seconds in (("quick", 0.001), ("slow", 0.01)):
        (tmp_path / f"{name}.txt").write_text(str(seconds))
    command = "bench", "sleep", "--url", server.http_url, "--requests=40"
    quick, slow, saved = tmp_path / "quick.txt", tmp_path / "slow.txt", tmp_path / "run.parquet"
    assert run(*command, quick, "--p99-ms=5000", "--save", saved)["requests"] == 40
    assert "above the limit" in run(*command, slow, "--p99-ms=5", status=1)["failures"][0]
    assert (
        run(*command, slow, "--baseline", saved, "--report", tmp_path / "r.html", status=1)["comparison"]["verdict"]
        == "slower"
    )
    assert "another load" in run(*command, quick, "--baseline", saved, "--concurrency=2", status=1)["failures"][0]
    page = (tmp_path / "r.html").read_text()
    assert page.count("src=") == page.count('src="data:image/png') == 1
    assert len(run(*command, quick, "--concurrency=1,2", "--save", tmp_path / "s.csv")["runs"]) == 2
    assert (tmp_path / "s.csv").read_text().startswith("Concurrency,Inferences/Second")


def test_config_lint_and_init(tmp_path):
    file = tmp_path / "config.pbtxt"
    assert run("config", path("lenet.onnx"), "--max-batch-size=8", "--gpus=0", "--out", file)["instance_group"][0][
        "gpus"
    ] == [0]
    np.save(tmp_path / "x.npy", np.zeros((1, 1, 28, 28), "f4"))
    assert run("config", path("lenet.pt"), "--example", tmp_path / "x.npy")["input"][0]["dims"] == ["1", "28", "28"]
    assert run("config", path("description.json"))["platform"] == "pytorch_libtorch"
    assert run("lint", file) == []
    file.write_text("\nmax_batch_size: -1")
    assert [(f["line"], f["severity"]) for f in run("lint", file, status=1)] == [(2, "error")]

    (tour := tmp_path / "notebooks/01_tour.ipynb").parent.mkdir()
    tour.write_text("mine")
    assert run("init", tmp_path)["kept"] == [str(tour)]
    assert (tour.read_text(), (tmp_path / "data/lenet.onnx").exists()) == ("mine", True)
