"""Each request's row, and the figures of streams: the first reply, the gaps and replies a second."""

import math
from pathlib import Path

import memory
import numpy as np
import pandas as pd
import pytest

import workbench as wb

SAVED = Path(__file__).with_name("saved")
DECOUPLED = {"dims": [1], "max_batch_size": 0, "model_transaction_policy": {"decoupled": True}}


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
    model, _ = memory.model(counting, lambda x: 0.002 if x > 0 else 0.007, **(DECOUPLED | {"dims": [-1]}))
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
