"""The search of `tune`, and its check of joined answers, with no server."""

import itertools
from types import SimpleNamespace
from unittest import mock

import memory
import numpy as np
import pytest
import simulated

import workbench as wb
from workbench.measure.candidates import Candidates
from workbench.measure.moves import Choices
from workbench.measure.resources import Sampler
from workbench.measure.search import JoiningUnsafe, LeftOut, Search
from workbench.measure.subjects import Member
from workbench.measure.tuned import Setting, TunedConfig, Tuning

CHOICES = Choices("m", [1, 4, 16, 64], [0, 2], [1, 2, 4])
START = Setting(4, None, 1)


def ideal(setting, concurrency):
    """Requests a second of a model that takes 10 ms for a batch of any size, on two cores."""
    batch = setting.max_batch_size if setting.joins else 1
    return 100 * min(batch * min(setting.instances, 2), concurrency)


class Lab:
    """Steps that each have the rate `rate(setting, concurrency)`, on a simulated clock. Loading takes 2 s."""

    def __init__(self, rate=ideal, steps=1, room=8, noise=0.0, seed=0):
        self.rate, self.start, self.room, self.noise = rate, (START,) * steps, room, noise
        self.random, self.loaded, self.now = np.random.default_rng(seed), [self.start], 0.0

    def prepare(self, plans):
        self.now += 2 * any(plan not in self.loaded for plan in plans[: self.room])
        self.loaded = list(plans[: self.room])

    def measure(self, plan, concurrency, seconds, turn=0, prove_for=0):
        if plan not in self.loaded:
            self.prepare([plan, *self.loaded])
        rate = min(self.rate(setting, concurrency) for setting in plan) * self.random.lognormal(0, self.noise)
        count = 400 if prove_for else 100
        self.now += max(seconds, 400 / rate if prove_for else 0) + 0.05
        latencies = np.full(count, 1e3 * concurrency / rate)
        ends = np.arange(1, count + 1) / rate
        columns = {"start_s": ends - latencies / 1e3, "latency_ms": latencies, "from_send_ms": latencies}
        settings = {"model": "m", "data": "1 row", "concurrency": concurrency, "rate": None, "batch_size": 1}
        facts = {"settings": settings, "kinds": [""], "messages": {}}
        return wb.Run(columns | {"error": np.zeros(count, "u1")}, facts)


def searched(lab, p99_ms=50, budget=30):
    choices = [CHOICES._replace(name=f"step{number}") for number in range(len(lab.start))]
    search = Search(lab, choices, p99_ms)
    with mock.patch("workbench.measure.search.time", SimpleNamespace(monotonic=lambda: lab.now)):
        search.run(budget, deadline=budget)
    return search


@pytest.mark.parametrize("room", [1, 2, 8])
def test_it_climbs_to_the_best_setting_and_confirms_it(room):
    search = searched(Lab(room=room), budget=60)
    assert (search.winner.plan, search.winner.proven, search.comparison.verdict) == (((64, 0, 2),), True, "faster")
    assert search.comparison.ratio == pytest.approx(128)
    assert [trial.stage for trial in search.trials[-2:]] == ["confirm", "confirm"]


def test_it_ends_early_when_nothing_is_left_to_tell_apart():
    lab = Lab()
    searched(lab, budget=100)
    assert lab.now < 40


@pytest.mark.parametrize("room", [1, 8])
@pytest.mark.parametrize("budget", [10, 30])
def test_it_keeps_to_about_the_budget(room, budget):
    for seed in range(5):
        lab = Lab(room=room, noise=0.1, seed=seed)
        searched(lab, budget=budget)
        assert lab.now < 1.1 * budget + (4 if room == 1 else 0)  # there, each change of config is a reload


def test_close_settings_are_told_apart_through_noise():
    def close(setting, concurrency):
        return ideal(setting._replace(instances=1), concurrency) * {1: 0.94, 2: 1, 4: 0.94}[setting.instances]

    winners = [searched(Lab(close, noise=0.05, seed=seed)).winner.plan[0] for seed in range(20)]
    assert sum(close(winner, 256) == 6400 for winner in winners) >= 18


def test_equally_slow_steps_are_raised_together():
    assert searched(Lab(steps=3), budget=60).winner.plan == ((64, 0, 2),) * 3


def test_with_no_time_or_no_setting_within_the_limit_the_start_stays():
    assert [trial.plan for trial in searched(Lab(), budget=1e-9).trials] == [(START,), (START,)]
    winner = searched(Lab(), p99_ms=5).winner
    assert (winner.plan, winner.within, winner.proven) == ((START,), False, False)


def test_luck_seldom_wins():
    labs = [Lab(lambda setting, concurrency: 1000, noise=0.05, seed=seed) for seed in range(20)]
    assert sum(searched(lab).winner.plan == (START,) for lab in labs) >= 18


def test_a_setting_that_is_left_out_does_not_end_the_search():
    def small(setting, concurrency):
        if setting.max_batch_size > 16:
            raise LeftOut("out of memory")
        return ideal(setting, concurrency)

    search = searched(Lab(small))
    assert (search.winner.plan, search.trials[1].note) == (((16, 0, 2),), "out of memory")


def test_where_joining_is_unsafe_the_instances_are_still_tuned():
    def mixing(setting, concurrency):
        if setting.joins:
            raise JoiningUnsafe("rows mix")
        return ideal(setting, concurrency)

    search = searched(Lab(mixing))
    assert (search.winner.plan, search.left_out) == (((4, None, 2),), {"step0": "rows mix"})


def candidates_of(model, config, data, p99_ms, versions=(1,), served=None):
    """The candidates of an in-memory model. `served` gains each config that it is given."""

    def use(configs):
        if served is not None:
            served.extend(configs.values())
        return model

    members = {model.name: Member(config, versions, frozenset(versions))}
    candidates = Candidates(members, data, {}, p99_ms, lambda: Sampler(model))
    candidates.begin(SimpleNamespace(use=use, prepare=lambda configs: None, room=1, private=True, origins={}))
    return candidates


@pytest.fixture
def tuned(monkeypatch):
    """Tunes an in-memory model, which is the same under every config."""
    simulated.use_clock(monkeypatch)
    monkeypatch.setattr("workbench.measure.search.time", memory.time)

    def tune(model, p99_ms):
        config = wb.Config.from_dict(memory.config(max_batch_size=1))
        search = Search(candidates_of(model, config, simulated.ROWS, p99_ms), [Choices("m", [], [], [1])], p99_ms)
        search.run(10, deadline=memory.time.monotonic() + 10, overtime=40)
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
    try:
        candidates_of(model, config, data, 50, versions, served).measure((Setting(8, 0, 1),), 1, 0.01)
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
