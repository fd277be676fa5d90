"""Quality by layer and site, for runs with a probe on each layer."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from probes.report.plots import COLOURS, Picture, finish, plot
from probes.report.sections import METRIC_NAMES
from probes.results import Results

MOST_KINDS = 9  # of probes, each with two plots


def by_layer(results: Results) -> pd.DataFrame:
    """The overall rows of the summary that are about single layers, with their `run`, `family` and `layer`."""
    facts = [(*each.key, each.run, each.family, each.layer) for each in results.detectors if each.layer is not None]
    layers = pd.DataFrame(facts, columns=["variant", "site", "category", "run", "family", "layer"]).drop_duplicates()
    summary = results.frames.summary
    return summary[summary["dataset"] == results.overall].merge(layers, on=["variant", "site", "category"])


@plot
def _layers(axes: Axes, title: str, rows: pd.DataFrame, metric: str) -> None:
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
    bottom, top = axes.get_ylim()
    axes.set_ylim(max(bottom, 0), min(top, 100))
    axes.grid()
    finish(axes, title, legend)


def layer_curves(results: Results) -> Iterator[Picture]:
    """For each of the leading kinds of probe, a line for each site: in log-space AUROC, and in AUROC."""
    highest_first = by_layer(results).sort_values("mean", ascending=False)
    kinds = list(highest_first.groupby(["category", "run", "family"], sort=False))
    for names, rows in kinds[:MOST_KINDS]:
        for metric in ("log_auroc", "auroc"):
            title = f"{METRIC_NAMES[metric]} by layer: {', '.join(filter(None, names))}"
            yield Picture(title, _layers(title, rows[rows["metric"] == metric], metric))
