"""Holding a model to a reference, evaluating several, and plotting what imported models answer."""

import io
import json
import re
from html import unescape

import matplotlib.pyplot as plt
import memory
import numpy as np
import pandas as pd
import pytest
import tasks
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import workbench as wb

TEXTS = pd.Series(["good é", "bad", "so so", "good 😀"], index=[30, 10, 20, 0])
LABELS = ["POSITIVE", "NEGATIVE", "NEUTRAL", "POSITIVE"]
SCORES = np.eye(3)[[2, 0, 1, 2]] * 0.7 + 0.1
X = np.arange(12.0).reshape(3, 4)
QUICK = {"duration": 0.05}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    yield from tasks.serve(tmp_path_factory.mktemp("tasks"))


@pytest.fixture(autouse=True)
def drawn():
    yield
    for number in plt.get_fignums():
        plt.figure(number).savefig(io.BytesIO(), dpi=30)
    plt.close("all")


def ticks(ax):
    return [tick.get_text() for tick in ax.get_yticklabels()]


def every_score(scores):
    return [
        [{"label": name, "score": score} for name, score in zip(tasks.CLASSES, row, strict=True)][::-1]
        for row in scores
    ]


@pytest.mark.parametrize(
    ("reference", "compared"),
    [
        (lambda texts: [{"label": label, "score": np.float32(0.8)} for label in LABELS], ["label", "score"]),
        (every_score(SCORES), ["label", "score", "scores"]),
        (np.array(LABELS), ["label"]),
        (torch.tensor(SCORES, requires_grad=True), ["scores"]),
        ([0.8] * 4, ["score"]),
        ({"label": LABELS, "id": range(4)}, ["label"]),
        (pd.DataFrame({"label": LABELS, "scores": list(SCORES)}), ["label", "scores"]),
        (pd.DataFrame({"label": LABELS}, TEXTS.index).iloc[::-1], ["label"]),
        (pd.DataFrame(SCORES, columns=tasks.CLASSES), ["scores"]),
        (make_pipeline(CountVectorizer(), KNeighborsClassifier(1)).fit(TEXTS, LABELS).predict, ["label"]),
    ],
)
def test_each_form_of_reference_is_compared(models, reference, compared):
    check = wb.verify(models["sentiment"], reference, TEXTS)
    assert (check.ok, list(check.differences)) == (True, compared)
    assert sorted(check.not_compared + compared) == ["label", "score", "scores"]


def test_a_result_and_its_table_are_references(models):
    result = models["sentiment"].map(TEXTS)
    for reference in (result, result.to_pandas()):
        assert wb.verify(models["sentiment"], reference, TEXTS).not_compared == []
        assert wb.verify(models["sentiment"], reference, TEXTS).ok
        assert not wb.verify(models["sentiment"], reference, list(TEXTS.iloc[[1, 0, 2, 3]])).ok


def test_a_wrong_row_is_named_and_drawn(models):
    check = wb.verify(models["sentiment"], {"label": [*LABELS[:3], "BAD"], "score": [0.8, 0.809, 0.8, 0.8]}, TEXTS)
    assert check.table[["ok", "worst_row", "rows_off"]].to_numpy().tolist() == [[False, 3, 1], [False, 1, 1]]
    assert "it is 'POSITIVE', not 'BAD'" in repr(check)
    assert "no answers for scores" in repr(check)
    labels, scores = (dots.get_offsets()[:, 1] for dots in check.plot().collections)
    assert (labels > 1).tolist() == [False, False, False, True]
    assert scores[1] == pytest.approx(0.009 / (1e-4 + 0.809e-3), rel=1e-3)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ({}, "nothing was verified"),
        (lambda texts: None, "nothing was verified"),
        ({"a": LABELS, "b": LABELS}, "nothing was verified"),
        ({"label": None}, "nothing was verified"),
        ([], "not plainly"),
        ([2, 0, 1, 2], "not plainly"),
        (LABELS[:3], r"3 row\(s\) for output 'label'"),
        ({"label": LABELS, "scors": SCORES}, "no output 'scors'"),
        ([{"label": "a"}, {"tag": "b"}], "row 1 of the reference"),
        (pd.Series(LABELS, index=list("abcd")), "different pandas indexes"),
        ({"label": [None, *LABELS[1:]]}, "one is None"),
    ],
)
def test_a_reference_that_fits_no_output_is_an_error(models, reference, message):
    with pytest.raises(wb.WorkbenchError, match=f"model 'sentiment'.*{message}"):
        wb.verify(models["sentiment"], reference, TEXTS)


def test_a_function_gets_the_data_in_the_form_that_it_takes(models):
    dot = models["dot"]
    assert wb.verify(dot, lambda data: (data["a"] * data["b"]).sum(1), {"a": X, "b": X}).ok
    assert wb.verify(dot, lambda b, a: b @ a[0], {"a": X[1], "b": X}).ok
    assert wb.verify(dot, lambda p, q: (p * q).sum(1), (X, X + 1)).ok
    assert wb.verify(models["sentiment"], lambda texts: LABELS[: len(texts)], iter(TEXTS)).ok
    with pytest.raises(wb.InputError, match="call verify"):
        wb.verify(dot, np.sum)


@pytest.mark.parametrize(
    ("library", "pairs"),
    [
        ("transformers", [{"text": "é", "text_pair": "é"}, {"text": "é", "text_pair": "b"}]),
        ("sentence_transformers", [("é", "é"), ("é", "b")]),
    ],
)
def test_hugging_faces_libraries_get_lists(models, library, pairs):
    given = []
    reference = type("Reference", (), {"__module__": library, "__call__": lambda _, rows: given.append(rows) or [1, 0]})
    assert wb.verify(models["rerank"], reference(), {"text": "é", "text_pair": pd.Series(["é", "b"], [1, 0])}).ok
    assert given == [pairs]


def test_a_torch_module_runs_in_evaluation_mode_and_is_left_as_it_was():
    module = torch.nn.Sequential(torch.nn.Dropout(0.9), torch.nn.BatchNorm1d(4))
    assert wb.verify(memory.model(lambda x: x)[0], module, X).ok
    assert not wb.verify(memory.model(lambda x: x + 1)[0], module, X).ok
    assert module.training and not module[1].running_mean.any()


def test_ragged_answers_are_compared_row_by_row():
    model = memory.model(lambda x: x, dims=[-1])[0]
    assert wb.verify(model, lambda rows: rows, [[1.0], [2.0, 3.0]]).ok
    assert wb.verify(model, [[1.0], [2.0]], [[1.0], [2.0, 3.0]]).differences["y"].note == "its shape is [2], not [1]"


def test_entities_agree_in_their_places_and_nearly_in_their_scores(models):
    def answers(end=3, score=0.90001):
        return [[{"entity_group": "PER", "word": "Ada", "start": 0, "end": end, "score": np.float32(score)}], []]

    texts = ["Ada ran", "nobody"]
    assert wb.verify(models["names"], answers(), texts).ok
    assert not wb.verify(models["names"], answers(end=2), texts).ok
    assert not wb.verify(models["names"], answers(score=0.8), texts).ok
    assert not wb.verify(models["names"], [[], []], texts).ok


@pytest.mark.parametrize("labels", [LABELS, [2, 0, 1, 2], np.eye(3)[[2, 0, 1, 2]], "truth"])
def test_evaluate_takes_names_or_numbers(models, labels):
    data = pd.DataFrame({"text": TEXTS, "truth": LABELS})
    found = wb.evaluate({"a": models["sentiment"], "b": models["hopeful"]}, data, labels, **QUICK)
    assert found.table[["accuracy", "agreement"]].T.to_dict("list") == {"a": [1, 1], "b": [0.75, 0.75]}
    assert found.table.loc["b", ["accuracy_low", "accuracy_high"]].tolist() == pytest.approx([0.3006, 0.9544], abs=1e-4)
    assert found.predictions.index.equals(data.index)


def test_verify_refuses_ready_answers_that_could_go_by_place_or_by_label():
    model = memory.model(lambda x: x, None)[0]
    table = pd.DataFrame(X)
    shuffled = table.loc[[2, 0, 1]]
    for reference in (table, model.map(table)):
        with pytest.raises(wb.InputError, match="different pandas indexes"):
            wb.verify(model, reference, shuffled)
    assert wb.verify(model, lambda rows: rows.reset_index(drop=True), shuffled).ok


def test_evaluate_times_each_model_on_the_same_requests_in_turns():
    order = []

    def model(name, seconds):
        return memory.model(lambda x: order.append((name, x[0, 0])) or x, lambda x: seconds)[0]

    found = wb.evaluate({"slow": model("slow", 0.02), "$fast$": model("fast", 0.002)}, X, [3, 3, 0], duration=0.2)
    table, count = found.table, found.table["requests"]["slow"]
    timed = order[-2 * count :]
    assert [row for name, row in timed if name == "slow"] == [row for name, row in timed if name == "fast"]
    assert {name for name, _ in timed[:count]} == {"slow", "fast"}
    assert table["p50_ms"]["slow"] >= 20 and table["p50_ms"]["$fast$"] >= 2
    assert table["throughput"]["slow"] <= 1000 / table["mean_ms"]["slow"] * 1.001
    points = [line.get_xydata()[0].tolist() for line in found.plot().lines]
    assert points == [[latency, pytest.approx(200 / 3)] for latency in table["p50_ms"]]
    assert "66.7%" in repr(found)


def test_evaluate_gives_no_latency_that_may_be_a_caches():
    models = {
        "plain": memory.model(lambda x: x)[0],
        "cached": memory.model(lambda x: x, response_cache={"enable": True})[0],
    }
    found = wb.evaluate(models, X, [3, 3, 3], **QUICK)
    assert found.table["p50_ms"].isna().tolist() == [False, True]
    assert "cached has no latency" in repr(found)
    assert "latency unknown" in found.plot().get_legend().texts[1].get_text()


def test_evaluate_with_your_own_names_or_rule(models):
    backwards = tasks.CLASSES[::-1]
    assert (
        wb.evaluate(models["hopeful"], TEXTS, [0, 2, 1, 0], names=backwards, **QUICK).table["accuracy"].item() == 0.75
    )
    found = wb.evaluate([models["sentiment"]], TEXTS, list("cabc"), names="abc", **QUICK)
    assert found.predictions["sentiment"].tolist() == list("cabc")
    data = {"text": "good", "text_pair": TEXTS}
    found = wb.evaluate(models["rerank"], data, [1, 0, 0, 0], predict=lambda result: result["score"] > 0.5, **QUICK)
    assert found.table["accuracy"].item() == 0.75


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([label.lower() for label in LABELS], {}, "'negative' is none of its classes"),
        ([*LABELS[:3], "GREAT"], {}, "'GREAT' is none of its classes"),
        (list("abcd"), {"outputs": "label"}, "no prediction is among the labels"),
        ([3, 1, 2, 3], {}, "Number the labels from 0"),
        (LABELS[:3], {}, "3 labels for 4 rows"),
        (pd.Series(LABELS), {}, "different pandas indexes"),
        (LABELS, {"duratoin": 1}, "Did you mean 'duration'"),
    ],
)
def test_labels_that_would_be_miscounted_are_refused(models, labels, options, message):
    with pytest.raises(wb.InputError, match=message):
        wb.evaluate({"a": models["sentiment"]}, TEXTS, labels, **options)


def test_class_numbers_need_one_order_of_the_classes(models):
    pair = [models["hopeful"], models["backwards"]]
    with pytest.raises(wb.InputError, match=r"'backwards'.*class . of 'hopeful'"):
        wb.evaluate(pair, TEXTS, [2, 0, 1, 2])
    for labels, names in ((LABELS, None), ([2, 0, 1, 2], tasks.CLASSES)):
        assert wb.evaluate(pair, TEXTS, labels, names=names, **QUICK).table["agreement"].tolist() == [1, 1]


def test_plots_take_a_classifiers_result(models):
    one, result = models["sentiment"].infer("bad"), models["sentiment"].map(TEXTS)
    ax = wb.plot.top_k(one, label="NEUTRAL")
    assert ticks(ax) == tasks.CLASSES
    assert [bar.get_width() for bar in ax.patches] == pytest.approx([80, 10, 10])
    for labels in (["POSITIVE", "NEGATIVE", "POSITIVE", "POSITIVE"], [2, 0, 2, 2]):
        ax = wb.plot.confusion(labels, result)
        assert (ticks(ax), ax.images[0].get_array().tolist()) == (tasks.CLASSES, [[1, 0, 0], [0, 0, 0], [0, 1, 2]])
    assert [text.get_text() for text in wb.plot.images(np.zeros((4, 8, 8)), result).texts] == LABELS


@pytest.mark.parametrize("listed", [(), ["stale", "names", "here"]])
def test_top_k_names_only_the_classes_that_it_is_sure_of(listed):
    outputs = {"label": np.array([[b"b"]], object), "score": np.float32([[0.9]]), "scores": np.float32([[0.8, 0.9, 0]])}
    result = wb.Result(outputs, "tags", 1.0)
    result.class_names = listed
    ax = wb.plot.top_k(result)
    assert (ticks(ax), [bar.get_width() for bar in ax.patches]) == (["b", "0", "2"], pytest.approx([90, 80, 0]))


def test_entities_are_marked_where_the_model_found_them(models):
    text = "é😀 Ada paid $5 and $6 to 東京 <b>Bob"
    result = models["names"].infer(text)
    for found in (result, result["entities"], result.to_pandas(), json.loads(result.text()[0, 0])):
        marked = wb.plot.entities(text, found)
        assert repr(marked) == "é😀 [Ada PER] paid $5 and $6 to 東京 <b>[Bob PER]"
    assert "<b>" not in marked._repr_html_() and "mathjax_ignore" in marked._repr_html_()
    assert {"Ada", " PER", "$5"} <= {label.get_text() for label in marked.plot().texts}
    texts = ["Ada", "nobody", "Bob"]
    assert repr(wb.plot.entities(texts, models["names"].map(texts), limit=2)) == "[Ada PER]\nnobody\n2 of 3 texts"
    with pytest.raises(wb.InputError, match="text that the model was given"):
        wb.plot.entities("Ada", result)


def test_nested_entities_and_long_text():
    found = [{"label": "LOC", "start": 8, "end": 12}, {"label": "ORG", "start": 0, "end": 12}]
    assert repr(wb.plot.entities("Bank of Peru.", found)) == "[Bank of [Peru LOC] ORG]."
    wb.plot.save(wb.plot.entities("Bank of Peru.", found), file := io.BytesIO())
    assert file.getvalue().startswith(b"\x89PNG")
    ax = plt.subplots()[1]
    assert wb.plot.entities("word " * 10**4, found, ax=ax) is ax
    assert ax.get_title("left") == "The first 40 lines"


@given(st.text(max_size=12), st.lists(st.tuples(st.integers(0, 12), st.integers(1, 12)), max_size=4))
def test_marking_keeps_the_text_and_labels_each_span_once(text, places):
    inside = {(start, end) for start, end in places if start < end <= len(text)}
    markup = wb.plot.entities(text, [{"label": "X", "start": start, "end": end} for start, end in inside])._repr_html_()
    bare, labels = re.subn("<span[^>]*>X</span>", "", markup)
    assert (unescape(re.sub("<[^>]*>", "", bare))[1:-1], labels) == (text, len(inside))
