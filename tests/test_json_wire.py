"""Tensors in JSON, and server-sent events."""

import contextlib
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import workbench as wb
from workbench.tensors import DTYPES, json_values, objects
from workbench.wire.server_events import EventReader


@given(st.sampled_from(sorted(DTYPES)), st.booleans(), st.data())
def test_a_tensor_comes_back_unchanged_or_is_refused(datatype, strict, data):
    if datatype == "BYTES":
        array = objects(data.draw(st.lists(st.binary() | st.text().map(str.encode), max_size=4)))
        is_plain = all(item.decode(errors="ignore").encode() == item for item in array)
    else:
        array = data.draw(arrays.arrays(DTYPES[datatype], st.integers(0, 6)))
        if datatype == "BF16":
            array = (array.view("u4") & 0xFFFF0000).view("f4")
        is_plain = np.isfinite(array).all()
    if strict and not is_plain:
        with pytest.raises(wb.InputError, match="gRPC"):
            json_values.to_values(array, datatype)
        return
    text = json_values.dumps(json_values.to_values(array, datatype, strict))
    back = json_values.from_values(json_values.loads(text), datatype, exact=True)
    assert (back.dtype, repr(back.tolist())) == (array.dtype, repr(array.tolist()))


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=2)


@given(st.sampled_from(sorted(DTYPES.keys() - {"BYTES"})), st.lists(SCALARS, max_size=3))
def test_any_values_are_read_as_they_are_or_refused(datatype, values):
    with contextlib.suppress(wb.FormatError, wb.ModelError):
        array = json_values.from_values([values], datatype, exact=True)
        assert array.tolist() == (list(map(float, values)) if array.dtype.kind == "f" else values)


@pytest.mark.parametrize(
    ("values", "datatype"),
    [([2.0**53], "INT64"), ([256], "UINT8"), ([2], "BOOL"), (["1"], "FP32"), ([1e39], "FP32"), ([1], "BYTES")],
)
def test_a_value_that_its_datatype_cannot_hold_is_an_error(values, datatype):
    with pytest.raises(wb.FormatError, match=datatype):
        json_values.from_values(values, datatype)


LINES = st.binary(max_size=8).map(lambda line: line.translate(None, b"\r\n"))


@given(
    st.lists(st.lists(LINES, min_size=1, max_size=3), max_size=4), st.sampled_from([b"\n", b"\r\n", b"\r"]), st.data()
)
def test_events_are_the_same_however_the_body_is_cut(events, newline, data):
    lines = []
    for event in events:
        lines += data.draw(st.lists(st.sampled_from([b": ping", b"event: reply", b"id: 1", b""]), max_size=2))
        lines += [*(b"data: " + line for line in event), b""]
    body = b"".join(line + newline for line in lines)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(body)), max_size=12)))
    reader = EventReader()
    read = [event for start, end in itertools.pairwise([0, *cuts, len(body)]) for event in reader.feed(body[start:end])]
    assert (read, reader.between_events) == ([b"\n".join(event) for event in events], True)
    assert (reader.feed(b"data: half"), reader.between_events) == ([], False)
