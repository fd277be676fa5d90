"""One probe's view of an exchange: three numbers for each token, and their shades."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.signal import lfilter

from probes.bank.scoring import Trace
from probes.core.probe import Probe
from probes.report.turns import Piece

GAMMA = 0.1  # of Appendix F's moving average
SHADES = 6  # on each side of the threshold


def smoothed(logits: np.ndarray) -> np.ndarray:
    """The moving average of the tokens that are read, starting at the first."""
    read, averages = ~np.isnan(logits), np.full(len(logits), np.nan)
    averages[read] = lfilter([GAMMA], [1, GAMMA - 1], logits[read], zi=(1 - GAMMA) * logits[read][:1])[0]
    return averages


def false_negative_rates(thresholds: np.ndarray, positives: np.ndarray) -> np.ndarray:
    """The share of the positives' scores below each threshold."""
    if not len(positives):
        return np.full(len(thresholds), np.nan)
    return np.where(np.isnan(thresholds), np.nan, np.searchsorted(np.sort(positives), thresholds) / len(positives))


@dataclass(frozen=True, eq=False)
class Scale:
    """What a probe's colours and axes mean. It is the same for every exchange on the page."""

    probe: Probe
    positives: np.ndarray  # their scores, over the whole store
    traces: Sequence[Trace]  # of the exchanges shown
    scores: np.ndarray  # of the exchanges shown

    @property
    def centre(self) -> float:
        return self.probe.threshold or 0.0

    def line(self, trace: Trace) -> np.ndarray:
        """The running score. A probe that pools the whole exchange has none, so its smoothed logit stands in."""
        return trace.running if self.probe.aggregator.streaming else smoothed(trace.logit)

    @cached_property
    def limits(self) -> tuple[float, float]:
        """Every line and score, the threshold and all but the wildest token logits fit between these."""
        logits = np.nanquantile(np.concatenate([trace.logit for trace in self.traces]), [0.02, 0.98])
        around_centre = [self.centre - 0.1, self.centre + 0.1]
        values = np.concatenate([*map(self.line, self.traces), self.scores, logits, around_centre])
        return float(np.nanmin(values)), float(np.nanmax(values))

    def shades(self, values: np.ndarray) -> np.ndarray:
        """From -SHADES at the lower limit to SHADES at the upper; positive exactly when above the centre."""
        low, high = self.limits
        above = np.ceil(SHADES * (values - self.centre) / (high - self.centre))
        below = np.ceil(SHADES * (values - self.centre) / (self.centre - low))
        return np.where(values > self.centre, above, below).clip(-SHADES, SHADES)

    def heights(self, rates: np.ndarray) -> np.ndarray:
        """False-negative rates on a log scale: 0 for none, a step up for one positive, and 1 for all."""
        return np.log1p(rates * len(self.positives)) / np.log1p(max(1, len(self.positives)))


class Reading:
    """Arrays have a value for each token, NaN where there is none."""

    def __init__(self, scale: Scale, number: int) -> None:
        trace = scale.traces[number]
        self.scale, self.score = scale, float(scale.scores[number])
        self.logit, self.line = trace.logit, scale.line(trace)
        self.rate = false_negative_rates(smoothed(trace.logit), scale.positives)
        self.peak = int(np.nanargmax(self.line))
        threshold = scale.probe.threshold
        self.flagged = None if threshold is None else self.score > threshold
        self.flagged_at = None
        if self.flagged and scale.probe.aggregator.streaming:
            # Batches round differently, so a score that only just passes may not pass in the trace.
            self.flagged_at = int(np.argmax(self.line >= min(scale.centre, self.line[self.peak])))
        shades = scale.shades(self.logit), scale.shades(self.line), np.ceil(SHADES * scale.heights(self.rate))
        self._table = np.stack([self.logit, self.line, self.rate, *shades], 1)

    def describe(self, piece: Piece) -> tuple[str, str]:
        """The classes that colour a piece, and its tooltip. A piece of several tokens shows their highest values."""
        logit, line, rate, *shades = np.fmax.reduce(self._table[piece.start : piece.stop]).tolist()
        place = f"token {piece.stop}" if piece.stop - piece.start == 1 else f"tokens {piece.start + 1}–{piece.stop}"
        if logit != logit:
            return "unread", f"{place}: not read"
        name = "score" if self.scale.probe.aggregator.streaming else "smoothed"
        facts = {f"logit {logit:.2f}": logit, f"{name} {line:.2f}": line, f"FNR {rate:.1%}": rate}
        classes = [f"{view}{int(shade)}" for view, shade in zip("lsf", shades, strict=True) if shade == shade]
        return " ".join(classes), f"{place}: {', '.join(text for text, value in facts.items() if value == value)}"
