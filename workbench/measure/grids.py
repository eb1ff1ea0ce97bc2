"""`Grid`: a sweep over two lists."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..errors import names_misspelt_options
from .run import Run
from .sweeps import STREAM_FIGURES, Sweep, label

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Grid(Sweep):
    """A sweep with a run for each pair of levels. `over` names both options."""

    @names_misspelt_options
    def plot(self, ax: Axes | None = None) -> Axes:
        """Heat maps of throughput and the p99 or, for streams, of replies a second, the first reply and the gaps.

        Args:
            ax: One axes for the first map alone, or one for each. By default, those of a new figure.
        """
        from .. import plot
        from ..plot.heat import heat_map

        figures = {"throughput": "rows/s", "p99_ms": "p99 ms"}
        if any(run.streams for run in self.runs):
            figures = {"replies_per_s": "replies/s", **STREAM_FIGURES}
        axes = plot.panels(len(figures), self._title()) if ax is None else np.ravel(np.array(ax, object))
        ticks = {name: [*dict.fromkeys(label(self._levels[run][name]) for run in self.runs)] for name in self._varied}

        def cells(runs: Sequence[Run]) -> list[tuple[int, ...]]:
            return [tuple(ticks[name].index(label(self._levels[run][name])) for name in ticks) for run in runs]

        fit = self._fit()
        crossed = cells([run for run in self.runs if run not in fit])
        summaries = [run.summary() for run in self.runs]
        for (key, title), axis in zip(figures.items(), axes, strict=False):
            values = np.full([len(each) for each in ticks.values()], np.nan)
            for cell, summary in zip(cells(self.runs), summaries, strict=True):
                values[cell] = summary.get(key, np.nan)
            heat_map(values, ticks, title, framed=cells(self._winners()), crossed=crossed, ax=axis)
        doubt = "flagged, or over the limit" if self._limits.ms else "flagged"
        notes = [*(["framed: best"] if fit else []), *([f"in brackets: {doubt}"] if crossed else [])]
        axes[0].set_xlabel(f"{axes[0].get_xlabel()}\n{'; '.join(notes)}")
        return axes[0]
