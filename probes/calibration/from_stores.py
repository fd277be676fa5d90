"""Scoring the rows of stores that a threshold may rest on. Shapes: P probes, E exchanges, D draws."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict

import numpy as np

from actcache import Store, UserError, Workers
from actcache.model import prompt_length
from actcache.support import log
from probes.bank import Scores, check_store
from probes.calibration.config import CalibrateSettings
from probes.calibration.draws import BenignDraws
from probes.calibration.evidence import Evidence
from probes.core import Calibration, Probe, Target
from probes.core.bounds import allowed_alarms
from probes.labels import Seen, joined, joined_labels, select_rows, target_to_judge, uncategorised
from probes.labels.views import store_names

StoreScorer = Callable[[Sequence[Probe], Store], Scores]
MOST_POSITIVES = 2000  # they only estimate recall, so more would not be worth reading


def evidence_from_stores(
    probes: list[Probe],
    stores: list[Store],
    settings: CalibrateSettings,
    scorer: StoreScorer,
    reply_folder: str | os.PathLike,
    workers: Workers,
) -> Evidence:
    for store in stores:
        check_store(probes, store)
    judged = {own: target_to_judge(own, settings, stores) for own in dict.fromkeys(probe.target for probe in probes)}
    targets = [judged[probe.target] for probe in probes]
    labels_PE = np.stack([joined_labels(stores, target) for target in targets])
    benign_E = _benign(stores, targets, labels_PE)
    seen_E = Seen.in_fitting(probes).among(stores)
    if (benign_E & seen_E).any():
        log.warning(
            f"Left out {(benign_E & seen_E).sum()} benign exchanges that are in the probe's training or validation "
            "data, or share a prompt, a group or a context with it."
        )

    draws = BenignDraws.of(stores, benign_E & ~seen_E)
    if draws.related:
        log.warning(
            f"Left out {draws.related} benign exchanges that repeat another's prompt or share its group, since the "
            "bound needs independent draws."
        )
    allowed_alarms(len(draws), settings.fpr, settings.confidence)  # refuses too few before any is scored
    draws.check_whole()
    covers = _settings_covered(draws)
    if not settings.prompts_only and any("assistant" in probe.features.roles for probe in probes):
        if settings.own_replies:
            draws.check_answered()
            covers.update(_replies_covered(draws.views))
        else:
            answered = draws.answered(settings, reply_folder, workers)
            covers.update(_replies_covered(answered.views))
            covers["reply_tokens"] = settings.reply or covers["reply_tokens"]
            draws += answered

    def score(views: list[Store]) -> np.ndarray:
        return np.concatenate([np.zeros((len(probes), 0)), *(scorer(probes, view).score for view in views)], 1)

    positive_E = _sample(stores, (labels_PE == 1).any(0) & ~seen_E)
    positive_scores_PE = score(select_rows(stores, positive_E))
    is_own_PE = labels_PE[:, positive_E] == 1
    positives = [scores[is_own] for scores, is_own in zip(positive_scores_PE, is_own_PE, strict=True)]
    return _evidence(draws, score(draws.views), covers, positives)


def _evidence(draws: BenignDraws, scores_PE: np.ndarray, covers: Calibration, positives: list[np.ndarray]) -> Evidence:
    """A draw of which no probe reads a token, such as a chat without tools for a probe on tools, says nothing."""
    order_E = np.argsort(draws.numbers_E, kind="stable")
    rows_of_draws = np.split(order_E, np.flatnonzero(np.diff(draws.numbers_E[order_E])) + 1)
    rows_of_draws = [rows for rows in rows_of_draws if np.isfinite(scores_PE[:, rows]).any()]
    highest_DP = np.array([rows[scores_PE[:, rows].argmax(1)] for rows in rows_of_draws], int)
    highest_PD = highest_DP.reshape(-1, len(scores_PE)).T
    first_rows_D = [rows[0] for rows in rows_of_draws]
    names = [{"id": id, "store": view.name} for view in draws.views for id in view.ids]
    return Evidence(
        scores_PE=np.take_along_axis(scores_PE, highest_PD, 1),
        fingerprints_E=joined(draws.views, "fingerprint")[first_rows_D],
        prompts_E=joined(draws.views, "prompt_fingerprint")[first_rows_D],
        covers=covers,
        positives=positives,
        names_PE=np.array(names, object)[highest_PD],
        groups=sorted(Seen.of(draws.views).groups),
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
            f"All {unlabelled} rows of {store_names(stores)} have no label. If they are benign, extract them with "
            "--label 0; or add labels with actcache relabel, or name a --label-column."
        )
    if unlabelled:
        log.warning(f"Left out {unlabelled} rows that have no label.")
    return benign_E


def _sample(stores: list[Store], wanted_E: np.ndarray) -> np.ndarray:
    fingerprints_E = joined(stores, "fingerprint")
    return wanted_E & np.isin(fingerprints_E, np.unique(fingerprints_E[wanted_E])[:MOST_POSITIVES])


def _settings_covered(draws: BenignDraws) -> Calibration:
    first = draws.views[0]
    for store in draws.views:
        if store.template_options != first.template_options:
            raise UserError(
                f"{first.name} and {store.name} were extracted with different template options. "
                "Calibrate on stores with the options that you serve."
            )
    return {
        "draw": "turn" if draws.are_in_context else "conversation",
        "stores": [
            {"store": view.name, "rows": len(view), "digest": view.digest, "encoding": view.manifest.contents.encoding}
            for view in draws.views
        ],
        "template_options": dict(first.template_options),
        "adapter": first.model.adapter_name,
    }


def _replies_covered(views: list[Store]) -> Calibration:
    written = [int(view.array("own_reply").sum()) for view in views]
    samplings = [view.sampling for view, count in zip(views, written, strict=True) if view.sampling and count]
    limits = [view.reply_tokens for view in views if view.reply_tokens and view.array("reply_cut").any()]
    return {
        "longest_reply": max(map(_longest_reply, views)),
        "reply_tokens": min(limits, default=None),
        "samplings": [asdict(sampling) for sampling in dict.fromkeys(samplings)],
        "supplied_replies": sum(map(len, views)) - sum(written),
    }


def _longest_reply(store: Store) -> int:
    """In tokens, with the reply's header."""
    rows = np.split(store.role_indices(), np.cumsum(store.array("length"))[:-1])
    return max(len(roles) - prompt_length(roles) for roles in rows)
