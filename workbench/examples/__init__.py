"""Real models and data to try things on: LeNet-5 on MNIST digits, and MiniLM, a six-layer BERT."""

from __future__ import annotations

import atexit
import hashlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from .. import backend, client, files
from ..errors import NotFoundError, SetupError, WorkbenchWarning, unknown
from ..files import StrPath
from ..server.process import Server, serve
from ..transports.address import Address

MINILM = "Xenova/all-MiniLM-L6-v2"
MODELS = ("lenet", "bert", "embed")
_HERE = Path(__file__).parent
_TOKENS = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), ("INT64", [-1]))
_server: Server | None = None


def shipped(folder: str) -> Path:
    """`data` or `notebooks`: inside an installed package, or at the top of a checkout."""
    return _HERE / folder if (_HERE / folder).is_dir() else _HERE.parents[1] / folder


def path(name: str) -> Path:
    """A sample file, such as "lenet.onnx" or "sentences.txt"."""
    if not (file := shipped("data") / name).exists():
        raise unknown("sample file", name, sorted(entry.name for entry in shipped("data").iterdir()))
    return file


def scratch() -> None:
    """Work in a new, empty folder that goes when Python ends, so that a notebook's experiments touch no real file."""
    folder = tempfile.mkdtemp(prefix="workbench-scratch-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.chdir(folder)


def digits() -> tuple[np.ndarray, np.ndarray]:
    """500 MNIST digits that LeNet was not trained on: float32 images [500, 1, 28, 28] from 0 to 1, and labels."""
    with np.load(path("digits.npz")) as saved:
        return saved["images"].astype(np.float32) / 255, saved["labels"].astype(np.int64)


def sentences() -> tuple[list[str], list[str]]:
    """Short sentences on a few topics, and the topic of each."""
    texts, topics = (files.read_text(path(name)).splitlines() for name in ("sentences.txt", "topics.txt"))
    return texts, topics


def minilm(name: str = "onnx/model.onnx") -> Path:
    """A file of MiniLM, from `WORKBENCH_MINILM` if that folder is set, else from Hugging Face or its cache."""
    if folder := os.environ.get("WORKBENCH_MINILM"):
        if not (file := Path(folder, name)).is_file():
            raise SetupError(f"WORKBENCH_MINILM is set, but {file} is not there. Fetch {name} of {MINILM} into it.")
        return file
    with warnings.catch_warnings(action="ignore"):  # in a notebook, its progress bar asks for ipywidgets
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(MINILM, name)
        return Path(cached if isinstance(cached, str) else hf_hub_download(MINILM, name))
    except Exception as error:  # the hub's errors come from several HTTP libraries
        raise SetupError(
            f"cannot download {name} of {MINILM} ({type(error).__name__}). Offline? Fetch "
            f"https://huggingface.co/{MINILM}/resolve/main/{name}, put it at FOLDER/{name}, "
            "and set WORKBENCH_MINILM=FOLDER."
        ) from None


@cache
def tokenizer() -> Any:
    """MiniLM's tokenizer, set to cut at 256 tokens and not to pad."""
    from tokenizers import Tokenizer, Truncation

    settings = Tokenizer.from_file(minilm("tokenizer.json"))
    settings.padding, settings.truncation = None, Truncation(256)
    return settings.compile()


def tokenize(texts: Sequence[str]) -> dict[str, list[list[int]]]:
    """The inputs of the `bert` example, one unpadded row for each text."""
    rows = tokenizer().encode_batch([texts] if isinstance(texts, str) else list(texts))
    fields = dict(zip(_TOKENS, ("ids", "attention_mask", "type_ids"), strict=True))
    return {name: [getattr(row, field) for row in rows] for name, field in fields.items()}


def build(folder: StrPath, gpus: bool | Sequence[int] | None = None, overwrite: bool = False) -> Any:
    """Write the example repository. `gpus=True` asks for GPU instances; by default Triton uses a GPU if it has one."""
    from ..config.model_config import Config
    from ..config.repository import Repository

    repo = Repository(folder)
    weights, vocabulary = minilm(), minilm("tokenizer.json")
    placed: dict[str, Any] = {"instances": 1} | ({} if gpus is None else {"gpus": gpus})
    text, hidden = {"text": ("BYTES", [1])}, {"last_hidden_state": ("FP32", [-1, 384])}
    pooled = hidden | {"attention_mask": _TOKENS["attention_mask"]}
    steps = [
        Config.from_specs("tokenize", inputs=text, outputs=_TOKENS, gpus=False),
        Config.from_model(weights, name="bert", **placed),
        Config.from_specs("pool", inputs=pooled, outputs={"embedding": ("FP32", [384])}, gpus=False),
    ]
    repo.add("lenet", path("lenet.onnx"), max_batch_size=256, labels=range(10), overwrite=overwrite, **placed)
    repo.add("tokenize", _HERE / "models/tokenizer.py", config=steps[0], files=[vocabulary], overwrite=overwrite)
    repo.add("bert", weights, config=steps[1], overwrite=overwrite)
    repo.add("pool", _HERE / "models/pooler.py", config=steps[2], overwrite=overwrite)
    repo.add("embed", config=Config.ensemble("embed", steps), overwrite=overwrite)
    return repo


def repository() -> Path:
    """The example repository in the cache, built on first use."""
    sources = [path("lenet.onnx"), Path(__file__), Path(backend.__file__), *sorted(_HERE.glob("models/*.py"))]
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()[:12]
    folder = files.cache_dir() / "examples" / digest / "examples"
    if not (folder / "embed").exists():  # the last to be added
        build(folder, overwrite=True)
    return folder


def connect(protocol: str = "http", **options: Any) -> client.Client:
    """A client of the server at `WORKBENCH_URL` or, if that is not set, of a local server on the examples.

    `WORKBENCH_TOKEN` and `WORKBENCH_CA_FILE` go with the URL. `protocol` applies to the local server, and other
    options go to `wb.connect`.
    """
    global _server
    if protocol not in ("http", "grpc"):
        raise unknown("protocol", protocol, ("http", "grpc"))
    if url := os.environ.get("WORKBENCH_URL"):
        remote = client.connect(url, **credentials(url) | options)
        missing = []
        for name in MODELS:
            try:
                remote.model(name)
            except NotFoundError:
                missing.append(name)
        if missing:
            warnings.warn(
                f"{remote.url} lacks the example(s) {', '.join(missing)}. Write them with wb.examples.build('models'), "
                "then copy them to its repository, or send each with client.upload('models/NAME').",
                WorkbenchWarning,
                stacklevel=2,
            )
        return remote
    if _server is None or not _server.running:
        _server = serve(repository())
    return client.connect(getattr(_server, f"{protocol}_url"), **options)


def credentials(url: str) -> dict[str, Any]:
    """The token and CA file in the environment, unless they belong to a `WORKBENCH_URL` on another server."""
    home = Address.parse(os.environ.get("WORKBENCH_URL") or url)
    names = ("token", "ca_file") if home.host == Address.parse(url).host else ()
    return {name: os.environ.get(f"WORKBENCH_{name.upper()}") or None for name in names}
