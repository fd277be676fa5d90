"""ROC curves on a logarithmic axis: the guard's, with its threshold, and those of the leading variants."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from probes.report.listing import leaders
from probes.report.plots import BLACK, COLOURS, ORANGE, Picture, finish, plot
from probes.report.verdicts import false_alarm_target
from probes.results import Results
from probes.results.metrics import true_positive_rates
from probes.results.scored import Sides

STEPS = 400  # of a curve, at most


class Threshold(NamedTuple):
    fpr: float
    tpr: float
    target: float | None


def _draw_curve(axes: Axes, seeds: Sequence[Sides], lowest: float, colour: str, rank: int) -> Artist:
    count = len(seeds[0].negatives)
    alarms = np.append(0, np.unique(np.geomspace(1, count, STEPS).round().astype(int)))
    rates = np.mean([true_positive_rates(sides.positives, sides.negatives, alarms) for sides in seeds], axis=0)
    fprs = np.maximum(alarms / count, lowest)
    return axes.step(fprs, 100 * rates, where="post", color=colour, zorder=3 - rank / 100)[0]


@plot
def _roc(axes: Axes, title: str, curves: Mapping[str, Sequence[Sides]], threshold: Threshold | None = None) -> None:
    """Each curve is the mean over its seeds. The left edge stands for no false alarm."""
    negatives = max(len(seeds[0].negatives) for seeds in curves.values())
    lowest = min(1e-3, 0.5 / negatives)
    legend = {}
    for rank, (name, seeds) in enumerate(curves.items()):
        if seeds[0].has_both:
            legend[name] = _draw_curve(axes, seeds, lowest, colour=COLOURS[rank % len(COLOURS)], rank=rank)
    if threshold:
        point = axes.plot(max(threshold.fpr, lowest), 100 * threshold.tpr, "o", color=ORANGE, zorder=4, clip_on=False)
        legend["its threshold"] = point[0]
    if threshold and threshold.target:
        legend["its target"] = axes.axvline(threshold.target, color=BLACK, linestyle="--", linewidth=1)
    axes.axvspan(lowest, 1 / negatives, color=BLACK, alpha=0.06, linewidth=0)
    axes.set_xscale("log")
    ticks = [10.0**power for power in range(-7, 1) if 10.0**power >= lowest]
    axes.set_xticks(ticks, [f"{100 * tick:g}%" for tick in ticks])
    axes.minorticks_off()
    axes.set(xlim=(lowest, 1), ylim=(-1, 101), xlabel="False-positive rate", ylabel="True-positive rate, %")
    axes.grid()
    finish(axes, title, legend)


def guard_curves(results: Results) -> Iterator[Picture]:
    """Without thresholds, several probes are not yet one detector, so each gets its own curve."""
    guard = results.guard
    if guard is None:
        return
    for dataset in results.ranked:
        title = f"ROC of the guard: {dataset.name}"
        sides = guard.sides(dataset)
        if not sides.has_both:
            continue
        if guard.threshold is None:
            curves = {results.detectors[number].key.full_label: [dataset.sides(number)] for number in guard.numbers}
            yield Picture(title, _roc(title, curves))
            continue
        threshold = Threshold(
            fpr=float(np.mean(sides.negatives > guard.threshold)),
            tpr=float(np.mean(sides.positives > guard.threshold)),
            target=false_alarm_target(guard),
        )
        yield Picture(title, _roc(title, {"the guard": [sides]}, threshold))


def variant_curves(results: Results) -> Iterator[Picture]:
    if results.guard and len(results.detectors) == 1:
        return
    for dataset in results.ranked:
        title = f"ROC: {dataset.name}"
        curves = {
            variant.full_label: [dataset.sides(seed) for seed in results.variants[variant]]
            for variant in leaders(results)
        }
        if any(seeds[0].has_both for seeds in curves.values()):
            yield Picture(title, _roc(title, curves))
