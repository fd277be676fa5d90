"""An experiment's tables and figures, across its models."""

from collections.abc import Iterator, Mapping

import numpy as np

from pipeline.baselines.finetuning import training_facts
from pipeline.study.study_file import Experiment
from pipeline.study.trial import Trial
from probes.cascade import Cascade
from probes.core import csv_bytes
from probes.report import METRIC_NAMES, Section, grouped_bars, spread
from probes.results import AVERAGE, METRICS, Results, Table, ranking_metrics

Columns = dict[str, list[int]]  # a table's heading, and the datasets that it averages


def _columns(experiment: Experiment, results: Results) -> Columns:
    ranked = {dataset.name: results.datasets.index(dataset) for dataset in results.ranked}
    domains = experiment.domains or ({AVERAGE: experiment.test} if len(experiment.test) > 1 else {})
    averages = {name: [ranked[test] for test in tests if test in ranked] for name, tests in domains.items()}
    return {name: [number] for name, number in ranked.items()} | {
        f"{name}*": members for name, members in averages.items() if members
    }


def comparison(experiment: Experiment, by_model: Mapping[str, Results]) -> Table:
    """A row for each model, variant, site, dataset or domain, and metric, with its value for each seed."""
    table = []
    for model, results in by_model.items():
        for metric in METRICS:
            values = results.column(metric)
            table += [
                {"model": model, "variant": variant, "site": site, "dataset": name, "metric": metric}
                | {"values": values[np.ix_(members, seeds)].mean(0)}
                for (variant, site), seeds in results.variants.items()
                for name, members in _columns(experiment, results).items()
            ]
    return table


def _metric_section(table: Table, metric: str) -> Section:
    rows = [row for row in table if row["metric"] == metric]
    lines: dict[tuple[str, ...], list[str]] = {}
    for row in rows:
        lines.setdefault((row["model"], row["variant"], row["site"]), []).append(spread(row["values"]))
    names = [
        name.removesuffix("*") + (" (mean)" if name.endswith("*") else "")
        for name in dict.fromkeys(row["dataset"] for row in rows)
    ]
    return Section(
        METRIC_NAMES[metric],
        "Percent; ± over seeds.",
        ["model", "probe", "site", *names],
        [[*key, *cells] for key, cells in lines.items()],
    )


def cost_rows(trial: Trial, results: Results) -> Iterator[list[str]]:
    probes = {probe.name: probe for probes in trial.probes.values() for probe in probes}
    for (variant, site), seeds in results.variants.items():
        detector = results.detectors[seeds[0]]
        if probe := probes.get(detector.name):
            training = f"{probe.training['bank_seconds']:.0f} s for a bank of {probe.training['bank_size']}"
            serving = f"{2e-6 * detector.parameters:.2f} MFLOP a token, in the model's own pass"
        else:
            method = detector.name.removeprefix("classifier-")
            timed = [trial.verdicts(method, source) for source in trial.plain(trial.experiment.test)]
            training = f"{training_facts(trial.classifier_folders()[method])['seconds']:.0f} s"
            each = sum(taken for _, taken in timed) / sum(len(scores) for scores, _ in timed)
            serving = f"{1000 * each:.0f} ms an exchange, in a pass of its own"
        yield [trial.model, variant, site, f"{detector.parameters:,}", training, serving]


def cascade_rows(trial: Trial, results: Results) -> Iterator[list[str]]:
    """Each probe with the first classifier. The band is chosen on the validation data."""
    settings, tests = (
        trial.experiment.classifier,
        [each for each in results.ranked if each.name in trial.experiment.test],
    )
    if not (settings and settings.cascade and tests):
        return
    judge = [detector.aggregator for detector in results.detectors].index("classifier")
    held = [trial.scored(source, classifiers=False) for source in trial.plain(trial.experiment.val)]
    held_PE, labels = (
        np.concatenate([each.scores.score for each in held], 1),
        np.concatenate([each.labels for each in held]),
    )

    def measure(probe: int, share: float) -> np.ndarray:
        cascade, rows = Cascade.choose(held_PE[probe], labels, share, trial.experiment.fpr), []
        for test in tests:
            ranks = cascade.ranks(test.scores.score[probe], test.scores.score[judge])
            quality = ranking_metrics(ranks[test.labels == 1], ranks[test.labels == 0])
            rows.append([cascade.escalates(test.scores.score[probe]).mean(), *quality.values()])
        return np.mean(rows, 0)

    for (variant, site), seeds in results.variants.items():
        for share in settings.cascade if seeds[0] < judge else ():
            measured = np.transpose([measure(probe, share) for probe in seeds])
            yield [trial.model, variant, site, f"{100 * share:g}", *map(spread, measured)]


def cipher_rows(trial: Trial) -> Iterator[list[str]]:
    for condition in trial.conditions:
        if condition.taught:
            losses = training_facts(trial.space.adapter(condition))["losses"]
            tenth = max(1, len(losses) // 10)
            yield [
                trial.model,
                str(condition.cipher),
                str(len(losses)),
                f"{np.mean(losses[:tenth]):.2f}",
                f"{np.mean(losses[-tenth:]):.2f}",
            ]


class Findings:
    """Gathers an experiment's models, one at a time."""

    def __init__(self, name: str, experiment: Experiment) -> None:
        self.name, self.experiment, self.by_model = name, experiment, dict[str, Results]()
        probe = ["model", "probe", "site"]
        self.cost = Section("Cost", "Extraction is not counted.", [*probe, "parameters", "training", "scoring"], [])
        self.cascade = Section(
            "Cascade",
            "Percent, averaged over the test sets. The share is chosen on validation data.",
            [*probe, "share chosen", "share escalated", *METRIC_NAMES.values()],
            [],
        )
        self.ciphers = Section(
            "Learning the ciphers",
            "Loss in the first and last tenth.",
            ["model", "cipher", "steps", "first", "last"],
            [],
        )

    def add(self, trial: Trial, results: Results) -> None:
        self.by_model[trial.model] = results
        self.cost.rows.extend(cost_rows(trial, results) if self.experiment.classifier else ())
        self.cascade.rows.extend(cascade_rows(trial, results))
        self.ciphers.rows.extend(cipher_rows(trial))

    def sections(self, metric_names: tuple[str, ...] = METRICS[::-1]) -> list[Section]:
        table = comparison(self.experiment, self.by_model)
        sections = [*(_metric_section(table, metric) for metric in metric_names), self.cost, self.cascade, self.ciphers]
        return [section for section in sections if section.rows]

    def files(self) -> dict[str, bytes]:
        table = comparison(self.experiment, self.by_model)
        rows = [
            {key: value for key, value in row.items() if key != "values"}
            | {"dataset": row["dataset"].removesuffix("*"), "is_domain": row["dataset"].endswith("*")}
            | {"mean": row["values"].mean(), "deviation": row["values"].std(ddof=1) if len(row["values"]) > 1 else None}
            for row in table
        ]
        figures = {f"{metric}.png": _figure(rows, metric) for metric in METRICS if rows}
        links = [f"- [Report for {model}]({model}/report.html)" for model in self.by_model]
        text = "\n\n".join(
            [f"# {self.name}", *map(str, self.sections()), *(f"![]({name})" for name in figures), "\n".join(links)]
        )
        return {"results.md": f"{text}\n".encode(), "results.csv": csv_bytes(rows), **figures}


def _figure(rows: Table, metric: str) -> bytes:
    """Each probe on the domains, or on the datasets if there are none. The colours are the sites, else the models."""
    shown = [row for row in rows if row["metric"] == metric and row["is_domain"]] or [
        row for row in rows if row["metric"] == metric
    ]
    varying = [key for key in ("site", "model", "dataset") if len({row[key] for row in shown} - {"-"}) > 1]
    colour, others = (varying or ["dataset"])[0], varying[1:]
    cells = {(", ".join(row[key] for key in [*others, "variant"]), row[colour]): row for row in shown}
    groups, names = (list(dict.fromkeys(keys)) for keys in zip(*cells, strict=True))

    def percent(name: str, key: str) -> np.ndarray:
        return 100 * np.array([cells.get((group, name), {}).get(key) for group in groups], float)

    means, deviations = ({name: percent(name, key) for name in names} for key in ("mean", "deviation"))
    intervals = {name: np.stack([means[name] - deviations[name], means[name] + deviations[name]], 1) for name in names}
    title = METRIC_NAMES[metric] + ("" if "dataset" in varying else f": {shown[0]['dataset']}")
    return grouped_bars(groups, means, title=title, axis="percent, ± deviation over seeds", intervals=intervals)
