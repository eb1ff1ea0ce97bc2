"""A run or a sweep, and its verdict, as one HTML page that needs no other file."""

from __future__ import annotations

import base64
import html
import io

from .. import plot
from .._helpers import display
from .._helpers.display import Table
from .gates import Verdict
from .run import Run
from .sweeps import Sweep

_STYLE = """
body {font: 15px system-ui; margin: 2em auto; max-width: 70em; padding: 0 1em}
div {margin: 1.5em 0}
td, th {padding: .2em .8em; vertical-align: top}
td:first-child {white-space: nowrap}
img {width: 100%}
header {border-left: .4em solid #009e73; padding: .1em 1em}
header.failed {border-color: #d55e00}
"""


def page(measured: Run | Sweep, verdict: Verdict) -> str:
    """The verdict and its limits, then what was measured and when, then the figures."""
    runs = measured.runs if isinstance(measured, Sweep) else [measured]
    if verdict.failures:
        outcome = "FAILED"
    elif any(run.overloaded for run in runs):  # a sweep with no limit may go past what the model holds
        outcome = "Overloaded at some levels"
    else:
        outcome = "Passed"
    title = html.escape(f"{outcome}: {runs[0].settings['model']}")
    checks = [("FAILED" if check.failure else "passed", check.limit, check.failure) for check in verdict.checks]
    blocks = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>',
        f'<header class="{"passed" if outcome == "Passed" else "failed"}"><h1>{title}</h1>',
        display.html("Limits", Table(["result", "limit", ""], checks)),
        "</header>",
        display.html("What was measured", _subject(runs)),
    ]
    if verdict.comparison is not None:
        blocks += ["<h2>Against the baseline</h2>", verdict.comparison._repr_html_()]
    blocks += ["<h2>Figures</h2>", measured._repr_html_(), _picture(measured)]
    if isinstance(measured, Sweep):
        blocks.append(display.html("Each level", Table(["load", ""], [(run.load, run.explain()) for run in runs])))
    blocks.append(display.html("Settings and environment", _settings(runs)))
    return "\n".join(blocks)


def _subject(runs: list[Run]) -> Table:
    first = runs[0]
    version = first.settings.get("version")
    model = first.settings["model"] if version is None else f"{first.settings['model']}, version {version}"
    data = first.settings["data"] if len(runs) == 1 else first.facts["input"]["source"]
    return Table(["model", "server", "data", "date"], [(model, first.settings["url"], data, first.environment["time"])])


def _settings(runs: list[Run]) -> Table:
    """Those that all the runs share."""
    first, *others = (run.settings | run.environment for run in runs)
    shared = [
        (name, value)
        for name, value in first.items()
        if value is not None and all(other[name] == value for other in others)
    ]
    return Table(["", ""], shared)


def _picture(measured: Run | Sweep) -> str:
    image = io.BytesIO()
    plot.save(measured.plot(), image)
    return f'<img alt="latency plots" src="data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}">'
