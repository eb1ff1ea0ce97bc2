"""`lint`: running the rules over a file, a model folder or a repository."""

from __future__ import annotations

import codecs
from pathlib import Path
from typing import Any

from .._helpers import files
from .._helpers.files import StrPath
from ..config import fields, layout, serving, source
from ..config.faults import Fault, warning
from ..errors import FileError, FormatError
from . import folder_rules, repository_rules, text_rules
from .findings import Finding, Findings
from .lines import Lines


class _Subject:
    """One configuration file and the faults found in it so far."""

    def __init__(self, file: Path, text: str | None = None) -> None:
        self.file = file
        self.faults: list[Fault] = []
        self.proto: Any = None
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
        found = [Finding(f.severity, self.file, self.lines.find(f.at), f.problem, f.fix) for f in self.faults]
        return sorted(dict.fromkeys(found), key=lambda finding: (finding.severity, finding.line))


def _model(folder: Path) -> _Subject:
    file = folder / "config.pbtxt"
    subject = _Subject(file, None if file.is_file() else "")
    if (c := subject.proto) is None:
        return subject
    folder = folder if folder.name not in ("", "..") else folder.resolve()
    c.name = c.name or folder.name
    serving.infer_backend(c, folder)
    completes = folder_rules.completes(c, folder)
    subject.faults += [*text_rules.faults(c, completes), *folder_rules.faults(c, folder)]
    if not file.is_file():
        near = [path.name for path in folder.iterdir() if path.name.lower().startswith("config")]
        fix = f"Rename {near[0]} to config.pbtxt." if near else "Write one with Config.from_model."
        if completes is False or near:
            subject.faults.append(
                Fault(1, "There is no config.pbtxt.", fix, "error" if completes is False else "warning")
            )
    if not layout.PLAIN_NAME.fullmatch(folder.name) and fields.backend(c) == "python":
        subject.faults.append(
            warning("name", f"A Python model named {folder.name!r} may hang the server.", "Rename it.")
        )
    return subject


def _repository(root: Path) -> list[_Subject]:
    subjects = {folder.name: _model(folder) for folder in layout.models_in(root)}
    models = {name: subject.proto for name, subject in subjects.items()}
    parsed = {name: subject for name, subject in subjects.items() if subject.proto is not None}
    versions = {name: serving.served_versions(subject.proto, root / name) for name, subject in parsed.items()}
    ensembles = [subject for subject in parsed.values() if subject.proto.ensemble_scheduling.step]
    for subject in ensembles:
        subject.faults += repository_rules.ensemble_faults(subject.proto, models)
    broken: set[str] = set()
    while True:  # a broken step breaks its ensembles, and those that hold them
        for subject in ensembles:
            subject.faults += repository_rules.step_faults(subject.proto, models, versions, broken)
        now_broken = {name for name, subject in subjects.items() if subject.broken}
        if now_broken == broken:
            break
        broken = now_broken
    return list(subjects.values())


def lint(target: StrPath | Any) -> Findings:
    """Find what Triton would refuse, and what would do harm, in a repository, a model folder, a file or a `Config`.

    `target` is a path on this machine, a `Repository` or a `Config`.
    A lone file or `Config` is judged on its text alone. No model code runs, and no server is needed.
    """
    if hasattr(target, "proto"):
        subjects = [_Subject(Path("config.pbtxt"), str(target))]
    else:
        path = files.local_path(target)
        with files.os_errors("read", path):
            if path.is_dir():
                subjects = [_model(path)] if layout.is_model(path) else _repository(path)
                if not subjects:
                    raise FileError(f"{path} holds no config.pbtxt and no model folders. Name a repository or a file.")
                return Findings(finding for subject in subjects for finding in subject.findings())
            subjects = [_Subject(path)]
    (subject,) = subjects
    if subject.proto is not None:
        subject.faults += text_rules.faults(subject.proto)
    return Findings(subject.findings())
