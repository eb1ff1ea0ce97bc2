"""The data behind the plots; nbval does not compare pictures."""

import io

import matplotlib.pyplot as plt
import numpy as np
import pytest

import workbench as wb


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


def test_the_diagram_of_an_ensemble(repository):
    assert set(texts(repository["chain"].plot().texts)) == {"x", "add", "y", "double", "double_y", ""}
