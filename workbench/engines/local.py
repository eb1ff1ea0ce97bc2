"""`wb.local`: a model on this machine, with no server."""

from __future__ import annotations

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
    **options: object,
) -> Model:
    """Run a model on this machine with no server: an ONNX, TorchScript, Paddle or Python file, or a model folder.

    Args:
        path: The model's file, or its folder in a repository.
        workers: How many calls run at once, each on its own copy of the model. Default: one for each core.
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
        backend, file, config = resolve(local_path(path).absolute(), version, config, options)
        workers = workers or frameworks.cores()
        if threads is None:
            threads = 1 if backend == "paddle" else max(frameworks.cores() // workers, 1)
        return Model(LocalEndpoint(backend, file, config.to_dict(), workers, threads, timeout))
    except WorkbenchError as error:
        raise error.about(str(path)) from error.__cause__
