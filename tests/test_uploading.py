"""Uploading an ensemble with its steps."""

import shutil

import pytest
import zoo

import workbench as wb
from workbench.client.management.manager import Manager

ROW = [1, 2, 3, 4]


def add_scaler(repo, name, factor, **options):
    code = f"def infer(x): return x * {factor}"
    zoo.add_python(repo, name, code, zoo.X, zoo.Y, max_batch_size=2, **options)


def add_chain(repo, name, *steps):
    """An ensemble in which each step feeds the next. A step is a name, or a name and a version."""
    tensors = ["x", *(f"between_{place}" for place in range(1, len(steps))), "y"]
    scheduled = []
    for place, step in enumerate(steps):
        model, version = (step, -1) if isinstance(step, str) else step
        maps = {"input_map": {"x": tensors[place]}, "output_map": {"y": tensors[place + 1]}}
        scheduled.append({"model_name": model, "model_version": version} | maps)
    tensor = {"data_type": "TYPE_FP32", "dims": [4]}
    config = {
        "name": name,
        "platform": "ensemble",
        "max_batch_size": 2,
        "input": [{"name": "x"} | tensor],
        "output": [{"name": "y"} | tensor],
        "ensemble_scheduling": {"step": scheduled},
    }
    (repo.path / name / "1").mkdir(parents=True, exist_ok=True)
    wb.Config.from_dict(config).write(repo.path / name, overwrite=True)
    return repo.path / name


def set_factor(repo, name, old, new, version=1):
    for file in (repo.path / name / str(version)).glob("*.py"):
        file.write_text(file.read_text().replace(f"return x * {old}", f"return x * {new}"))


def factor(model):
    return model.infer(ROW)["y"].sum() / sum(ROW)


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    repo = wb.Repository(tmp_path_factory.mktemp("host") / "models")
    add_scaler(repo, "theirs", 7)
    add_scaler(repo, "shelved", 11)
    add_chain(repo, "service", "theirs")
    with wb.serve(repo, models=["theirs", "service"], arguments=zoo.FAST) as server:
        yield server


@pytest.fixture
def remote(host, monkeypatch):
    """A client to which the server is someone else's. Each test leaves the server as it found it."""
    monkeypatch.setattr(Manager, "server", None)
    with wb.connect(host.http_url) as client:
        yield client
        assert list(client) == ["service", "theirs"]
        assert factor(client["service"]) == 7


def test_nested_and_pinned_steps_come_along_and_leave_with_the_ensemble(remote, repo):
    add_scaler(repo, "scale", 2)
    shutil.copytree(repo.path / "scale/1", repo.path / "scale/2")
    set_factor(repo, "scale", 2, 3, version=2)
    repo["scale"].replace(versions=[1, 2]).write(repo.path / "scale", overwrite=True)
    add_chain(repo, "inner", ("scale", 1), "theirs")
    assert factor(remote.upload(add_chain(repo, "outer", "inner", "scale"))) == 2 * 7 * 3
    assert factor(remote.load("outer")) == 2 * 7 * 3
    with pytest.raises(wb.InputError, match=r"'theirs' are out of reach.*tune one by its name"):
        wb.tune(remote["outer"], p99_ms=50)
    quick = {"max_batch_sizes": [4], "instances": [1], "queue_delays_ms": [0]}
    wb.tune(remote["scale"], [ROW], p99_ms=5000, **quick)
    remote.load("scale", remote["scale"].config.replace(max_batch_size=4))
    assert factor(remote["outer"]) == 2 * 7 * 3
    remote.unload("outer")


def test_a_renamed_copy_has_steps_of_its_own(host, repo):
    add_scaler(repo, "theirs", 2)
    folder = add_chain(repo, "service", "theirs")
    with wb.connect(host.grpc_url) as client:
        client.upload(folder, "first")
        set_factor(repo, "theirs", 2, 3)
        client.upload(folder, "second")
        assert [factor(client[name]) for name in ("first", "second", "service", "first.theirs")] == [2, 3, 7, 2]
        assert factor(client.upload(folder, "first")) == 3
        client.unload("first")
        client.unload("second")
        assert list(client) == ["service", "theirs"]


@pytest.mark.parametrize(("step", "served"), [("theirs", 7), ("shelved", 11)])
def test_a_step_of_the_server_is_replaced_only_on_request(remote, repo, step, served):
    add_scaler(repo, step, 2)
    folder = add_chain(repo, "mine", step)
    with pytest.raises(wb.ExistsError, match=rf"\['{step}'\].*name=.*steps=False.*overwrite=True"):
        remote.upload(folder)
    assert factor(remote.upload(folder, steps=False)) == served
    assert factor(remote.upload(folder, overwrite=True)) == 2
    remote.unload("mine")
    remote.unload(step)
    remote.load("service")


def test_a_local_server_loads_its_own_steps_and_keeps_them_from_others(host, repo):
    add_scaler(repo, "theirs", 2)
    with wb.connect(host.http_url) as client:
        with pytest.raises(wb.ExistsError, match="theirs"):
            client.upload(add_chain(repo, "mine", "theirs"))
        assert factor(client.upload(host.repository / "service")) == 7
        client.unload("service")
        assert client.ready("theirs")
        client.load("service")


def test_a_shared_step_is_neither_changed_nor_unloaded_under_another_ensemble(remote, repo):
    add_scaler(repo, "shared", 2)
    remote.upload(add_chain(repo, "once", "shared"))
    assert factor(remote.upload(add_chain(repo, "twice", "shared", "shared"))) == 4
    set_factor(repo, "shared", 2, 3)
    with pytest.raises(wb.ExistsError, match=r"'shared' differs.*'once'"):
        remote.upload(repo.path / "twice")
    remote.unload("twice")
    assert factor(remote["once"]) == 2
    remote.unload("once")


def test_a_failure_halfway_puts_everything_back(remote, repo):
    add_scaler(repo, "kept", 2)
    remote.upload(add_chain(repo, "whole", "kept"))
    set_factor(repo, "kept", 2, 3)
    add_scaler(repo, "fresh", 5)
    add_scaler(repo, "theirs", 13)
    folder = add_chain(repo, "whole", "kept", "theirs", ("fresh", 9))
    with pytest.raises(wb.ModelError, match="ensemble 'whole' was not uploaded") as caught:
        remote.upload(folder, overwrite=True)
    assert "Not put back" not in str(caught.value)
    assert list(remote) == ["kept", "service", "theirs", "whole"]
    assert factor(remote["whole"]) == factor(remote.load("whole")) == 2
    remote.unload("whole")


def test_a_step_that_does_not_load_leaves_no_other(remote, repo):
    add_scaler(repo, "good", 2)
    add_scaler(repo, "bad", 3)
    set_factor(repo, "bad", 3, "(")
    with pytest.raises(wb.ModelError, match="model 'bad' did not load"):
        remote.upload(add_chain(repo, "half", "good", "bad"))


def test_an_interrupt_takes_the_steps_back(remote, repo, monkeypatch):
    send_load = Manager.send_load

    def interrupted(manager, name, *arguments):
        send_load(manager, name, *arguments)
        if name == "late":
            raise KeyboardInterrupt

    add_scaler(repo, "early", 2)
    add_scaler(repo, "late", 3)
    monkeypatch.setattr(Manager, "send_load", interrupted)
    with pytest.raises(KeyboardInterrupt):
        remote.upload(add_chain(repo, "cut", "early", "late"))


def test_a_missing_step_or_a_circle_is_found_before_anything_is_sent(remote, host, repo):
    add_scaler(repo, "unsent", 2)
    with pytest.raises(wb.ModelError, match="'absent', which is neither"):
        remote.upload(add_chain(repo, "gap", "unsent", "absent"))
    add_chain(repo, "hen", "unsent", "egg")
    with pytest.raises(wb.ConfigError, match="egg > hen > egg"):
        remote.upload(add_chain(repo, "egg", "hen"))
    assert "unsent" not in host.log
