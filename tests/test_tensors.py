import struct

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tritonclient.utils import serialize_byte_tensor

import workbench as wb
from workbench.tensors import DTYPES, convert
from workbench.tensors.shapes import misfit
from workbench.tensors.signature import Signature

NUMERIC = [name for name in DTYPES if name not in ("BYTES", "BF16")]


def test_literal_bytes():
    assert wb.encode_bytes(["héllo", b"", b"a\0"]) == b"\6\0\0\0h\xc3\xa9llo\0\0\0\0\2\0\0\0a\0"
    assert wb.encode(np.array([[1, 2]], ">i2").T) == b"\1\0\2\0"
    assert wb.encode([1.0], "BF16") == b"\x80\x3f"
    assert wb.encode(["a\0"]) == b"\2\0\0\0a\0"
    assert wb.decode(b"\0\0\x80\x3f", "FP32", [1, 1]).tolist() == [[1.0]]


@given(st.lists(st.binary(max_size=40), min_size=1))
def test_bytes_round_trip_and_agree_with_tritonclient(items):
    raw = wb.encode_bytes(items)
    assert raw == serialize_byte_tensor(np.array(items, object)).item()
    assert wb.decode_bytes(raw).tolist() == items


@given(st.lists(st.binary(max_size=8), max_size=5), st.data())
def test_damaged_bytes_are_refused_or_decode_to_exactly_themselves(items, data):
    raw = bytearray(wb.encode_bytes(items))
    at = data.draw(st.integers(0, len(raw)))
    raw[at : at + data.draw(st.integers(0, 4))] = data.draw(st.binary(max_size=4))
    try:
        decoded = wb.decode_bytes(raw)
    except wb.FormatError as error:
        assert "byte" in str(error)
    else:
        assert wb.encode_bytes(decoded) == raw


def test_bytes_decoder_checks_lengths_and_count():
    with pytest.raises(wb.FormatError, match="states 4294967295 bytes, but 1 remain"):
        wb.decode_bytes(struct.pack("<I", 2**32 - 1) + b"a")
    with pytest.raises(wb.FormatError, match="2 BYTES elements expected, 1 received"):
        wb.decode(b"\0\0\0\0", "BYTES", [2])


@given(
    st.sampled_from(NUMERIC).flatmap(lambda t: arrays.arrays(DTYPES[t], arrays.array_shapes(min_dims=0, min_side=0)))
)
def test_arrays_round_trip(array):
    decoded = wb.decode(wb.encode(array.T), array.dtype, array.T.shape)
    assert decoded.tobytes() == array.T.tobytes()
    assert decoded.flags.writeable


EDGES = [
    sign * 2**power + step
    for sign in (1, -1)
    for power in (0, 7, 8, 11, 16, 24, 31, 32, 53, 63, 64)
    for step in (-1, 0, 1)
]


@pytest.mark.parametrize("target", NUMERIC)
def test_an_integer_converts_exactly_or_not_at_all(target):
    for value in EDGES:
        if DTYPES[target].kind == "f":
            with np.errstate(over="ignore"):
                fits = DTYPES[target].type(value).item() == value
        else:
            fits = (
                value in (0, 1)
                if target == "BOOL"
                else np.iinfo(DTYPES[target]).min <= value <= np.iinfo(DTYPES[target]).max
            )
        sources = [[value], np.array([value], object)]
        sources += [
            np.array([value], kind) for kind in ("i8", "u8") if np.iinfo(kind).min <= value <= np.iinfo(kind).max
        ]
        for source in sources:
            if fits:
                assert convert(source, target).item() == value
            else:
                with pytest.raises(wb.InputError, match=str(value)):
                    convert(source, target)


@given(st.floats(), st.sampled_from(NUMERIC))
def test_a_float_only_ever_rounds(value, target):
    try:
        result = convert(np.array([value]), target).item()
    except wb.InputError:
        assert value not in (0, 1)
    else:
        assert np.isfinite(result) == np.isfinite(value)
        assert DTYPES[target].kind == "f" or result == value


@given(st.floats(width=32, min_value=-(2.0**127), max_value=2.0**127))
def test_bf16_rounds_to_nearest_even(value):
    assert wb.encode([value], "BF16") == np.float32(value).astype(ml_dtypes.bfloat16).tobytes()


@pytest.mark.parametrize(
    ("value", "target", "expected"),
    [
        ([2**53 + 1, 1.0], "INT64", [2**53 + 1, 1]),
        ([2**64 - 1, 1], "UINT64", [2**64 - 1, 1]),
        (pd.DataFrame({"a": [2**53 + 1], "b": [1.0]}), "INT64", [[2**53 + 1, 1]]),
        (pd.Series([[1, 2], [3, 4]]), "INT8", [[1, 2], [3, 4]]),
        (pd.Series([1, 2], dtype="Int64"), "FP32", [1, 2]),
        (torch.ones(2, requires_grad=True), "FP64", [1, 1]),
        (torch.ones(1, dtype=torch.bfloat16), "FP32", [1]),
        (np.array(["a"], np.dtypes.StringDType()), "BYTES", [b"a"]),
        (["a", b"b", np.str_("c")], "BYTES", [b"a", b"b", b"c"]),
    ],
)
def test_accepted_forms(value, target, expected):
    assert convert(value, target).tolist() == expected


@pytest.mark.parametrize(
    ("value", "target", "message"),
    [
        ([1e39], "FP32", "too large"),
        ([7e4], "FP16", "too large"),
        ([1, None], "FP32", "None is not a number"),
        (["1"], "INT32", "not a number"),
        ([1j], "FP32", "expected numbers"),
        (pd.Series([1, None], dtype="Int64"), "INT64", "not a number"),
        (np.ma.array([1, 2], mask=[0, 1]), "INT64", "masked"),
        ([3], "BYTES", "not valid text"),
        (["\ud800"], "BYTES", "not valid text"),
        ([["a", "b"], ["c"]], "BYTES", "row 1 has shape"),
        ([[[1], [2]], [[3], [4, 5]]], "INT32", "row 1, 1 has shape"),
    ],
)
def test_refused_forms(value, target, message):
    with pytest.raises(wb.InputError, match=message):
        convert(value, target)


@pytest.mark.parametrize(
    ("batch", "dims", "shape", "sent"),
    [
        (8, [4], (4,), (1, 4)),
        (8, [4], (3, 4), (3, 4)),
        (8, [-1], (5,), (1, 5)),
        (8, [1], (), (1, 1)),
        (8, [1], (5,), (5, 1)),
        (8, [1, 28, 28], (28, 28), (1, 1, 28, 28)),
        (8, [1, 28, 28], (5, 28, 28), (5, 1, 28, 28)),
        (8, [28, 28, 1], (5, 28, 28), (5, 28, 28, 1)),
        (0, [-1], (5,), (5,)),
        (0, [1, 4], (4,), (1, 4)),
        (8, [1, 28, 28], (784,), None),
        (8, [1, 28, 28], (5, 28, 28, 1), None),
        (8, [3, 4], (4, 3), None),
        (8, [3, -1, -1], (8, 3), None),
        (0, [4], (1, 4), None),
    ],
)
def test_only_axes_of_size_one_are_supplied(batch, dims, shape, sent):
    signature = Signature({"max_batch_size": batch, "input": [{"name": "x", "data_type": "TYPE_FP32", "dims": dims}]})
    if sent is None:
        with pytest.raises(wb.InputError, match="expected shape"):
            signature.fit([np.zeros(shape)])
    else:
        assert signature.fit([np.zeros(shape)])[0]["x"].shape == sent


@pytest.mark.parametrize(
    ("value", "datatype", "message"),
    [
        ([16777217, 0.5], "FP32", "16777217"),
        ([[0.5], [2049]], "FP16", "2049"),
        ([0.5, np.int16(257)], "BF16", "257"),
        ([2**53 + 1, float("nan")], "FP64", "9007199254740993"),
        ([np.array([16777217]), np.array([0.5])], "FP32", "16777217"),
        ([np.ma.array([1, 2]), np.ma.array([3, 4], mask=[0, 1])], "INT32", "4 is masked"),
        ([[np.ma.array([1.0], mask=[1])]], "FP32", "masked"),
        ([np.ma.array(["a", "b"], mask=[0, 1])], "BYTES", "masked"),
    ],
)
def test_a_list_hides_no_change_of_a_value(value, datatype, message):
    with pytest.raises(wb.InputError, match=message):
        wb.encode(value, datatype)


def test_large_floats_in_a_list_may_still_round():
    assert wb.decode(wb.encode([16777217.0, 1], "FP32"), "FP32", [2]).tolist() == [16777216, 1]


@pytest.mark.parametrize(
    ("shape", "dims", "advice"),
    [
        ((5, 3, 4, 4), (1, 3, 4, 4), "Use map()"),
        ((5, 3, 4, 4), (8, 3, 4, 4), "fixed at 8"),
        ((1, 1, 3, 4, 4), (-1, 3, 4, 4), "squeeze(0)"),
        ((2, 5, 3, 4, 4), (-1, 3, 4, 4), "np.concatenate"),
        ((5, 4, 4, 3), (-1, 3, 4, 4), "transpose"),
        ((4, 4, 3), (-1, 3, 4, 4), "transpose"),
        ((5, 3, 8, 8), (-1, 3, 4, 4), "resize"),
    ],
)
def test_the_advice_fits_the_shape(shape, dims, advice):
    assert advice in str(misfit(shape, dims))
