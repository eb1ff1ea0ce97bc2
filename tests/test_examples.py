import numpy as np
import onnxruntime
import pytest

import workbench as wb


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
    with (
        wb.local(wb.examples.minilm(), 1) as exact,
        wb.local(wb.examples.minilm("onnx/model_quantized.onnx"), 1) as small,
    ):
        assert wb.verify(examples["bert"], exact, tokens).ok
        assert wb.verify(exact, tokens, pad=0, trim="last_hidden_state").ok
        assert not wb.verify(small, exact, tokens).ok
        assert wb.verify(small, tokens).differences["last_hidden_state"].max_abs > 0.01


def test_a_remote_server_that_lacks_examples_is_named_and_left_alone(server, http, monkeypatch):
    monkeypatch.setenv("WORKBENCH_URL", server.grpc_url)
    with pytest.warns(wb.WorkbenchWarning, match="lacks the example.* lenet, bert, embed"):
        wb.examples.connect().close()
    assert not http.ready("lenet")


def test_a_token_goes_only_to_its_own_server(monkeypatch):
    monkeypatch.setenv("WORKBENCH_URL", "https://team.example")
    monkeypatch.setenv("WORKBENCH_TOKEN", "secret")
    assert wb.examples.credentials("grpcs://team.example:8001")["token"] == "secret"
    assert not wb.examples.credentials("https://other.example")


def test_the_repository_for_the_gpu_server(tmp_path):
    repo = wb.examples.build(tmp_path, gpus=True)
    assert [name for name in repo if "KIND_GPU" in str(repo[name])] == ["bert", "lenet"]
    assert not wb.lint(repo)
    assert not [file for file in tmp_path.rglob("model.py") if "workbench" in file.read_text()]
