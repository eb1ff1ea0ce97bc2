"""gRPC's own rules, against a grpcio server, which can be made to do what Triton will not."""

import contextlib
import itertools
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from workbench.wire import messages

ROWS = np.arange(400, dtype=np.float32).reshape(100, 4)


@contextlib.contextmanager
def serving(predict, options=(), **settings):
    """A MindSpore server. Its requests and replies are alike, so returning the request is an identity model."""
    handlers = {"Predict": predict, "Test": lambda request, context: b""}
    methods = {name: grpc.unary_unary_rpc_method_handler(handler) for name, handler in handlers.items()}
    with ThreadPoolExecutor(16) as pool:
        service = grpc.method_handlers_generic_handler("ms_serving.MSService", methods)
        server = grpc.server(pool, [service], options=list(options), **settings)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"mindspore://127.0.0.1:{port}"
        finally:
            server.stop(None).wait()


def slow_echo(request, context):
    time.sleep(0.01)
    return request


@pytest.mark.parametrize(
    "options",
    [
        {"grpc.max_concurrent_streams": 2},
        {"grpc.max_connection_age_ms": 30, "grpc.max_connection_age_grace_ms": 10_000},
        {"grpc.keepalive_time_ms": 20, "grpc.keepalive_timeout_ms": 5000, "grpc.http2.max_pings_without_data": 0},
        {"grpc.http2.lookahead_bytes": 7, "grpc.http2.bdp_probe": 0},
    ],
    ids=["stream limit", "goaway", "pings", "small window"],
)
def test_each_request_runs_once_whatever_the_server_limits(options):
    seen = []

    def predict(request, context):
        seen.append(request)
        return slow_echo(request, context)

    with serving(predict, options.items()) as url, wb.connect(url) as client:
        np.testing.assert_array_equal(client.model().map(ROWS, retries=0)["output_0"], ROWS)
    assert len(seen) == len(set(seen)) == len(ROWS)


@pytest.mark.parametrize("name", ["gzip", "deflate"])
def test_compressed_replies(name):
    large = np.arange(500_000, dtype=np.float32)
    method = {"gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}[name]
    with serving(slow_echo, compression=method) as url, wb.connect(url, compression=name) as client:
        np.testing.assert_array_equal(client.model().infer(large)["output_0"], large)


@pytest.mark.parametrize(
    ("code", "details", "kind", "message"),
    [
        ("INVALID_ARGUMENT", "é is 100% wrong", wb.ModelError, "é is 100% wrong"),
        ("UNIMPLEMENTED", "Client shared memory is disabled", wb.ModelError, "shared memory is disabled.$"),
        ("UNIMPLEMENTED", "Method not found!", wb.ConnectError, "Check the port"),
        ("UNAUTHENTICATED", "no", wb.ConnectError, "denies access"),
        ("UNAVAILABLE", "busy", wb.UnavailableError, "busy"),
    ],
)
def test_a_status_keeps_its_reason(code, details, kind, message):
    with (
        serving(lambda request, context: context.abort(grpc.StatusCode[code], details)) as url,
        wb.connect(url) as client,
        pytest.raises(kind, match=message),
    ):
        client.model().infer(ROWS)


def test_a_slow_request_that_is_given_up_is_cancelled():
    cancelled = threading.Event()

    def predict(request, context):
        context.add_callback(cancelled.set)
        cancelled.wait(10)
        return request

    with serving(predict) as url, wb.connect(url) as client:
        with pytest.raises(wb.DeadlineError):
            client.model().infer(ROWS, timeout=0.2)
        assert cancelled.wait(5)


def test_channel_options(server):
    limits = {"grpc.max_send_message_length": 2000, "grpc.max_receive_message_length": 1000}
    with wb.connect(server.grpc_url, channel_options=limits) as client:
        model = client["shout"]
        assert model.infer("a").text().item() == "a!"
        with pytest.raises(wb.ModelError, match="max_receive_message_length"):
            model.infer("a" * 1500)
        with pytest.raises(wb.InputError, match="max_send_message_length"):
            model.infer("a" * 2500)
    with pytest.warns(wb.WorkbenchWarning, match="only to client.tritonclient"):
        client = wb.connect(server.grpc_url, channel_options={"grpc.lb_policy_name": "round_robin"})
    with client:
        assert client.tritonclient.is_server_live()


def test_keep_alive_notices_a_server_that_has_gone_silent():
    def greet_and_go_silent():
        with listener.accept()[0] as connection:
            connection.sendall(b"\0\0\0\x04\0\0\0\0\0")  # empty settings
            while connection.recv(4096):
                pass

    options = {"grpc.keepalive_time_ms": 50, "grpc.keepalive_timeout_ms": 50}
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        pool.submit(greet_and_go_silent)
        with wb.connect(f"grpc://127.0.0.1:{listener.getsockname()[1]}", channel_options=options) as client:
            assert "keep-alive ping got no answer" in repr(client)


def test_keep_alive_does_not_make_triton_hang_up_on_a_long_call(server):
    with wb.connect(server.grpc_url, channel_options={"grpc.keepalive_time_ms": 20}) as client:
        for _ in range(2):
            assert client["sleep"].infer(1.5)["slept"].item() == 1.5


@pytest.mark.parametrize("scheme", ["http", "https", "grpc", "grpcs"])
def test_a_slow_look_up_and_a_silent_port_keep_the_deadline(scheme, monkeypatch):
    real, released = socket.getaddrinfo, threading.Event()

    def slow(host, port, **options):
        if host == "localhost" and not options.get("flags"):
            released.wait(30)
        return real(host, port, **options)

    monkeypatch.setattr(socket, "getaddrinfo", slow)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for host in ("localhost", "127.0.0.1"):
            with wb.connect(f"{scheme}://{host}:{listener.getsockname()[1]}", timeout=0.1) as client:
                assert "no answer within 0.1 s" in repr(client)
    released.set()


@given(st.lists(st.binary(max_size=40), max_size=5), st.sampled_from([None, "gzip", "deflate"]), st.data())
def test_messages_survive_any_cutting_of_the_stream(sent, compression, data):
    raw = b"".join(chunk for message in sent for chunk in messages.frame([message], compression))
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(raw)), max_size=12))), len(raw)]
    reader = messages.MessageReader()
    received = [bytes(message) for start, stop in itertools.pairwise(cuts) for message in reader.feed(raw[start:stop])]
    assert received == sent
    assert reader.between_messages
