"""The peers that are not dependencies, installed into the cache on first use."""

import csv
import functools
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from workbench._helpers.files import cache_dir

from .common import scratch

_HOME = cache_dir() / "peers"


def _pip(target: Path, *arguments: str) -> None:
    if not target.exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", target, *arguments], check=True
        )


def tritony() -> Any:
    _pip(_HOME / "tritony", "tritony==0.0.23", "more-itertools", "reretry")
    sys.path.append(str(_HOME / "tritony"))
    import tritony

    return tritony


@functools.cache
def _perf_analyzer() -> list[str]:
    """The real one needs glibc 2.38, so it runs through the loader of conda-forge's sysroot. This needs micromamba."""
    wheel, libraries = _HOME / "perf_analyzer", _HOME / "glibc"
    _pip(wheel, "perf-analyzer==2.60.0", "--platform=manylinux_2_38_x86_64", "--only-binary=:all:")
    if not libraries.exists():
        packages = ["sysroot_linux-64>=2.39", "libstdcxx", "zlib", "openssl"]
        subprocess.run(["micromamba", "create", "-qy", "-p", libraries, "-c", "conda-forge", *packages], check=True)
    loader = next(libraries.glob("x86_64*/sysroot/lib64/ld-linux-x86-64.so.2"))
    program = max(
        (path for path in wheel.rglob("perf_analyzer") if path.is_file()), key=lambda path: path.stat().st_size
    )
    return [str(loader), "--library-path", os.pathsep.join([str(loader.parent), str(libraries / "lib")]), str(program)]


def perf_analyzer(url: str, model: str, concurrency: int, *flags: str) -> tuple[float, float, float]:
    """Its throughput, its p50 in milliseconds, and the seconds that it took."""
    protocol, _, address = url.partition("://")
    command = [
        *_perf_analyzer(),
        "-m",
        model,
        "-u",
        address,
        "-i",
        protocol,
        f"--concurrency-range={concurrency}",
        *flags,
    ]
    with scratch() as folder:
        started = time.perf_counter()
        subprocess.run([*command, "-f", folder / "out.csv"], check=True, capture_output=True)
        seconds = time.perf_counter() - started
        (row,) = csv.DictReader((folder / "out.csv").read_text().splitlines())
    return float(row["Inferences/Second"]), float(row["p50 latency"]) / 1000, seconds
