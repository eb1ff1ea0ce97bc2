"""`Config`: one model's configuration."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from google.protobuf import json_format, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from .._helpers import display, files
from .._helpers.files import StrPath
from ..errors import ConfigError, WorkbenchError
from ..tensors.description import Description
from ..tensors.signature import Signature
from ..tensors.specs import Specs
from . import addons, differences, ensemble, generate, layout, source, submarine
from . import labels as label_files
from .options import apply, as_dict, check_names

if TYPE_CHECKING:
    import pandas as pd

Tensors = Mapping[str, Any] | Iterable[Any]


class Config:
    """A model configuration. `str(config)` is its pbtxt, and the fields of `config.proto` read as attributes.

    Every maker, and `replace`, takes these options, and any ModelConfig field by its name: `max_batch_size`,
    `dynamic_batching`, `queue_delay_ms`, `instances`, `gpus`, `versions`, `warmup`, `labels`, `parameters`,
    `decoupled`, `inputs`, `outputs`.
    """

    _stem = ""  # of the model file. It names a step in an ensemble; the text has no name, so it fits any folder.

    def __init__(self, proto: Any = None, labels: Mapping[str, Sequence[str]] | None = None) -> None:
        self.proto = ModelConfig()
        if proto is not None:
            self.proto.CopyFrom(proto)
        self.labels = {name: list(lines) for name, lines in (labels or {}).items()}  # by file name

    @classmethod
    def parse(cls, text: str, origin: StrPath = "config") -> Config:
        """From the pbtxt in `text`. Errors call it `origin` (default: "config")."""
        files.check_size(len(text), layout.MAX_CONFIG_BYTES, origin)
        proto, faults = source.parse(text)
        if proto is None:
            raise ConfigError(f"{origin}, line {faults[0].at}: {faults[0].problem} {faults[0].fix}")
        return cls(proto)

    @classmethod
    def read(cls, path: StrPath) -> Config:
        """From the pbtxt file or the model folder at `path`, with the label files that it names."""
        path = _config_file(path)
        config = cls.parse(files.read_text(path, layout.MAX_CONFIG_BYTES), path)
        for output in config.proto.output:
            name = output.label_filename
            if name and layout.stays_inside(name) and (path.parent / name).is_file():
                config.labels[name] = label_files.read(path.parent / name, output)
        return config

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Config:
        """From the JSON form that a server reports. Fields newer than tritonclient are left out."""
        return cls(json_format.ParseDict(dict(fields), ModelConfig(), ignore_unknown_fields=True))

    @classmethod
    def from_model(
        cls,
        path: StrPath,
        *,
        example: Any = None,
        dynamic_axes: Mapping[str, Sequence[int]] | None = None,
        max_batch_size: int | None = None,
        **options: Any,
    ) -> Config:
        """From an ONNX, TorchScript or Paddle file, with dynamic batching if the model can batch.

        `path` is the file, or a folder with one. `example` is one batch of real input, on which batching is tried;
        TorchScript needs it.
        `dynamic_axes={"ids": [1]}` names axes that vary in size (default: none). `max_batch_size` is in rows
        (default: 32 if the model can batch, else 0). Other options are those of `Config`.
        """
        check_names(options, "example", "dynamic_axes")
        fields, file = addons.engines().from_file(files.local_path(path), example, dynamic_axes, max_batch_size)
        config = cls().replace(**fields)
        config._stem = file.stem
        return config._finish(options)

    @classmethod
    def from_specs(
        cls,
        name: str = "",
        *,
        inputs: Tensors | None = None,
        outputs: Tensors | None = None,
        backend: str = "python",
        max_batch_size: int = generate.DEFAULT_BATCH,
        **options: Any,
    ) -> Config:
        """For any `backend` (default: "python"), from `inputs` and `outputs` such as `{"x": ("FP32", [4])}`.

        Both are required. Their dims leave out the batch axis, unless `max_batch_size` (in rows, default: 32) is 0.
        `name` is the model's (default: none). Other options are those of `Config`.
        """
        check_names(options)
        if inputs is None or outputs is None:
            raise ConfigError('from_specs needs inputs= and outputs=, each such as {"x": ("FP32", [4])}.')
        config = cls().replace(
            name=name, backend=backend, max_batch_size=max_batch_size, inputs=inputs, outputs=outputs
        )
        return config._finish(options)

    @classmethod
    def from_description(cls, description: StrPath | Mapping[str, Any], **options: Any) -> Config:
        """From the `description.json` of a model in Apache Submarine's registry: its path, or its content."""
        return cls().replace(**submarine.fields(description)).replace(**options)

    @classmethod
    def from_registry(
        cls, registry: StrPath, name: str, version: int, *, overwrite: bool = False, **storage: Any
    ) -> Config:
        """Write the `config.pbtxt` of one model version in Submarine's registry, a folder or an `s3://` URL.

        `name` and `version` are the model's. Another config that is there stays, unless `overwrite` (default: False).
        Other keywords go to fsspec: `endpoint_url`, `key`, `secret`.
        """
        stored = submarine.Version(registry, name, version, storage)
        config = cls.from_description(stored.description())
        stored.write_config(str(config), overwrite)
        return config

    @classmethod
    def ensemble(
        cls,
        name: str,
        steps: Sequence[Config],
        *,
        wires: Mapping[str, str] | None = None,
        outputs: Sequence[str] | None = None,
        **options: Any,
    ) -> Config:
        """Wire each input to the last earlier output of the same name, or as `wires={"step.input": "output"}` says.

        Inputs that no step produces become the ensemble's inputs. Outputs that no step takes become its outputs,
        unless `outputs` names them.
        """
        check_names(options, "wires")
        if not all(isinstance(step, Config) for step in steps):
            raise ConfigError(f"ensemble {name!r}: each step is a Config, such as repo['bert'] or model.config.")
        named = [step.replace(name=step.name or step._stem).proto for step in steps]
        try:
            return cls(ensemble.wire(name, named, wires or {}, outputs)).replace(**options)
        except WorkbenchError as error:
            raise error.about(f"ensemble {name!r}") from None

    def _finish(self, options: dict[str, Any]) -> Config:
        if self.proto.max_batch_size and "sequence_batching" not in options:
            options.setdefault("dynamic_batching", True)
        return self.replace(**options)

    def replace(self, **options: Any) -> Config:
        """A new config with these options or fields set. `None` clears a field."""
        config = Config(self.proto, self.labels)
        config._stem, labels = self._stem, options.pop("labels", None)
        apply(config.proto, options)
        if labels is not None:
            contents = config.labels | label_files.attach(config.proto, labels)
            named = {output.label_filename for output in config.proto.output}
            config.labels = {name: lines for name, lines in contents.items() if name in named}
        return config

    def files(self) -> dict[str, bytes]:
        """What goes into a model folder, by its path there."""
        contents = {}
        for name, lines in self.labels.items():
            if not layout.stays_inside(name):
                raise ConfigError(f"the label file {name!r} would lie outside the model folder. Name one inside it.")
            contents[name] = label_files.encode(lines)
        contents["config.pbtxt"] = str(self).encode()
        return contents

    def write(self, path: StrPath, overwrite: bool = False) -> Path:
        """Write the pbtxt to `path`, and any label files beside it. A folder gets a `config.pbtxt`.

        A file with other content is replaced only with `overwrite` (default: False). Returns the pbtxt's path.
        """
        path = _config_file(path)
        contents = self.files()
        text = contents.pop("config.pbtxt")
        targets = {path.parent / name: content for name, content in contents.items()} | {path: text}
        for target, content in targets.items():  # before any is written
            if target.is_file() and not files.holds(target, content):
                files.refuse_existing(target, overwrite)
        for target, content in targets.items():
            files.write(target, content, overwrite)
        return path

    def to_dict(self) -> dict[str, Any]:
        return as_dict(self.proto)

    def without_defaults(self) -> Config:
        """Without what a server fills in by itself: a served config, fit to write to a file."""
        return Config(differences.without_defaults(self.proto), self.labels)

    def diff(self, other: Any) -> pd.DataFrame:
        """The fields that differ from another config, or from what a server has live for a `Model`."""
        import pandas as pd

        rows = (
            differences.between(self.proto, other.proto)
            if isinstance(other, Config)
            else (differences.with_live(self.proto, other.config.proto))
        )
        return pd.DataFrame(rows, columns=["field", "this", "other"], dtype=object)

    @property
    def inputs(self) -> Specs:
        return Signature(self.to_dict()).inputs

    @property
    def outputs(self) -> Specs:
        return Signature(self.to_dict()).outputs

    def plot(self, ax: Any = None) -> Any:
        """A diagram of an ensemble's steps, or of a single model's tensors."""
        proto = self.proto
        inputs, outputs = [tensor.name for tensor in proto.input], [tensor.name for tensor in proto.output]
        steps = [(step.model, step.takes, step.gives) for step in Description(self.to_dict()).steps]
        return addons.plot().pipeline(
            inputs, steps or [(proto.name or self._stem, inputs, outputs)], outputs, title=proto.name, ax=ax
        )

    def __getattr__(self, name: str) -> Any:
        if name in ModelConfig.DESCRIPTOR.fields_by_name:
            return getattr(self.proto, name)
        raise AttributeError(f"Config has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("proto", "labels", "_stem"):
            raise ConfigError(f"a Config is not changed in place. Use config = config.replace({name}=...).")
        super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *ModelConfig.DESCRIPTOR.fields_by_name]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and (self.proto, self.labels) == (other.proto, other.labels)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (str(self), self.labels)

    def __str__(self) -> str:
        text = text_format.MessageToString(self.proto, use_short_repeated_primitives=True, use_index_order=True)
        text = re.sub(r"\{\n\s*\}", "{}", text)
        text = re.sub(r"\{\n\s*(key: .*)\n\s*(value: .*)\n\s*\}", r"{ \1 \2 }", text)
        return re.sub(r"\{\n\s*(.*)\n\s*\}", r"{ \1 }", text)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return display.html("config.pbtxt", str(self))


def _config_file(path: StrPath) -> Path:
    path = files.local_path(path)
    with files.os_errors("read", path):
        return path / "config.pbtxt" if path.is_dir() else path


def _restore(text: str, labels: dict[str, list[str]]) -> Config:
    return Config(Config.parse(text).proto, labels)
