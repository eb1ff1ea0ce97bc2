"""What `Result.save` writes is read back by the format's usual reader."""

import csv
import json
import re
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import zoo
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb


def result(**outputs):
    return wb.Result(outputs, "m", 1.0)


def texts(*items):
    return np.array([[item.encode() if isinstance(item, str) else item] for item in items], object)


def saved_text(path, name):
    with np.load(path) as saved:
        if name in saved:
            return np.char.encode(saved[name]).tolist()
        return wb.decode(saved[f"{name}/bytes"], "BYTES", saved[f"{name}/shape"]).tolist()


def test_the_ending_names_the_format(tmp_path, http):
    answer = http["double"].infer([[0.25, 2, 3, 4], [5, 6, 7, 8]])
    values = answer["y"].tolist()
    assert np.load(answer.save(tmp_path / "o.NPY")).tolist() == values
    assert json.loads(answer.save(tmp_path / "o.Json").read_text()) == {"y": values}
    table = pd.read_csv(answer.save(tmp_path / "o.csv"))
    assert (list(table), table.to_numpy().tolist()) == (["y[0]", "y[1]", "y[2]", "y[3]"], values)
    for name in ("o.bin", "o.RAW", "o"):
        assert wb.read_inputs(answer.save(tmp_path / name), http["double"], format="bin")["x"].tolist() == values


def test_a_bad_name_is_known_before_there_is_a_result(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert wb.Result.check_path("~/o.npz") == result(y=np.ones(1)).save("~/o.npz") == tmp_path / "o.npz"
    for path, message in (
        ("o.parquet", "as .parquet"),
        ("o.csv.gz", "as .gz"),
        ("s3://b/o.npz", "URL"),
        ("~", "folder"),
        ("results/", "folder"),
    ):
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.Result.check_path(path)


RAGGED = np.array([np.ones(1), np.ones(2)], object)


@pytest.mark.parametrize(
    ("outputs", "name", "message"),
    [
        ({"a": np.ones(1), "b": np.ones(1)}, "o.npy", "one array"),
        ({"a": RAGGED}, "o.npy", "several shapes"),
        ({"a": RAGGED}, "o.csv", "several shapes"),
        ({"a": np.ones(1), "b": np.ones(2)}, "o.csv", "same number of rows"),
        ({"a": texts(b"\xff")}, "o.csv", "not UTF-8"),
        ({"a": texts(b"\xff")}, "o.json", "not UTF-8"),
        ({"a": texts("a\0")}, "o.npy", "NUL"),
    ],
)
def test_a_format_that_cannot_hold_the_result_is_refused(tmp_path, outputs, name, message):
    with pytest.raises(wb.InputError, match=f"{message}.*npz"):
        result(**outputs).save(tmp_path / name)
    assert list(tmp_path.iterdir()) == []


def test_extreme_numbers_survive(tmp_path):
    answer = result(f=np.float32([np.nan, np.inf, -np.inf, 1e-45]), i=np.uint64([2**64 - 1, 0, 1, 2**53 + 1]))
    from_json = json.loads(answer.save(tmp_path / "o.json").read_text(), parse_constant=pytest.fail)
    from_csv = pd.read_csv(answer.save(tmp_path / "o.csv"))
    for saved in (from_json, from_csv):
        for name, array in answer.items():
            np.testing.assert_array_equal(np.array(saved[name], array.dtype), array)


@given(st.lists(st.text(st.sampled_from("'=+-@\t\r\n a,\"é")), min_size=1, max_size=4))
def test_text_in_csv_is_no_formula_and_can_be_had_back(tmp_path_factory, items):
    path = result(**{"=name": texts(*items)}).save(tmp_path_factory.getbasetemp() / "o.csv", overwrite=True)
    with path.open(encoding="utf-8", newline="") as file:
        cells = [cell for (cell,) in csv.reader(file)]
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)
    assert [re.sub(r"^'(?='*(\s*[=+\-@]|[\t\r]))", "", cell) for cell in cells] == ["=name", *items]


@given(st.lists(st.binary(max_size=4), min_size=1, max_size=4))
def test_an_archive_holds_any_bytes(tmp_path_factory, items):
    path = result(t=texts(*items)).save(tmp_path_factory.getbasetemp() / "o.npz", overwrite=True)
    assert saved_text(path, "t") == [[item] for item in items]


def test_one_long_text_does_not_widen_the_others(tmp_path):
    answer = result(t=texts(*["short"] * 10_000, "long" * 5000))
    tracemalloc.start()
    try:
        path = answer.save(tmp_path / "o.npz")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert path.stat().st_size < 200_000
    assert peak < 5_000_000
    assert saved_text(path, "t") == answer["t"].tolist()


def test_a_partial_result_is_saved_with_its_row_numbers(tmp_path, http):
    model = http["double"]
    with pytest.raises(wb.WorkbenchError):
        model.map([[1] * 4, [13] * 4, [3] * 4], batch_size=1)
    partial = model.partial
    rows = partial.rows.tolist()
    assert 0 in rows
    with np.load(partial.save(tmp_path / "o.npz")) as saved:
        assert (saved["rows"].tolist(), saved["y"][0, 0]) == (rows, 2)
    assert json.loads(partial.save(tmp_path / "o.json").read_text())["rows"] == rows
    assert pd.read_csv(partial.save(tmp_path / "o.csv"))["rows"].tolist() == rows
    for name in ("o.npy", "o.bin"):
        with pytest.raises(wb.InputError, match="row numbers"):
            partial.save(tmp_path / name)

    clashing = result(rows=np.array([7, 8]))
    clashing.rows = np.array([0, 5])
    assert json.loads(clashing.save(tmp_path / "clash.json").read_text()) == {"_rows": [0, 5], "rows": [7, 8]}


def test_raw_bf16_reads_back_as_bf16(tmp_path):
    answer = wb.Result({"y": np.float32([[1.5, -2]])}, "m", 1.0, datatypes={"y": "BF16"})
    config = wb.Config.from_specs(inputs={"x": ("BF16", [2])}, outputs={"y": ("BF16", [2])})
    assert wb.read_inputs(answer.save(tmp_path / "o.bin"), config)["x"].tolist() == [[1.5, -2]]


def test_labels_from_a_file_that_windows_wrote(repo):
    specs = {"inputs": {"x": ("FP32", [3])}, "outputs": {"y": ("FP32", [3])}}
    zoo.add_python(repo, "pets", "def infer(x): return x", **specs, labels=["a", "b", "c"])
    folder = repo.path / "pets"
    label_file = folder / wb.Config.read(folder).proto.output[0].label_filename
    label_file.write_bytes("cat\r\ndog: big\r\nfish\r\n".encode("utf-8-sig"))
    with wb.serve(repo, arguments=zoo.FAST) as server, wb.connect(server.http_url) as client:
        labels = client["pets"].infer([3, 2, 1], top_k=3).labels()
    assert labels["label"].tolist() == ["cat", "dog: big", "fish"]
