"""The commands that talk to a model: status, infer and bench."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sized
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import workbench as wb

from .._helpers import files
from ..wire.refusals import Restricted, Withheld
from .common import Json, Overwrite, numbers, shapes, show

if TYPE_CHECKING:
    from ..measure.gates import Verdict

Url = Annotated[
    str | None, typer.Option(help="The server. Default: WORKBENCH_URL; a token is read from WORKBENCH_TOKEN.")
]
Name = Annotated[str, typer.Argument(help="A served model's name, a mindspore:// URL, or a model file to run here.")]
Inputs = Annotated[list[str] | None, typer.Argument(help="Input files in order, or as NAME=FILE.")]
Timeout = Annotated[float, typer.Option(help="Seconds for each request.")]
ConfigFile = Annotated[
    Path | None, typer.Option("--config", help="A config.pbtxt for a local model, or for a server that gives none.")
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", help="A row's shape, where the input is made up or its file has none: NAME:3,224,224."),
]


def _connect(url: str | None, timeout: float, **options: Any) -> "wb.Client":
    url = url or os.environ.get("WORKBENCH_URL")
    if not url:
        raise wb.InputError("name a server with --url or WORKBENCH_URL. `workbench serve` starts one.")
    return wb.connect(url, timeout=timeout, **wb.examples.credentials(url), **options)


@contextlib.contextmanager
def open_model(
    name: str, url: str | None, version: str | None, timeout: float, config: Path | None, workers: int | None
) -> Iterator["wb.Model"]:
    options: dict[str, Any] = {"config": wb.Config.read(config)} if config else {}
    path = Path(name)
    if "://" not in name and not url and (path.is_file() or len(path.parts) > 1):
        if version is not None and not version.isdecimal():
            raise wb.InputError(f"a local model's version is a whole number, got {version!r}.")
        with wb.local(path, workers, version=int(version) if version else None, timeout=timeout, **options) as model:
            yield model
    else:
        with _connect(name if "://" in name else url, timeout, **options) as client:
            if client.url.startswith("mindspore"):
                yield client.model(None, version)
            else:
                yield client.model(None if "://" in name else name, version, **options)


def read_data(inputs: list[str], model: "wb.Model", **options: Any) -> Mapping[str, Sized]:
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
        data: dict[str, object] = {"url": client.url, "server": None, "models": None}
        with contextlib.suppress(Restricted):
            data["server"] = client.metadata()
        data |= {"live": client.live(), "ready": client.ready()}
        lines = [str(client), f"The server is {'' if data['ready'] else 'NOT '}ready."]
        try:
            data["models"] = client.index()
        except (Withheld, wb.InputError) as error:
            lines.append(f"Its models are not listed: {error}")
        show(as_json, data, "\n".join(lines))
    raise typer.Exit(0 if data["ready"] else 1)


def infer(
    model: Name,
    inputs: Inputs = None,
    url: Url = None,
    text: Annotated[list[str] | None, typer.Option(help="A row of text, in place of files.")] = None,
    values: Annotated[list[str] | None, typer.Option(help="One input as a JSON list, in place of files.")] = None,
    format: Annotated[str | None, typer.Option(help="The files' format, if their ending does not tell.")] = None,
    shape: Shapes = None,
    invert: Annotated[bool, typer.Option("--invert", help="Images: swap dark and light.")] = False,
    background: Annotated[str | None, typer.Option(help="Images: the colour behind transparent pixels.")] = None,
    crop: Annotated[
        str | None,
        typer.Option(help="Images: the share of the centre to keep, such as 1 or 0.875, or LEFT,TOP,RIGHT,BOTTOM."),
    ] = None,
    digit: Annotated[bool, typer.Option("--digit", help="Images: redraw a photographed digit as MNIST's are.")] = False,
    mean: Annotated[str | None, typer.Option(help="Images: subtract this from values of 0 to 1; or R,G,B.")] = None,
    std: Annotated[str | None, typer.Option(help="Images: then divide by this; or R,G,B.")] = None,
    version: str | None = None,
    config: ConfigFile = None,
    out: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Save the outputs: .npz, .npy, .csv, .json, or .bin or .raw for bytes."),
    ] = None,
    preview: Annotated[int, typer.Option(help="How many values of each output to print.")] = 10,
    overwrite: Overwrite = False,
    timeout: Timeout = 60,
    as_json: Json = False,
) -> None:
    """Send files, text or values to MODEL, and show its outputs."""
    if sum(map(bool, (inputs, text, values))) != 1:
        raise wb.InputError("give input files, or --text, or --values.")
    row_shapes = shapes(shape)
    if row_shapes and not inputs:
        raise wb.InputError("--shape is for input files. --text and --values have shapes of their own.")
    given = {"invert": invert, "background": background, "digit": digit}
    pictures: dict[str, object] = {key: value for key, value in given.items() if value}
    for key, written in {"crop": crop, "mean": mean, "std": std}.items():
        if written is not None:
            found = numbers(written, f"--{key}")
            pictures[key] = found if len(found) > 1 else found[0]
    if pictures and not inputs:
        raise wb.InputError(f"--{next(iter(pictures))} is for image files, not for --text or --values.")
    if out:
        wb.Result.check_path(out)
        files.refuse_existing(files.file_path(out), overwrite)
    with open_model(model, url, version, timeout, config, 1) as target:
        if values:
            try:
                parsed = [json.loads(value) for value in values]
            except ValueError as error:
                raise wb.InputError(f"--values takes JSON, such as '[1, 2]': {error}.") from None
            result = target.infer(*parsed)
        elif text:
            result = target.map(text)
        else:
            data = read_data(inputs or [], target, format=format, shapes=row_shapes, **pictures)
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
    duration: Annotated[
        float | None, typer.Option(help="Seconds. Default: until steady, and the gates can tell.")
    ] = None,
    requests: int | None = None,
    shape: Shapes = None,
    version: str | None = None,
    config: ConfigFile = None,
    p99_ms: Annotated[float | None, typer.Option(help="Fail unless the p99 is shown to be within this.")] = None,
    first_reply_p99_ms: Annotated[float | None, typer.Option(help="Streams: the same for the first reply.")] = None,
    between_replies_p99_ms: Annotated[float | None, typer.Option(help="Streams: the same for the gaps.")] = None,
    longest_gap_ms: Annotated[float | None, typer.Option(help="Streams: fail if any one gap is longer.")] = None,
    baseline: Annotated[
        Path | None, typer.Option(help="Fail if slower than this saved run, or if that cannot be told.")
    ] = None,
    metric: Annotated[str, typer.Option(help="What --baseline compares, such as p99 or first_reply_p50.")] = "p50",
    tolerance: Annotated[float, typer.Option(help="The change that --baseline lets pass.")] = 0.05,
    save: Annotated[
        str | None, typer.Option(metavar="PATH", help="Write the run as Parquet, or a sweep as CSV.")
    ] = None,
    report: Annotated[str | None, typer.Option(metavar="PATH", help="Write a self-contained HTML report.")] = None,
    overwrite: Overwrite = False,
    timeout: Timeout = 60,
    as_json: Json = False,
) -> None:
    """Measure MODEL under load. The exit status is 1 if a request or a gate fails; --save then replaces nothing."""
    from ..measure import storage
    from ..measure.gates import Gates
    from ..measure.report import page

    given = {"concurrency": concurrency, "rate": rate, "batch_size": batch_size}
    levels = {key: numbers(value, f"--{key.replace('_', '-')}") for key, value in given.items() if value}
    options: dict[str, Any] = {key: found if len(found) > 1 else found[0] for key, found in levels.items()}
    options.update(poisson=poisson, duration=duration, requests=requests)
    sweeps = any(len(found) > 1 for found in levels.values())
    if sweeps and baseline:
        raise wb.InputError("--baseline compares one run, not a sweep.")
    _check_destinations(save, report, baseline, overwrite)
    if save:
        storage.check_name(save, ".csv" if sweeps else ".parquet")
    earlier = wb.Run.read(baseline) if baseline else None
    gates = Gates(p99_ms, earlier, metric, tolerance, first_reply_p99_ms, between_replies_p99_ms, longest_gap_ms)
    if duration is None and requests is None:
        options["until"] = gates.can_be_baseline if save and not sweeps else gates.can_judge
    row_shapes = shapes(shape)
    with open_model(model, url, version, timeout, config, None) as target:
        gates.check(target)
        if inputs:
            options["data"] = read_data(inputs, target, shapes=row_shapes)
        else:
            options["shapes"] = row_shapes
        measured = wb.sweep(target, **options) if sweeps else wb.bench(target, **options)

    verdict = gates.judge(measured)
    if save and verdict.failures and files.local_path(save).exists():
        print(f"{save} is kept as it was, because this run failed.", file=sys.stderr)
    elif save:
        write = measured.to_csv if isinstance(measured, wb.Sweep) else measured.save
        write(save, overwrite)
    if report:
        files.write(report, page(measured, verdict), overwrite)
    _show_verdict(measured, verdict, as_json)
    raise typer.Exit(1 if verdict.failures else 0)


def _check_destinations(save: str | None, report: str | None, baseline: Path | None, overwrite: bool) -> None:
    for path in filter(None, (save, report)):
        files.refuse_existing(files.file_path(path), overwrite)
    runs = [files.local_path(path).resolve() for path in (save, baseline) if path]
    if report and files.local_path(report).resolve() in runs:
        raise wb.InputError(f"--report would replace the run in {report}. Give it a file of its own.")


def _show_verdict(measured: "wb.Run | wb.Sweep", verdict: "Verdict", as_json: bool) -> None:
    def summary(run: "wb.Run") -> dict[str, object]:
        return run.summary() | {"explanation": run.explain()}

    data: dict[str, object] = (
        {"runs": list(map(summary, measured.runs))} if isinstance(measured, wb.Sweep) else summary(measured)
    )
    lines = [repr(measured)]
    if verdict.comparison is not None:
        data["comparison"] = vars(verdict.comparison) | {"verdict": verdict.comparison.verdict}
        lines.append(repr(verdict.comparison))
    data["failures"] = verdict.failures
    lines += [f"FAILED: {failure}" for failure in verdict.failures]
    show(as_json, data, "\n".join(lines))
