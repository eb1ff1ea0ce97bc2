"""The command that says how many replicas a model needs."""

from typing import Annotated

import typer

import workbench as wb

from .common import Json, shapes, show
from .inference import ConfigFile, Inputs, Name, Shapes, Timeout, Url, open_model, read_data


def capacity(
    model: Name,
    inputs: Inputs = None,
    url: Url = None,
    p99_ms: Annotated[float | None, typer.Option(help="The highest p99 of a whole request.")] = None,
    rate: Annotated[float | None, typer.Option(help="Requests a second for all replicas together.")] = None,
    first_reply_p99_ms: Annotated[float | None, typer.Option(help="Streams: the first reply's highest p99.")] = None,
    between_replies_p99_ms: Annotated[float | None, typer.Option(help="Streams: the gaps' highest p99.")] = None,
    batch_size: Annotated[int, typer.Option(help="Rows in a request.")] = 1,
    budget: Annotated[float, typer.Option(help="The most seconds for which to send.")] = 180,
    max_in_flight: Annotated[int | None, typer.Option(help="The most requests in flight. Default: 256.")] = None,
    shape: Shapes = None,
    version: str | None = None,
    config: ConfigFile = None,
    timeout: Timeout = 60,
    as_json: Json = False,
) -> None:
    """Find the rate that one replica of MODEL holds within a limit. The exit status is 1 if none is confirmed."""
    if p99_ms is None and first_reply_p99_ms is None and between_replies_p99_ms is None:
        raise wb.InputError("give the limit to keep, such as --p99-ms 100.")
    row_shapes = shapes(shape)
    with open_model(model, url, version, timeout, config, None) as target:
        need = wb.capacity(
            target,
            read_data(inputs, target, shapes=row_shapes) if inputs else None,
            p99_ms=p99_ms,
            rate=rate,
            first_reply_p99_ms=first_reply_p99_ms,
            between_replies_p99_ms=between_replies_p99_ms,
            budget=budget,
            max_in_flight=max_in_flight,
            batch_size=batch_size,
            shapes=None if inputs else row_shapes,
        )
    show(as_json, need.summary() | {"explanation": need.explain(), "runs": need.table.to_dict("records")}, need)
    raise typer.Exit(0 if need.rate > 0 and not need.interrupted else 1)
