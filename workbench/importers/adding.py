"""`Repository.add`: checking what is added, and working out what it changes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelConfig

from .._helpers import files
from ..config import differences, fields, layout, serving
from ..config.faults import Fault
from ..config.model_config import Config
from ..engines import batching, frameworks, model_rules, python_rules
from ..engines.probe import Verdict
from ..errors import ConfigError, ExistsError, FormatError
from ..lint import folder_rules, import_rules, named_files, repository_rules, text_rules
from ..tensors.description import FILES
from . import payload, probing, settings, storing, versions
from .dependents import ensembles_with, pinned_versions
from .payload import Payload


@dataclass
class Addition:
    """One call of `Repository.add`."""

    folder: Path
    model: Path | None
    config: Config | None
    config_folder: Path | None  # where the config was read from, with the files that it names
    extras: Payload | None  # None if `files=` was left out
    overwrite: bool
    options: dict[str, object]
    notes: list[str] = field(default_factory=list)  # what the user should be told
    drops_default_batching: bool = False  # which needs no overwrite=, so that a cell can run again with other code
    is_part: bool = False  # of an imported ensemble, which has been tried as a whole

    def run(self) -> Path:
        return self.prepare()()

    def prepare(self) -> Callable[[], Path]:
        """Do all that can refuse the addition. Returns the function that stores it."""
        folder = self.folder
        old = self._stored_config()
        new = settings.choose(folder.name, self.model, self.config, old, self.options)
        contents = self._payload(new, old)
        beside = self._named_files(new)
        self._check(new, contents, beside)
        if not self.is_part:
            new = self._settle_batching(new, old, contents, beside)
        if old is not None and not self.overwrite:
            self._refuse_changes(new, old, beside)

        plan = self._plan(new, old, contents, pinned=set())
        if old is not None and self._may_affect_ensembles(new, old, plan):  # looking means reading every config
            ensembles = ensembles_with(folder)
            plan = self._plan(new, old, contents, pinned_versions(ensembles, folder.name))
            for ensemble in ensembles:
                if ensemble.name != fields.owner(new.proto):
                    self._note_misfit(ensemble, new)
        new = new.replace(version_policy=plan.policy)
        self.notes += plan.notes

        changed = {name: content for name, content in beside.items() if not _holds(folder / name, content)}
        if old is None or new.proto != old.proto:
            changed["config.pbtxt"] = storing.config_text(folder, new, old)
        is_new = plan.version not in layout.versions_in(folder)

        def store() -> Path:
            storing.store(folder, changed, plan.version if is_new else None, contents)
            return folder / str(plan.version)

        return store

    def _stored_config(self) -> Config | None:
        if not (self.folder / "config.pbtxt").is_file():
            return None
        try:
            return read_config(self.folder)
        except (ConfigError, FormatError) as error:
            if self.overwrite:
                return None
            raise ConfigError(f"its config cannot be read: {error} To replace it, pass overwrite=True.") from None

    def _payload(self, new: Config, old: Config | None) -> Payload:
        """The version's files. Without a model file, they are those of the version that answers."""
        served = serving.served_versions((old or Config()).proto, self.folder) or layout.versions_in(self.folder)
        current = payload.stored(self.folder / str(served[-1]), new.proto) if served else {}
        if self.model is None:
            if fields.backend(new.proto) == "ensemble":
                current = {}
            return payload.complete(current | (self.extras or {}))
        main = payload.of_model(self.model, new.proto)
        describes_tensors = self.config is not None or {"inputs", "outputs"} <= self.options.keys()
        if self.options and self.extras is None and not describes_tensors:
            same = {name: file for name, file in current.items() if name in main}
            if all(file.is_file() for file in main.values()) and payload.equal(main, same):
                return current  # only the options are new, so the files beside the model stay
        return payload.complete(payload.join(main, self.extras or {}))

    def _named_files(self, new: Config) -> dict[str, bytes | Path]:
        """The labels, and the files that the config names beside itself."""
        labels = new.files()
        found: dict[str, bytes | Path] = {}
        for named in named_files.named_by(new.proto):
            if named.name in new.labels:
                found[named.name] = labels[named.name]
            elif self.config_folder and layout.stays_inside(named.name) and (self.config_folder / named.name).is_file():
                found[named.name] = self.config_folder / named.name
        return found

    def _check(self, new: Config, contents: Payload, beside: dict[str, bytes | Path]) -> None:
        faults = [*text_rules.faults(new.proto), *self._model_faults(new, contents)]
        for named in named_files.named_by(new.proto):
            source = beside.get(named.name, self.folder / named.name)
            if isinstance(source, bytes):
                continue
            if source.is_file():
                faults += named_files.content_faults(named, source)
            else:
                self.notes.append(f"its config names {named.name!r}. It will not load until {source} is there.")
        errors = [f"{fault.problem} {fault.fix}" for fault in faults if fault.severity == "error"]
        if errors:
            raise ConfigError("Triton would refuse it. " + " ".join(errors))

    def _model_faults(self, new: Config, contents: Payload) -> list[Fault]:
        backend = fields.backend(new.proto)
        if not contents and (backend in FILES.values() or backend in frameworks.BACKENDS):
            raise ConfigError(f"the {backend} backend needs a model file. Pass its path after the name.")
        if backend not in ("python", *frameworks.BACKENDS):
            return []
        main = _main_file(new, contents)
        if backend != "python":
            return list(model_rules.faults(new.to_dict(), backend, contents[main]))
        shipped = folder_rules.importable_beside(self.folder) | contents
        faults = [*import_rules.faults(main, shipped), *python_rules.faults(new.to_dict(), main, shipped)]
        self.notes += [f"{fault.problem} {fault.fix}" for fault in faults if fault.severity == "warning"]
        return faults

    def _settle_batching(
        self, new: Config, old: Config | None, contents: Payload, beside: dict[str, bytes | Path]
    ) -> Config:
        """Try the config on the model, unless it was made from the model's file. Returns the config to store."""
        backend = fields.backend(new.proto)
        if backend not in ("python", *frameworks.BACKENDS) or (self.config is None and new._stem):
            return new
        main = _main_file(new, contents)
        from_specs = self.config is None and {"inputs", "outputs"} <= self.options.keys()
        chosen = self.config is not None or batching.is_chosen(self.options)
        new_code = self.model is not None or (backend == "python" and bool(self.extras))
        if not (chosen or from_specs or new_code):
            return new
        if backend == "pytorch":
            batching.refuse_scalars(new.to_dict(), contents[main])
        if backend == "python" and batching.is_chosen(self.options):
            return new
        if backend == "python" and not from_specs and batching.pads_its_outputs(new.to_dict()):
            return new

        verdict = probing.examine(self.folder, new, contents, main, beside, self.options.get("example"))
        if verdict is None:
            return new
        if from_specs and not chosen:
            return self._with_default_batching(new, old, verdict)
        notice = batching.hold_to(new.to_dict(), backend, verdict, chosen or self._is_stored(new, contents))
        if notice:
            self.notes.append(notice)
        return new

    def _with_default_batching(self, new: Config, old: Config | None, verdict: Verdict) -> Config:
        """For `inputs=` and `outputs=` that come with no word on batching: it is on only if it was seen to be safe."""
        one_row = batching.one_row_at_a_time(new)
        if not verdict.independent:
            self.notes.append(batching.one_row_notice(verdict))
            self.drops_default_batching = old is not None and _batch_alike(new, old)
            return one_row
        if old is None or not _batch_alike(one_row, old):
            return new
        # The config is also that of the earlier versions, whose rows may mix.
        keeps_earlier = versions.can_be_tried(new.proto) or self._gives_policy(new)
        serves_several = len(serving.served_versions(old.proto, self.folder)) > 1
        if self.overwrite and not keeps_earlier and not serves_several:
            return new
        self.notes.append("it keeps max_batch_size: 1. To batch, pass max_batch_size=32 and overwrite=True.")
        return one_row

    def _is_stored(self, new: Config, contents: Payload) -> bool:
        """Whether a version has these very files."""
        stored = (payload.stored(self.folder / str(number), new.proto) for number in layout.versions_in(self.folder))
        return any(payload.equal(contents, files) for files in stored)

    def _refuse_changes(self, new: Config, old: Config, beside: dict[str, bytes | Path]) -> None:
        """The policy counts only if the caller chose another: otherwise it follows the versions by itself."""
        if self.drops_default_batching:
            old = batching.one_row_at_a_time(old)
        if not self._chooses_policy(new, old):
            new = new.replace(version_policy=versions.policy_of(old.proto))
        changes = [f"{path}: {was} -> {now}" for path, was, now in differences.between(old.proto, new.proto)]
        for name, content in beside.items():
            if name in old.labels:
                if old.labels[name] != new.labels.get(name):
                    changes.append("its labels")
            elif (self.folder / name).exists() and not _holds(self.folder / name, content):
                changes.append(name)
        if changes:
            raise ExistsError(
                f"{self.folder} has another config ({'; '.join(changes[:4])}). Pass overwrite=True to replace it."
            )

    def _chooses_policy(self, new: Config, old: Config) -> bool:
        if self._lists_versions(new):
            return True
        # `add` writes lists of versions itself, and drops a policy that could block a Python model.
        written_by_add = old.version_policy.HasField("specific") or not old.proto.HasField("version_policy")
        return self._gives_policy(new) and not written_by_add

    def _gives_policy(self, new: Config) -> bool:
        in_options = "versions" in self.options or "version_policy" in self.options
        return in_options or (self.config is not None and new.proto.HasField("version_policy"))

    def _lists_versions(self, new: Config) -> bool:
        """Whether this very call has `versions=[...]`. A list in a config may be older than what is added."""
        in_options = "versions" in self.options or "version_policy" in self.options
        return in_options and new.version_policy.HasField("specific")

    def _plan(self, new: Config, old: Config | None, contents: Payload, pinned: set[int]) -> versions.Plan:
        asked = self._gives_policy(new)
        if asked:
            policy = versions.policy_of(new.proto)
        elif old is not None:
            policy = versions.policy_of(old.proto)
        else:
            policy = versions.ALL if versions.can_be_tried(new.proto) else None
        other_tensors = old is not None and _has_other_tensors(new, old)
        history = versions.History(self.folder, new.proto, policy, asked, other_tensors, pinned)
        only_settings = self.model is None and not self.extras and bool(history.present)
        if only_settings and (asked or not (other_tensors or versions.can_be_tried(new.proto))):
            return history.plan_as_told(None)
        if self._lists_versions(new):
            return history.plan_as_told(contents)
        return history.plan(contents)

    def _may_affect_ensembles(self, new: Config, old: Config, plan: versions.Plan) -> bool:
        dropped = set(serving.served_versions(old.proto, self.folder)) - set(plan.served)
        return bool(dropped) or new.max_batch_size < old.max_batch_size or _has_other_tensors(new, old)

    def _note_misfit(self, ensemble: ModelConfig, new: Config) -> None:
        faults = repository_rules.ensemble_faults(ensemble, {new.name: new.proto})
        fault = next((fault for fault in faults if fault.severity == "error"), None)
        if fault is not None:
            self.notes.append(
                f"the ensemble {ensemble.name!r} will not load with it. {fault.problem} "
                "Make the ensemble again with Config.ensemble, and add it with overwrite=True."
            )


def _main_file(config: Config, contents: Payload) -> str:
    """The name, among a version's files, of the one that Triton opens."""
    backend = fields.backend(config.proto)
    usual = ("model.py",) if backend == "python" else frameworks.BACKENDS[backend].file_names
    names = [config.default_model_filename] if config.default_model_filename else usual
    for name in [*names, f"{names[0]}/{usual[0]}"]:
        if name in contents:
            return name
    raise ConfigError(
        f"the {backend} backend opens {names[0]}, but the model's files are {sorted(contents)[:10]}. "
        "Pass the model file after the name, or set backend= or default_model_filename=."
    )


def _batch_alike(first: Config, second: Config) -> bool:
    return first.max_batch_size == second.max_batch_size and first.dynamic_batching == second.dynamic_batching


def _has_other_tensors(new: Config, old: Config) -> bool:
    return settings.interface(new) != settings.interface(old)


def read_config(folder: Path) -> Config:
    try:
        config = Config.read(folder)
    except FormatError:  # if only a label file is unreadable, the other settings are still good
        file = folder / "config.pbtxt"
        config = Config.parse(files.read_text(file, layout.MAX_CONFIG_BYTES), file)
    return config.replace(name=folder.name)


def _holds(file: Path, content: bytes | Path) -> bool:
    if isinstance(content, bytes):
        return files.holds(file, content)
    return file.is_file() and payload.equal({"": file}, {"": content})
