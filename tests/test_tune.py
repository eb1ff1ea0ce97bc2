import numpy as np
import pytest
import zoo
from conftest import after, eventually, interrupt
from onnx import TensorProto

import workbench as wb
from workbench.client.management.manager import Manager
from workbench.measure import search, trial
from workbench.measure.tuned import Setting

SMALL = {"max_batch_sizes": [2, 16], "queue_delays_ms": [0], "instances": [1], "p99_ms": 400}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A model with a fixed cost for each batch, inside an ensemble."""
    repo = wb.Repository(tmp_path_factory.mktemp("lab") / "models")
    zoo.add_python(repo, "sleep", zoo.SLEEP, *zoo.SECONDS, max_batch_size=2)
    repo.add("outer", config=wb.Config.ensemble("outer", [repo["sleep"]]))
    with wb.serve(repo, arguments=zoo.FAST) as server, wb.connect(server.grpc_url) as client:
        yield repo, client


@pytest.fixture
def client(lab):
    """After each test, the server is as it was."""
    repo, client = lab
    yield client
    assert repo["sleep"].diff(client["sleep"]).empty
    assert client["outer"].infer(0)["slept"].item() == 0


def test_it_finds_and_confirms_a_better_config(lab, client, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "FINAL", 0.7)
    found = wb.tune(client["sleep"], [0.01], **SMALL)
    assert (found.best.max_batch_size, found.improved, found.met) == (16, True, True)
    assert found.comparison.ratio > 2
    assert found.table["stage"].tolist() == ["start", "search", "final", "confirm", "confirm"]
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
    monkeypatch.setattr(search, "PROBE", 0.02)
    monkeypatch.setattr(search, "FINAL", 0.02)
    if in_place:
        monkeypatch.setattr(Manager, "server", None)
    use = trial.Subject.use
    monkeypatch.setattr(trial.Subject, "use", lambda self, config: served.append(config) or use(self, config))
    try:
        rows = np.random.default_rng(0).random((40, 2), "f4") + 0.1
        found = wb.tune(model, rows, **SMALL | {"max_batch_sizes": [16]}, allow_reload=in_place)
    finally:
        client.unload(name)
    assert (found.best.max_batch_size, found.improved) == (size, False)
    assert "Batching was left as it is, because output 'y' of a row changes" in repr(found)
    assert any(Setting.of(config).joins for config in served) != in_place  # other callers were never joined


def test_a_limit_that_nothing_meets(client, monkeypatch):
    monkeypatch.setattr(search, "FINAL", 0.1)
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
        eventually(lambda: len(list(client)) == 3)
        interrupt()

    with after(0, once_copied):
        found = wb.tune(client["sleep"], [0.01], **SMALL)
    assert (found.interrupted, list(client)) == (True, ["outer", "sleep"])


def test_an_error_puts_back_even_a_config_that_is_not_the_files(client, monkeypatch):
    monkeypatch.setattr(Manager, "server", None)
    monkeypatch.setattr(search, "PROBE", 0.05)
    client.load("sleep", client["sleep"].config.replace(max_batch_size=3))
    monkeypatch.setattr(search.Search, "decide", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        wb.tune(client["sleep"], [0.01], **SMALL | {"max_batch_sizes": [16]}, allow_reload=True)
    assert client["sleep"].config.max_batch_size == 3
    client.load("sleep")


def test_what_it_will_not_tune(client, lab, monkeypatch):
    with pytest.raises(wb.InputError, match="one of its steps"):
        wb.tune(client["outer"], p99_ms=50)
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
        ({}, "such as p99_ms=50"),
    ],
)
def test_wrong_options_are_named(client, options, message):
    with pytest.raises(wb.InputError, match=message):
        wb.tune(client["sleep"], [0.01], **options)
