"""What a push has to change in one model's folder, and what stands in its way."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelConfig

from ..._helpers import files
from ...config import serving
from ...tensors.description import FILES
from ..package import contents
from ..package.contents import CONFIG, Content, StoredModel
from . import configs
from .configs import StoredConfig
from .stores import Store


def version_of(name: str) -> int | None:
    """The version that a file of a model belongs to."""
    found = re.match(r"(0|[1-9][0-9]*)/", name)
    return int(found[1]) if found else None


class Plan:
    """`steps` has the version of each step that an imported ensemble must call. `ensemble` is such a step's."""

    def __init__(self, model: StoredModel, store: Store, steps: Mapping[str, int], ensemble: Plan | None) -> None:
        self.model = model
        self._steps = steps
        self._ensemble = ensemble
        self._sizes = store.sizes(model.name)
        text = store.read(f"{model.name}/{CONFIG}") if CONFIG in self._sizes else b""
        self.is_new = text == configs.NOT_YET or not self._sizes
        self.stored = StoredConfig(text)
        self.stored_proto = self.stored.proto
        self.stored_versions = sorted({version for version in map(version_of, self._sizes) if version is not None})
        self.serving: list[int] = []  # the versions that a server loads from the store as it is
        if self.stored_proto is not None:
            self.serving = serving.selected(self.stored_proto.version_policy, self.stored_versions)

        wanted = {name: content for name, content in model.files.items() if name != CONFIG}
        self.differing = [name for name in wanted if name in self._sizes and not self._holds(store, name, wanted[name])]
        # Without its main file a version cannot load, even for a server that read the config before it was held.
        order = sorted(wanted, key=lambda name: Path(name).name in (*FILES, model.proto.default_model_filename))
        self.changes = {name: wanted[name] for name in order if name not in self._sizes or name in self.differing}
        self.versions = self._versions_to_serve()
        self.config = self._final_config()

    def _holds(self, store: Store, name: str, content: Content) -> bool:
        return self._sizes[name] == contents.size(content) and store.holds(f"{self.model.name}/{name}", content)

    @property
    def has_work(self) -> bool:
        return bool(self.changes) or self.config != self.stored.text

    @property
    def replaces_config(self) -> bool:
        return not self.is_new and CONFIG in self._sizes and self.config != self.stored.text

    def changes_in(self, version: int | None) -> dict[str, Content]:
        return {name: content for name, content in self.changes.items() if version_of(name) == version}

    def _versions_to_serve(self) -> list[int]:
        """A step goes on serving the version that the running ensemble calls, which then never lacks a step."""
        ours, old = self.model.proto, self.stored_proto
        if self._ensemble is None or self._ensemble.stored_proto is None or old is None or self.differing:
            return self.model.served
        if (old.input, old.output) != (ours.input, ours.output):  # the old version would not load
            return self.model.served
        steps = self._ensemble.stored_proto.ensemble_scheduling.step
        called = {step.model_version for step in steps if step.model_name == self.model.name}
        kept = self.serving if called <= set(self.model.served) else called.intersection(self.serving)
        return sorted({*self.model.served, *kept})

    def _final_config(self) -> bytes:
        """The repository's own, unless in the store that would serve other versions than it does here."""
        own = self.model.folder / CONFIG
        here = {version for version in map(version_of, self.model.files) if version is not None}
        selected = serving.selected(self.model.proto.version_policy, sorted({*self.stored_versions, *here}))
        if own.is_file() and selected == self.versions and not self._steps and self._ensemble is None:
            return own.read_bytes()
        return configs.pinned(self.model.proto, self.versions, self._steps)

    def held_config(self) -> bytes:
        """A config under which a server goes on with what it serves, whatever arrives in the folder."""
        if self.stored_proto is None or not self.serving:
            return configs.NOT_YET
        return configs.pinned(self.stored_proto, self.serving, {})

    def conflicts(self) -> Iterator[str]:
        """What a push may change only with `overwrite`."""
        name = self.model.name
        for path in self.differing:
            yield f"{name}/{path} has other content there."
        if self.replaces_config and not self._only_versions_change():
            yield f"{name}/{CONFIG} has other content there."
        newest = max(self.serving, default=-1)
        is_ours = any(version_of(path) == newest for path in self.model.files)
        if newest > self.model.served[-1] and not is_ours and self._ensemble is None:
            yield f"{name} serves version {newest} there, and would go back to version {self.model.served[-1]}."

    def _only_versions_change(self) -> bool:
        """A version policy that someone set in the store gives way only to a new version."""
        if self.stored_proto is None:
            return False
        old = ModelConfig()
        old.CopyFrom(self.stored_proto)
        old.name = self.model.name
        serving.infer_backend(old, self.model.folder)
        is_new_version = self.model.served[-1] not in self.stored_versions
        is_a_copy = (self.model.folder / CONFIG).is_file() and files.holds(self.model.folder / CONFIG, self.stored.text)
        may_change = self.stored.is_ours or is_new_version or is_a_copy
        return may_change and configs.same_but_for_versions(old, self.model.proto, self._steps)

    def hazards(self) -> Iterator[str]:
        """What no push may do, since a server would see half of it."""
        for version in self.stored_versions:
            changes = self.changes_in(version)
            differs = any(name in self.differing for name in changes)
            others = [
                name
                for name in self._sizes
                if version_of(name) == version and name not in self.model.files and not re.search(r"/(\.|__pyc)", name)
            ]
            if (changes and others) or (differs and len(changes) > 1 and version in self.serving):
                free = max(*self.stored_versions, *self.model.served) + 1
                yield (
                    f"Version {version} of {self.model.name!r} is another model there, and cannot be replaced in one "
                    f"step. Give yours a new number: rename {self.model.folder / str(version)} to {free}."
                )
