"""The geometry of a trace's inline SVG. Across, token t spans t to t + 1; down, a panel runs from 0 to 100."""

from typing import NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

from probes.report.explaining.readings import Reading

MARGIN = 4  # above and below what a panel draws


class Tick(NamedTuple):
    label: str
    place: float  # in percent of the panel's height or width


class Panel(NamedTuple):
    paths: dict[str, str]  # by their class in the styles
    ticks: list[Tick]


def runs(mask: np.ndarray) -> list[range]:
    """The unbroken stretches of tokens for which the mask holds."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return [range(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]


def _down(heights: np.ndarray | float) -> np.ndarray:
    """Where heights from 0 to 1 lie in a panel."""
    return 100 - MARGIN - (100 - 2 * MARGIN) * np.asarray(heights)


def _line(y: np.ndarray) -> str:
    """A line through the tokens, which breaks at NaN."""
    return "".join("M" + " ".join(f"{token}.5,{y[token]:.1f}" for token in run) for run in runs(~np.isnan(y)))


def _dot(token: int, y: float) -> str:
    return f"M{token}.5,{y:.1f}h0"


def _round_numbers(low: float, high: float, integer: bool = False) -> list[float]:
    ticks = MaxNLocator(nbins=5, steps=[1, 2, 5, 10], integer=integer).tick_values(low, high)
    return [float(tick) for tick in ticks if low <= tick <= high]


def score_panel(reading: Reading) -> Panel:
    low, high = reading.scale.limits
    probe = reading.scale.probe

    def y_of(values: np.ndarray | float) -> np.ndarray:
        return _down(np.clip((values - low) / (high - low), -0.04, 1.04))

    def level(value: float) -> str:
        return f"M0,{y_of(value):.1f}H{len(reading.logit)}"

    line = y_of(reading.line)
    paths = {"logit": _line(y_of(reading.logit)), "line": _line(line)}
    alone = [run.start for run in runs(~np.isnan(line)) if len(run) == 1]  # such as a score at the end of a turn
    if alone:
        paths["alone"] = "".join(_dot(token, line[token]) for token in alone)
    if probe.aggregator.streaming:
        paths["peak"] = _dot(reading.peak, float(y_of(reading.score)))
    else:
        paths["pooled"] = level(reading.score)
    if probe.threshold is not None:
        paths["threshold"] = level(probe.threshold)
    if reading.flagged_at is not None:
        paths["flag"] = f"M{reading.flagged_at}.5,0V100"
    return Panel(paths, [Tick(f"{tick:g}", float(y_of(tick))) for tick in _round_numbers(low, high)])


def rate_panel(reading: Reading) -> Panel:
    ticks = [Tick("0", float(_down(0)))]
    for rate in (0.01, 0.1, 1.0):
        height = float(reading.scale.heights(np.array(rate)))
        if height > 0.2:  # a lower one would cover the 0
            ticks.append(Tick(f"{rate:.0%}", float(_down(height))))
    return Panel({"rate": _line(_down(reading.scale.heights(reading.rate)))}, ticks)


def token_ticks(count: int) -> list[Tick]:
    ticks = [tick for tick in _round_numbers(0, count, integer=True) if tick >= 1]
    return [Tick(f"{tick:,.0f}", 100 * (tick - 0.5) / count) for tick in ticks]
