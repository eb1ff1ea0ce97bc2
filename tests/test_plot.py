"""The data behind the plots; nbval does not compare pictures."""

import io
import itertools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgba
from PIL import Image

import workbench as wb
from workbench.plot.canvas import GREEN


@pytest.fixture(autouse=True)
def drawn():
    yield
    for number in plt.get_fignums():
        plt.figure(number).savefig(io.BytesIO(), dpi=30)
    plt.close("all")


def texts(artists):
    return [artist.get_text() for artist in artists]


def test_mistakes_are_marked_and_never_left_out():
    ax = wb.plot.images(np.zeros((5, 3, 8, 8)), np.eye(3)[[0, 1, 2, 0, 2]], [0, 1, 2, 0, 1], names="abc", limit=2)
    assert texts(ax.texts) == ["c, not b", "a"]
    assert (len(ax.patches), ax.get_title("left")) == (1, "4 of 5 right; 2 shown, mistakes first")
    with pytest.raises(wb.InputError, match="one entry for each row"):
        wb.plot.images(np.zeros((5, 8, 8)), [1, 2])


def test_top_k_takes_logits_or_probabilities():
    for scores in ([[0.2, 0.7, 0.1]], np.log([2, 7, 1])):
        ax = wb.plot.top_k(scores, 2, names=["$a_", "$b$", "c"])
        assert [bar.get_width() for bar in ax.patches] == pytest.approx([70, 20])


def test_confusion_has_the_truth_down_the_side():
    given = plt.subplots()[1]
    assert wb.plot.confusion([0, 0, 1], [0, 1, 1], ax=given) is given
    assert given.images[0].get_array().tolist() == [[1, 1], [0, 1]]


def test_embeddings():
    vectors = np.array([[2.0, 0, 0], [0, 3, 0], [1, 0, 0]])
    assert wb.plot.similarity(vectors, list("abc")).images[0].get_array()[0].tolist() == [1, 0, 1]
    ax = wb.plot.embeddings(vectors, ["x", "y", "x"], texts=list("abc"))
    first, third = ax.collections[0].get_offsets()
    assert np.linalg.norm(first - third) == pytest.approx(1)
    assert texts(ax.get_legend().texts) == ["x", "y"]


def test_latencies(http):
    values = np.arange(1.0, 102)
    ax = wb.plot.histogram(values)
    assert (sum(bar.get_height() for bar in ax.patches), texts(ax.get_legend().texts)) == (
        101,
        ["p50: 51 ms", "p99: 100 ms"],
    )
    assert np.interp(1, *wb.plot.percentiles({"a": values}).lines[1].get_data()) == pytest.approx(91, abs=0.1)
    crowd = np.ones(100_001)
    crowd[777] = 9
    assert wb.plot.timeline(crowd).collections[0].get_offsets()[:, 1].max() == 9
    for data, dots in (([[1] * 4, [13] * 4], [5, 5]), ([[13] * 4], [10])):
        axes = wb.bench(http["double"], data, requests=10, warmup=0).plot().figure.axes
        assert [len(group.get_offsets()) for group in axes[2].collections] == dots
        assert all("(ms)" in ax.get_xlabel() + ax.get_ylabel() for ax in axes)


LEVELS = [str(2**power) for power in range(7)]
FLAT = np.linspace(10, 11, 7)
CLOUD = np.random.default_rng(0).normal(size=(80, 4))
CROWDED = {
    "histogram": lambda: wb.plot.histogram(np.linspace(4, 5, 400)),
    "percentiles": lambda: wb.plot.percentiles({"fp32": FLAT, "a long name for a model, " * 2: 2 * FLAT}),
    "curve": lambda: wb.plot.curve([10, 20, 30, 40, 900, 990, 1000], {"p50": FLAT, "p99": 2 * FLAT}, LEVELS, knee=4),
    "breakdown": lambda: wb.plot.breakdown(LEVELS, {"network and client": FLAT, "compute": FLAT}),
    "trials": lambda: wb.plot.trials(100 * FLAT, FLAT, 10.5, {"start": 0, "best": 3}),
    "texts": lambda: wb.plot.embeddings(CLOUD, np.arange(80) % 3, texts=["A sentence of some length."] * 80),
    "groups": lambda: wb.plot.embeddings(CLOUD, [f"intent {row}" for row in range(80)]),
}


@pytest.mark.parametrize("name", CROWDED)
def test_legends_and_texts_cover_neither_the_data_nor_each_other(name):
    ax = CROWDED[name]()
    figure = ax.figure
    figure.draw_without_rendering()
    legend = ax.get_legend().get_window_extent()
    assert not legend.overlaps(ax.bbox)
    assert figure.bbox.contains(*legend.p0) and figure.bbox.contains(*legend.p1)
    assert ax.bbox.width > 0.4 * figure.bbox.width and ax.bbox.height > 0.6 * figure.bbox.height
    shown = [text for text in ax.texts if text.get_visible()]
    boxes = [legend, *(text.get_window_extent() for text in (ax.xaxis.label, *shown))]
    assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))
    assert len(shown) >= min(len(ax.texts), len(LEVELS))


def test_the_diagram_of_an_ensemble(repository):
    assert set(texts(repository["chain"].plot().texts)) == {"x", "add", "y", "double", "double_y", ""}


PICTURES = np.arange(3 * 36, dtype="f4").reshape(3, 1, 6, 6)
SCORES = np.float32([[5, 0, 0], [0, 5, 0], [0, 5, 0]])  # against the labels 0, 1 and 2, the last is wrong
PETS = ["cat", "dog", "fox"]


def result(rows=None, **outputs):
    made = wb.Result(outputs, "m", 1.0)
    made.rows = None if rows is None else np.array(rows)
    return made


def captions(ax):
    return [text.replace("\n", " ") for text in texts(ax.texts)]


@pytest.mark.parametrize(
    ("predictions", "labels"),
    [
        (result(logits=SCORES), [0, 1, 2]),
        (SCORES[:, None], np.array([[0], [1], [2]])),
        (SCORES, np.eye(3)),
        (SCORES, [0.0, 1.0, 2.0]),
        (SCORES, np.array([[b"cat"], [b"dog"], [b"fox"]], object)),
        (SCORES, ["0", "1", "2"]),
        (result(label=np.array([[b"cat"], [b"dog"], [b"dog"]], object)), PETS),
        (pd.DataFrame(SCORES, index=[2, 0, 1]), pd.Series(PETS, index=[2, 0, 1], dtype="category")),
        (pd.Series(list(SCORES), index=list("abc")), pd.Series([0, 1, 2], index=[7, 8, 9], dtype="Int64")),
        (pd.Series([0, 1, 1]), pd.get_dummies(PETS)),
    ],
)
def test_every_form_of_predictions_and_labels_gives_the_same_picture(predictions, labels):
    ax = wb.plot.images(PICTURES, predictions, labels, names=PETS)
    assert (ax.get_title("left"), captions(ax)) == ("2 of 3 right", ["cat", "dog", "dog, not fox"])
    ax = wb.plot.confusion(labels, predictions, names=PETS)
    assert ax.images[0].get_array().tolist() == [[1, 0, 0], [0, 1, 0], [0, 1, 0]]
    assert texts(ax.get_yticklabels()) == PETS


def test_torch_tensors():
    import torch

    scores = torch.tensor(SCORES, dtype=torch.bfloat16, requires_grad=True)
    ax = wb.plot.images(list(torch.tensor(PICTURES, requires_grad=True)), scores, list(torch.arange(3)))
    assert captions(ax) == ["0", "1", "1, not 2"]
    assert wb.plot.top_k(scores[1], 1, label=torch.tensor(1)).patches[0].get_facecolor() == to_rgba(GREEN)
    assert wb.plot.similarity(scores).images[0].get_array()[1].tolist() == [0, 1, 1]


def test_the_servers_own_ranking_is_a_prediction(http):
    ranked = http["double"].infer([[1, 2, 3, 4], [9, 1, 2, 3], [1, 9, 2, 3]], top_k=2)
    assert captions(wb.plot.images(PICTURES, ranked, ["d", "a", "c"])) == ["d", "a", "b, not c"]
    assert wb.plot.confusion([3, 0, 2], ranked).get_title("left") == "Accuracy 66.7% on 3 rows"


@pytest.mark.parametrize(
    ("predictions", "labels", "options", "message"),
    [
        (np.float32([[-1.5], [0.2], [3.1]]), [0, 1, 1], {}, "logits > 0"),
        (np.float32([[-1], [2], [3]]), [0, 1, 1], {}, "logits > 0"),
        (np.zeros((3, 4, 3)), [0, 1, 2], {}, r"got the shape \[3, 4, 3\]"),
        (np.array([[2, 0], [1, 2], [0, 1]]), [2, 1, 0], {}, "best classes in order"),
        (np.full((3, 3), np.nan), [0, 0, 0], {}, "NaN"),
        (result(a=SCORES, b=SCORES), [0, 1, 2], {}, r"\['a', 'b'\]. Choose one"),
        (SCORES, PETS, {}, "Pass names="),
        (SCORES, ["cat", "dog", "cow"], {"names": PETS}, "'cow'.*not among names="),
        (SCORES, [0, 1, 2], {"names": ["background", *PETS]}, "4 names, and there are 3 classes"),
        (SCORES, [1, 2, 3], {}, "Number the labels from 0"),
        (SCORES, [[1, 1, 0], [0, 1, 0], [0, 0, 1]], {}, "row 0 .* not one-hot"),
        (SCORES, pd.Series(["cat", None, "fox"]), {"names": PETS}, "in row 1"),
    ],
)
def test_what_would_be_miscounted_is_refused(predictions, labels, options, message):
    with pytest.raises(wb.InputError, match=message):
        wb.plot.images(PICTURES, predictions, labels, **options)
    with pytest.raises(wb.InputError, match=message):
        wb.plot.confusion(labels, predictions, **options)
    assert plt.get_fignums() == []


def test_a_partial_result_picks_its_own_rows():
    partial = result([0, 2], y=SCORES[[0, 2]])
    ax = wb.plot.images(PICTURES, partial, [0, 1, 2])
    assert (ax.get_title("left"), captions(ax)) == ("1 of 2 right (partial result)", ["0", "1, not 2"])
    assert texts(wb.plot.similarity(partial, PETS).get_yticklabels()) == ["cat  0", "fox  2"]


def test_pictures_from_files_bytes_and_read_inputs(tmp_path):
    paths = [tmp_path / "1.png", tmp_path / "2.png"]
    Image.new("RGB", (8, 6), "red").save(paths[0])
    Image.new("RGB", (5, 7), "white").convert("P").save(paths[1])

    def read(datatype, dims):
        return wb.read_inputs(
            tmp_path, wb.Config.from_specs(inputs={"x": (datatype, dims)}, outputs={"y": ("FP32", [1])})
        )

    for pictures in (
        paths,
        pd.Series(map(str, paths), index=[1, 0]),
        [path.read_bytes() for path in paths],
        [Image.open(io.BytesIO(path.read_bytes())) for path in paths],
        read("BYTES", [1]),
        read("FP32", [3, 8, 8]),
        read("UINT8", [-1, -1, 3]),
    ):
        ax = wb.plot.images(pictures)
        assert [image.get_array()[0, 0].tolist() for image in ax.images] == [[1, 0, 0], [1, 1, 1]]
    with pytest.raises(wb.FormatError, match="read_inputs"):
        wb.plot.images(tmp_path)


def test_top_k_takes_a_result_and_a_label_by_name():
    names = pd.Series([b"cat", b"dog", b"fox"], index=[4, 5, 6])
    ax = wb.plot.top_k(result(y=np.float32([[0.2, 0.7, 0.1]])), names=names, label="cat")
    assert texts(ax.get_yticklabels()) == ["dog", "cat", "fox"]
    assert [bar.get_facecolor() == to_rgba(GREEN) for bar in ax.patches] == [False, True, False]
    with pytest.raises(wb.InputError, match=r"\[1 - p, p\]"):
        wb.plot.top_k([[0.3]])


def test_every_row_of_embeddings_is_drawn_and_named():
    words = {"text": np.array([[b"a"], [b"b"], [b"c"]], object)}
    ax = wb.plot.embeddings(result(y=SCORES[:, None]), pd.Series(["_x", None, "_x"], index=[2, 1, 0]), texts=words)
    assert [len(dots.get_offsets()) for dots in ax.collections] == [2, 1]
    assert (texts(ax.texts), texts(ax.get_legend().texts)[0]) == (["a", "b", "c"], "_x")


def test_a_large_confusion_matrix_names_its_classes_and_claims_no_perfection():
    labels = np.tile(np.arange(100, 140), 100)
    ax = wb.plot.confusion(labels, [101, *labels[1:]])
    assert texts(ax.get_yticklabels())[:2] == ["100", "102"]
    assert ax.get_title("left") == "Accuracy 99.9% on 4000 rows"


def test_saving_names_the_format_rightly_and_replaces_nothing_unasked(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name, start in (("a.png", b"\x89PNG"), ("a.PDF", b"%PDF"), ("a.svg", b"<?xml"), ("a", b"\x89PNG")):
        wb.plot.save(wb.plot.panels(1), f"~/{name}")
        assert (tmp_path / name).read_bytes().startswith(start)
    before = (tmp_path / "a.png").read_bytes()
    ax = wb.plot.images(["~/a.png"])
    for path, message in (("~/a.png", "overwrite=True"), ("~/a.docx", "as .docx"), ("s3://bucket/a.png", "URL")):
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.plot.save(ax, path)
    assert (tmp_path / "a.png").read_bytes() == before
    wb.plot.save(ax, "~/a.png", overwrite=True)
    assert (tmp_path / "a.png").read_bytes() != before
