"""NVIDIA's `tritonserver` and the numpy 1.x that its Python stub needs, installed apart from the notebook."""

from __future__ import annotations

import csv
import importlib.util
import os
import platform
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from .._helpers import files
from ..engines.frameworks import BACKENDS
from ..errors import SetupError
from . import cache

PACKAGES = ("nvidia-pytriton==0.7.0", "numpy==1.26.4")
_PYTHON = "{}.{}".format(*sys.version_info)
_ROOT = "pytriton/tritonserver"
_SERVER = f"{_ROOT}/bin/tritonserver"
_STUB = f"{_ROOT}/backends/python/triton_python_backend_stub"
_STUB_SOURCE = f"{_ROOT}/python_backend_stubs/{_PYTHON}/triton_python_backend_stub"
_ELSEWHERE = "point the workbench at a server: set WORKBENCH_URL, or call wb.connect(url). wb.local needs no server."


def check_platform() -> None:
    if sys.platform != "linux":
        way = "Run the workbench inside WSL2" if sys.platform == "win32" else "Run Triton on a Linux machine"
        raise SetupError(f"the local Triton runs only on Linux. {way}, or {_ELSEWHERE}")
    if sys.version_info >= (3, 13):
        raise SetupError(
            "the local Triton needs numpy 1.x, which stops at Python 3.12. "
            f"Use Python 3.11 or 3.12 (make lab builds 3.12 through conda), or {_ELSEWHERE}"
        )
    libc, version = platform.libc_ver()
    if libc != "glibc" or tuple(map(int, version.split(".")[:2])) < (2, 35):
        raise SetupError(
            f"the local Triton needs glibc 2.35 (Ubuntu 22.04, Debian 12) or newer. Upgrade, or {_ELSEWHERE}"
        )


def _libpython() -> Path:
    name = f"libpython{_PYTHON}.so.1.0"
    for folder in (Path(sys.base_prefix, "lib"), Path(sysconfig.get_config_var("LIBDIR") or "")):
        if (folder / name).exists():
            return folder
    raise SetupError(
        f"the local Triton needs {name}, which this Python lacks. Install it (apt install libpython{_PYTHON}), "
        f"use conda's Python, or {_ELSEWHERE}"
    )


def folder() -> Path:
    return files.cache_dir() / f"triton-2.51-python{_PYTHON}"


def install() -> Path:
    """The runtime's folder, installed or mended if need be. One kernel does that while the others wait."""
    check_platform()
    target = folder()
    if _fault(target):
        with cache.writing(target, "install the local Triton"):
            _mend(target)
    return target


def _mend(target: Path) -> None:
    if _lost_file(target):
        _download(target)
    if _fault(target):
        _place_programs(target)
    fault = _fault(target)
    if fault:
        raise SetupError(
            f"the local Triton in {target} cannot be used: {fault}. "
            "Set WORKBENCH_CACHE to a folder in which programs may run."
        )


def _size(file: str | Path) -> int | None:
    try:
        return os.stat(file).st_size  # noqa: PTH116  (pathlib is slow for a thousand files)
    except OSError:
        return None


def _lost_file(target: Path) -> str | None:
    """A file that pip installed and that is gone or cut short, if there is one."""
    for package in PACKAGES:
        record = f"{package.replace('-', '_').replace('==', '-')}.dist-info/RECORD"
        if not _size(target / record):
            return record
        for row in csv.reader((target / record).read_text("utf-8", "replace").splitlines()):
            if len(row) != 3:
                return record
            name, _, size = row
            # Compiled files have no size on record, and the packages' scripts are not used.
            if size and not name.startswith("..") and str(_size(f"{target}/{name}")) != size:
                return name
    return None


def _fault(target: Path) -> str | None:
    """What keeps the runtime from working, if anything does."""
    lost = _lost_file(target)
    if lost:
        return f"{lost} is missing or damaged"
    if _size(target / _STUB) != _size(target / _STUB_SOURCE):
        return f"{_STUB} is missing or damaged"
    for program in (_STUB, _SERVER):
        if not os.access(target / program, os.X_OK):
            return f"{program} may not be run"
    return None


def _place_programs(target: Path) -> None:
    with files.atomic(target / _STUB, overwrite=True) as scratch:
        shutil.copyfile(target / _STUB_SOURCE, scratch)
    for program in (_STUB, _SERVER):
        (target / program).chmod(0o755)


def _download(target: Path) -> None:
    """Install beside `target`, and put the result in its place once it is whole."""
    for stale in target.parent.glob(f"{target.name}.partial-*"):
        shutil.rmtree(stale, ignore_errors=True)
    stage = target.with_name(f"{target.name}.partial-{os.getpid()}")
    damage = f"The local Triton in {target} has lost {_lost_file(target)}. " if target.exists() else ""
    print(f"{damage}Installing the local Triton, once (a 75 MB download)...", file=sys.stderr)
    try:
        python = sys.executable
        if importlib.util.find_spec("pip") is None:  # uv's environments have none
            venv.create(stage / "pip", with_pip=True, symlinks=True)
            python = str(stage / "pip/bin/python")
        command = [python, "-m", "pip", "install", "-q", "--no-deps", "--no-user", "--only-binary=:all:", "--retries=2"]
        done = subprocess.run(
            [*command, "--target", stage / "site", *PACKAGES], capture_output=True, text=True, timeout=1500
        )
        if done.returncode:
            reason = done.stderr.strip().rpartition("\n")[2]
            raise SetupError(
                f"the local Triton did not download ({reason}). {damage}Offline? On a connected "
                f"Linux machine with Python {_PYTHON}, run: pip download --no-deps {' '.join(PACKAGES)} -d wheels. "
                "Copy that folder here, and set PIP_NO_INDEX=1 and PIP_FIND_LINKS to it."
            )
        _place_programs(stage / "site")
        if os.path.lexists(target):
            target.rename(stage / "damaged")
        (stage / "site").rename(target)
    except subprocess.SubprocessError as error:
        raise SetupError(f"the local Triton did not install: {error}") from None
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _libraries() -> list[str]:
    """The folders of this process's installed packages and of its PYTHONPATH, in the order of `sys.path`."""
    folders = [*site.getsitepackages(), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    if site.ENABLE_USER_SITE:
        folders.append(site.getusersitepackages())
    return [str(Path(entry).absolute()) for entry in sys.path if entry and entry in folders]


def lay_out(home: Path) -> tuple[list[str], dict[str, str]]:
    """Make one server's Python environment and backends under `home`. Returns its command and its variables."""
    runtime = home / "runtime"
    runtime.symlink_to(install())  # a plain path, wherever the cache is
    root = runtime / _ROOT

    # A model's imports are looked for in the standard library, numpy 1.x, its own folders, and the notebook's packages.
    venv.create(home / "python", symlinks=True)
    packages = home / f"python/lib/python{_PYTHON}/site-packages"
    prepare = f"workbench_startup.prepare({str(home)!a}, {_libraries()!a}, {str(Path.cwd())!a})"
    (packages / "workbench.pth").write_text(f"{runtime}\nimport workbench_startup; {prepare}\n")
    shutil.copyfile(Path(__file__).with_name("startup.py"), packages / "workbench_startup.py")
    (packages / "workbench").symlink_to(Path(__file__).parents[1])  # for the backends, without what lies beside it

    (home / "stubs").mkdir()
    (home / "backends").mkdir()
    (home / "backends/python").symlink_to(root / "backends/python")
    for name in BACKENDS:
        (home / "backends" / name).mkdir()
        (home / "backends" / name / "model.py").write_text(
            f"from {__package__}.backend import RuntimeModel\n\n\n"
            f"class TritonPythonModel(RuntimeModel):\n    backend = {name!r}\n"
        )
    command = [
        str(runtime / _SERVER),
        f"--backend-directory={home / 'backends'}",
        f"--cache-directory={root / 'caches'}",
    ]
    return command, {
        "PATH": os.pathsep.join([str(home / "python/bin"), os.environ.get("PATH", "")]),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(_libpython()), os.environ.get("LD_LIBRARY_PATH")])),
        "PYTHONUTF8": "1",
    }


def has_dead_stub(home: Path, model: str) -> bool:
    """Whether a process of a model has died under the server in `home`, which leaves it a zombie."""
    for record in (home / "stubs").glob("*"):
        try:
            state = Path("/proc", record.name, "stat").read_bytes().rpartition(b") ")[2][:1]
            arguments = os.fsdecode(record.read_bytes()).split("\0")
        except OSError:  # it ended in the ordinary way
            continue
        if state == b"Z" and _runs_model(arguments, home, model):
            return True
    return False


def _runs_model(arguments: list[str], home: Path, model: str) -> bool:
    """Whether a stub's command line is that of `model`. An uploaded one is known only by its instance's name."""
    file = Path(arguments[1])
    instance = arguments[8]
    if file.is_relative_to(home / "models"):
        return file.is_relative_to(home / "models" / model)
    return bool(re.fullmatch(rf"{re.escape(model)}(_\d+){{1,2}}", instance))
