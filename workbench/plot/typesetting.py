"""Tinted text, wrapped on a grid of character cells. Importing this imports matplotlib."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

_FONT = "DejaVu Sans Mono"  # comes with matplotlib
_ADVANCE = 0.602  # the width of its characters, in font sizes
_WORDS = re.compile(r"\n|[^\S\n]|\S+")


class Run(NamedTuple):
    text: str
    colours: list[str]  # of the tints behind it
    is_tag: bool = False


Line = list[tuple[int, Run]]  # each run, with the cell at which it starts


def _cells(text: str) -> int:
    spacing = [char for char in text if unicodedata.category(char) not in ("Mn", "Me", "Cf")]
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in spacing)


def lines(runs: Iterable[Run], width: int) -> Iterator[Line]:
    """Break between words, and inside a word that is too long or of wide characters."""
    line: Line = []
    used = 0
    for run in runs:
        for word in [run.text[:width]] if run.is_tag else _words(run.text, width):
            size = _cells(word)
            if word == "\n" or (used + size > width and not word.isspace()):
                yield line
                line, used = [], 0
            if word != "\n" and used + size <= width + 1:
                line.append((used, run._replace(text=" " if word.isspace() else word)))
                used += size
    yield line


def _words(text: str, width: int) -> Iterator[str]:
    for match in _WORDS.finditer(text):
        word = match[0]
        if len(word) < _cells(word) or len(word) > width:
            yield from word
        else:
            yield word


def draw(ax: Axes, text: list[Line], width: int) -> None:
    points = 72 * ax.bbox.width / ax.figure.dpi
    size = points / (width + 1) / _ADVANCE
    ax.set_in_layout(False)  # the cells must keep the width that the font was sized for
    for row, line in enumerate(text):
        for cell, run in line:
            for colour in run.colours:
                ax.add_patch(Rectangle((cell, row - 0.42), _cells(run.text), 0.84, facecolor=colour, linewidth=0))
            if not run.text.isspace():
                shown = "".join(char if _font_with(char) else "□" for char in run.text)
                families = list(dict.fromkeys([_FONT, *filter(None, map(_font_with, shown))]))
                style = {"fontsize": 0.8 * size, "fontweight": "bold"} if run.is_tag else {"fontsize": size}
                centre = cell + _cells(run.text) / 2
                label = ax.text(centre, row + 0.2, shown, ha="center", family=families, parse_math=False, usetex=False)
                label.set(in_layout=False, **style)
    ax.set(xlim=(0, width + 1), ylim=(len(text) - 0.5, -0.5))
    ax.set_axis_off()


@functools.lru_cache(maxsize=4096)
def _font_with(char: str) -> str | None:
    """The name of an installed font that has this character."""
    return next((name for name, codes in _fonts() if ord(char) in codes), None)


def _fonts() -> Iterator[tuple[str, frozenset[int]]]:
    """The regular fonts, without those whose glyphs are placeholders or stand at other characters' codes."""
    files = {
        font.name: font.fname
        for font in font_manager.fontManager.ttflist
        if (font.weight, font.style, font.stretch) == (400, "normal", "normal")
        and not font.name.startswith(("Last Resort", "cm", "STIXNonUni"))
    }
    return ((name, _codes(files[name])) for name in (_FONT, *sorted(files)))


@functools.cache
def _codes(file: str) -> frozenset[int]:
    return frozenset(font_manager.get_font(file).get_charmap())
