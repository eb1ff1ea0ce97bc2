"""Pushing a repository to a store that a server polls."""

import itertools
import shutil

import fsspec
import pytest
import zoo
from conftest import eventually
from test_config import s3  # noqa: F401

import workbench as wb
from workbench.config import serving
from workbench.server.push import stores


def tree(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def add(repo, amount, name="m", **options):
    """y = x + amount, with a second file that belongs to it."""
    (repo.path.parent / "notes.txt").write_text(str(amount))
    file = zoo.adder(repo.path.parent / "model.onnx", amount)
    return repo.add(name, file, files=[repo.path.parent / "notes.txt"], max_batch_size=8, **options)


def add_parts(repo, amount):
    """An ensemble as an import stores it. Its steps cancel out only if they are of one version."""
    for name, sign in (("whole_a", 1), ("whole_b", -1)):
        add(repo, sign * amount, name, parameters={"part_of": "whole"}, versions="latest", instances=1)
    steps = [("whole_a", "x", "middle"), ("whole_b", "middle", "y")]
    wires = [
        {"model_name": name, "model_version": -1, "input_map": {"x": source}, "output_map": {"y": target}}
        for name, source, target in steps
    ]
    fields = {key: repo["whole_a"].to_dict()[key] for key in ("input", "output", "max_batch_size")}
    config = wb.Config.from_dict(fields | {"platform": "ensemble", "ensemble_scheduling": {"step": wires}})
    repo.add("whole", config=config)


class Bucket:
    """An object store in memory, whose connection can be cut after any write."""

    def __init__(self, name, monkeypatch):
        self.url = f"memory://{name}"
        self.system = fsspec.filesystem("memory")
        self.writes_left = None
        put = stores.Remote.put

        def counted(store, *arguments):
            if self.writes_left == 0:
                raise ConnectionError("cut")
            put(store, *arguments)
            if self.writes_left:
                self.writes_left -= 1

        monkeypatch.setattr(stores.Remote, "put", counted)
        monkeypatch.setattr(stores.Remote, "let_the_clock_tick", lambda store: None)

    def tree(self):
        return {path.split("/", 2)[2]: self.system.cat_file(path) for path in self.system.find(self.url)}

    def loaded(self, name):
        """The config that Triton would take, and the versions that it would load."""
        found = self.tree()
        present = sorted({int(path.split("/")[1]) for path in found if path.count("/") > 1 and f"{name}/" in path})
        config = wb.Config.parse(found.get(f"{name}/config.pbtxt", b"").decode()).proto
        return config, serving.selected(config.version_policy, present)

    def cut_pushes(self, repo):
        """Pushes that get one write further each time, until one is whole."""
        for allowed in itertools.count(1):
            start = self.tree()
            self.writes_left = allowed
            try:
                repo.push(self.url)
            except wb.FileError:
                yield
                self.writes_left = None
                repo.push(self.url)
                resumed = self.tree()
                self.system.rm(self.url, recursive=True)
                self.system.pipe({f"{self.url}/{path}": content for path, content in start.items()})
            else:
                self.writes_left = None
                assert self.tree() == resumed
                yield
                return


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    made = Bucket(tmp_path.name, monkeypatch)
    yield made
    if made.system.exists(made.url):
        made.system.rm(made.url, recursive=True)


def test_after_any_write_a_server_would_load_only_whole_versions(repo, bucket):
    for number in (1, 2):
        add(repo, number)
        seen = []
        for _ in bucket.cut_pushes(repo):
            versions = bucket.loaded("m")[1]
            for version in versions:
                assert {f"m/{version}/model.onnx", f"m/{version}/notes.txt"} <= bucket.tree().keys()
            seen.append(max(versions, default=0))
        assert seen == [number - 1] * 3 + [number]
        assert bucket.tree() == tree(repo.path)


def test_after_any_write_an_imported_ensemble_has_its_steps_in_one_version(repo, bucket):
    add_parts(repo, 1)
    repo.push(bucket.url)
    for number in (2, 3):
        add_parts(repo, number)
        for _ in bucket.cut_pushes(repo):
            steps = bucket.loaded("whole")[0].ensemble_scheduling.step
            assert steps[0].model_version == steps[1].model_version > 0
            for step in steps:  # a server may not have seen the ensemble's change yet
                assert {step.model_version, number - 1} <= set(bucket.loaded(step.model_name)[1])
        assert [step.model_version for step in steps] == [number, number]
        assert bucket.loaded("whole_a")[1] == [number - 1, number]
        assert repo.push(bucket.url).sent == []


@pytest.mark.parametrize("kind", ["folder", "bucket"])
def test_what_differs_in_the_store_is_never_replaced_unasked(repo, tmp_path, bucket, kind):
    url = tmp_path / "store" if kind == "folder" else bucket.url
    stored = (lambda: tree(url)) if kind == "folder" else bucket.tree

    def refused(reason, **options):
        before = stored()
        with pytest.raises(wb.ExistsError, match=reason):
            repo.push(url, **options)
        assert stored() == before

    add(repo, 1)
    add(repo, 2)
    repo.push(url)
    add(repo, 2, instances=3, overwrite=True)
    refused("m/config.pbtxt has other content")
    assert repo.push(url, overwrite=True).replaced == ["m/config.pbtxt"]
    assert stored() == tree(repo.path)

    repo.remove("m", version=2)
    refused("would go back to version 1")
    assert repo.push(url, overwrite=True).versions == {"m": [1]}
    assert "m/2/model.onnx" in stored() and b"specific" in stored()["m/config.pbtxt"]
    assert repo.push(url).sent == []

    (repo.path / "m/1/notes.txt").write_text("9")
    refused("m/1/notes.txt has other content")
    zoo.adder(repo.path / "m/1/model.onnx", 9)
    refused("rename .* to 3", overwrite=True)


def test_s3_gets_only_what_has_changed_and_no_key_is_shown(repo, s3, monkeypatch):  # noqa: F811
    root, storage = s3
    url, system = f"{root}/models", fsspec.filesystem("s3", use_listings_cache=False, **storage)
    add(repo, 1)
    repo.add("chain", config=wb.Config.ensemble("chain", [repo["m"]]))
    (repo.path / "chain/1/.gitkeep").unlink()
    repo.push(url, **storage)
    add(repo, 2)
    assert repo.push(url, **storage).sent == ["m/2/notes.txt", "m/2/model.onnx", "m/config.pbtxt"]
    stored = {path.split("/", 2)[2]: system.cat_file(path) for path in system.find(url)}
    assert stored == tree(repo.path) | {"chain/1/.gitkeep": b""}
    config, model = (system.modified(f"{url}/m/{name}") for name in ("config.pbtxt", "2/model.onnx"))
    assert config.replace(microsecond=0) > model  # Triton sees whole seconds, and only a later one as a change
    assert repr(repo.push(url, **storage)).startswith(f"{url} is up to date")

    system.pipe_file(f"{url}/m/2/notes.txt", b"7")
    with pytest.raises(wb.ExistsError, match=r"m/2/notes\.txt"):
        repo.push(url, **storage)
    for place, options in ((url, {"secret": "hunter22"}), ("s3://me:hunter22@submarine", {}), ("s3://none/x", {})):
        with pytest.raises(wb.WorkbenchError) as caught:
            repo.push(place, **storage | options)
        assert "hunter22" not in str(caught.value)
    with pytest.raises(wb.InputError, match="Did you mean 'endpoint_url'"):
        repo.push(url, endpoint_ur="x")


def test_a_polling_triton_goes_from_one_whole_ensemble_to_the_next(repo, tmp_path):
    store = tmp_path / "store"
    store.mkdir()
    polling = ["--model-control-mode=poll", "--repository-poll-secs=1", *zoo.FAST]
    with wb.serve(store, models=[], arguments=polling) as server, wb.connect(server.http_url) as client:
        add_parts(repo, 1)
        repo.push(store)
        eventually(lambda: client.ready("whole"), 90)
        add_parts(repo, 100)
        repo.push(store)

        def has_moved():
            assert client["whole"].infer([0, 1, 2, 3])["y"].tolist() == [[0, 1, 2, 3]]
            client["whole"].refresh()
            return client["whole"].config.ensemble_scheduling.step[0].model_version == 2

        eventually(has_moved, 90)
        assert has_moved() and client["whole_a"].infer([0, 0, 0, 0])["y"].tolist() == [[100] * 4]
    assert sorted(path.name for path in store.iterdir()) == list(repo)


def test_an_ensemble_of_ones_own_that_could_mix_versions_is_warned_of(repo, tmp_path):
    add_parts(repo, 1)
    shutil.move(repo.path / "whole", repo.path / "own")
    repo["own"].write(repo.path / "own/config.pbtxt", overwrite=True)
    repo.push(tmp_path / "store")
    for name in ("whole_a", "whole_b"):
        add(repo, 5, name)
    with pytest.warns(wb.WorkbenchWarning, match="'own' called the latest"):
        repo.push(tmp_path / "store")
