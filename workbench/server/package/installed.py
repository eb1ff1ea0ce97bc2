"""The distributions that are installed here: which one has a module, and whether pip could fetch it again."""

from __future__ import annotations

import functools
import importlib.util
import json
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

# NVIDIA's image, as requirements' markers see it.
_IMAGE = {
    "os_name": "posix",
    "sys_platform": "linux",
    "platform_system": "Linux",
    "platform_machine": "x86_64",
    "python_version": "3.12",
    "python_full_version": "3.12.3",
}


class Owners:
    """Finds distributions by import name."""

    def __init__(self) -> None:
        self._files: dict[str, set[str]] = {}

    @functools.cached_property
    def _by_top(self) -> Mapping[str, list[str]]:
        return metadata.packages_distributions()  # it takes a second or more

    def of(self, module: str) -> list[str]:
        parts = module.split(".")
        names = sorted({canonicalize_name(name) for name in self._by_top.get(parts[0], []) if name})
        if len(names) == 1 and place_of(parts[0]):
            return list(names)
        owners: list[str] = []  # in a namespace such as `google`, the deepest part that has an owner decides
        for depth in range(1, len(parts) + 1):
            path = "/".join(parts[:depth])
            owners = [name for name in names if {path, f"{path}/__init__"} & self._modules(name)] or owners
        folder = "/".join(parts) + "/"
        return owners or [name for name in names if any(path.startswith(folder) for path in self._modules(name))]

    def _modules(self, name: str) -> set[str]:
        if name not in self._files:
            paths = [path for path in metadata.files(name) or [] if path.suffix in (".py", ".so", ".pyd")]
            self._files[name] = {path.as_posix().partition(".")[0] for path in paths}
        return self._files[name]


def place_of(module: str) -> str:
    """The file of a top-level module, or "" for a namespace or a module that is not there. Nothing is imported."""
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return ""
    return (spec.origin or "") if spec else ""


def find(name: str) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name=name)), None)


def from_conda(distribution: metadata.Distribution) -> bool:
    return (distribution.read_text("INSTALLER") or "").strip() == "conda"


def obstacle(distribution: metadata.Distribution) -> str:
    """Why pip in the image could not install this version by its name, or ""."""
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if origin.get("dir_info", {}).get("editable"):
        return "is an editable install"
    if origin and not from_conda(distribution):  # conda's name the folder in which they were built
        return "was installed from a folder, file or URL, and not from a package index"
    try:
        Version(distribution.version)
        pythons = SpecifierSet((distribution.metadata.get_all("Requires-Python") or [""])[0])
    except (InvalidVersion, InvalidSpecifier):
        return "has version numbers that pip does not accept"
    if _IMAGE["python_full_version"] not in pythons:
        return f"needs Python {pythons}, and NVIDIA's image has {_IMAGE['python_version']}"
    return ""


def dependencies(distribution: metadata.Distribution, extras: Iterable[str]) -> Iterator[Requirement]:
    """What a distribution requires in the image."""
    for line in distribution.requires or []:
        try:
            requirement = Requirement(line)
        except InvalidRequirement:
            continue
        marker = requirement.marker
        if marker is None or any(marker.evaluate(_IMAGE | {"extra": extra}) for extra in ("", *extras)):
            yield requirement
