"""One trial's rows of the tables in results.md, beyond the metrics."""

import numpy as np
import pandas as pd

from pipeline.baselines.tuned import Tuned
from pipeline.study.readings import Reading, conditions_of
from pipeline.study.trial import Trial
from probes.cascade import Cascade
from probes.report import METRIC_NAMES, Section, spread
from probes.results import Detector, Scored, Variant, ranking_metrics
from probes.training import transfer_rows

NAME_COLUMNS = ["model", "probe", "site"]


def trial_sections(trial: Trial) -> list[Section]:
    """The same sections for every trial. Those that do not apply to it have no rows."""
    return [_cost(trial), _cascade(trial), _transfer(trial), _cipher_learning(trial)]


def _names(trial: Trial, variant: Variant) -> list[str]:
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
    verdicts = [trial.verdicts[detector.name][Reading(trial.model, dataset)] for dataset in trial.experiment.test]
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
