"""A Jupyter workbench for NVIDIA Triton Inference Server."""

import importlib
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from . import examples, mindspore, plot
    from .client import Client, connect
    from .config.findings import Finding
    from .config.linter import lint
    from .config.model_config import Config
    from .config.repository import Repository
    from .inputs import read_inputs
    from .measure.benchmark import bench
    from .measure.comparison import Comparison, compare
    from .measure.run import Run
    from .measure.sweeps import Sweep, sweep
    from .measure.tuning import Tuning, tune
    from .measure.verification import Verification, verify
    from .model import Model, local
    from .result import Result
    from .server.process import Server, serve
    from .specs import TensorSpec
    from .tensors import decode, decode_bytes, encode, encode_bytes

__version__ = "0.1.0"

# Each loads on first use, and only then brings in numpy, pandas, gRPC or a framework.
_LAZY = {
    "client": "Client connect",
    "config.findings": "Finding",
    "config.linter": "lint",
    "config.model_config": "Config",
    "config.repository": "Repository",
    "inputs": "read_inputs",
    "measure.benchmark": "bench",
    "measure.comparison": "Comparison compare",
    "measure.run": "Run",
    "measure.sweeps": "Sweep sweep",
    "measure.tuning": "Tuning tune",
    "measure.verification": "Verification verify",
    "model": "Model local",
    "result": "Result",
    "server.process": "Server serve",
    "specs": "TensorSpec",
    "tensors": "decode decode_bytes encode encode_bytes",
}
_HOMES = {name: module for module, names in _LAZY.items() for name in names.split()}
_MODULES = ("backend", "examples", "mindspore", "plot")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_MODULES})
