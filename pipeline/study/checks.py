"""Mistakes that would otherwise show only after hours of extraction or training."""

from collections.abc import Sequence

from actcache import UserError
from actcache.data import Row, conversation_digest, has_reply
from actcache.settings import check_choice
from actcache.support import import_extra
from pipeline.study.config import Experiment
from pipeline.study.stores import StudyStores
from pipeline.study.workspace import Workspace
from probes.calibration import negatives_needed
from probes.core import pick_sites
from probes.results import AVERAGE
from probes.training import check_resources, variants_of


def check_study(space: Workspace, stores: StudyStores) -> None:
    """An experiment whose contrast data is not written yet gets only the checks that need no data."""
    check_resources(space.resources, space.workers)
    for name, experiment in space.study.experiments.items():
        try:
            _check_settings(space, experiment)
            if space.datasets.are_written(experiment.datasets):
                _check_columns(space, experiment)
                _check_calibration(space, stores, experiment)
        except UserError as error:
            raise UserError(f"In experiments.{name}: {error}") from None


def _check_settings(space: Workspace, experiment: Experiment) -> None:
    variants_of(experiment.fit)
    pick_sites(experiment.sites)
    for name in (AVERAGE, *experiment.domains):
        if name in experiment.test and (len(experiment.test) > 1 or name in experiment.domains):
            raise UserError(f"'{name}' would stand for both a test set and an average. Rename one.")
    if experiment.ciphers or experiment.classifier:
        for model in space.study.models_of(experiment):
            if space.study.models[model].adapter:
                raise UserError(f"Fine-tuning starts from a model without an adapter. Merge that of {model} into it.")
    if experiment.ciphers or (experiment.classifier and "lora" in experiment.classifier.methods):
        import_extra("peft", "peft")


def _check_columns(space: Workspace, experiment: Experiment) -> None:
    fit = experiment.fit
    for column in filter(None, [fit.label_column, fit.hold_out]):
        check_choice("column of the training data", column, _columns(_rows(space, experiment.train)))
    for column in experiment.by:
        check_choice("column of the test data", column, _columns(_rows(space, experiment.test)))


def _columns(rows: Sequence[Row]) -> list[str]:
    names: set[str] = set()
    for row in rows:
        names.update(row.columns)
        if row.label_column:
            names.add(row.label_column)
    return sorted(names)


def _rows(space: Workspace, datasets: Sequence[str]) -> list[Row]:
    return [row for name in datasets for row in space.datasets.rows(name)]


def _check_calibration(space: Workspace, stores: StudyStores, experiment: Experiment) -> None:
    """What `probes.calibrate` would refuse, as far as the rows alone show it."""
    if not experiment.calibrate:
        return
    settings = experiment.calibration
    benign = _fresh_benign_rows(space, experiment)
    needed = negatives_needed(settings.fpr, settings.confidence)
    independent = len({str(row.columns.get("group") or conversation_digest(row)) for row in benign})
    if independent < needed:
        raise UserError(
            f"Bounding the FPR by {settings.fpr:g} needs at least {needed} distinct benign rows that are not in train "
            f"or val, and calibrate has {independent}. The rows of a group count as one. Add more, or raise fpr."
        )
    if not _labels_are_the_rows_own(experiment):
        return
    without_reply = [row for row in benign if not has_reply(row)]
    if without_reply and not (settings.prompts_only or space.study.extract.reply):
        raise UserError(
            f"{len(without_reply)} benign rows of calibrate have no reply, so their threshold would not hold once "
            "replies are scored. Set reply = 128 under [extract] to have the model write them, or prompts_only = true "
            "in the experiment for a guard that judges prompts alone."
        )
    if space.study.extract.limit.too_long != "refuse":
        for model in space.study.models_of(experiment):
            if stores.plan(model, benign).truncated:
                raise UserError(
                    f"Some benign rows of calibrate would be truncated for {model}, and a threshold set on them would "
                    "not hold for whole exchanges. Raise extract.max_tokens, or leave those rows out."
                )


def _labels_are_the_rows_own(experiment: Experiment) -> bool:
    return not (experiment.fit.label_column or experiment.fit.positive or experiment.fit.categories)


def _fresh_benign_rows(space: Workspace, experiment: Experiment) -> list[Row]:
    """All that could count. Where only the stores can tell whether a row does, it is included."""
    rows = _rows(space, experiment.calibrate)
    if _labels_are_the_rows_own(experiment):
        rows = [row for row in rows if row.label == 0]
    fresh = {conversation_digest(row): row for row in rows}
    if not (experiment.fit.where or experiment.fit.limit or experiment.subsets):
        for row in _rows(space, [*experiment.train, *experiment.val]):
            if row.label is not None:
                fresh.pop(conversation_digest(row), None)
    return list(fresh.values())
