"""The modules that a Python model takes from outside its folder: by its source, its pickles and a trial load."""

from __future__ import annotations

import ast
import json
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from google.protobuf import json_format

from ...config.layout import files_in
from ...lint.folder_rules import importable_beside
from ...lint.import_rules import imports_of
from . import pickles
from .contents import StoredModel

_TRIAL_SECONDS = 300
_ON_THE_SERVER = {"triton_python_backend_utils", "c_python_backend_utils", "__main__", *sys.stdlib_module_names}
_NEVER_TRUE = ("TYPE_CHECKING", "typing.TYPE_CHECKING", "__name__ == '__main__'")
_SUPPLIES_MAIN = re.compile(rb"import __main__|modules\[.__main__|find_class")


class Need(NamedTuple):
    module: str  # dotted; the last part may be a name inside the module
    model: str
    where: str
    optional: bool  # the model may work without it


@dataclass
class Needs:
    modules: list[Need] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Search:
    """Adds what one version of a Python model needs to `needs`."""

    def __init__(self, model: StoredModel, version: int, needs: Needs) -> None:
        self._model = model
        self._folder = model.folder / str(version)
        self._main = self._folder / (model.proto.default_model_filename or "model.py")
        self._needs = needs
        self._files = importable_beside(model.folder) | files_in(self._folder)
        self._own = _own_modules(self._files, moves_path=b"sys.path" in self._main.read_bytes())
        self._sources = [self._main]

    def run(self) -> None:
        self._need("numpy", f"the Python backend of {self._model.name!r}", optional=False)
        for file in self._files.values():
            self._read_pickle(file)
        self._try_loading()
        for file in self._sources:  # it grows as it is read
            self._read_source(file)

    def _need(self, module: str, where: str, optional: bool) -> None:
        parts = module.split(".")
        if parts[0] in _ON_THE_SERVER:
            return
        if parts[0] not in self._own:
            self._needs.modules.append(Need(module, self._model.name, where, optional))
        for depth in range(1, len(parts) + 1):
            self._reach(self._own.get(".".join(parts[:depth])))

    def _reach(self, file: Path | None) -> None:
        if file is not None and file.suffix == ".py" and file.is_file() and file not in self._sources:
            self._sources.append(file)

    def _read_source(self, file: Path) -> None:
        imports = imports_of(file)
        never_run = set(_lines_never_run(file))
        for entry in [entry for entry in imports if entry.line not in never_run]:
            modules = [f"{entry.module}.{name}".strip(".") for name in entry.names] or [entry.module]
            for module in modules:
                if not entry.level:
                    self._need(module, f"{file}, line {entry.line},", entry.optional)
                    continue
                path = file.absolute().parents[entry.level - 1]
                for part in module.split("."):
                    path /= part
                    self._reach(path / "__init__.py")
                    self._reach(path.with_suffix(".py"))

    def _read_pickle(self, file: Path) -> None:
        for module in sorted(pickles.modules(file)):
            if module == "__main__" and not _SUPPLIES_MAIN.search(self._main.read_bytes()):
                self._needs.problems.append(
                    f"{file} holds a class or function that was defined in a notebook or script, which a server "
                    "lacks. Move that into a module, save the file again, and add the module with files=."
                )
            # Compiled classes name private modules that only their library can import, as scikit-learn's `_loss`.
            self._need(module, f"the pickle {file}", optional=module.startswith("_"))

    def _try_loading(self) -> None:
        """This finds what no file names, such as the pyarrow behind `pandas.read_parquet`."""
        trial = _trial(self._main, self._folder, self._model)
        where = f"loading {self._main}"
        for module, place in trial.modules.items():
            if Path(place).is_relative_to(self._model.folder.absolute()):
                self._reach(self._model.folder / Path(place).relative_to(self._model.folder.absolute()))
            elif Path(place).is_absolute() and _has_that_name(Path(place), module):
                self._need(module, where, optional=True)
        if trial.missing:
            self._need(trial.missing, where, optional=False)
        if trial.failure:
            self._needs.warnings.append(
                f"{self._main} did not load here ({trial.failure:.300}), so its requirements come from its source and "
                "pickles alone. Try the image before you hand it over."
            )


def _own_modules(shipped: dict[str, Path], moves_path: bool) -> dict[str, Path | None]:
    """The file of each module that comes with a model, by its dotted name. A bare folder has none."""
    modules: dict[str, Path | None] = {}
    for name, file in shipped.items():
        if file.suffix not in (".py", ".pyc", ".so"):
            continue
        parts = name.split("/")[:-1]
        if file.stem != "__init__":
            parts.append(file.name.partition(".")[0])
        for start in range(len(parts) if moves_path else 1):  # any folder may have been put on `sys.path`
            for end in range(start + 1, len(parts)):
                modules.setdefault(".".join(parts[start:end]), None)
            modules[".".join(parts[start:])] = file
    return modules


def _has_that_name(file: Path, module: str) -> bool:
    """False for a second name that a library gives a module of its own, as scipy does with `_cyutility`."""
    top = module.partition(".")[0]
    folder = file.parent.parent if file.stem == "__init__" else file.parent
    if "." in module:
        return top in folder.parts
    return top in (file.name.partition(".")[0], file.parent.name) and not (folder / "__init__.py").exists()


def _lines_never_run(file: Path) -> Iterator[int]:
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(file.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and ast.unparse(node.test) in _NEVER_TRUE:
            yield from range(node.lineno, (node.body[-1].end_lineno or node.lineno) + 1)


class _Trial(NamedTuple):
    modules: dict[str, str]  # the file of each module that was imported
    failure: str
    missing: str = ""  # the module for lack of which it failed


def _trial(main: Path, version: Path, model: StoredModel) -> _Trial:
    config = json_format.MessageToDict(
        model.proto, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )
    for tensor in (*config["input"], *config["output"]):
        tensor["dims"] = [int(size) for size in tensor["dims"]]  # protobuf writes them as text, and Triton does not
    with tempfile.TemporaryDirectory(prefix="workbench-trial-") as scratch:
        report = Path(scratch, "report.json")
        script = Path(__file__).with_name("trial.py")
        command = [sys.executable, "-P", "-B", script, main.absolute(), version.absolute(), report]
        try:
            done = subprocess.run(
                list(map(str, command)),
                input=json.dumps(config).encode(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=scratch,
                timeout=_TRIAL_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return _Trial({}, f"it took over {_TRIAL_SECONDS} seconds")
        if not report.is_file():
            return _Trial({}, f"its process ended with status {done.returncode}")
        return _Trial(**json.loads(report.read_text()))
