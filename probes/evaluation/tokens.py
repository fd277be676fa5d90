"""Token AUROC: how well a probe's token logits tell the labelled spans and turns from the rest."""

from collections.abc import Sequence

import numpy as np
from scipy.stats import rankdata

from actcache import Store
from probes.bank import score_tokens
from probes.core import Probe, Target
from probes.labels import token_labels

MOST_VALUES = 2**28  # token logits in memory at once: 1 GB


def _auroc(logits_T: np.ndarray, labels_T: np.ndarray) -> float:
    """From the positives' ranks. Tokens that have no label, or that the probe skips, are left out."""
    counts_T = (labels_T >= 0) & ~np.isnan(logits_T)
    is_positive = labels_T[counts_T] == 1
    positives = int(is_positive.sum())
    negatives = len(is_positive) - positives
    if positives == 0 or negatives == 0:
        return np.nan
    rank_sum = rankdata(logits_T[counts_T].astype(float))[is_positive].sum()
    return (rank_sum - positives * (positives + 1) / 2) / (positives * negatives)


def _joined_labels(store: Store, target: Target) -> np.ndarray:
    """The labels of all the store's tokens, end to end."""
    pieces = []
    for exchange, length in zip(store, store.array("length"), strict=True):
        labels = token_labels(exchange, target)
        pieces.append(np.full(length, -1, np.int8) if labels is None else labels)
    return np.concatenate(pieces)


def token_aurocs(probes: Sequence[Probe], targets: Sequence[Target], store: Store, device: str) -> list[float]:
    """Each probe's AUROC over the labelled tokens of the store; NaN unless they hold both classes."""
    labels = {target: _joined_labels(store, target) for target in set(targets)}
    lengths = store.array("length")
    is_labelled_T = np.max(list(labels.values()), axis=0) >= 0
    has_labels_E = np.logical_or.reduceat(is_labelled_T, np.cumsum(lengths) - lengths)
    if not has_labels_E.any():
        return [np.nan] * len(probes)

    view = store.select(np.flatnonzero(has_labels_E))
    in_view_T = np.repeat(has_labels_E, lengths)
    step = max(1, MOST_VALUES // int(in_view_T.sum()))
    found = []
    for first in range(0, len(probes), step):
        logits_PT = score_tokens(probes[first : first + step], view, device)
        for logits_T, target in zip(logits_PT, targets[first : first + step], strict=True):
            found.append(_auroc(logits_T, labels[target][in_view_T]))
    return found
