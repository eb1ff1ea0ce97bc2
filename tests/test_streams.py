"""Each request's row, and the figures of streams: the first reply, the gaps and replies a second."""

import math
from pathlib import Path

import matplotlib.pyplot as plt
import memory
import numpy as np
import pandas as pd
import pytest
import simulated
from typer.testing import CliRunner

import workbench as wb
from workbench.cli import app
from workbench.measure import report
from workbench.measure.gates import Gates

SAVED = Path(__file__).with_name("saved")
STREAMING = {"dims": [-1], "max_batch_size": 0, "model_transaction_policy": {"decoupled": True}}


def run_of(streams, starts=None):
    """A run of streams, each given as the milliseconds of its replies. By default, one starts as the last ends."""
    ends = np.float32([times[-1] for times in streams])
    columns = {
        "start_s": (np.cumsum(ends, dtype=float) - ends) / 1e3 if starts is None else np.asarray(starts, float),
        "latency_ms": ends,
        "from_send_ms": ends,
        "error": np.zeros(len(ends), np.uint8),
        "first_reply_ms": np.float32([times[0] for times in streams]),
        "replies": np.uint32([len(times) for times in streams]),
    }
    facts = wb.Run.read(SAVED / "stream-format-2.parquet").facts | {"kinds": [""], "messages": {}, "server": {}}
    return wb.Run(columns, facts, np.concatenate(streams).astype(np.float32))


def counting(x):
    """As many replies as x says, and then an empty one, or a failure if x is negative."""
    for value in range(abs(int(x.item()))):
        yield np.float32([value])
    if x < 0:
        raise wb.ModelError("counted backwards")
    yield np.float32([])


@pytest.mark.parametrize("load", [{"concurrency": 3}, {"rate": 5000, "poisson": True}, {"batch_size": 4}])
def test_each_request_names_its_row_of_the_data(load):
    model, endpoint = memory.model(lambda x: x, dims=[1])
    run = wb.bench(model, np.arange(20_000, dtype=np.float32), requests=300, warmup=0.01, **load)
    sent = [request["x"][0, 0] for request in endpoint.requests]
    rows = run.requests.sort_values("start_s")["row"].tolist()
    assert any(sent[first : first + 300] == rows for first in range(len(sent)))
    assert max(rows) > 15_000


def test_made_up_rows_are_numbered_too():
    model, endpoint = memory.model(lambda x: x)
    rows = wb.bench(model, requests=2100, warmup=0).requests["row"]
    values = [request["x"].tobytes() for request in endpoint.requests[:2100]]
    assert len(set(zip(rows, values, strict=True))) == rows.nunique() == 2048


def test_empty_final_replies_and_failed_streams_do_not_count():
    model, _ = memory.model(counting, lambda x: 0.002 if x > 0 else 0.007, **STREAMING)
    run = wb.bench(model, [[4], [-3]], requests=10, warmup=0)
    assert (run.errors, len(run.replies)) == (5, 20)
    assert run.samples("between_replies_p50") == pytest.approx([2] * 15, abs=0.01)
    assert run.value("replies_per_s") == pytest.approx(20 / run.duration)
    assert run.value("first_reply_p50") == run.requests["first_reply_ms"].median()


def test_the_figures_of_known_streams():
    run = run_of([[50 + stream, 60 + stream, 70 + stream, 100 + stream] for stream in range(41)])
    summary = run.summary()
    assert (summary["first_reply_p50_ms"], run.value("first_reply_p90"), run.value("first_reply_mean")) == (70, 86, 70)
    assert (summary["between_replies_p50_ms"], summary["between_replies_p99_ms"]) == (10, 30)
    assert summary["replies_per_s"] == pytest.approx(4 / 0.12)
    for metric in ("first_reply_p50", "between_replies_p99", "between_replies_mean", "replies_per_s"):
        low, high = run.interval(metric)
        assert 0 < low <= run.value(metric) <= high


def test_a_plain_run_has_no_figures_of_streams():
    run = wb.Run.read(SAVED / "run-format-1.parquet")
    assert "replies_per_s" not in run.summary()
    with pytest.raises(wb.InputError, match="'double' has no first_reply_p50: it is not decoupled"):
        run.value("first_reply_p50")


def test_streams_saved_in_the_first_format_give_no_percentile_of_gaps(tmp_path):
    old = wb.Run.read(SAVED / "stream-format-1.parquet")
    for run in (old, wb.Run.read(old.save(tmp_path / "again.parquet"))):
        assert (len(run), run.errors, run.requests["between_replies_ms"].count()) == (32, 8, 16)
        assert run.value("first_reply_p50") == pytest.approx(run.requests["first_reply_ms"].median())
        assert run.value("replies_per_s") == pytest.approx(64 / run.duration)
        assert math.isnan(run.summary()["between_replies_p99_ms"])
        assert "first_reply_p50" in repr(run)
        with pytest.raises(wb.InputError, match="Measure it again"):
            run.value("between_replies_p99")


def test_the_second_format_keeps_rows_replies_and_whatever_else_a_run_has(tmp_path):
    run = wb.Run.read(SAVED / "stream-format-2.parquet")
    assert run.requests["replies"].tolist() == [[4, 1, 3, 0][row] for row in run.requests["row"]]
    assert len(run.replies) == 64
    more = wb.Run(run.columns | {"queue_ms": np.arange(32.0)}, run.facts | {"more": {"a": np.arange(2)}}, run.reply_ms)
    back = wb.Run.read(more.save(tmp_path / "run.parquet"))
    pd.testing.assert_frame_equal(back.requests, more.requests)
    pd.testing.assert_frame_equal(back.replies, run.replies)
    assert back.facts["more"] == {"a": [0, 1]}


def steady(count, gap=10, seed=0):
    """Streams of 100 replies, whose gaps vary by 2%."""
    return list(40 + np.cumsum(np.random.default_rng(seed).normal(gap, gap / 50, (count, 100)), axis=1))


def test_one_stall_among_thousands_of_gaps_shows():
    streams = steady(60)
    assert "stream stalled" not in run_of(streams).flags
    streams[20][50:] += 300
    run = run_of(streams)
    assert run.value("between_replies_p99") < 11
    assert run.summary()["longest_gap_ms"] == pytest.approx(310, abs=1)
    assert "stream stalled" in run.flags
    assert "1 of 60 streams stalled. The longest stall took 310 ms, after reply 50 of request 20" in repr(run)
    each_gap = run.plot().figure.axes[2]
    assert each_gap.collections[-1].get_offsets()[0, 1] == run.longest_gap_ms
    plt.close("all")
    verdict = Gates(between_replies_p99_ms=20, longest_gap_ms=100).judge(run)
    assert ["paused for 310 ms" in failure for failure in verdict.failures] == [True]
    page = report.page(run, verdict)
    assert all(text in page for text in ("<h1>FAILED", "between_replies_p99", "streams stalled"))


def test_replies_in_one_read_share_its_silence_and_hide_no_stall():
    late = run_of([[50, 50, 60, 70, 100, 100, 100, 110]])
    assert late.samples("between_replies_p50").tolist() == [10] * 6
    assert "read with the one before them" in late.explain()
    stalled = run_of([[50, 60, 70, 80, 90, 600, 600, 600, 610]])
    assert stalled.samples("between_replies_p50").tolist() == [10, 10, 10, 10, 490, 10, 10, 10]
    assert (stalled.longest_gap_ms, "3 replies came at once" in stalled.explain()) == (510, True)
    assert run_of([[5, 5, 5]]).value("between_replies_p50") == 0


def test_streams_of_one_reply_have_no_gaps():
    run = run_of([[5]] * 30)
    assert np.isnan([run.value("between_replies_p50"), run.longest_gap_ms, *run.interval("between_replies_p50")]).all()
    assert "too few replies" in repr(run)
    assert len(Gates(between_replies_p99_ms=20, longest_gap_ms=100).judge(run).failures) == 2


@pytest.mark.parametrize("shared_by", ["stream", "moment"])
def test_the_interval_of_gaps_covers_the_truth_when_they_are_alike(shared_by):
    random = np.random.default_rng(0)
    covered = 0
    for _ in range(100):
        common = random.normal(0, 1, (20, 1)) if shared_by == "stream" else np.repeat(random.normal(0, 1, 20), 5)
        streams = list(np.cumsum(10 + common + random.normal(0, 0.1, (20, 100)), axis=1))
        low, high = run_of(streams, starts=np.zeros(20)).interval("between_replies_p50")
        covered += low <= 10 <= high
    assert covered >= 90


def test_the_gates_of_streams_pass_only_on_evidence():
    def failures(count, **limits):
        return " ".join(Gates(**limits).judge(run_of(steady(count))).failures)

    assert "too few" in failures(5, between_replies_p99_ms=20)
    assert "above the limit" in failures(30, between_replies_p99_ms=10)
    assert "too few" in failures(30, first_reply_p99_ms=60)
    assert "above the limit" in failures(300, first_reply_p99_ms=45)
    assert not failures(300, first_reply_p99_ms=60, between_replies_p99_ms=11, longest_gap_ms=15)
    baseline = run_of(steady(30, gap=5))
    for metric in ("between_replies_p99", "replies_per_s"):
        assert "worse than the baseline's" in failures(30, baseline=baseline, metric=metric)
        assert not failures(30, baseline=run_of(steady(30, gap=15)), metric=metric)
    with pytest.raises(wb.InputError, match="Measure it again"):
        Gates(baseline=wb.Run.read(SAVED / "stream-format-1.parquet"), metric="between_replies_p50")


def test_models_are_compared_by_their_streams(monkeypatch):
    simulated.use_clock(monkeypatch)
    slow, quick = (memory.model(counting, lambda x, gap=gap: gap, **STREAMING)[0] for gap in (0.02, 0.01))
    for metric, ratio in {"first_reply_p50": 0.5, "between_replies_p90": 0.5, "replies_per_s": 2}.items():
        found = wb.compare(slow, quick, [[4], [7]], metric=metric)
        assert (found.verdict, found.ratio) == ("faster", pytest.approx(ratio, rel=0.05))
    assert " replies/s" in repr(found)
    assert "too few replies" in wb.compare(slow, quick, [[1]], metric="between_replies_p50").doubt
    with pytest.raises(wb.InputError, match="not decoupled"):
        wb.compare(slow, memory.model(lambda x: x, dims=[1])[0], [[4]], metric="replies_per_s")


def test_the_command_holds_streams_to_limits(server, tmp_path):
    (tmp_path / "n.txt").write_text("4")

    def bench(model, *gates):
        arguments = ["bench", model, str(tmp_path / "n.txt"), "--url", server.http_url, "--requests=3", *gates]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    assert bench("count", "--longest-gap-ms=60000").exit_code == 0
    failed = bench("count", "--first-reply-p99-ms=1")
    assert (failed.exit_code, "first reply's p99 of" in failed.output) == (1, True)
    with pytest.raises(wb.InputError, match="'double': it is not decoupled"):
        bench("double", "--between-replies-p99-ms=1")
