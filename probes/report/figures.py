"""The plots of the report. Those with a line for each variant show the leaders only."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from actcache.data import ALONE, CONTEXT
from probes.report.plots import BLACK, BLUE, COLOURS, GREY, ORANGE, Picture, finish, grouped_bars, name_rows, plot
from probes.report.sections import METRIC_NAMES
from probes.report.tables import Lead, Listing, leaders, leads, pairs_with_chosen
from probes.results import Detector, Results
from probes.results.metrics import true_positive_rates
from probes.results.review import WHOLE_CHATS, GuardReview
from probes.results.scored import NO_SITE, ByClass

BINS = 40
STEPS = 400  # of a curve, at most
MOST_KINDS = 9  # of probes, each with two plots


def comparison(listing: Listing) -> Iterator[Picture]:
    """A group of bars for each variant, with a colour for each site."""
    results = listing.results
    summary = listing.rows_of(results.frames.summary)
    rows = summary[(summary["dataset"] == results.overall) & (summary["metric"] == "log_auroc")]
    if len(rows) < 2:
        return
    names = list(dict.fromkeys(variant.name for variant in listing.variants))
    means = {}
    intervals = {}
    for site, of_site in rows.groupby("site"):
        percent = 100 * of_site.set_index("variant")[["mean", "low", "high"]].reindex(names)
        series = "no site" if site == NO_SITE else site
        means[series] = percent["mean"]
        intervals[series] = percent[["low", "high"]]
    title = listing.titled(f"Probes and sites: {results.overall}")
    axis = "Log-space AUROC, %, with its 95% interval"
    yield Picture(title, grouped_bars(names, means, intervals=intervals, title=title, axis=axis))


@plot
def _leads(axes: Axes, title: str, over: Mapping[str, Lead]) -> None:
    axes.axvline(0, color=BLACK, linewidth=0.8)
    for row, lead in enumerate(over.values()):
        colour = BLUE if lead.is_clear else GREY
        axes.hlines(row, lead.low, lead.high, colors=colour)
        axes.plot(lead.points, row, "o", color=colour, markersize=4)
    axes.set_xlabel("Points of log-space AUROC; grey if unclear")
    name_rows(axes, list(over), row_inches=0.2)
    finish(axes, title)


def differences(listing: Listing) -> Iterator[Picture]:
    """The lead of the probe to deploy over each of the others."""
    known = leads(listing.results, "log_auroc")
    over = {pair.second.label: known[pair] for pair in pairs_with_chosen(listing) if pair in known}
    if listing.chosen and over:
        title = listing.titled(f"The lead of {listing.chosen[-1].label}")
        yield Picture(title, _leads(title, over))


def _draw_histogram(axes: Axes, scores: np.ndarray, edges: np.ndarray, row: int, colour: str) -> Artist:
    counts, _ = np.histogram(scores.clip(edges[0], edges[-1]), edges)
    # The rare scores make the false alarms, so no bin that holds one may vanish.
    heights = np.where(counts > 0, np.maximum(0.85 * counts / counts.max(), 0.06), 0)
    base = row + 0.45
    return axes.stairs(base - heights, edges, baseline=base, fill=True, color=colour, alpha=0.55)


def _bin_edges(scores: np.ndarray, threshold: float | None) -> np.ndarray:
    """The threshold is one of them, so that no bar stands on both of its sides."""
    anchor = threshold if threshold is not None and np.isfinite(threshold) else 0.0
    known = np.append(scores[np.isfinite(scores)], anchor)  # a row of which nothing is read scores minus infinity
    width = np.ptp(known) / BINS or 1.0
    steps = (known - anchor) / width
    return anchor + width * np.arange(np.ceil(steps.min()) - 1, np.floor(steps.max()) + 2)


@plot
def _histograms(
    axes: Axes, title: str, rows: Mapping[str, ByClass], threshold: float | None, axis: str = "Score"
) -> None:
    edges = _bin_edges(np.concatenate([scores for sides in rows.values() for scores in sides]), threshold)
    legend = {}
    for row, sides in enumerate(rows.values()):
        if len(sides.positives):
            legend["to flag"] = _draw_histogram(axes, sides.positives, edges, row, ORANGE)
        if len(sides.negatives):
            legend["benign"] = _draw_histogram(axes, sides.negatives, edges, row, BLUE)
    if threshold is not None:
        legend["threshold"] = axes.axvline(threshold, color=BLACK, linestyle="--", linewidth=1)
    axes.set_xlabel(axis)
    name_rows(axes, list(rows), row_inches=max(0.42, 1.8 / len(rows)))
    finish(axes, title, legend)


def histograms(results: Results) -> Iterator[Picture]:
    for variant in leaders(results):
        number = results.variants[variant][0]
        title = f"Scores: {results.detectors[number].name}"
        rows = {dataset.name: dataset.sides(number) for dataset in results.datasets}
        yield Picture(title, _histograms(title, rows, results.detectors[number].threshold))


def guard_histograms(review: GuardReview) -> Iterator[Picture]:
    """On one scale: each dataset, with its rows in context and its whole chats apart, and what set the threshold."""
    kinds = review.rows["placement"].map({ALONE: "", CONTEXT: WHOLE_CHATS}).fillna("in context")
    rows = {}
    for dataset, lines in review.rows.groupby("dataset", sort=False):
        for kind, members in lines.groupby(kinds):
            name = f"{dataset} ({kind})" if kind else dataset
            rows[name] = ByClass.of(members["score"].to_numpy(), members["label"].to_numpy())
    is_alone = len(review.guard.members) == 1
    benign_scores = review.guard.probes[0].benign_scores if is_alone and review.guard.probes else None
    if benign_scores is not None:
        rows["rows that set the threshold"] = ByClass(positives=np.empty(0), negatives=np.asarray(benign_scores))
    if rows:
        title = "Scores of the guard"
        axis = "Score" if is_alone else "Highest lead of a probe over its threshold"
        yield Picture(title, _histograms(title, rows, review.guard.threshold, axis))


def _losses(detector: Detector, curve: str) -> list[float]:
    return detector.probe.training.get("curves", {}).get(curve, []) if detector.probe else []


@plot
def _curves(axes: Axes, title: str, results: Results, curve: str) -> None:
    legend = {}
    for variant, colour in zip(leaders(results), COLOURS, strict=False):
        for number in results.variants[variant]:
            detector = results.detectors[number]
            losses = _losses(detector, curve)
            if not (losses and detector.probe):
                continue
            epochs = np.arange(1, len(losses) + 1)
            is_kept = epochs == detector.probe.training.get("best_epoch")
            lines = axes.plot(epochs, losses, "-o", color=colour, linewidth=1, markersize=4, markevery=is_kept)
            legend[variant.full_label] = lines[0]
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="Epoch", ylabel="Loss", ylim=(0, None))
    axes.grid()
    finish(axes, title, legend)


def training_curves(results: Results) -> Iterator[Picture]:
    first_seeds = [results.first_seed(variant) for variant in leaders(results)]
    for curve, title in {"train": "Training loss", "val": "Validation ranking loss"}.items():
        if any(_losses(detector, curve) for detector in first_seeds):
            yield Picture(title, _curves(title, results, curve))


@plot
def _lengths(axes: Axes, title: str, results: Results, rows: pd.DataFrame) -> None:
    highest = 100 * results.frames.by_length["fpr"].max()  # of all datasets, whose plots share a scale
    negatives = rows.groupby("value", sort=False)["n_neg"].max()
    rates = 100 * rows.groupby(["variant", "site", "category", "value"])["fpr"].mean()
    legend = {}
    for variant, colour in zip(leaders(results), COLOURS, strict=False):
        by_range = [rates[(*variant, value)] for value in negatives.index]
        legend[variant.full_label] = axes.plot(by_range, "-o", color=colour, markersize=4, clip_on=False)[0]
    axes.set_xticks(range(len(negatives)), [f"{value}\n({count:,})" for value, count in negatives.items()])
    axes.set(xlabel="Tokens (negatives)", ylabel="False-positive rate, %", xlim=(-0.3, len(negatives) - 0.7))
    axes.set_ylim(0, max(1, 1.05 * highest))
    axes.grid(axis="y")
    finish(axes, title, legend)


def false_alarms_by_length(results: Results) -> Iterator[Picture]:
    for dataset, rows in results.frames.by_length.groupby("dataset", sort=False):
        if rows["value"].nunique() > 1:
            title = f"False alarms by length: {dataset}"
            yield Picture(title, _lengths(title, results, rows))


def window_variance(results: Results) -> Iterator[Picture]:
    variants = results.frames.metrics.groupby(["variant", "site", "category"])
    shown = [variant for listing in Listing.each(results) for variant in listing.variants]
    for kind, digits in {"logit": 2, "probability": 4}.items():
        columns = {f"{kind}_variance_neg": "negatives", f"{kind}_variance_pos": "positives"}
        means = variants[list(columns)].mean().loc[shown].rename(columns=columns)
        means = means.set_axis([variant.full_label for variant in shown]).dropna(how="all")
        if not means.empty:
            title = f"Variance of the window {kind}"
            png = grouped_bars(list(means.index), dict(means.items()), title=title, axis="Variance", digits=digits)
            yield Picture(title, png)


class Threshold(NamedTuple):
    fpr: float
    tpr: float
    target: float | None


def _draw_curve(axes: Axes, seeds: Sequence[ByClass], lowest: float, colour: str, rank: int) -> Artist:
    count = len(seeds[0].negatives)
    alarms = np.append(0, np.unique(np.geomspace(1, count, STEPS).round().astype(int)))
    rates = np.mean([true_positive_rates(sides.positives, sides.negatives, alarms) for sides in seeds], axis=0)
    fprs = np.maximum(alarms / count, lowest)
    return axes.step(fprs, 100 * rates, where="post", color=colour, zorder=3 - rank / 100)[0]


@plot
def _roc(
    axes: Axes,
    title: str,
    results: Results,
    curves: Mapping[str, Sequence[ByClass]],
    threshold: Threshold | None = None,
) -> None:
    """Each curve is the mean over its seeds. The left edge stands for no false alarm."""
    negatives = max(len(seeds[0].negatives) for seeds in curves.values())
    most_negatives = max((dataset.labels == 0).sum(axis=1).max() for dataset in results.ranked)
    lowest = min(1e-3, 0.5 / most_negatives)  # the same for all datasets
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
            yield Picture(title, _roc(title, results, curves))
            continue
        threshold = Threshold(
            fpr=float(np.mean(sides.negatives > guard.threshold)),
            tpr=float(np.mean(sides.positives > guard.threshold)),
            target=guard.fpr,
        )
        yield Picture(title, _roc(title, results, {"the guard": [sides]}, threshold))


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
            yield Picture(title, _roc(title, results, curves))


def by_layer(results: Results) -> pd.DataFrame:
    """The overall rows of the summary that are about single layers, with their `run`, `family` and `layer`."""
    facts = [(*each.key, each.run, each.family, each.layer) for each in results.detectors if each.layer is not None]
    layers = pd.DataFrame(facts, columns=["variant", "site", "category", "run", "family", "layer"]).drop_duplicates()
    summary = results.frames.summary
    return summary[summary["dataset"] == results.overall].merge(layers, on=["variant", "site", "category"])


@plot
def _layers(axes: Axes, title: str, rows: pd.DataFrame, metric: str, lowest: float) -> None:
    legend = {}
    for number, (site, points) in enumerate(rows.sort_values("layer").groupby("site")):
        colour = COLOURS[number % len(COLOURS)]
        layers = points["layer"].astype(int)
        mean = 100 * points["mean"]
        deviation = 100 * points["deviation"]
        legend[site] = axes.plot(layers, mean, "-o", color=colour, markersize=3, clip_on=False)[0]
        axes.fill_between(layers, mean - deviation, mean + deviation, color=colour, alpha=0.15, linewidth=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Layer", ylabel=f"{METRIC_NAMES[metric]}, %")
    axes.set_ylim(max(100 * lowest - 2, 0), 100)
    axes.grid()
    finish(axes, title, legend)


def layer_curves(results: Results) -> Iterator[Picture]:
    """For each of the leading kinds of probe, a line for each site: in log-space AUROC, and in AUROC."""
    highest_first = by_layer(results).sort_values("mean", ascending=False)
    kinds = list(highest_first.groupby(["category", "run", "family"], sort=False))
    for metric in ("log_auroc", "auroc"):
        lowest = highest_first.loc[highest_first["metric"] == metric, "mean"].min()
        for names, rows in kinds[:MOST_KINDS]:
            title = f"{METRIC_NAMES[metric]} by layer: {', '.join(filter(None, names))}"
            yield Picture(title, _layers(title, rows[rows["metric"] == metric], metric, lowest))
