"""`lint`: running the rules over a file, a model folder or a repository."""

from __future__ import annotations

import codecs
from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelConfig

from .._helpers import files
from .._helpers.files import StrPath
from ..config import fields, layout, serving, source
from ..config.faults import Fault, Faults, warning
from ..config.model_config import Config
from ..errors import FileError, FormatError, names_misspelt_options
from . import folder_rules, repository_rules, text_rules
from .findings import Finding, Findings
from .lines import Lines


class _Subject:
    """One configuration file and the faults found in it so far."""

    def __init__(self, file: Path, text: str | None = None) -> None:
        self.file = file
        self.faults: list[Fault] = []
        self.proto: ModelConfig | None = None
        try:
            text = self._read() if text is None else text
        except FormatError as error:
            self.faults.append(Fault(1, "The file cannot be read:", str(error)))
            text = ""
        else:
            self.proto, faults = source.parse(text)
            self.faults += faults
        self.lines = Lines(text)
        if self.proto is not None:
            self.faults += self.lines.repeated_keys()

    def _read(self) -> str:
        raw = files.read_bytes(self.file, layout.MAX_CONFIG_BYTES)
        if raw.startswith(codecs.BOM_UTF8):
            problem = "The file starts with a byte-order mark, which Triton refuses."
            self.faults.append(Fault(1, problem, "Save it as UTF-8 without BOM."))
        if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise FormatError("it is UTF-16, which Triton refuses. Save it as UTF-8.")
        return raw.decode("utf-8-sig", "replace")  # Triton does not mind what bytes a comment holds

    @property
    def broken(self) -> bool:
        return any(fault.severity == "error" for fault in self.faults)

    def findings(self) -> list[Finding]:
        found = [
            Finding(fault.severity, self.file, self.lines.find(fault.at), fault.problem, fault.fix)
            for fault in self.faults
        ]
        return sorted(dict.fromkeys(found), key=lambda finding: (finding.severity, finding.line))


def _model(folder: Path) -> _Subject:
    file = folder / "config.pbtxt"
    subject = _Subject(file, None if file.is_file() else "")
    proto = subject.proto
    if proto is None:
        return subject
    folder = folder if folder.name not in ("", "..") else folder.resolve()
    proto.name = proto.name or folder.name
    serving.infer_backend(proto, folder)
    completes = folder_rules.completes(proto, folder)
    subject.faults += [*text_rules.faults(proto, completes), *folder_rules.faults(proto, folder)]
    if not file.is_file():
        subject.faults += _missing_config(folder, needed=completes is False)
    if not layout.PLAIN_NAME.fullmatch(folder.name) and fields.backend(proto) == "python":
        subject.faults.append(
            warning("name", f"A Python model named {folder.name!r} may hang the server.", "Rename it.")
        )
    return subject


def _missing_config(folder: Path, needed: bool) -> Faults:
    misnamed = [path.name for path in folder.iterdir() if path.name.lower().startswith("config")]
    if needed or misnamed:
        fix = f"Rename {misnamed[0]} to config.pbtxt." if misnamed else "Write one with Config.from_model."
        yield Fault(1, "There is no config.pbtxt.", fix, "error" if needed else "warning")


def _repository(root: Path) -> list[_Subject]:
    subjects = {folder.name: _model(folder) for folder in layout.models_in(root)}
    models = {name: subject.proto for name, subject in subjects.items()}
    parsed = {name: proto for name, proto in models.items() if proto is not None}
    versions = {name: serving.served_versions(proto, root / name) for name, proto in parsed.items()}
    ensembles = {name: proto for name, proto in parsed.items() if proto.ensemble_scheduling.step}
    for name, proto in ensembles.items():
        subjects[name].faults += repository_rules.ensemble_faults(proto, models)
    broken: set[str] = set()
    while True:  # a broken step breaks its ensembles, and those that hold them
        for name, proto in ensembles.items():
            subjects[name].faults += repository_rules.step_faults(proto, models, versions, broken)
        now_broken = {name for name, subject in subjects.items() if subject.broken}
        if now_broken == broken:
            return list(subjects.values())
        broken = now_broken


def _folder(path: Path) -> Findings:
    subjects = [_model(path)] if layout.is_model(path) else _repository(path)
    if not subjects:
        raise FileError(f"{path} holds no config.pbtxt and no model folders. Name a repository or a file.")
    return Findings(finding for subject in subjects for finding in subject.findings())


def _text_alone(subject: _Subject) -> Findings:
    if subject.proto is not None:
        subject.faults += text_rules.faults(subject.proto)
    return Findings(subject.findings())


@names_misspelt_options
def lint(target: StrPath | Config) -> Findings:
    """Find what Triton would refuse, and what would do harm. No model code runs, and no server is needed.

    Args:
        target: A `Repository`, a `Config`, or the path of a repository, a model folder or a file. A lone file or
            `Config` is judged on its text alone.
    """
    if isinstance(target, Config):
        return _text_alone(_Subject(Path("config.pbtxt"), str(target)))
    path = files.local_path(target)
    with files.os_errors("read", path):
        return _folder(path) if path.is_dir() else _text_alone(_Subject(path))
