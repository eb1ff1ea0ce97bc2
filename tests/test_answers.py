"""Results as tables, and one value beside many rows."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import tasks
import zoo
from onnx import TensorProto

import workbench as wb
from workbench.client.management.manager import Manager
from workbench.client.rows import Rows
from workbench.tensors.signature import Signature

REVIEWS = pd.DataFrame({"text": ["good é", "bad", "so so", "good 😀"], "stars": [5, 1, 3, 4]}, index=[30, 10, 20, 5])
LABELS = ["POSITIVE", "NEGATIVE", "NEUTRAL", "POSITIVE"]
FEATURES = pd.DataFrame(np.arange(12.0).reshape(3, 4) + 20, index=list("cab"))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    yield from tasks.serve(tmp_path_factory.mktemp("tasks"))


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.map(REVIEWS),
        lambda model: model.map(REVIEWS["text"], batch_size=3),
        lambda model: model.map(text=REVIEWS["text"], text_pair=""),
        lambda model: model.map({"text": REVIEWS["text"]}),
        lambda model: model.infer(REVIEWS),
        lambda model: model.infer(text=REVIEWS["text"]),
        lambda model: pickle.loads(pickle.dumps(model.map(REVIEWS))),
    ],
)
def test_a_table_joins_its_data(models, call):
    table = REVIEWS.join(call(models["sentiment"]).to_pandas())
    assert table["label"].tolist() == LABELS
    assert table["score"].dtype == np.float32
    assert np.stack(table["scores"]).argmax(axis=1).tolist() == [2, 0, 1, 2]


def test_data_with_no_index_is_numbered(models):
    assert models["sentiment"].map(list(REVIEWS["text"])).to_pandas()["label"].to_dict() == dict(enumerate(LABELS))
    assert models["sentiment"].infer("bad").to_pandas()["label"].to_dict() == {0: "NEGATIVE"}


def test_a_series_of_features_is_one_row(http):
    table = http["double"].infer(FEATURES.loc["a"]).to_pandas()
    assert (table.index.tolist(), table["y"][0].tolist()) == ([0], [48, 50, 52, 54])


def test_a_partial_result_keeps_its_own_labels(http):
    data = FEATURES.copy()
    data.loc["b", 0] = 13
    with pytest.raises(wb.ModelError) as caught:
        http["double"].map(data, batch_size=1, concurrency=1)
    assert caught.value.partial.to_pandas()["y"].map(min).to_dict() == {"c": 40, "a": 48}


def test_ragged_binary_and_ranked_outputs(http):
    ids = pd.Series([[1], [2, 3]], index=["x", "y"])
    assert http["tokens"].map(ids, ids).to_pandas()["same"].map(list).to_dict() == {"x": [1], "y": [2, 3]}
    assert http["echo"].map(BYTES=[[b"a"], [b"\xff"]]).to_pandas()["bytes"].tolist() == [b"a", b"\xff"]
    assert http["echo"].map(BYTES=[["é"], ["b", "c"]]).to_pandas()["bytes"].map(list).tolist() == [["é"], ["b", "c"]]
    best = http["double"].map(FEATURES, top_k=1).to_pandas()
    assert best.loc["a"].to_dict() == {"y_index": 3, "y_label": "d", "y_score": 54}
    assert http["double"].infer(FEATURES, top_k=2).to_pandas()["y_label"]["b"].tolist() == ["d", "c"]


def test_a_model_that_does_not_batch(tmp_path):
    with wb.local(zoo.adder(tmp_path / "open.onnx"), max_batch_size=0) as model:
        assert model.infer(FEATURES).to_pandas()["y"].map(min).to_dict() == {"c": 21, "a": 25, "b": 29}
    with wb.local(zoo.adder(tmp_path / "fixed.onnx", shape=(4,))) as model:
        assert model.infer([1, 2, 3, 4]).to_pandas()["y"].map(list).tolist() == [[2, 3, 4, 5]]
        assert model.map(FEATURES).to_pandas()["y"].map(min).to_dict() == {"c": 21, "a": 25, "b": 29}


def test_series_whose_indexes_disagree_are_not_paired(models):
    model, texts = models["rerank"], REVIEWS["text"]
    for call in (model.map, model.infer, lambda *data: wb.bench(model, data)):
        with pytest.raises(wb.InputError, match=r"'rerank'.*row 0 is 30 in one and 5 in the other"):
            call(texts, texts.sort_index())
    assert model.map(texts, texts.sort_index().loc[texts.index])["score"][:, 0].tolist() == [2, 1, 1, 2]


def test_one_query_goes_with_every_passage(models):
    model, passages = models["rerank"], pd.Series(["a b", "c", "b"], index=[7, 8, 9])
    for call in (model.map, model.infer):
        assert call(text="a b", text_pair=passages).to_pandas()["score"].to_dict() == {7: 2, 8: 0, 9: 1}
        assert call(passages, "c")["score"][:, 0].tolist() == [0, 1, 0]
    assert model.infer("a", "a")["score"].tolist() == [[1]]
    run = wb.bench(model, {"text": "a b", "text_pair": passages}, requests=6, batch_size=2, warmup=0)
    assert (run.errors, run.settings["data"]) == (0, "3 rows of your data")
    assert wb.verify(model, ("a b", passages)).ok


def test_a_vector_of_fixed_size_is_one_value(models, monkeypatch):
    for call in (models["dot"].map, models["dot"].infer):
        assert call(a=[1, 0, 0, 0], b=FEATURES)["y"][:, 0].tolist() == [20, 24, 28]
    monkeypatch.setattr(Manager, "server", None)
    model = models["dot"]
    monkeypatch.setattr(model._signature, "ordered", False)
    with pytest.raises(wb.InputError, match="by keyword"):
        model.map([1, 0, 0, 0], FEATURES)


def test_one_value_reaches_an_executor_and_a_local_model(models, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        table = models["dot"].map(a=np.float32([1, 0, 0, 0]), b=FEATURES, batch_size=1, executor=pool).to_pandas()
    assert table["y"].to_dict() == {"c": 20, "a": 24, "b": 28}
    rows = (TensorProto.FLOAT, ["n", 4])
    file = zoo.onnx_file(tmp_path / "minus.onnx", [("Sub", ["a", "b"], ["y"])], {"a": rows, "b": rows}, {"y": rows})
    with wb.local(file) as model:
        assert model.map(a=FEATURES, b=np.float32([20, 21, 22, 23]))["y"].tolist() == [[0] * 4, [4] * 4, [8] * 4]


def test_what_may_be_a_mistake_is_not_repeated(models, http):
    for method in ("map", "infer"):
        with pytest.raises(wb.InputError, match="Make them equal"):
            getattr(models["rerank"], method)(["a"], ["a", "b"])
        with pytest.raises(wb.InputError, match="Make them equal"):
            getattr(models["dot"], method)(FEATURES.to_numpy()[:1], FEATURES)
        with pytest.raises(wb.InputError, match="Make them equal"):
            getattr(http["tokens"], method)([[1, 2, 3], [4, 5, 6]], [1, 1, 0])
    with pytest.raises(wb.InputError, match="Put it in a list"):
        models["rerank"].map("a", "b")


def test_a_short_list_is_rows_and_not_one_entry_for_each_input(models):
    assert wb.bench(models["sentiment"], ["good", "bad"], requests=2, warmup=0).settings["data"].startswith("2 rows")
    assert wb.verify(models["rerank"], [1, 0], [("a", "a"), ("b", "c")]).ok


def test_memory_does_not_grow_with_the_repeats():
    tensors = [{"name": name, "data_type": "TYPE_STRING", "dims": [1]} for name in ("text", "text_pair")]
    signature, query, passages = Signature({"max_batch_size": 8, "input": tensors}), "q" * 10**6, ["p"] * 2000
    tracemalloc.start()
    sent = sum(len(batch) for batch in Rows(signature, [query, passages]).batches(8))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (sent, peak < 10**7) == (2000, True)
