"""`Config`: one model's configuration."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from google.protobuf import json_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from .._helpers import display, files
from .._helpers.files import StrPath
from ..errors import ConfigError, WorkbenchError, names_misspelt_options
from ..tensors.description import Description
from ..tensors.signature import Signature
from ..tensors.specs import Specs
from . import addons, differences, ensemble, generate, layout, source, submarine
from . import labels as label_files
from .generate import Tensors
from .options import apply, as_dict, check_names

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


class Served(Protocol):
    """A `Model`, as far as `Config.diff` needs it."""

    @property
    def config(self) -> Config: ...


class Config:
    """A model configuration. `str(config)` is its pbtxt, and the fields of `config.proto` read as attributes.

    Make one with `from_model`, `from_specs`, `ensemble` or `read`. `replace` gives a changed copy, and explains the
    options that the makers take too.
    """

    _stem = ""  # of the model file. It names a step in an ensemble; the text has no name, so it fits any folder.

    def __init__(self, proto: ModelConfig | None = None, labels: Mapping[str, Sequence[str]] | None = None) -> None:
        self.proto = ModelConfig()
        if proto is not None:
            self.proto.CopyFrom(proto)
        self.labels = {name: list(lines) for name, lines in (labels or {}).items()}  # by file name

    @classmethod
    @names_misspelt_options
    def parse(cls, text: str, origin: StrPath = "config") -> Config:
        """From pbtxt.

        Args:
            text: The content of a `config.pbtxt`.
            origin: What errors call the text. Default: "config".
        """
        files.check_size(len(text), layout.MAX_CONFIG_BYTES, origin)
        proto, faults = source.parse(text)
        if proto is None:
            raise ConfigError(f"{origin}, line {faults[0].at}: {faults[0].problem} {faults[0].fix}")
        return cls(proto)

    @classmethod
    @names_misspelt_options
    def read(cls, path: StrPath) -> Config:
        """From a pbtxt file, with the label files that it names.

        Args:
            path: The file, or a model folder.
        """
        path = _config_file(path)
        config = cls.parse(files.read_text(path, layout.MAX_CONFIG_BYTES), path)
        for output in config.proto.output:
            name = output.label_filename
            if name and layout.stays_inside(name) and (path.parent / name).is_file():
                config.labels[name] = label_files.read(path.parent / name, output)
        return config

    @classmethod
    @names_misspelt_options
    def from_dict(cls, fields: Mapping[str, object]) -> Config:
        """From the JSON form that a server reports.

        Args:
            fields: The config's fields by name. Those newer than tritonclient are left out.
        """
        return cls(json_format.ParseDict(dict(fields), ModelConfig(), ignore_unknown_fields=True))

    @classmethod
    def from_model(
        cls,
        path: StrPath,
        *,
        example: object = None,
        dynamic_axes: Mapping[str, Sequence[int]] | None = None,
        max_batch_size: int | None = None,
        **options: object,
    ) -> Config:
        """From an ONNX, TorchScript or Paddle file, with dynamic batching if the model can batch.

        Args:
            path: The file, or a folder with one.
            example: One batch of real input, on which batching is tried. TorchScript needs it. Default: none.
            dynamic_axes: The axes that vary in size, by tensor, as in `{"ids": [1]}`. Default: none.
            max_batch_size: The most rows in a batch, or 0 for no batching. Default: 32 if the model can batch, else 0.
            **options: As for `Config.replace`: `inputs`, `outputs`, `dynamic_batching`, `queue_delay_ms`,
                `instances`, `gpus`, `versions`, `warmup`, `labels`, `parameters`, `decoupled`, and any ModelConfig
                field.
        """
        check_names(options, "example", "dynamic_axes")
        fields, file = addons.engines().from_file(files.local_path(path), example, dynamic_axes, max_batch_size)
        config = cls().replace(**fields)
        config._stem = file.stem
        return config._with_options(options)

    @classmethod
    def from_specs(
        cls,
        name: str = "",
        *,
        inputs: Tensors | None = None,
        outputs: Tensors | None = None,
        backend: str = "python",
        max_batch_size: int = generate.DEFAULT_BATCH,
        **options: object,
    ) -> Config:
        """For any backend, from the names, datatypes and dims of the model's tensors.

        Args:
            name: The model's name. Default: none, so that the config fits any folder.
            inputs: Such as `{"x": ("FP32", [4])}`, or another model's `inputs`. Dims leave out the batch axis, and -1
                is any size. There is no default.
            outputs: In the same form. There is no default.
            backend: Triton's backend. Default: "python".
            max_batch_size: The most rows in a batch. With 0 nothing is batched, and dims are whole shapes. Default: 32.
            **options: As for `Config.replace`: `dynamic_batching`, `queue_delay_ms`, `instances`, `gpus`, `versions`,
                `warmup`, `labels`, `parameters`, `decoupled`, and any ModelConfig field.
        """
        check_names(options)
        if inputs is None or outputs is None:
            raise ConfigError('from_specs needs inputs= and outputs=, each such as {"x": ("FP32", [4])}.')
        config = cls().replace(
            name=name, backend=backend, max_batch_size=max_batch_size, inputs=inputs, outputs=outputs
        )
        return config._with_options(options)

    @classmethod
    def from_description(cls, description: StrPath | Mapping[str, object], **options: object) -> Config:
        """From the description of a model in Apache Submarine's registry.

        Args:
            description: The path of its `description.json`, or that file's content as a dict.
            **options: As for `Config.replace`: `max_batch_size`, `inputs`, `outputs`, `dynamic_batching`,
                `queue_delay_ms`, `instances`, `gpus`, `versions`, `warmup`, `labels`, `parameters`, `decoupled`, and
                any ModelConfig field.
        """
        return cls().replace(**submarine.fields(description)).replace(**options)

    @classmethod
    def from_registry(
        cls, registry: StrPath, name: str, version: int, *, overwrite: bool = False, **storage: object
    ) -> Config:
        """Write the `config.pbtxt` of one model version in Submarine's registry, and return the config.

        Args:
            registry: A folder, or an `s3://` URL.
            name: The model's name.
            version: The model's version.
            overwrite: Whether to replace another config that is there. Default: False.
            **storage: For a URL, options of fsspec such as `endpoint_url`, `key` and `secret`.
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
        **options: object,
    ) -> Config:
        """Chain models. Each input is wired to the last earlier output of the same name.

        Inputs that no step produces become the ensemble's inputs.

        Args:
            name: The ensemble's name.
            steps: The configs of its models, in order.
            wires: Where names differ, `{"step.input": "output"}`. Default: none.
            outputs: The names of the tensors to return. Default: those that no step takes.
            **options: As for `Config.replace`: `max_batch_size`, `inputs`, `dynamic_batching`, `queue_delay_ms`,
                `instances`, `gpus`, `versions`, `warmup`, `labels`, `parameters`, `decoupled`, and any ModelConfig
                field.
        """
        check_names(options, "wires")
        if not all(isinstance(step, Config) for step in steps):
            raise ConfigError(f"ensemble {name!r}: each step is a Config, such as repo['bert'] or model.config.")
        named = [step.replace(name=step.name or step._stem).proto for step in steps]
        try:
            return cls(ensemble.wire(name, named, wires or {}, outputs)).replace(**options)
        except WorkbenchError as error:
            raise error.about(f"ensemble {name!r}") from None

    def _with_options(self, options: dict[str, object]) -> Config:
        """A model that takes batches gets dynamic batching, unless the options say otherwise."""
        if self.proto.max_batch_size and "sequence_batching" not in options:
            options.setdefault("dynamic_batching", True)
        return self.replace(**options)

    def replace(self, **options: object) -> Config:
        """A new config with these options or fields set. What is not named stays as it is.

        Args:
            **options: Any ModelConfig field by its name, which None clears, and these:
                `max_batch_size`: The most rows in a batch, or 0 for no batching. It does not change any dims.
                `inputs`, `outputs`: The tensors, as for `from_specs`.
                `dynamic_batching`: True, False, or its fields as a dict.
                `queue_delay_ms`: How many milliseconds a request may wait for a fuller batch.
                `instances`: How many copies of the model run, in each instance group.
                `gpus`: A list of GPU ids, True for all, or False for the CPU.
                `versions`: Which are served: "all", "latest", or a list of numbers.
                `warmup`: Whether to run one request of zeros at load.
                `labels`: The names of the classes: a list, a dict by class number, or a file with one a line.
                    With several outputs, a dict of those by output.
                `parameters`: The backend's parameters, as a dict.
                `decoupled`: Whether a request may have any number of replies.
        """
        config = Config(self.proto, self.labels)
        config._stem = self._stem
        labels = options.pop("labels", None)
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

    @names_misspelt_options
    def write(self, path: StrPath, overwrite: bool = False) -> Path:
        """Write the pbtxt, and any label files beside it. Returns the pbtxt's path.

        Args:
            path: The file, or a folder to put a `config.pbtxt` in.
            overwrite: Whether to replace files that have other content. Default: False.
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
        """The JSON form, as a server reports it and `from_dict` takes it."""
        return as_dict(self.proto)

    def without_defaults(self) -> Config:
        """Without what a server fills in by itself: a served config, fit to write to a file."""
        return Config(differences.without_defaults(self.proto), self.labels)

    @names_misspelt_options
    def diff(self, other: Config | Served) -> pd.DataFrame:
        """A table of the fields that differ, with None for one that is not set.

        Args:
            other: Another config, or a `Model` for what its server has live, less what the server filled in.
        """
        import pandas as pd

        if isinstance(other, Config):
            rows = differences.between(self.proto, other.proto)
        else:
            rows = differences.with_live(self.proto, other.config.proto)
        return pd.DataFrame(rows, columns=["field", "this", "other"], dtype=object)

    @property
    def inputs(self) -> Specs:
        return Signature(self.to_dict()).inputs

    @property
    def outputs(self) -> Specs:
        return Signature(self.to_dict()).outputs

    @names_misspelt_options
    def plot(self, ax: Axes | None = None) -> Axes:
        """A diagram of an ensemble's steps, or of a single model's tensors.

        Args:
            ax: The Axes to draw on. Default: those of a new figure.
        """
        inputs = [tensor.name for tensor in self.proto.input]
        outputs = [tensor.name for tensor in self.proto.output]
        steps = [(step.model, step.takes, step.gives) for step in Description(self.to_dict()).steps]
        if not steps:
            steps = [(self.proto.name or self._stem, inputs, outputs)]
        return addons.plot().pipeline(inputs, steps, outputs, title=self.proto.name, ax=ax)

    def __getattr__(self, name: str) -> Any:
        if name in ModelConfig.DESCRIPTOR.fields_by_name:
            return getattr(self.proto, name)
        raise AttributeError(f"Config has no attribute {name!r}")

    def __setattr__(self, name: str, value: object) -> None:
        if name not in ("proto", "labels", "_stem"):
            raise ConfigError(f"a Config is not changed in place. Use config = config.replace({name}=...).")
        super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *ModelConfig.DESCRIPTOR.fields_by_name]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and (self.proto, self.labels) == (other.proto, other.labels)

    def __reduce__(self) -> tuple[object, ...]:
        return _restore, (str(self), self.labels)

    def __str__(self) -> str:
        return source.render(self.proto)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return display.html("config.pbtxt", str(self))


def _config_file(path: StrPath) -> Path:
    path = files.local_path(path)
    with files.os_errors("read", path):
        return path / "config.pbtxt" if path.is_dir() else path


def _restore(text: str, labels: dict[str, list[str]]) -> Config:
    return Config(Config.parse(text).proto, labels)
