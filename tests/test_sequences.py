"""Stateful, decoupled and iterative models."""

import time

import numpy as np
import pytest
import zoo
from conftest import after, interrupt

import workbench as wb

ONE = {"x": ("FP32", [1])}, {"y": ("FP32", [1])}
PARTIAL_SUMS = """
    class TritonPythonModel(kit.Model):
        total = 0
        def infer(self, x, START):
            self.total = x + (0 if START.item() else self.total)
            yield self.total
            yield -self.total
"""
WITHOUT_BATCH_AXIS = """
    import triton_python_backend_utils as pb
    class TritonPythonModel:
        def execute(self, requests):
            sender = requests[0].get_response_sender()
            for size in (3, 1):
                sender.send(pb.InferenceResponse([pb.Tensor("y", np.ones((size, 2), "f4"))]))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


@pytest.fixture(scope="module")
def special(tmp_path_factory):
    repo = wb.Repository(tmp_path_factory.mktemp("sequences") / "models")
    start = {"name": "START", "control": [{"kind": "CONTROL_SEQUENCE_START", "int32_false_true": [0, 1]}]}
    one_slot = {"max_sequence_idle_microseconds": 60_000_000}
    speech = one_slot | {"control_input": [start]}
    zoo.add_python(repo, "speech", PARTIAL_SUMS, *ONE, max_batch_size=0, decoupled=True, sequence_batching=speech)
    zoo.add_python(repo, "slow", zoo.SLEEP, *zoo.SECONDS, max_batch_size=1, sequence_batching=one_slot)
    iterative = {"iterative_sequence": True}
    zoo.add_python(repo, "iterative", "def infer(x): return x", *ONE, max_batch_size=0, sequence_batching=iterative)
    zoo.add_python(repo, "tokens", WITHOUT_BATCH_AXIS, ONE[0], {"y": ("FP32", [-1, 2])}, decoupled=True)
    with wb.serve(repo, arguments=zoo.FAST) as server:
        yield server


@pytest.fixture
def grpc(special):
    with wb.connect(special.grpc_url, timeout=10) as client:
        yield client


def values(results):
    return [result["y"].item() for result in results]


def test_sequences_keep_their_own_state_and_free_their_slots(client):
    model = client["total"]
    for _ in range(3):  # the model has two slots, and would keep an unended sequence for a minute
        with model.sequence() as first, model.sequence() as second:
            sums = [sequence.infer(n, timeout=5)["sum"].item() for n in (1, 2) for sequence in (first, second)]
            assert sums == [1, 1, 3, 3]
            assert first.infer(4, end=True)["sum"].item() == 7
            with pytest.raises(wb.InputError, match="has ended"):
                first.infer(1)


@pytest.mark.parametrize("protocol", ["http_url", "grpc_url"])
def test_an_interrupt_in_the_first_request_frees_the_slot(special, protocol):
    with wb.connect(getattr(special, protocol), timeout=10) as client:
        model, started = client["slow"], time.monotonic()
        with pytest.raises(KeyboardInterrupt), model.sequence() as sequence, after(0.2, interrupt):
            sequence.infer(2)
        assert time.monotonic() - started < 1.9
        with pytest.raises(KeyboardInterrupt), after(0.1, interrupt):
            model.sequence().infer(0.3)  # with no block to leave
        with model.sequence() as sequence:
            assert sequence.infer(0)["slept"].item() == 0


def test_a_model_that_is_stateful_and_decoupled(grpc):
    model = grpc["speech"]
    for _ in range(2):  # it has one slot
        with model.sequence() as sequence:
            assert values(sequence.stream([1])) == [1, -1]
            chunk = np.float32([2])
            unread = sequence.stream(x=chunk)
            chunk[0] = 100
            assert values(sequence.stream([4])) == [7, -7]
            assert values(unread) == [3, -3]
    with model.sequence() as sequence:
        assert values(sequence.stream([5], end=True)) == [5, -5]
        with pytest.raises(wb.InputError, match="has ended"):
            sequence.stream([1])
    for call in (model.infer, model.stream, model.sequence().infer):
        with pytest.raises(wb.InputError, match=r"seq\.stream"):
            call([1])


def test_an_iterative_model_takes_plain_calls(grpc):
    assert grpc["iterative"].infer([3])["y"].item() == 3
    assert grpc["iterative"].map([[1], [2]])["y"].tolist() == [[1], [2]]
    assert wb.bench(grpc["iterative"], requests=5, warmup=0).errors == 0


def test_replies_of_a_decoupled_model_may_lack_the_batch_axis(grpc):
    assert [result["y"].shape for result in grpc["tokens"].stream([1])] == [(3, 2), (1, 2)]
