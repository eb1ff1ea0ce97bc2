import json
import re
import subprocess
import sys

import numpy as np
import pytest
from conftest import after, interrupt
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


def test_a_bad_out_is_refused_before_the_model_is_called(http, tmp_path):
    before = http.statistics("shout")["requests"].item()
    with pytest.raises(wb.InputError, match=r"\.npz"):
        run("infer", "shout", "--text", "a", "--url", http.url, "--out", tmp_path / "y.xlsx")
    assert http.statistics("shout")["requests"].item() == before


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


@pytest.fixture
def gated(server, tmp_path):
    """A bench command for a model of 10 ms, and a baseline in which the same run took a tenth of that."""
    (tmp_path / "in.txt").write_text("0.01")
    command = "bench", "sleep", tmp_path / "in.txt", "--url", server.http_url, "--requests=25"
    saved = tmp_path / "run.parquet"
    assert run(*command, "--save", saved)["requests"] == 25
    baseline = wb.Run.read(saved)
    quicker = baseline.columns | {"latency_ms": np.linspace(1, 1.1, 25)}
    wb.Run(quicker, baseline.facts).save(saved, overwrite=True)
    return command, saved


def test_bench_gates(gated, tmp_path):
    command, saved = gated
    assert "above the limit" in run(*command, "--p99-ms=5", status=1)["failures"][0]
    assert run(*command, "--baseline", saved, status=1)["comparison"]["verdict"] == "slower"
    other = run(*command, "--baseline", saved, "--concurrency=2", status=1)
    assert ("another load" in other["failures"][0], other["comparison"]["verdict"]) == (True, "inconclusive")
    (tmp_path / "in.txt").write_text("0")
    assert "another input" in run(*command, "--baseline", saved, status=1)["failures"][0]
    assert len(run(*command, "--concurrency=1,2", "--save", tmp_path / "s.csv")["runs"]) == 2
    assert (tmp_path / "s.csv").read_text().startswith("Concurrency,Inferences/Second")


def test_a_gate_measures_until_it_can_tell(gated):
    command, _ = gated
    assert "25 requests are too few" in run(*command, "--p99-ms=5000", status=1)["failures"][0]
    assert run(*command[:-1], "--p99-ms=5000")["requests"] >= 299


def test_a_name_that_does_not_fit_is_refused_before_any_request(gated, http, tmp_path):
    command, _ = gated
    before = http.statistics("sleep")["requests"].item()
    with pytest.raises(wb.InputError, match=r"Name it .*other\.parquet"):
        run(*command, "--save", tmp_path / "other.csv")
    with pytest.raises(wb.InputError, match=r"Name it .*other\.csv"):
        run(*command, "--concurrency=1,2", "--save", tmp_path / "other.parquet")
    for option, folder in (("--save", f"{tmp_path}/runs/"), ("--save", tmp_path), ("--report", f"{tmp_path}/out/")):
        with pytest.raises(wb.FileError, match="is a folder"):
            run(*command, option, folder, "--overwrite")
    assert http.statistics("sleep")["requests"].item() == before


def test_a_run_that_fails_replaces_no_baseline(gated):
    command, saved = gated
    before, saving = saved.read_bytes(), ("--save", saved, "--overwrite")
    run(*command, *saving, "--baseline", saved, status=1)
    run(*command, *saving, "--p99-ms=1", status=1)
    with after(1.5, interrupt):
        assert "interrupted" in run(*command, *saving, "--requests=9999", status=1)["failures"][0]
    with pytest.raises(wb.InputError, match="--report would replace"):
        run(*command, "--baseline", saved, "--report", saved, "--overwrite")
    assert saved.read_bytes() == before
    run(*command, *saving)
    assert wb.Run.read(saved).percentile(50) >= 10


def test_a_report_opens_with_its_verdict_and_says_what_was_measured(gated, server, tmp_path):
    command, saved = gated
    run(*command, "--baseline", saved, "--p99-ms=5000", "--report", tmp_path / "run.html", status=1)
    run(*command, "--concurrency=1,2", "--report", tmp_path / "sweep.html")
    failed, sweep = ((tmp_path / name).read_text() for name in ("run.html", "sweep.html"))
    header = failed[: failed.index("</header>")]
    assert all(text in header for text in ("FAILED: sleep", "at most 5000 ms", "over 5% worse", "p50 is worse"))
    assert "<h1>Passed: sleep" in sweep
    for page in (failed, sweep):
        assert page.count("src=") == page.count('src="data:image/png') == 1
        top = page[: page.index("<img")]
        assert (server.http_url in top, "1 row of your data" in top) == (True, True)
        assert re.search(r"\d{4}-\d\d-\d\dT", top)


def test_shape_applies_to_a_file_that_has_none(server, tmp_path):
    file = tmp_path / "in.json"
    file.write_text(json.dumps({"data": [{"FP32": [1, 2, 3]}]}))
    arguments = "echo", file, "--url", server.http_url, "--shape", "FP32:3"
    assert run("bench", *arguments, "--requests=2")["errors"] == 0
    assert run("infer", *arguments)["outputs"]["fp32"]["data"] == [1, 2, 3]
    with pytest.raises(wb.InputError, match="x:3,224,224"):
        run("bench", "echo", "--url", server.http_url, "--shape", "3,4")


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
