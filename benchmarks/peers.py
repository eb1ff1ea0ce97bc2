"""The peers that are not dependencies, installed into the cache on first use."""

import csv
import functools
import json
import math
import os
import shlex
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


def _model_analyzer() -> Path:
    """It needs an older tritonclient and protobuf than it asks for, so it has an environment of its own."""
    home = _HOME / "model_analyzer"
    program = home / "bin" / "model-analyzer"
    if not program.exists():
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
        install = [sys.executable, "-m", "pip", "--python", home / "bin" / "python", "install", "-q"]
        subprocess.run([*install, "triton-model-analyzer==1.58.0"], check=True)
        subprocess.run([*install, "tritonclient==2.60.0", "protobuf<7"], check=True)
    return program


def model_analyzer(server: Any, model: str, p99_ms: int) -> tuple[str, int, float]:
    """Its quick search on a running server: the best config as pbtxt, its concurrency, and the seconds taken."""
    with scratch() as folder:
        launcher = folder / "perf_analyzer"
        launcher.write_text(f'#!/bin/sh\nexec {shlex.join(_perf_analyzer())} "$@"\n')
        launcher.chmod(0o755)
        settings = {
            "model_repository": str(server.repository),
            "profile_models": {model: {"cpu_only": True}},
            "run_config_search_mode": "quick",
            "constraints": {"perf_latency_p99": {"max": p99_ms}},
            "triton_launch_mode": "remote",
            "triton_http_endpoint": server.http_url.partition("://")[2],
            "triton_grpc_endpoint": server.grpc_url.partition("://")[2],
            "triton_metrics_url": server.metrics_url,
            "perf_analyzer_path": str(launcher),
            "dcgm_disable": True,
            "skip_detailed_reports": True,
        }
        (folder / "profile.yaml").write_text(json.dumps(settings))
        command = [_model_analyzer(), "profile", "-f", "profile.yaml"]
        started = time.perf_counter()
        seconds = math.nan
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
            assert run.stdout
            for line in run.stdout:
                if "Profile complete" in line:  # its reports, which hold the results, do not count
                    seconds = time.perf_counter() - started
        rows = csv.DictReader((folder / "results" / "metrics-model-inference.csv").read_text().splitlines())
        within = [row for row in rows if row["Satisfies Constraints"] == "Yes"]
        best = max(within, key=lambda row: float(row["Throughput (infer/sec)"]))
        config = folder / "output_model_repository" / best["Model Config Path"] / "config.pbtxt"
        return config.read_text(), int(best["Concurrency"]), seconds
