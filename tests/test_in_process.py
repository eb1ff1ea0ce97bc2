"""A repository with no server, and `inspect` on every kind of client."""

import pickle
import shutil

import numpy as np
import pytest
import zoo

import workbench as wb

X = np.arange(12, dtype=np.float32).reshape(3, 4)
ONE = ("INT32", [1])


@pytest.fixture(scope="module")
def ensembles(tmp_path_factory, repository):
    """Ensembles of each kind that Triton treats in its own way."""
    repo = wb.Repository(tmp_path_factory.mktemp("ensembles") / "models")
    for name in ("add", "double", "count", "about", "chain"):
        shutil.copytree(repository.path / name, repo.path / name)
    zoo.add_python(
        repo, "scale", "def infer(x, by=1): return x * by", zoo.X | {"by": ("FP32", [1], {"optional": True})}, zoo.Y
    )
    zoo.add_python(repo, "flat", "def infer(x): return x[::-1]", zoo.X, zoo.Y, max_batch_size=0)
    zoo.add_python(repo, "square", "def infer(i): return i * i", {"i": ONE}, {"square": ONE}, max_batch_size=0)

    def add(name, steps, edit=None, **options):
        config = wb.Config.ensemble(name, [repo[step] for step in steps], **options)
        if edit:
            edit(config.proto)
        repo.add(name, config=config)

    def pin_and_reverse(proto):
        proto.ensemble_scheduling.step[0].model_version = 1
        proto.ensemble_scheduling.step.reverse()

    add("pinned", ["add", "double"], pin_and_reverse, wires={"double.x": "y"})
    add("nested", ["chain", "scale"], wires={"scale.x": "double_y"})
    add("fork", ["add", "double"])
    add("squares", ["count", "square"])
    add("told", ["double", "about"], wires={"about.x": "y"})
    steps = [
        {"model_name": "double", "model_version": -1, "input_map": {"x": "x"}, "output_map": {"y": "twice"}},
        {"model_name": "flat", "model_version": -1, "input_map": {"x": "twice"}, "output_map": {"y": "y"}},
    ]
    mixed = wb.Config().replace(platform="ensemble", max_batch_size=1, inputs=zoo.X, outputs=zoo.Y)
    repo.add("mixed", config=mixed.replace(ensemble_scheduling={"step": steps}))
    return repo


@pytest.fixture(scope="module")
def triton(ensembles):
    with wb.serve(ensembles, arguments=zoo.FAST) as server, wb.connect(server.grpc_url) as client:
        yield client


@pytest.fixture(scope="module")
def here(ensembles):
    with wb.connect(ensembles) as client:
        yield client


def plain(result):
    return {name: (array.dtype, array.tolist()) for name, array in result.items()}


@pytest.mark.parametrize(
    ("name", "inputs", "options"),
    [
        ("chain", {"x": X[:2]}, {}),
        ("pinned", {"x": X[:2]}, {}),
        ("nested", {"x": X[:2]}, {}),
        ("nested", {"x": X[:2], "by": [3, 5]}, {}),
        ("mixed", {"x": X[0]}, {}),
        ("told", {"x": X[0]}, {"request_id": "abc", "parameters": {"mood": "calm"}}),
    ],
)
def test_an_ensemble_gives_tritons_answers_and_its_steps_can_be_seen(triton, here, ensembles, name, inputs, options):
    expected = plain(triton[name].infer(inputs, **options))
    assert plain(here[name].infer(inputs, **options)) == expected
    with wb.local(ensembles.path / name) as alone:
        seen = [plain(model.inspect(inputs, **options)) for model in (triton[name], here[name], alone)]
    assert seen[0] == seen[1] == seen[2]
    assert {key: np.ravel(seen[0][key][1]).tolist() for key in expected} == {
        key: np.ravel(values).tolist() for key, (_, values) in expected.items()
    }


def test_inspect_names_each_tensor_and_keeps_those_before_a_failure(triton):
    config = triton["chain"].config
    seen = triton["chain"].inspect(X[0])
    assert {name: array[0].tolist() for name, array in seen.items()} == {
        "x": [0, 1, 2, 3],
        "y": [2, 3, 4, 5],
        "double_y": [4, 6, 8, 10],
    }
    assert list(triton["chain"].inspect(X[0])) == ["x", "y", "double_y"]
    with pytest.raises(wb.ModelError, match=r"model 'chain': step 'double'.*unlucky") as error:
        triton["chain"].inspect(X[2])
    assert error.value.partial["y"].tolist() == [[10, 11, 12, 13]]
    assert triton["chain"].config == config
    with pytest.raises(wb.InputError, match="not an ensemble"):
        triton["double"].inspect(X)


def test_a_step_that_leads_to_no_wanted_output_is_not_run(triton, here):
    for client in (triton, here):
        assert client["fork"].infer([13] * 4, outputs="y")["y"].tolist() == [[15] * 4]


def test_lint_warns_of_a_step_that_would_reorder_a_stream(ensembles, tmp_path):
    repo = wb.Repository(shutil.copytree(ensembles, tmp_path / "models"))
    assert "pass each other" not in repr(wb.lint(repo))
    repo.add("square", instances=2, overwrite=True)
    assert "'square' follows a stream" in repr(wb.lint(repo))


def test_a_decoupled_step_makes_a_stream(triton, here):
    for client in (triton, here):
        assert [reply["square"].item() for reply in client["squares"].stream(4)] == [0, 1, 4, 9]
        with pytest.raises(wb.InputError, match="decoupled"):
            client["squares"].infer(4)


def test_map_finds_the_row_at_fault_and_a_pickled_model_runs(here):
    with pytest.raises(wb.ModelError, match="unlucky") as error:
        here["chain"].map(X)
    assert error.value.row == 2
    for copy in (pickle.loads(pickle.dumps(here["chain"])), pickle.loads(pickle.dumps(here))["chain"]):
        assert copy.map(np.ones((50, 4)))["double_y"].tolist() == [[6] * 4] * 50


def test_the_text_example_equals_tritons(examples):
    texts = wb.examples.sentences()[0]
    with wb.connect(wb.Repository(wb.examples.repository())) as client:
        np.testing.assert_allclose(
            client["embed"].map(texts)["embedding"], examples["embed"].map(texts)["embedding"], atol=1e-5
        )


def test_it_does_not_pretend_to_be_a_server(here, ensembles):
    assert "no batcher" in repr(here)
    assert "dynamic batching" not in repr(here["double"])
    assert list(here) == list(ensembles)
    assert here.model("add", version=1).infer(X)["y"].tolist() == (X + 1).tolist()
    run = wb.bench(here["chain"], X[:2], requests=20)
    assert (run.errors, run.server) == (0, {})
    for call in (here.statistics, lambda: wb.tune(here["double"], p99_ms=9), lambda: here.tritonclient):
        with pytest.raises(wb.InputError, match="server"):
            call()
    with pytest.raises(wb.InputError, match="only option"):
        wb.connect(ensembles, token="secret")


def test_loading_reaches_the_ensembles_and_a_failed_load_changes_nothing(repo, tmp_path):
    repo.add("add", zoo.adder(tmp_path / "add.onnx", 1))
    repo.add("outer", config=wb.Config.ensemble("outer", [repo["add"]]))
    with wb.connect(repo) as client:
        outer = client["outer"]
        repo.add("add", zoo.adder(tmp_path / "add.onnx", 10))
        assert outer.infer(X)["y"][0, 0] == 1
        client.load("add")
        assert outer.infer(X)["y"][0, 0] == 10
        with pytest.raises(wb.ConfigError, match="batch size is 32"):
            client.load("add", repo["add"].replace(max_batch_size=2))
        assert outer.infer(X)["y"][0, 0] == client.load("add").infer(X)["y"][0, 0] == 10

        other = wb.Repository(shutil.copytree(repo, tmp_path / "other"))
        with pytest.raises(wb.ExistsError, match="steps=False"):
            client.upload(other.path / "outer")
        shared = client.upload(other.path / "outer", "shared", steps=False)
        apart = client.upload(other.path / "outer", "apart")
        client.unload("add")
        assert list(client) == ["apart", "apart.add"]
        with pytest.raises(wb.NotFoundError, match=r"client\.load"):
            outer.infer(X)
        repo.add("add", zoo.adder(tmp_path / "add.onnx", 100))
        client.load("add")
        assert [model.infer(X)["y"][0, 0] for model in (outer, shared, apart)] == [100, 100, 10]


def test_a_reload_during_a_map_mixes_no_rows(repo):
    def add(amount):
        source = f"import builtins\ndef infer(x):\n    builtins.on_call()\n    return x + {amount}"
        zoo.add_python(repo, "add", source, zoo.X, zoo.Y, max_batch_size=1, overwrite=True)

    def reload_once():
        if not reloads:
            reloads.append(client.load("add"))

    reloads = []
    add(0)
    repo.add("outer", config=wb.Config.ensemble("outer", [repo["add"]]))
    with wb.connect(repo) as client, pytest.MonkeyPatch.context() as patch:
        patch.setattr("builtins.on_call", reload_once, raising=False)
        add(1000)
        with pytest.raises(wb.WorkbenchError, match="reloaded") as error:
            client["outer"].map(np.zeros((50, 4)))
    assert not any(array.any() for array in error.value.partial.values())


def test_what_cannot_run_here_is_named_and_the_rest_loads(repository, repo):
    for name in ("add", "total", "liar"):
        shutil.copytree(repository.path / name, repo.path / name)
    shutil.copytree(repository.path / "chain", repo.path / "chain")
    with pytest.warns(wb.WorkbenchWarning) as caught, wb.connect(repo) as client:
        assert list(client) == ["add"]
        with pytest.raises(wb.NotFoundError, match="only Triton has sequences"):
            client["total"]
    chain, liar, _ = sorted(str(warning.message) for warning in caught)
    assert "step 'double'" in chain
    assert "Triton's own API" in liar
