"""Mistakes that would otherwise show only after hours of extraction or training."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import get_args

import numpy as np

from actcache import Store, UserError
from actcache.data import Row
from actcache.settings import SITES, check_choice
from actcache.support import import_extra
from pipeline.study.config import Experiment
from pipeline.study.data import Use
from pipeline.study.trial import Trial
from pipeline.study.workspace import Workspace
from probes.calibration import negatives_needed
from probes.core import pick_sites
from probes.labels import Seen, independent_draws, joined_labels
from probes.results import AVERAGE
from probes.training import check_resources, variants_of


def check_study(space: Workspace) -> None:
    """A trial whose contrast data is not written yet gets only the checks that need no data."""
    check_resources(space.resources, space.workers)
    for name, experiment in space.study.experiments.items():
        with _naming(name):
            _check_settings(space, experiment)
            for model in space.study.models_of(experiment):
                trial = Trial(space, name=name, model=model)
                if all(map(space.datasets.can_read, trial.readings)):
                    _rows(trial, *get_args(Use))  # reading and placing them may refuse
                    _check_columns(trial)
                    _check_calibration_rows(trial)


def check_calibration_stores(trial: Trial) -> None:
    """Before training: the stores show which rows are benign for each target, and which the probes will see."""
    for site in trial.sites if trial.experiment.calibrate else ():
        planned = trial.planned_on(site)
        plans = {id(each.plan): each.plan for each in planned}.values()
        seen = Seen.of([store for plan in plans for store in plan.train + plan.val])
        stores = trial.stores_for("calibrate", site)
        targets = {each.spec.target for each in planned}
        is_benign = np.all([joined_labels(stores, target) == 0 for target in targets], axis=0)
        with _naming(trial.name):
            _check_enough(trial.experiment, stores, is_benign & ~seen.among(stores))


@contextmanager
def _naming(experiment: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"In experiments.{experiment}: {error}") from None


def _check_settings(space: Workspace, experiment: Experiment) -> None:
    variants_of(experiment.fit)
    pick_sites(experiment.sites)
    for name in (AVERAGE, *experiment.domains):
        if name in experiment.test and (len(experiment.test) > 1 or name in experiment.domains):
            raise UserError(f"'{name}' would stand for both a test set and an average. Rename one.")
    if space.study.contexts and not space.study.context_datasets and not experiment.flags_own_label:
        raise UserError("A row labelled 0 may be a positive here, so name a benign dataset under [contexts].")
    if experiment.ciphers or experiment.classifier:
        for model in space.study.models_of(experiment):
            if space.study.models[model].adapter:
                raise UserError(f"Fine-tuning starts from a model without an adapter. Merge that of {model} into it.")
    if experiment.ciphers or (experiment.classifier and "lora" in experiment.classifier.methods):
        import_extra("peft", "peft")


def _check_columns(trial: Trial) -> None:
    fit = trial.experiment.fit
    for column in filter(None, [fit.label_column, fit.hold_out]):
        check_choice("column of the training data", column, _columns(_rows(trial, "train")))
    for column in trial.experiment.by:
        check_choice("column of the test data", column, _columns(_rows(trial, "test")))


def _columns(rows: Sequence[Row]) -> list[str]:
    names: set[str] = set()
    for row in rows:
        names.update(row.columns)
        if row.label_column:
            names.add(row.label_column)
    return sorted(names)


def _rows(trial: Trial, *uses: Use) -> list[Row]:
    readings = [reading for use in uses for reading in trial.readings_for(use)]
    return [row for reading in readings for row in trial.space.datasets.rows_as_read(reading)]


def _check_calibration_rows(trial: Trial) -> None:
    """What `probes.calibrate` would refuse. A row counts here if only the stores can tell that it does not."""
    experiment = trial.experiment
    if not experiment.calibrate:
        return
    fit = experiment.fit
    rows = _rows(trial, "calibrate")
    if not experiment.flags_own_label or fit.categories:
        _check_enough(experiment, rows, np.ones(len(rows), bool))
        return

    counts = np.array([row.label == 0 for row in rows])
    if not (fit.where or fit.limit or experiment.subsets):
        counts &= ~Seen.of([row for row in _rows(trial, "train", "val") if row.label is not None]).among(rows)
    _check_enough(experiment, rows, counts)
    benign = list(compress(rows, counts))
    if trial.space.study.extract.limit.too_long != "refuse" and trial.space.plan(trial.model, benign, SITES).truncated:
        raise UserError(
            f"Some benign rows of calibrate would be truncated for {trial.model}, and a threshold set on them would "
            "not hold for whole exchanges. Raise extract.max_tokens, or leave those rows out."
        )


def _check_enough(experiment: Experiment, data: Sequence[Row] | Sequence[Store], counts: np.ndarray) -> None:
    settings = experiment.calibration
    needed = negatives_needed(settings.fpr, settings.confidence)
    independent = independent_draws(data, counts)
    if independent < needed:
        raise UserError(
            f"Bounding the FPR by {settings.fpr:g} needs at least {needed} distinct benign rows that are not in train "
            f"or val, and calibrate has {independent}. Rows that share a group or a prompt count as one. "
            "Add more, or raise fpr."
        )
