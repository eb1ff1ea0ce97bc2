"""The commands that take a repository to another server: package and push."""

import dataclasses
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

import workbench as wb

from .common import Json, Overwrite, show


def package(
    repository: Annotated[str | None, typer.Argument(help="Default: the examples.")] = None,
    out: Annotated[str, typer.Option(metavar="PATH", help="The folder to write.")] = "deploy",
    gpus: Annotated[
        bool | None, typer.Option("--gpus/--no-gpus", help="Give it the host's GPUs. Default: if a model needs one.")
    ] = None,
    triton_version: Annotated[str | None, typer.Option(help="The release of NVIDIA's image, such as 26.06.")] = None,
    require: Annotated[list[str] | None, typer.Option(help="A line for pip, in place of that package's pin.")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write REPOSITORY with a Dockerfile, a compose file and pinned requirements."""
    repo = wb.Repository(wb.examples.repository() if repository is None else Path(repository))
    release: dict[str, Any] = {"triton_version": triton_version} if triton_version else {}
    with warnings.catch_warnings(action="ignore", category=wb.WorkbenchWarning):  # the result shows them
        made = repo.package(out, gpus=gpus, requirements=require or (), overwrite=overwrite, **release)
    show(as_json, dataclasses.asdict(made), made)


def push(
    repository: Path,
    url: Annotated[str, typer.Argument(help="s3://BUCKET/FOLDER, another URL that fsspec knows, or a folder.")],
    endpoint_url: Annotated[str | None, typer.Option(help="An S3 store other than Amazon's.")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Copy REPOSITORY to where a server polls it. S3's keys are read from AWS's usual variables and files."""
    storage: dict[str, Any] = {"endpoint_url": endpoint_url} if endpoint_url else {}
    with warnings.catch_warnings(action="ignore", category=wb.WorkbenchWarning):  # the result shows them
        pushed = wb.Repository(repository).push(url, overwrite=overwrite, **storage)
    show(as_json, dataclasses.asdict(pushed), pushed)
