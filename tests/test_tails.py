"""`run.tail()` names the cause of a tail, and `trace=` leaves the server as it found it."""

import json
import shutil

import matplotlib.pyplot as plt
import numpy as np
import pytest
import zoo
from conftest import eventually
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from workbench.client.model import caller_of
from workbench.measure import tracing
from workbench.measure.trace_files import Traces
from workbench.measure.workload import Workload

EVERY_TWENTIETH = """
    calls = []
    def infer(slept):
        calls.append(1)
        time.sleep(0.4 if len(calls) % 20 == 0 else 0)
        return slept
"""
LENGTH = "def infer(text): return np.array([len(each) for each in text.flat], 'i4')"
MOMENTS = ["QUEUE_START", "COMPUTE_START", "COMPUTE_INPUT_END", "COMPUTE_OUTPUT_START", "COMPUTE_END"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repo = wb.Repository(tmp_path_factory.mktemp("tails") / "models")
    zoo.add_python(repo, "sleep", zoo.SLEEP, *zoo.SECONDS, dynamic_batching=False)
    zoo.add_python(repo, "batched", zoo.SLEEP, *zoo.SECONDS, dynamic_batching=True)
    one = ("FP32", [1])
    zoo.add_python(repo, "moody", EVERY_TWENTIETH, {"slept": one}, {"y": one}, dynamic_batching=False)
    zoo.add_python(repo, "length", LENGTH, {"text": (str, [1])}, {"length": ("INT32", [1])})
    zoo.add_python(
        repo, "count", zoo.COUNT, {"n": ("INT32", [1])}, {"i": ("INT32", [1])}, max_batch_size=0, decoupled=True
    )
    repo.add("steps", config=wb.Config.ensemble("steps", [repo["sleep"], repo["moody"]]))
    with wb.serve(repo, arguments=zoo.FAST) as running:
        yield running


def seconds(count=40, slow=(), usual=0.01):
    data = np.full((count, 1), usual, np.float32)
    data[list(slow)] = 0.25
    return data


def settings(model, changes=None):
    return caller_of(model).endpoint.management.trace_settings(model.name, changes)


def trace_files(server):
    return set(server._home.glob("*traces*"))


@pytest.mark.parametrize(("name", "trace"), [("sleep", False), ("batched", False), ("batched", True)])
def test_a_slow_row_is_named_and_those_that_wait_for_it_are_not(http, name, trace):
    run = wb.bench(http[name], seconds(slow=[17]), concurrency=3, requests=160, warmup=0, trace=trace)
    tail = run.tail()
    assert (tail.cause, tail.rows) == ("rows", [17])
    assert "Slow whenever sent: row 17." in repr(tail)
    assert run.requests.query("latency_ms > 150")["row"].nunique() > 1  # others were as slow


def test_a_step_that_is_slow_at_times_is_named_though_others_queue_and_the_same_rows_meet_it(http):
    tail = wb.bench(http["steps"], seconds(20), concurrency=3, requests=60, warmup=0, trace=True).tail()
    assert (tail.cause, tail.step, tail.rows) == ("compute", "moody", [])
    assert tail.table["slowest_ms"].sum() == pytest.approx(tail.slowest_ms, rel=1e-4)
    assert tail.table["typical_ms"].sum() == pytest.approx(tail.typical_ms, rel=1e-4)
    assert tail.table.loc["sleep: compute", "typical_ms"] >= 4
    assert [label.get_text() for label in tail.plot().get_yticklabels()] == list(tail.table.index)
    plt.close("all")


def test_each_request_gets_its_own_trace_and_keeps_it_in_a_file(client, server, tmp_path):
    data = np.linspace(0, 0.02, 8, dtype=np.float32)[:, None]
    before, files = settings(client["sleep"]), trace_files(server)
    run = wb.bench(client["sleep"], data, concurrency=3, requests=24, warmup=0, trace=True)
    requests = run.requests
    assert (requests["compute_ms"] >= 1e3 * data[requests["row"], 0]).all()
    assert (requests["queue_ms"] + 1e3 * data[requests["row"], 0] <= requests["latency_ms"]).all()
    assert "The cost of tracing: the first" in run.explain()
    assert settings(client["sleep"]) == before
    assert trace_files(server) <= files
    again = wb.Run.read(run.save(tmp_path / "run.parquet"))
    assert again.requests.equals(requests[again.requests.columns])
    assert repr(again.tail()) == repr(run.tail())


def test_a_stream_is_traced(client):
    run = wb.bench(client["count"], np.array([[3]], np.int32), requests=5, warmup=0, trace=True)
    assert (run.requests["server_ms"] >= 15).all()


@pytest.mark.parametrize("fault", [KeyboardInterrupt, ZeroDivisionError])
def test_a_models_own_settings_are_put_back_when_a_run_is_cut_short(client, fault, monkeypatch):
    def check(self, reply):
        raise fault

    monkeypatch.setattr(Workload, "check", check)
    model = client["sleep"]
    before = settings(model, {"trace_rate": ["7"]})
    try:
        if fault is KeyboardInterrupt:
            assert wb.bench(model, seconds(1), warmup=0, trace=True).interrupted
        else:
            with pytest.raises(fault):
                wb.bench(model, seconds(1), warmup=0, trace=True)
        assert settings(model) == before
    finally:
        settings(model, {"trace_rate": []})


def test_the_settings_of_a_run_that_died_are_not_kept(http):
    before = settings(http["length"])
    settings(http["length"], tracing._SETTINGS)
    wb.bench(http["length"], ["a"], requests=3, warmup=0, trace=True)
    assert settings(http["length"]) == before


def test_another_servers_trace_file_is_given_at_the_start_or_afterwards(repo, tmp_path):
    zoo.add_python(repo, "sleep", zoo.SLEEP, *zoo.SECONDS)
    theirs, unseen = tmp_path / "theirs", tmp_path / "unseen"
    theirs.mkdir()
    unseen.mkdir()
    arguments = [*zoo.FAST, f"--trace-config=triton,file={theirs / 't.json'}"]
    with wb.serve(repo, arguments=arguments) as server, wb.connect(server.http_url) as client:
        options = {"requests": 5, "warmup": 0}
        seen = wb.bench(client["sleep"], seconds(), trace=theirs / "t.json", **options)
        assert (seen.requests["compute_ms"] >= 4).all()
        run = wb.bench(client["sleep"], seconds(usual=0.02), trace=unseen / "t.json", **options)
        eventually(lambda: (theirs / "t.json.1").exists())
    assert "call run.tail(folder)" in run.explain()
    assert "compute_ms" not in run.requests
    shutil.copy(theirs / "t.json.0", unseen)
    with pytest.raises(wb.FormatError, match="no trace of this run's requests"):
        run.tail(unseen)
    assert wb.Run.read(run.save(tmp_path / "run.parquet")).tail(theirs).table.loc["compute", "typical_ms"] >= 20
    run.tail(theirs / "t.json")
    assert (run.requests["compute_ms"] >= 20).all()


def test_what_cannot_be_traced_is_refused_with_the_fix(repo, tmp_path):
    file = zoo.adder(tmp_path / "add.onnx")
    with wb.local(file) as model, pytest.raises(wb.InputError, match="needs a Triton server"):
        wb.bench(model, trace=True)
    repo.add("add", file, instances=1)
    with (
        wb.serve(repo, arguments=["--trace-config=mode=opentelemetry"]) as server,
        wb.connect(server.grpc_url) as client,
    ):
        with pytest.raises(wb.InputError, match="--trace-config triton,file="):
            wb.bench(client["add"], trace=True)
        with pytest.raises(wb.InputError, match="trace=True"):
            wb.bench(client["add"], requests=3, warmup=0).tail(tmp_path)


def test_latency_is_plotted_against_input_size(http):
    texts = ["a" * size for size in (1, 50, 900)]
    run = wb.bench(http["length"], texts, requests=9, warmup=0)
    assert run.requests["input_bytes"].tolist() == [4 + len(texts[row]) for row in run.requests["row"]]
    assert sorted(set(wb.plot.by_size(run).lines[0].get_xdata())) == [5, 54, 904]
    plt.close("all")


def queue(work_ms, rate, traced=False):
    """The run that one instance would give, with requests that come at random and take turns."""
    due = np.cumsum(np.random.default_rng(0).exponential(1e3 / rate, len(work_ms)))
    ended = np.zeros(len(due))
    for index, work in enumerate(work_ms):
        ended[index] = max(due[index], ended[index - 1]) + work
    latency = ended - due
    columns = {"start_s": due / 1e3, "latency_ms": latency, "from_send_ms": latency, "error": np.zeros(len(due), "u1")}
    columns["row"] = np.arange(len(due)) % 50
    facts = {"settings": {"model": "m", "concurrency": None, "rate": rate, "batch_size": 1}, "input": {"fair_rows": 50}}
    if traced:
        columns |= dict.fromkeys(["queued_at_ms", "input_ms", "output_ms"], np.zeros(len(due)))
        columns |= {"arrived_s": due / 1e3, "server_ms": latency, "queue_ms": latency - work_ms, "compute_ms": work_ms}
        facts["trace"] = {"steps": [""]}
    return wb.Run(columns, facts)


@pytest.mark.parametrize("traced", [False, True])
def test_queueing_is_told_from_waiting_behind_a_long_execution(traced):
    work = np.full(3000, 5.0)
    assert queue(work, 150, traced).tail().cause == "queueing"
    assert queue(work, 0.1, traced).tail().explain().startswith("There is no long tail")
    work[::301] = 200
    tail = queue(work, 60, traced).tail()
    assert (tail.cause, tail.rows) == ("compute" if traced else None, [])


def test_a_row_that_was_never_alone_is_not_called_slow():
    work = np.full(3000, 5.0)
    work[7::50] = 400
    tail = queue(work, 60).tail()
    assert tail.rows == []
    assert tail.cause != "rows"
    assert queue(work, 0.5).tail().rows == [7]


def entries(trace, model, request_id, start, lengths, parent=None):
    header = {"id": trace, "model_name": model, "model_version": 1, "request_id": request_id}
    times = start + np.cumsum([0, *lengths])
    stamps = [
        ("REQUEST_START", start),
        *zip(MOMENTS if model != "all" else [], times, strict=False),
        ("REQUEST_END", times[-1]),
    ]
    yield header | ({"parent_id": parent} if parent else {})
    yield from ({"id": trace, "timestamps": [{"name": name, "ns": int(ms) * 10**6}]} for name, ms in stamps)


@given(st.lists(st.integers(0, 99), min_size=4, max_size=4), st.randoms(), st.binary(max_size=30))
def test_traces_are_found_by_id_in_any_order_in_an_unfinished_file(tmp_path_factory, lengths, random, junk):
    mixed = [
        *entries(1, "m", "r-1", 5, lengths),
        *entries(2, "m", "r-10", 1, [1] * 4),
        *entries(3, "m", "x", 1, [2] * 4),
    ]
    random.shuffle(mixed)
    file = tmp_path_factory.getbasetemp() / "unfinished.json"
    file.write_bytes(json.dumps(mixed, separators=(",", ":")).encode()[:-1] + junk)
    traces = Traces("r-", np.array([0, 1]))
    traces.read(file)
    assert traces.found.tolist() == [False, True]
    assert [traces.columns()[f"{stage}_ms"][1] for stage in ("queue", "input", "compute", "output")] == lengths


def test_of_steps_side_by_side_only_the_one_that_was_waited_for_counts(tmp_path):
    steps = [("quick", 1, [0, 0, 3, 0]), ("slow", 1, [1, 0, 6, 0]), ("join", 8, [0, 0, 2, 0])]
    written = list(entries(1, "all", "r-0", 1, [10]))
    for trace, (name, start, lengths) in enumerate(steps, 2):
        written += entries(trace, name, "r-0", start, lengths, parent=1)
    (tmp_path / "t.json.0").write_text(json.dumps(written, separators=(",", ":")))
    run = queue(np.array([12.0]), 1)
    run.columns["request_number"] = np.array([0])
    run.facts["trace"] = {"prefix": "r-"}
    spent = run.tail(tmp_path).table["typical_ms"].round(6)
    expected = {
        "slow: queue": 1,
        "slow: compute": 6,
        "join: compute": 2,
        "rest of the server": 1,
        "network and client": 2,
    }
    assert spent[spent != 0].to_dict() == expected
