"""NVIDIA's `tritonserver` and the numpy 1.x that its Python stub needs, installed apart from the notebook."""

from __future__ import annotations

import contextlib
import csv
import importlib.util
import os
import platform
import re
import shlex
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

from .._helpers import files
from ..engines.frameworks import BACKENDS
from ..errors import SetupError
from . import cache, installed, stub_python
from .stub_python import ELSEWHERE

PACKAGES = ("nvidia-pytriton==0.7.0", "numpy==1.26.4")
_ROOT = "pytriton/tritonserver"
_SERVER = f"{_ROOT}/bin/tritonserver"
_STUB = f"{_ROOT}/backends/python/triton_python_backend_stub"


def check_platform() -> None:
    """Raise a SetupError if `serve` can start no Triton here. This runs and installs nothing."""
    if not os.environ.get(installed.VARIABLE) or sys.platform == "win32":
        _check_own_platform()


def _check_own_platform() -> None:
    if sys.platform != "linux":
        way = "Run the workbench inside WSL2" if sys.platform == "win32" else "Run Triton on a Linux machine"
        raise SetupError(f"the local Triton runs only on Linux. {way}, or {ELSEWHERE}")
    libc, version = platform.libc_ver()
    if libc != "glibc" or tuple(map(int, version.split(".")[:2])) < (2, 35):
        raise SetupError(
            f"the local Triton needs glibc 2.35 (Ubuntu 22.04, Debian 12) or newer. Upgrade, or {ELSEWHERE}"
        )


def folder() -> Path:
    return files.cache_dir() / f"triton-2.51-python{stub_python.find().version}"


def _stub_source(target: Path) -> Path:
    return target / _ROOT / "python_backend_stubs" / stub_python.find().version / "triton_python_backend_stub"


def install() -> Path:
    """The runtime's folder, installed or mended if need be. One kernel does that while the others wait."""
    _check_own_platform()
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
    if _size(target / _STUB) != _size(_stub_source(target)):
        return f"{_STUB} is missing or damaged"
    for program in (_STUB, _SERVER):
        if not os.access(target / program, os.X_OK):
            return f"{program} may not be run"
    return None


def _place_programs(target: Path) -> None:
    with files.atomic(target / _STUB, overwrite=True) as scratch:
        shutil.copyfile(_stub_source(target), scratch)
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
        stub = stub_python.find()
        command = [python, "-m", "pip"]
        if not stub.is_ours:
            command += ["--python", stub.executable]
        command += ["install", "-q", "--no-deps", "--no-user", "--only-binary=:all:", "--retries=2"]
        done = subprocess.run(
            [*command, "--target", stage / "site", *PACKAGES], capture_output=True, text=True, timeout=1500
        )
        if done.returncode:
            reason = done.stderr.strip().rpartition("\n")[2]
            raise SetupError(
                f"the local Triton did not download ({reason}). {damage}Offline? On a connected Linux machine "
                f"with Python {stub.version}, run: pip download --no-deps {' '.join(PACKAGES)} -d wheels. "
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


def libraries() -> list[str]:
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
    stub = stub_python.find()

    # The stub looks for imports in the standard library, numpy 1.x, a model's folders, and the notebook's packages.
    stub.make_environment(home / "python")
    packages = home / f"python/lib/python{stub.version}/site-packages"
    prepare = f"workbench_startup.prepare({str(home)!a}, {libraries()!a}, {str(Path.cwd())!a}, {stub.is_ours})"
    (packages / "workbench.pth").write_text(f"{runtime}\nimport workbench_startup; {prepare}\n")
    shutil.copyfile(Path(__file__).with_name("startup.py"), packages / "workbench_startup.py")
    (packages / "workbench").symlink_to(Path(__file__).parents[1])  # without what lies beside it
    _write_worker_script(home)

    for name in ("stubs", "workers", "backends"):
        (home / name).mkdir()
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
        "PATH": os.pathsep.join([str(home / "python/bin"), os.environ.get("PATH", ""), os.defpath]),  # it needs bash
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [stub.libraries, os.environ.get("LD_LIBRARY_PATH")])),
        "PYTHONUTF8": "1",
    }


def _write_worker_script(home: Path) -> None:
    """`worker.sh` runs this process's Python, without the search paths that `lay_out` sets for the stub."""
    ours = home / "ours"
    ours.mkdir()
    (ours / "workbench").symlink_to(Path(__file__).parents[1])
    given = [Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    variables = {
        "PATH": os.environ.get("PATH", os.defpath),
        "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
        "PYTHONPATH": os.pathsep.join(str(entry) for entry in [ours, *given] if entry != Path.cwd()),
    }
    lines = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    lines.append(f'exec {shlex.quote(sys.executable)} "$@"')
    (home / "worker.sh").write_bytes(os.fsencode("\n".join(lines)))


def has_crashed(home: Path, model: str, is_installed: bool) -> bool:
    """Whether a process of a model has died under the server in `home`.

    Each process has a record with its stub's command line. The server leaves a dead stub a zombie, and a stub removes
    its worker's record before it ends that worker. An installed server may clear a zombie away, so its stubs remove
    their own records as they end.
    """
    states = (b"Z", None) if is_installed else (b"Z",)
    dead = [record for record in home.glob("stubs/*") if _state(record.name) in states]
    dead += [record for record in home.glob("workers/*") if _state(record.name) in (b"Z", None)]
    for record in dead:
        with contextlib.suppress(FileNotFoundError):
            if _runs_model(os.fsdecode(record.read_bytes()).split("\0"), home, model):
                return True
    return False


def _state(pid: str) -> bytes | None:
    try:
        return Path("/proc", pid, "stat").read_bytes().rpartition(b") ")[2][:1]
    except OSError:
        return None


def _runs_model(arguments: list[str], home: Path, model: str) -> bool:
    """Whether a stub's command line is that of `model`. An uploaded one is known only by its instance's name."""
    file = Path(arguments[1])
    instance = arguments[8]
    if file.is_relative_to(home / "models"):
        return file.is_relative_to(home / "models" / model)
    return bool(re.fullmatch(rf"{re.escape(model)}(_\d+){{1,2}}", instance))
