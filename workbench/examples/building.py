"""Writing the example repository: in a folder of the user's, or in the cache."""

from __future__ import annotations

import hashlib
import json
import shutil
import tempfile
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
    from ..importers import parts

TEXT_MODELS = ("tokenize", "bert", "pool", "embed")
_IMPORTERS = Path(__file__).parents[1] / "importers"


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
    from ..importers import parts

    weights = minilm()
    bert = Config.from_model(weights, name="bert", **_placement(gpus))
    with tempfile.TemporaryDirectory(prefix="workbench-examples-") as scratch:
        for part in (parts.tokenize(Path(scratch), tokenizing()), parts.pool(Path(scratch), 384)):
            repo.add(part.role, part.folder, config=part.config, max_batch_size=32, overwrite=overwrite)
    repo.add("bert", weights, config=bert, overwrite=overwrite)
    steps = [repo[name] for name in ("tokenize", "bert", "pool")]
    repo.add("embed", config=Config.ensemble("embed", steps), overwrite=overwrite)


def tokenizing() -> parts.Tokenizing:
    """MiniLM's tokenizer, with the length that its authors use."""
    from ..importers import parts

    description = files.read_text(minilm("tokenizer.json"))
    return parts.Tokenizing(description, ["input_ids", "attention_mask", "token_type_ids"], max_length=256)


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
    steps = [_IMPORTERS / "parts.py", *sorted(_IMPORTERS.glob("steps/*.py"))]
    sources = [path("lenet.onnx"), Path(__file__), Path(kit.__file__), *steps]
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
