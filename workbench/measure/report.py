"""Runs, sweeps and comparisons as one HTML page that needs no other file."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from typing import Any

from .. import display, plot
from .run import Run

_STYLE = (
    "body{font:15px system-ui;margin:2em auto;max-width:70em}div{margin:1.5em 0}td,th{padding:.2em .8em}img{width:100%}"
)


def page(parts: Sequence[Any]) -> str:
    blocks = []
    for part in parts:
        blocks.append(part._repr_html_())
        if hasattr(part, "plot"):
            image = io.BytesIO()
            plot.save(part.plot(), image)
            blocks.append(
                f'<img alt="latency plots" src="data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}">'
            )
        if isinstance(part, Run):
            facts = [item for item in (part.settings | part.environment).items() if item[1] is not None]
            blocks.append(display.html("Settings and environment", display.Table(["", ""], facts)))
    return f'<!doctype html><meta charset="utf-8"><title>Workbench report</title><style>{_STYLE}</style>\n' + "\n".join(
        blocks
    )
