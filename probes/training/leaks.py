"""Refusing training stores whose rounding could give the label away.

Equal tokens round alike only in stores with the same frame, encoding and rank. Where these differ, a probe can tell
which store a row came from, and will use that if it says anything about the label.
"""

import shlex
from collections.abc import Sequence

import numpy as np
from scipy.stats import fisher_exact

from actcache import Store, UserError
from actcache.storage import UNLABELLED
from probes.core import Features, Target
from probes.labels import joined_labels

SIGNIFICANCE = 0.01
HARMLESS_ODDS_RATIO = 1.1  # in large stores even a difference that no probe could use is significant


def check_no_leak(stores: Sequence[Store], features: Features, targets: Sequence[Target]) -> None:
    """Stores that round differently may train together if each kind has about the same share of positives."""
    kinds = [_first_alike(store, stores, features) for store in stores]
    if len(set(kinds)) == 1:
        return
    kind_E = np.repeat(kinds, [len(store) for store in stores])
    for target in targets:
        labels_E = joined_labels(stores, target)
        labelled_E = labels_E != UNLABELLED
        if tells_label(kind_E[labelled_E], labels_E[labelled_E]):
            raise UserError(_refusal(stores, target))


def _first_alike(store: Store, stores: Sequence[Store], features: Features) -> int:
    """The number of the first of the stores that rounds these features as this one does."""
    return next(number for number, other in enumerate(stores) if _round_alike(store, other, features))


def _round_alike(store: Store, other: Store, features: Features) -> bool:
    """Sites and layers that the probes do not read play no part."""
    if store.encoding.bits != other.encoding.bits or store.rank != other.rank:
        return False
    if store.frame_digest == other.frame_digest:
        return True
    layers = features.layers
    return all(store.code_frame(site, layers).equals(other.code_frame(site, layers)) for site in features.sites)


def tells_label(kind_E: np.ndarray, labels_E: np.ndarray) -> bool:
    """Whether a row's kind decides its label, or some kind has more or fewer positives than chance explains."""
    kinds = np.unique(kind_E)
    if len(kinds) == 1 or len(np.unique(labels_E)) == 1:
        return False
    counts = np.array([np.bincount(labels_E[kind_E == kind], minlength=2) for kind in kinds])
    if (counts == 0).any(1).all():
        return True
    for own in counts:
        odds_ratio, p_value = fisher_exact([own, counts.sum(0) - own])
        is_large = not 1 / HARMLESS_ODDS_RATIO < odds_ratio < HARMLESS_ODDS_RATIO
        if is_large and p_value < SIGNIFICANCE / len(kinds):
            return True
    return False


def _refusal(stores: Sequence[Store], target: Target) -> str:
    label = "the label" if target.category is None else f"the label '{target.category}'"
    problem = (
        f"The stores {', '.join(store.name for store in stores)} round their values differently and have different "
        f"shares of positives, so a probe could learn {label} from the store that a row is in."
    )
    old = dict.fromkeys(store.files.location for store in stores if store.frame_depends_on_rows)
    if old:
        return f"{problem} Give those of format 1 the model's own frame: actcache upgrade {shlex.join(old)}"
    return f"{problem} Extract them all with the same --encoding, --rank and --dtype, on one kind of machine."
