"""After an interrupt at any moment, or a fork, a client goes on giving each caller its own answer."""

import contextlib
import gc
import multiprocessing
import random
import signal
import time

import numpy as np
import pytest

import workbench as wb

# An interrupt can fall between the making of a socket and its closing. The collector then closes it, with a warning.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore::ResourceWarning")

DATA = np.arange(800, dtype=np.float32).reshape(200, 4) + 20
LARGE = np.arange(300_000, dtype=np.float32)


def check(client):
    np.testing.assert_array_equal(client["double"].map(DATA[:40], timeout=20)["y"], DATA[:40] * 2)
    assert client["double"].infer(DATA[7], timeout=20)["y"].tolist() == [(DATA[7] * 2).tolist()]


def infer(client):
    assert client["double"].infer(DATA[3])["y"].tolist() == [(DATA[3] * 2).tolist()]


def infer_large(client):
    assert (client["echo"].infer(FP32=LARGE)["fp32"] == LARGE).all()


def map_rows(client):
    try:
        client["double"].map(DATA)
    except wb.Interrupted as interrupted:
        partial = interrupted.partial
        assert not len(partial.rows) or (partial["y"] == DATA[partial.rows] * 2).all()
        raise


def stream(client):
    assert [result["i"].item() for result in client["count"].stream(2)] == [0, 1]


def sequence(client):
    with client["total"].sequence(id=77) as requests:
        assert [requests.infer(n)["sum"].item() for n in (1, 2)] == [1, 3]


def bench(client):
    run = wb.bench(client["double"], DATA, concurrency=4, requests=100, warmup=0)
    assert not run.errors
    if run.interrupted:
        raise KeyboardInterrupt


def manage(client):
    assert client.live()
    assert client["double"].metadata()["name"] == "double"


def interrupted(call, client, seconds):
    """Repeat the call until it is interrupted, and return how much later that was than the signal."""
    started = time.monotonic()
    with contextlib.suppress(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, seconds)
        while time.monotonic() < started + 5:
            call(client)
    return time.monotonic() - started - seconds


@pytest.fixture
def alarm():
    """SIGALRM acts as Ctrl-C does. A timer thread would need the GIL, and so would interrupt only at a few places."""
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    gc.disable()  # Python drops an interrupt that comes while the collector runs a finalizer
    yield
    gc.enable()
    signal.signal(signal.SIGALRM, previous)
    gc.collect()


@pytest.mark.timeout(180, method="thread")
@pytest.mark.usefixtures("alarm")
@pytest.mark.parametrize("shared_memory", [False, True], ids=["socket", "shared_memory"])
def test_each_kind_of_call_is_interrupted_at_random_moments(url, http, shared_memory):
    calls = [infer, infer_large, map_rows, sequence, bench, manage, *([stream] if url.startswith("grpc") else [])]
    moments = random.Random(0)
    with wb.connect(url, timeout=20, shared_memory=shared_memory) as client:
        for call in calls:
            call(client)  # so that no import is interrupted
            delays = []
            for _ in range(50):
                delays.append(interrupted(call, client, moments.uniform(0.0001, 0.015)))
                check(client)
            assert sorted(delays)[-2] < 1, call.__name__
    assert not http.tritonclient.get_system_shared_memory_status()


MODELS = []


def double(n):
    return MODELS[-1].infer([n] * 4)["y"][0, 0], MODELS[-1].map([[n] * 4] * 20)["y"].sum()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("shared_memory", [False, True], ids=["socket", "shared_memory"])
def test_a_forked_child_has_its_own_connections(url, http, shared_memory):
    with wb.connect(url, timeout=20, shared_memory=shared_memory) as client:
        MODELS.append(client["double"])
        assert double(20) == (40, 3200)
        with multiprocessing.get_context("fork").Pool(3) as pool:
            theirs = pool.map_async(double, range(20, 80), chunksize=1)
            assert [double(n) for n in range(100, 130)] == [(2 * n, 160 * n) for n in range(100, 130)]
            assert theirs.get(60) == [(2 * n, 160 * n) for n in range(20, 80)]
        assert double(21) == (42, 3360)
    assert not http.tritonclient.get_system_shared_memory_status()
