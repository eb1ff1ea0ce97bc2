"""Importing a Python model so that the modules beside it are its own, whatever the notebook has imported.

On Triton each instance has a process to itself. Here each gets a package with a name of its own, and an `__import__`
that sends `import helper` to that package.
"""

from __future__ import annotations

import builtins
import contextlib
import importlib
import importlib.abc
import importlib.util
import os
import pkgutil
import secrets
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from . import kit

# No module of a model can take one of these names.
_SHARED = {*sys.stdlib_module_names, "__main__", "numpy", "triton_kit", "workbench"}
_loading = threading.RLock()


def _unlock_in_child() -> None:
    global _loading
    _loading = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)


def _module_names(folder: str) -> set[str]:
    """What can be imported from a folder: modules, packages, and plain folders of Python files."""
    sys.path_importer_cache.pop(folder, None)  # its listing may be from before the files were written
    names = {module.name for module in pkgutil.iter_modules([folder])}
    names |= {file.parent.name for file in Path(folder).glob("*/*.py")}
    return {name for name in names if name.isidentifier()} - _SHARED


class _SourceLoader(SourceFileLoader):
    """Runs a file afresh with the model's builtins, and leaves no bytecode in a repository."""

    def __init__(self, name: str, path: str, model_builtins: dict[str, object]) -> None:
        super().__init__(name, path)
        self._builtins = model_builtins

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)


class _PlainNames(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes `helper` another name for the model's own module, for code that imports on its behalf, such as pickle."""

    def __init__(self, code: ModelCode) -> None:
        self._code = code
        self._thread = threading.get_ident()

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if self._code.owns(fullname) and threading.get_ident() == self._thread:
            return ModuleSpec(fullname, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = self._code.import_module(module.__name__)


class ModelCode(importlib.abc.MetaPathFinder):
    """The modules of one instance of a Python model."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self._package = f"model_{secrets.token_hex(4)}"
        # Triton also looks in the model folder, which the versions share.
        in_version = file.parent.name.isdecimal() and (file.parent.parent / "config.pbtxt").is_file()
        folders = [file.parent, file.parent.parent] if in_version else [file.parent]
        self._home = folders[-1].resolve()
        self._folders = [str(folder) for folder in folders]
        self._names = {name for folder in self._folders for name in _module_names(folder)}
        self._working_folder = Path.cwd() if in_version else None  # a loose file is not yet held to a server's rules
        self._allowed = set(_SHARED)  # names that were seen not to come from the working folder
        self._path: list[str] | None = None  # `sys.path` as last seen, while the model loads
        self._builtins = vars(builtins) | {"__import__": self._import}
        self._importlib = ModuleType("importlib")
        vars(self._importlib).update(import_module=self.import_module, __getattr__=importlib.__getattribute__)

    def owns(self, name: str) -> bool:
        return name.partition(".")[0] in self._names

    def defines(self, namespace: Mapping[str, object]) -> bool:
        """Whether these are the globals of one of the model's modules."""
        return namespace.get("__builtins__") is self._builtins

    def _is_private(self, name: str) -> bool:
        return name.partition(".")[0] == self._package

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname, path) if self._is_private(fullname) else None
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _SourceLoader(fullname, spec.loader.path, self._builtins)
        return spec

    def import_module(self, name: str, package: str | None = None) -> ModuleType:
        """`importlib.import_module`, as the model sees it."""
        self._adopt_folders()
        if self.owns(name):
            return importlib.import_module(f"{self._package}.{name}", package)
        self._refuse_working_folder(name)
        return importlib.import_module(name, package)

    def _refuse_working_folder(self, name: str) -> None:
        """A served model cannot import from the notebook's working folder, so this one cannot either."""
        top = name.partition(".")[0]
        if self._working_folder is None or not top or top in self._allowed or self.owns(top):
            return
        places = [self._working_folder / top, self._working_folder / f"{top}.py"]
        spec = importlib.util.find_spec(top) if any(place.exists() for place in places) else None
        if spec is not None:
            found = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))
            if found.parent.resolve() == self._working_folder:
                raise ModuleNotFoundError(
                    f"No module named {top!r}: {found} is not among the model's files. List it in files=.",
                    name=top,
                )
        self._allowed.add(top)

    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        self._adopt_folders()
        # pickle imports through its caller's builtins, with an empty list, and then looks for the plain name.
        if level == 0 and self.owns(name) and fromlist != []:
            module = builtins.__import__(f"{self._package}.{name}", globals, locals, fromlist)
            return module if fromlist else sys.modules[f"{self._package}.{name.partition('.')[0]}"]
        if level == 0:
            self._refuse_working_folder(name)
        module = builtins.__import__(name, globals, locals, fromlist, level)
        return self._importlib if module is importlib else module

    def _adopt_folders(self) -> None:
        """Keep for this model alone the folders of its own that it puts on `sys.path` as it loads."""
        if self._path is None or sys.path == self._path:
            return
        for entry in [entry for entry in sys.path if entry not in self._path]:
            if Path(entry).resolve().is_relative_to(self._home):
                sys.path.remove(entry)
                self._folders.insert(0, str(entry))
                self._names |= _module_names(str(entry))
        self._path = list(sys.path)

    @contextlib.contextmanager
    def loading(self) -> Iterator[ModuleType]:
        """Run the model's file. Until the block ends, its modules also stand in for the notebook's of those names."""
        package = importlib.util.module_from_spec(ModuleSpec(self._package, None, is_package=True))
        package.__path__ = self._folders
        name = f"{self._package}.{self.file.stem}"
        loader = _SourceLoader(name, str(self.file), self._builtins)
        spec = importlib.util.spec_from_loader(name, loader)
        assert spec is not None
        module = importlib.util.module_from_spec(spec)
        plain_names = _PlainNames(self)
        with _loading:
            self._path = list(sys.path)
            hidden = {name: module for name, module in sys.modules.copy().items() if self.owns(name)}
            try:
                for plain in hidden:
                    del sys.modules[plain]
                sys.meta_path.insert(0, plain_names)
                sys.meta_path.insert(0, self)
                sys.modules.update({"triton_kit": kit, self._package: package, name: module})
                loader.exec_module(module)
                yield module
            except BaseException:
                self.close()
                raise
            finally:
                with contextlib.suppress(ValueError):
                    sys.meta_path.remove(plain_names)
                for plain, found in sys.modules.copy().items():
                    if self.owns(plain) and self._is_private(getattr(found, "__name__", "")):
                        del sys.modules[plain]
                sys.modules.update(hidden)
                self._adopt_folders()
                self._path = None

    def close(self) -> None:
        if sys.is_finalizing():  # an unfinished stream can last until the import system is gone
            return
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)
        for name in sys.modules.copy():
            if self._is_private(name):
                del sys.modules[name]
