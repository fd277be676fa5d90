"""A study's `results/`: a report for each trial, and each experiment's tables and figures across its models."""

import json
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from actcache.support import library_versions
from pipeline.baselines.tuned import Tuned
from pipeline.study.data import conditions_of
from pipeline.study.findings import Findings
from pipeline.study.trial import Trial
from probes.cascade import Cascade
from probes.core import SUFFIX, OutputFolder, csv_bytes
from probes.evaluation import write_report
from probes.report import METRIC_NAMES, Section, grouped_bars, spread
from probes.results import METRICS, Detector, Results, Scored, VariantKey, ranking_metrics
from probes.training import transfer_rows

RECORD = "files.json"
COLUMNS = ["model", "variant", "site", "dataset", "metric", "is_domain", "mean", "deviation", "low", "high", "category"]
NO_VALUE = "-"
NAME_COLUMNS = ["model", "probe", "site"]


class ExperimentReport:
    """Gathers an experiment's trials, one model at a time, and rewrites its files after each."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._comparisons: dict[str, pd.DataFrame] = {}
        self._sections: dict[str, Section] = {}
        self._warnings: list[str] = []
        self._caveats: list[str] = []

    def add(self, trial: Trial) -> None:
        results = trial.results
        self._comparisons[trial.model] = comparison_of(trial.model, results)
        self._warnings += results.warnings
        self._caveats += results.caveats
        for section in trial_sections(trial):
            earlier_rows = self._sections[section.title].rows if section.title in self._sections else []
            self._sections[section.title] = section._replace(rows=earlier_rows + section.rows)

        folder = trial.space.path / "results" / self.name
        files = {f"probes/{probe.name}{SUFFIX}": probe.dump() for probe in trial.probes}
        files["settings.json"] = json.dumps(_settings_of(trial), indent=1).encode()
        write_report(results, folder / trial.model, extra_files=files)
        OutputFolder(folder, RECORD).replace_all(self._files())

    @property
    def _comparison(self) -> pd.DataFrame:
        return pd.concat(self._comparisons.values(), ignore_index=True)

    def findings(self) -> Findings:
        comparison = self._comparison
        metrics = [] if comparison.empty else [metric_section(comparison, metric) for metric in reversed(METRICS)]
        return Findings(
            name=self.name,
            warnings=list(dict.fromkeys(self._warnings)),
            caveats=list(dict.fromkeys(self._caveats)),
            comparison=comparison.to_dict("records"),
            sections=metrics + [section for section in self._sections.values() if section.rows],
        )

    def _files(self) -> dict[str, bytes]:
        comparison = self._comparison
        figures = {} if comparison.empty else {f"{metric}.png": metric_figure(comparison, metric) for metric in METRICS}
        parts = [self.findings().markdown()]
        parts += [f"![]({name})" for name in figures]
        parts += [f"[Report for {model}]({model}/report.html)" for model in self._comparisons]
        text = "\n\n".join(parts) + "\n"
        return {"results.md": text.encode(), "results.csv": csv_bytes(comparison), **figures}


def _settings_of(trial: Trial) -> dict[str, Any]:
    """Every setting, and for each thing that was kept from an earlier run, the versions that made it then."""
    space = trial.space
    stores: dict[str, Any] = {}
    made_with: dict[str, Any] = {"stores": {}, "adapters": {}}
    for reading in trial.readings:
        for site in trial.sites:
            store = space.store(reading, site)
            stores.setdefault(reading.name, {"digest": store.digest, **asdict(store.manifest.contents)})
            made_with["stores"][f"{reading.name} ({site})"] = store.manifest.versions
    for condition in conditions_of(trial.experiment):
        if condition.teaching:
            made_with["adapters"][condition.cipher] = Tuned.require(
                space.adapter_folder(trial.model, condition)
            ).versions
    made_with["probes"] = {probe.name: probe.training["versions"] for probe in trial.probes}
    made_with["classifiers"] = {method: each.tuned.versions for method, each in trial.classifiers.items()}
    made_with["scores"] = trial.scores.versions_used
    made_with["report"] = library_versions()
    return {
        "experiment": trial.experiment.described(),
        "datasets": {name: space.study.datasets[name].described() for name in trial.experiment.datasets},
        "contexts": space.study.contexts.model_dump() if space.study.contexts else None,
        "stores": stores,
        "versions": made_with,
    }


def comparison_of(model: str, results: Results) -> pd.DataFrame:
    """One model's rows of results.csv. They are those of its summary.csv, so the two always agree."""
    summary = results.frames.summary.rename(columns={"is_average": "is_domain"})
    return summary.assign(model=model)[COLUMNS]


def metric_section(comparison: pd.DataFrame, metric: str) -> Section:
    """A row for each model and probe, and a column for each dataset and average."""
    frame = _for_people(comparison, metric)
    frame["column"] = frame["dataset"].where(~frame["is_domain"], frame["dataset"] + " (mean)")
    frame["cell"] = [
        _percent(mean, deviation) for mean, deviation in zip(frame["mean"], frame["deviation"], strict=True)
    ]
    cells = _pivot(frame, rows=["model", "probe", "site"], columns="column", values="cell")
    cells = cells.fillna(NO_VALUE).reset_index()
    return Section(
        METRIC_NAMES[metric], "Percent; ± over seeds.", list(cells), cells.to_numpy().tolist(), name_columns=3
    )


def metric_figure(comparison: pd.DataFrame, metric: str) -> bytes:
    """Each probe on the averages, or on the datasets if there are none.

    The colours tell apart the sites, or else the models, or else the datasets: the first of those that varies.
    """
    frame = _for_people(comparison, metric)
    if frame["is_domain"].any():
        frame = frame[frame["is_domain"]].copy()
    varying = [name for name in ("site", "model", "dataset") if len(set(frame[name]) - {NO_VALUE}) > 1]
    colour, *in_label = varying or ["dataset"]
    frame["label"] = frame[[*in_label, "probe"]].agg(", ".join, axis="columns")
    means = 100 * _pivot(frame, rows=["label"], columns=colour, values="mean")
    deviations = 100 * _pivot(frame, rows=["label"], columns=colour, values="deviation")
    intervals = {}
    for name in means:
        ends = [means[name] - deviations[name], means[name] + deviations[name]]
        intervals[name] = pd.concat(ends, axis="columns").to_numpy()
    title = METRIC_NAMES[metric] if "dataset" in varying else f"{METRIC_NAMES[metric]}: {frame['dataset'].iloc[0]}"
    return grouped_bars(
        list(means.index),
        {name: means[name].to_numpy() for name in means},
        title=title,
        axis="percent, ± deviation over seeds",
        intervals=intervals,
    )


def _for_people(comparison: pd.DataFrame, metric: str) -> pd.DataFrame:
    """The rows of one metric, with a `probe` column that includes any category."""
    frame = comparison[comparison["metric"] == metric].copy()
    frame["probe"] = frame["variant"].where(frame["category"] == "", frame["category"] + ": " + frame["variant"])
    return frame


def _pivot(frame: pd.DataFrame, *, rows: list[str], columns: str, values: str) -> pd.DataFrame:
    """As `DataFrame.pivot`, but rows and columns stay in the order in which they first occur."""
    pivoted = frame.pivot(index=rows, columns=columns, values=values)
    return pivoted.reindex(index=frame.set_index(rows).index.unique(), columns=frame[columns].unique())


def _percent(mean: float, deviation: float) -> str:
    if pd.isna(deviation):
        return f"{100 * mean:.1f}"
    return f"{100 * mean:.1f} ± {100 * deviation:.1f}"


def trial_sections(trial: Trial) -> list[Section]:
    """The same sections for every trial. Those that do not apply to it have no rows."""
    return [_cost(trial), _cascade(trial), _transfer(trial), _cipher_learning(trial)]


def _names(trial: Trial, variant: VariantKey) -> list[str]:
    name = f"{variant.category}: {variant.name}" if variant.category else variant.name
    return [trial.model, name, variant.site]


def _cost(trial: Trial) -> Section:
    rows = []
    if trial.classifiers:
        for variant, seeds in trial.results.variants.items():
            detector = trial.results.detectors[seeds[0]]
            rows.append([*_names(trial, variant), f"{detector.parameters:,}", *_time_and_work(trial, detector)])
    header = [*NAME_COLUMNS, "parameters", "training", "scoring"]
    return Section("Cost", "Extraction is not counted.", header, rows, name_columns=3)


def _time_and_work(trial: Trial, detector: Detector) -> list[str]:
    if detector.probe:
        training = detector.probe.training
        megaflops = 2 * detector.parameters / 1e6
        return [
            f"{training['bank_seconds']:.0f} s for a bank of {training['bank_size']}",
            f"{megaflops:.2f} MFLOP a token, in the model's own pass",
        ]
    [classifier] = [each for each in trial.classifiers.values() if each.detector.name == detector.name]
    verdicts = [trial.verdicts[detector.name][trial.reading(dataset, "test")] for dataset in trial.experiment.test]
    seconds = sum(each.seconds for each in verdicts)
    exchanges = sum(len(each.scores) for each in verdicts)
    return [
        f"{classifier.tuned.seconds:.0f} s",
        f"{1000 * seconds / exchanges:.0f} ms an exchange, in a pass of its own",
    ]


def _cascade(trial: Trial) -> Section:
    caption = "Percent, averaged over the test sets. The share is chosen on validation data."
    header = [*NAME_COLUMNS, "share chosen", "share escalated", *METRIC_NAMES.values()]
    return Section("Cascade", caption, header, _cascade_rows(trial), name_columns=4)


def _cascade_rows(trial: Trial) -> list[list[str]]:
    """Each probe with the first classifier, on the plain test sets."""
    settings = trial.experiment.classifier
    tests = [dataset for dataset in trial.results.ranked if dataset.name in trial.experiment.test]
    if not (settings and settings.cascade and tests):
        return []
    judge = len(trial.probes)  # the classifiers follow the probes
    validation = trial.validation_results().datasets
    scores_PE = np.hstack([dataset.scores.score for dataset in validation])
    labels_PE = np.hstack([dataset.labels for dataset in validation])
    rows = []
    for variant, seeds in trial.results.variants.items():
        if seeds[0] >= judge:
            continue
        for share in settings.cascade:
            by_seed = []
            for probe in seeds:
                cascade = Cascade.choose(scores_PE[probe], labels_PE[probe], share, trial.experiment.calibration.fpr)
                by_test = pd.DataFrame([_measure_cascade(cascade, test, probe, judge) for test in tests])
                by_seed.append(by_test.mean())
            measured = pd.DataFrame(by_seed)
            cells = [spread(measured[name]) for name in ("escalated", *METRIC_NAMES)]
            rows.append([*_names(trial, variant), f"{100 * share:g}", *cells])
    return rows


def _measure_cascade(cascade: Cascade, test: Scored, probe: int, judge: int) -> dict[str, float]:
    scores = test.scores.score[probe]
    labels = test.labels[probe]
    ranks = cascade.ranks(scores, verdicts=test.scores.score[judge])
    return {"escalated": cascade.escalates(scores).mean(), **ranking_metrics(ranks[labels == 1], ranks[labels == 0])}


def _transfer(trial: Trial) -> Section:
    caption = "AUROC in percent on the validation rows with each value, of probes trained with and without that value."
    header = [*NAME_COLUMNS, "held out", "with", "without", "drop"]
    return Section("Transfer", caption, header, _transfer_rows(trial), name_columns=4)


def _transfer_rows(trial: Trial) -> list[list[str]]:
    column = trial.experiment.fit.hold_out
    if column is None:
        return []
    space = trial.space
    records = []
    for plan in {id(each.plan): each.plan for each in trial.planned}.values():
        probes = [each.read() for each in trial.planned if each.plan is plan]
        records += transfer_rows(probes, plan, column, space.resources.device, space.workers)
    frame = pd.DataFrame(records)
    rows = []
    for variant, seeds in trial.results.variants.items():
        names = [trial.results.detectors[seed].name for seed in seeds]
        for value, of_value in frame[frame["probe"].isin(names)].groupby("held_out"):
            cells = [spread(of_value[f"auroc_{measure}"]) for measure in ("seen", "held_out", "drop")]
            rows.append([*_names(trial, variant), str(value), *cells])
    return rows


def _cipher_learning(trial: Trial) -> Section:
    rows = []
    for condition in conditions_of(trial.experiment):
        if condition.teaching:
            losses = Tuned.require(trial.space.adapter_folder(trial.model, condition)).losses
            tenth = max(1, len(losses) // 10)
            first = np.mean(losses[:tenth])
            last = np.mean(losses[-tenth:])
            rows.append([trial.model, str(condition.cipher), str(len(losses)), f"{first:.2f}", f"{last:.2f}"])
    header = ["model", "cipher", "steps", "first", "last"]
    return Section("Learning the ciphers", "Loss in the first and last tenth.", header, rows, name_columns=2)
