import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import workbench as wb
from workbench._helpers import files
from workbench.examples import demo, starter


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_served_examples_are_right(protocol):
    (images, labels), texts = wb.examples.digits(), [*wb.examples.sentences()[0], "", "naïve 日本語", "long " * 600]
    with wb.examples.connect(protocol) as client:
        assert (client["lenet"].map(images)["logits"].argmax(1) == labels).mean() >= 0.98
        served = client["embed"].map(texts)["embedding"]
    session = onnxruntime.InferenceSession(wb.examples.minilm())
    for text, embedding in zip(texts, served, strict=True):
        mean = session.run(None, {name: np.array(rows) for name, rows in wb.examples.tokenize([text]).items()})[0][
            0
        ].mean(0)
        np.testing.assert_allclose(embedding, mean / np.linalg.norm(mean), rtol=0, atol=1e-5)


def test_verify_passes_the_float_bert_and_catches_the_quantized_one(examples):
    tokens = wb.examples.tokenize(wb.examples.sentences()[0])
    with pytest.warns(wb.WorkbenchWarning, match="changes with the other rows"):
        small = wb.local(wb.examples.minilm("onnx/model_quantized.onnx"), 1, max_batch_size=32)
    with wb.local(wb.examples.minilm(), 1) as exact, small:
        assert wb.verify(examples["bert"], exact, tokens).ok
        assert wb.verify(exact, tokens, pad=0, trim="last_hidden_state").ok
        assert not wb.verify(small, exact, tokens).ok
        assert wb.verify(small, tokens).differences["last_hidden_state"].max_abs > 0.01


def test_a_remote_server_that_lacks_examples_is_named_and_left_alone(server, http, monkeypatch):
    monkeypatch.setenv("WORKBENCH_URL", server.grpc_url)
    with pytest.warns(wb.WorkbenchWarning, match="lacks the example.* lenet, bert, embed"):
        wb.examples.connect().close()
    assert not http.ready("lenet")


@pytest.mark.parametrize(
    ("home", "url", "sent"),
    [
        ("https://team.example", "grpcs://team.example:8001", True),
        ("https://team.example", "https://other.example", False),
        ("https://team.example", "http://team.example", False),
        ("https://team.example", "http://team.example:443", False),
        ("https://team.example", "team.example:8000", False),
        ("https://team.example", "team.example:443", False),
        ("https://team.example", "grpc://team.example:8001", False),
        ("https://team.example", "mindspore://team.example", False),
        ("https://team.example", "http://127.0.0.1:8000", False),
        ("http://team.example:8000/a", "HTTP://Team.Example:8000/a/", True),
        ("http://team.example:8000/a", "http://team.example:8000/b", False),
        ("http://team.example:8000", "http://team.example:8080", False),
        ("team.example:8001", "grpc://team.example:8001", True),
        ("https://localhost:8443", "localhost:8000", True),
        ("", "https://team.example", True),
        ("", "http://team.example", False),
        ("", "team.example:8001", False),
        ("", "http://127.0.0.1.example", False),
        ("", "grpc://127.0.0.2", True),
        ("", "http://[::1]:8000", True),
    ],
)
def test_a_token_goes_in_clear_only_to_loopback_or_the_named_url(monkeypatch, capsys, home, url, sent):
    monkeypatch.setenv("WORKBENCH_URL", home)
    monkeypatch.setenv("WORKBENCH_TOKEN", "secret")
    assert wb.examples.credentials(url).get("token") == ("secret" if sent else None)
    said = capsys.readouterr().err
    assert ("WORKBENCH_TOKEN is not sent" in said) != sent
    assert "secret" not in said


def test_the_ca_file_goes_only_with_tls(server, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("WORKBENCH_CA_FILE", "~/ca.pem")
    for url in (server.http_url, server.http_url.removeprefix("http://")):
        with wb.connect(url, **wb.examples.credentials(url)) as client:
            assert client.live()
    monkeypatch.setenv("WORKBENCH_URL", "team.example:8443")  # with a CA file, this means TLS
    monkeypatch.setenv("WORKBENCH_TOKEN", "secret")
    assert wb.examples.credentials("team.example:8443") == {"token": "secret", "ca_file": tmp_path / "ca.pem"}
    assert wb.examples.credentials("http://team.example:8443") == {"token": None, "ca_file": None}


def test_scratch_files_lie_beside_the_notebook_and_are_kept(tmp_path, monkeypatch):
    script = "import workbench as wb; wb.examples.scratch(); wb.examples.scratch(); open('runs', 'a').write('x')"
    for _ in range(2):
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / "workbench-scratch/runs").read_text() == "xx"
    monkeypatch.chdir(tmp_path)
    for name in ("a", "a", "b", ""):
        wb.examples.scratch(name)
        assert Path.cwd() == tmp_path / "workbench-scratch" / name


def test_init_copies_nothing_that_a_notebook_wrote(tmp_path, monkeypatch):
    for name in ("notebooks/a.ipynb", "notebooks/workbench-scratch/words.py", "data/digit.png"):
        files.write(tmp_path / "checkout" / name, "")
    monkeypatch.setattr(starter, "shipped", lambda part: tmp_path / "checkout" / part)
    monkeypatch.setenv("HOME", str(tmp_path))
    written, _ = starter.init("~/mine")
    assert written == [tmp_path / "mine/notebooks/a.ipynb", tmp_path / "mine/data/digit.png"]


def test_paths_are_expanded_and_urls_and_misspelt_options_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for call in (wb.examples.build, demo.demo, starter.init):
        with pytest.raises(wb.FileError, match="s3:// URL"):
            call("s3://bucket/models")
    assert not list(tmp_path.iterdir())
    monkeypatch.setenv("WORKBENCH_MINILM", "~/minilm")
    assert files.write("~/minilm/tokenizer.json", "{}") == wb.examples.minilm("tokenizer.json")
    with pytest.raises(wb.InputError, match="Did you mean 'timeout'"):
        wb.examples.connect(timout=3)


def test_the_repository_for_the_gpu_server(tmp_path):
    repo = wb.examples.build(tmp_path, gpus=True)
    assert [name for name in repo if "KIND_GPU" in str(repo[name])] == ["bert", "lenet"]
    assert not wb.lint(repo)
    assert not [file for file in tmp_path.rglob("model.py") if "workbench" in file.read_text()]
