import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import zoo
from conftest import after, interrupt

import workbench as wb

DATA = np.arange(400, dtype=np.float32).reshape(100, 4) + 20
IDS = [list(range(1, n + 1)) for n in (3, 1, 5, 3, 2, 5, 9, 1, 1, 4, 7)]
MASK = [[1] * len(row) for row in IDS]


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        np.ndarray.tolist,
        np.asfortranarray,
        pd.DataFrame,
        iter,
        lambda x: {"x": x},
        lambda x: [{"x": row} for row in x],
        lambda x: pd.Series(list(x), index=range(100, 0, -1)),
        lambda x: pd.DataFrame({"id": range(100), "x": list(x)}),
    ],
)
def test_rows_return_in_order(client, form):
    np.testing.assert_array_equal(client["double"].map(form(DATA))["y"], DATA * 2)


def test_text_is_sorted_for_sending_only(client):
    texts = ["é" * (n * 7 % 23) for n in range(100)]
    assert client["shout"].map(texts).text()[:, 0].tolist() == [text + "!" for text in texts]


def test_ragged_rows_batch_by_shape(client):
    result = client["tokens"].map(IDS, MASK, concurrency=1)
    assert [row.tolist() for row in result["same"]] == IDS
    assert result["total"][:, 0].tolist() == list(map(sum, IDS))
    assert result["rows"][:, 0].tolist() == [IDS.count(row) for row in IDS]


def test_padding_is_kept_unless_trimmed(client):
    model, pad = client["tokens"], {"ids": 7, "mask": 0}
    padded = model.map(IDS, MASK, pad=pad)
    assert padded["same"][0].tolist() == [1, 2, 3, 7, 7, 7, 7, 7, 7]
    assert padded["same"][1].tolist() == [1]  # the shortest three make a batch of their own
    assert padded["total"][:, 0].tolist() == list(map(sum, IDS))
    assert [row.tolist() for row in model.map(IDS, MASK, pad=0, trim="same")["same"]] == IDS
    with pytest.raises(wb.InputError, match="cannot cut output 'total'"):
        model.map(IDS, MASK, pad=0, trim="total")
    assert client["double"].map([[1], [1, 2]], pad=0)["y"].tolist() == [[2, 0, 0, 0], [2, 4, 0, 0]]


def test_a_row_is_a_whole_request_without_batching(client):
    assert client["echo"].map({"INT8": [[1, 2], [3, 4]]})["int8"].tolist() == [[1, 2], [3, 4]]
    assert [row.tolist() for row in client["echo"].map({"BYTES": [["a"], ["b", "c"]]}).text()] == [["a"], ["b", "c"]]


def test_a_refused_row_is_named_and_the_finished_ones_are_kept(client):
    data, model = DATA.copy(), client["double"]
    data[61] = 13
    with pytest.raises(wb.ModelError, match=r"row 61: .*unlucky") as caught:
        model.map(data)
    partial = caught.value.partial
    assert caught.value.row == 61
    assert partial is model.partial
    assert set(range(61)) <= set(partial.rows) <= set(range(100)) - {61}
    np.testing.assert_array_equal(partial["y"], data[partial.rows] * 2)


@pytest.mark.parametrize(
    ("name", "data", "options", "message"),
    [
        ("shout", [["a"] * 20_000 + [None]], {}, "row 20000"),
        ("shout", ["text"], {}, "Put it in a list"),
        ("double", [[]], {}, "empty"),
        ("double", [[[1] * 4, [1] * 3]], {}, "row 1: expected"),
        ("double", [DATA], {"batch_size": 9}, "max_batch_size of 8"),
        ("tokens", [IDS, MASK[1:]], {}, "different numbers of rows"),
        ("tokens", [IDS, MASK], {"pad": {"idz": 0}}, "Did you mean 'ids'"),
        ("tokens", [IDS, MASK], {"pad": 0.5}, "pad="),
        ("total", [[1]], {}, "stateful"),
    ],
)
def test_bad_data(http, name, data, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        http[name].map(*data, **options)


def test_a_reply_with_too_few_rows_is_never_spread_over_the_others(http):
    data = np.full((8, 4), 4.0)
    data[:, 1] = range(8)
    np.testing.assert_array_equal(http["liar"].map(data)["y"], data)  # right once the rows go one by one


def test_an_interrupt_keeps_the_finished_rows(client):
    model, started = client["sleep"], time.monotonic()
    with after(0.3, interrupt), pytest.raises(KeyboardInterrupt) as caught:
        model.map(np.full(40_000, 0.01))
    assert time.monotonic() - started < 10
    assert 0 < len(caught.value.partial.rows) == len(caught.value.partial["slept"]) < 40_000
    assert model.infer(0)["slept"].item() == 0


def test_progress_shows_rows(http, capsys):
    http["sleep"].map(np.full(40, 0.03), progress=True)
    assert "/40" in capsys.readouterr().err


def test_two_threads_keep_their_own_partial_results(http):
    model, both_failed = http["double"], threading.Barrier(2)

    def fail_at(row):
        data = DATA + 1000 * row
        data[row] = 13
        with pytest.raises(wb.ModelError):
            model.map(data, batch_size=1, concurrency=1)
        both_failed.wait()
        np.testing.assert_array_equal(model.partial["y"], data[:row] * 2)
        return len(model.partial.rows)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(fail_at, (3, 7))) == [3, 7]
    assert len(model.partial.rows) in (3, 7)  # this thread has run no map of its own


@pytest.mark.parametrize("form", [list, pd.Series, lambda texts: [{"text": text} for text in texts]])
def test_memory_is_flat_when_the_first_row_is_short(repo, form):
    source = "def infer(text): return np.array([len(row[0]) for row in text])"
    zoo.add_python(repo, "length", source, {"text": (str, [1])}, {"n": ("INT64", [1])}, max_batch_size=1024)
    data = form(["a", *["x" * 2**20] * 400])
    with wb.local(repo.path / "length", workers=1) as model:
        tracemalloc.start()
        lengths = model.map(data)["n"]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert lengths[:, 0].tolist() == [1] + [2**20] * 400
    assert peak < 2**27


def test_memory_beyond_data_and_result_is_flat(repository):
    extra = []
    with wb.local(repository.path / "add/1/model.onnx", workers=1) as model:
        for rows in (100_000, 1_000_000):
            data = np.ones((rows, 4))
            tracemalloc.start()
            result = model.map(data, batch_size=1024)
            extra.append(tracemalloc.get_traced_memory()[1] - result["y"].nbytes)
            tracemalloc.stop()
    assert extra[1] < extra[0] + 2e6
