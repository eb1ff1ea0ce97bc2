"""What every endpoint promises, whatever runs behind it."""

import contextlib
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import memory
import numpy as np
import pytest

import workbench as wb
from workbench.client.model import caller_of
from workbench.wire.seam import Call, all_replies, only_reply

STREAMING = ["memory", "local", "grpc", "grpc shared memory", "http", "http shared memory"]
KINDS = [*STREAMING, "mindspore"]


def double(x):
    if (x == 13).any():
        raise wb.ModelError("13 is unlucky")
    return x * 2


def count(n):
    yield from ([value] for value in range(abs(n.item())))
    if n < 0:
        raise wb.ModelError("counted backwards")


def identity(seconds):
    return seconds


def longest(seconds):
    return float(seconds.max())


def in_memory(name, repository):
    function, seconds = {"double": (double, None), "count": (count, None), "sleep": (identity, longest)}[name]
    return wb.Model(memory.MemoryEndpoint(function, repository[name].to_dict(), seconds))


@pytest.fixture
def open_endpoint(kind, server, repository):
    """A function from the name of a model of the zoo to its endpoint of this kind."""
    with contextlib.ExitStack() as stack:

        def open_model(name):
            if kind == "memory":
                return in_memory(name, repository)
            if kind in ("local", "mindspore"):
                model = stack.enter_context(wb.local(repository.path / name, workers=1))
                if kind == "local":
                    return model
                bridge = stack.enter_context(wb.mindspore.serve(model))
                return stack.enter_context(wb.connect(bridge.url, config=model.config)).model()
            url = server.http_url if kind.startswith("http") else server.grpc_url
            return stack.enter_context(wb.connect(url, shared_memory=kind.endswith("memory")))[name]

        yield lambda name: caller_of(open_model(name)).endpoint


def request(endpoint, value, streams=False):
    """The call and the prepared request that fill the model's only input with one value."""
    signature = endpoint.describe().signature
    (spec,) = signature.inputs
    call = Call(endpoint.name, streams=streams, all_outputs=tuple(signature.outputs.names), signature=signature)
    arrays, _ = signature.fit([np.full([abs(size) for size in spec.shape], value)])
    return call, endpoint.prepare(call, arrays, signature.datatypes)


def first_value(endpoint, reply, call):
    (array,) = endpoint.decode(reply, call).outputs.values()
    return array.flat[0]


def collect(dispatcher):
    events, deadline = [], time.monotonic() + 30
    while dispatcher.pending:
        assert time.monotonic() < deadline
        events += dispatcher.wait(0.1)
    return events


@pytest.mark.parametrize("kind", KINDS)
class TestPlainRequests:
    def test_it_describes_itself(self, open_endpoint):
        endpoint = open_endpoint("double")
        signature = endpoint.describe().signature
        assert (endpoint.name, signature.max_batch_size) == ("double", 8)
        assert list(signature.inputs + signature.outputs) == [wb.TensorSpec(name, "FP32", (-1, 4)) for name in "xy"]

    @pytest.mark.parametrize("single", [False, True])
    def test_a_request_can_be_sent_again_and_each_reply_is_its_own(self, open_endpoint, single):
        endpoint = open_endpoint("double")
        call, prepared = request(endpoint, 3)
        for _ in range(3):
            y = endpoint.decode(only_reply(endpoint.dispatcher(10, single), prepared), call).outputs["y"]
            assert (y.tolist(), y.dtype) == ([[6] * 4], np.float32)
            y[:] = 0

    def test_each_request_has_one_last_event_with_its_own_token(self, open_endpoint):
        endpoint, began = open_endpoint("double"), time.perf_counter()
        with contextlib.closing(endpoint.dispatcher(10)) as dispatcher:
            assert dispatcher.wait(0) == []
            for value in range(20):
                call, prepared = request(endpoint, value)
                dispatcher.start(prepared, value)
            assert dispatcher.pending == 20
            events = sorted(collect(dispatcher), key=lambda event: event.token)
        assert [event.token for event in events] == list(range(20))
        assert all(event.last and began < event.time <= time.perf_counter() for event in events)
        refused = events.pop(13)
        assert (refused.reply, "unlucky" in str(refused.error)) == (None, True)
        assert [first_value(endpoint, event.reply, call) for event in events] == [2 * n for n in range(20) if n != 13]

    def test_a_request_that_cannot_start_in_time_ends_in_a_deadline_error(self, open_endpoint):
        endpoint = open_endpoint("sleep")
        with contextlib.closing(endpoint.dispatcher(0.1)) as dispatcher:
            for token in range(2):  # a local run that has begun is not cut short, but the one behind it is
                dispatcher.start(request(endpoint, 0.4)[1], token)
            assert any(isinstance(event.error, wb.DeadlineError) for event in collect(dispatcher))

    def test_what_was_given_up_never_reaches_a_later_request(self, open_endpoint):
        endpoint = open_endpoint("sleep")
        with contextlib.closing(endpoint.dispatcher(10)) as dispatcher:
            dispatcher.start(request(endpoint, 0.125)[1], None)
            dispatcher.wait(0.02)
        call, prepared = request(endpoint, 0)
        assert first_value(endpoint, only_reply(endpoint.dispatcher(10), prepared), call) == 0

    def test_threads_share_it_and_a_pickled_copy_works(self, open_endpoint):
        def send(endpoint, value):
            call, prepared = request(endpoint, value)
            return first_value(endpoint, only_reply(endpoint.dispatcher(10, True), prepared), call)

        endpoint = open_endpoint("double")
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(send, [endpoint] * 40, range(20, 60))) == list(range(40, 120, 2))
        with contextlib.closing(pickle.loads(pickle.dumps(endpoint))) as copy:
            assert send(copy, 4) == 8


@pytest.mark.parametrize("kind", STREAMING)
class TestStreams:
    def test_each_stream_has_its_replies_in_order_and_then_a_last_event(self, open_endpoint):
        endpoint = open_endpoint("count")
        with contextlib.closing(endpoint.dispatcher(10)) as dispatcher:
            for length in (3, 0, 2):
                call, prepared = request(endpoint, length, streams=True)
                dispatcher.start(prepared, length)
            events = collect(dispatcher)
        for length in (3, 0, 2):
            *replies, last = [event for event in events if event.token == length]
            assert [first_value(endpoint, event.reply, call) for event in replies] == list(range(length))
            assert not any(event.last for event in replies)
            assert (last.last, last.reply, last.error) == (True, None, None)

    @pytest.mark.parametrize("single", [False, True])
    def test_a_failure_comes_after_the_replies_before_it(self, open_endpoint, single):
        endpoint, values = open_endpoint("count"), []
        call, prepared = request(endpoint, -2, streams=True)
        with pytest.raises(wb.ModelError, match="counted backwards"):
            for reply in all_replies(endpoint.dispatcher(10, single), prepared):
                values.append(first_value(endpoint, reply, call))
        assert values == [0, 1]


def test_streams_add_no_threads(url):
    with wb.connect(url) as client:
        endpoint, before = caller_of(client["count"]).endpoint, set(threading.enumerate())
        with contextlib.closing(endpoint.dispatcher(60)) as dispatcher:
            for token in range(256):
                dispatcher.start(request(endpoint, 1, streams=True)[1], token)
            events = dispatcher.wait(0.1)
            assert set(threading.enumerate()) <= before
            events += collect(dispatcher)
    assert sorted(event.token for event in events if event.reply is not None) == list(range(256))
