"""How `map` cuts, sends and reassembles rows, on an endpoint in memory."""

import collections

import memory
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from workbench.client.reloads import alike

DATA = np.arange(400, dtype=np.float32).reshape(100, 4)


def two_inputs(function, dims=(1,)):
    inputs = [{"name": name, "data_type": "TYPE_FP32", "dims": list(dims)} for name in "ab"]
    return memory.model(function, dims=dims, input=inputs)[0]


def sizes(endpoint):
    return [len(request["x"]) for request in endpoint.requests]


@given(
    rows=st.lists(st.lists(st.integers(1, 99), min_size=1, max_size=5), min_size=1, max_size=40),
    batch_size=st.integers(1, 8),
    concurrency=st.integers(1, 5),
    padding=st.sampled_from([{}, {"pad": 0, "trim": "y"}]),
)
def test_each_row_is_sent_once_and_comes_back_in_its_place(rows, batch_size, concurrency, padding):
    model, endpoint = memory.model(lambda x: x + 1, dims=[-1])
    result = model.map(rows, batch_size=batch_size, concurrency=concurrency, **padding)
    assert [row.tolist() for row in result["y"]] == [[value + 1 for value in row] for row in rows]
    assert sum(sizes(endpoint)) == len(rows)
    assert max(sizes(endpoint)) <= batch_size


def test_batches_are_as_full_as_the_model_allows():
    model, endpoint = memory.model(lambda x: x)
    model.map(DATA)
    assert sizes(endpoint) == [8] * 12 + [4]


def test_a_row_is_a_whole_request_for_a_model_that_does_not_batch():
    model, endpoint = memory.model(lambda x: x[::-1], max_batch_size=0)
    np.testing.assert_array_equal(model.map(DATA)["y"], DATA[:, ::-1])
    assert {request["x"].shape for request in endpoint.requests} == {(4,)}


def test_rows_of_like_length_are_padded_together():
    model, endpoint = memory.model(lambda x: x, dims=[-1])
    model.map([[1] * length for length in (1, 9, 2, 8)], pad=0, batch_size=2)
    assert [request["x"].shape for request in endpoint.requests] == [(2, 9), (2, 2)]


@pytest.mark.parametrize("bad", [0, 37, 99])
def test_a_refused_row_is_found_and_the_rows_before_it_are_kept(bad):
    def refuse_one(x):
        if DATA[bad, 0] in x[:, 0]:
            raise wb.ModelError("not this one")
        return x

    model, _ = memory.model(refuse_one)
    with pytest.raises(wb.ModelError, match=f"row {bad}: not this one") as caught:
        model.map(DATA)
    partial = caught.value.partial
    assert caught.value.row == bad
    assert set(range(bad)) <= set(partial.rows) <= set(range(100)) - {bad}
    np.testing.assert_array_equal(partial.get("y", DATA[:0]), DATA[partial.rows])


def test_a_refused_size_is_halved_once_and_kept():
    def three_at_most(x):
        if len(x) > 3:
            raise wb.ModelError("too many rows")
        return x

    model, endpoint = memory.model(three_at_most)
    with pytest.warns(wb.WorkbenchWarning, match="batch_size=2"):
        np.testing.assert_array_equal(model.map(DATA, concurrency=1)["y"], DATA)
    assert set(sizes(endpoint)[8:]) == {2}


def test_a_server_that_is_away_is_tried_as_often_as_asked():
    def away_twice(x):
        if len(endpoint.requests) <= 2:
            raise wb.UnavailableError("away")
        return x

    model, endpoint = memory.model(away_twice)
    with pytest.raises(wb.UnavailableError):
        model.map(DATA, retries=1, concurrency=1)
    assert len(endpoint.requests) == 2
    endpoint.requests.clear()
    np.testing.assert_array_equal(model.map(DATA, retries=2, concurrency=1)["y"], DATA)


def test_a_request_that_ran_out_of_time_is_not_sent_again():
    model, endpoint = memory.model(lambda x: x, seconds=lambda x: 5)
    with pytest.raises(wb.DeadlineError):
        model.map(DATA[:8], timeout=0.05)
    assert len(endpoint.requests) == 1


def test_rows_of_another_version_are_never_kept():
    def replace_midway(x):
        endpoint.served_version = "2" if len(endpoint.requests) > 3 else "1"
        return x

    model, endpoint = memory.model(replace_midway)
    with pytest.raises(wb.WorkbenchError, match="version 2") as caught:
        model.map(DATA, concurrency=1, retries=0)
    assert caught.value.partial.rows.tolist() == list(range(24))


def test_trim_is_told_which_input_to_follow_when_their_lengths_differ():
    model = two_inputs(lambda a, b: b, dims=[-1])
    data = {"a": [[1], [1, 2, 3]], "b": [[4, 5, 6], [7]]}
    with pytest.raises(wb.InputError, match="cannot tell which input's lengths"):
        model.map(data, pad=0, trim="y")
    assert [row.tolist() for row in model.map(data, pad=0, trim={"y": "b"})["y"]] == data["b"]
    with pytest.raises(wb.WorkbenchError, match="padded input 'c'"):
        model.map(data, pad=0, trim={"y": "c"})


def test_trim_follows_the_only_input_that_fits():
    data = {"a": [[1], [1, 2]], "b": [[4, 5, 6], [7]]}
    result = two_inputs(lambda a, b: b, dims=[-1]).map(data, pad=0, trim="y")
    assert [row.tolist() for row in result["y"]] == data["b"]


def test_trim_does_not_cut_an_output_that_may_follow_an_unpadded_input():
    with pytest.raises(wb.InputError, match="cannot tell"):
        two_inputs(lambda a, b: b, dims=[-1]).map(a=[[1], [1, 2]], b=[[4, 5], [6, 7]], pad=0, trim="y")


@pytest.mark.parametrize("index", [False, True])
def test_named_tuples_go_by_their_names(index):
    model, frame = two_inputs(lambda a, b: a - b), pd.DataFrame({"b": [1.0, 2], "a": [10.0, 20]})
    assert model.map(frame.itertuples(index))["y"].tolist() == [[9], [18]]
    assert model.infer(next(frame.itertuples(index)))["y"].tolist() == [[9]]
    with pytest.raises(wb.WorkbenchError, match="no column is named after an input"):
        model.map([collections.namedtuple("Row", "first second")(1, 2)])


def test_a_label_beside_a_row_is_left_out_and_a_pair_of_values_is_a_row():
    model, _ = memory.model(lambda x: x)
    np.testing.assert_array_equal(model.map(zip(DATA, range(100), strict=True))["y"], DATA)
    pairs, _ = memory.model(lambda x: x, dims=[2], datatype="BYTES")
    assert pairs.map([("question", "answer")]).text().tolist() == [["question", "answer"]]


def test_series_whose_labels_are_in_another_order_are_refused():
    rows = [pd.Series({"a": 1, "b": 2}), pd.Series({"b": 2, "a": 1})]
    model, _ = memory.model(lambda x: x, dims=[2])
    for call in (model.infer, model.map):
        with pytest.raises(wb.InputError, match="row 1: its labels are in another order"):
            call(rows)
    assert model.map(pd.DataFrame(rows))["y"].tolist() == [[1, 2], [1, 2]]


@pytest.mark.parametrize("option", [{"outputs": 1}, {"parameters": [("a", 1)]}])
def test_an_option_of_the_wrong_kind_is_named(option):
    with pytest.raises(wb.InputError, match=next(iter(option))):
        memory.model(lambda x: x)[0].map(DATA, **option)


def test_the_index_of_a_named_tuple_is_no_feature():
    model, frame = memory.model(lambda x: x, dims=[-1])[0], pd.DataFrame({"p": [5.0], "q": [6.0]})
    assert model.map(frame.itertuples(index=False))["y"].tolist() == [[5, 6]]
    with pytest.raises(wb.InputError, match="begins with its index"):
        model.map(frame.itertuples())


@pytest.mark.parametrize("method", ["infer", "map"])
def test_an_arrow_table_keeps_its_integers_and_its_gaps(method):
    integers = getattr(memory.model(lambda x: x, dims=[2], datatype="INT64")[0], method)
    assert integers(pa.table({"id": [2**53 + 1], "amount": [2.0]}))["y"].tolist() == [[2**53 + 1, 2]]
    floats = getattr(memory.model(lambda x: x, dims=[1])[0], method)
    for gap in (pa.table({"x": [1, None]}), pa.array([1.0, None]), pa.table({"x": [[1.0], [None]]})):
        with pytest.raises(wb.InputError, match="row 1: the value None is not a number"):
            floats(gap)


def test_what_has_no_rows_by_place_is_refused_with_the_way_to_them():
    import dask.dataframe
    import torch

    model, _ = memory.model(lambda x: x)
    with pytest.raises(wb.InputError, match=r"data\.compute\(\)"):
        model.map(dask.dataframe.from_pandas(pd.DataFrame(DATA), npartitions=2))
    loader = torch.utils.data.DataLoader(torch.from_numpy(DATA), batch_size=4)
    with pytest.raises(wb.InputError, match=r"\.dataset"):
        model.map(loader)
    np.testing.assert_array_equal(model.map(loader.dataset)["y"], DATA)
    for call in (model.infer, model.map):
        with pytest.raises(wb.InputError, match="to_dense"):
            call(loader.dataset.to_sparse())


def test_a_few_long_rows_do_not_make_the_short_ones_of_their_batch_long():
    shapes = []

    def note(x):
        shapes.append(x.shape)
        return x

    rows = [[1] * length for length in [10] * 6 + [400, 390]]
    model = memory.model(note, dims=[-1])[0]
    assert [row.tolist() for row in model.map(rows, pad=0, trim="y")["y"]] == rows
    assert sorted(shapes) == [(2, 400), (6, 10)]


def test_a_large_column_does_not_hide_a_change_in_a_small_one():
    before = {"y": np.array([[1e6, 0.25], [1e6, 0.5]], np.float32)}
    assert alike(before, {"y": before["y"] * np.float32(1 + 1e-6)})
    assert not alike(before, {"y": before["y"] + np.float32([0, 0.1])})
