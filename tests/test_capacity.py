"""`capacity` against queues whose true rate is known, on a simulated clock."""

import collections
import heapq
import math
import types

import memory
import numpy as np
import pytest
import simulated
from simulated import ROWS

import workbench as wb
from workbench.measure import load, queueing, runner
from workbench.wire.seam import Event


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    simulated.use_clock(monkeypatch)
    monkeypatch.setattr(runner, "time", load.time)


def taking(seconds):
    return simulated.model(lambda row: seconds)


def latencies(arrivals, cost, most, instances):
    """Each free instance takes all that wait, up to `most`, and needs `cost(count)` seconds for them."""
    free, found, first = [0.0] * instances, [], 0
    while first < len(arrivals):
        start, end = max(free[0], arrivals[first]), first + 1
        while end < min(first + most, len(arrivals)) and arrivals[end] <= start:
            end += 1
        done = start + cost(end - first)
        heapq.heapreplace(free, done)
        found += [done - arrival for arrival in arrivals[first:end]]
        first = end
    return found


def true_rate(limit_ms, cost, most=1, instances=1, count=60_000):
    unit = np.random.default_rng(7).exponential(size=count).cumsum()
    unit *= count / unit[-1]
    low, high = 0.0, instances * most / cost(most)
    for _ in range(9):
        rate = (low + high) / 2
        kept = np.percentile(latencies((unit / rate).tolist(), cost, most, instances), 99) <= limit_ms / 1e3
        low, high = (rate, high) if kept else (low, rate)
    return low


class Batcher(memory.MemoryDispatcher):
    """The same queue, behind the seam."""

    def __init__(self, endpoint, cost, most, instances):
        super().__init__(endpoint, 10)
        self.cost, self.most, self.free, self.waiting = cost, most, [0.0] * instances, []

    def start(self, request, token):
        self.pending += 1
        self.waiting.append((load.time.perf_counter(), request[1]["x"], token))

    def wait(self, seconds):
        while self.waiting and self.free[0] <= load.time.perf_counter():
            batch, self.waiting = self.waiting[: self.most], self.waiting[self.most :]
            done = load.time.perf_counter() + self.cost(len(batch))
            heapq.heapreplace(self.free, done)
            for _, x, token in batch:
                heapq.heappush(self.future, (done, next(self.order), Event(token, done, ("1", x))))
        return super().wait(seconds)


def batching(cost, most, instances):
    model, endpoint = memory.model(lambda x: x, dims=[1])
    endpoint.dispatcher = lambda timeout, single=False: Batcher(endpoint, cost, most, instances)
    return model


QUEUES = {
    "a tight limit": (25, lambda count: 0.01, 1, 1),
    "a fixed cost": (50, lambda count: 0.01, 1, 1),
    "a loose limit": (200, lambda count: 0.01, 1, 1),
    "four instances": (60, lambda count: 0.02, 1, 4),
    "batches": (60, lambda count: 0.01 + 0.002 * count, 8, 1),
    "free batches": (100, lambda count: 0.03, 8, 1),
}


@pytest.mark.parametrize("name", QUEUES)
def test_the_rate_is_close_to_the_true_one(name):
    limit, *queue = QUEUES[name]
    need = wb.capacity(batching(*queue), [1], p99_ms=limit, rate=1000)
    assert 0.9 <= need.rate / true_rate(limit, *queue) <= 1.05
    assert need.replicas == math.ceil(1000 / need.rate)
    confirmed = need.table.query("step == 'confirm' and kept == True").iloc[-1]
    assert (confirmed["rate"], confirmed["p99_ms"] <= limit, confirmed["requests"] >= 1000) == (need.rate, True, True)
    assert f"take {need.replicas} replicas" in repr(need)
    assert len(need.runs) < 12


def test_a_typical_schedule_has_the_p99_of_an_endless_one():
    rate = true_rate(100, lambda count: 0.01)
    assert queueing.rate_within(100, 0.09) == pytest.approx(rate, rel=0.02)
    for first_seed in (0, 1000, 2000):
        seed = queueing.typical_seed(1000, rate * 0.09, first_seed)
        arrivals = np.fromiter(load.pace(rate, True, seed=seed), float, 1000).tolist()
        assert np.percentile(latencies(arrivals, lambda count: 0.01, 1, 1), 99) == pytest.approx(0.1, rel=0.1)


def test_a_limit_that_a_short_overload_would_keep_gives_no_rate_above_the_peak():
    assert 85 < wb.capacity(taking(0.01), [1], p99_ms=60_000).rate < 100


@pytest.mark.parametrize("model", [lambda: taking(0.08), lambda: simulated.with_slow_rows(0.005, 0.08, every=30)])
def test_no_rate_will_do_if_requests_are_too_slow_alone(model):
    need = wb.capacity(model(), ROWS, p99_ms=50, rate=10)
    assert (need.rate, need.replicas) == (0, None)
    assert "No rate keeps the p99 within 50 ms" in repr(need)
    assert need.plot().get_ylim()[1] > 80


@pytest.mark.parametrize("every", [1, 250])
def test_rows_that_fail_give_no_figure(every):
    def answer(x):
        if int(x.flat[0]) % every == 0:
            raise wb.ModelError("a bad row.")
        return x

    need = wb.capacity(memory.model(answer, lambda x: 0.01, dims=[1])[0], ROWS, p99_ms=50, rate=10)
    assert (math.isnan(need.rate), need.replicas) == (True, None)
    assert "a bad row" in need.explain()


def test_requests_that_time_out_count_against_a_rate_and_leave_no_backlog():
    need = wb.capacity(taking(0.01), [1], p99_ms=500, timeout=0.1)
    assert 40 < need.rate < true_rate(100, lambda count: 0.01)
    firsts = [run.requests.sort_values("start_s")["latency_ms"].iloc[0] for run in need.runs]
    assert any(run.errors for run in need.runs)
    assert firsts == pytest.approx([10] * len(firsts), abs=0.5)


def test_too_small_a_budget_gives_an_estimate_and_no_rate():
    need = wb.capacity(taking(0.1), [1], p99_ms=500, rate=100, budget=20)
    assert (math.isnan(need.rate), need.replicas, need.summary()["seconds"] <= 20) == (True, None, True)
    assert need.estimate == pytest.approx(5.8, rel=0.1)
    assert "Try budget=" in need.explain()


def test_a_slow_model_gets_a_safe_rate_from_fewer_requests():
    need = wb.capacity(taking(0.1), [1], p99_ms=500)
    assert 0.7 <= need.rate / true_rate(500, lambda count: 0.1) <= 1
    assert need.summary()["seconds"] <= 180


def test_an_interrupt_keeps_the_runs():
    def answer(x):
        if len(endpoint.requests) == 900:
            raise KeyboardInterrupt
        return x

    model, endpoint = memory.model(answer, lambda x: 0.01, dims=[1])
    need = wb.capacity(model, [1], p99_ms=50)
    assert (need.interrupted, math.isnan(need.rate), len(need.table) >= 3) == (True, True, True)
    assert need.estimate == pytest.approx(58, rel=0.1)


def test_it_says_when_the_client_is_the_limit(monkeypatch):
    narrow = wb.capacity(batching(lambda count: 0.02, 1, 100), [1], p99_ms=100, max_in_flight=4)
    assert (narrow.client_bound, "Raise max_in_flight=" in narrow.explain()) == (True, True)
    assert not wb.capacity(taking(0.01), [1], p99_ms=50).client_bound
    monkeypatch.setattr(load.time, "process_time", load.time.perf_counter)
    assert "The client is the limit" in wb.capacity(taking(0.01), [1], p99_ms=50).explain()


def test_counters_that_miss_answers_mean_several_replicas():
    model, endpoint = memory.model(lambda x: x, lambda x: 0.01, dims=[1])

    def statistics(*_):
        return [types.SimpleNamespace(counts=collections.Counter(requests=len(endpoint.requests) // 2))]

    endpoint.management = types.SimpleNamespace(statistics=statistics, all_steps=lambda *_: [])
    need = wb.capacity(model, [1], p99_ms=50, rate=100)
    assert (math.isnan(need.rate), need.replicas, "load balancer" in need.explain()) == (True, None, True)


def test_a_stream_is_held_to_its_first_reply_and_its_gaps():
    def streaming():
        policy = {"model_transaction_policy": {"decoupled": True}}
        return memory.model(lambda x: (x for _ in range(4)), lambda x: 0.0025, dims=[1], **policy)[0]

    need = wb.capacity(streaming(), [1], first_reply_p99_ms=42.5, between_replies_p99_ms=5)
    assert 0.9 <= need.rate / true_rate(50, lambda count: 0.01) <= 1.02
    assert wb.capacity(streaming(), [1], between_replies_p99_ms=2).rate == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "such as p99_ms=100"),
        ({"p99_ms": -1}, "p99_ms must be"),
        ({"p99_ms": 50, "rate": 0}, "rate must be"),
        ({"p99ms": 50}, "Did you mean 'p99_ms'"),
        ({"first_reply_p99_ms": 50}, "a model that streams"),
    ],
)
def test_mistaken_options_get_a_fix(options, words):
    with pytest.raises(wb.InputError, match=words):
        wb.capacity(taking(0.01), [1], **options)


def test_a_queue_delay_above_the_limit_is_named_and_no_rate_is_ruled_out():
    batching = {"max_queue_delay_microseconds": 50_000}
    found = wb.capacity(memory.model(lambda x: x, lambda x: 0.052, dynamic_batching=batching)[0], p99_ms=40)
    assert math.isnan(found.rate)
    assert "Shorten the queue delay of 50 ms" in found.explain()
