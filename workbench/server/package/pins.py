"""From the modules that models need to the lines of requirements.txt."""

from __future__ import annotations

import re
from collections.abc import Sequence

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from ...errors import InputError
from . import installed
from .needs import Need, Needs

_FOR_MODULE = re.compile(r"(\w+):\s*(.+)")


class Pins:
    """Pins what `needs` lists, and adds to its problems and warnings. The user's own lines come before any pin."""

    def __init__(self, needs: Needs, given: Sequence[str]) -> None:
        self._needs = needs
        self._given: dict[str, Requirement] = {}
        self._supplied: set[str] = set()  # top-level modules that the user's lines stand for
        self._reasons: dict[str, list[str]] = {}  # by pinned distribution, what needs it
        self._certain: set[str] = set()  # the distributions that a model cannot do without
        self._reported: set[tuple[str, str]] = set()
        for line in given:
            self._give(line)

    def _give(self, line: str) -> None:
        named = _FOR_MODULE.fullmatch(str(line))
        try:
            requirement = Requirement(named[2] if named else str(line))
        except InvalidRequirement:
            requirement = None
        if requirement is None or not str(requirement).isprintable():
            raise InputError(
                f"a requirement looks like 'pandas==3.0.0' or 'cv2: opencv-python-headless', got {line!r}."
            )
        self._given[canonicalize_name(requirement.name)] = requirement
        self._supplied.add(canonicalize_name(named[1] if named else requirement.name))

    def lines(self) -> dict[str, str]:
        """Each line, and what needs it."""
        owners = installed.Owners()
        for need in sorted(self._needs.modules, key=lambda need: need.optional):
            top = need.module.partition(".")[0]
            if top == "workbench":
                self._report(need, "which a server lacks. For the kit, write: import triton_kit as kit")
            elif canonicalize_name(top) not in self._supplied:
                self._add(need, owners.of(need.module))
        self._add_dependencies()
        lines = {str(requirement): "you" for requirement in self._given.values()}
        for name, reasons in self._reasons.items():
            lines[self._pin(name)] = ", ".join(dict.fromkeys(reasons))
        return dict(sorted(lines.items()))

    def _report(self, need: Need, why: str) -> None:
        top = need.module.partition(".")[0]
        if (need.model, top) not in self._reported:
            self._reported.add((need.model, top))
            found = self._needs.warnings if need.optional else self._needs.problems
            found.append(f"{need.where} imports {top}, {why}")

    def _add(self, need: Need, names: list[str]) -> None:
        top = need.module.partition(".")[0]
        fix = f"say what pip should install with requirements=['{top}: NAME==VERSION'] (--require)."
        place = "" if names else installed.place_of(top)
        if place and not (need.optional and top.startswith("_")):
            self._report(need, f"which is {place} and no package that pip can install. Add it with files=, or {fix}")
        elif not names and not need.optional:
            self._report(need, f"but {need.module} is not installed here. Install it, or {fix}")
        if self._given.keys() & names:
            return
        for name in names:
            distribution = installed.find(name)
            obstacle = installed.obstacle(distribution) if distribution else "is not installed"
            if obstacle:
                self._report(need, f"whose package {name} {obstacle}. Add the module with files=, or {fix}")
                continue
            self._reasons.setdefault(name, []).append(need.model)
            if not need.optional:
                self._certain.add(name)

    def _add_dependencies(self) -> None:
        """Pin what the pinned packages require too, where the version here is one that pip would accept."""
        waiting: list[tuple[str, frozenset[str]]] = [(name, frozenset()) for name in self._reasons]
        imported = set(self._reasons)
        clashing = set()
        for parent, extras in waiting:  # it grows as it is read
            distribution = installed.find(parent)
            assert distribution is not None
            for requirement in installed.dependencies(distribution, extras):
                name = canonicalize_name(requirement.name)
                found = installed.find(name)
                if name in self._given or found is None or installed.obstacle(found):
                    continue
                if not requirement.specifier.contains(found.version, prereleases=True):
                    clashing.add(name)
                    clash = f"{parent} requires {name}{requirement.specifier}, but {found.version} is installed here"
                    if name in self._certain:
                        self._needs.problems.append(f"{clash}, which pip would refuse. Install versions that agree.")
                    else:
                        self._needs.warnings.append(f"{clash}, so pip will choose its version.")
                    continue
                if name not in imported:
                    self._reasons.setdefault(name, []).append(parent)
                if (name, frozenset(requirement.extras)) not in waiting:
                    waiting.append((name, frozenset(requirement.extras)))
        for name in clashing:
            self._reasons.pop(name, None)

    def _pin(self, name: str) -> str:
        distribution = installed.find(name)
        assert distribution is not None
        version = Version(distribution.version)
        pin = f"{name}=={version.public}"
        other = "To choose another, use requirements= (--require)."
        if version.local:
            self._needs.warnings.append(f"{name} is the build {version} here, and the image gets {pin}. {other}")
        elif name in self._certain and (version.is_devrelease or installed.from_conda(distribution)):
            kind = "a development version" if version.is_devrelease else "from conda"
            self._needs.warnings.append(f"{name} is {kind} here, so PyPI may lack {pin}. {other}")
        return pin
