import contextlib
import resource
import signal
import subprocess
import sys

import pytest
import zoo

import workbench as wb


def tree(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


def test_versions_and_cells_run_twice(repo, tmp_path):
    one, two = zoo.adder(tmp_path / "one.onnx", 1), zoo.adder(tmp_path / "two.onnx", 2)
    assert [repo.add("m", file, max_batch_size=8).name for file in (one, two)] == ["1", "2"]
    before = tree(repo.path)
    assert repo.add("m", two, max_batch_size=8).name == "2"
    with pytest.raises(wb.ExistsError, match=r"max_batch_size: 8 -> 4.*overwrite=True"):
        repo.add("m", zoo.adder(tmp_path / "three.onnx", 3), max_batch_size=4)
    assert tree(repo.path) == before
    assert repo.add("m", tmp_path / "three.onnx").name == "3"  # with no options, the config that fits is kept
    assert (repo["m"].max_batch_size, repo["m"].version_policy.HasField("all")) == (8, True)
    assert repo.add("m", two, max_batch_size=4, overwrite=True).name == "4"
    assert repo["m"].max_batch_size == 4


def test_other_tensors_do_not_break_the_model_through_its_old_versions(repo, tmp_path):
    repo.add("m", zoo.adder(tmp_path / "a.onnx"))
    with pytest.warns(wb.WorkbenchWarning, match="only the latest"):
        repo.add("m", zoo.adder(tmp_path / "b.onnx", shape=("n", 5)), overwrite=True)
    assert repo.versions("m") == [1, 2]
    assert not wb.lint(repo)


def test_an_ensemble_has_a_version_folder_that_git_keeps(repository):
    assert (repository.path / "chain/1/.gitkeep").is_file()


def test_bad_additions_write_nothing(repo, tmp_path):
    model = zoo.adder(tmp_path / "a.onnx")
    (python := tmp_path / "m.py").write_text("from workbench.engines.kit import model")
    specs = {"inputs": zoo.X, "outputs": zoo.Y}
    for arguments, options, message in [
        (("../m", model), {}, "name is made of"),
        (("m", tmp_path / "none.onnx"), {}, "no model file"),
        (("m", model), {"config": wb.Config.from_model(model, inputs={"x": ("INT8", [4])})}, "would refuse"),
        (("m", model), {"files": {"../out": model}}, "outside"),
        (("m", python), {}, "Pass config="),
        (("m", python), specs, "import triton_kit"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            repo.add(*arguments, **options)
    assert not repo.path.exists()


@contextlib.contextmanager
def full_disk():
    """No file can grow past 200 bytes."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_loses_nothing(repo, tmp_path, http):
    lenet = wb.examples.path("lenet.onnx")
    repo.add("m", zoo.adder(tmp_path / "a.onnx"))
    run, result = wb.bench(http["double"], requests=50, warmup=0), http["double"].map([[1] * 4] * 100)
    run.save(tmp_path / "run.parquet")
    before = tree(tmp_path)
    for write in (
        lambda: repo.add("new", lenet),
        lambda: repo.add("m", tmp_path / "a.onnx", instances=2, overwrite=True),
        lambda: repo["m"].replace(instances=2).write(repo.path / "m", overwrite=True),
        lambda: run.save(tmp_path / "run.parquet", overwrite=True),
        lambda: result.save(tmp_path / "out.npz"),
    ):
        with pytest.raises(wb.FileError, match="too large"), full_disk():
            write()
    assert tree(tmp_path) == before


def test_two_kernels_add_to_one_repository(repo, tmp_path):
    files = [zoo.adder(tmp_path / f"{n}.onnx", n) for n in range(12)]
    script = "import sys, workbench as wb; [wb.Repository(sys.argv[1]).add('m', file) for file in sys.argv[2:]]"
    kernels = [subprocess.Popen([sys.executable, "-c", script, repo.path, *part]) for part in (files[:6], files[6:])]
    assert [kernel.wait() for kernel in kernels] == [0, 0]
    assert sorted(path.read_bytes() for path in repo.path.glob("m/*/model.onnx")) == sorted(
        f.read_bytes() for f in files
    )
    assert [path.name for path in repo.path.iterdir()] == ["m"]
