"""The geometry of a trace's inline SVG. Across, token t spans t to t + 1; down, a panel runs from 0 to 100."""

from typing import NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

from probes.report.readings import Reading


class Panel(NamedTuple):
    paths: dict[str, str]  # by class
    ticks: list[tuple[str, float]]


def _path(heights: np.ndarray) -> str:
    """A line through the tokens' heights, from 0 to 1, that breaks at NaN."""
    steps, is_drawing = [], False
    for token, y in enumerate((100 - 100 * heights).tolist()):
        if y == y:
            steps.append(f"{' ' if is_drawing else 'M'}{token}.5,{y:.1f}")
        is_drawing = y == y
    return "".join(steps)


def _round_numbers(low: float, high: float, count: int, integer: bool = False) -> list[float]:
    ticks = MaxNLocator(count, steps=[1, 2, 5, 10], integer=integer).tick_values(low, high)
    return [float(tick) for tick in ticks if low <= tick <= high]


def score_panel(reading: Reading) -> Panel:
    low, high = reading.scale.limits

    def height(values: np.ndarray | float) -> np.ndarray:
        return 0.04 + 0.92 * (np.asarray(values) - low) / (high - low)

    def level(value: float) -> str:
        return f"M0,{100 - 100 * height(value):.1f}H{len(reading.logit)}"

    probe = reading.scale.probe
    paths = {"logit": _path(height(reading.logit).clip(0, 1)), "line": _path(height(reading.line))}
    if probe.aggregator.streaming:
        paths["peak"] = f"M{reading.peak}.5,{100 - 100 * height(reading.score):.1f}h0"
    else:
        paths["pooled"] = level(reading.score)
    if probe.threshold is not None:
        paths["threshold"] = level(probe.threshold)
    if reading.flagged_at is not None:
        paths["flag"] = f"M{reading.flagged_at}.5,0V100"
    return Panel(paths, [(f"{tick:g}", 100 - 100 * float(height(tick))) for tick in _round_numbers(low, high, 5)])


def rate_panel(reading: Reading) -> Panel:
    scale = reading.scale
    ticks = {"0": 0.0} | {f"{rate:.0%}": float(scale.heights(np.array(rate))) for rate in (0.01, 0.1, 1.0)}
    apart = [(name, 96 - 92 * height) for name, height in ticks.items() if height == 0 or height > 0.2]
    return Panel({"rate": _path(0.04 + 0.92 * scale.heights(reading.rate))}, apart)


def token_ticks(count: int) -> list[tuple[str, float]]:
    """Labels, and their places in percent of the width."""
    ticks = [tick for tick in _round_numbers(0, count, 5, integer=True) if tick >= 1]
    return [(f"{tick:,.0f}", 100 * (tick - 0.5) / count) for tick in ticks]
