"""`tune` measures what is live and leaves it so, whatever lies on the disk and however the kernel ends."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import zoo
from conftest import eventually

import workbench as wb
from workbench.client.management.manager import Manager
from workbench.measure import search, stats, subjects
from workbench.wire.triton import Triton

QUICK = {"max_batch_sizes": [4], "queue_delays_ms": [0], "instances": [1], "p99_ms": 5000, "budget": 600}
TOKEN = "s3cret-t0ken"
KERNEL = """
import sys
import workbench as wb
from workbench.client.management.manager import Manager
url, name, folder = sys.argv[1:]
client = wb.connect(url, token=sys.stdin.readline().strip())
model = client.upload(folder, name) if folder else client[name]
wb.tune(model, [0.01], p99_ms=5000, max_batch_sizes=[4], instances=[1], budget=600, allow_reload=True)
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    repo = wb.Repository(tmp_path_factory.mktemp("lab") / "models")
    repo.path.mkdir(exist_ok=True)
    arguments = [*zoo.FAST, "--cache-config=local,size=1048576", "--strict-readiness=true"]
    with wb.serve(repo, arguments=arguments) as server, wb.connect(server.http_url) as client:
        yield SimpleNamespace(repo=repo, server=server, client=client)


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(search, "LONGEST_TURN", 0.02)
    monkeypatch.setattr(search.Search, "decide", lambda self, *_: setattr(self, "winner", self.trials[0]))
    monkeypatch.setattr(stats, "p99_within", lambda latencies, limit: True)


@pytest.fixture
def elsewhere(monkeypatch):
    """As if another process had started the server."""
    monkeypatch.setattr(Manager, "server", None)


def write_version(lab, name, version):
    """A version that answers with its number, and takes 20 ms for each unit of it."""
    folder = lab.repo.path / name / str(version)
    if not folder.exists():
        shutil.copytree(lab.repo.path / name / "1", folder, ignore=shutil.ignore_patterns("__pycache__"))
    source = f"def infer(seconds):\n    time.sleep({version} / 50)\n    return seconds * 0 + {version}\n"
    (folder / "model.py").write_text(f"import time, triton_kit\n{source}TritonPythonModel = triton_kit.model(infer)\n")


def serve(lab, name, numbers=(1,), versions="latest", **options):
    zoo.add_python(lab.repo, name, zoo.SLEEP, *zoo.SECONDS, max_batch_size=2, versions=versions, **options)
    for version in numbers:
        write_version(lab, name, version)
    return lab.client.load(name)


def state(lab, name):
    """All that a caller can see of a model, and which others there are."""
    eventually(lab.client.ready)  # strict readiness is off for as long as any version loads or unloads
    ready = [(entry["name"], entry["version"]) for entry in lab.client.index() if entry["state"] == "READY"]
    return ready, lab.client[name].config


def answer(lab, name):
    return lab.client[name].infer(0)["slept"].item()


def test_the_live_model_is_not_touched_whatever_waits_on_the_disk(lab):
    model = serve(lab, "staged", labels=["only"])
    write_version(lab, "staged", 2)
    (lab.repo.path / "staged/2/model.py").write_text("raise SystemError")
    lab.repo["staged"].replace(max_batch_size=7).write(lab.repo.path / "staged", overwrite=True)
    before, listing = state(lab, "staged"), sorted(lab.repo.path.rglob("*"))
    found = wb.tune(model, [0], **QUICK)
    assert found.table[["max_batch_size", "errors"]].to_numpy().tolist() == [[2, 0], [4, 0]]
    assert state(lab, "staged") == before
    assert lab.client.statistics("staged")["requests"].tolist() == [0]
    assert sorted(lab.repo.path.rglob("*")) == listing
    assert answer(lab, "staged") == 1


def test_the_version_that_the_model_calls_is_the_one_measured(lab):
    model = serve(lab, "several", numbers=(1, 2), versions="all")
    source = lab.repo.path / "several/1/model.py"
    source.write_text(source.read_text().replace("return seconds * 0 + 1", "raise ValueError('the old one')"))
    lab.client.load("several")
    before = state(lab, "several")
    found = wb.tune(model, [0], **QUICK | {"max_batch_sizes": [2]})
    assert found.met
    assert found.best.version_policy.HasField("all")
    with pytest.raises(wb.ModelError, match="the old one"):
        wb.tune(lab.client.model("several", 1), [0], **QUICK)
    assert state(lab, "several") == before


def test_files_that_were_edited_but_not_loaded_are_neither_measured_nor_served(lab):
    model = serve(lab, "edited")
    source = lab.repo.path / "edited/1/model.py"
    source.write_text(source.read_text().replace("+ 1", "+ 9"))
    with pytest.raises(wb.InputError, match=r"model\.py has changed.*client\.load"):
        wb.tune(model, [0], **QUICK, allow_reload=True)
    assert answer(lab, "edited") == 1
    assert wb.tune(lab.client.load("edited"), [0], **QUICK | {"max_batch_sizes": [2]}).met


def test_a_copy_has_its_warm_up_files_and_goes_over_grpc_if_it_is_large(lab, monkeypatch):
    folder = lab.repo.path / "warm"
    zoo.add_python(lab.repo, "warm", zoo.SLEEP, *zoo.SECONDS, max_batch_size=2)
    (folder / "warmup").mkdir()
    (folder / "warmup/zero").write_bytes(bytes(4))
    sample = {"seconds": {"data_type": "TYPE_FP32", "dims": [1], "input_data_file": "zero"}}
    warm = lab.repo["warm"].replace(model_warmup=[{"name": "zero", "batch_size": 1, "inputs": sample}])
    warm.write(folder, overwrite=True)
    model, urls = lab.client.load("warm"), []
    monkeypatch.setattr(subjects, "_HTTP_BYTES", 0)
    monkeypatch.setattr(subjects, "Triton", lambda address: urls.append(address.url) or Triton(address))
    assert wb.tune(model, [0], **QUICK | {"max_batch_sizes": [2]}).best.model_warmup == warm.model_warmup
    assert urls == [lab.server.grpc_url]


def test_a_model_that_runs_only_in_its_own_folder_is_tuned_there_on_request(lab):
    (lab.repo.path / "shared.txt").write_text("")
    source = "open(os.path.dirname(__file__) + '/../../shared.txt').close()\ndef infer(seconds): return seconds"
    zoo.add_python(lab.repo, "rooted", "def infer(seconds): return seconds", *zoo.SECONDS, max_batch_size=2)
    file = lab.repo.path / "rooted/1/model.py"
    file.write_text(file.read_text().replace("def infer(seconds): return seconds", source))
    with wb.serve(lab.repo, models=["rooted"], arguments=zoo.FAST) as server, wb.connect(server.grpc_url) as client:
        before = client["rooted"].config
        with pytest.raises(wb.InputError, match=r"(?s)shared\.txt.*allow_reload=True"):
            wb.tune(client["rooted"], [0], **QUICK)
        assert wb.tune(client["rooted"], [0], **QUICK, allow_reload=True).met
        assert (list(client), client["rooted"].config) == (["rooted"], before)


@pytest.mark.parametrize("in_place", [False, True])
def test_trials_bypass_the_response_cache_and_best_keeps_it(lab, in_place, monkeypatch):
    name = f"cached{in_place}"
    model = serve(lab, name, response_cache={"enable": True})
    before = state(lab, name)
    if in_place:
        monkeypatch.setattr(Manager, "server", None)
    found = wb.tune(model, [0], **QUICK, allow_reload=True)
    assert found.table["p50_ms"].min() >= 20
    assert found.best.response_cache.enable
    assert state(lab, name) == before


def test_another_version_on_someone_elses_disk_is_refused(lab, elsewhere):
    model = serve(lab, "theirs")
    ready, config = state(lab, "theirs")
    write_version(lab, "theirs", 2)
    with (
        pytest.warns(wb.WorkbenchWarning, match="version_policy"),
        pytest.raises(wb.InputError, match=r"serves version\(s\) \[1\], but a reload would serve \[2\]"),
    ):
        wb.tune(model, [0], **QUICK, allow_reload=True)
    assert state(lab, "theirs") == (ready, config.replace(versions=[1]))
    assert answer(lab, "theirs") == 1
    lab.client.load("theirs")
    assert answer(lab, "theirs") == 2


def test_without_strict_readiness_that_refusal_reloads_nothing(lab, elsewhere):
    serve(lab, "lenient")
    with wb.serve(lab.repo, models=["lenient"], arguments=zoo.FAST) as server, wb.connect(server.grpc_url) as client:
        before = client["lenient"].config
        client["lenient"].infer(0)
        write_version(lab, "lenient", 2)
        with pytest.raises(wb.InputError, match="a reload would serve"):
            wb.tune(client["lenient"], [0], **QUICK, allow_reload=True)
        assert client["lenient"].config == before
        assert client.statistics("lenient")[["version", "requests"]].to_numpy().tolist() == [["1", 1]]


def test_a_version_that_arrives_during_tuning_does_not_go_live(lab, elsewhere, monkeypatch):
    model, climb = serve(lab, "arriving"), search.Search.climb

    def climb_after_a_deployment(*arguments):
        write_version(lab, "arriving", 2)
        climb(*arguments)
        assert answer(lab, "arriving") == 1

    monkeypatch.setattr(search.Search, "climb", climb_after_a_deployment)
    with pytest.warns(wb.WorkbenchWarning, match=r"version_policy now names \[1\]"):
        wb.tune(model, [0], **QUICK, allow_reload=True)
    assert (answer(lab, "arriving"), state(lab, "arriving")[1].max_batch_size) == (1, 2)


@contextlib.contextmanager
def kernel(url, name, folder=""):
    """A process that tunes a model of a server that it did not start."""
    command = [sys.executable, "-c", KERNEL, url, name, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            process.stdin.write(TOKEN)
            process.stdin.close()
            yield process
        finally:
            process.kill()


def kill(process, number):
    """End a kernel's process group, as Jupyter does, and wait for what outlives it."""
    survivors = psutil.Process(process.pid).children()
    for survivor in survivors:
        assert TOKEN not in f"{survivor.cmdline()} {survivor.environ()}"
    os.killpg(process.pid, number)
    process.wait()

    def ended(survivor):
        try:
            return survivor.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(lambda: all(map(ended, survivors)), 60)


@pytest.mark.parametrize(("number", "protocol"), [(signal.SIGKILL, "http_url"), (signal.SIGTERM, "grpc_url")])
def test_a_killed_kernel_leaves_the_model_as_it_was(lab, number, protocol):
    name = f"killed{number}"
    model = serve(lab, name)
    lab.repo.add(f"around{number}", config=wb.Config.ensemble(f"around{number}", [lab.repo[name]]))
    lab.client.load(f"around{number}")
    before, since = state(lab, name), len(lab.server.log)
    with kernel(getattr(lab.server, protocol), name) as process:
        if number == signal.SIGKILL:  # while a trial's config is still loading
            eventually(lambda: "TRITONBACKEND_ModelInstanceInitialize" in lab.server.log[since:], 60)
        else:
            eventually(lambda: model.config.max_batch_size == 4, 60)
        kill(process, number)
    assert state(lab, name) == before
    assert answer(lab, f"around{number}") == 1


def test_a_killed_kernel_leaves_no_copy_of_its_upload(lab):
    serve(lab, "source")
    others = set(lab.client)
    with kernel(lab.server.http_url, "sent", lab.repo.path / "source") as process:
        eventually(lambda: len(set(lab.client) - others) >= 2, 60)
        kill(process, signal.SIGKILL)
    assert set(lab.client) - others == {"sent"}
    assert lab.client["sent"].config.max_batch_size == 2
    assert lab.client.statistics("sent")["requests"].tolist() == [0]
