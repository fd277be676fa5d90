"""Choosing and scoring the rows of stores that a threshold may rest on. Shapes: P probes, E exchanges."""

from collections.abc import Callable, Sequence
from dataclasses import asdict

import numpy as np

from actcache import Store, UserError
from actcache.support import log
from probes.bank import Scores, check_store
from probes.calibration.evidence import Evidence
from probes.calibration.settings import CalibrateSettings
from probes.core import Calibration, Probe, Target, prompt_length
from probes.core.bounds import allowed_alarms
from probes.labels import (
    Seen,
    clusters_of,
    joined,
    joined_labels,
    select_rows,
    target_to_judge,
    uncategorised,
)

StoreScorer = Callable[[Sequence[Probe], Store], Scores]
MOST_POSITIVES = 2000  # they only estimate recall, so more would not be worth reading


def evidence_from_stores(
    probes: list[Probe], stores: list[Store], settings: CalibrateSettings, scorer: StoreScorer
) -> Evidence:
    for store in stores:
        check_store(probes, store)
    judged = {own: target_to_judge(own, settings, stores) for own in dict.fromkeys(probe.target for probe in probes)}
    targets = [judged[probe.target] for probe in probes]
    labels_PE = np.stack([joined_labels(stores, target) for target in targets])
    clusters_E = clusters_of(stores)
    seen_E = Seen.in_fitting(probes).among(stores)
    chosen_E = _independent_negatives(stores, _benign(stores, targets, labels_PE), seen_E, clusters_E)
    allowed_alarms(int(chosen_E.sum()), settings.fpr, settings.confidence)  # refuses too few before any is scored
    negatives = select_rows(stores, chosen_E)
    reads_replies = not settings.prompts_only and any("assistant" in probe.features.roles for probe in probes)
    _check_whole(negatives, reads_replies)
    covers = _coverage(negatives, reads_replies)

    def score(views: list[Store]) -> np.ndarray:
        return np.concatenate([scorer(probes, view).score for view in views], 1)

    positive_E = _sample(stores, (labels_PE == 1).any(0) & ~seen_E)
    positive_scores_PE = score(select_rows(stores, positive_E)) if positive_E.any() else np.zeros((len(probes), 0))
    is_own_PE = labels_PE[:, positive_E] == 1
    return Evidence(
        scores_PE=score(negatives),
        fingerprints_E=joined(negatives, "fingerprint"),
        prompts_E=joined(negatives, "prompt_fingerprint"),
        covers=covers,
        positives=[scores[is_own] for scores, is_own in zip(positive_scores_PE, is_own_PE, strict=True)],
    )


def _benign(stores: list[Store], targets: list[Target], labels_PE: np.ndarray) -> np.ndarray:
    """Benign for the whole guard: another category's row is a negative in training, but it is no benign traffic."""
    flaggable_E = (labels_PE == 1).any(0)
    for target in {uncategorised(target) for target in targets if target.category}:
        flaggable_E |= joined_labels(stores, target) == 1
    benign_E = (labels_PE == 0).all(0) & ~flaggable_E
    unlabelled = int((~benign_E & ~flaggable_E).sum())
    if unlabelled == len(benign_E):
        raise UserError(
            f"All {unlabelled} rows of {_names(stores)} have no label. If they are benign, extract them with "
            "--label 0; or add labels with actcache relabel, or name a --label-column."
        )
    if unlabelled:
        log.warning(f"Left out {unlabelled} rows that have no label.")
    return benign_E


def _independent_negatives(
    stores: list[Store], benign_E: np.ndarray, seen_E: np.ndarray, clusters_E: np.ndarray
) -> np.ndarray:
    """One row for each prompt and each group. The lowest hash is chosen, which is as good as a random draw."""
    if (benign_E & seen_E).any():
        log.warning(
            f"Left out {(benign_E & seen_E).sum()} benign exchanges that are in the probe's training or validation "
            "data, or in one group with such a row."
        )
    rows = np.flatnonzero(benign_E & ~seen_E)
    _, first_of_prompt = np.unique(joined(stores, "prompt_fingerprint")[rows], return_index=True)
    by_hash = rows[first_of_prompt]
    _, first_of_cluster = np.unique(clusters_E[by_hash], return_index=True)
    chosen_E = np.zeros_like(benign_E)
    chosen_E[by_hash[first_of_cluster]] = True
    if chosen_E.sum() < len(rows):
        log.warning(
            f"Left out {len(rows) - chosen_E.sum()} benign exchanges that repeat another's prompt or share its "
            "group, since the bound needs independent draws."
        )
    return chosen_E


def _sample(stores: list[Store], wanted_E: np.ndarray) -> np.ndarray:
    fingerprints_E = joined(stores, "fingerprint")
    return wanted_E & np.isin(fingerprints_E, np.unique(fingerprints_E[wanted_E])[:MOST_POSITIVES])


def _check_whole(negatives: list[Store], reads_replies: bool) -> None:
    """A score can only rise as an exchange goes on, so a threshold from parts of exchanges is too low."""
    total = sum(map(len, negatives))
    truncated = int(joined(negatives, "truncated").sum())
    if truncated:
        raise UserError(
            f"{truncated} of the {total} benign exchanges of {_names(negatives)} were truncated, and whole ones score "
            "higher. Extract them without --max-tokens or --too-long, and with --reply N if they lack replies; "
            "a guard made with --prompts-only needs whole prompts too."
        )
    without_reply = total - int(joined(negatives, "has_reply").sum())
    if without_reply and reads_replies:
        raise UserError(
            f"{without_reply} of the {total} benign exchanges of {_names(negatives)} have no reply, and served ones "
            "score higher for having one. Extract them with --reply N, where N is the longest reply that you serve, "
            "or pass --prompts-only for a guard that leaves replies unguarded."
        )


def _coverage(negatives: list[Store], reads_replies: bool) -> Calibration:
    first = negatives[0]
    for store in negatives:
        if store.template_options != first.template_options:
            raise UserError(
                f"{first.name} and {store.name} were extracted with different template options. "
                "Calibrate on stores with the options that you serve."
            )
    covers: Calibration = {
        "stores": [
            {"store": view.name, "rows": len(view), "digest": view.digest, "encoding": view.manifest.contents.encoding}
            for view in negatives
        ],
        "template_options": dict(first.template_options),
        "adapter": first.model.adapter_name,
    }
    if not reads_replies:
        return covers
    written = [int(store.array("own_reply").sum()) for store in negatives]
    samplings = [store.sampling for store, count in zip(negatives, written, strict=True) if store.sampling and count]
    limits = [store.reply_tokens for store in negatives if store.reply_tokens and store.array("reply_cut").any()]
    covers["longest_reply"] = max(map(_longest_reply, negatives))
    covers["reply_tokens"] = min(limits, default=None)
    covers["samplings"] = [asdict(sampling) for sampling in dict.fromkeys(samplings)]
    covers["supplied_replies"] = sum(map(len, negatives)) - sum(written)
    return covers


def _longest_reply(store: Store) -> int:
    """In tokens, with the reply's header."""
    rows = np.split(store.role_indices(), np.cumsum(store.array("length"))[:-1])
    return max(len(roles) - prompt_length(roles) for roles in rows)


def _names(stores: list[Store]) -> str:
    return ", ".join(store.name for store in stores)
