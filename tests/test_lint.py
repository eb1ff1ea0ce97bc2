import shutil

import frameworks
import numpy as np
import pytest
import zoo
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto as T

import workbench as wb

HEAD = 'backend: "python"\nmax_batch_size: 8\n'
IO = 'input { name: "x" data_type: TYPE_FP32 dims: [4] }\noutput { name: "y" data_type: TYPE_FP32 dims: [4] }\n'
GOOD = HEAD + IO + "dynamic_batching {}\n"
STEP = """step {
model_name: "m" model_version: -1
input_map { key: "x" value: "x" }
output_map { key: "y" value: "y" }
}"""
ENSEMBLE = f'platform: "ensemble"\nmax_batch_size: 8\n{IO}ensemble_scheduling {{ {STEP} }}\n'


def found(target):
    return [(finding.severity, finding.line, finding.message) for finding in wb.lint(target)]


def has(target, severity, line, text):
    return any((s, n) == (severity, line) and text in message for s, n, message in found(target))


@pytest.mark.parametrize(
    ("text", "severity", "line", "message"),
    [
        (GOOD.replace("TYPE_FP32", "TYPE_BYTES"), "error", 3, "Write TYPE_STRING"),
        (GOOD.replace("max_batch_size", "max_batchsize"), "error", 2, "Did you mean 'max_batch_size'"),
        (GOOD.replace("8", "${n}") + "# ${in a comment}", "error", 2, "placeholder ${n}"),
        (
            GOOD.replace("8", "${n}") + 'parameters { key: "d" value { string_value: "${dir}" } }',
            "warning",
            6,
            "${dir}",
        ),
        (GOOD.replace("[4] }\nout", "[4 5] }\nout"), "error", 3, "Syntax"),
        (GOOD + "sequence_batching {}", "error", 6, "Keep only one"),
        (GOOD.replace(": 8", ":\xa08"), "error", 2, "U+00A0"),
        ("\ufeff" + GOOD, "error", 1, "byte-order mark"),
        (
            HEAD + 'input [\n{ name: "a" dims: 1 },\n{ name: "b"\n  dims: [ 2,\n 0 ] }\n]',
            "error",
            6,
            "'b' has dims [2, 0]",
        ),
        (HEAD + IO, "warning", 2, "Add dynamic_batching"),
        (GOOD.replace("8", "0"), "warning", 5, "batches nothing"),
        (ENSEMBLE.replace("output_map", 'output_map { key: "y" value: "z" }\noutput_map'), "warning", 9, "key 'y'"),
        (ENSEMBLE.replace('value: "x"', 'value: "xx"'), "error", 7, "No step produces the tensor 'xx'"),
        (GOOD.replace("python", "pytorch").replace("TYPE_FP32", "TYPE_UINT32"), "error", 3, "PyTorch's backend lacks"),
        (GOOD.replace("python", "onnxruntime").replace('"x"', '"x" optional: true'), "error", 3, "optional"),
    ],
)
def test_findings_have_their_line_and_fix(tmp_path, text, severity, line, message):
    for ending in ("\n", "\r\n"):
        (file := tmp_path / "any.pbtxt").write_bytes(text.replace("\n", ending).encode())
        assert has(file, severity, line, message), found(file)


def test_good_things_give_no_errors(tmp_path, repository):
    (tmp_path / "config.pbtxt").write_text(GOOD)
    assert found(tmp_path / "config.pbtxt") == []  # a lone file is judged on its text alone
    assert not wb.lint(repository).errors
    assert found(wb.examples.repository()) == []
    with pytest.raises(wb.FileError):
        wb.lint(tmp_path / "none")


@given(st.integers(0, len(ENSEMBLE)), st.integers(0, 6), st.text("{}[]<>:,;#\"'\n $x1-", max_size=4))
def test_damaged_text_gives_findings_and_never_a_crash(tmp_path_factory, at, cut, insert):
    text = ENSEMBLE[:at] + insert + ENSEMBLE[at + cut :]
    (file := tmp_path_factory.getbasetemp() / "damaged.pbtxt").write_text(text)
    assert all(1 <= finding.line <= text.count("\n") + 1 for finding in wb.lint(file))


def put(folder, text, model=None, name="model.onnx"):
    (folder / "1").mkdir(parents=True, exist_ok=True)
    (folder / "config.pbtxt").write_text(text)
    if model:
        shutil.copy(model, folder / "1" / name)
    return folder


def test_a_config_is_held_to_its_onnx_file(tmp_path):
    good, model = GOOD.replace("python", "onnxruntime"), zoo.adder(tmp_path / "add.onnx")
    cube = zoo.onnx_file(tmp_path / "cube.onnx", [("Relu", ["x"], ["y"])], *({n: (T.FLOAT, ["n", 8, 2])} for n in "xy"))
    for text, file, line, message in [
        (good.replace("[4]", "[-1, 4]"), model, 3, "batch axis twice"),
        (good.replace("[4]", "[-1, 4]"), model, 3, "Use dims: [4]"),
        (good.replace("[4]", "[8, 2]", 1).replace("[4]", "[-1, 2]"), cube, 4, "ONNX outputs must match exactly"),
        (good.replace('"x"', '"xs"'), model, 3, "Did you mean 'x'"),
        (good.replace("FP32", "FP16"), model, 4, "Use data_type: TYPE_FP32"),
        (good, zoo.adder(tmp_path / "fixed.onnx", shape=(1, 4)), 2, "max_batch_size: 0"),
        (good, __file__, 1, "not an ONNX model"),
    ]:
        assert has(put(tmp_path / "m", text, file), "error", line, message), found(tmp_path / "m")


def test_torchscript_is_checked_without_running_it(tmp_path, monkeypatch):
    pair = frameworks.script(frameworks.Pair(), tmp_path / "pair.pt")
    config = wb.Config.from_model(pair, example=(np.ones((1, 2)),) * 2).replace(name="m")
    monkeypatch.delattr("torch.jit.load")
    monkeypatch.delattr("pickle.loads")

    def messages(*names):
        text = str(config.replace(inputs=dict.fromkeys(names, ("FP64", [2]))))
        return " ".join(f"{s} {message}" for s, _, message in found(put(tmp_path / "m", text, pair, "model.pt")))

    assert messages("b", "a") == messages("INPUT__1", "INPUT__0") == ""
    assert "warning Version 1: The suffixes contradict the names" in messages("b__0", "a__1")
    assert "error Version 1: The config has 1 input(s), but the model has forward(a, b)" in messages("a")


def test_folders_and_repositories(tmp_path):
    (put(tmp_path / "e", ENSEMBLE) / "1").rename(tmp_path / "e/01")
    assert has(tmp_path, "error", 1, "no version folder")
    assert has(tmp_path, "error", 6, "'m' is not available")
    put(tmp_path / "m", 'name: "other"\n' + GOOD.replace('"y"', '"y" label_filename: "l.txt"'))
    for line, message in [
        (1, "not the folder's"),
        (1, "holds no model.py"),
        (5, "'l.txt' is not in"),
        (6, "would not load"),
    ]:
        assert has(tmp_path, "error", line, message)
    (tmp_path / "e/config.pbtxt").write_text(ENSEMBLE.replace('"m"', '"e"'))
    assert has(tmp_path, "error", 6, "Circular dependency")
