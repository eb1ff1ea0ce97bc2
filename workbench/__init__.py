"""A Jupyter workbench for NVIDIA Triton Inference Server."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ._helpers.version import VERSION
from .errors import (
    ConfigError,
    ConnectError,
    DeadlineError,
    ExistsError,
    FileError,
    FormatError,
    InputError,
    Interrupted,
    ModelError,
    NotFoundError,
    SetupError,
    UnavailableError,
    WorkbenchError,
    WorkbenchWarning,
)

__version__ = VERSION

# Each name loads on first use, and only then brings in numpy, pandas, protobuf or a framework.
_HOMES = {
    # The core
    "connect": "client.connecting",
    "Client": "client.client",
    "Model": "client.model",
    "Result": "client.result",
    "Config": "config.model_config",
    "Repository": "config.repository",
    "TensorSpec": "tensors.specs",
    "read_inputs": "tensors.inputs",
    "encode": "tensors",
    "decode": "tensors",
    "encode_bytes": "tensors",
    "decode_bytes": "tensors",
    # The add-ons
    "lint": "lint.linter",
    "Finding": "lint.findings",
    "local": "inprocess.local",
    "serve": "server.process",
    "Server": "server.process",
    "bench": "measure.benchmark",
    "Run": "measure.run",
    "sweep": "measure.sweeping",
    "Sweep": "measure.sweeps",
    "capacity": "measure.sizing",
    "Capacity": "measure.sized",
    "compare": "measure.comparison",
    "Comparison": "measure.comparison",
    "verify": "measure.verification",
    "Verification": "measure.verification",
    "evaluate": "measure.evaluation",
    "Evaluation": "measure.evaluation",
    "tune": "measure.tuning",
    "Tuning": "measure.tuned",
}
_MODULES = ("examples", "mindspore", "plot")

if TYPE_CHECKING:
    from . import examples, mindspore, plot
    from .client import connecting
    from .client.client import Client
    from .client.connecting import connect
    from .client.model import Model
    from .client.result import Result
    from .config import addons
    from .config.model_config import Config
    from .config.repository import Repository
    from .engines import from_files
    from .importers import changes
    from .inprocess import client as inprocess_client
    from .inprocess.local import local
    from .lint import repository_rules
    from .lint.findings import Finding
    from .lint.linter import lint
    from .measure.benchmark import bench
    from .measure.comparison import Comparison, compare
    from .measure.evaluation import Evaluation, evaluate
    from .measure.run import Run
    from .measure.sized import Capacity
    from .measure.sizing import capacity
    from .measure.sweeping import sweep
    from .measure.sweeps import Sweep
    from .measure.tuned import Tuning
    from .measure.tuning import tune
    from .measure.verification import Verification, verify
    from .mindspore import endpoint
    from .server.package import packing
    from .server.process import Server, serve
    from .server.push import pushing
    from .tensors import decode, decode_bytes, encode, encode_bytes
    from .tensors.inputs import read_inputs
    from .tensors.specs import TensorSpec

    # The core loads these by name. Here mypy checks that each offers what the core expects of it.
    _engines: addons.Engines = from_files
    _importers: addons.Importers = changes
    _lint: addons.Lint = repository_rules
    _packing: addons.Packing = packing
    _plot: addons.Plot = plot
    _pushing: addons.Pushing = pushing
    _inprocess: connecting.InProcessAddon = inprocess_client
    _mindspore: connecting.MindSporeAddon = endpoint


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name in _MODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]

    def __setattr__(self, name: str, value: object) -> None:
        # Importing the subpackage `lint` would put it in the place of the function `lint`.
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        errors = [
            name for name, value in globals().items() if isinstance(value, type) and issubclass(value, BaseException)
        ]
        return [*errors, *_HOMES, *_MODULES, "__version__"]


sys.modules[__name__].__class__ = _Package
