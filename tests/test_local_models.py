"""Local models: Triton's choices, a model's own modules, closing, forks and interrupts."""

import contextlib
import gc
import importlib
import pickle
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zoo
from conftest import eventually

import workbench as wb

ROW = [1, 2, 3, 4]
TENSORS = """max_batch_size: 4 input { name: "x" data_type: TYPE_FP32 dims: [4] }
output { name: "y" data_type: TYPE_FP32 dims: [4] }"""
PLUS = "import triton_kit\nTritonPythonModel = triton_kit.model(lambda x: x + {})"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    return folder


@pytest.mark.parametrize(
    ("text", "version"),
    [
        ('backend: "onnxruntime" version_policy { specific { versions: [2, 1, 7] } }' + TENSORS, 2),
        ("version_policy { specific { versions: [1] } }", 1),
        ("version_policy { latest { num_versions: 2 } }" + TENSORS, 10),
        (None, 10),
    ],
)
def test_a_folder_runs_the_version_that_triton_would(tmp_path, text, version):
    for number in (1, 2, 10):
        zoo.adder(tmp_path / f"m.v2/{number}/model.onnx", number)
    if text:
        write(tmp_path, {"m.v2/config.pbtxt": text})
    with wb.local(tmp_path / "m.v2", 1) as model, wb.local(tmp_path / "m.v2", 1, version=1) as first:
        result = model.infer([0] * 4)
        assert (result["y"][0, 0], result.version, first.infer(ROW).version) == (version, str(version), "1")


def test_a_config_without_tensors_is_completed_as_asked(tmp_path):
    zoo.adder(write(tmp_path, {"config.pbtxt": ""}) / "1/model.onnx")
    with wb.local(tmp_path, 1) as default, wb.local(tmp_path, 1, max_batch_size=0) as unbatched:
        assert (default.config.max_batch_size, unbatched.config.max_batch_size) == (32, 0)


def test_the_backend_is_inferred_and_a_policy_can_select_nothing(tmp_path):
    folder = write(tmp_path / "m", {"config.pbtxt": TENSORS, "1/model.py": PLUS.format(5)})
    with wb.local(folder, 1) as model:
        assert model.infer(ROW)["y"].tolist() == [[6, 7, 8, 9]]
    with pytest.raises(wb.ConfigError, match=r"none of the versions \[1\]"):
        wb.local(folder, versions=[3])
    with pytest.raises(wb.InputError, match="Did you mean 'workers'"):
        wb.local(folder, worker=2)


OWN_MODULES = """
    import importlib, pickle, sys
    from pathlib import Path
    import triton_kit as kit
    import helper
    sys.path.insert(0, str(Path(__file__).parent / "lib"))

    class TritonPythonModel(kit.Model):
        def setup(self):
            self.thing = pickle.loads(b"chelper\\nThing\\n(tR.")

        def infer(self, x):
            import late, vendored
            import tools.deep
            from tools import sibling
            named = importlib.import_module("late")
            return [[helper.N + self.thing.n, late.N + named.N, tools.deep.N + sibling.N, 2 * vendored.N]]
"""


def test_a_model_has_its_own_modules_and_the_notebook_keeps_its(tmp_path, monkeypatch):
    def modules(n):
        return {
            "helper.py": f"N = {n}\nclass Thing:\n    n = {n}",
            "late.py": "from helper import N",
            "tools/__init__.py": "",
            "tools/deep.py": f"N = {n}",
            "tools/sibling.py": "from .deep import N",
        }

    monkeypatch.syspath_prepend(write(tmp_path / "notebook", modules(100)))
    mine = {name: importlib.import_module(name) for name in ("helper", "tools", "tools.deep")}
    path = list(sys.path)
    with contextlib.ExitStack() as stack:
        for name in (*mine, "late"):
            stack.callback(sys.modules.pop, name, None)
        models = {}
        for n in (1, 2):
            write(tmp_path / f"m{n}/1", modules(n) | {"model.py": OWN_MODULES, "lib/vendored.py": f"N = {n}"})
            models[n] = stack.enter_context(wb.local(write(tmp_path / f"m{n}", {"config.pbtxt": TENSORS}), 2))
        with ThreadPoolExecutor(4) as pool:
            answers = list(pool.map(lambda n: models[n].infer(ROW)["y"].tolist(), [1, 2] * 8))
        assert answers == [[[2] * 4], [[4] * 4]] * 8
        assert all(sys.modules[name] is module for name, module in mine.items())
        assert (importlib.import_module("late").N, sys.path) == (100, path)
    assert not list(tmp_path.glob("m*/**/__pycache__"))


def test_an_exception_names_the_models_file_and_line(tmp_path):
    files = {
        "config.pbtxt": TENSORS,
        "1/model.py": "import triton_kit, helper\nTritonPythonModel = triton_kit.model(helper.infer)",
        "1/helper.py": "import json\ndef infer(x):\n    return json.loads('{')",
    }
    with wb.local(write(tmp_path, files), 1) as model, pytest.raises(wb.ModelError, match=r"helper\.py, line 3"):
        model.infer(ROW)
    with pytest.raises(wb.ModelError, match=r"NameError.*model\.py, line 2"):
        wb.local(write(tmp_path, {"1/model.py": "\nmisspelt"}), 1)


GATED = """
    class TritonPythonModel(kit.Model):
        def setup(self):
            self.weights = np.ones(4, "f4")
        def infer(self, x):
            (self.folder / "begun").touch()
            while not (self.folder / "go").exists():
                time.sleep(0.01)
            return x * self.weights
        def teardown(self):
            self.weights[:] = 0
            (self.folder / "down").touch()
"""


def test_a_call_ends_whole_when_the_model_is_closed(repo):
    folder = zoo.add_python(repo, "m", GATED, zoo.X, zoo.Y)
    model = wb.local(folder.parent, 1)
    with ThreadPoolExecutor(2) as pool:
        running = pool.submit(model.infer, ROW)
        eventually((folder / "begun").exists)
        waiting = pool.submit(model.infer, ROW)
        model.close()
        (folder / "go").touch()
        assert running.result()["y"].tolist() == [ROW]
        assert "closed" in str(waiting.exception())
    assert (folder / "down").exists()


FORKS = """
    import multiprocessing, os, sys, numpy as np, workbench as wb
    onnx, paddle, python = sys.argv[1:]
    models = [wb.local(onnx, 1, threads=2), wb.local(paddle, 1), wb.local(python, 1)]

    def answers(n):
        return [round(float(next(iter(model.infer([n] * 4).values()))[0, 0])) for model in models]

    def busy(n):
        return answers(n) == [n + 1, n * n, n]

    assert busy(1)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert all(pool.map(busy, range(200), 1))
    worker = models[1]._caller.endpoint._pool.engines[0]._worker._child
    if not os.fork():
        models[1].close()
        sys.exit()
    assert os.wait()[1] == 0
    assert worker.poll() is None and busy(3)
    assert not os.path.exists(python + "/1/down")
"""


def test_a_forked_child_has_its_own_workers(repo, tmp_path, paddles):
    folder = zoo.add_python(repo, "m", GATED, zoo.X, zoo.Y)
    (folder / "go").touch()
    files = [zoo.adder(tmp_path / "add.onnx"), paddles["json"] / "bare.json", folder.parent]
    subprocess.run([sys.executable, "-c", textwrap.dedent(FORKS), *files], check=True, timeout=90)


@contextlib.contextmanager
def interrupt_at(step, caught):
    """Raise KeyboardInterrupt at the `step`th line that the local endpoint runs. Adds it to `caught`."""
    steps = []

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.endswith(
            ("/endpoint.py", "/pool.py", "/engine.py", "/worker.py", "/dispatchers.py")
        ):
            return None
        steps.append(event)
        if len(steps) == step:
            raise KeyboardInterrupt
        return trace

    gc.disable()  # a collection would run the clean-up of earlier streams under the trace
    sys.settrace(trace)
    try:
        yield
    except KeyboardInterrupt as error:
        caught.append(error)  # as a notebook does, this keeps the frames of the traceback alive
    finally:
        sys.settrace(None)
        gc.enable()


@pytest.mark.parametrize(
    ("name", "call", "expected"),
    [
        ("add", lambda model: model.infer(ROW, timeout=5)["y"].tolist(), [[3, 4, 5, 6]]),
        ("add", lambda model: model.map([ROW], timeout=5)["y"].tolist(), [[3, 4, 5, 6]]),
        ("count", lambda model: [reply["i"].item() for reply in model.stream(2, timeout=5)], [0, 1]),
    ],
    ids=["infer", "map", "stream"],
)
def test_an_interrupt_at_any_line_loses_no_worker(repository, name, call, expected):
    for step in range(1, 500):
        caught = []
        with wb.local(repository.path / name, 1) as model:
            with interrupt_at(step, caught):
                call(model)
            assert call(model) == expected
        if not caught:
            break
    assert 5 < step < 499


def test_unfinished_streams_do_not_block_their_own_thread(repository):
    with wb.local(repository.path / "count", 1) as count:
        pairs = zip(count.stream(2), count.stream(2, timeout=5), strict=True)
        assert [(a["i"].item(), b["i"].item()) for a, b in pairs] == [(0, 0), (1, 1)]


def test_an_interrupted_paddle_call_leaves_no_stale_answer(paddles, monkeypatch):
    def interrupted(file):
        monkeypatch.undo()
        raise KeyboardInterrupt

    with wb.local(paddles["json"] / "bare.json", 1, max_batch_size=0) as model:
        monkeypatch.setattr(pickle, "load", interrupted)
        with pytest.raises(KeyboardInterrupt):
            model.infer([2] * 4)
        np.testing.assert_allclose(*model.infer([3] * 4).values(), [[9] * 4], 1e-6)
