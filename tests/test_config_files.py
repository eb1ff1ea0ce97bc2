"""The files around a config: labels, imports, warm-up data and clutter; and the paths and options that name them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zoo
from test_lint import GOOD, found, put
from test_repository import tree
from typer.testing import CliRunner

import workbench as wb
from workbench._helpers.files import cache_dir
from workbench.cli import app
from workbench.config import layout

LABELLED = GOOD.replace('"y"', '"y" label_filename: "l.txt"')
SPECS = {"inputs": zoo.X, "outputs": zoo.Y, "max_batch_size": 32}
DESCRIPTION = {"model_type": "pytorch", "input": [{"dims": [2]}], "output": [{"dims": [2]}]}


@pytest.fixture
def adder(tmp_path):
    return zoo.adder(tmp_path / "add.onnx")


def python_model(folder, text, source=""):
    (put(folder, text) / "1/model.py").write_text(source)
    return folder


def messages(target):
    return " | ".join(f"{severity}: {message}" for severity, _, message in found(target))


def test_options_alone_change_the_stored_config(repo, adder):
    repo.add("m", adder, max_batch_size=8, queue_delay_ms=2, labels=list("abcd"), parameters={"a": 1}, files=[__file__])
    expected = repo["m"]
    with pytest.raises(wb.ExistsError, match="count"):
        repo.add("m", instances=2)
    for model, count in [(None, 2), (adder, 3)]:
        assert repo.add("m", model, instances=count, overwrite=True).name == "1"
        assert repo["m"] == expected.replace(instances=count)
    repo.add("m", parameters={"b": 2}, overwrite=True)
    assert sorted(repo["m"].parameters) == ["a", "b"]


def test_turning_batching_off_and_on_keeps_the_shapes(repo, adder):
    repo.add("m", adder, max_batch_size=8, warmup=True, instances=2)
    batching = repo["m"]
    repo.add("m", max_batch_size=0, overwrite=True)
    assert (repo["m"].input[0].dims, repo["m"].instance_group[0].count, found(repo)) == ([-1, 4], 2, [])
    repo.add("m", adder, max_batch_size=8, overwrite=True)
    assert repo["m"] == batching


@pytest.mark.parametrize("damage", [b"max_batch_size: {", b"\xff\xfe"])
def test_overwrite_replaces_a_config_that_does_not_parse(repo, adder, damage):
    repo.add("m", adder)
    good = repo["m"]
    (repo.path / "m/config.pbtxt").write_bytes(damage)
    with pytest.raises(wb.ConfigError, match=r"line 1.*overwrite=True"):
        repo.add("m", adder)
    assert (repo.add("m", adder, overwrite=True).name, repo["m"]) == ("1", good)


def test_tensors_given_for_a_model_file_keep_its_backend(repo, adder):
    repo.add("m", adder, **SPECS)
    assert (repo["m"].backend, found(repo)) == ("onnxruntime", [])


def test_a_model_is_read_and_added_again_without_listing_the_others(repo, adder, monkeypatch):
    repo.add("m", adder)
    monkeypatch.delattr(layout, "models_in")
    assert ("m" in repo, repo["m"].name, repo.add("m", adder).name) == (True, "m", "1")


def test_clutter_is_not_part_of_a_model(repo, tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "model.py").write_text("")
    folder = repo.add("m", source, **SPECS)
    names = [".DS_Store", "Thumbs.db", "desktop.ini", "._model.py", "model.py~", ".model.py.swp", "#model.py#"]
    for place in (folder, source):
        for name in names:
            (place / name).write_bytes(b"\0" + bytes(place))
        assert repo.add("m", source, **SPECS) == folder
    assert list(layout.files_in(folder)) == ["model.py"]
    assert [file.name for file in repo.add("copy", source, **SPECS).iterdir()] == ["model.py"]


def test_a_model_with_an_earlier_kit_gets_the_current_one_when_added_again(repo):
    first = zoo.add_python(repo, "m", "def infer(x): return x", zoo.X, zoo.Y)
    current = (first / "triton_kit.py").read_text()
    (first / "triton_kit.py").write_text("# an earlier kit")
    assert (repo.add("m", repo.path.parent / "m.py") / "triton_kit.py").read_text() == current


def test_huge_files_are_refused_unread(repo, tmp_path):
    registry = tmp_path / f"registry/n-1-{'a' * 32}/n/1"
    registry.mkdir(parents=True)
    huge, labelled = python_model(repo.path / "m", ""), python_model(repo.path / "labelled", LABELLED)
    for file in (huge / "config.pbtxt", labelled / "l.txt", registry / "description.json"):
        with file.open("wb") as sparse:
            sparse.truncate(6 * 2**30)
    for read in (
        lambda: repo["m"],
        lambda: repo["labelled"],
        lambda: repo.add("m", instances=2),
        lambda: repo.add("other", config=huge),
        lambda: wb.local(huge),
        lambda: wb.Config.read("/dev/zero"),
        lambda: wb.Config.parse(GOOD).replace(labels=labelled / "l.txt"),
        lambda: wb.Config.from_description(registry / "description.json"),
        lambda: wb.Config.from_registry(tmp_path, "n", 1),
    ):
        with pytest.raises(wb.WorkbenchError, match="too large"):
            read()
    assert messages(repo).count("too large") == 2
    with pytest.raises(wb.ExistsError):
        wb.Config.parse(GOOD).write(huge)


@pytest.mark.parametrize("raw", ["{}\r\nb\r\n\r\nd\r\n", "\ufeff{}\nb\n\nd", "{}\rb\r\rd\r", "{}\nb\n\nd\n\n \n\n"])
def test_label_files_are_read_and_stored_clean(repo, tmp_path, raw):
    first = "a\u2028\x0c\x85a"
    folder = python_model(tmp_path / "source", LABELLED)
    (folder / "l.txt").write_bytes(raw.format(first).encode())
    clean = f"{first}\nb\n\nd\n".encode()
    assert wb.Config.read(folder).labels == {"l.txt": [first, "b", "", "d"]}
    repo.add("given", folder / "1/model.py", **SPECS, labels=folder / "l.txt")
    assert (repo.path / "given/labels.txt").read_bytes() == clean
    shutil.copytree(folder, repo.path / "stored")
    repo.add("stored", folder / "1/model.py")
    assert (repo.path / "stored/l.txt").read_bytes() == clean
    assert found(repo) == []


def classifier(classes, output="y", **options):
    return wb.Config.from_specs(inputs=zoo.X, outputs={output: ("FP32", [classes])}, **options)


@pytest.mark.parametrize("output", ["y", "7"])
@pytest.mark.parametrize("key", [int, str, np.int64])
def test_labels_by_class_number_are_stored_in_the_order_of_the_numbers(key, output):
    id2label = {key(number): f"class {number}" for number in sorted(range(12), key=str)}
    for labels in (id2label, {output: id2label}):
        config = classifier(12, output, labels=labels)
        assert config.labels == {"labels.txt": [f"class {number}" for number in range(12)]}


def test_a_dict_whose_keys_name_outputs_is_by_output():
    two = wb.Config.from_specs(inputs=zoo.X, outputs={"0": ("FP32", [2]), "1": ("FP32", [2])})
    config = two.replace(labels={"0": ["a", "b"], "1": {1: "d", 0: "c"}})
    assert config.labels == {"labels_0.txt": ["a", "b"], "labels_1.txt": ["c", "d"]}
    with pytest.raises(wb.ConfigError, match="say which of"):
        two.replace(labels={0: "a", 1: "b"})
    with pytest.raises(wb.NotFoundError, match="no output '2'"):
        two.replace(labels={"2": ["a", "b"]})


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({0: "a", 2: "c", 3: "d"}, "'y' have no name for class 1. Number the classes from 0 to 2"),
        ({"1": "a", "2": "b", "3": "c"}, "no name for class 0"),
        ({0: "a", 1: "b"}, "no name for class 2"),
        ({-1: "none", 0: "a", 1: "b", 2: "c"}, "have the class -1"),
        ({0: "a", "0": "b", 1: "c", 2: "d"}, "a class twice"),
        ({"b": 1, "a": 0, "c": 2}, "from class number to name"),
        ({"y": {"b": 1, "a": 0, "c": 2}}, "from class number to name"),
        (pd.Series(["c", "a", "b"], [2, 0, 1]), "by place or by their index"),
        (pd.DataFrame({"name": ["a", "b", "c"]}), "got DataFrame"),
        ("id2label.json", "is JSON"),
    ],
)
def test_labels_that_could_name_the_wrong_class_are_refused(labels, message):
    with pytest.raises(wb.ConfigError, match=message):
        classifier(3, labels=labels)


def test_labels_given_as_a_list_are_clean():
    config = wb.Config.parse(GOOD)
    assert config.replace(labels=["\ufeffa\r", b"b", "c\r\n", " ", ""]).files()["labels.txt"] == b"a\nb\nc\n \n"
    for labels in (["a\rb"], {"a", "b"}, 4, "/dev/null"):
        with pytest.raises(wb.ConfigError):
            config.replace(labels=labels)


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"a\r\nb\r\nc\r\nd\r\n", "carriage returns"),
        (b"\xef\xbb\xbfa\nb\nc\nd\n", "byte-order mark"),
        (b"a\nb\nc\n\n", "3 label(s), but 'y' has 4 classes"),
        (b"name\na\nb\nc\nd\n", "5 label(s), but 'y' has 4 classes"),
        (b"a\nb \nc\nd\n", "Line 2 of 'l.txt' ends in a space"),
        (b"a\nb\nc\n\xe9\n", "line 4: the file is not UTF-8"),
    ],
)
def test_lint_reports_label_files(tmp_path, raw, message):
    (python_model(tmp_path / "m", LABELLED) / "l.txt").write_bytes(raw)
    ((severity, line, text),) = found(tmp_path / "m")
    assert (severity, line, message in text) == ("warning", 4, True)


def test_labels_in_a_subfolder_travel_with_the_config(repo, tmp_path):
    folder = python_model(tmp_path / "source", LABELLED.replace("l.txt", "names/l.txt"))
    (folder / "names").mkdir()
    (folder / "names/l.txt").write_text("a\nb\nc\nd\n")
    config = wb.Config.read(folder)
    config.write(tmp_path / "copy/config.pbtxt")
    repo.add("m", folder / "1/model.py", config=config)
    repo.add("m", config=wb.Config(config.proto, {"names/l.txt": list("wxyz")}), overwrite=True)
    assert (tmp_path / "copy/names/l.txt").read_text() == "a\nb\nc\nd\n"
    assert (repo.path / "m/names/l.txt").read_text() == "w\nx\ny\nz\n"


def test_urls_are_refused_and_home_is_expanded(repo, adder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WORKBENCH_CACHE", str(cache_dir()))
    monkeypatch.setenv("HOME", str(tmp_path))
    config = wb.Config.from_model(adder)
    (tmp_path / "l.txt").write_text("a\nb\nc\nd\n")
    (tmp_path / "description.json").write_text(json.dumps(DESCRIPTION))

    def command(*arguments):
        assert CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).exit_code == 0

    uses = [
        (config.write, "c.pbtxt"),
        (wb.Config.read, "c.pbtxt"),
        (wb.lint, "c.pbtxt"),
        (wb.Config.from_model, "add.onnx"),
        (wb.Config.from_description, "description.json"),
        (lambda path: config.replace(labels=path), "l.txt"),
        (lambda path: wb.Repository(path).add("m", adder), "other"),
        (lambda path: repo.add("a", path), "add.onnx"),
        (lambda path: repo.add("b", adder, files=[path]), "l.txt"),
        (lambda path: repo.add("c", adder, files={"x": path}), "l.txt"),
        (lambda path: repo.add("d", adder, config=path), "c.pbtxt"),
        (lambda path: command("lint", path), "c.pbtxt"),
        (lambda path: command("config", path), "add.onnx"),
        (lambda path: command("config", adder, "--out", path), "out.pbtxt"),
        (lambda path: command("init", path), "project"),
    ]
    before = tree(tmp_path)
    for use, name in [
        *uses,
        (lambda path: command("serve", path), ""),
        (lambda path: command("demo", "--out", path), ""),
    ]:
        with pytest.raises(wb.FileError, match="s3:// URL"):
            use(f"s3://bucket/{name}")
    assert tree(tmp_path) == before
    for use, name in uses:
        use(f"~/{name}")
    assert not Path("~").exists()
    assert all((tmp_path / name).exists() for _, name in uses)


TEXT = GOOD.replace("TYPE_FP32 dims: [4]", "TYPE_STRING dims: [2]")
TEXTS = "data_type: TYPE_STRING dims: [2]"
WARMUP = f'model_warmup {{ name: "w" batch_size: 1 inputs {{ key: "x" value {{ {TEXTS} input_data_file: "f" }} }} }}'
STATE = f"""sequence_batching {{ state {{ input_name: "i" output_name: "o" {TEXTS}
initial_state {{ name: "s" {TEXTS} data_file: "f" }} }} }}"""


@pytest.mark.parametrize(
    ("text", "name"),
    [(TEXT + WARMUP, "warmup/f"), (TEXT.replace("dynamic_batching {}", STATE), "initial_state/f")],
    ids=["warmup", "state"],
)
def test_text_data_needs_its_length_prefixes(repo, tmp_path, text, name):
    folder = python_model(tmp_path / "m", text)
    (folder / name).parent.mkdir()
    good = wb.encode_bytes(["some text", ""])
    for raw in (b"some plain text", b"", good[:-1], good + b"\n", wb.encode_bytes(["only one"])):
        (folder / name).write_bytes(raw)
        assert "error: " + repr(name) + " does not hold 2 text(s)" in messages(folder)
        with pytest.raises(wb.ConfigError, match="encode_bytes"):
            repo.add("m", folder / "1/model.py", config=folder)
    (folder / name).write_bytes(good)
    repo.add("m", folder / "1/model.py", config=folder)
    assert found(folder) == found(repo) == []


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    """A working folder with a module and a package, and a subfolder for a model's source with a module of its own."""
    folder = tmp_path / "notebook"
    sources = {"near.py": "", "pkg/__init__.py": "from . import sub", "pkg/sub.py": "import near", "src/twin.py": ""}
    for name, source in sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{source}\nraise SystemExit('this code was run')")
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    return folder


@pytest.mark.parametrize(
    ("source", "files", "missing"),
    [
        ("import near", [], "near.py"),
        ("from twin import thing", [], "twin.py"),
        ("from . import twin", [], "twin.py"),
        ("import pkg.sub", [], "pkg"),
        ("import pkg", ["pkg"], "near.py"),
        ("try:\n import near\nexcept ImportError:\n raise", [], "near.py"),
    ],
)
def test_an_import_that_is_not_shipped_is_refused(repo, notebook, source, files, missing):
    (file := notebook / "src/mine.py").write_text(source)
    with pytest.raises(wb.ConfigError, match=f"line .*{missing} is not among the model's files"):
        repo.add("m", file, files=files, **SPECS)
    folder = repo.add("m", file, files=["near.py", "pkg", "src/twin.py"], **SPECS)
    assert found(repo) == []
    (folder / missing).rename(notebook / "taken")
    assert f"imports {missing.removesuffix('.py')}" in messages(repo)


def test_an_import_inside_a_function_is_a_warning(repo, notebook):
    (file := notebook / "mine.py").write_text("def infer(x):\n    import near")
    with pytest.warns(wb.WorkbenchWarning, match="line 2, imports near"):
        repo.add("m", file, **SPECS)
    assert messages(repo).startswith("warning")


def test_optional_imports_and_installed_libraries_are_fine(repo, notebook):
    (notebook / "numpy").mkdir()
    (file := notebook / "mine.py").write_text(
        "import contextlib, json, numpy.linalg, triton_python_backend_utils\n"
        "try:\n    import near\nexcept ImportError:\n    near = None\n"
        "with contextlib.suppress(ImportError):\n    import pkg\n"
        "if __name__ == '__main__':\n    import near\n"
    )
    repo.add("m", file, **SPECS)
    assert found(repo) == []


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"precision_mode": "BF16", "trt_engine_cache_enable": "true"}, ""),
        ({"precision_mode": "FP8"}, "error: Unknown precision_mode 'FP8'"),
        ({"trt_engine_cache_enabled": "true"}, "Did you mean 'trt_engine_cache_enable'"),
    ],
)
def test_tensorrt_parameters(adder, parameters, message):
    accelerators = {"gpu_execution_accelerator": [{"name": "tensorrt", "parameters": parameters}]}
    said = messages(wb.Config.from_model(adder, optimization={"execution_accelerators": accelerators}))
    assert message in said if message else not said


def test_a_misspelt_option_gets_the_nearest_name(repo, adder, tmp_path):
    for call, meant in [
        (lambda: repo.add("m", adder, overwite=True), "overwrite"),
        (lambda: repo.add("m", adder, exampel=1), "example"),
        (lambda: repo.add("m", "m.py", inptus=zoo.X, outputs=zoo.Y), "inputs"),
        (lambda: repo.add("m", adder, file=[]), "files"),
        (lambda: wb.Config.from_model(wb.examples.path("lenet.pt"), exampel=1), "example"),
        (lambda: wb.Config.from_specs(inputs=zoo.X, outptus=zoo.Y), "outputs"),
        (lambda: wb.Config().replace(instnces=2), "instances"),
        (lambda: wb.Config.ensemble("e", [], wire={}), "wires"),
        (lambda: wb.Config.from_registry(tmp_path, "n", 1, overwite=True), "overwrite"),
        (lambda: wb.Config.from_registry("memory://registry", "n", 1, endpoint_ulr=""), "endpoint_url"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=f"Did you mean '{meant}'"):
            call()
