"""Load tests. The bounds are wide: these check the logic, and benchmarks/ checks the accuracy."""

import csv
import math
import multiprocessing
import os
import signal
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import zoo
from conftest import after, interrupt

import workbench as wb

DATA = np.arange(4000, dtype=np.float32).reshape(-1, 4) + 20
SAVED = Path(__file__).with_name("saved") / "run-format-1.parquet"


def test_a_closed_loop_keeps_its_concurrency(client):
    run = wb.bench(client["sleep"], [0.01], concurrency=3, requests=60)
    table = run.requests
    assert (len(table), run.errors, table["ok"].all()) == (60, 0, True)
    assert 30 < run.throughput <= 100
    assert run.percentile(50) == pytest.approx(table["latency_ms"].median())
    assert run.percentile(50) * run.throughput / 1000 == pytest.approx(3, rel=0.3)  # Little's law
    assert run.server["compute_ms"] >= 10
    assert "waiting in the server's queue" in run.explain()
    assert "no dynamic_batching" in run.explain()
    assert not run.reliable(99)
    assert "too few samples" in repr(run)


def test_failures_are_counted_by_kind_and_are_not_throughput(client):
    run = wb.bench(client["double"], [[1] * 4, [13] * 4], requests=40)
    assert (run.errors, run.errors_by_kind, len(run.latencies)) == (20, {"refused": 20}, 20)
    assert run.throughput == pytest.approx(20 / run.duration)
    assert "unlucky" in run.explain()
    assert wb.bench(client["liar"], [[1] * 4], requests=5).errors == 5  # answered, but in the wrong shape
    late = wb.bench(client["sleep"], [0.1], requests=2, timeout=0.02, warmup=0)
    assert (late.errors_by_kind, late.throughput, math.isnan(late.percentile(50))) == ({"timeout": 2}, 0, True)
    assert "timeout" in late._repr_html_()
    client["sleep"].infer(0)


def test_made_up_input(http, examples):
    run = wb.bench(examples["bert"], requests=3)
    assert run.errors == 0
    assert "made-up input (input_ids [128]" in run.explain()
    with pytest.raises(wb.InputError, match=r"axis 0 of 'ids'.*axis 0 of 'mask'.*shapes=\{'ids': \[16\]"):
        wb.bench(http["tokens"])
    assert wb.bench(http["tokens"], shapes={"ids": [3], "mask": [3]}, requests=3, warmup=0).errors == 0


@pytest.mark.parametrize(
    "options",
    [{"rate": 1, "concurrency": 1}, {"concurrency": 0}, {"duration": math.nan}, {"batch_size": 9}, {"concurency": 2}],
)
def test_bad_options(http, options):
    with pytest.raises(wb.InputError):
        wb.bench(http["double"], **options)


def test_steps_streams_and_sequences(server, http, examples):
    assert list(wb.bench(http["chain"], requests=20).server["steps"]) == ["add", "double"]
    crowded = wb.bench(examples["embed"], wb.examples.sentences()[0], concurrency=16, requests=100).server
    assert crowded["queue_ms"] >= 0.9 * crowded["steps"]["bert"]["queue_ms"] > 0
    assert wb.bench(http["total"], concurrency=2, requests=20).errors == 0
    with wb.connect(server.grpc_url) as client:
        run = wb.bench(client["count"], [4], requests=5)
    table = run.requests
    assert table["replies"].tolist() == [4] * 5
    assert (table["first_reply_ms"] + 3 * table["between_replies_ms"] <= table["latency_ms"]).all()
    assert "first reply" in run.explain()


def test_it_notices_other_traffic_shapes_that_differ_and_a_busy_client(http, examples):
    model = http["double"]
    with after(0.5, lambda: model.map(DATA, batch_size=1)):
        assert "other traffic" in wb.bench(model, rate=20, duration=1, warmup=0).flags
    tokens = wb.examples.tokenize(["word " * n for n in range(1, 30)])
    assert "because shapes differ" in wb.bench(examples["bert"], tokens, concurrency=8, requests=60).explain()
    run = wb.bench(model, requests=30)
    run.facts["client_cpu"] = 0.97
    assert "client is the limit" in run.explain()


def test_an_interrupt_keeps_the_partial_run(client):
    with after(0.5, interrupt):
        run = wb.bench(client["sleep"], [0.01], concurrency=2, duration=60, warmup=0)
    assert run.interrupted
    assert 0 < len(run) < 100
    assert "interrupted" in run.explain()


def test_runs_are_saved_whole(http, tmp_path):
    for data in (DATA, [[1] * 4, [13] * 4]):
        run = wb.bench(http["double"], data, rate=np.int64(500), requests=40, batch_size=np.int64(1))
        back = wb.Run.read(run.save(tmp_path / "run.parquet", overwrite=True))
        pd.testing.assert_frame_equal(back.requests, run.requests)
        assert (back.facts, repr(back)) == (run.facts, repr(run))
    with pytest.raises(wb.ExistsError):
        wb.Run.read(SAVED).save(tmp_path / "run.parquet")
    run.facts["format"] = 3
    with pytest.raises(wb.FormatError, match="Upgrade"):
        wb.Run.read(run.save(tmp_path / "newer.parquet"))
    pd.DataFrame({"a": [1]}).to_parquet(tmp_path / "other.parquet")
    for path in (tmp_path / "other.parquet", __file__):
        with pytest.raises(wb.FormatError, match="not a run"):
            wb.Run.read(path)


def test_a_run_saved_in_the_first_format_opens():
    run = wb.Run.read(SAVED)
    assert (len(run), run.errors_by_kind, run.concurrency, run.settings["model"]) == (40, {"refused": 10}, 2, "double")
    assert "10 of 40 requests failed" in repr(run)


def test_a_sweep_flags_a_stalled_level_and_does_not_choose_it(server, http, tmp_path):
    (triton,) = psutil.Process(server._guard.pid).children()

    def stall():
        triton.suspend()
        time.sleep(0.3)
        triton.resume()

    with after(1.5, stall):
        sweep = wb.sweep(http["sleep"], [0.005], batch_size=[1, 4, 2], duration=1, warmup=0)
    assert "stalled" in sweep.table["flags"][1]
    assert sweep.table["throughput"].idxmax() == 1
    assert sweep.best.batch_size == sweep.knee.batch_size == 2
    rows = list(csv.DictReader(sweep.to_csv(tmp_path / "out.csv").read_text().splitlines()))
    assert list(rows[0])[1:6] == [
        "Inferences/Second",
        "Client Send",
        "Network+Server Send/Recv",
        "Server Queue",
        "Server Compute Input",
    ]
    assert int(rows[0]["p50 latency"]) == round(sweep.runs[0].percentile(50) * 1000)
    assert len(sweep.plot().figure.axes) == 2
    with pytest.raises(wb.InputError, match="one of"):
        wb.sweep(http["sleep"], concurrency=[1], rate=[1])


def test_compare(http, repo):
    """The verdicts' logic is tested with no server. This is the way through a real one, with a wide margin."""
    zoo.add_python(repo, "slow", zoo.SLEEP.replace("max())", "max()) + 0.04"), *zoo.SECONDS)
    with wb.local(repo.path / "slow", workers=1) as slow:
        assert wb.compare(http["sleep"], slow, [0.001]).verdict == "slower"
    failing = wb.compare(http["double"], http["liar"], [[1] * 4])
    assert (failing.verdict, "Requests failed" in repr(failing)) == ("inconclusive", True)


def test_verify(client):
    one, two = client.model("add", 1), client.model("add", 2)
    assert wb.verify(two, client["add"], DATA).ok
    assert wb.verify(one, DATA, batch_sizes=[2, 32]).ok
    different = wb.verify(one, two, DATA[::-1])
    assert not different.ok
    assert different.differences["y"][:4] == ("y", False, 1, 999)
    ragged = wb.verify(client["tokens"], data=([[1], [2], [3, 4]],) * 2)
    assert ragged.table.set_index("output")["ok"].to_dict() == {"same": True, "total": True, "rows": False}
    assert wb.verify(client["shout"], ["a", "bb"]).ok
    assert wb.verify(one, [[math.nan] * 4] * 2).ok


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as executor:
        yield executor


def test_workers_name_the_rows_of_the_data_and_keep_each_stream_whole(client, pool):
    lengths = np.random.default_rng(0).integers(1, 5, 5000)
    run = wb.bench(client["count"], lengths, concurrency=2, requests=12, warmup=0, executor=pool)
    table = run.requests
    assert table["replies"].tolist() == lengths[table["row"]].tolist()
    assert table["row"].max() > 2048  # beyond the size of the sample
    assert run.replies.groupby("request")["reply_ms"].first().tolist() == table["first_reply_ms"].tolist()


def test_a_process_pool_shares_rows_and_rate(client, pool):
    np.testing.assert_array_equal(client["double"].map(DATA, executor=pool)["y"], DATA * 2)
    ids = [[1] * (n % 5 + 1) for n in range(70)]
    assert [row.tolist() for row in client["tokens"].map(ids, ids, pad=0, trim="same", executor=pool)["same"]] == ids
    with pytest.raises(wb.ModelError, match="row 700") as caught:
        client["double"].map(np.where(np.arange(1000)[:, None] == 700, 13, DATA), executor=pool)
    np.testing.assert_array_equal(caught.value.partial["y"], DATA[caught.value.partial.rows] * 2)
    run = wb.bench(client["double"], DATA, rate=100, requests=51, executor=pool)
    np.testing.assert_allclose(np.sort(run.requests["start_s"]), np.arange(51) / 100)
    assert run.requests["worker"].value_counts().tolist() == [26, 25]
    assert run.percentile(90) == np.percentile(run.requests["latency_ms"], 90)


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")  # Dask's own
def test_a_dask_worker_is_killed_part_way(http):
    from distributed import Client

    model, data = http["sleep"], np.linspace(0.004, 0.005, 1600, dtype=np.float32)
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, silence_logs=60) as dask:

        def kill_once_busy():
            victim, before = min(dask.run(os.getpid).values()), http.statistics("sleep")["requests"].item()
            while http.statistics("sleep")["requests"].item() < before + 100:
                time.sleep(0.02)
            os.kill(victim, signal.SIGKILL)

        with after(0, kill_once_busy):
            np.testing.assert_array_equal(model.map(data, executor=dask)["slept"][:, 0], data)
        dask.wait_for_workers(2)
        with after(0, kill_once_busy):
            run = wb.bench(model, data, concurrency=2, duration=2, warmup=0, executor=dask)
    assert run.lost_workers == 1
    assert len(run) > 0
    assert "1 of 2 workers were lost" in run.explain()
