"""The search of `tune`, and its check of joined answers, with no server."""

import itertools
from types import SimpleNamespace

import memory
import numpy as np
import pytest
import simulated

import workbench as wb
from workbench.measure.candidates import Candidates
from workbench.measure.search import Choices, JoiningUnsafe, LeftOut, Search
from workbench.measure.tuned import Setting, TunedConfig, Tuning
from workbench.measure.workload import Workload

CHOICES = Choices([1, 4, 16, 64], [0, 2], [1, 2, 4])
START = Setting(4, None, 1)


def ideal(setting, concurrency, seconds, prove):
    """A model that takes 10 ms for a batch of any size, on two cores."""
    batch = setting.max_batch_size if setting.joins else 1
    at_once = min(batch * min(setting.instances, 2), concurrency)
    count = 400 if prove else 100
    latencies = np.full(count, 10 * concurrency / at_once)
    starts = np.arange(count) * 0.01 / at_once * count / (count - 1)
    columns = {"start_s": starts - latencies / 1e3, "latency_ms": latencies, "from_send_ms": latencies}
    settings = {"model": "m", "data": "1 row of your data", "concurrency": concurrency, "rate": None, "batch_size": 1}
    return wb.Run(columns | {"error": np.zeros(count, "u1")}, {"settings": settings, "kinds": [""], "messages": {}})


def searched(measure=ideal, choices=CHOICES, p99_ms=50, budget=60):
    search = Search(measure, START, choices, p99_ms)
    search.run(budget)
    return search


def test_it_climbs_to_the_best_setting_and_confirms_it():
    search = searched()
    assert (search.winner.setting, search.winner.proven, search.comparison.verdict) == ((64, 0, 2), True, "faster")
    assert search.comparison.ratio == pytest.approx(128)
    assert [trial.stage for trial in search.trials[-3:]] == ["final", "confirm", "confirm"]


def test_with_no_time_or_no_setting_within_the_limit_the_start_stays():
    assert [trial.setting for trial in searched(budget=1e-9).trials] == [START, START]
    winner = searched(p99_ms=5).winner
    assert (winner.setting, winner.within, winner.proven) == (START, False, False)


def test_a_lucky_run_does_not_win():
    def lucky(setting, concurrency, seconds, prove):
        return ideal(START if prove else setting, min(concurrency, 4) if prove else concurrency, seconds, prove)

    assert searched(lucky).winner.setting == START


def test_a_setting_that_is_left_out_does_not_end_the_search():
    def small(setting, *arguments, **options):
        if setting.max_batch_size > 16:
            raise LeftOut("out of memory")
        return ideal(setting, *arguments, **options)

    search = searched(small)
    assert (search.winner.setting, search.trials[1].note) == ((16, 0, 2), "out of memory")


def test_where_joining_is_unsafe_the_instances_are_still_tuned():
    def mixing(setting, *arguments, **options):
        if setting.joins:
            raise JoiningUnsafe("rows mix")
        return ideal(setting, *arguments, **options)

    search = searched(mixing)
    assert (search.winner.setting, search.left_out) == ((4, None, 2), "rows mix")


@pytest.fixture
def tuned(monkeypatch):
    """Tunes an in-memory model, which is the same under every config."""
    simulated.use_clock(monkeypatch)

    def tune(model, p99_ms):
        config = wb.Config.from_dict(memory.config(max_batch_size=1))
        live, subject = SimpleNamespace(config=config, versions=(1,)), SimpleNamespace(use=lambda config: None)
        candidates = Candidates(subject, Workload(model, simulated.ROWS), live, p99_ms, longest=40)
        search = Search(candidates.measure, candidates.start, Choices([], [], [1]), p99_ms)
        search.run(budget=10)
        return Tuning(p99_ms, config, search.trials, search.winner)

    return tune


def test_the_limit_is_met_only_on_enough_requests(tuned):
    for every in (40, 50, 60):
        assert not tuned(simulated.with_slow_rows(0.04, 0.4, every), p99_ms=100).met
    steady = tuned(simulated.model(lambda row: 0.04), p99_ms=100)
    assert (steady.met, len(steady.winner.run) >= 299) == (True, True)
    slow = tuned(simulated.model(lambda row: 1), p99_ms=10_000)
    assert (slow.met, "too few to know the p99. Raise budget=" in repr(slow)) == (False, True)


def joining(together, data, alone=lambda x: x, live_joins=False, versions=(1,)):
    """Why a candidate with batches of 8 is left out, or "". `together` answers while a config joins requests."""
    served = []
    model, _ = memory.model(lambda x: (together if Setting.of(served[-1]).joins else alone)(x), dims=[2])
    config = model.config.replace(max_batch_size=2, dynamic_batching=live_joins)
    live, subject = SimpleNamespace(config=config, versions=versions), SimpleNamespace(use=served.append)
    try:
        Candidates(subject, Workload(model, data), live, 50, 40).measure(Setting(8, 0, 1), 1, 0.01, prove=False)
    except LeftOut as reason:
        return str(reason)
    return ""


def test_joining_needs_evidence():
    rows, calls = np.arange(1, 41, dtype="f4").reshape(-1, 2), itertools.count()

    def refuse(x):
        raise wb.ModelError("no batches here")

    def random(x):
        return x + next(calls)

    assert joining(lambda x: x * (1 + 1e-6), rows) == ""
    assert joining(lambda x: x, rows[:1]) == ""
    assert "changes when other rows" in joining(lambda x: x * 1.01, rows)
    assert "changes when other rows" in joining(lambda x: x * 1.01e-9, rows, alone=lambda x: x * 1e-9)
    assert "no batches here" in joining(refuse, rows)
    assert "no two rows" in joining(lambda x: x, rows * 0)
    assert "from call to call" in joining(random, rows, alone=random)
    assert "versions [1, 2]" in joining(lambda x: x, rows, versions=(1, 2))
    assert joining(random, rows, alone=random, live_joins=True) == ""


def test_writing_the_best_config_does_not_choose_the_version(tmp_path):
    live = wb.Config.from_dict(memory.config(dynamic_batching={})).replace(versions=[1])
    best = TunedConfig(live.replace(max_batch_size=64), live_versions=(1,))
    (tmp_path / "3").mkdir()
    for policy in (live.replace(versions=[3]), live.replace(version_policy=None)):
        policy.write(tmp_path, overwrite=True)
        assert wb.Config.read(best.write(tmp_path, overwrite=True)) == policy.replace(max_batch_size=64)
    live.replace(versions=[3], dynamic_batching=False).write(tmp_path, overwrite=True)
    with pytest.raises(wb.ConfigError, match="a version that was not tuned"):
        best.write(tmp_path, overwrite=True)
    assert wb.Config.read(best.write(tmp_path / "new.pbtxt")) == best
