"""The Python that Triton's stub embeds: a 3.11 or 3.12, since its numpy 1.x has no later builds, with `libpython`.

It is the notebook's own if that fits. Otherwise it is one that is installed, or one that uv or conda puts in the cache.
"""

from __future__ import annotations

import functools
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .._helpers import files
from ..errors import SetupError
from . import cache

ELSEWHERE = "point the workbench at a server: set WORKBENCH_URL, or call wb.connect(url). wb.local needs no server."
_VERSIONS = ("3.12", "3.11")
_DESCRIBE = """
import json, sys, sysconfig, venv
print(json.dumps([sys.executable, "%d.%d" % sys.version_info[:2], sys.base_prefix, sysconfig.get_config_var("LIBDIR")]))
"""


class StubPython(NamedTuple):
    executable: str
    version: str
    libraries: str  # the folder of its libpython

    @property
    def is_ours(self) -> bool:
        """Whether it is the Python of this process."""
        return self.executable == sys.executable

    def make_environment(self, folder: Path) -> None:
        """An empty virtual environment."""
        if self.is_ours:
            venv.create(folder, symlinks=True)
            return
        reason = _failure([self.executable, "-I", "-m", "venv", "--without-pip", str(folder)])
        if reason:
            find.cache_clear()
            raise SetupError(f"{self.executable} could not make the local Triton's environment ({reason}). Try again.")


@functools.cache
def find() -> StubPython:
    version = "{}.{}".format(*sys.version_info)
    ours = _if_fit(sys.executable, version, sys.base_prefix, sysconfig.get_config_var("LIBDIR"))
    return ours or _fetched() or _first_fit(_installed()) or _fetch()


def _if_fit(executable: str, version: str, prefix: str, libdir: str | None) -> StubPython | None:
    if version in _VERSIONS:
        for folder in (Path(prefix, "lib"), Path(libdir or prefix)):
            if (folder / f"libpython{version}.so.1.0").exists():
                return StubPython(executable, version, str(folder))
    return None


def _first_fit(programs: Iterator[Path]) -> StubPython | None:
    for program in programs:
        try:
            done = subprocess.run(
                [program, "-I", "-c", _DESCRIBE], stdin=subprocess.DEVNULL, capture_output=True, timeout=60
            )
            found = _if_fit(*json.loads(done.stdout))
        except (OSError, ValueError, subprocess.SubprocessError):  # such as pyenv's shim for a version not in use
            continue
        if found:
            return found
    return None


def _installed() -> Iterator[Path]:
    """Programs that may be such a Python: on PATH, and where pyenv, uv and conda keep theirs."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111  (Path.home raises for a user who has none)
    data = Path(os.environ.get("XDG_DATA_HOME") or home / ".local/share")
    collections = [
        Path(os.environ.get("PYENV_ROOT") or home / ".pyenv", "versions"),
        Path(os.environ.get("UV_PYTHON_INSTALL_DIR") or data / "uv/python"),
    ]
    folders = [Path(folder) for folder in os.get_exec_path() if Path(folder).is_absolute()]
    for collection in collections:
        folders += sorted(collection.glob("*/bin"))
    if os.environ.get("CONDA_EXE"):
        folders.append(Path(os.environ["CONDA_EXE"]).parent)
    for version in _VERSIONS:
        for folder in folders:
            if os.access(folder / f"python{version}", os.X_OK):
                yield folder / f"python{version}"


def _folder() -> Path:
    return files.cache_dir() / "stub-python"


def _fetched() -> StubPython | None:
    return _in_folder() if (_folder() / "complete").exists() else None


def _in_folder() -> StubPython | None:
    return _first_fit(_folder().glob(f"*/bin/python{_VERSIONS[0]}"))


def _installers() -> Iterator[list[str]]:
    """Commands that put a Python into a folder inside `_folder()`, and change nothing else."""
    version = _VERSIONS[0]
    uv = shutil.which("uv") or shutil.which("uv", path=sysconfig.get_path("scripts"))
    if uv:
        yield [uv, "python", "install", "--no-bin", "--install-dir", str(_folder()), version]
    names = ("micromamba", "mamba", "conda", os.environ.get("MAMBA_EXE", ""), os.environ.get("CONDA_EXE", ""))
    conda = next(filter(None, map(shutil.which, names)), None)
    if conda:
        place = ["--prefix", str(_folder() / "conda"), "--override-channels", "--channel", "conda-forge"]
        yield [conda, "create", "--yes", "--quiet", *place, f"python={version}"]


def _fetch() -> StubPython:
    """One kernel installs while the others wait."""
    failures = ""
    with cache.writing(_folder(), "install a Python for the local Triton"):
        found = _fetched()
        if found:
            return found
        for command in _installers():
            tool = Path(command[0]).name
            print(f"Installing Python {_VERSIONS[0]} for the local Triton with {tool}, once...", file=sys.stderr)
            shutil.rmtree(_folder(), ignore_errors=True)
            reason = _failure(command)
            found = None if reason else _in_folder()
            if found:
                (_folder() / "complete").touch()
                return found
            failures += f" {tool} could not install one ({reason or 'it has no libpython'})."
    raise SetupError(
        "the local Triton needs a Python 3.11 or 3.12 with a shared libpython for its own use, and found none."
        f"{failures} Put one on PATH (apt install python3.12 libpython3.12), install uv (pip install uv), "
        f"or {ELSEWHERE}"
    )


def _failure(command: list[str]) -> str:
    """Run a command. Returns why it failed, or nothing."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=1500
        )
    except (OSError, subprocess.SubprocessError) as error:
        return str(error)
    if done.returncode == 0:
        return ""
    return done.stderr.strip().rpartition("\n")[2].strip() or f"status {done.returncode}"
