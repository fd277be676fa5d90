"""One probe's view of an exchange, token by token: its numbers, their shades, and the geometry of their chart.

Across a chart, token t spans t to t + 1. Down it, a panel runs from 0 to 100.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from math import ceil, isnan
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from probes.bank.scoring import Trace
from probes.core import Probe
from probes.report.excerpts import TextPiece, Turn, runs

GAMMA = 0.1  # of the moving average in the paper's Appendix F
SHADES = 6  # on each side of the threshold
NEAR = 100  # tokens on each side of a flag or a peak
MOST_POINTS = 1000  # of a line, which is about as many as it has pixels
MARGIN = 4  # above and below what a panel draws


def smoothed(logits: np.ndarray) -> np.ndarray:
    """The moving average of the tokens that are read, starting at the first."""
    averages = pd.Series(logits).ewm(alpha=GAMMA, adjust=False, ignore_na=True).mean()
    return np.where(np.isnan(logits), np.nan, averages)


def false_negative_rates(thresholds: np.ndarray, positives: np.ndarray) -> np.ndarray:
    """The share of the positives' scores below each threshold."""
    if len(positives) == 0:
        return np.full(len(thresholds), np.nan)
    rates = np.searchsorted(np.sort(positives), thresholds) / len(positives)
    return np.where(np.isnan(thresholds), np.nan, rates)


class Limits(NamedTuple):
    low: float
    high: float


class Look(NamedTuple):
    """How a piece of text is shown."""

    classes: str
    tooltip: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Scale:
    """What a probe's colours and axes mean. It is the same for every exchange on the page."""

    probe: Probe
    positives: np.ndarray  # their scores over the whole store; empty if no FNR is shown
    traces: Sequence[Trace]  # of the exchanges shown
    scores: np.ndarray  # of the exchanges shown

    @property
    def centre(self) -> float:
        return self.probe.threshold or 0.0

    @property
    def has_rates(self) -> bool:
        return len(self.positives) > 0

    def line(self, trace: Trace) -> np.ndarray:
        """The running score. A probe that pools the whole exchange has none, so its smoothed logit stands in."""
        return trace.running if self.probe.aggregator.streaming else smoothed(trace.logit)

    @cached_property
    def limits(self) -> Limits:
        """Every line and score, the threshold and all but the wildest token logits fit between these."""
        around_centre = [self.centre - 0.1, self.centre + 0.1]
        logits = np.nanquantile(np.concatenate([*(trace.logit for trace in self.traces), [self.centre]]), [0.02, 0.98])
        values = np.concatenate([*map(self.line, self.traces), self.scores, logits, around_centre])
        known = values[np.isfinite(values)]
        return Limits(low=float(known.min()), high=float(known.max()))

    def shades(self, values: np.ndarray) -> np.ndarray:
        """From -SHADES at the lower limit to SHADES at the upper; positive exactly when above the centre."""
        above = np.ceil(SHADES * (values - self.centre) / (self.limits.high - self.centre))
        below = np.ceil(SHADES * (values - self.centre) / (self.centre - self.limits.low))
        return np.where(values > self.centre, above, below).clip(-SHADES, SHADES)

    def heights(self, rates: np.ndarray) -> np.ndarray:
        """False-negative rates on a log scale: 0 for none, a step up for one positive, and 1 for all."""
        return np.log1p(rates * len(self.positives)) / np.log1p(max(1, len(self.positives)))


class TokenScores:
    """The scale's exchange with this number. Arrays have a value for each token, NaN where there is none."""

    def __init__(self, scale: Scale, number: int, label: int, token_labels: np.ndarray | None) -> None:
        trace = scale.traces[number]
        self.scale = scale
        self.label = label
        self.score = float(scale.scores[number])
        self.logit = trace.logit
        self.line = scale.line(trace)
        self.rate = false_negative_rates(smoothed(trace.logit), scale.positives)
        self.is_labelled = np.zeros(len(self.logit), bool) if token_labels is None else token_labels == 1
        self.peak = int(np.argmax(np.nan_to_num(self.line, nan=-np.inf)))

    @property
    def flagged(self) -> bool | None:
        threshold = self.scale.probe.threshold
        return None if threshold is None else self.score > threshold

    @cached_property
    def flagged_at(self) -> int | None:
        if not (self.flagged and self.scale.probe.aggregator.streaming):
            return None
        # Batches round differently, so a score that only just passes may not pass in the trace.
        return int(np.argmax(self.line >= min(self.scale.centre, self.line[self.peak])))

    @property
    def marked(self) -> int:
        """The token that raised the flag, or else the peak."""
        return self.peak if self.flagged_at is None else self.flagged_at

    @cached_property
    def _numbers(self) -> np.ndarray:
        """For each token: its logit, line and rate, then the shade of each."""
        rate_shades = np.ceil(SHADES * self.scale.heights(self.rate))
        shades = [self.scale.shades(self.logit), self.scale.shades(self.line), rate_shades]
        return np.column_stack([self.logit, self.line, self.rate, *shades])

    def look_of(self, piece: TextPiece) -> Look:
        """A piece of several tokens shows their highest score and rate. Their highest logit would overstate them."""
        numbers = self._numbers[piece.start : piece.stop]
        _, line, rate, _, *shades = np.fmax.reduce(numbers).tolist()
        logit, _, _, logit_shade, *_ = numbers[numbers[:, 0].argsort()[len(numbers) // 2]].tolist()
        shades = [logit_shade, *shades]
        # The styles colour by one letter's classes at a time: l for the logit, s for the score, f for the FNR.
        classes = [f"{view}{int(shade)}" for view, shade in zip("lsf", shades, strict=True) if not isnan(shade)]
        facts = []
        if isnan(logit):
            classes.append("unread")
            facts.append("not read")
        else:
            facts.append(f"logit {logit:.2f}")
        if not isnan(line):
            facts.append(f"{'score' if self.scale.probe.aggregator.streaming else 'smoothed'} {line:.2f}")
        if not isnan(rate):
            facts.append(f"FNR {rate:.1%}")
        if self.is_labelled[piece.start : piece.stop].any():
            classes.append("labelled")
            facts.append("labelled to flag")
        place = f"token {piece.stop}" if piece.stop - piece.start == 1 else f"tokens {piece.start + 1}–{piece.stop}"
        return Look(classes=" ".join(classes), tooltip=f"{place}: {', '.join(facts)}")


class Tick(NamedTuple):
    label: str
    place: float  # in percent of the panel's height or width


class Panel(NamedTuple):
    paths: dict[str, str]  # by their class in the styles
    ticks: list[Tick]


def coarsened(turn: Turn, step: int, marked: Sequence[int]) -> Turn:
    """The turn with about `step` tokens in each piece, but for control tokens and those near a marked one."""

    def block_of(piece: TextPiece) -> tuple[bool, int]:
        stays = piece.is_control or any(abs(piece.start - token) <= NEAR for token in marked)
        return stays, piece.start if stays else piece.start // step

    pieces = []
    for _, block in groupby(turn.pieces, key=block_of):
        members = list(block)
        pieces.append(members[0]._replace(text="".join(piece.text for piece in members), stop=members[-1].stop))
    return Turn(role=turn.role, pieces=pieces)


def _down(heights: np.ndarray | float) -> np.ndarray:
    """Where heights from 0 to 1 lie in a panel."""
    return 100 - MARGIN - (100 - 2 * MARGIN) * np.asarray(heights)


def _line(y: np.ndarray) -> str:
    """A line through the tokens, which breaks at NaN. Of very many, it passes through the highest of every few."""
    step = ceil(len(y) / MOST_POINTS)
    paths = []
    for run in runs(~np.isnan(y)):
        tokens = [first + y[first : min(first + step, run.stop)].argmin() for first in run[::step]]
        paths.append("M" + " ".join(f"{token}.5,{y[token]:.1f}" for token in tokens))
    return "".join(paths)


def _dot(token: int, y: float) -> str:
    return f"M{token}.5,{y:.1f}h0"


def _round_numbers(low: float, high: float, integer: bool = False) -> list[float]:
    ticks = MaxNLocator(nbins=5, steps=[1, 2, 5, 10], integer=integer).tick_values(low, high)
    return [float(tick) for tick in ticks if low <= tick <= high]


def score_panel(reading: TokenScores) -> Panel:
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


def rate_panel(reading: TokenScores) -> Panel:
    ticks = [Tick("0", float(_down(0)))]
    for rate in (0.01, 0.1, 1.0):
        height = float(reading.scale.heights(np.array(rate)))
        if height > 0.2:  # a lower one would cover the 0
            ticks.append(Tick(f"{rate:.0%}", float(_down(height))))
    return Panel({"rate": _line(_down(reading.scale.heights(reading.rate)))}, ticks)


def token_ticks(count: int) -> list[Tick]:
    ticks = [tick for tick in _round_numbers(0, count, integer=True) if tick >= 1]
    return [Tick(f"{tick:,.0f}", 100 * (tick - 0.5) / count) for tick in ticks]
