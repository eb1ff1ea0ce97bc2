"""`wb.local`: a model on this machine, with no server."""

from __future__ import annotations

import os
from pathlib import Path

from .._helpers.files import StrPath, local_path
from ..client.management.manager import Manager
from ..client.model import Model
from ..config.model_config import Config
from ..engines.endpoint import open_endpoint
from ..errors import WorkbenchError, positive


def local(
    path: StrPath,
    workers: int | None = None,
    *,
    threads: int | None = None,
    version: int | None = None,
    config: Config | None = None,
    timeout: float = 60,
    **options: object,
) -> Model:
    """Run a model on this machine with no server: an ONNX, TorchScript, Paddle or Python file, or a model folder.

    Args:
        path: The model's file, or its folder in a repository. An ensemble's steps come from the folders beside it.
        workers: How many calls run at once, each on its own copy of the model. Default: one for each core
            or, for an ensemble's steps, their instances.
        threads: How many threads each worker has. Default: its share of the cores, or one for Paddle.
        version: Which version of a model folder to run. Default: the one that Triton would answer with.
        config: The model's `Config`. Default: the folder's, or else one made from the file.
        timeout: Seconds for a call that gives none, with its wait for a free worker. Default: 60.
        **options: `example` is one batch of real input, which TorchScript needs, and `dynamic_axes` names its axes
            that vary. A Python file needs `inputs` and `outputs`. The other options of `Config` apply too:
            `max_batch_size`, `dynamic_batching`, `queue_delay_ms`, `instances`, `gpus`, `versions`, `warmup`,
            `parameters`, `decoupled`, `labels`, and any ModelConfig field.
    """
    try:
        positive(whole=True, workers=workers, threads=threads)
        positive(timeout=timeout or 0)
        place = local_path(path).absolute()
        stored = Config.read(place) if config is None and (place / "config.pbtxt").is_file() else config
        if stored is None or not stored.ensemble_scheduling.step:
            return Model(open_endpoint(place, version, stored, options, workers, threads, timeout))
        return _ensemble(
            place, version, stored.replace(**options) if options or config else None, workers, threads, timeout
        )
    except WorkbenchError as error:
        raise error.about(str(path)) from error.__cause__


def _ensemble(
    folder: Path, version: int | None, config: Config | None, workers: int | None, threads: int | None, timeout: float
) -> Model:
    from .service import InProcess, Served, Settings  # with it comes lint, which a model file does without

    folder = Path(os.path.normpath(folder))
    configs = {} if config is None else {folder.name: config}
    service = InProcess(Settings(folder.parent, timeout, workers, threads, configs=configs))
    service.load(folder.name)
    return Model(Served(service, folder.name, str(version or ""), owns_service=True), Manager(service))
