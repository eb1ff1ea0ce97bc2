"""MindSpore's own server needs Ascend hardware, so the protocol is held to literal bytes and to our bridge."""

import struct

import grpc
import numpy as np
import pytest
import zoo
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from onnx import helper

import workbench as wb
from workbench.mindspore import endpoint as wire
from workbench.tensors import DTYPES

ORDER = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
RECORD_IDS = [27, 29, 34, 30, 35, 31, 36, 32, 37, 39, 40, 41]
TENSORS = st.lists(
    arrays.arrays(st.sampled_from(ORDER), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)), max_size=3
)


@pytest.mark.parametrize("place", range(12))
def test_literal_bytes(tmp_path, place):
    array = np.ones((1, 2), ORDER[place])
    tensor = b"\x0a\x04\x0a\x02\x01\x02\x10" + bytes([place + 1, 0x1A, array.nbytes]) + array.tobytes()
    message = bytes([0x0A, len(tensor)]) + tensor
    assert wire.pack([array]) == message
    assert wire.unpack(message)[0].dtype == array.dtype
    record = struct.pack("<iQiiQ", RECORD_IDS[place], 2, 1, 2, array.nbytes) + array.tobytes()
    assert wb.mindspore.write_records(tmp_path / "r", [array]).read_bytes() == record


@given(TENSORS, st.data())
def test_records_round_trip_and_damage_is_an_error_or_reads_as_it_stands(tmp_path_factory, tensors, data):
    path = wb.mindspore.write_records(tmp_path_factory.getbasetemp() / "records", tensors, overwrite=True)
    assert [(a.dtype, a.shape, a.tobytes()) for a in wb.mindspore.read_records(path)] == [
        (a.dtype, a.shape, a.tobytes()) for a in tensors
    ]
    raw = bytearray(path.read_bytes())
    at = data.draw(st.integers(0, len(raw)))
    raw[at : at + data.draw(st.sampled_from([0, 1, 4, 999]))] = data.draw(st.binary(max_size=4))
    path.write_bytes(raw)
    try:
        read = wb.mindspore.read_records(path)
    except wb.FormatError as error:
        assert "byte offset" in str(error)
    else:
        assert sum(20 + 4 * array.ndim + array.nbytes for array in read) == len(raw)


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (struct.pack("<iQ", 99, 0), "offset 0: unknown type id 99"),
        (struct.pack("<iQ", 40, 2**60), "offset 4: a rank"),
        (struct.pack("<iQiQ", 40, 1, 1, 2**62), "offset 24: .*cut short"),
        (struct.pack("<iQiQ", 40, 1, 2, 4) + bytes(4), "offset 24: 8 bytes expected"),
    ],
)
def test_bad_records(tmp_path, raw, message):
    (tmp_path / "r").write_bytes(raw)
    with pytest.raises(wb.FormatError, match=message):
        wb.mindspore.read_records(tmp_path / "r")


def test_all_twelve_datatypes_through_the_bridge(tmp_path):
    kinds = {name: (helper.np_dtype_to_tensor_dtype(DTYPES[name]), [2]) for name in wire.TYPES}
    file = zoo.onnx_file(
        tmp_path / "m.onnx",
        [("Identity", [n], [n.lower()]) for n in kinds],
        kinds,
        {n.lower(): k for n, k in kinds.items()},
    )
    values = [np.array([1, 0], code) for code in ORDER]
    with wb.local(file) as model, wb.mindspore.serve(model) as bridge, wb.connect(bridge.url) as client:
        assert client.live()
        answers = client.model().infer(*values)
    assert [(a.dtype, a.tolist()) for a in answers.values()] == [(v.dtype, [1, 0]) for v in values]


def test_the_bridge_serves_stock_clients(examples):
    images, labels = wb.examples.digits()
    lenet = examples["lenet"]
    with wb.mindspore.serve(lenet) as bridge:
        with wb.connect(bridge.url) as bare, wb.connect(bridge.url, config=lenet.config) as named:
            assert bare.model().infer(images[0].ravel())["output_0"].argmax() == labels[0]
            assert bare.model().map(images[:5])["output_0"].shape == (5, 1, 10)
            assert wb.verify(named.model(), lenet, images).ok
            assert wb.bench(named.model(), images, concurrency=2, requests=20).errors == 0
            with pytest.raises(wb.ModelError, match=r"783 flat values.*multiple of 784"):
                bare.model().infer(images[0].ravel()[1:])
            with pytest.raises(wb.InputError, match="expected shape"):
                named.model().infer(np.zeros(3))
            with pytest.raises(wb.InputError, match="needs a Triton server"):
                bare.load("lenet")
        short = b"\x0a\x10\x0a\x06\x0a\x04\x01\x01\x02\x02\x10\x0b\x1a\x04\0\0\x80\x3f"  # the stock client's add mode
        with grpc.insecure_channel(bridge.url.partition("://")[2]) as channel:
            assert channel.unary_unary("/ms_serving.MSService/Test")(b"") == b""
            with pytest.raises(grpc.RpcError, match=r"16 bytes expected for FP32 of shape \[1, 1, 2, 2\], 4 received"):
                channel.unary_unary("/ms_serving.MSService/Predict")(short)
    with pytest.raises(wb.InputError, match="BYTES"):
        wb.mindspore.serve(examples["embed"])
