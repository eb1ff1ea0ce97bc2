"""Fetching a model's files from Hugging Face. No Python file is ever among them."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from ...errors import InputError, NotFoundError, SetupError
from .sources import SCHEME

_ANSWER_SECONDS = 5
_DESCRIPTIONS = (".json", ".txt", ".model", ".spm")
_OTHER_RUNTIMES = ("onnx", "openvino", "coreml", "runs")


def import_hub() -> None:
    with warnings.catch_warnings(action="ignore"):  # in a notebook, its progress bar asks for ipywidgets
        import huggingface_hub.file_download  # noqa: F401


def require_answer() -> None:
    """A download retries for minutes, so the front page is tried first. Any status will do."""
    from huggingface_hub import constants, get_session

    get_session().head(constants.ENDPOINT, timeout=_ANSWER_SECONDS)


class Snapshot:
    """One commit of a model, in Hugging Face's cache. Offline, it is whatever that cache has."""

    def __init__(self, source: str) -> None:
        import_hub()
        self.name, _, self._revision = source[len(SCHEME) :].partition("@")
        self.name = self.name.rstrip("/")
        self._online = True
        try:
            require_answer()
        except Exception:  # the hub's errors come from several HTTP libraries
            self._online = False
        self.folder = self._fetch("config.json", self._revision or "main").parent
        self.commit = self.folder.name
        self._listing: list[PurePosixPath] | None = None

    def fetch_descriptions(self) -> None:
        """The small files, which tell what kind of model it is."""
        for file in self._files():
            if file.suffix in _DESCRIPTIONS:
                self._fetch(str(file), self.commit)

    def fetch_weights(self) -> None:
        """In each folder, the safetensors files or, if it has none, PyTorch's."""
        safe = [file for file in self._files() if file.match("model*.safetensors")]
        folders = {file.parent for file in safe}
        pickled = [file for file in self._files() if file.match("pytorch_model*.bin") and file.parent not in folders]
        for file in safe + pickled:
            self._fetch(str(file), self.commit)

    def _files(self) -> list[PurePosixPath]:
        from huggingface_hub import list_repo_files

        if self._listing is None:
            with self._explained():
                names = list_repo_files(self.name, revision=self.commit) if self._online else []
            files = map(PurePosixPath, names)
            self._listing = [file for file in files if not file.parts[0].startswith((*_OTHER_RUNTIMES, "checkpoint"))]
        return self._listing

    def _fetch(self, name: str, revision: str) -> Path:
        from huggingface_hub import hf_hub_download

        with self._explained():
            return Path(hf_hub_download(self.name, name, revision=revision, local_files_only=not self._online))

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub import errors

        page = f"https://huggingface.co/{self.name}"
        log_in = "log in with `hf auth login`, or set HF_TOKEN"
        try:
            yield
        except errors.HFValidationError:
            raise InputError(f"expected hf://OWNER/NAME or hf://OWNER/NAME@REVISION, got hf://{self.name}.") from None
        except errors.GatedRepoError:
            raise SetupError(f"{self.name} is gated. Accept its terms at {page}, then {log_in}.") from None
        except errors.RevisionNotFoundError:
            raise NotFoundError(
                f"{self.name} has no revision {self._revision!r}. Name a branch, tag or commit from {page}."
            ) from None
        except errors.RemoteEntryNotFoundError:
            raise NotFoundError(
                f"{self.name} has no config.json, so it is not a transformers model. See {page} for how to load it, "
                "and add the torch module with example=."
            ) from None
        except Exception as error:
            answer = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
            if getattr(answer, "status_code", None) in (401, 403, 404):
                raise NotFoundError(
                    f"Hugging Face has no model {self.name} that you may read. Check the name at {page}. "
                    f"If it is private, {log_in}."
                ) from None
            raise SetupError(
                f"cannot download {self.name} from Hugging Face ({type(error).__name__}). Offline? Run "
                f"`hf download {self.name} --local-dir FOLDER` on another machine, and add that folder."
            ) from None
