"""Lint rules that hold a configuration to the files in its model folder."""

from __future__ import annotations

from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelConfig

from ..config import fields
from ..config.faults import Fault, Faults, warning
from ..config.layout import files_in, versions_in
from ..config.options import as_dict
from ..config.serving import served_versions
from ..engines import frameworks, model_rules, python_rules
from ..errors import FileError
from ..tensors.description import FILES
from . import import_rules, named_files


def completes(proto: ModelConfig, folder: Path) -> bool | None:
    """Whether a Python model fills in its own config; None for other backends."""
    if fields.backend(proto) != "python":
        return None
    sources = [folder / str(version) / (proto.default_model_filename or "model.py") for version in versions_in(folder)]
    readable = [file for file in sources if file.is_file() and file.stat().st_size <= import_rules.MAX_SOURCE_BYTES]
    return any(b"auto_complete_config" in file.read_bytes() for file in readable)


def faults(proto: ModelConfig, folder: Path) -> Faults:
    backend = fields.backend(proto)
    served = served_versions(proto, folder)
    if proto.name != folder.name:
        problem = f"The name {proto.name!r} is not the folder's, {folder.name!r}."
        yield Fault("name", problem, "Make them equal, or leave name out.")
    if not backend and not proto.platform:
        yield Fault(1, "Nothing says which backend serves this model.", 'Add one, such as backend: "onnxruntime".')
    if backend == "tensorflow" and not proto.platform and not any(folder.glob("*/model.[sg]*")):
        yield Fault("backend", "TensorFlow needs a platform.", 'Add platform: "tensorflow_savedmodel".')
    absent = sorted(set(proto.version_policy.specific.versions) - set(served))
    if not served:
        problem = (
            "The version policy selects no version folder." if versions_in(folder) else "There is no version folder."
        )
        fix = "An ensemble needs one too: add 1/.gitkeep." if backend == "ensemble" else "Put the model file in 1/."
        yield Fault("version_policy", problem, fix + " Names such as 01 and v1 do not count.")
    elif absent:
        yield warning("version_policy", f"The versions {absent} have no folder.", "Remove them from the list.")
    for version in served:
        yield from version_faults(proto, folder / str(version))
    yield from named_files.faults(proto, folder)
    yield from _environment(proto, folder)


def version_faults(proto: ModelConfig, folder: Path) -> Faults:
    """What is wrong with the files in one version folder."""
    backend = fields.backend(proto)
    usual = [name for name, owner in FILES.items() if owner == backend]
    if backend in frameworks.BACKENDS and proto.platform != "torch_aoti" and not proto.runtime.endswith(".py"):
        try:
            file = frameworks.model_file(folder, backend, proto.default_model_filename)
        except FileError as error:
            yield Fault("default_model_filename", str(error), "Add the file, or name it in default_model_filename.")
            return
        for fault in model_rules.faults(as_dict(proto), backend, file):
            yield fault._replace(problem=f"Version {folder.name}: {fault.problem}")
    elif usual and not proto.cc_model_filenames and not proto.runtime:
        names = [proto.default_model_filename] if proto.default_model_filename else usual
        if not any((folder / name).exists() for name in names):
            problem = f"{folder} holds no {' or '.join(names)}."
            yield Fault("default_model_filename", problem, "Add the file, or name it in default_model_filename.")
        elif backend == "python":
            yield from _python_imports(proto, folder, names[0])


def _python_imports(proto: ModelConfig, folder: Path, main: str) -> Faults:
    shipped = importable_beside(folder.parent) | files_in(folder)
    if main in shipped:
        yield from import_rules.faults(main, shipped, report_unknown="EXECUTION_ENV_PATH" not in proto.parameters)
        yield from python_rules.faults(as_dict(proto), main, shipped)


def importable_beside(folder: Path) -> dict[str, Path]:
    """The files of a model folder outside its versions. Triton lets a Python model import these too."""
    found = {}
    for path in folder.iterdir() if folder.is_dir() else ():
        if path.is_file():
            found[path.name] = path
        elif path.is_dir() and path.name.isidentifier():
            found |= {f"{path.name}/{name}": file for name, file in files_in(path).items()}
    return found


def _environment(proto: ModelConfig, folder: Path) -> Faults:
    values = {key: value.string_value for key, value in proto.parameters.items()}
    key = "EXECUTION_ENV_PATH"
    if key in values:
        path = Path(values[key].replace("$$TRITON_MODEL_DIRECTORY", str(folder)))
        if not (path.is_file() or (path / "bin/activate").exists()):
            severity = "error" if "$$" in values[key] else "warning"  # another path may exist on the server
            problem = f"The environment {values[key]!r} is missing, or has no bin/activate."
            yield Fault(f"parameters[key={key}]", problem, "Add it, or mend the path.", severity)
