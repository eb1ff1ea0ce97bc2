"""The logic of `bench`, `sweep`, `compare` and the gates, with no server and on a simulated clock."""

import itertools

import memory
import numpy as np
import pytest
import simulated
from simulated import ROWS, noisy, with_slow_rows

import workbench as wb
from workbench.measure import load, report, stats
from workbench.measure.gates import Gates


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    simulated.use_clock(monkeypatch)


def taking(seconds):
    return simulated.model(lambda row: seconds)


def failures(gates, model, data=ROWS, **options):
    """As `workbench bench` does."""
    return gates.judge(wb.bench(model, data, **options or {"until": gates.can_judge})).failures


def test_pacing():
    assert list(itertools.islice(load.pace(4, phase=0.5), 3)) == [0.125, 0.375, 0.625]
    gaps = np.diff(list(itertools.islice(load.pace(100, poisson=True), 20_000)))
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.01, 0.01), rel=0.03)


def test_intervals_cover_the_truth_when_samples_are_correlated():
    noise = np.random.default_rng(0).normal(size=(200, 4050))
    series = 100 + np.array([np.convolve(row, np.ones(50), "valid") for row in noise])  # each is like its 50 neighbours
    for interval in (stats.mean_interval, lambda values: stats.percentile_interval(values, 50)):
        assert np.mean([low <= 100 <= high for low, high in map(interval, series)]) >= 0.92
    assert [stats.student(n) for n in (3, 9, 30)] == pytest.approx([3.182, 2.262, 2.042], rel=0.01)


def test_a_closed_loop_stops_by_itself_and_counts_rows():
    run = wb.bench(taking(0.01), [1], concurrency=3, batch_size=4)
    assert (run.throughput, run.percentile(50), run.duration) == pytest.approx((400, 30, 1.6), rel=0.05)
    assert run.flags == []


def test_a_run_does_not_stop_by_itself_before_it_could_meet_rare_rows():
    run = wb.bench(simulated.model(lambda row: 0.5 if row in ROWS[-12:] else 0.04), ROWS)
    assert (len(run) >= 300, run.percentile(100)) == (True, pytest.approx(500, rel=0.01))
    assert len(wb.bench(taking(0.04), [1])) < 50


def test_until_keeps_a_run_going_for_a_minute_at_most():
    assert 1000 <= len(wb.bench(taking(0.01), [1], until=lambda run: run.reliable(99))) < 1200
    assert wb.bench(taking(0.05), [1], until=lambda run: False).duration == pytest.approx(60, abs=0.5)
    with pytest.raises(wb.InputError, match="without duration="):
        wb.bench(taking(0.01), [1], until=bool, duration=1)


def test_an_open_loop_counts_from_the_due_time():
    calm = wb.bench(taking(0.002), [1], rate=50, duration=1)
    assert (len(calm), calm.overloaded) == (50, False)
    np.testing.assert_allclose(np.sort(calm.requests["start_s"]), np.arange(50) / 50)
    run = wb.bench(taking(0.01), [1], rate=200, duration=0.6, max_in_flight=2)
    assert (len(run), run.overloaded, run.steady) == (120, True, False)
    assert (run.percentile(100), run.requests["from_send_ms"].median()) == pytest.approx((605, 20), rel=0.01)
    assert "Overloaded" in run.explain()


def test_a_hopeless_rate_ends_in_bounded_time_and_memory():
    run = wb.bench(taking(0.01), [1], rate=1e6, duration=0.1, max_in_flight=4)
    assert len(run) + run.unsent == pytest.approx(100_000, abs=1)
    assert len(run) < 1000
    assert "never sent" in run.explain()


@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_slow_row_is_no_stall_and_a_stall_is_no_slow_row(concurrency):
    run = wb.bench(with_slow_rows(0.005, 0.3, every=500), ROWS, requests=1000, concurrency=concurrency)
    assert (run.stall_ms, "slow by nature" in run.explain()) == (0, True)
    calls = itertools.count()
    stalling = simulated.model(lambda row: 0.3 if next(calls) == 400 else 0.005)
    run = wb.bench(stalling, ROWS, requests=1000, concurrency=concurrency)
    assert (run.stall_ms, "slow by nature" in run.explain()) == (pytest.approx(300, rel=0.01), False)


def test_slow_rows_do_not_move_the_knee():
    for seconds in (1, 2, 3):
        sweep = wb.sweep(with_slow_rows(0.005, 0.3), ROWS, concurrency=[1, 2, 4], duration=seconds)
        assert sweep.knee.concurrency == 1


def test_a_sweep_is_plotted_in_the_order_of_its_levels():
    sweep = wb.sweep(taking(0.01), [1], concurrency=[4, 1, 2], duration=1)
    np.testing.assert_allclose(sweep.plot().lines[0].get_ydata(), [10, 20, 40], rtol=0.01)


def test_a_run_names_the_versions_that_answered():
    def deploy_on_the_way(x):
        endpoint.served_version = "2" if len(endpoint.requests) > 50 else "1"
        return x

    model, endpoint = memory.model(deploy_on_the_way, lambda x: 0.01)
    run = wb.bench(model, requests=100, warmup=0)
    assert (run.versions, run.flags, run.settings["version"]) == (["1", "2"], ["version changed"], None)
    assert "mix its versions 1 and 2" in run.explain()
    assert "version changed" in Gates().judge(run).failures[0]
    later = wb.bench(model, requests=100)
    assert (later.settings["version"], "changed its version" in wb.compare(run, later).doubt) == (2, True)


@pytest.mark.parametrize(("metric", "ratio"), [("mean", 10.9 / 8), ("throughput", 8 / 10.9), ("p99", 300 / 8)])
def test_a_comparison_counts_rare_slow_rows(metric, ratio):
    found = wb.compare(taking(0.008), with_slow_rows(0.005, 0.3), ROWS, metric=metric)
    assert (found.verdict, found.ratio) == ("slower", pytest.approx(ratio, rel=0.06))
    for seconds in (0.3, 0.6, 1, 2, 4):
        assert (
            wb.compare(taking(0.008), with_slow_rows(0.005, 0.3), ROWS, metric=metric, duration=seconds).verdict
            != "faster"
        )


def test_a_comparison_of_medians_is_not_swayed_by_a_large_minority():
    found = wb.compare(taking(0.02), simulated.model(lambda row: 0.2 if row % 10 < 3 else 0.01), ROWS)
    assert (found.verdict, found.ratio) == ("faster", pytest.approx(0.5, rel=0.01))


def test_comparisons_find_a_tenth_and_invent_nothing():
    same = [wb.compare(noisy(0.01, seed), noisy(0.01, seed + 100), duration=4).verdict for seed in range(20)]
    worse = [wb.compare(noisy(0.01, seed), noisy(0.011, seed + 100)).verdict for seed in range(20)]
    assert (same.count("inconclusive") >= 19, worse.count("slower") >= 18) == (True, True)


def test_runs_are_compared_and_the_faster_must_have_seen_the_data(tmp_path):
    slow, quick = (wb.bench(taking(seconds), ROWS, requests=40) for seconds in (0.03, 0.01))
    assert wb.compare(slow.save(tmp_path / "run.parquet"), quick).verdict == "faster"
    assert wb.compare(quick, quick).verdict == "inconclusive"
    assert "candidate ran on a sample of 40 of your 1000 rows" in wb.compare(slow, quick, metric="mean").doubt
    assert wb.compare(slow, wb.bench(taking(0.01), ROWS, requests=300), metric="mean").verdict == "faster"


def test_the_p99_gate_passes_only_on_evidence():
    gates = Gates(p99_ms=100)
    for seed in range(10):
        data = np.random.default_rng(seed).permutation(ROWS)
        assert "above the limit" in failures(gates, simulated.model(lambda row: 0.5 if row < 30 else 0.05), data)[0]
        assert not failures(gates, simulated.model(lambda row: 0.5 if row < 4 else 0.05), data)
    assert "298 requests are too few" in failures(gates, taking(0.05), requests=298)[0]
    assert not failures(gates, taking(0.05), requests=299)


@pytest.mark.parametrize("options", [{}, {"duration": 3}, {"duration": 0.5}, {"requests": 5}])
def test_a_wide_interval_does_not_pass_the_baseline_gate(options):
    gates = Gates(baseline=wb.bench(taking(0.02), ROWS), metric="throughput")
    assert failures(gates, with_slow_rows(0.02, 1, every=25), **options)


@pytest.mark.parametrize("metric", ["p50", "throughput", "p99"])
def test_an_unchanged_model_passes_the_baseline_gate(metric):
    for seed in range(4):
        for make in (lambda seed: noisy(0.02, seed), lambda seed: with_slow_rows(0.005, 0.3)):
            baseline = wb.bench(make(seed), ROWS, until=Gates(metric=metric).can_be_baseline)
            assert not failures(Gates(baseline=baseline, metric=metric), make(seed + 100))


def test_an_overloaded_run_does_not_pass():
    run = wb.bench(taking(0.01), [1], rate=150, duration=1)
    assert "<h1>FAILED" in report.page(run, Gates().judge(run))
    sweep = wb.Sweep("rate", [wb.bench(taking(0.01), [1], rate=50, duration=1), run])
    assert "<h1>Overloaded at some levels" in report.page(sweep, Gates().judge(sweep))


def test_a_file_holds_what_its_name_says(tmp_path):
    run = wb.bench(taking(0.01), requests=5)
    with pytest.raises(wb.InputError, match=r"Name it .*run\.parquet"):
        run.save(tmp_path / "run.csv")
    with pytest.raises(wb.InputError, match=r"Name it .*sweep\.csv"):
        wb.Sweep("concurrency", [run]).to_csv(tmp_path / "sweep.parquet")
    for folder in (tmp_path, f"{tmp_path}/runs/"):
        with pytest.raises(wb.FileError, match="is a folder"):
            run.save(folder, overwrite=True)
    assert not list(tmp_path.iterdir())
