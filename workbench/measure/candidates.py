"""Loading and measuring the candidates of a tuning on a server."""

from __future__ import annotations

import contextlib

import numpy as np

from ..config.model_config import Config
from ..errors import ModelError
from . import stats
from .benchmark import make_run
from .joining import LoneAnswers
from .load import Load, Records, drive, warm_up
from .run import Run
from .search import JoiningUnsafe, LeftOut
from .trial import InPlace, LiveModel, Subject
from .tuned import Setting
from .workload import Workload

_JOINING_DELAY_MS = 100  # long enough for requests that are sent at once to end up in one batch


class Candidates:
    """Variants of the live config, served by `subject`. A run that must judge the p99 may take `longest` s."""

    def __init__(self, subject: Subject, workload: Workload, live: LiveModel, p99_ms: float, longest: float) -> None:
        self._subject = subject
        self._workload = workload
        self._base = live.config.without_defaults()
        self._live_versions = live.versions
        self._p99_ms = p99_ms
        self._longest = longest
        self._lone: LoneAnswers | None = None
        self._safe_size = 1  # the largest batch limit at which answers were seen to stay the same
        self.start = Setting.of(live.config)

    def config(self, setting: Setting) -> Config:
        if setting == self.start:
            return self._base
        config = self._base.replace(max_batch_size=setting.max_batch_size, instances=setting.instances)
        if setting.queue_delay_ms is not None:
            config = config.replace(queue_delay_ms=setting.queue_delay_ms)
            sizes = config.dynamic_batching.preferred_batch_size
            sizes[:] = [size for size in sizes if size <= setting.max_batch_size]
        return config

    def measure(self, setting: Setting, concurrency: int, seconds: float, prove: bool) -> Run:
        """See `search.Measure`."""
        if setting.joins and not setting.batches_like(self.start) and setting.max_batch_size > self._safe_size:
            self._require_same_answers(setting.max_batch_size)
        self._serve(self.config(setting))

        def enough(records: Records) -> bool:
            count = len(records.error)
            if records.elapsed < seconds or count < 3 * concurrency:
                return False
            out_of_reach = count / records.elapsed * self._longest < stats.FAIR_SAMPLE
            if not prove or records.messages or out_of_reach or records.elapsed >= self._longest:
                return True
            return stats.p99_within(np.array(records.latency), self._p99_ms) is not None

        load = Load(concurrency)
        if prove:
            self._workload.rewind(0)  # the runs that are compared get the same rows
        with contextlib.closing(self._workload.dispatcher()) as dispatcher:
            records = warm_up(self._workload, dispatcher, load, 0.05)
            if not records.interrupted:
                records = drive(self._workload, dispatcher, load, enough)
        if records.interrupted:
            raise KeyboardInterrupt
        return make_run(self._workload, load, [records], {})

    def _serve(self, config: Config) -> None:
        try:
            self._subject.use(config)
        except ModelError as error:
            raise LeftOut(str(error)[:200]) from None

    def _require_same_answers(self, size: int) -> None:
        """Hold the answers of joined requests to the live config's answers for lone ones.

        Where the live config joins requests already, its owner has vouched for that, and only a difference counts.
        """
        if self._lone is None:
            self._serve(self._base)
            self._lone = LoneAnswers(self._workload)
        if not self.start.joins:
            if len(self._live_versions) > 1:
                raise JoiningUnsafe(
                    f"versions {list(self._live_versions)} share the config, and only one of them is tried. Serve one"
                )
            if self._lone.blind_spot():
                raise JoiningUnsafe(f"nothing shows that its rows are independent: {self._lone.blind_spot()}")
        unjoined = self._base.replace(max_batch_size=size, dynamic_batching=False)
        if isinstance(self._subject, InPlace) and not self.start.joins and not self._workload.streams:
            # The model has other callers, whose requests must not be joined just to see what happens.
            self._serve(unjoined)
            self._lone.check(size, as_one_request=True)
        self._serve(unjoined.replace(queue_delay_ms=_JOINING_DELAY_MS))
        self._lone.check(size, as_one_request=False)
        self._safe_size = size
