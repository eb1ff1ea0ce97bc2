"""Lint rules that hold a Python model to its config. They read its source and run none of it."""

from __future__ import annotations

import ast
import inspect
import site
import sys
import warnings
from collections.abc import Mapping
from importlib.machinery import PathFinder
from pathlib import Path, PurePosixPath

from .._helpers import files
from ..config.faults import Fault, Faults, warning
from ..errors import WorkbenchError
from . import kit
from .config_json import Fields

_MAX_SOURCE_BYTES = 2**26


def faults(config: Fields, main: str, shipped: Mapping[str, Path]) -> Faults:
    """`shipped` has the files that the model can import, and `main` is the model's own."""
    yield from binding_faults(config, shipped[main], shipped.get("triton_kit.py"))
    yield from _hidden_modules(main, shipped)


def binding_faults(config: Fields, file: Path, stored_kit: Path | None) -> Faults:
    """Whether the kit can tell which argument of `infer` takes which input."""
    signature = _infer_signature(file)
    if signature is None or not config.get("input"):
        return
    inputs = kit.input_names(config)
    try:
        pairs = kit.bind_arguments(inputs, signature)
    except TypeError as error:
        yield Fault("input", f"{file} would not load:", str(error))
        return
    exact = all(name == argument for name, argument in pairs.items())
    by_place = dict(zip(inputs, signature.parameters, strict=False))
    if not exact and pairs != by_place and stored_kit and b"def bind_arguments" not in files.read_bytes(stored_kit):
        problem = f"{stored_kit} is an older kit, which does not pass {inputs} to infer() by their names."
        yield Fault("input", problem, "Add the model's file again with Repository.add.")


def _infer_signature(file: Path) -> inspect.Signature | None:
    """The signature of the function that the kit will call, where the source leaves no doubt about it."""
    try:
        with warnings.catch_warnings(action="ignore"):  # such as for a doubtful escape in a string
            statements = ast.parse(files.read_bytes(file, _MAX_SOURCE_BYTES)).body
    except (SyntaxError, ValueError, RecursionError, WorkbenchError):  # the import rules report these
        return None
    names = _definitions(statements)
    model = names.get("TritonPythonModel")
    if isinstance(model, ast.Call) and ast.unparse(model.func) in ("kit.model", "triton_kit.model") and model.args:
        given = model.args[0]
        return _signature(names.get(given.id) if isinstance(given, ast.Name) else given, skip=0)
    if isinstance(model, ast.ClassDef) and list(map(ast.unparse, model.bases)) in (["kit.Model"], ["triton_kit.Model"]):
        members = _definitions(model.body)
        if not members.keys() & {"handle", "execute", "initialize"}:
            return _signature(members.get("infer"), skip=1)
    return None


def _definitions(statements: list[ast.stmt]) -> dict[str, ast.AST]:
    """What each name stands for after these statements."""
    found: dict[str, ast.AST] = {}
    for statement in statements:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            found[statement.name] = statement
        elif isinstance(statement, ast.Assign):
            found[ast.unparse(statement.targets[0])] = statement.value
    return found


def _signature(function: ast.AST | None, skip: int) -> inspect.Signature | None:
    """`skip` is 1 for a method, whose first argument is no input."""
    if not isinstance(function, ast.FunctionDef | ast.Lambda) or getattr(function, "decorator_list", None):
        return None
    arguments = function.args
    positional = [*arguments.posonlyargs, *arguments.args]
    no_defaults = [None] * (len(positional) - len(arguments.defaults))
    defaults = [*no_defaults, *arguments.defaults, *arguments.kw_defaults]
    parameters = [
        inspect.Parameter(argument.arg, inspect.Parameter.KEYWORD_ONLY, default=default or inspect.Parameter.empty)
        for argument, default in zip([*positional, *arguments.kwonlyargs], defaults, strict=True)
    ]
    if arguments.kwarg:
        parameters.append(inspect.Parameter(arguments.kwarg.arg, inspect.Parameter.VAR_KEYWORD))
    return inspect.Signature(parameters[skip:])


def _hidden_modules(main: str, shipped: Mapping[str, Path]) -> Faults:
    """Triton looks in a model's folders last, so a library of the same name takes the place of a module there."""
    libraries = [*site.getsitepackages(), site.getusersitepackages()]
    for name, file in shipped.items():
        path = PurePosixPath(name)
        module = path.parent if path.name == "__init__.py" else path.with_suffix("")
        if name == main or path.suffix != ".py" or len(module.parts) != 1 or module.name == "triton_kit":
            continue
        if module.name in sys.stdlib_module_names or module.name == "numpy":
            problem = f"On every server, `import {module}` gives the library of that name, and not {file}."
            yield warning(1, problem, "Rename the module.")
            continue
        installed = PathFinder.find_spec(module.name, libraries)
        if installed and installed.origin and not _same_content(Path(installed.origin), file):
            problem = f"On a server that has the package {module}, as this machine does, it takes the place of {file}."
            yield warning(1, problem, "Rename the module.")


def _same_content(first: Path, second: Path) -> bool:
    return first.stat().st_size == second.stat().st_size and first.read_bytes() == second.read_bytes()
