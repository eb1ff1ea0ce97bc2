"""`wb.local`: a model on this machine, with no server."""

from __future__ import annotations

from typing import Any

from .._helpers.files import StrPath, local_path
from ..client.model import Model
from ..config.model_config import Config
from ..errors import WorkbenchError, positive
from . import frameworks
from .endpoint import LocalEndpoint
from .resolving import resolve


def local(
    path: StrPath,
    workers: int | None = None,
    *,
    threads: int | None = None,
    version: int | None = None,
    config: Config | None = None,
    timeout: float = 60,
    **options: Any,
) -> Model:
    """Run a model on this machine with no server: an ONNX, TorchScript, Paddle or Python file, or a model folder.

    At most `workers` calls run at once (default: one for each core). Each has `threads`: by default its share
    of the cores or, for Paddle, that framework's own default of one.
    Other options go to `Config.from_model`, such as `example=` for TorchScript.
    """
    try:
        positive(whole=True, workers=workers, threads=threads)
        positive(timeout=timeout or 0)
        backend, file, config = resolve(local_path(path).absolute(), version, config, options)
        workers = workers or frameworks.cores()
        threads = threads or (1 if backend == "paddle" else max(frameworks.cores() // workers, 1))
        return Model(LocalEndpoint(backend, file, config.to_dict(), workers, threads, timeout))
    except WorkbenchError as error:
        raise error.about(str(path)) from error.__cause__
