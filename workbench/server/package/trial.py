"""A script that loads one Python model as Triton would, and writes down what that imported.

It runs in a process of its own and imports nothing of the workbench, whose modules would be taken for the model's.
"""

import importlib.util
import json
import os
import sys
from pathlib import Path
from unittest import mock


def load(file: Path, version: Path, config: str) -> None:
    sys.modules["triton_python_backend_utils"] = mock.MagicMock(get_model_dir=lambda: str(version))
    # Libraries import these where they find them, and a server has no use for them.
    sys.modules.update(dict.fromkeys(["pytest", "IPython", "ipywidgets"]))  # type: ignore[arg-type]
    sys.path += [str(version.parent), str(version)]
    spec = importlib.util.spec_from_file_location(file.stem, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[file.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    model = module.TritonPythonModel()
    arguments = {
        "model_config": config,
        "model_name": version.parent.name,
        "model_repository": str(version.parent),
        "model_version": version.name,
        "model_instance_name": f"{version.parent.name}_0",
        "model_instance_kind": "CPU",
        "model_instance_device_id": "0",
    }
    if hasattr(model, "initialize"):
        model.initialize(arguments)
    if hasattr(model, "finalize"):
        model.finalize()


def missing_module(error: BaseException | None) -> str:
    while error is not None:
        if isinstance(error, ModuleNotFoundError):
            return error.name or ""
        error = error.__cause__
    return ""


def main(file: str, version: str, report: str) -> None:
    before = set(sys.modules)
    failure, missing = "", ""
    try:
        load(Path(file), Path(version), sys.stdin.read())
    except BaseException as error:
        failure, missing = f"{type(error).__name__}: {error}", missing_module(error)
    added = {name: module for name, module in sys.modules.copy().items() if name not in before}
    places = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in added.items()}
    modules = {name: place for name, place in places.items() if isinstance(place, str)}
    Path(report).write_text(json.dumps({"modules": modules, "failure": failure, "missing": missing}))
    os._exit(0)  # the model may have started threads


if __name__ == "__main__":
    main(*sys.argv[1:])
