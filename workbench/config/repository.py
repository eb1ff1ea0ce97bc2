"""`Repository`: a folder of models that Triton can serve."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from .._helpers.display import Shown, Table
from .._helpers.files import StrPath, local_path, os_errors
from ..errors import ConfigError, WorkbenchError, WorkbenchWarning, names_misspelt_options, unknown
from . import addons, layout
from .handed_over import Package, Push
from .model_config import Config

TRITON_VERSION = "26.12"


class Repository(Shown):
    """The model repository at `path`, a folder on this machine. `repo["lenet"]` is that model's `Config`."""

    def __init__(self, path: StrPath) -> None:
        self.path = local_path(path)

    def __fspath__(self) -> str:
        return str(self.path)

    def __iter__(self) -> Iterator[str]:
        folders = layout.models_in(self.path) if self.path.is_dir() else []
        return (folder.name for folder in folders)

    def __contains__(self, name: str) -> bool:
        with os_errors("read", self.path):
            return layout.is_model_name(name) and (self.path / name).is_dir()

    def __getitem__(self, name: str) -> Config:
        return Config.read(self._folder(name)).replace(name=name)

    def _folder(self, name: str) -> Path:
        if name not in self:
            raise unknown("model", name, self).about(str(self.path))
        return self.path / name

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)

    @names_misspelt_options
    def versions(self, name: str) -> list[int]:
        """A model's versions on disk, served or not.

        Args:
            name: The model's name. One that is not there has no versions.
        """
        return layout.versions_in(self.path / name) if name in self else []

    def add(
        self,
        name: str,
        model: object = None,
        *,
        config: Config | StrPath | None = None,
        files: addons.ExtraFiles | None = None,
        overwrite: bool = False,
        precision: str = "fp32",
        **options: object,
    ) -> Path:
        """Store a model, make it the version that answers, and return that version's folder.

        Adding what answers already changes nothing. To learn whether it may batch, the model is run on made-up rows.
        A Python model is not run if you give `max_batch_size`, `dynamic_batching` or `queue_delay_ms`.

        Args:
            name: The model's name, made of ASCII letters, digits and `_ . + -`.
            model: A model file, a Python file, or a folder to copy. By default the stored files stay; an ensemble
                has none. These are exported to ONNX and checked against the original: a torch module with `example`,
                and a .pt2 file. These also get steps that take raw text or images and give labels or embeddings:
                "hf://OWNER/NAME" or "hf://OWNER/NAME@REVISION", a folder from `save_pretrained`, a transformers
                pipeline, a SentenceTransformer and a CrossEncoder.
            config: A `Config` or its path. By default the stored config stays if it fits, and otherwise one is made
                as by `Config.from_model`, or by `Config.from_specs` if `inputs` and `outputs` are given.
            files: What goes beside the model: a list of files and folders, or a dict of them by their names there.
                Default: none.
            overwrite: Whether a stored config may change. Default: False.
            precision: "fp16" or "int8", to convert an ONNX file or what is exported. Default: "fp32", for no change.
            **options: `example` and `dynamic_axes` as for `Config.from_model`, and those of `Config.replace`:
                `max_batch_size`, `inputs`, `outputs`, `dynamic_batching`, `queue_delay_ms`, `instances`, `gpus`,
                `versions`, `warmup`, `labels`, `parameters`, `decoupled`, and any ModelConfig field.
        """
        if not layout.is_model_name(name) or not layout.PLAIN_NAME.fullmatch(name):
            raise ConfigError(f"a model's name is made of ASCII letters, digits and _ . + -, got {name!r}.")
        if isinstance(model, Config) and config is None:
            model, config = None, model
        try:
            stored, notes = addons.importers().add(
                self.path / name, model, config, files, overwrite, precision, options
            )
        except WorkbenchError as error:
            raise error.about(f"model {name!r}") from None
        for note in notes:
            warnings.warn(f"model {name!r}: {note}", WorkbenchWarning, stacklevel=2)
        return stored

    @names_misspelt_options
    def remove(self, name: str, version: int | None = None) -> None:
        """Delete a model, or one of its versions. An imported model's steps go with it.

        It is refused if an ensemble needs what would go, or if no version that loads would be left. A running server
        goes on serving what it has loaded.

        Args:
            name: The model's name.
            version: The version to delete. Default: the whole model.
        """
        folder = self._folder(name)
        try:
            addons.importers().remove(folder, version)
        except WorkbenchError as error:
            raise error.about(f"model {name!r}") from None

    @names_misspelt_options
    def package(
        self,
        folder: StrPath,
        *,
        gpus: bool | None = None,
        triton_version: str = TRITON_VERSION,
        requirements: Sequence[str] = (),
        overwrite: bool = False,
    ) -> Package:
        """Write what operations need: a copy of the models, a Dockerfile, a compose file and pinned requirements.

        Each Python model is loaded once, in a process of its own, to see what it imports. A package that cannot work
        is refused with the reasons. Calling this again brings the folder up to date.

        Args:
            folder: Where to write it, outside the repository.
            gpus: Whether the container gets the host's GPUs. By default it does if a model needs one.
            triton_version: The release of NVIDIA's image. Default: "26.12".
            requirements: Lines for pip, which take the place of the pins of the same packages. One such as
                "cv2: opencv-python-headless" also says which import it supplies. Default: none.
            overwrite: Whether to replace files that were edited there, or that no package wrote. Default: False.
        """
        made = addons.packing().package(self.path, local_path(folder), gpus, triton_version, requirements, overwrite)
        for note in made.warnings:
            warnings.warn(note, WorkbenchWarning, stacklevel=3)
        return made

    def push(self, url: StrPath, *, overwrite: bool = False, progress: bool | None = None, **storage: object) -> Push:
        """Copy the models to a store, in such an order that a server that polls it never loads half a version.

        Only what has changed is sent, and nothing is deleted. After an interrupt, push again.

        Args:
            url: "s3://BUCKET/FOLDER", another URL that fsspec knows, or a folder on this machine.
            overwrite: Whether to replace files that have other content there, and to go back to an earlier version.
                Default: False.
            progress: Whether to show a bar. By default one appears after a second, in a terminal or a notebook.
            **storage: Options for fsspec, such as S3's `endpoint_url`, `key` and `secret`.
        """
        pushed = addons.pushing().push(self.path, url, overwrite, progress, storage)
        for note in pushed.warnings:
            warnings.warn(note, WorkbenchWarning, stacklevel=2)
        return pushed

    def _view(self) -> tuple[str, Table]:
        rows = [(name, ", ".join(map(str, self.versions(name)))) for name in self]
        return f"Repository {self.path}: {len(rows)} model(s)", Table(["model", "versions"], rows)
