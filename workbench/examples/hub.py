"""The files of MiniLM, from Hugging Face or from a folder of the user's."""

from __future__ import annotations

import os
from pathlib import Path

from .._helpers import files
from ..errors import FileError, SetupError, names_misspelt_options
from ..importers.foreign import hub

MINILM = "Xenova/all-MiniLM-L6-v2"


@names_misspelt_options
def minilm(name: str = "onnx/model.onnx") -> Path:
    """A file of MiniLM, from `WORKBENCH_MINILM` if that folder is set, else from Hugging Face or its cache.

    Args:
        name: The file's path in the model's repository. Default: the ONNX network.
    """
    folder = os.environ.get("WORKBENCH_MINILM")
    if folder:
        return _from_folder(folder, name)
    try:
        return _from_hub(name)
    except Exception as error:  # the hub's errors come from several HTTP libraries
        raise SetupError(
            f"cannot download {name} of {MINILM} from Hugging Face ({type(error).__name__}). Offline? Fetch "
            f"https://huggingface.co/{MINILM}/resolve/main/{name}, put it at FOLDER/{name}, "
            "and set WORKBENCH_MINILM=FOLDER."
        ) from None


def _from_folder(folder: str, name: str) -> Path:
    try:
        file = files.local_path(folder) / name
    except FileError as error:
        raise SetupError(f"WORKBENCH_MINILM: {error}") from None
    if not file.is_file():
        raise SetupError(f"WORKBENCH_MINILM is set, but {file} is not there. Fetch {name} of {MINILM} into it.")
    return file


def _from_hub(name: str) -> Path:
    hub.import_hub()
    from huggingface_hub import (
        constants,
        get_hf_file_metadata,
        get_session,
        hf_hub_download,
        hf_hub_url,
        try_to_load_from_cache,
    )

    cached = try_to_load_from_cache(MINILM, name)
    if isinstance(cached, str):
        return Path(cached)
    # A download retries for minutes, so each of its steps is first tried once. A mirror may be slow to find a file, so
    # only the front page has to answer at once, with any status; the other steps keep the hub's own time limits.
    hub.require_answer()
    found = get_hf_file_metadata(hf_hub_url(MINILM, name), timeout=constants.HF_HUB_ETAG_TIMEOUT)
    get_session().get(found.location, headers={"Range": "bytes=0-0"}, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
    return Path(hf_hub_download(MINILM, name))
