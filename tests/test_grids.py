"""Sweeps over shapes and over two lists, with limits, on a simulated clock."""

import csv

import memory
import numpy as np
import pytest
import simulated

import workbench as wb

SHAPES = [{"x": [10]}, {"x": [40]}]


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    simulated.use_clock(monkeypatch)


def by_size():
    """10 ms, and 0.1 ms for each value."""
    return memory.model(lambda x: x, lambda x: 0.01 + x.size / 1e4, dims=[-1])


def test_two_lists_make_a_grid(tmp_path):
    grid = wb.sweep(by_size()[0], shapes=SHAPES, batch_size=[1, 4, 8], p99_ms=30)
    times = [[11, 14, 18], [14, 26, 42]]
    np.testing.assert_allclose(grid.table.pivot(index="shapes", columns="batch_size", values="p99_ms"), times, atol=0.1)
    assert list(grid.table["within_limit"]) == [True] * 5 + [False]
    assert (grid.best, grid.knee) == (grid.runs[2], None)
    assert "shapes [10] and batch_size 8, at 444 rows/s; shapes [40] and batch_size 4, at 154" in repr(grid)
    assert "too few requests to be sure" not in repr(grid)
    _, latency = grid.plot().figure.axes
    assert [text.get_text() for text in latency.texts] == ["11", "14", "18", "14", "26", "(42)"]
    last = list(csv.DictReader(grid.to_csv(tmp_path / "grid.csv").read_text().splitlines()))[-1]
    assert (last["Shapes"], last["Batch Size"], round(int(last["p50 latency"]), -2)) == ("[40]", "8", 42_000)


def test_shapes_alone_are_a_sweep():
    sweep = wb.sweep(by_size()[0], shapes=SHAPES, requests=20)
    assert (sweep.over, list(sweep.table["shapes"]), sweep.knee) == ("shapes", ["[10]", "[40]"], None)
    np.testing.assert_allclose(sweep.plot().lines[0].get_ydata(), [11, 14], atol=0.1)


def test_a_sweep_names_its_best_level_within_a_limit():
    sweep = wb.sweep(by_size()[0], shapes=SHAPES[1], batch_size=[1, 4, 8], p99_ms=30, requests=20)
    assert sweep.best.batch_size == 4
    assert "the best level is batch_size 4" in repr(sweep)
    assert "too few requests to be sure" in repr(sweep)
    assert sweep.plot().lines[-1].get_ydata()[0] == 30
    none = wb.sweep(by_size()[0], shapes=SHAPES[1], concurrency=[1, 2], p99_ms=5)
    assert (none.best, "No level that ran cleanly kept" in repr(none)) == (None, True)


def test_an_interrupted_grid_keeps_its_cells():
    def answer(x):
        if x.shape == (4, 40):
            raise KeyboardInterrupt
        return x

    grid = wb.sweep(memory.model(answer, lambda x: 0.01, dims=[-1])[0], shapes=SHAPES, batch_size=[1, 4], requests=9)
    assert (grid.interrupted, list(grid.table["requests"][:3])) == (True, [9, 9, 9])
    assert len(grid.plot().texts) == 4


@pytest.mark.parametrize(
    "options",
    [
        {"shapes": [*SHAPES, {"z": [3]}]},
        {"shapes": [*SHAPES, {"x": [3, 3, 3]}]},
        {"shapes": SHAPES, "batch_size": [1, 9]},
        {"shapes": SHAPES, "batch_size": [1], "concurrency": [1]},
        {"shapes": []},
    ],
)
def test_a_bad_level_is_refused_before_any_is_run(options):
    model, endpoint = by_size()
    with pytest.raises((wb.InputError, wb.NotFoundError)):
        wb.sweep(model, **options)
    assert not endpoint.requests


def test_a_sweep_of_streams_shows_the_replies(tmp_path):
    policy = {"model_transaction_policy": {"decoupled": True}}
    model = memory.model(lambda x: (x for _ in range(4)), lambda x: 0.005, dims=[1], **policy)[0]
    sweep = wb.sweep(model, [1], concurrency=[1, 2], requests=50, first_reply_p99_ms=10)
    assert sweep.best.concurrency == 1
    assert "first reply p99 ms  gaps p99 ms  replies/s" in repr(sweep)
    first, gaps = sweep.plot().figure.axes[1].lines[:2]
    np.testing.assert_allclose([first.get_ydata(), gaps.get_ydata()], [[5, 25], [5, 5]], atol=0.1)
    np.testing.assert_allclose(first.get_xdata(), 200, rtol=0.01)
    row = next(csv.DictReader(sweep.to_csv(tmp_path / "streams.csv").read_text().splitlines()))
    assert (int(row["first_reply_p50"]), float(row["replies_per_s"])) == pytest.approx((5000, 200), rel=0.01)
    grid = wb.sweep(model, [1], concurrency=[1, 2], batch_size=[1, 2], requests=5)
    assert [ax.get_title("left") for ax in grid.plot().figure.axes] == [
        "replies/s",
        "first reply p99 ms",
        "gaps p99 ms",
    ]
