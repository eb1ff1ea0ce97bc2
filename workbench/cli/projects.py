"""The commands that work on files: demo, init, serve, config and lint."""

import contextlib
import signal
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

import workbench as wb

from .._helpers.files import local_path
from .common import Json, Overwrite, numbers, show


def demo(
    out: Annotated[Path, typer.Option(help="The folder for the plots.")] = Path("workbench-demo"),
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Serve the examples, send digits and sentences, print accuracy and latencies, and write plots."""
    from ..examples import demo as job

    out = local_path(out)
    found = job.demo(out, overwrite)
    lines = [
        f"LeNet's accuracy: {found['accuracy']:.1%} on {found['digits']} digits.",
        *map(repr, found["runs"].values()),
    ]
    data = found | {"runs": {name: run.summary() for name, run in found["runs"].items()}}
    show(as_json, data, "\n\n".join([*lines, f"Wrote {len(found['plots'])} plots to {out}."]))


def init(folder: Path, as_json: Json = False) -> None:
    """Lay out the notebooks and their data in FOLDER. Nothing is overwritten."""
    from ..examples import starter

    folder = local_path(folder)
    written, kept = starter.init(folder)
    left = f", and left {len(kept)} that exist" if kept else ""
    show(
        as_json,
        {"written": written, "kept": kept},
        f"Wrote {len(written)} files{left}. Next: jupyter lab {folder / 'notebooks'}",
    )


def serve(
    repository: Annotated[Path | None, typer.Argument(help="Default: the examples.")] = None,
    http_port: Annotated[int | None, typer.Option(help="Default: a free port.")] = None,
    grpc_port: Annotated[int | None, typer.Option(help="Default: a free port.")] = None,
    executable: Annotated[str | None, typer.Option(help="An installed tritonserver to use.")] = None,
    as_json: Json = False,
) -> None:
    """Run a local Triton on REPOSITORY until interrupted."""
    folder = local_path(repository) if repository else wb.examples.repository()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with (
        wb.serve(folder, http_port=http_port, grpc_port=grpc_port, executable=executable) as server,
        contextlib.suppress(KeyboardInterrupt),
    ):
        data = {"http_url": server.http_url, "grpc_url": server.grpc_url, "models": server.models}
        show(as_json, data, f"{server}\nFor notebooks: export WORKBENCH_URL={server.http_url}\nCtrl-C stops it.")
        while server.running:
            time.sleep(0.5)
        raise wb.ModelError(f"the server stopped. The end of its log:\n{server.log[-1500:]}")


def config(
    model: Annotated[
        Path, typer.Argument(help="An ONNX, TorchScript or Paddle file, or Submarine's description.json.")
    ],
    name: str | None = None,
    max_batch_size: int | None = None,
    queue_delay_ms: float | None = None,
    instances: int | None = None,
    gpus: Annotated[str | None, typer.Option(help='GPU ids, as 0,1; or "all", or "none" for the CPU.')] = None,
    example: Annotated[list[Path] | None, typer.Option(help="A .npy batch of real rows for each input.")] = None,
    out: Annotated[Path | None, typer.Option(help="Write it here too.")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Print the config.pbtxt for MODEL."""
    given = {"name": name, "max_batch_size": max_batch_size, "queue_delay_ms": queue_delay_ms, "instances": instances}
    options: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    if gpus:
        options["gpus"] = gpus == "all" if gpus in ("all", "none") else numbers(gpus, "--gpus")
    if example:
        batches = [local_path(file) for file in example]
        options["example"] = tuple(rows[0] for rows in wb.read_inputs(batches, wb.Config()).values())
    described = model.name.lower().endswith("description.json")
    made = (wb.Config.from_description if described else wb.Config.from_model)(model, **options)
    if out:
        made.write(out, overwrite)
    show(as_json, made.to_dict(), str(made).rstrip())


def lint(
    paths: Annotated[list[Path], typer.Argument(help="Repositories, model folders or config files.")],
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    as_json: Json = False,
) -> None:
    """Find faults in configs, offline. The exit status is 1 if Triton would refuse one."""
    findings = [finding for path in paths for finding in wb.lint(path)]
    errors = sum(finding.severity == "error" for finding in findings)
    data = [vars(finding) | {"message": finding.message} for finding in findings]
    show(as_json, data, "\n".join([*map(repr, findings), f"{errors} error(s), {len(findings) - errors} warning(s)"]))
    raise typer.Exit(1 if errors or (strict and findings) else 0)
