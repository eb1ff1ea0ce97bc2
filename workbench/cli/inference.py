"""The commands that talk to a model: status, infer and bench."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import workbench as wb

from .. import files
from .common import Json, Overwrite, numbers, show

Url = Annotated[
    str | None, typer.Option(help="The server. Default: WORKBENCH_URL; a token is read from WORKBENCH_TOKEN.")
]
Name = Annotated[str, typer.Argument(help="A served model's name, a mindspore:// URL, or a model file to run here.")]
Inputs = Annotated[list[str] | None, typer.Argument(help="Input files in order, or as NAME=FILE.")]
Timeout = Annotated[float, typer.Option(help="Seconds for each request.")]
ConfigFile = Annotated[Path | None, typer.Option("--config", help="A config.pbtxt for a MindSpore or local model.")]


def _connect(url: str | None, timeout: float, **options: Any) -> Any:
    if not (url := url or os.environ.get("WORKBENCH_URL")):
        raise wb.InputError("name a server with --url or WORKBENCH_URL. `workbench serve` starts one.")
    return wb.connect(url, timeout=timeout, **wb.examples.credentials(url), **options)


@contextlib.contextmanager
def _model(
    name: str, url: str | None, version: int | None, timeout: float, config: Path | None, workers: int | None
) -> Iterator[Any]:
    options: dict[str, Any] = {"config": wb.Config.read(config)} if config else {}
    path = Path(name)
    if "://" not in name and not url and (path.is_file() or len(path.parts) > 1):
        with wb.local(path, workers, version=version, timeout=timeout, **options) as model:
            yield model
    else:
        with _connect(name if "://" in name else url, timeout, **options) as client:
            yield client.model(None if "://" in name or client.url.startswith("mindspore") else name, version)


def _read(inputs: list[str], model: Any, **options: Any) -> Any:
    named = all("=" in entry and not Path(entry).exists() for entry in inputs)
    data = wb.read_inputs(dict(entry.split("=", 1) for entry in inputs) if named else inputs, model, **options)
    if data.note:
        print(data.note, file=sys.stderr)
    return data


def status(
    server: Annotated[str | None, typer.Argument(metavar="[URL]")] = None,
    url: Url = None,
    timeout: Timeout = 10,
    as_json: Json = False,
) -> None:
    """Show a server and its models. The exit status is 1 if it is not ready."""
    with _connect(server or url, timeout) as client:
        data = {"url": client.url, "server": client.metadata(), "live": client.live(), "ready": client.ready()}
        show(
            as_json,
            data | {"models": client.index()},
            f"{client}\nThe server is {'' if data['ready'] else 'NOT '}ready.",
        )
    raise typer.Exit(0 if data["ready"] else 1)


def infer(
    model: Name,
    inputs: Inputs = None,
    url: Url = None,
    text: Annotated[list[str] | None, typer.Option(help="A row of text, in place of files.")] = None,
    values: Annotated[list[str] | None, typer.Option(help="One input as a JSON list, in place of files.")] = None,
    format: Annotated[str | None, typer.Option(help="The files' format, if their ending does not tell.")] = None,
    invert: Annotated[bool, typer.Option("--invert", help="Images: swap dark and light.")] = False,
    background: Annotated[str | None, typer.Option(help="Images: the colour behind transparent pixels.")] = None,
    version: int | None = None,
    config: ConfigFile = None,
    out: Annotated[Path | None, typer.Option(help="Save the outputs: as .npz, or else as raw bytes.")] = None,
    preview: Annotated[int, typer.Option(help="How many values of each output to print.")] = 10,
    overwrite: Overwrite = False,
    timeout: Timeout = 60,
    as_json: Json = False,
) -> None:
    """Send files, text or values to MODEL, and show its outputs."""
    if sum(map(bool, (inputs, text, values))) != 1:
        raise wb.InputError("give input files, or --text, or --values.")
    if out:
        files.refuse_existing(out, overwrite)
    with _model(model, url, version, timeout, config, 1) as target:
        if values:
            try:
                parsed = [json.loads(value) for value in values]
            except ValueError as error:
                raise wb.InputError(f"--values takes JSON, such as '[1, 2]': {error}.") from None
            result = target.infer(*parsed)
        elif text:
            result = target.map(text)
        else:
            pictures = {key: value for key, value in (("invert", invert), ("background", background)) if value}
            data = _read(inputs or [], target, format=format, **pictures)
            result = target.infer(data) if {len(rows) for rows in data.values()} == {1} else target.map(data)
    if out:
        result.save(out, overwrite)
    outputs = {name: {"shape": array.shape, "data": array} for name, array in result.items()}
    show(as_json, {"model": result.model, "latency_ms": result.latency_ms, "outputs": outputs}, result.preview(preview))


def bench(
    model: Name,
    inputs: Inputs = None,
    url: Url = None,
    concurrency: Annotated[str | None, typer.Option(help="Requests in flight; 1,2,4 sweeps.")] = None,
    rate: Annotated[str | None, typer.Option(help="Requests a second; 100,200 sweeps.")] = None,
    batch_size: Annotated[str, typer.Option(help="Rows in a request; 1,8 sweeps.")] = "1",
    poisson: Annotated[bool, typer.Option("--poisson", help="Random arrivals at --rate.")] = False,
    duration: Annotated[float | None, typer.Option(help="Seconds. Default: until steady.")] = None,
    requests: int | None = None,
    shape: Annotated[list[str] | None, typer.Option(help="For made-up input: NAME:3,224,224.")] = None,
    version: int | None = None,
    config: ConfigFile = None,
    p99_ms: Annotated[float | None, typer.Option(help="Fail if the p99 is above this.")] = None,
    baseline: Annotated[Path | None, typer.Option(help="Fail if slower than this saved run.")] = None,
    metric: Annotated[str, typer.Option(help="What --baseline compares.")] = "p50",
    tolerance: Annotated[float, typer.Option(help="The change that --baseline lets pass.")] = 0.05,
    save: Annotated[Path | None, typer.Option(help="Write the run as Parquet, or a sweep as CSV.")] = None,
    report: Annotated[Path | None, typer.Option(help="Write a self-contained HTML report.")] = None,
    overwrite: Overwrite = False,
    timeout: Timeout = 60,
    as_json: Json = False,
) -> None:
    """Load MODEL and report its latency. The exit status is 1 if a request or a gate fails."""
    given = {"concurrency": concurrency, "rate": rate, "batch_size": batch_size}
    levels = {key: numbers(value, f"--{key}") for key, value in given.items() if value}
    options: dict[str, Any] = {key: found if len(found) > 1 else found[0] for key, found in levels.items()}
    sweeps = any(len(found) > 1 for found in levels.values())
    if sweeps and baseline:
        raise wb.InputError("--baseline compares one run, not a sweep.")
    for path in filter(None, (save, report)):
        files.refuse_existing(path, overwrite)
    earlier = baseline and wb.Run.read(baseline)
    options["shapes"] = {
        name: numbers(dims, "--shape") for name, _, dims in (entry.rpartition(":") for entry in shape or ())
    }
    with _model(model, url, version, timeout, config, None) as target:
        data = _read(inputs, target) if inputs else None
        found: Any = (wb.sweep if sweeps else wb.bench)(
            target, data, poisson=poisson, duration=duration, requests=requests, **options
        )
    runs = found.runs if sweeps else [found]
    parts = [found] if earlier is None else [found, wb.compare(earlier, found, metric=metric, tolerance=tolerance)]
    failures = [reason for run in runs for reason in _failures(run, p99_ms)] + [
        r for c in parts[1:] for r in _regression(c, earlier, found)
    ]
    if save:
        (found.to_csv if sweeps else found.save)(save, overwrite)
    if report:
        from ..measure.report import page

        files.write(report, page(parts), overwrite)
    summaries = [run.summary() | {"explanation": run.explain()} for run in runs]
    verdicts = {"comparison": vars(parts[1]) | {"verdict": parts[1].verdict}} if parts[1:] else {}
    summary = ({"runs": summaries} if sweeps else summaries[0]) | verdicts | {"failures": failures}
    show(as_json, summary, "\n".join([*map(repr, parts), *(f"FAILED: {failure}" for failure in failures)]))
    raise typer.Exit(1 if failures else 0)


def _failures(run: Any, p99_ms: float | None) -> Iterator[str]:
    if run.errors or run.interrupted or run.unsent:
        yield f"{run.title}: {', '.join(run.flags)}."
    if p99_ms is not None and not run.percentile(99) <= p99_ms:
        yield f"{run.title}: the p99 of {run.percentile(99):.3g} ms is above the limit of {p99_ms:g} ms."


def _regression(comparison: Any, baseline: Any, run: Any) -> Iterator[str]:
    """A gate must not pass only because it could not tell."""
    if any(getattr(baseline, key) != getattr(run, key) for key in ("concurrency", "rate", "batch_size")):
        yield f"the baseline had another load ({baseline.title}), so the two cannot be compared."
    elif comparison.doubt or not comparison.interval[0] > 0:
        yield f"no comparison with the baseline is possible. {comparison.doubt or 'There are too few requests.'}"
    elif comparison.verdict == "slower":
        yield f"{comparison.metric} is worse than the baseline's by {abs(comparison.ratio - 1):.0%}."
