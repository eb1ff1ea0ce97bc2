"""A `tritonserver` that is installed on this machine, such as the one in NVIDIA's container."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from .._helpers.files import StrPath, local_path
from ..errors import SetupError

VARIABLE = "WORKBENCH_TRITON"

# Newer servers are stricter by default than the workbench's own, and older ones refuse these options.
_SETTINGS = {
    "--allow-client-shm": "true",
    "--http-max-input-size": str(2**31 - 1),
}
# Triton looks for these under /opt/tritonserver, wherever it is installed.
_FOLDERS = {
    "--backend-directory": "backends",
    "--cache-directory": "caches",
    "--repoagent-directory": "repoagents",
}


class Installed:
    """A program that has shown itself to be a Triton, and the options that it knows."""

    def __init__(self, executable: StrPath, source: str) -> None:
        """`source` is where the user named it."""
        fix = f"Give the program's path, such as /opt/tritonserver/bin/tritonserver, or leave {source} out."
        expanded = str(local_path(executable))
        # A path drops "./", without which the name would be looked up on PATH.
        found = shutil.which(Path(expanded).absolute() if os.sep in os.fspath(executable) else expanded)
        if not found:
            raise SetupError(f"there is no program {expanded!r}, which {source} names. {fix}")
        self.program = Path(found).absolute()
        usage = _usage(self.program)
        self.options = set(re.findall(r"--[\w-]+", usage))
        if "--model-repository" not in self.options:
            raise SetupError(
                f"{self.program}, which {source} names, is not a working tritonserver: "
                f"--help gave {usage.strip()[:300]!r}. {fix}"
            )

    def command(self) -> list[str]:
        settings = dict(_SETTINGS)
        for option, name in _FOLDERS.items():
            folder = self.program.resolve().parent.parent / name
            if folder.is_dir():
                settings[option] = str(folder)
        known = [f"{option}={value}" for option, value in settings.items() if option in self.options]
        return [str(self.program), *known]

    def backends(self, arguments: Sequence[str]) -> list[str] | None:
        """The names of its backends when it is given `arguments`, or None if their folder is not known."""
        folders = re.findall(r"\0--backend-directory[=\0]([^\0]+)", "\0".join([*self.command(), *arguments]))
        if not folders:
            return None
        return sorted(backend.name for backend in Path(folders[-1]).glob("*/"))


def find(executable: StrPath | None) -> Installed | None:
    """The server that the user has named, or None for the workbench's own."""
    if executable:
        return Installed(executable, "executable=")
    named = os.environ.get(VARIABLE)
    return Installed(named, VARIABLE) if named else None


def _usage(program: Path) -> str:
    """What a program prints for --help, or why it does not run."""
    try:
        done = subprocess.run(
            [program, "--help"], stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=60
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return done.stdout + done.stderr


def _without_working_folder(folders: list[str]) -> list[str]:
    """A model that imported from there would work on no other machine."""
    return [str(Path(folder).absolute()) for folder in folders if Path(folder).resolve() != Path.cwd()]


def lay_out(home: Path, libraries: list[str]) -> dict[str, str]:
    """Offer the packages in `libraries` to the Python models of the server in `home`. Returns its variables."""
    libraries = _without_working_folder(libraries)
    inherited = _without_working_folder(os.environ.get("PYTHONPATH", "").split(os.pathsep))
    (home / "stubs").mkdir()
    site = home / "site"
    site.mkdir()
    shutil.copyfile(Path(__file__).with_name("startup.py"), site / "workbench_startup.py")
    prepare = f"workbench_startup.prepare_installed({str(home)!a}, {libraries!a}, {sysconfig.get_python_version()!a})"
    (site / "sitecustomize.py").write_text(f"import workbench_startup\n{prepare}\n")
    return {
        "PYTHONPATH": os.pathsep.join([str(site), *inherited]),
        "PYTHONUTF8": "1",
        "PYTHONUNBUFFERED": "1",
    }
