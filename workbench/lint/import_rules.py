"""Lint rules for what a Python model imports. They read its source and run none of it."""

from __future__ import annotations

import ast
import importlib.machinery
import importlib.util
import site
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from .._helpers import files
from ..config.faults import Fault, Faults, warning
from ..errors import ConfigError, FormatError

KIT = "triton_kit"
MAX_SOURCE_BYTES = 2**26
_ON_EVERY_SERVER = {"triton_python_backend_utils", "c_python_backend_utils", "__main__", *sys.stdlib_module_names}
_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}
_NEVER_TRUE = {"TYPE_CHECKING", "typing.TYPE_CHECKING", "__name__ == '__main__'"}


class Import(NamedTuple):
    module: str  # dotted, without the leading dots
    names: tuple[str, ...]  # those after `from module import`
    level: int  # the number of leading dots
    line: int
    at_load: bool  # False inside a function or under a condition
    optional: bool  # the code goes on without it


def imports_of(file: Path) -> list[Import]:
    try:
        with warnings.catch_warnings(action="ignore"):  # such as for a doubtful escape in a string
            tree = ast.parse(files.read_bytes(file, MAX_SOURCE_BYTES))
    except SyntaxError as error:
        raise ConfigError(f"{file}, line {error.lineno}: {error.msg}.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{file} cannot be read as Python: {error}") from None
    return list(_imports(tree.body, at_load=True, optional=False))


def _imports(statements: Sequence[ast.AST], at_load: bool, optional: bool) -> Iterator[Import]:
    for node in statements:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield Import(alias.name, (), 0, node.lineno, at_load, optional)
        elif isinstance(node, ast.ImportFrom):
            names = tuple(alias.name for alias in node.names)
            yield Import(node.module or "", names, node.level, node.lineno, at_load, optional)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _imports(node.body, at_load=False, optional=False)
        elif isinstance(node, ast.If):
            never = ast.unparse(node.test) in _NEVER_TRUE
            yield from _imports(node.body, False, optional or never)
            yield from _imports(node.orelse, at_load and never, optional)
        elif isinstance(node, ast.Try):
            yield from _imports(node.body, at_load, optional or any(map(_goes_on, node.handlers)))
            yield from _imports([*node.handlers, *node.orelse], False, optional)
            yield from _imports(node.finalbody, at_load, optional)
        elif isinstance(node, ast.With):
            suppressed = any(_names_import_error(item.context_expr) for item in node.items)
            yield from _imports(node.body, at_load, optional or suppressed)
        elif not isinstance(node, ast.expr):
            yield from _imports(list(ast.iter_child_nodes(node)), at_load, optional)


def _names_import_error(expression: ast.expr) -> bool:
    return any(isinstance(node, ast.Name) and node.id in _IMPORT_ERRORS for node in ast.walk(expression))


def _goes_on(handler: ast.ExceptHandler) -> bool:
    catches = handler.type is None or _names_import_error(handler.type)
    return catches and not isinstance(handler.body[-1], ast.Raise)


def faults(main: str, shipped: Mapping[str, Path], report_unknown: bool = False) -> Faults:
    """What `main`, and the modules that it reaches, import but would not find on a server.

    `shipped` has the version's files by their paths inside it. `report_unknown` adds the modules that are nowhere
    on this machine, which a server may still have.
    """
    modules = _modules(shipped)
    nearby = [shipped[main].parent, Path.cwd()]
    reached = [main]
    for name in reached:
        try:
            imports = imports_of(shipped[name])
        except (ConfigError, FormatError) as error:
            yield Fault(1, "The model cannot be imported:", str(error), "error" if name == main else "warning")
            continue
        moves_path = b"sys.path" in files.read_bytes(shipped[name])
        for entry in imports:
            path = _path(entry, name)
            for module in [*reversed(path.parents), path, *(path / child for child in entry.names)]:
                source = modules.get(module, "")
                if source.endswith(".py") and source not in reached and not entry.optional:
                    reached.append(source)
            missing = _missing(entry, path, modules)
            if missing is None or entry.optional:
                continue
            if moves_path and any(module.name == missing.name for module in modules):
                continue
            certain = entry.at_load and not moves_path
            yield from _explain(shipped[name], entry, missing, nearby, certain, report_unknown)


def _modules(shipped: Mapping[str, Path]) -> dict[PurePosixPath, str]:
    """Each module and package that can be imported, and its file. A package with no `__init__.py` has none."""
    modules: dict[PurePosixPath, str] = {}
    for name in shipped:
        path = PurePosixPath(name)
        if path.suffix in (".py", ".pyc", ".so", ".pyd"):
            for package in path.parents:
                modules.setdefault(package, "")
            stem = path.name.partition(".")[0]
            modules[path.parent if stem == "__init__" else path.parent / stem] = name
    return modules


def _path(entry: Import, importer: str) -> PurePosixPath:
    """Where the imported module would lie in the version folder."""
    package = PurePosixPath(importer).parts[: -entry.level] if entry.level else ()
    return PurePosixPath(*package, *entry.module.split("."))


def _missing(entry: Import, path: PurePosixPath, modules: Mapping[PurePosixPath, str]) -> PurePosixPath | None:
    """The first part of an import that the version folder lacks."""
    if not entry.level and path.parts[0] in _ON_EVERY_SERVER:
        return None
    for module in [*reversed(path.parents), path]:
        if module not in modules:
            return module
    if not modules[path]:  # a bare folder holds nothing but modules
        return next((path / name for name in entry.names if name != "*" and path / name not in modules), None)
    return None


def _explain(
    file: Path, entry: Import, missing: PurePosixPath, nearby: list[Path], certain: bool, report_unknown: bool
) -> Faults:
    where = f"{file}, line {entry.line},"
    top, module = missing.parts[0], ".".join(missing.parts)
    severity = "error" if certain else "warning"
    installed = not entry.level and _in_site_packages(top)
    source = _source(missing, nearby, bare_folders=not installed)
    if module == "workbench":
        problem = f"{where} imports workbench, which a stock server lacks."
        yield Fault(1, problem, f"For the kit, write: import {KIT} as kit")
    elif module == KIT:
        problem = f"{where} imports {KIT}, which is not in the version folder."
        yield Fault(1, problem, "Repository.add puts it there.", severity)
    elif source is not None and source.resolve() != file.resolve():
        stored = str(missing.with_name(source.name))
        problem = f"{where} imports {module}, but {source} is not among the model's files."
        fix = f"Add the model with files={{{stored!r}: {str(source)!r}}}."
        yield Fault(1, problem, fix, "warning" if installed else severity)
    elif report_unknown and not installed and (entry.level or module != top or not _importable(top)):
        problem = f"{where} imports {module}, which is neither among the model's files nor installed here."
        yield warning(1, problem, "If the server lacks it too, add the model with files=[its file].")


def _source(module: PurePosixPath, folders: list[Path], bare_folders: bool) -> Path | None:
    for folder in folders:
        package, file = folder / module, folder / f"{module}.py"
        if (package / "__init__.py").is_file():
            return package
        if file.is_file():
            return file
        if bare_folders and package.is_dir() and any(package.rglob("*.py")):
            return package
    return None


def _in_site_packages(name: str) -> bool:
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    return importlib.machinery.PathFinder.find_spec(name, folders) is not None


def _importable(name: str) -> bool:
    """Whether this process would find a top-level module. Looking imports nothing."""
    return name in sys.modules or importlib.util.find_spec(name) is not None
