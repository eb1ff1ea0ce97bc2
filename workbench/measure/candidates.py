"""Loading and measuring the candidates of a tuning on a server."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..config.model_config import Config
from ..errors import ModelError, WorkbenchError
from . import stats
from .benchmark import make_run
from .counters import Meter
from .joining import LoneAnswers
from .load import Load, Records, drive, warm_up
from .resources import Sampler
from .run import Run
from .search import JoiningUnsafe, LeftOut
from .subjects import Configs, Member, Subject
from .tuned import Plan, Setting
from .workload import Workload

_JOINING_DELAY_MS = 100  # long enough for requests that are sent at once to end up in one batch
_WARM_UP = 0.03
_STRIDE = 101  # requests from one turn's first row to the next turn's


class Candidates:
    """Variants of the live configs, as a `search.Lab`. It measures once `begin` has given it a subject."""

    def __init__(
        self,
        members: Mapping[str, Member],
        data: object,
        options: Mapping[str, Any],
        p99_ms: float,
        sampler: Callable[[], Sampler],
    ) -> None:
        self._members, self._data, self._options, self._p99_ms = members, data, options, p99_ms
        self._sampler = sampler
        self._names = list(members)
        self._bases = {name: member.config.without_defaults() for name, member in members.items()}
        self._workloads: dict[str, Workload] = {}  # by the name that the requests go to, the last used last
        self._lone: LoneAnswers | None = None
        self._safe_sizes = [1] * len(members)  # the largest batch limits at which answers were seen to stay the same
        self.start = tuple(Setting.of(member.config) for member in members.values())

    def begin(self, subject: Subject) -> int:
        """Read the data, once. Returns the rows in a request."""
        self._subject = subject
        workload = Workload(subject.use(self._bases), self._data, **self._options)
        self._data = workload.data
        return workload.size

    @property
    def room(self) -> int:
        return self._subject.room

    def configs(self, plan: Plan) -> dict[str, Config]:
        steps = zip(self._bases.items(), plan, self.start, strict=True)
        return {name: base if new == old else _changed(base, new) for (name, base), new, old in steps}

    def prepare(self, plans: Sequence[Plan]) -> None:
        candidates: list[Configs] = [self.configs(plan) for plan in dict.fromkeys(plans)]
        for step in self._unchecked(plans[0]):
            candidates.append(self._joining(step, plans[0][step].max_batch_size))
        self._subject.prepare(candidates)

    def measure(self, plan: Plan, concurrency: int, seconds: float, turn: int = 0, prove_for: float = 0) -> Run:
        """See `search.Lab`."""
        for step in self._unchecked(plan):
            try:
                self._require_same_answers(step, plan[step].max_batch_size)
            except JoiningUnsafe as reason:
                reason.step = step
                raise
        workload = self._serve(self.configs(plan))

        def enough(records: Records) -> bool:
            count = len(records.error)
            if records.elapsed < seconds or count < 3 * concurrency:
                return False
            out_of_reach = count / records.elapsed * prove_for < stats.FAIR_SAMPLE
            if records.messages or out_of_reach or records.elapsed >= prove_for:
                return True
            return stats.p99_within(np.array(records.latency), self._p99_ms) is not None

        load = Load(concurrency)
        workload.rewind(turn * _STRIDE)
        with contextlib.closing(workload.dispatcher()) as dispatcher:
            if warm_up(workload, dispatcher, load, _WARM_UP).interrupted:
                raise KeyboardInterrupt
            meter = Meter(workload.caller)
            with self._sampler() as sampler:
                records = drive(workload, dispatcher, load, enough)
        if records.interrupted:
            raise KeyboardInterrupt
        run = make_run(workload, load, [records], *meter.figures(len(records.error), records.answered))
        return self._with_live_names(sampler.add_to(run))

    def _with_live_names(self, run: Run) -> Run:
        origins = self._subject.origins
        run.settings["model"] = origins.get(run.settings["model"], run.settings["model"])
        if run.server:
            run.server["steps"] = {origins.get(name, name): step for name, step in run.server["steps"].items()}
        return run

    def _serve(self, configs: Configs) -> Workload:
        try:
            model = self._subject.use(configs)
        except ModelError as error:
            raise LeftOut(str(error)[:200]) from None
        workload = self._workloads.pop(model.name, None) or Workload(model, self._data, **self._options)
        self._workloads[model.name] = workload
        if len(self._workloads) > self.room:
            del self._workloads[next(iter(self._workloads))]
        return workload

    def _unchecked(self, plan: Plan) -> list[int]:
        """The places of the models that would join requests in a way that has not been seen to be safe."""
        return [
            step
            for step, (new, old) in enumerate(zip(plan, self.start, strict=True))
            if new.joins and not new.batches_like(old) and new.max_batch_size > self._safe_sizes[step]
        ]

    def _joining(self, step: int, size: int, joins: bool = True) -> Configs:
        """The live configs, but for one model that waits for full batches, or only takes large requests."""
        name = self._names[step]
        config = self._bases[name].replace(max_batch_size=size, dynamic_batching=False)
        return self._bases | {name: config.replace(queue_delay_ms=_JOINING_DELAY_MS) if joins else config}

    def _require_same_answers(self, step: int, size: int) -> None:
        """Hold the answers of joined requests to the live config's answers for lone ones.

        Where the live config joins requests already, its owner has vouched for that, and only a difference counts.
        """
        name, vouched = self._names[step], self.start[step].joins
        if self._lone is None:
            self._lone = LoneAnswers(self._serve(self._bases))
        in_ensemble = bool(self._lone.workload.caller.description.steps)
        if not vouched:
            versions = list(self._members[name].versions)
            if len(versions) > 1:
                raise JoiningUnsafe(f"versions {versions} share the config, and only one of them is tried. Serve one")
            if self._lone.blind_spot():
                raise JoiningUnsafe(f"nothing shows that its rows are independent: {self._lone.blind_spot()}")
        if not vouched and not self._subject.private:
            # The model has other callers, whose requests must not be joined just to see what happens.
            if in_ensemble:
                raise JoiningUnsafe("a test would join other callers' requests too. Tune that step by its name first")
            if not self._lone.workload.streams:
                self._lone.check(self._serve(self._joining(step, size, joins=False)), size, as_one_request=True)
        workload = self._serve(self._joining(step, size))
        self._lone.check(workload, size, as_one_request=False)
        if in_ensemble and not vouched and not self._has_joined(workload, step):
            raise JoiningUnsafe("no requests were seen to meet in a batch, so nothing shows that they may")
        self._safe_sizes[step] = size

    def _has_joined(self, workload: Workload, step: int) -> bool:
        """Requests that are sent at once may reach a step too far apart, or in different shapes."""
        management = workload.caller.endpoint.management
        assert management
        counts: Counter[str] = Counter()
        with contextlib.suppress(WorkbenchError):
            for name in {each.model for each, _ in management.all_steps(workload.caller.description, 5)}:
                if self._subject.origins[name] == self._names[step]:
                    counts = sum((each.counts for each in management.statistics(name, "", 5)), counts)
        # Each instance's last execution may be counted later than its request.
        return counts["requests"] > counts["executions"] + self.start[step].instances


def _changed(base: Config, setting: Setting) -> Config:
    config = base.replace(max_batch_size=setting.max_batch_size, instances=setting.instances)
    if setting.queue_delay_ms is not None:
        config = config.replace(queue_delay_ms=setting.queue_delay_ms)
        sizes = config.dynamic_batching.preferred_batch_size
        sizes[:] = [size for size in sizes if size <= setting.max_batch_size]
    return config
