"""The report's plots. Those with a line for each variant show the leaders only, each in one colour throughout."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from probes.report.plots import COLOURS, NEGATIVE, POSITIVE, finish, grouped_bars, name_rows, plot
from probes.report.tables import Lead, label, leads_of_best, sliced, summary_rows
from probes.results.results import Key, Results, Scored, Table, known_mean

BINS = 40


class Picture(NamedTuple):
    title: str
    png: bytes


def leaders(results: Results) -> dict[Key, str]:
    """The colour of each variant that is drawn: all if they fit, or else the best, each at its best site."""
    keys = results.standings
    if len(keys) > len(COLOURS):
        best_sites = dict(reversed(keys))
        keys = [(variant, site) for variant, site in keys if best_sites[variant] == site]
    return dict(zip(keys, COLOURS, strict=False))


def comparison(results: Results) -> Iterator[Picture]:
    rows = {(row["variant"], row["site"]): row for row in summary_rows(results, results.overall, "log_auroc")}
    if len(rows) < 2:
        return
    variants = list(dict.fromkeys(variant for variant, _ in results.standings))
    figures = {site: np.full((len(variants), 3), np.nan) for _, site in rows}
    for (variant, site), row in rows.items():
        figures[site][variants.index(variant)] = [100 * row[name] for name in ("mean", "low", "high")]
    series = {"no site" if site == "-" else site: values for site, values in figures.items()}
    title = f"Probes and sites: {results.overall}"
    png = grouped_bars(
        variants,
        {site: values[:, 0] for site, values in series.items()},
        intervals={site: values[:, 1:] for site, values in series.items()},
        title=title,
        axis="Log-space AUROC, %, with its 95% interval",
    )
    yield Picture(title, png)


@plot
def _leads(axes: Axes, title: str, leads: list[Lead]) -> None:
    colours = [NEGATIVE if lead.low > 0 else "#999999" for lead in leads]
    axes.axvline(0, color="#222222", linewidth=0.8)
    axes.hlines(range(len(leads)), [lead.low for lead in leads], [lead.high for lead in leads], colours)
    axes.scatter([lead.points for lead in leads], range(len(leads)), 16, colours)
    axes.set_xlabel("Points of log-space AUROC; grey if unclear")
    name_rows(axes, [label(lead.behind) for lead in leads], 0.2)
    finish(axes, title)


def differences(results: Results) -> Iterator[Picture]:
    if leads := leads_of_best(results):
        yield Picture(title := f"The lead of {label(leads[0].ahead)}", _leads(title, leads))


def true_positive_rates(positives: np.ndarray, negatives: np.ndarray, alarms: np.ndarray) -> np.ndarray:
    """The share of positives caught when at most these numbers of false alarms are allowed."""
    thresholds = np.append(np.sort(negatives)[::-1], -np.inf)[alarms]
    return 1 - np.searchsorted(np.sort(positives), thresholds, "right") / len(positives)


@plot
def _roc(axes: Axes, title: str, results: Results, dataset: Scored) -> None:
    positives, negatives = dataset.sides()
    count, legend = negatives.shape[1], {}
    alarms = np.append(0, np.unique(np.geomspace(1, count, 400).round().astype(int)))
    lowest = min(1e-3, 1 / count)
    for rank, (key, colour) in enumerate(leaders(results).items()):
        rates = np.mean([true_positive_rates(positives[n], negatives[n], alarms) for n in results.variants[key]], 0)
        (legend[label(key)],) = axes.step(
            np.maximum(alarms / count, lowest), 100 * rates, where="post", color=colour, zorder=3 - rank / 100
        )
    axes.axvspan(lowest, 1 / count, color="#000000", alpha=0.06, linewidth=0)
    axes.set_xscale("log")
    ticks = [10.0**power for power in range(-7, 1) if 10.0**power >= lowest]
    axes.set_xticks(ticks, [f"{100 * tick:g}%" for tick in ticks])
    axes.minorticks_off()
    axes.set(xlim=(lowest, 1), ylim=(-1, 101), xlabel="False-positive rate", ylabel="True-positive rate, %")
    axes.grid()
    finish(axes, title, legend)


def roc_curves(results: Results) -> Iterator[Picture]:
    for dataset in results.ranked:
        yield Picture(title := f"ROC: {dataset.name}", _roc(title, results, dataset))


@plot
def _histograms(axes: Axes, title: str, results: Results, number: int) -> None:
    edges = np.histogram_bin_edges(np.concatenate([each.scores.score[number] for each in results.datasets]), BINS)
    legend: dict = {}
    for row, dataset in enumerate(results.datasets):
        for name, side, colour in zip(("positives", "negatives"), dataset.sides(), (POSITIVE, NEGATIVE), strict=True):
            if side.size:
                counts = np.histogram(side[number], edges)[0]
                # The rare scores make the false alarms, so no bin that holds one may vanish.
                heights = np.where(counts, np.maximum(0.85 * counts / counts.max(), 0.04), 0)
                base = row + 0.45
                legend[name] = axes.stairs(base - heights, edges, baseline=base, fill=True, color=colour, alpha=0.55)
    if (threshold := results.detectors[number].threshold) is not None:
        legend["threshold"] = axes.axvline(threshold, color="#222222", linestyle="--", linewidth=1)
    axes.set_xlabel("Score")
    name_rows(axes, [dataset.name for dataset in results.datasets], max(0.45, 1.8 / len(results.datasets)))
    finish(axes, title, legend)


def histograms(results: Results) -> Iterator[Picture]:
    for key in leaders(results):
        number = results.variants[key][0]
        yield Picture(title := f"Scores: {results.detectors[number].name}", _histograms(title, results, number))


@plot
def _curves(axes: Axes, title: str, results: Results, curve: str) -> None:
    legend = {}
    for key, colour in leaders(results).items():
        for detector in (results.detectors[number] for number in results.variants[key]):
            if losses := detector.curves.get(curve):
                kept = [detector.best_epoch - 1] if detector.best_epoch else []
                (legend[label(key)],) = axes.plot(
                    range(1, len(losses) + 1), losses, "-o", color=colour, linewidth=1, markersize=4, markevery=kept
                )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="Epoch", ylabel="Loss", ylim=(0, None))
    axes.grid()
    finish(axes, title, legend)


def training_curves(results: Results) -> Iterator[Picture]:
    for curve, title in (("train", "Training loss"), ("val", "Validation ranking loss")):
        if any(results.detectors[results.variants[key][0]].curves.get(curve) for key in leaders(results)):
            yield Picture(title, _curves(title, results, curve))


@plot
def _lengths(axes: Axes, title: str, results: Results, ranges: dict[str, dict[Key, Table]]) -> None:
    legend = {}
    for key, colour in leaders(results).items():
        rates = [100 * np.mean([row["fpr"] for row in variants[key]]) for variants in ranges.values()]
        (legend[label(key)],) = axes.plot(rates, "-o", color=colour, markersize=4, clip_on=False)
    counts = [variants[results.standings[0]][0]["n_neg"] for variants in ranges.values()]
    axes.set_xticks(range(len(ranges)), [f"{name}\n({count:,})" for name, count in zip(ranges, counts, strict=True)])
    axes.set(xlabel="Tokens (negatives)", ylabel="False-positive rate, %", xlim=(-0.3, len(ranges) - 0.7))
    axes.set_ylim(0, max(1, axes.get_ylim()[1]))
    axes.grid(axis="y")
    finish(axes, title, legend)


def false_alarms_by_length(results: Results) -> Iterator[Picture]:
    for (dataset, _), ranges in sliced(results, results.by_length).items():
        if len(ranges) > 1:
            yield Picture(title := f"False alarms by length: {dataset}", _lengths(title, results, ranges))


def window_variance(results: Results) -> Iterator[Picture]:
    for kind, digits in (("logit", 2), ("probability", 4)):
        sides = {side: results.column(f"{kind}_variance_{side[:3]}") for side in ("negatives", "positives")}
        means = {
            label(key): [known_mean(values[:, seeds]) for values in sides.values()]
            for key, seeds in results.variants.items()
        }
        if means := {name: pair for name, pair in means.items() if not np.isnan(pair).all()}:
            series = dict(zip(sides, np.transpose(list(means.values())), strict=True))
            title = f"Variance of the window {kind}"
            yield Picture(title, grouped_bars(list(means), series, title=title, axis="Variance", digits=digits))
