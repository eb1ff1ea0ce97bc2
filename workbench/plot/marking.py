"""Texts with their entities marked. They are HTML, so that the browser wraps them and has a font for every script."""

from __future__ import annotations

import html
import itertools
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._helpers import display
from ..errors import InputError, names_misspelt_options, positive
from . import data, spans
from .canvas import PALETTE, axes
from .spans import Span

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TINT = "55"  # an opacity that leaves both dark and light text readable
_LINE_CELLS, _MOST_LINES = 72, 40  # of a figure


class Piece(NamedTuple):
    """A stretch of a text in which no span starts or ends."""

    text: str
    inside: list[Span]  # the outermost first
    ending: list[Span]  # those that end with it, the innermost first


class MarkedText:
    """Texts and their `spans`. A notebook shows them in colour, and a terminal with brackets."""

    def __init__(self, texts: list[str], found: list[list[Span]], remark: str = "") -> None:
        self.texts = texts
        self.spans = found
        self._remark = remark
        self._colours = _colours({span.label for row in found for span in row})

    def _rows(self) -> Iterator[Iterator[Piece]]:
        return map(_pieces, self.texts, self.spans)

    def __repr__(self) -> str:
        lines = []
        for pieces in self._rows():
            parts = []
            still_open = 0
            for piece in pieces:
                parts.append("[" * (len(piece.inside) - still_open) + piece.text)
                parts += [f" {span.label}]" for span in piece.ending]
                still_open = len(piece.inside) - len(piece.ending)
            lines.append("".join(parts))
        return display.text(*lines, *filter(None, [self._remark]))

    def _repr_html_(self) -> str:
        style = "white-space:pre-wrap;overflow-wrap:anywhere;line-height:1.9;margin:.4em 0"
        blocks = [f'<p dir="auto" style="{style}">{"".join(map(self._html, pieces))}</p>' for pieces in self._rows()]
        if self._remark:
            blocks.append(f"<p><em>{self._remark}</em></p>")
        return '<div class="tex2jax_ignore mathjax_ignore">\n' + "\n".join(blocks) + "\n</div>"

    def _html(self, piece: Piece) -> str:
        markup = _escaped(piece.text)
        for span in reversed(piece.inside):
            if span in piece.ending:
                style = "font-size:.72em;font-weight:bold;padding:0 .3em 0 .5em;white-space:nowrap"
                markup += f'<span style="{style}">{_escaped(span.label)}</span>'
            colour = self._colours[span.label]
            title = _escaped(span.label if math.isnan(span.score) else f"{span.label}: {span.score:.3g}")
            style = f"color:inherit;background:{colour}{_TINT};border-bottom:2px solid {colour};padding:.1em 0"
            markup = f'<mark title="{title}" style="{style}">{markup}</mark>'
        return markup

    @names_misspelt_options
    def plot(self, ax: Axes | None = None) -> Axes:
        """The first 40 lines as a figure, for a file. A character that no installed font has is drawn as a box.

        Args:
            ax: The Axes to draw on. Default: those of a new figure.
        """
        from . import typesetting

        def runs(pieces: Iterator[Piece]) -> Iterator[typesetting.Run]:
            for piece in pieces:
                colours = [self._colours[span.label] + _TINT for span in piece.inside]
                yield typesetting.Run(piece.text, colours)
                for span in piece.ending:
                    yield typesetting.Run(f" {span.label}", [self._colours[span.label] + _TINT], is_tag=True)

        every_line = itertools.chain.from_iterable(typesetting.lines(runs(row), _LINE_CELLS) for row in self._rows())
        lines = list(itertools.islice(every_line, _MOST_LINES + 1))
        title = f"The first {_MOST_LINES} lines" if len(lines) > _MOST_LINES else self._remark
        lines = lines[:_MOST_LINES]
        is_new = ax is None
        height = 0.28 * len(lines) + 0.4
        ax = axes(ax, (7.6, height), title)
        if is_new:
            ax.set_position((0.01, 0.05 / height, 0.98, 1 - 0.4 / height))
        typesetting.draw(ax, lines, _LINE_CELLS)
        return ax


def _escaped(text: str) -> str:
    return html.escape(text.encode(errors="replace").decode())  # a lone surrogate cannot be sent to the browser


def _colours(labels: set[str]) -> dict[str, str]:
    """A label keeps its colour from one call to the next, unless another label has taken it."""
    colours: dict[str, str] = {}
    for label in sorted(labels):
        first = zlib.crc32(label.encode(errors="replace")) % len(PALETTE)
        choices = PALETTE[first:] + PALETTE[:first]
        colours[label] = next((colour for colour in choices if colour not in colours.values()), choices[0])
    return colours


def _pieces(text: str, found: list[Span]) -> Iterator[Piece]:
    starting = defaultdict(list)
    for span in sorted(found, key=lambda span: -span.end):
        if span.start < span.end:
            starting[span.start].append(span)
    edges = sorted({0, len(text), *starting, *(span.end for span in found)})
    inside: list[Span] = []
    for start, end in itertools.pairwise(edges):
        inside = [*(span for span in inside if span.end > start), *starting[start]]
        yield Piece(text[start:end], inside, [span for span in reversed(inside) if span.end == end])


@names_misspelt_options
def entities(text: Any, found: object, *, limit: int = 20, ax: Axes | None = None) -> MarkedText | Axes:
    """Texts with their entities marked and labelled. A notebook shows the result, and its `plot()` makes a figure.

    Args:
        text: One text, or one for each row.
        found: A token classifier's `Result`; or, for each text, a list of dicts with `label`, `start` and `end`
            (in characters) and perhaps `score`, or that list as JSON. A transformers pipeline's answer works too.
        limit: The most texts to show. Default: 20.
        ax: Axes to draw on, which are then returned. Default: none.
    """
    positive(whole=True, limit=limit)
    if text is None or found is None:
        raise InputError("expected a text and its entities, got None.")
    if "text" in getattr(text, "columns", ()):
        text = text["text"]
    given, remark = data.aligned(text=text, entities=_by_row(found))
    texts = data.as_texts(given["text"][:limit], "text")
    rows = [_within(spans.read(given["entities"][row]), each, row) for row, each in enumerate(texts)]
    if len(given["text"]) > limit:
        remark = f"{limit} of {len(given['text']):,} texts{remark}"
    marked = MarkedText(texts, rows, remark.strip())
    return marked if ax is None else marked.plot(ax)


def _by_row(found: Any) -> object:
    """One entry for each text."""
    if isinstance(found, Mapping):
        return data.chosen(found, ["entities"])
    if hasattr(found, "columns"):
        return found["entities"] if "entities" in found.columns else _by_row(found.to_dict("records"))
    if not isinstance(found, list | tuple):
        return found
    is_one_text = not found or isinstance(found[0], Mapping)
    return np.array([spans.as_json(spans.read(row)) for row in ([found] if is_one_text else found)], object)


def _within(found: list[Span], text: str, row: int) -> list[Span]:
    for span in found:
        if not 0 <= span.start <= span.end <= len(text):
            raise InputError(
                f"row {row}: the entity {span.label!r} runs from {span.start} to {span.end}, and the text has "
                f"{len(text)} characters. Pass the text that the model was given."
            )
    return found
