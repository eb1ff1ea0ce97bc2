"""A figure describes what the user thinks was measured: all of the data, the model and not a cache, like with like."""

import contextlib
import itertools
import re
import threading
import tracemalloc
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import zoo
from onnx import TensorProto

import workbench as wb
from workbench.measure.gates import Gates
from workbench.measure.workload import Workload

SAVED = Path(__file__).with_name("saved") / "run-format-1.parquet"
HALF_BAD = [[1] * 4] * 1000 + [[13] * 4] * 1000  # `double` refuses the second half

THREADED = """
    import threading
    import triton_python_backend_utils as pb
    class TritonPythonModel:
        def execute(self, requests):
            for request in requests:
                threading.Thread(target=self.reply, args=[request.get_response_sender()]).start()
        def reply(self, sender):
            time.sleep(0.05)
            response = pb.InferenceResponse([pb.Tensor("y", np.zeros(4, "f4"))])
            sender.send(response, pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


@pytest.fixture(scope="module")
def caching(tmp_path_factory):
    """A server with a response cache."""
    folder = tmp_path_factory.mktemp("caching")
    repo, cache = wb.Repository(folder / "models"), {"response_cache": {"enable": True}}
    repo.add("cached", zoo.adder(folder / "add.onnx"), instances=1, **cache)
    repo.add("plain", folder / "add.onnx", instances=1)
    repo.add("inner", config=wb.Config.ensemble("inner", [repo["cached"]]))
    repo.add("outer", config=wb.Config.ensemble("outer", [repo["inner"]]))
    zoo.add_python(repo, "text", "def infer(t): return t", {"t": (str, [1])}, {"u": (str, [1])}, **cache)
    zoo.add_python(repo, "integer", "def infer(n): return n", {"n": ("INT32", [1])}, {"m": ("INT32", [1])}, **cache)
    zoo.add_python(repo, "threaded", THREADED, zoo.X, zoo.Y, max_batch_size=0, decoupled=True)
    arguments = ["--cache-config=local,size=8388608", *zoo.FAST]
    with wb.serve(repo.path, arguments=arguments) as server, wb.connect(server.grpc_url) as client:
        yield client


def requests_of(model, data, count, **options):
    """The arrays of a workload's first requests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model._caller.endpoint, "prepare", lambda call, arrays, datatypes: arrays)
        return list(itertools.islice(Workload(model, data, **options).requests, count))


def run_of(starts, latencies_ms, **settings):
    """A closed loop with these requests, which all succeeded."""
    latencies = np.asarray(latencies_ms, float)
    columns = {"start_s": np.asarray(starts, float), "latency_ms": latencies, "from_send_ms": latencies}
    usual = {"model": "m", "data": "9 rows of your data", "concurrency": 1, "rate": None, "batch_size": 1}
    facts = {"settings": usual | settings, "kinds": [""], "messages": {}}
    return wb.Run(columns | {"error": np.zeros(len(latencies), np.uint8)}, facts)


def in_rounds(concurrency, seconds, rounds):
    """The run of a model that answers all that are in flight at once."""
    starts = np.repeat(np.arange(rounds) * seconds, concurrency) + np.tile(np.arange(concurrency) * 1e-5, rounds)
    return run_of(starts, np.full(len(starts), seconds * 1e3), concurrency=concurrency)


def test_a_short_run_samples_all_of_sorted_data_and_states_what_it_sent(http):
    run = wb.bench(http["double"], HALF_BAD, requests=32, warmup=0)
    assert run.errors == 16
    assert "It ran on a sample of 32 of your 2000 rows." in run.explain()
    assert "It ran on 3 rows of your data." in wb.bench(http["double"], HALF_BAD[:3], requests=9).explain()
    batched = wb.bench(http["double"], HALF_BAD[:1000], requests=5, batch_size=8)
    assert batched.settings["data"] == "a sample of 40 of your 1000 rows"


@pytest.mark.parametrize(("count", "size"), [(2000, 1), (100_000, 1), (100_000, 8), (50, 4)])
def test_any_stretch_of_requests_is_a_fair_sample(http, count, size):
    data = np.repeat(np.linspace(0, 1, count, dtype="f4")[:, None], 4, axis=1)
    sent = np.concatenate([request["x"][:, 0] for request in requests_of(http["double"], data, 3000, batch_size=size)])
    assert np.abs(np.convolve(sent, np.ones(64) / 64, "valid") - 0.5).max() < 0.1


def test_each_shape_and_row_gets_its_share_of_the_batches(http):
    ids = [[row] for row in range(90)] + [[0] * length for length in range(2, 12)]
    sent = requests_of(http["tokens"], {"ids": ids, "mask": ids}, 100, batch_size=8)
    short = [request["ids"] for request in sent if request["ids"].shape == (8, 1)]
    assert Counter(np.concatenate(short).ravel().tolist()) == dict.fromkeys(range(90), 8)


def test_each_worker_sends_a_fair_sample_of_its_own(http):
    with ThreadPoolExecutor(2) as pool:
        run = wb.bench(http["double"], HALF_BAD, concurrency=2, requests=64, warmup=0, executor=pool)
    assert run.requests.groupby("worker")["ok"].mean().between(0.3, 0.7).all()
    assert run.settings["data"] == "a sample of 64 of your 2000 rows"


def test_the_bursts_of_a_comparison_sample_all_the_data(http):
    assert "Requests failed" in wb.compare(http["double"], http["add"], iter(HALF_BAD), duration=2).doubt


def test_memory_is_bounded_when_the_first_row_is_the_only_small_one(http):
    texts = ["a", *["b" * 2**20] * 400]
    tracemalloc.start()
    try:
        Workload(http["shout"], texts)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 150 * 2**20


def test_a_bad_row_is_named_by_its_place_in_the_data(http):
    with pytest.raises(wb.InputError, match="row 77"):
        wb.bench(http["shout"], ["a"] * 77 + [None] + ["b"] * 22)


def test_every_level_of_a_sweep_gets_the_rows_of_a_generator(http):
    sweep = wb.sweep(http["double"], iter(HALF_BAD[:3]), concurrency=[1, 2], requests=6, warmup=0)
    assert [run.settings["data"] for run in sweep.runs] == ["3 rows of your data"] * 2


@pytest.mark.parametrize("name", ["cached", "outer"])
def test_cache_hits_are_reported_and_not_judged(caching, name):
    model, row = caching[name], [[1, 2, 3, 4]]
    run = wb.bench(model, row, requests=30, warmup=0.05)
    assert (run.cache_hit_rates, "cache" in run.flags) == ({"cached": 1}, True)
    assert "cache answered 100% of the requests to cached" in run.explain()
    assert "network" not in run.explain()
    assert "cannot be judged" in Gates(p99_ms=1e6).judge(run).failures[0]
    assert "cache" in Gates(baseline=run).judge(run).failures[0]
    live = wb.compare(caching["plain"], model, row, duration=0.5)
    assert (live.verdict, "candidate: The response cache answered" in live.doubt) == ("inconclusive", True)
    sweep = wb.sweep(model, row, concurrency=[1, 2], requests=10, warmup=0)
    assert (sweep.best, sweep.knee) == (None, None)


@pytest.mark.parametrize("name", ["cached", "outer", "text", "integer"])
def test_made_up_requests_miss_the_cache(caching, name):
    run = wb.bench(caching[name], requests=40, warmup=0.05)
    assert (run.errors, run.server["cache_hit_rate"], run.cache_hit_rates) == (0, 0, {})


def test_made_up_requests_differ_and_their_scalars_are_stated(http, server):
    texts = [request["text"].item() for request in requests_of(http["shout"], None, 500)]
    assert len(set(texts)) == 500
    with wb.connect(server.grpc_url) as client:
        run = wb.bench(client["count"], requests=8, warmup=0)
    assert run.requests["replies"].tolist() == [1] * 8
    assert "made-up input (n [1]), with n = 1." in run.explain()


def test_a_slow_model_is_steady_and_a_stall_is_still_seen():
    for concurrency in (1, 4, 16, 64):
        assert in_rounds(concurrency, 0.4, rounds=3).flags == []
    paced = run_of(np.arange(20) / 20, [400] * 20, concurrency=None, rate=20)
    assert paced.flags == []
    latencies = np.array([10] * 50 + [400] + [10] * 50)
    assert run_of(np.cumsum([0, *latencies[:-1]]) / 1e3, latencies).stall_ms == pytest.approx(400)


def test_a_sweep_that_is_still_rising_has_no_knee():
    for levels in ([1, 4, 16, 64], [60, 62, 64], [8]):
        sweep = wb.Sweep("concurrency", [in_rounds(level, 0.4, 3) for level in levels])
        assert (sweep.knee, sweep.best.concurrency) == (None, levels[-1])
        assert "No knee was reached" in repr(sweep)
    level_off = [in_rounds(1, 0.4, 3), in_rounds(4, 0.4, 3), in_rounds(16, 1.6, 3)]
    assert wb.Sweep("concurrency", level_off).knee.concurrency == 4


def test_a_sweep_that_was_cut_short_fails_its_gate():
    assert Gates().judge(wb.Sweep("concurrency", [in_rounds(1, 0.4, 3)], interrupted=True)).failures


def test_runs_of_another_load_model_or_input_are_not_compared(http, tmp_path):
    def run(name="double", data=HALF_BAD[:50], requests=25, **options):
        return wb.bench(http[name], data, requests=requests, warmup=0, **options)

    baseline = run().save(tmp_path / "run.parquet")
    assert wb.compare(baseline, run(requests=30, data=np.ones((50, 4)))).doubt == ""
    others = {
        "another load: concurrency 1 and batch_size 1, against concurrency 2": run(concurrency=2),
        "against concurrency 1 and batch_size 2": run(batch_size=2),
        "another model: 'double', against 'add'": run("add"),
        "another input: the data differs": run(data=np.zeros((50, 4))),
        "50 rows of your data, against made-up input": run(data=None),
        "other parameters": run(parameters={"max_tokens": 5}),
    }
    for difference, other in others.items():
        comparison = wb.compare(baseline, other)
        assert (comparison.verdict, difference in repr(comparison)) == ("inconclusive", True), difference


def test_a_run_without_a_fingerprint_is_compared_on_what_it_states(http):
    old = wb.Run.read(SAVED)
    rows = int(re.search(r"\d+", old.settings["data"])[0])
    same, more = (wb.bench(http["double"], np.ones((n, 4)), concurrency=2, requests=2) for n in (rows, rows + 9))
    assert "another" not in wb.compare(old, same).doubt
    assert "another input" in wb.compare(old, more).doubt


def test_verify_does_not_pass_with_nothing_batched(http):
    ids = [[1], [1, 2], [1, 2, 3]]
    tokens = {"ids": ids, "mask": ids}
    with pytest.raises(wb.InputError, match="no two rows have the same shape"):
        wb.verify(http["tokens"], tokens)
    assert not wb.verify(http["tokens"], tokens, pad=0, outputs="rows").ok
    assert "2 of 4 rows could be batched" in repr(wb.verify(http["tokens"], {key: [*ids, [5]] for key in tokens}))
    with pytest.raises(wb.InputError, match="one row"):
        wb.verify(http["double"], HALF_BAD[:1])
    for options in ({"batch_size": 1}, {"batch_sizes": [1]}):
        with pytest.raises(wb.InputError, match="the batch size is 1"):
            wb.verify(http["double"], HALF_BAD[:4], **options)
    with pytest.raises(wb.ModelError, match="could not be run as a batch"):
        wb.verify(http["liar"], [[4] * 4] * 6)  # it answers with one row, whatever it gets


def test_verify_gives_the_reference_its_inputs_by_name(tmp_path):
    spec = (TensorProto.FLOAT, ["n", 1])
    first, second = (
        zoo.onnx_file(tmp_path / f"{order}.onnx", [("Sub", ["a", "b"], ["y"])], dict.fromkeys(order, spec), {"y": spec})
        for order in ("ab", "ba")
    )
    with wb.local(first, 1) as model, wb.local(second, 1) as reference:
        assert wb.verify(model, reference, ([5, 6], [3, 1])).ok


def test_the_time_of_replies_from_a_thread_is_not_put_on_the_network(caching, tmp_path):
    sweep = wb.sweep(caching["threaded"], concurrency=[1, 2], requests=4, warmup=0)
    assert "network" not in sweep.runs[0].explain()
    assert "end when its execute returns" in sweep.runs[0].explain()
    legends = [ax.get_legend() for ax in sweep.plot().figure.axes]
    labels = [text.get_text() for legend in legends if legend for text in legend.texts]
    assert labels
    assert "network and client" not in labels
    assert sweep.to_csv(tmp_path / "s.csv").read_text().splitlines()[1].split(",")[3] == ""


@contextlib.contextmanager
def proxy(route):
    """An HTTP proxy. `route` takes a request's path, and gives the URL to pass it on to, or None for a 401."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            url = route(self.path)
            if url is None:
                return self.send_error(401)
            request = urllib.request.Request(url, body or None, dict(self.headers), method=self.command)
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
                self.send_response(200)
                for header in reply.headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(reply.read())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.02]).start()
        try:
            with wb.connect(f"http://127.0.0.1:{listener.server_port}") as client:
                yield client
        finally:
            listener.shutdown()


@pytest.fixture
def replica(repo, tmp_path):
    repo.add("add", zoo.adder(tmp_path / "add.onnx"), instances=1)
    with wb.serve(repo.path, arguments=zoo.FAST) as running:
        yield running


def test_replicas_behind_a_proxy_give_no_server_figures(server, replica):
    with wb.connect(replica.http_url) as client:
        client["add"].map(np.ones((300, 4)), batch_size=1)
    turns = itertools.cycle([server.http_url, replica.http_url])

    def in_turn(path):
        return next(turns) + path

    def statistics_from_one(path):
        return replica.http_url + path if path.endswith("stats") else in_turn(path)

    for route, requests in ((in_turn, 20), (in_turn, 21), (statistics_from_one, 20)):
        with proxy(route) as client:
            run = wb.bench(client["add"], requests=requests, warmup=0)
        assert (run.errors, run.server, "other traffic" in run.flags) == (0, {}, False)
        assert "no server figures" in run.explain()
        assert "several replicas" in run.explain()


def test_the_load_loop_makes_no_other_call(server):
    paths = []

    def route(path):
        paths.append(path.rpartition("/")[2])
        return server.http_url + path

    with proxy(route) as client:
        run = wb.bench(client["liar"], [[0] * 4, [1] * 4], requests=10, warmup=0)
    first = paths.index("infer")
    assert (run.errors, paths[first : first + 10]) == (5, ["infer"] * 10)


def test_an_error_on_every_worker_is_raised(server):
    expired = threading.Event()

    def route(path):  # the token expires once the workers have rehearsed
        if path.endswith("double/stats"):
            expired.set()
        return None if expired.is_set() else server.http_url + path

    with proxy(route) as client, ThreadPoolExecutor(2) as pool, pytest.raises(wb.ConnectError, match="401"):
        wb.bench(client["double"], concurrency=2, requests=4, warmup=0, executor=pool)


def test_warm_up_does_not_grow_with_the_concurrency(http):
    before = http.statistics("sleep")["requests"].item()
    wb.bench(http["sleep"], [0.01], concurrency=500, requests=5)
    assert http.statistics("sleep")["requests"].item() - before < 120


def test_a_comparison_sends_nothing_after_its_duration(http):
    before = http.statistics("sleep")["requests"].item()
    comparison = wb.compare(http["sleep"], http["sleep"], [0.04], duration=0.1)
    assert http.statistics("sleep")["requests"].item() - before <= 5
    assert (comparison.verdict, "Raise duration=" in repr(comparison)) == ("inconclusive", True)
    assert "nan" not in repr(comparison)


def test_too_few_requests_are_put_in_words():
    few, some = in_rounds(1, 0.01, 5), in_rounds(1, 0.01, 30)
    assert "too few requests" in repr(few)
    for pair, metric in itertools.product([(few, few), (some, some), (few, some)], ["p50", "p99", "throughput"]):
        assert not re.search(r"\b(nan|inf)\b|-100", repr(wb.compare(*pair, metric=metric)))


def test_the_intervals_of_higher_percentiles_lie_no_lower():
    random = np.random.default_rng(0)
    for _ in range(20):
        latencies = 10 + random.random(2000)
        latencies[600:790] += 5  # a slow spell, which makes the p90 uncertain
        latencies[random.choice(2000, 30)] += 100 * random.random(30)
        run = run_of(np.arange(2000) / 100, latencies)
        bounds = np.array([run.interval(metric) for metric in ("p50", "p90", "p95", "p99")])
        assert (np.diff(bounds, axis=0) >= 0).all()


CALLS = {
    "bench": wb.bench,
    "sweep": lambda model, **options: wb.sweep(model, **{"concurrency": [1, 2]} | options),
    "compare": lambda model, **options: wb.compare(model, model, **options),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_huge_sizes_are_refused_before_any_input_is_made(http, tmp_path, call):
    with wb.local(zoo.adder(tmp_path / "add.onnx"), 1) as local:
        cases = [
            (http["double"], {"batch_size": 10**9}, "max_batch_size of 8"),
            (local, {"batch_size": 10**9}, "batch_size"),
            (local, {"batch_size": 10**9, "data": np.ones((3, 4))}, "batch_size"),
            (http["tokens"], {"shapes": {"ids": [10**12], "mask": [10**12]}}, "2 GiB"),
            (http["double"], {"concurrency": [1, 10**9] if call is CALLS["sweep"] else 10**9}, "concurrency"),
        ]
        for model, options, words in cases:
            with pytest.raises(wb.InputError, match=words):
                call(model, **options)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_mistaken_options_get_a_fix(http, call):
    with pytest.raises(wb.InputError, match="Did you mean 'concurrency'"):
        call(http["double"], concurency=2)
    for shapes in ([3], [[3], [3]], {"ids": 3}, {"ids": "3"}, {"ids": [2.5]}, np.array([3, 3])):
        with pytest.raises(wb.InputError, match=r"shapes=\{'ids': \[16\]"):
            call(http["tokens"], shapes=shapes)


def test_mistaken_options_of_verify_get_a_fix(http):
    with pytest.raises(wb.InputError, match="Did you mean 'batch_sizes'"):
        wb.verify(http["double"], HALF_BAD[:2], batchsizes=[2])
    with pytest.raises(wb.InputError, match="no option 'shapes'"):
        wb.verify(http["double"], HALF_BAD[:2], shapes=[4])
    with pytest.raises(wb.InputError, match="takes a list"):
        wb.verify(http["double"], HALF_BAD[:2], batch_sizes=2)
