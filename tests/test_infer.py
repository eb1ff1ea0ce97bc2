"""Requests to a real Triton, over both protocols."""

import asyncio
import itertools
import json
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import eventually

import workbench as wb
from workbench.tensors import DTYPES

ROW = [1, 2, 3, 4]


def echo(client, datatype, value):
    return client["echo"].infer({datatype: value})[datatype.lower()]


@pytest.mark.parametrize("datatype", [name for name in DTYPES if name != "BYTES"])
def test_every_datatype_returns_as_itself(client, datatype):
    answer = echo(client, datatype, [1, 0, 1])
    assert (answer.tolist(), answer.dtype, answer.flags.writeable) == ([1, 0, 1], DTYPES[datatype], True)


def test_an_empty_array_of_the_very_shape_is_sent(client):
    assert echo(client, "FP32", np.zeros(0)).shape == (0,)


def test_outputs_after_an_odd_sized_one_are_aligned(client):
    result = client["echo"].infer({"UINT8": [1], "FP64": np.arange(20_000.0)})
    assert result["fp64"].flags.aligned
    assert result["fp64"][-1] == 19_999


@pytest.mark.parametrize("value", [b"a\0\0", b"", b"\xff" * 70_000], ids=["nul", "empty", "long"])
def test_every_byte_of_a_string_returns(client, value):
    assert echo(client, "BYTES", [value]).tolist() == [value]


@pytest.mark.parametrize("form", [np.array, pd.Series, lambda v: pd.Series(v, dtype="category"), tuple])
def test_text_is_utf8(client, form):
    assert client["shout"].infer(form(["Я", "日本"])).text("loud").tolist() == [["Я!"], ["日本!"]]


@pytest.mark.parametrize("gap", [None, float("nan"), pd.NA])
def test_a_gap_among_strings_names_its_row(client, gap):
    with pytest.raises(wb.InputError, match=r"model 'shout': input 'text', row 1"):
        client["shout"].infer(["a", gap])


def test_values_convert_only_when_they_stay_the_same(client):
    assert echo(client, "UINT32", np.array([2])).tolist() == [2]
    assert echo(client, "BF16", [0.01]).item() == pytest.approx(0.010009766, abs=1e-9)
    for datatype, value in (("UINT8", 257), ("INT32", 1.5)):
        with pytest.raises(wb.InputError, match=f"input '{datatype}'.*{value}"):
            echo(client, datatype, [value])
    with pytest.warns(wb.WorkbenchWarning, match="divide by 255"):
        client["double"].infer(np.ones(4, np.uint8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c["double"].infer(np.ones((20, 4))), r"20 rows.*map\(\)"),
        (lambda c: c["tokens"].infer([[1, 2], [3]], [[1, 1], [1]]), "ragged: row 1"),
        (lambda c: c["tokens"].infer([[1], [2]], [[1]]), "1 row.* have 2"),
        (lambda c: c["tokens"].infer([1]), "missing input.*mask"),
        (lambda c: c["tokens"].infer([], []), "empty"),
        (lambda c: c["double"].infer(ROW, ROW), "expected 1 input"),
        (lambda c: c["tokens"].infer({"idz": [1], "mask": [1]}), "Did you mean 'ids'"),
        (lambda c: c["tokens"].infer([1], [1], outputs="totl"), "Did you mean 'total'"),
        (lambda c: c["tokens"].infer([1], [1])["totl"], "Did you mean 'total'"),
        (lambda c: c["dubble"], "Did you mean 'double'"),
        (lambda c: c.load("dubble"), "Did you mean 'double'"),
        (lambda c: c.unload("dubble"), "Did you mean 'double'"),
        (lambda c: c.model("add", version=7), "no version 7.*1, 2"),
        (lambda c: c["count"].infer(3), "stream"),
        (lambda c: c["total"].infer(3), "sequence"),
        (lambda c: c["double"].infer(ROW, x=ROW), "given twice"),
        (lambda c: c["double"].infer(ROW, timout=1), "Did you mean 'timeout'"),
        (lambda c: c["tokens"].infer(idz=[1], mask=[1]), "Did you mean 'ids'"),
        (lambda c: c["double"].infer(ROW, parameters={"a": [1]}), "parameter 'a'"),
        (lambda c: c["double"].infer(ROW, timeout=-1), "timeout must be"),
        (lambda c: c["double"].infer([13] * 4), "model 'double': .*13 is unlucky"),
    ],
)
def test_errors_say_what_to_do(client, call, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        call(client)


@pytest.mark.parametrize(
    ("mode", "message"), [(1, r"came as FP32 \[2, 3\]"), (2, "came as FP64"), (3, "lacks output 'y'"), (4, r"\[1, 4\]")]
)
def test_a_reply_that_breaks_the_config_is_an_error(client, mode, message):
    with pytest.raises(wb.ModelError, match=message):
        client["liar"].infer(np.full((2, 4), mode))


def test_the_check_of_replies_can_be_turned_off(http):
    model = http["liar"]
    model.check_outputs = False
    assert model.infer([1] * 4)["y"].shape == (1, 3)


def test_a_request_past_two_gib_is_refused_before_any_copy(client):
    model = client["echo"]
    tracemalloc.start()
    for data in (
        {"FP32": np.broadcast_to(np.float32(1), 2**29)},
        {"FP64": np.broadcast_to(np.int8(1), 2**28)},
        {"BYTES": [b"x" * 2**20] * 2048},
    ):
        with pytest.raises(wb.InputError, match="2 GiB"):
            model.infer(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24


def test_a_deadline_is_kept_and_its_late_reply_is_not_taken_for_the_next(client):
    model = client["sleep"]
    with pytest.raises(wb.DeadlineError, match=r"within 0\.05 s"):
        model.infer(0.3, timeout=0.05)
    assert model.infer(0)["slept"].item() == 0


def test_versions_outputs_and_labels(client):
    assert [client.model("add", version).infer(ROW)["y"][0, 0] for version in (1, 2, None)] == [2, 3, 3]
    assert list(client["tokens"].infer([1], [1], outputs=["total"])) == ["total"]
    top = client["double"].infer([[1, 9, 3, 4], ROW], top_k=2).labels()
    assert top[["row", "label", "score"]].values.tolist() == [[0, "b", 18], [0, "d", 8], [1, "d", 8], [1, "c", 6]]
    assert client["chain"].infer(ROW)["double_y"].tolist() == [[6, 8, 10, 12]]


def test_outputs_come_in_the_order_asked_for_or_else_the_configs(client):
    result = client["extremes"].infer([[1, 5, 3]])
    assert [(name, array.item()) for name, array in result.items()] == [("total", 9), ("hi", 5), ("lo", 1)]
    for names in itertools.permutations(["total", "hi", "lo"]):
        assert tuple(client["extremes"].infer([[1, 5, 3]], outputs=names)) == names
        assert tuple(client["extremes"].map([[1, 5, 3]] * 20, outputs=names)) == names


@pytest.mark.parametrize(
    ("call", "right", "wrong"),
    [
        (lambda c: c["shout"].infer(["a", None]), "Fill or drop it", "str()"),
        (lambda c: c["shout"].map(pd.Series(["a", pd.NA])), "Fill or drop it", "str()"),
        (lambda c: c["shout"].infer(Path("cat.png")), "read_inputs", "str()"),
        (lambda c: c["shout"].map([Path("cat.png")]), "read_inputs", "str()"),
        (lambda c: c["shout"].infer(["a", 7]), "str()", "Fill"),
        (lambda c: c["double"].infer("rows.npy"), "read_inputs", "Fill"),
        (lambda c: c["double"].infer(Path("rows.npy")), "read_inputs", "Fill"),
        (lambda c: c["double"].map("rows.npy"), "read_inputs", "Put it in a list"),
        (lambda c: c["double"].map(np.array(["a.png", "b.png"])), "read_inputs", "Fill"),
    ],
)
def test_the_advice_fits_the_value(http, call, right, wrong):
    with pytest.raises(wb.InputError) as caught:
        call(http)
    assert right in str(caught.value)
    assert wrong not in str(caught.value)


def test_ids_parameters_and_priority_reach_the_model(client):
    result = client["about"].infer(ROW, request_id="é1", parameters={"a": True, "b": np.int8(1), "c": "x"}, priority=1)
    assert json.loads(result.text().item()) == ["é1", {"a": True, "b": 1, "c": "x"}, "x", "FP32", [1, 4], 16]
    assert (result.request_id, result.version) == ("é1", "1")


def test_health_metadata_and_statistics(client):
    assert (client.live(), client.ready(), client.ready("double"), client.ready("nothing")) == (True, True, True, False)
    assert client.models().query("name == 'add'")["version"].tolist() == ["1", "2"]
    assert client["double"].metadata()["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 4]}]
    assert client["double"].config.max_batch_size == 8
    before = client.statistics("double")["inferences"].item()
    client["double"].infer([ROW] * 3)
    eventually(lambda: client.statistics("double")["inferences"].item() == before + 3)
    assert "double" in set(client.statistics()["name"])
    assert client.tritonclient.is_model_ready("double")


def test_threads_event_loops_and_pickles(client):
    model = client["double"]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda n: model.infer([n + 20] * 4)["y"][0, 0], range(400)))
    assert answers == [2 * (n + 20) for n in range(400)]

    async def inside():
        return model.map([ROW])["y"].tolist(), wb.bench(model, requests=5, warmup=0).errors

    assert asyncio.run(inside()) == ([[2, 4, 6, 8]], 0)
    assert pickle.loads(pickle.dumps(model)).infer(ROW)["y"].sum() == 20


def test_streams(server, http):
    with wb.connect(server.grpc_url) as client:
        model = client["count"]
        assert [result["i"].item() for result in model.stream(3)] == [0, 1, 2]
        assert list(model.stream(0)) == []
        assert next(model.stream(10_000))["i"].item() == 0  # dropping it cancels the rest
        with pytest.raises(wb.ModelError, match="counted backwards"):
            list(model.stream(-2, timeout=10))
        with pytest.raises(wb.DeadlineError):
            list(model.stream(10_000, timeout=0.1))
    assert [result["i"].item() for result in http["count"].stream(2)] == [0, 1]


def test_results_convert_and_save(http, tmp_path):
    result = http["echo"].infer({"FP32": [1.5, 300], "BYTES": ["é"]})
    assert result.astype("fp32", "float64").dtype == np.float64
    with pytest.raises(wb.InputError, match=r"output 'fp32'.*1\.5"):
        result.astype("fp32", np.int32)
    with np.load(result.save(tmp_path / "out.npz")) as saved:
        assert (saved["fp32"].tolist(), saved["bytes"].tolist()) == ([1.5, 300], ["é"])
    assert result.get("absent") is None
    assert http["echo"].infer(BF16=[1]).save(tmp_path / "out.bin").read_bytes() == b"\x80\x3f"


def test_objects_explain_themselves_and_escape_markup(url):
    with wb.connect(url) as client:
        model, chain = client["shout"], client["chain"]
        result = model.infer("<script>\x1b[2J")
        client._service.management._wire.ask = None  # a repr makes no call
        assert "double" in repr(client)
        assert "double" in client._ipython_key_completions_()
        assert "dynamic batching, 1 CPU instance" in model._repr_html_()
        assert "double_y" in repr(chain)
        assert "&lt;script&gt;" in result._repr_html_()
        assert "\x1b" not in repr(result)
