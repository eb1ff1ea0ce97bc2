"""Writing the example repository: in a folder of the user's, or in the cache."""

from __future__ import annotations

import hashlib
import json
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from .._helpers import files
from .._helpers.files import StrPath
from ..config import layout
from ..engines import kit
from ..errors import FileError, SetupError, WorkbenchWarning, names_misspelt_options
from ..server import cache
from .hub import minilm
from .samples import path

if TYPE_CHECKING:
    from ..config.repository import Repository

TOKENS = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), ("INT64", [-1]))
TEXT_MODELS = ("tokenize", "bert", "pool", "embed")
_STEPS = Path(__file__).with_name("models")


@names_misspelt_options
def build(folder: StrPath, gpus: bool | Sequence[int] | None = None, overwrite: bool = False) -> Repository:
    """Write the example repository. If MiniLM cannot be had, LeNet is written and a `SetupError` says what is missing.

    Args:
        folder: Where to write it.
        gpus: True for GPU instances, False for CPU ones, or a list of GPU ids. By default Triton uses a GPU if it
            has one.
        overwrite: Whether to replace configs that differ. Default: False.
    """
    from ..config.repository import Repository

    repo = Repository(files.local_path(folder))
    _add_lenet(repo, gpus, overwrite)
    _add_text_models(repo, gpus, overwrite)
    return repo


class _Placement(TypedDict, total=False):
    instances: int
    gpus: bool | Sequence[int]


def _placement(gpus: bool | Sequence[int] | None) -> _Placement:
    return {"instances": 1} if gpus is None else {"instances": 1, "gpus": gpus}


def _add_lenet(repo: Repository, gpus: bool | Sequence[int] | None = None, overwrite: bool = False) -> None:
    repo.add("lenet", path("lenet.onnx"), max_batch_size=256, labels=range(10), overwrite=overwrite, **_placement(gpus))


def _add_text_models(repo: Repository, gpus: bool | Sequence[int] | None = None, overwrite: bool = False) -> None:
    from ..config.model_config import Config

    weights = minilm()
    vocabulary = minilm("tokenizer.json")
    pooled = {"last_hidden_state": ("FP32", [-1, 384]), "attention_mask": TOKENS["attention_mask"]}
    tokenize = Config.from_specs("tokenize", inputs={"text": ("BYTES", [1])}, outputs=TOKENS, gpus=False)
    bert = Config.from_model(weights, name="bert", **_placement(gpus))
    pool = Config.from_specs("pool", inputs=pooled, outputs={"embedding": ("FP32", [384])}, gpus=False)
    repo.add("tokenize", _STEPS / "tokenizer.py", config=tokenize, files=[vocabulary], overwrite=overwrite)
    repo.add("bert", weights, config=bert, overwrite=overwrite)
    repo.add("pool", _STEPS / "pooler.py", config=pool, overwrite=overwrite)
    repo.add("embed", config=Config.ensemble("embed", [tokenize, bert, pool]), overwrite=overwrite)


def repository() -> Path:
    """The example repository in the cache, built or mended if need be. Without MiniLM it has LeNet, and warns."""
    folder = with_lenet()
    try:
        add_text_models(folder)
    except (SetupError, FileError) as error:
        warnings.warn(f"the examples 'bert' and 'embed' are left out: {error}", WorkbenchWarning, stacklevel=2)
    return folder


def with_lenet() -> Path:
    """The example repository in the cache, with LeNet at least."""
    sources = [path("lenet.onnx"), Path(__file__), Path(kit.__file__), *sorted(_STEPS.glob("*.py"))]
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()[:12]
    folder = files.cache_dir() / "examples" / digest / "examples"
    _ensure(folder, ["lenet"])
    return folder


def add_text_models(folder: Path) -> None:
    """Complete the repository in the cache with BERT and the ensemble around it."""
    _ensure(folder, TEXT_MODELS)


def _ensure(folder: Path, names: Sequence[str]) -> None:
    """Build a group of models again, unless each of them is whole."""
    if all(_is_whole(folder / name) for name in names):
        return
    from ..config.repository import Repository

    with cache.writing(folder, "build the examples"):
        if all(_is_whole(folder / name) for name in names):  # another kernel was quicker
            return
        for name in names:  # all of them, so that no ensemble is left without its steps if the rest fails
            _sizes_file(folder / name).unlink(missing_ok=True)
            if (folder / name).exists():
                shutil.rmtree(folder / name)
        add = _add_lenet if "lenet" in names else _add_text_models
        add(Repository(folder), overwrite=True)
        for name in names:
            sizes = {relative: file.stat().st_size for relative, file in layout.files_in(folder / name).items()}
            files.write(_sizes_file(folder / name), json.dumps(sizes), overwrite=True)


def _sizes_file(model: Path) -> Path:
    """Beside the repository: the size of each file that a model was built with."""
    return model.parent.with_name(f"{model.name}.json")


def _is_whole(model: Path) -> bool:
    try:
        sizes = json.loads(_sizes_file(model).read_bytes())
        return all((model / relative).stat().st_size == size for relative, size in sizes.items())
    except (OSError, ValueError):
        return False
