"""Replies that a real Triton cannot be made to send: from a mock, or handed straight to the decoders."""

import contextlib
import json
import socketserver
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tritonclient.grpc.service_pb2 import ModelInferResponse

import workbench as wb
from workbench.tensors import datatype_of
from workbench.wire.address import Address
from workbench.wire.grpc import Grpc
from workbench.wire.http import Http
from workbench.wire.http1 import JSON_LENGTH, Response
from workbench.wire.seam import Call, Reply

TENSOR = {"data_type": "TYPE_FP32", "dims": [4]}
CONFIG = {"name": "m", "input": [{"name": "x", **TENSOR}], "output": [{"name": "y", **TENSOR}]}
ONES = np.ones(4, np.float32).tobytes()


def header(size=16, **changes):
    output = {"name": "y", "datatype": "FP32", "shape": [4], "parameters": {"binary_data_size": size}}
    return json.dumps({"outputs": [output | changes]}).encode()


def reply(head, data=b"", missing=0):
    lengths = f"Inference-Header-Content-Length: {len(head)}\r\nContent-Length: {len(head + data) + missing}"
    return f"HTTP/1.1 200 OK\r\n{lengths}\r\n\r\n".encode() + head + data


@contextlib.contextmanager
def mock(*script, config=CONFIG):
    """Answers each inference with the next entry; None hangs up, and so does the end of a cut reply."""
    script, seen = list(script), []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            while line := self.rfile.readline():
                fields = dict(field.lower().split(b":", 1) for field in iter(self.rfile.readline, b"\r\n"))
                self.rfile.read(int(fields[b"content-length"]))
                if b"/infer" not in line:
                    self.wfile.write(reply(json.dumps([] if b"index" in line else config).encode()))
                    continue
                seen.append(answer := script.pop(0) if len(script) > 1 else script[0])
                self.wfile.write(answer or b"")
                if answer is None or answer.endswith(b"cut"):
                    return

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01]).start()
        try:
            with wb.connect(f"http://127.0.0.1:{listener.server_address[1]}", timeout=5) as client:
                yield client["m"], seen
        finally:
            listener.shutdown()


GOOD = reply(header(), ONES)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (reply(header(0)), "16 bytes expected.* 0 received"),
        (reply(header(), ONES[:8]), "damaged"),
        (reply(header(), ONES + b"more"), "damaged"),
        (reply(header(-16), ONES), "size of -16"),
        (reply(header(shape=[-1]), ONES), "shape"),
        (reply(header(datatype="FP8"), ONES), "FP8"),
        (reply(b"[1]"), "not an inference result"),
        (reply(header(), b"cut", missing=13), "cut with 13 bytes"),
        (reply(header(), ONES, missing=2**40), "2 GiB"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nff\r\ncut", "cut in the reply"),
        (b"SSH-2.0\r\n", "not HTTP"),
    ],
)
def test_a_malformed_reply_is_an_error(answer, message):
    with mock(answer) as (model, _):
        with pytest.raises(wb.WorkbenchError, match=message):
            model.infer([1] * 4)
        with pytest.raises(wb.WorkbenchError, match=message):
            model.map([[1] * 4], retries=0)
        run = wb.bench(model, requests=3, warmup=0)
        assert (run.errors, run.throughput) == (3, 0)


def test_outputs_as_json_are_read_too():
    with mock(reply(header(0, data=[1, 2, 3, 4]))) as (model, _):
        assert model.infer([1] * 4)["y"].tolist() == [1, 2, 3, 4]


def test_a_dropped_connection_is_recovered_from():
    with mock(None, GOOD) as (model, seen):
        assert model.infer([1] * 4)["y"].sum() == 4
        assert len(seen) == 2


def test_a_stateful_request_is_never_sent_twice():
    with mock(None, GOOD, config=CONFIG | {"sequence_batching": {}}) as (model, seen):
        with pytest.raises(wb.UnavailableError):
            model.sequence().infer([1] * 4)
        assert len(seen) == 1


def test_map_retries_passing_faults_a_bounded_number_of_times():
    busy = b"HTTP/1.1 503 Busy\r\nContent-Length: 0\r\n\r\n"
    with mock(busy, reply(header(), b"cut", missing=13), GOOD) as (model, _):
        assert model.map([[1] * 4] * 3, concurrency=1)["y"].sum() == 12
    with mock(busy) as (model, seen), pytest.raises(wb.UnavailableError, match="503"):
        model.map([[1] * 4], retries=2)
    assert len(seen) == 3


def damage(data, raw):
    at = data.draw(st.integers(0, len(raw)))
    return raw[:at] + data.draw(st.binary(max_size=3)) + raw[at + data.draw(st.integers(0, 3)) :]


def contents(reply):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in reply.outputs.items()}


OUTPUTS = st.dictionaries(
    st.text("abcé", min_size=1, max_size=3),
    arrays.arrays(st.sampled_from(["u1", "f2", "f4", "i8"]), arrays.array_shapes(min_side=0, max_side=7)),
    min_size=1,
    max_size=3,
)


def described(outputs):
    return [
        {"name": name, "datatype": datatype_of(array.dtype), "shape": array.shape} for name, array in outputs.items()
    ]


@given(OUTPUTS, st.data())
def test_the_grpc_decoder_reads_sound_replies_and_agrees_with_protobuf_on_damaged_ones(outputs, data):
    grpc, tensors = Grpc(Address("grpc", "127.0.0.1", 1)), [array.tobytes() for array in outputs.values()]
    sound = ModelInferResponse(id="1", outputs=described(outputs), raw_output_contents=tensors).SerializeToString()
    assert contents(grpc.decode(sound, Call("m"))) == contents(Reply(outputs))

    raw = damage(data, sound)
    try:
        decoded = grpc.decode(raw, Call("m")).outputs
    except wb.FormatError:
        assert raw != sound
    else:
        expected = ModelInferResponse.FromString(raw).raw_output_contents
        assert [array.tobytes() for array in decoded.values() if array.size] == list(filter(None, expected))


@given(OUTPUTS, st.data())
def test_the_http_decoder_reads_sound_replies_and_gives_the_right_bytes_or_an_error(outputs, data):
    body = b"".join(array.tobytes() for array in outputs.values())
    entries = described(outputs)
    for entry, array in zip(entries, outputs.values(), strict=True):
        entry["parameters"] = {"binary_data_size": array.nbytes}

    def decode(head):
        response = Response()
        response.headers, response.body = {JSON_LENGTH: b"%d" % len(head)}, bytearray(head + body)
        return Http(Address("http", "127.0.0.1", 1)).decode(response, Call("m"))

    sound = json.dumps({"outputs": entries}).encode()
    assert contents(decode(sound)) == contents(Reply(outputs))

    head = damage(data, sound)
    try:
        decoded = decode(head).outputs
    except wb.FormatError:
        assert head != sound
    else:
        assert b"".join(array.tobytes() for array in decoded.values()) == body
