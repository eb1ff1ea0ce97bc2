"""A Python model gives the same answer here and on a server, from its own files and its own rows."""

import contextlib
import inspect
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import zoo

import workbench as wb
from workbench.engines import kit, probe

ONE = ("FP32", [1])
PAIRS = {"inputs": {"x": ("FP32", [2])}, "outputs": {"y": ("FP32", [2])}}
IMPORTS = """
    import scale, six
    try:
        from stray import AMOUNT
    except ImportError:
        AMOUNT = 0
    class TritonPythonModel(kit.Model):
        def infer(self, x):
            return x * scale.FACTOR + six.AMOUNT + AMOUNT + int(self.path("größe.txt").read_text())
"""
TEARS_DOWN = """
    class TritonPythonModel(kit.Model):
        def infer(self, x):
            return x
        def teardown(self):
            time.sleep(0.1)
            (self.folder / f"done_{os.getpid()}").touch()
"""


def script(path, body):
    head = "import time, numpy as np, triton_kit as kit"
    path.write_text(f"{head}\ndef infer(x):\n    {body}\nTritonPythonModel = kit.model(infer)\n")
    return path


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A server that was started in a working folder whose modules have the names of a model's own."""
    folder = tmp_path_factory.mktemp("notebook").resolve()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", str(folder), prepend=":")
        repo = wb.Repository(folder / "models")
        for name, text in {"scale.py": "FACTOR = 2", "other.py": "AMOUNT = 10", "größe.txt": "100"}.items():
            Path(name).write_text(text)
        files = {"scale.py": "scale.py", "six.py": "other.py", "größe.txt": "größe.txt"}
        with pytest.warns(wb.WorkbenchWarning, match="a server that has the package six"):
            zoo.add_python(repo, "imports", IMPORTS, {"x": ONE}, {"y": ONE}, files=files)
        Path("scale.py").write_text("FACTOR = 999")
        Path("stray.py").write_text("AMOUNT = 5000")
        zoo.add_python(repo, "minus", "def infer(b, a): return a - b", {"A": ONE, "B": ONE}, {"y": ONE})
        with pytest.warns(wb.WorkbenchWarning, match="batching is off.*max_batch_size=32"):
            repo.add("scaled", script(folder / "m.py", "time.sleep(0.01); return x / x.max()"), **PAIRS)
        with wb.serve(repo, arguments=zoo.FAST) as server, wb.connect(server.grpc_url) as client:
            patch.undo()
            yield client


@pytest.mark.own_triton("a stock server prefers its own packages to a model's modules")
def test_a_model_imports_its_stored_modules_and_none_from_the_working_folder(served, monkeypatch):
    assert served["imports"].infer(1)["y"].item() == 112
    monkeypatch.chdir(served.server.repository.parent)
    monkeypatch.syspath_prepend(Path.cwd())
    with wb.local("models/imports", 1) as model:
        assert model.infer(1)["y"].item() == 112
    assert "stray" not in sys.modules


def test_a_module_that_no_server_would_import_draws_a_warning(repo, tmp_path):
    (tmp_path / "random.py").touch()
    with pytest.warns(wb.WorkbenchWarning, match="On every server, `import random`"):
        zoo.add_python(repo, "m", zoo.DOUBLE, zoo.X, zoo.Y, files=[tmp_path / "random.py"])


def test_every_instance_is_torn_down_while_a_client_is_connected(repo):
    folder = zoo.add_python(repo, "m", TEARS_DOWN, zoo.X, zoo.Y, instances=2)
    with wb.serve(repo, arguments=zoo.FAST) as server, wb.connect(server.http_url) as client:
        client["m"].infer([1, 2, 3, 4])
        server.stop()
    assert len(list(folder.glob("done_*"))) == 2


def test_a_model_that_mixes_rows_answers_each_caller_and_each_row_alone(served):
    rows = [[size, 2 * size] for size in (1, 2, 4, 8, 16, 32)]
    with ThreadPoolExecutor(6) as pool:
        assert [result["y"].tolist() for result in pool.map(served["scaled"].infer, rows)] == [[[0.5, 1]]] * 6
    assert served["scaled"].map(rows)["y"].tolist() == [[0.5, 1]] * 6


def test_a_loose_file_is_probed_too(tmp_path):
    with pytest.warns(wb.WorkbenchWarning, match="batching is off"):
        model = wb.local(script(tmp_path / "m.py", "return x / x.max()"), 1, **PAIRS)
    with model:
        assert model.map([[1, 2], [4, 8]])["y"].tolist() == [[0.5, 1]] * 2


def test_batching_follows_the_evidence_as_the_code_changes(repo, tmp_path):
    safe = script(tmp_path / "safe.py", "return x / np.abs(x).max(1, keepdims=True)")
    mixing = script(tmp_path / "mixing.py", "return x - x.mean()")
    repo.add("m", safe, **PAIRS)
    assert (repo["m"].max_batch_size, repo["m"].proto.HasField("dynamic_batching")) == (32, True)
    with pytest.raises(wb.ConfigError, match="max_batch_size=1 and overwrite=True"):
        repo.add("m", mixing)
    with pytest.warns(wb.WorkbenchWarning, match="depend on one another"):
        repo.add("other", mixing, config=repo["m"])
    with pytest.warns(wb.WorkbenchWarning, match="batching is off"):
        repo.add("m", mixing, **PAIRS)
    assert (repo["m"].max_batch_size, repo["m"].proto.HasField("dynamic_batching")) == (1, False)
    with pytest.warns(wb.WorkbenchWarning, match="keeps max_batch_size: 1"):
        repo.add("m", safe, **PAIRS)
    repo.add("m", safe, overwrite=True, **PAIRS)
    assert repo["m"].max_batch_size == 32


@pytest.mark.parametrize(
    ("body", "reason"),
    [("time.sleep(1000)", "too slow"), ("import os; os._exit(3)", "died"), ("raise KeyError(7)", "KeyError: 7")],
)
def test_code_that_cannot_be_tried_takes_one_row_unless_told_otherwise(repo, tmp_path, monkeypatch, body, reason):
    if reason == "too slow":
        monkeypatch.setattr(probe, "_PYTHON_SECONDS", 0.2)
    file = script(tmp_path / "m.py", body)
    with pytest.warns(wb.WorkbenchWarning, match=reason):
        repo.add("default", file, **PAIRS)
    repo.add("sized", file, max_batch_size=8, **PAIRS)
    repo.add("joined", file, dynamic_batching=True, **PAIRS)
    assert [repo[name].max_batch_size for name in ("default", "sized", "joined")] == [1, 8, 32]
    repo.add("default", max_batch_size=8, overwrite=True)
    assert repo["default"].replace(name="sized") == repo["sized"]


def test_a_model_that_fails_on_empty_text_still_batches(repo, tmp_path):
    file = script(tmp_path / "m.py", "return [len(row.split()) + row.split()[0].count(' ') for row in x[:, 0]]")
    repo.add("m", file, inputs={"x": ("BYTES", [1])}, outputs={"words": ("INT32", [1])})
    assert repo["m"].max_batch_size == 32


def test_a_model_file_with_given_tensors_needs_evidence_too(repo, tmp_path):
    spec = (zoo.TensorProto.FLOAT, ("n", 2))
    file = zoo.onnx_file(tmp_path / "m.onnx", [("Softmax", ["x"], ["y"], {"axis": 0})], {"x": spec}, {"y": spec})
    with pytest.warns(wb.WorkbenchWarning, match="batching is off"):
        repo.add("m", file, **PAIRS)
    with wb.local(repo.path / "m", 1) as model:
        assert model.map([[1, 2], [3, 4]])["y"].tolist() == [[1, 1]] * 2


def test_arguments_take_the_inputs_that_they_are_named_for(served):
    assert served["minus"].infer(A=5, B=1)["y"].item() == 4
    with wb.local(served.server.repository / "minus", 1) as model:
        assert model.infer(A=5, B=1)["y"].item() == 4


@pytest.mark.parametrize(
    ("inputs", "function", "expected"),
    [
        ("input_ids attention_mask", lambda mask, ids: 0, "ids mask"),
        ("input_ids attention_mask token_type_ids", lambda types, ids, attn: 0, "ids attn types"),
        ("pixelValues input.1", lambda input_1, pixel_values: 0, "pixel_values input_1"),
        ("text image", lambda img, txt: 0, "txt img"),
        ("INPUT0 INPUT1", lambda in1, in0: 0, "in0 in1"),
        ("INPUT0 INPUT1", lambda x1, x2: 0, "x1 x2"),
        ("input_ids attention_mask", lambda a, b: 0, "a b"),
        ("text text_pair", lambda text, other: 0, "text other"),
        ("image", lambda x, image_size=224: 0, "x"),
        ("x MASK", lambda x, scale=2, mask=None: 0, "x mask"),
        ("x MASK y", lambda x, mask=None, **rest: 0, "x mask y"),
        ("input_ids attention_mask", lambda mask, x: 0, None),
        ("query key", lambda k, q: 0, None),
        ("a b", lambda b, aa: 0, None),
        ("a", lambda a, b: 0, None),
    ],
)
def test_binding_goes_by_name_then_by_place_and_refuses_a_doubt(inputs, function, expected):
    with contextlib.nullcontext() if expected else pytest.raises(TypeError, match="does not match"):
        pairs = kit.bind_arguments(inputs.split(), inspect.signature(function))
        assert " ".join(pairs[name] for name in inputs.split()) == expected


def test_arguments_in_doubt_are_refused_when_the_model_is_added(repo):
    method = "class TritonPythonModel(kit.Model):\n def infer(self, b, aa): return aa - b"
    for source in ("def infer(b, aa): return aa - b", method):
        with pytest.raises(wb.ConfigError, match=r"takes \['b', 'aa'\], which does not match"):
            zoo.add_python(repo, "m", source, {"a": ONE, "b": ONE}, {"y": ONE})


def test_a_stored_kit_that_would_bind_by_place_is_refused(repo):
    folder = zoo.add_python(repo, "m", "def infer(b, a): return a - b", {"A": ONE, "B": ONE}, {"y": ONE})
    (folder / "triton_kit.py").write_text("class Model: ...")
    with pytest.raises(wb.ConfigError, match="older kit"):
        wb.local(repo.path / "m")


def test_a_named_tuple_gives_its_outputs_by_name():
    Bounds = namedtuple("Bounds", "high low")
    model = kit.model(lambda x: Bounds(x.max(1), x.min(1)))()
    model.start(wb.Config.from_specs(inputs=zoo.X, outputs={"low": ONE, "high": ONE}).to_dict(), Path())
    (answer,) = model.answer([kit.Request({"x": np.array([[1, 2, 3, 4]], "f4")})])
    assert (answer["low"].item(), answer["high"].item()) == (1, 4)
