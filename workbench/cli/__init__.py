"""The `workbench` command: a thin layer over the package's calls."""

import os
import sys
import warnings

import typer

from ..errors import WorkbenchError
from . import handover, inference, projects, sizing

app = typer.Typer(
    help="A workbench for NVIDIA Triton Inference Server.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, and so tokens
    rich_markup_mode=None,
)
for command in (
    projects.demo,
    projects.init,
    projects.serve,
    inference.status,
    inference.infer,
    inference.bench,
    sizing.capacity,
    projects.config,
    projects.lint,
    handover.package,
    handover.push,
):
    app.command()(command)


def main() -> None:
    os.environ["MPLBACKEND"] = "agg"
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name="workbench")
    except WorkbenchError as error:
        sys.exit(f"error: {error}")
