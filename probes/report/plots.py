"""Matplotlib helpers. Every plot is one set of axes, returned as PNG bytes."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from itertools import cycle
from typing import Concatenate, NamedTuple, ParamSpec

import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from actcache.support import printable

P = ParamSpec("P")

# Okabe and Ito's colours for colour-blind readers, less their yellow, and three darker ones.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#222222", "#882255", "#999933", "#999999")
BLUE = COLOURS[0]
ORANGE = COLOURS[1]
BLACK = "#222222"
GREY = "#999999"
INCHES = (5.2, 3.3)
DPI = 150
_STYLE = {
    "text.parse_math": False,  # a $ in a name is a $
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
}


class Picture(NamedTuple):
    title: str
    png: bytes


def plot(draw: Callable[Concatenate[Axes, P], None]) -> Callable[P, bytes]:
    """Turn a function that draws on axes into one that returns the picture."""

    @wraps(draw)
    def png(*arguments: P.args, **options: P.kwargs) -> bytes:
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            figure = Figure(figsize=INCHES, dpi=DPI, layout="constrained")
            draw(figure.add_subplot(), *arguments, **options)
            file = io.BytesIO()
            figure.savefig(file, format="png", metadata={"Software": None})
        return file.getvalue()

    return png


def fitted(text: str, width: int = 30) -> str:
    """At most two lines. A longer text loses its middle, since names tend to differ at their ends."""
    lines = textwrap.wrap(printable(text), width, break_on_hyphens=False)
    if len(lines) > 2:
        lines = [lines[0], "…" + printable(text)[1 - width :]]
    return "\n".join(lines)


def _figure(axes: Axes) -> Figure:
    assert isinstance(axes.figure, Figure)
    return axes.figure


def finish(axes: Axes, title: str, legend: Mapping[str, Artist] | None = None) -> None:
    """Add the title, and the legend below, where it covers nothing."""
    figure = _figure(axes)
    figure.suptitle(fitted(title, 56), fontsize=10, fontweight="bold")
    if legend:
        labels = [fitted(name, 60) for name in legend]
        entry_characters = max(map(len, labels)) + 7  # with its line and gaps; 74 fit across the figure
        columns = min(len(labels), max(1, 74 // entry_characters))
        figure.legend(list(legend.values()), labels, loc="outside lower center", ncols=columns, columnspacing=1.2)
        figure.set_figheight(figure.get_figheight() + 0.19 * math.ceil(len(labels) / columns))


def name_rows(axes: Axes, names: Sequence[str], row_inches: float) -> None:
    """Rows at y = 0, 1, ... from the top, in a figure that grows to hold them."""
    labels = [fitted(name) for name in names]
    axes.set_yticks(range(len(names)), labels)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")
    text_inches = 0.34 if any("\n" in text for text in labels) else 0.22
    _figure(axes).set_figheight(1 + len(names) * max(row_inches, text_inches))


@plot
def grouped_bars(
    axes: Axes,
    groups: Sequence[str],
    series: Mapping[str, ArrayLike],
    *,
    title: str = "",
    axis: str = "",
    intervals: Mapping[str, ArrayLike] | None = None,
    digits: int = 1,
) -> None:
    """Horizontal bars with their values: in each group, one for each series. NaN leaves a gap.

    A series has a value for each group. Its `intervals`, if any, are a (low, high) for each group.
    """
    thickness = 0.8 / len(series)
    legend = {}
    for number, ((name, given), colour) in enumerate(zip(series.items(), cycle(COLOURS))):
        values = np.asarray(given, float)
        places = np.arange(len(groups)) - 0.4 + (number + 0.5) * thickness
        legend[name] = axes.barh(places, values, thickness, color=colour)[0]
        ends = np.maximum(values, 0)
        if intervals and name in intervals:
            low, high = np.asarray(intervals[name], float).T
            axes.hlines(places, low, high, "#444444", linewidth=1)
            ends = np.fmax(ends, high)
        for place, value, end in zip(places, values, ends, strict=True):
            if np.isfinite(value):
                axes.text(end, place, f" {value:.{digits}f}", va="center_baseline", size=7.5, in_layout=False)
    axes.margins(x=0.14)
    axes.set_xlabel(fitted(axis, 50))
    name_rows(axes, groups, 0.08 + 0.14 * len(series))
    finish(axes, title, legend if len(series) > 1 else None)
