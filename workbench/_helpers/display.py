"""Text and HTML views of plain data, and the progress bar."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np


@dataclass
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]

    def cells(self) -> list[list[str]]:
        return [[number(cell) if isinstance(cell, float) else str(cell) for cell in row] for row in self.rows]


Part = str | Table
View = tuple[str, *tuple[Part, ...]]  # a title, and what stands under it


def number(value: float) -> str:
    """Three significant digits, without an exponent in the usual range."""
    if np.isnan(value):
        return "-"
    return f"{value:,.0f}" if 99.95 <= abs(value) < 1e9 else f"{value:.3g}"


def preview(array: np.ndarray, count: int = 6) -> str:
    """The first values of an array, on one line."""

    def show(item: object) -> str:
        if isinstance(item, np.ndarray):
            return f"array{list(item.shape)}"
        if isinstance(item, bytes):
            start = item[:40].decode(errors="replace")
            return repr(f"{start}…" if len(item) > 40 else start)
        return f"{item:.4g}" if isinstance(item, float) else str(item)

    values = ", ".join(map(show, array.flat[:count].tolist()))
    return f"{values}, …" if array.size > count else values


def _printable(line: str) -> str:
    """Keep a server's text from steering the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in line)


def text(title: str, *parts: Part) -> str:
    lines = [_printable(title)]
    for part in parts:
        if isinstance(part, str):
            lines.append(_printable(part))
        elif part.rows:
            rows = [[_printable(cell) for cell in row] for row in (part.header, *part.cells())]
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join(lines)


def html(title: str, *parts: Part) -> str:
    """No colours and no ids: the theme shows through, and the same object gives the same markup."""

    def row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in cells) + "</tr>"

    blocks = [f'<p style="margin:0 0 .3em"><strong>{escape(title)}</strong></p>']
    for part in parts:
        if isinstance(part, str):
            tag = "pre" if "\n" in part else "p"
            blocks.append(f'<{tag} style="margin:.3em 0">{escape(part)}</{tag}>')
        elif part.rows:
            body = "\n".join(row("td", cells) for cells in part.cells())
            head = row("th", part.header)
            blocks.append(f'<table style="margin:.3em 0"><thead>{head}</thead><tbody>\n{body}\n</tbody></table>')
    return '<div class="tex2jax_ignore mathjax_ignore">\n' + "\n".join(blocks) + "\n</div>"


class Shown:
    """Gives a class its text and HTML reprs from one `_view`: a title, then sentences and tables."""

    def _view(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return text(*self._view())

    def _repr_html_(self) -> str:
        return html(*self._view())


class Progress:
    """A bar that appears once work has taken a second, in a terminal or a notebook, and leaves nothing behind."""

    def __init__(self, label: str, total: float | None, unit: str, show: bool | None = None) -> None:
        notebook = type(sys.stdout).__module__.startswith("ipykernel")
        self._file = sys.stdout if notebook else sys.stderr
        self._due = time.monotonic() + (0 if show else 1)
        self._show = (notebook or self._file.isatty()) if show is None else show
        self._options = {"desc": label, "total": total, "unit": f" {unit}"}
        self._bar: Any = None

    def update(self, done: float, note: str = "", at_once: bool = False) -> None:
        """`at_once` is for a step that is known to be long."""
        if self._bar is not None:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(done - self._bar.n)
            if at_once:
                self._bar.refresh()
        elif self._show and (at_once or time.monotonic() >= self._due):
            from tqdm import tqdm

            quiet: Any = type("Bar", (tqdm,), {"monitor_interval": 0})  # no helper thread, no semaphore file
            quiet.set_lock(threading.RLock())
            self._bar = quiet(**self._options, initial=done, postfix=note, file=self._file, leave=False, miniters=0)
            self._show = not self._bar.disable
            self._bar = self._bar if self._show else None

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
