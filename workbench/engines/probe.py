"""The batching probe: runs a model file to find out whether requests may be joined along axis 0."""

from __future__ import annotations

import contextlib
import hashlib
import math
import pickle
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ..errors import ConfigError, DeadlineError, WorkbenchError
from ..tensors import DTYPES
from ..tensors.shapes import Shape
from ..wire.seam import Call
from . import samples
from .config_json import Fields
from .engine import PythonEngine
from .frameworks import Arrays, Graph, Predictor, cores, last_line, runtime
from .independence import Experiment, NotRepeatable, RowsMix, RunFailed, count_rows, take
from .worker import Worker, WorkerDied, predictor

_SMALL_FILE_BYTES = 2**23
_SMALL_ROW_ELEMENTS = 2**12
_LARGE_FILE_BYTES = 2**28  # above this the model runs in a child, in case memory runs out
_LOAD_SECONDS = 60  # for a Python model's imports and setup
_PYTHON_SECONDS = 30  # for all runs of a Python model together
_TEARDOWN_SECONDS = 5
_QUICK_RUN_SECONDS = 0.04

Recipe = dict[str, samples.Values]  # how to make the values of each input


@dataclass(frozen=True)
class Verdict:
    """What the probe saw. With neither flag set, it could not tell. `reason` is a clause about the model."""

    independent: bool = False
    mixes: bool = False
    reason: str = ""
    loads: bool = True  # if not, other data would not help


@dataclass
class _Trial:
    """Two batches of the same shapes."""

    first: Arrays
    second: Arrays
    extreme: bool = False  # whether the values are far from what models usually get
    covers_inputs: bool = True  # whether every input varies, which in an example it need not


_verdicts: dict[str, Verdict] = {}


def examine(backend: str, file: Path, graph: Graph) -> Verdict:
    """Whether the model answers each row as it would alone. The verdict is remembered while the files stay the same."""
    try:
        files = list(runtime(backend).files(file).values())
        facts = [repr(graph.inputs), [spec.name for spec in graph.outputs], graph.example, *map(_identity, files)]
        key = hashlib.sha256(pickle.dumps(facts)).hexdigest()
        if key not in _verdicts:
            size = sum(path.stat().st_size for path in files)
            inputs, outputs = [spec.name for spec in graph.inputs], [spec.name for spec in graph.outputs]
            threads = cores() if size > _SMALL_FILE_BYTES else 1
            opened = predictor(backend, file, inputs, outputs, threads, in_child=size > _LARGE_FILE_BYTES)
            with opened as predict, np.errstate(all="ignore"):
                _verdicts[key] = _Probe(_reporting_failures(predict), graph, size).verdict()
    except Exception as error:  # not remembered: a missing package, file or memory may be there next time
        return Verdict(reason=f"it could not be run here ({last_line(error)})")
    return _verdicts[key]


def made_up(predict: Predictor, graph: Graph) -> Arrays:
    """A batch of plain rows on which a model runs."""
    probe = _Probe(_reporting_failures(predict), graph, size=None)
    try:
        recipe = probe._varied(probe._guess())
    except RunFailed as error:
        raise ConfigError(f"it fails on made-up rows ({error}). Pass example= with a few real ones.") from None
    return probe._make(recipe, probe.rows)


def _identity(path: Path) -> object:
    status = path.stat()
    if status.st_size <= _SMALL_FILE_BYTES:  # such a file can be written twice within one tick of its clock
        return path.read_bytes()
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns


def examine_python(file: Path, config: Fields, graph: Graph) -> Verdict:
    """The same for a Python model. Its code runs in a child process, with a deadline."""
    try:
        worker = Worker(partial(_load_python, file.absolute(), config), _LOAD_SECONDS, quiet=True)
        with contextlib.closing(worker), np.errstate(all="ignore"):
            deadline = time.monotonic() + _PYTHON_SECONDS

            def run(arrays: Arrays) -> Arrays:
                return worker.run(arrays, max(deadline - time.monotonic(), 0))

            verdict = _Probe(_reporting_failures(run), graph, size=None).verdict()
            with contextlib.suppress(WorkbenchError):
                worker.run({}, _TEARDOWN_SECONDS)
            return verdict
    except DeadlineError:
        return Verdict(reason="it was too slow to be tried here")
    except ConfigError:
        return Verdict(reason="only a model that is written with triton_kit can be run here", loads=False)
    except WorkerDied:
        return Verdict(reason="its process died when it was tried here")
    except Exception as error:
        return Verdict(reason=f"it could not be loaded here ({last_line(error)})", loads=False)


def _load_python(file: Path, config: Fields) -> Predictor:
    """A predictor for the child process. A batch with no inputs tears the model down."""
    engine = PythonEngine(file, config)

    def predict(arrays: Arrays) -> Arrays:
        if not arrays:
            engine.close()
            return {}
        return engine.run(Call(config.get("name", "")), arrays, _PYTHON_SECONDS)

    return predict


def _reporting_failures(run: Predictor) -> Predictor:
    """A predictor that raises `RunFailed` for the model's own errors."""

    def predict(arrays: Arrays) -> Arrays:
        try:
            return run(arrays)
        except (WorkerDied, DeadlineError):
            raise
        except Exception as error:
            raise RunFailed(last_line(error)) from None

    return predict


class _Probe:
    """Finds data that a model runs on, and tries one kind of it after another."""

    def __init__(self, predict: Predictor, graph: Graph, size: int | None) -> None:
        """`size` is that of the model's files in bytes, or None if it says nothing about what a run costs."""
        self.predict = predict
        self.graph = graph
        self.size = size
        self.light = size is None or size <= _SMALL_FILE_BYTES
        self.random = np.random.default_rng(0)
        self.experiment = Experiment(predict)
        self.shapes: dict[str, Shape] = {}

    @property
    def cheap(self) -> bool:
        """Whether runs cost so little that every kind of data can be tried."""
        return self.light and sum(map(math.prod, self.shapes.values())) <= _SMALL_ROW_ELEMENTS

    @property
    def rows(self) -> int:
        return 32 if self.cheap else 4

    @property
    def unresponsive(self) -> list[str]:
        """The outputs that have so far been the same for every row, and so show nothing."""
        return [spec.name for spec in self.graph.outputs if spec.name not in self.experiment.responsive]

    def verdict(self) -> Verdict:
        try:
            plain = self._fit_example() if self.graph.example else self._guess()
            if self.size is None:
                self.light = any(self._runs_quickly(plain) for _ in range(3))
            self._try_all(plain)
        except RowsMix as error:
            return Verdict(mixes=True, reason=str(error))
        except NotRepeatable as error:
            return Verdict(reason=str(error))
        except RunFailed as error:
            data = "single rows of the example" if self.graph.example else "made-up rows"
            return Verdict(reason=f"it fails on {data} ({error})")
        if self.unresponsive:
            return Verdict(reason=f"output {self.unresponsive[0]!r} was the same, or not finite, for every row tried")
        return Verdict(independent=True)

    def _make(self, recipe: Recipe, rows: int) -> Arrays:
        batch = {}
        for spec in self.graph.inputs:
            values = recipe[spec.name](self.random, (rows, *self.shapes[spec.name]))
            batch[spec.name] = samples.as_datatype(values, spec.datatype)
        return batch

    def _runs_quickly(self, recipe: Recipe) -> bool:
        start = time.monotonic()
        with contextlib.suppress(RunFailed):
            self.predict(self._make(recipe, 1))
        return time.monotonic() - start < _QUICK_RUN_SECONDS

    def _guess(self) -> Recipe:
        """Settle on shapes, and on plain values, with which one row runs."""
        recipe = {spec.name: samples.choices(spec, self.graph.words)[-1] for spec in self.graph.inputs}
        errors = []
        for shapes in samples.row_shapes(self.graph.inputs):
            self.shapes = shapes
            try:
                self.predict(self._make(recipe, 1))
                return recipe
            except RunFailed as error:
                errors.append(error)
        raise errors[0]

    def _fit_example(self) -> Recipe:
        example = self.graph.example
        if len({len(array) for array in example.values()}) > 1:
            shapes = {name: list(array.shape) for name, array in example.items()}
            raise RowsMix(f"its inputs differ in their number of rows, {shapes}")
        self.shapes = {name: array.shape[1:] for name, array in example.items()}
        self.predict(take(example, [0]))
        return {name: partial(samples.jittered, example=array) for name, array in example.items()}

    def _varied(self, recipe: Recipe) -> Recipe:
        """Give each input that is not a plain float the most varied values on which the model still runs."""
        for spec in self.graph.inputs:
            if samples.is_real(spec):
                continue
            for values in samples.choices(spec, self.graph.words):
                candidate = recipe | {spec.name: values}
                with contextlib.suppress(RunFailed):
                    if _all_finite(self.predict(self._make(candidate, self.rows))):
                        recipe = candidate
                        break
        return recipe

    def _trials(self, plain: Recipe) -> Iterator[_Trial]:
        """The most lifelike data first."""
        example = self.graph.example
        rows = self.rows
        if example:
            count = count_rows(example)
            places = (self.random.permutation(max(2 * rows, count)) % count).tolist()
            if count > 1:
                yield _Trial(take(example, places[:rows]), take(example, places[-rows:]), covers_inputs=False)
            yield _Trial(self._make(plain, rows), self._make(plain, rows), covers_inputs=False)

        varied = self._varied(plain)
        reals = [spec.name for spec in self.graph.inputs if samples.is_real(spec)]
        for first, second, extreme in samples.KINDS_OF_FLOATS:
            first_batch = self._make(varied | dict.fromkeys(reals, first), rows)
            second_batch = self._make(varied | dict.fromkeys(reals, second), rows)
            yield _Trial(first_batch, second_batch, extreme)

        integers = [spec.name for spec in self.graph.inputs if DTYPES[spec.datatype].kind in "iu"]
        if integers and (self.unresponsive or self.cheap):
            recipe = varied | dict.fromkeys(integers, partial(samples.wide, digits=3))
            yield _Trial(self._make(recipe, rows), self._make(recipe, rows), extreme=True)

    def _try_all(self, plain: Recipe) -> None:
        errors = []
        passed: list[_Trial] = []
        for trial in self._trials(plain):
            try:
                answers = self._compare(trial)
            except RunFailed as error:  # values that this model does not take
                errors.append(error)
                continue
            passed.append(trial)
            # A class or a flag can hide mixing on one kind of data, and so can a value that is not finite.
            conclusive = all(array.dtype.kind == "f" for array in answers.values()) and _all_finite(answers)
            if conclusive and trial.covers_inputs and not self.unresponsive and not self.cheap:
                break
        if not passed:
            raise errors[0]
        self._try_edges(passed[0].first)
        self._try_gaps(next((trial.first for trial in passed if trial.covers_inputs), passed[0].first))

    def _compare(self, trial: _Trial) -> Arrays:
        try:
            return self.experiment.compare(trial.first, trial.second, trial.extreme)
        except NotRepeatable:  # a framework may change its kernels after the first runs of a shape
            return self.experiment.compare(trial.first, trial.second, trial.extreme)

    def _try_edges(self, batch: Arrays) -> None:
        """Equal rows and rows of zeros, for which an output of unique or non-zero values has too few rows."""
        twins = take(batch, [0, 0, 1])
        zeros = {name: array if array.dtype == object else np.zeros_like(array) for name, array in twins.items()}
        for edge in (twins, zeros):
            with contextlib.suppress(RunFailed):
                self.experiment.answers(edge)

    def _try_gaps(self, batch: Arrays) -> None:
        """Rows with padding or missing values, which a model may trim or fill in from what the others hold."""
        whole = take(batch, list(range(min(count_rows(batch), 8))))
        with contextlib.suppress(RunFailed):
            answers = self.experiment.answers(whole)
            for gapped in samples.with_gaps(whole, every_kind=self.cheap):
                with contextlib.suppress(RunFailed):
                    self.experiment.interleave(gapped, whole, answers)


def _all_finite(outputs: Arrays) -> bool:
    return all(np.isfinite(array).all() for array in outputs.values() if array.dtype.kind == "f")
