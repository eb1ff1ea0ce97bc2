"""Real models and data to try things on: LeNet-5 on MNIST digits, and MiniLM, a six-layer BERT."""

from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._helpers import files
from ..client import connecting
from ..client.client import Client
from ..client.local_servers import LocalServer
from ..client.model import Model
from ..config import layout
from ..errors import (
    FileError,
    InputError,
    NotFoundError,
    SetupError,
    WorkbenchWarning,
    check_options,
    names_misspelt_options,
    unknown,
)
from ..server import runtime
from ..server.process import Server, serve
from . import building, magic
from .building import build, repository
from .environment import credentials
from .hub import MINILM, minilm
from .samples import digits, path, sentences, shipped

if TYPE_CHECKING:
    from ..config.model_config import Config

__all__ = [
    "MINILM",
    "MODELS",
    "build",
    "connect",
    "credentials",
    "digits",
    "minilm",
    "path",
    "repository",
    "scratch",
    "sentences",
    "shipped",
    "tokenize",
    "tokenizer",
]

MODELS = ("lenet", "bert", "embed")
_SCRATCH = "workbench-scratch"
_server: Server | None = None


@names_misspelt_options
def scratch(name: str = "") -> None:
    """Work in the folder `workbench-scratch` beside the notebook. What is written there is kept.

    Calling this again, or after a restart, leads to the same folder.

    Args:
        name: A folder inside it, to keep notebooks apart. Default: none.
    """
    if not isinstance(name, str) or (name and not layout.PLAIN_NAME.fullmatch(name)):
        raise InputError(f"name must be a folder's name, made of ASCII letters, digits and _ . + -, got {name!r}.")
    with files.os_errors("work in", _SCRATCH):
        here = Path.cwd()
        entered = [folder for folder in (here, *here.parents) if folder.name == _SCRATCH]
        folder = (entered[0] if entered else here / _SCRATCH) / name
        folder.mkdir(parents=True, exist_ok=True)
        os.chdir(folder)


@cache
def tokenizer() -> Any:
    """MiniLM's tokenizer, set to cut at 256 tokens and not to pad."""
    from tokenizers import Tokenizer

    loaded = Tokenizer.from_str(building.tokenizing().configured(pads=False))
    return loaded.compile() if hasattr(loaded, "compile") else loaded  # from tokenizers 1.0


@names_misspelt_options
def tokenize(texts: Sequence[str]) -> dict[str, list[list[int]]]:
    """The inputs of the `bert` example, one unpadded row for each text.

    Args:
        texts: The texts, or one text. Each is cut at 256 tokens.
    """
    rows = tokenizer().encode_batch([texts] if isinstance(texts, str) else list(texts))
    return {
        "input_ids": [row.ids for row in rows],
        "attention_mask": [row.attention_mask for row in rows],
        "token_type_ids": [row.type_ids for row in rows],
    }


class _LeNetOnly(Client):
    """A client of examples that lacked MiniLM when it connected. Asking for a text model tries to get it again."""

    def model(self, name: str | None = None, version: int | str | None = None, config: Config | None = None) -> Model:
        if name in building.TEXT_MODELS and not self.ready(name):
            try:
                building.add_text_models(self.server.repository if self.server else building.with_lenet())
            except (SetupError, FileError) as error:
                raise error.about(f"the example {name!r} is missing") from None
            self.load("embed")  # and with it, its steps
        return super().model(name, version, config)


def _load_text_models(server: LocalServer) -> None:
    with connecting.connect(server.http_url) as connected:
        if not connected.ready("embed"):
            connected.load("embed")  # and with it, its steps


def connect(protocol: str = "http", **options: Any) -> Client:
    """A client of the server at `WORKBENCH_URL` or, if that is not set, of a local server on the examples.

    Where Triton cannot run, as on macOS and Windows, the examples run in this process. In a notebook, a cell that
    begins with `%%needs_triton` is then left out, and says so.

    `WORKBENCH_TOKEN` and `WORKBENCH_CA_FILE` go with the URL. Without access to Hugging Face the local server has
    `lenet`, and asking for `bert` or `embed` says what is missing.

    Args:
        protocol: "http" or "grpc", for the local server. Default: "http".
        **options: As for `wb.connect`: `timeout`, `headers`, `token`, `ca_file`, `cert_file`, `key_file`,
            `compression`, `shared_memory`, `channel_options`, `config`.
    """
    if protocol not in ("http", "grpc"):
        raise unknown("protocol", protocol, ("http", "grpc"))
    parameters = inspect.signature(connecting.connect).parameters.values()
    check_options(options, ["protocol", *(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)])
    url = os.environ.get("WORKBENCH_URL")
    connected = _connect_remote(url, options) if url else _connect_here(protocol, options)
    magic.register(has_triton=not connected.url.startswith("local:"))
    return connected


def _connect_here(protocol: str, options: dict[str, Any]) -> Client:
    server = _local_server()
    if server is None:
        from ..config.repository import Repository

        connected = connecting.connect(Repository(_examples()[0]), timeout=options.get("timeout", 60))
    else:
        connected = connecting.connect(server.http_url if protocol == "http" else server.grpc_url, **options)
    if not connected.ready("embed"):
        connected.__class__ = type("Client", (_LeNetOnly, type(connected)), {})
    return connected


def _examples() -> tuple[Path, bool]:
    """The example repository, and whether it has the text models."""
    folder = building.with_lenet()
    try:
        building.add_text_models(folder)
    except (SetupError, FileError):  # the client says why, if it is asked for a text model
        return folder, False
    return folder, True


def _local_server() -> Server | None:
    """This process's server on the examples, or None where Triton cannot run."""
    global _server
    if _server is not None and _server.running and "embed" in _server.models:
        return _server
    try:
        runtime.check_platform()
    except SetupError:
        return None
    folder, complete = _examples()
    if _server is None or not _server.running or _server.repository != folder.resolve():
        _server = serve(folder, models=None if complete else ["lenet"])
    elif complete:
        _load_text_models(_server)
    return _server


def _connect_remote(url: str, options: dict[str, Any]) -> Client:
    remote = connecting.connect(url, **credentials(url) | options)
    missing = []
    for name in MODELS:
        try:
            remote.model(name)
        except NotFoundError:
            missing.append(name)
    if missing:
        warnings.warn(
            f"{remote.url} lacks the example(s) {', '.join(missing)}. Write them with wb.examples.build('models'), "
            "then copy them to its repository, or send them over gRPC with client.upload('models/lenet') and "
            "client.upload('models/embed').",
            WorkbenchWarning,
            stacklevel=3,
        )
    return remote
