"""What `Repository.add` and `remove` leave a real server answering."""

import shutil

import numpy as np
import onnx
import pytest
import zoo
from onnx import TensorProto
from test_repository import tree

import workbench as wb
from workbench.config.serving import served_versions

ZEROS = [0, 0, 0, 0]


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """A repository, and a client of a server that runs on it."""
    repo = wb.Repository(tmp_path_factory.mktemp("live") / "models")
    repo.path.mkdir()
    with wb.serve(repo, arguments=zoo.FAST) as server, wb.connect(server.http_url) as client:
        yield repo, client


@pytest.fixture
def adders(tmp_path):
    return [zoo.adder(tmp_path / f"add{amount}.onnx", amount) for amount in (1, 2, 3)]


def answer(model):
    return model.infer(ZEROS)["y"].flat[0]


def served(repo, name):
    return served_versions(repo[name].proto, repo.path / name)


def plus(repo, name, amount, **options):
    return zoo.add_python(repo, name, f"def infer(x): return x + {amount}", zoo.X, zoo.Y, **options)


def unloadable(path):
    """Its tensors are sound, but no runtime has its operator."""
    spec = (TensorProto.FLOAT, ("n", 4))
    return zoo.onnx_file(path, [("NoSuchOp", ["x"], ["y"])], {"x": spec}, {"y": spec})


def test_what_was_added_last_answers_on_a_running_server(live, adders):
    (repo, client), (a, b, _) = live, adders
    answers = []
    for file in (a, b, a):
        repo.add("aba", file, instances=1)
        answers.append(answer(client.load("aba")))
    assert answers == [1, 2, 1]
    assert [answer(client.model("aba", version)) for version in (1, 2, 3)] == [1, 2, 1]
    for file, amount in [(b, 2), (a, 1), (b, 2)]:
        repo.add("aba", file, instances=1)
        assert answer(client.load("aba")) == amount
    assert repo.versions("aba") == [1, 2, 3]


def test_what_was_added_last_answers_under_any_policy(repo, adders):
    a, b, _ = adders
    listed = wb.Config.from_model(a, versions=[1], instances=1)
    repo.add("stored", a, config=listed)
    repo.add("stored", b)
    for file in (a, b, a, b):
        repo.add("given", file, config=listed)
    for file in (b, a, b):
        repo.add("latest", file, versions="latest", instances=1)
    for amount in (2, 1, 2):
        plus(repo, "python", amount)
    assert [repo.versions(name) for name in ("stored", "given", "python")] == [[1, 2]] * 3
    assert not wb.lint(repo)
    with wb.serve(repo, arguments=zoo.FAST) as server, wb.connect(server.http_url) as client:
        assert {name: answer(client[name]) for name in repo} == dict.fromkeys(repo, 2)
        assert answer(client.model("stored", 1)) == 1


def test_cells_that_run_again_stop_adding_versions(repo, adders):
    for _ in range(4):
        for file in adders:
            folder = repo.add("m", file)
            assert served(repo, "m")[-1] == int(folder.name)
            assert (folder / "model.onnx").read_bytes() == file.read_bytes()
    assert repo.versions("m") == [1, 2, 3, 4, 5]
    assert served(repo, "m") == [1, 2, 3]
    before = tree(repo.path)
    repo.add("m", adders[-1])
    assert tree(repo.path) == before


def test_a_list_of_versions_in_the_call_decides(repo, adders):
    repo.add("m", adders[0])
    with pytest.warns(wb.WorkbenchWarning, match="this is version 2, but versions= makes version 1"):
        repo.add("m", adders[1], versions=[1], overwrite=True)
    assert repo.add("m", versions=[2], overwrite=True).name == "2"
    assert served(repo, "m") == [2]
    with pytest.raises(wb.ConfigError, match=r"selects none of its versions, \[1, 2\]"):
        repo.add("m", versions=[7], overwrite=True)


def test_a_change_of_files_labels_or_config_alone_is_served(live, tmp_path):
    repo, client = live
    source = "import helper\ndef infer(x): return x + helper.AMOUNTS"
    for amounts in ([1, 0, 0, 0], [2, 0, 0, 0], [1, 0, 0, 0]):
        (tmp_path / "helper.py").write_text(f"AMOUNTS = {amounts}")
        zoo.add_python(repo, "parts", source, zoo.X, zoo.Y, files=[tmp_path / "helper.py"], labels=list("abcd"))
        assert answer(client.load("parts")) == amounts[0]
    repo.add("parts", labels=list("wxyz"), overwrite=True)
    assert list(client.load("parts").infer(ZEROS, top_k=1).labels()["label"]) == ["w"]
    repo.add("parts", repo.path.parent / "parts.py", max_batch_size=3, overwrite=True)
    assert (client.load("parts").config.max_batch_size, answer(client["parts"])) == (3, 1)
    assert repo.versions("parts") == [1, 2]


def test_an_ensemble_follows_its_step_unless_it_names_a_version(live):
    repo, client = live
    plus(repo, "step", 1)
    repo.add("follows", config=wb.Config.ensemble("follows", [repo["step"]]))
    pinned = wb.Config.ensemble("pinned", [repo["step"]])
    pinned.proto.ensemble_scheduling.step[0].model_version = 1
    repo.add("pinned", config=pinned)
    for amount in (1, 2, 1):
        plus(repo, "step", amount)
        assert (answer(client.load("follows")), answer(client.load("pinned"))) == (amount, 1)
    with pytest.raises(wb.ConfigError, match=r"version 1 is a step of the ensemble\(s\) \['pinned'\]"):
        repo.remove("step", 1)
    with pytest.raises(wb.ConfigError, match=r"\['follows', 'pinned'\]"):
        repo.remove("step")


def test_a_step_with_other_tensors_names_the_ensemble_that_it_breaks(repo):
    plus(repo, "step", 1)
    repo.add("whole", config=wb.Config.ensemble("whole", [repo["step"]]))
    with pytest.warns(wb.WorkbenchWarning, match="ensemble 'whole' will not load"):
        zoo.add_python(repo, "step", "def infer(x): return x", zoo.X, {"z": ("FP32", [4])}, overwrite=True)


def test_a_mended_python_model_serves(live):
    repo, client = live
    failing_setup = "class TritonPythonModel(kit.Model):\n    def setup(self): 1 / 0"
    for source in ("infer = nmae", "import nmupy\ndef infer(x): return x", failing_setup):
        zoo.add_python(repo, "typo", source, zoo.X, zoo.Y)
    with pytest.raises(wb.ModelError, match="ZeroDivisionError"):
        client.load("typo")
    plus(repo, "typo", 5)
    assert answer(client.load("typo")) == 5


def test_a_stored_policy_of_all_does_not_block_a_mended_python_model(live):
    repo, client = live
    zoo.add_python(repo, "every", "infer = nmae", zoo.X, zoo.Y, versions="all")
    file = repo.path / "every/config.pbtxt"
    file.write_text("# mine\n" + file.read_text())
    with pytest.warns(wb.WorkbenchWarning, match="version 1 is not served"):
        plus(repo, "every", 5)
    assert answer(client.load("every")) == 5
    assert file.read_text().startswith("# mine\n")


def test_python_versions_are_all_served_on_request(repo):
    for amount in (1, 2):
        plus(repo, "m", amount, versions="all")
    assert served(repo, "m") == [1, 2]


def test_only_the_broken_versions_of_a_model_file_are_left_out(live, adders, tmp_path):
    repo, client = live
    config = wb.Config.from_model(adders[0], instances=1)
    repo.add("file", adders[0], config=config)
    repo.add("file", unloadable(tmp_path / "bad.onnx"), config=config)
    with pytest.warns(wb.WorkbenchWarning, match="version 2 is not served.*NoSuchOp"):
        repo.add("file", adders[2], config=config)
    assert (answer(client.load("file")), answer(client.model("file", 1))) == (3, 1)
    repo.add("file", adders[1], config=config)
    assert served(repo, "file") == [1, 3, 4]


def test_a_version_that_is_cut_short_or_fails_its_warmup_is_left_out(repo, adders, tmp_path):
    spec = (TensorProto.FLOAT, ("n", 4))
    nodes = [("Gather", ["x", "columns"], ["y"], {"axis": 1})]
    fails = zoo.onnx_file(tmp_path / "fails.onnx", nodes, {"x": spec}, {"y": spec}, {"columns": np.full(4, 9)})
    config = wb.Config.from_model(adders[0], warmup=True)
    repo.add("m", adders[0], config=config)
    repo.add("m", fails, config=config)
    (repo.path / "m/1/model.onnx").write_bytes(onnx.load(adders[0]).SerializeToString()[:30])
    with pytest.warns(wb.WorkbenchWarning, match="is not served"):
        repo.add("m", adders[1], config=config)
    assert served(repo, "m") == [3]


def test_removing_a_version_leaves_a_model_that_serves(live, adders):
    repo, client = live
    for file in adders:
        repo.add("fewer", file, instances=1)
    repo.add("fewer", versions=[1, 3], overwrite=True)
    assert answer(client.load("fewer")) == 3
    repo.remove("fewer", 3)
    assert list(repo["fewer"].version_policy.specific.versions) == [1]
    assert answer(client.load("fewer")) == 1
    repo.remove("fewer", version=1)
    assert (repo.versions("fewer"), answer(client.load("fewer"))) == ([2], 2)
    with pytest.raises(wb.ConfigError, match=r"no other version.*remove\('fewer'\)"):
        repo.remove("fewer", 2)
    repo.remove("fewer")
    assert not [path for path in repo.path.iterdir() if path.name.startswith((".", "fewer"))]


def test_removing_does_not_fall_back_on_a_broken_version(repo, adders, tmp_path):
    config = wb.Config.from_model(adders[0], versions="latest")
    for file in (adders[0], unloadable(tmp_path / "bad.onnx"), adders[1]):
        repo.add("m", file, config=config)
    repo.remove("m", 3)
    assert served(repo, "m") == [1]


def test_removing_never_leaves_the_repository(repo, adders, tmp_path):
    other = wb.Repository(tmp_path / "other")
    for file in adders:
        other.add("m", file)
        repo.add("m", file)
    (repo.path / "linked").symlink_to(other.path / "m")
    shutil.rmtree(repo.path / "m/1")
    (repo.path / "m/1").symlink_to(other.path / "m/1")
    (repo.path / "m/2/weights").symlink_to(other.path / "m/2")
    (repo.path / "notes").mkdir()
    (repo.path / "notes/todo.txt").touch()
    before = tree(tmp_path)
    for arguments, error in [
        (["../other/m"], wb.NotFoundError),
        ([str(other.path / "m")], wb.NotFoundError),
        ([".."], wb.NotFoundError),
        ([""], wb.NotFoundError),
        (["m/2"], wb.NotFoundError),
        (["m", 0], wb.NotFoundError),
        (["m", "../../other"], wb.InputError),
        (["m", True], wb.InputError),
        (["linked", 1], wb.ConfigError),
        (["notes"], wb.ConfigError),
    ]:
        with pytest.raises(error):
            repo.remove(*arguments)
    assert tree(tmp_path) == before
    before = tree(other.path)
    repo.remove("m", 1)
    repo.remove("m")
    repo.remove("linked")
    assert (list(repo), tree(other.path)) == (["notes"], before)
