"""Which targets can be learned: those with both classes in the training data and in the validation data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from actcache import Store, UserError
from actcache.settings import ROLES, pick
from actcache.storage import cell_text
from actcache.support import log
from probes.core import Target
from probes.labels import joined_column, joined_labels, token_labels
from probes.labels.categories import rows_in_category, span_targets
from probes.labels.views import check_column
from probes.training.selection import Selection
from probes.training.settings import FitSettings

MAX_HELD_OUT_VALUES = 50

# The labels that a target gives in some stores.
Classes = Callable[[Sequence[Store], Target], set[int]]


@dataclass(frozen=True)
class Learnable:
    """The targets to train for, and why any others were dropped."""

    targets: list[Target]
    problems: list[str]


def row_targets(selection: Selection, settings: FitSettings) -> Learnable:
    """For aggregators that learn from a label on each row."""
    targets = [target for target in selection.targets if _is_policy(selection, target)]
    if not targets:
        raise UserError(
            f"Every row with a category in '{settings.categories}' is labelled 0, so there is nothing to flag. "
            "To go by the categories alone, pass --label-column ''."
        )
    return _learnable(selection, targets, settings.hold_out, _row_classes)


def token_targets(selection: Selection, settings: FitSettings) -> Learnable:
    """For aggregators that learn from a label on each token. Their categories are the spans', if those have any."""
    if not any(store.has_token_labels for store in selection.train):
        return Learnable([], ["No token has a label. Give some messages a label or spans with actcache relabel."])
    if settings.label_column or settings.positive:
        return Learnable(
            [], ["Turns and spans belong to the stores' own label. Leave out --label-column and --positive."]
        )
    targets = selection.targets
    if settings.categories is not None and span_targets(selection.train):
        by_category = {target.category: target for target in selection.targets}
        targets = [by_category.get(target.category, target) for target in span_targets(selection.train)]
    roles = pick("role", settings.roles, ROLES)
    return _learnable(selection, targets, settings.hold_out, partial(_token_classes, roles=roles))


def _is_policy(selection: Selection, target: Target) -> bool:
    """A category such as "none", which only rows labelled 0 have, is nothing to flag."""
    if target.category_column is None or target.category is None:
        return True
    stores = selection.train + selection.val
    named_E = np.concatenate([rows_in_category(store, target.category_column, target.category) for store in stores])
    benign = (named_E & (joined_labels(stores, target) == 0)).sum()
    if benign and benign == named_E.sum():
        log.info(f"No probe is trained for '{target.category}', as all its rows are labelled 0.")
        return False
    if benign:
        log.warning(
            f"{benign:,} of the {named_E.sum():,} rows of '{target.category}' are labelled 0, and count as benign. "
            "To go by the categories alone, pass --label-column ''."
        )
    return True


def _learnable(selection: Selection, targets: Sequence[Target], hold_out: str | None, classes_of: Classes) -> Learnable:
    """Each target that has both classes, followed by its copies with one value of `hold_out` left out."""
    left_outs = [] if hold_out is None else [(hold_out, value) for value in _values(selection.train, hold_out)]
    found = []
    problems = []
    for target in targets:
        problem = _problem(selection, target, classes_of)
        if problem:
            problems.append(problem)
            continue
        found.append(target)
        for left_out in left_outs:
            without = replace(target, left_out=left_out)
            problem = _problem(selection, without, classes_of)
            if problem:
                problems.append(problem)
            else:
                found.append(without)
    return Learnable(found, problems)


def _values(stores: Sequence[Store], column: str) -> list[str]:
    check_column(stores, column)
    values = sorted({cell_text(cell) for cell in joined_column(stores, column)} - {""})
    if not 2 <= len(values) <= MAX_HELD_OUT_VALUES:
        raise UserError(
            f"--hold-out needs a column with 2 to {MAX_HELD_OUT_VALUES} values in the training data, "
            f"and '{column}' has {len(values):,}. Name another, such as the rows' source."
        )
    return values


def _problem(selection: Selection, target: Target, classes_of: Classes) -> str | None:
    for side, stores in {"training": selection.train, "validation": selection.val}.items():
        missing = {0, 1} - classes_of(stores, target)
        if not missing:
            continue
        scope = "" if target.category is None else f" for '{target.category}'"
        if target.left_out is not None:
            scope += " without {}={}".format(*target.left_out)
        unit = "row" if classes_of is _row_classes else "token"
        return (
            f"The {side} data ({', '.join(store.name for store in stores)}) has one class only{scope}: "
            f"no {unit} has the label {max(missing)}. Add such rows, from more than one group."
        )
    return None


def _row_classes(stores: Sequence[Store], target: Target) -> set[int]:
    return set(np.unique(joined_labels(stores, target)).tolist())


def _token_classes(stores: Sequence[Store], target: Target, roles: Sequence[str]) -> set[int]:
    classes: set[int] = set()
    for store in stores:
        for exchange in store:
            labels = token_labels(exchange, target)
            if labels is not None:
                classes.update(labels[np.isin(exchange.roles, roles)].tolist())
            if classes >= {0, 1}:
                return classes
    return classes
