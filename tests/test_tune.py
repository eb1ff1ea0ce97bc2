import numpy as np
import pytest
import zoo
from conftest import after, eventually, interrupt
from onnx import TensorProto

import workbench as wb
from workbench._helpers.display import Progress
from workbench.client.management.manager import Manager
from workbench.measure import search, subjects
from workbench.measure.tuned import Setting

SMALL = {"max_batch_sizes": [2, 16], "queue_delays_ms": [0], "instances": [1], "p99_ms": 2000, "budget": 600}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A model with a fixed cost for each batch, inside an ensemble."""
    repo = wb.Repository(tmp_path_factory.mktemp("lab") / "models")
    zoo.add_python(repo, "sleep", zoo.SLEEP, *zoo.SECONDS, max_batch_size=2)
    repo.add("outer", config=wb.Config.ensemble("outer", [repo["sleep"]]))
    with wb.serve(repo, arguments=zoo.FAST) as server, wb.connect(server.grpc_url) as client:
        yield repo, client


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(search, "LONGEST_TURN", 0.1)


@pytest.fixture
def client(lab):
    """After each test, the server is as it was."""
    repo, client = lab
    yield client
    assert repo["sleep"].diff(client["sleep"]).empty
    assert client["outer"].infer(0)["slept"].item() == 0


def test_it_finds_and_confirms_a_better_config(lab, client, tmp_path):
    found = wb.tune(client["sleep"], [0.01], **SMALL)
    assert (found.best.max_batch_size, found.improved, found.met) == (16, True, True)
    assert found.comparison.ratio > 2
    assert found.table["stage"].tolist() == ["start", "search", "confirm", "confirm"]
    assert "gpu_watts" not in found.table
    assert "times the starting config" in repr(found)
    assert found.plot().get_ylabel() == "p99 latency (ms)"
    assert not wb.lint(found.best.write(tmp_path / "config.pbtxt"))
    assert "optimization" not in str(found.best)
    assert (found.best.name, found.best.version_policy) == ("sleep", lab[0]["sleep"].version_policy)


@pytest.mark.parametrize(("size", "in_place"), [(1, False), (4, False), (1, True)])
def test_rows_that_affect_each_other_are_not_joined(lab, client, tmp_path, monkeypatch, size, in_place):
    spec, name = (TensorProto.FLOAT, ["n", 2]), f"mixing{size}{in_place}"
    nodes = [("ReduceMax", ["x"], ["most"]), ("Div", ["x", "most"], ["y"])]
    file = zoo.onnx_file(tmp_path / "m.onnx", nodes, {"x": spec}, {"y": spec})
    repo = lab[0]
    config = wb.Config.from_model(file, max_batch_size=1).replace(max_batch_size=size, instances=1)
    repo.add(name, file, max_batch_size=1)
    config.write(repo.path / name, overwrite=True)
    model, served = client.load(name), []
    if in_place:
        monkeypatch.setattr(Manager, "server", None)
    use = subjects.InPlace.use
    monkeypatch.setattr(subjects.InPlace, "use", lambda self, new: served.extend(new.values()) or use(self, new))
    try:
        rows = np.random.default_rng(0).random((40, 2), "f4") + 0.1
        found = wb.tune(model, rows, **SMALL | {"max_batch_sizes": [16]}, allow_reload=in_place)
    finally:
        client.unload(name)
    assert (found.best.max_batch_size, found.improved) == (size, False)
    assert "Batching was left as it is, because output 'y' of a row changes" in repr(found)
    assert (bool(served), any(Setting.of(config).joins for config in served)) == (
        in_place,
        False,
    )  # other callers were never joined


def test_a_limit_that_nothing_meets(client):
    with pytest.warns(wb.WorkbenchWarning, match="no config"):
        found = wb.tune(client["sleep"], [0.01], **SMALL | {"p99_ms": 1, "max_batch_sizes": [2]})
    assert (found.met, found.best.max_batch_size) == (False, 2)


def test_an_interrupt_puts_the_config_back(client, monkeypatch):
    def once_changed():
        eventually(lambda: client["sleep"].config.max_batch_size == 16)
        interrupt()

    monkeypatch.setattr(Manager, "server", None)
    with after(0, once_changed):
        found = wb.tune(client["sleep"], [0.01], **SMALL, allow_reload=True)
    assert (found.interrupted, found.best.max_batch_size) == (True, 2)


def test_an_interrupt_removes_the_copy(client):
    def once_copied():
        eventually(lambda: len(list(client)) >= 3)
        interrupt()

    with after(0, once_copied):
        found = wb.tune(client["sleep"], [0.01], **SMALL)
    assert (found.interrupted, list(client)) == (True, ["outer", "sleep"])


def test_a_second_interrupt_keeps_the_trials_and_the_restore_goes_on(client, monkeypatch):
    notes, restore = [], subjects.InPlace._restore

    def interrupted_restore(self):
        eventually(lambda: notes[-1].startswith("interrupted; putting"))
        interrupt()
        eventually(lambda: notes[-1].startswith("still putting"))
        return restore(self)

    def first_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Manager, "server", None)
    monkeypatch.setattr(Progress, "update", lambda self, done, note, at_once: notes.append(note))
    monkeypatch.setattr(search.Search, "decide", first_interrupt)
    monkeypatch.setattr(subjects.InPlace, "_restore", interrupted_restore)
    found = wb.tune(client["sleep"], [0.01], **SMALL, allow_reload=True)
    assert (found.interrupted, found.table["max_batch_size"].tolist()) == (True, [2, 16])


def test_an_ensemble_is_tuned_in_place_on_request(client, monkeypatch):
    monkeypatch.setattr(Manager, "server", None)
    with pytest.raises(wb.InputError, match="allow_reload=True"):
        wb.tune(client["outer"], [0.01], **SMALL)
    found = wb.tune(client["outer"], [0.01], **SMALL, allow_reload=True)
    assert (found.best["sleep"].max_batch_size, found.best.changed) == (16, ["sleep"])


def test_the_steps_of_a_nested_ensemble_are_tuned_on_copies_and_written_back(tmp_path):
    """Its two steps are equally slow, so neither gains alone."""
    repo = wb.Repository(tmp_path / "models")
    for name, given, made in (("first", "x", "y"), ("second", "y", "z")):
        source = f"def infer({given}):\n    time.sleep(0.02)\n    return {given} + 1"
        zoo.add_python(repo, name, source, {given: ("FP32", [1])}, {made: ("FP32", [1])}, max_batch_size=1)
    repo.add("inner", config=wb.Config.ensemble("inner", [repo["second"]]))
    repo.add("both", config=wb.Config.ensemble("both", [repo["first"], repo["inner"]]))
    rows = np.arange(20, dtype="f4")[:, None]
    with wb.serve(repo, arguments=zoo.FAST) as server, wb.connect(server.grpc_url) as client:
        found = wb.tune(client["both"], rows, **SMALL | {"max_batch_sizes": [16]})
        assert list(client) == ["both", "first", "inner", "second"]
        assert client.statistics()["requests"].sum() == 0
        assert server.log.count("loading: first:") == 1
    assert (found.best.changed, found.met, found.comparison.ratio > 2) == (["first", "second"], True, True)
    assert found.table.loc[1, ["first.max_batch_size", "second.max_batch_size"]].tolist() == [16, 16]
    assert set(found.winner.run.server["steps"]) == {"first", "inner", "second"}
    assert "second  16" in repr(found)
    with pytest.raises(wb.ExistsError):
        found.best.write(repo.path)
    with pytest.raises(wb.ConfigError, match="no folder for its step"):
        found.best.write(tmp_path)
    assert len(found.best.write(repo.path / "both", overwrite=True)) == 2
    assert [repo[name].max_batch_size for name in ("first", "second", "both")] == [16, 16, 1]
    assert not [finding for finding in wb.lint(repo.path) if finding.severity == "error"]


def test_a_step_whose_rows_affect_each_other_is_not_joined(lab, client, tmp_path):
    repo, spec = lab[0], (TensorProto.FLOAT, ["n", 2])
    nodes = [("ReduceMax", ["x"], ["most"]), ("Div", ["x", "most"], ["y"])]
    repo.add(
        "mixer", zoo.onnx_file(tmp_path / "m.onnx", nodes, {"x": spec}, {"y": spec}), max_batch_size=1, instances=1
    )
    repo.add("mixed", config=wb.Config.ensemble("mixed", [repo["mixer"]]))
    try:
        rows = np.random.default_rng(0).random((40, 2), "f4") + 0.1
        found = wb.tune(client.load("mixed"), rows, **SMALL | {"max_batch_sizes": [16]})
    finally:
        client.unload("mixed")
        client.unload("mixer")
    assert (found.best.changed, found.best.write(repo.path)) == ([], [])
    assert found.left_out.startswith("in 'mixer', output 'y' of a row changes")


def test_an_error_puts_back_even_a_config_that_is_not_the_files(client, monkeypatch):
    monkeypatch.setattr(Manager, "server", None)
    client.load("sleep", client["sleep"].config.replace(max_batch_size=3))
    monkeypatch.setattr(search.Search, "decide", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        wb.tune(client["sleep"], [0.01], **SMALL | {"max_batch_sizes": [16]}, allow_reload=True)
    assert client["sleep"].config.max_batch_size == 3
    client.load("sleep")


def test_what_it_will_not_tune(client, lab, monkeypatch):
    with pytest.raises(wb.ModelError, match="every request fails"):
        wb.tune(client["sleep"], [-1], p99_ms=50)
    with wb.local(lab[0].path / "sleep") as local, pytest.raises(wb.InputError, match="Triton server"):
        wb.tune(local, p99_ms=50)
    monkeypatch.setattr(Manager, "server", None)
    with pytest.raises(wb.InputError, match="allow_reload=True"):
        wb.tune(client["sleep"], p99_ms=50)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"p99ms": 50}, "Did you mean 'p99_ms'"),
        ({"p99_ms": 50, "instance": [1]}, "Did you mean 'instances'"),
        ({"p99_ms": 50, "batchsize": 1}, "Did you mean 'batch_size'"),
        ({"p99_ms": 50, "instances": 2}, "instances is a list"),
        ({"p99_ms": 50, "queue_delays_ms": [-1]}, "each of queue_delays_ms"),
        ({"p99_ms": 50, "metrics_url": 8002}, "metrics_url="),
        ({}, "such as p99_ms=50"),
    ],
)
def test_wrong_options_are_named(client, options, message):
    with pytest.raises(wb.InputError, match=message):
        wb.tune(client["sleep"], [0.01], **options)
