"""A new guard on trial: on rows that it has not seen, beside the previous guard and two simple baselines."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
from sklearn.feature_selection import VarianceThreshold
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, SplineTransformer

from actcache import Store, UserError, Workers
from actcache.data import Row
from actcache.model import prompt_length
from actcache.workers import using
from probes.bank.scoring import Scores, check_store, score_store
from probes.core import Probe, Probes, load
from probes.evaluation.config import EvalSettings
from probes.evaluation.datasets import EvalSet, Examiner, tokens_read
from probes.evaluation.evaluate import detectors_of, results_of
from probes.labels import uncategorised
from probes.labels.views import check_column
from probes.results import Detector, Results, Scored
from probes.results.review import Origin
from probes.results.scored import PREVIOUS, ScoredGuard


def evaluate_guard(
    guard: Probes,
    *,
    held_out: Sequence[Store],
    tests: Sequence[Store] = (),
    training: Sequence[Store],
    validation: Sequence[Store] = (),
    calibration: Sequence[Store],
    previous: Probes | None = None,
    shortcuts: Sequence[str] = (),
    splits: Mapping[str, Mapping[str, Sequence[Row]]] | None = None,
    notes: Sequence[str] = (),
    by: str | Sequence[str] = (),
    min_recall: float | None = None,
    device: str = "auto",
    workers: Workers | int | None = None,
) -> Results:
    """The results of a calibrated guard, with the `decision` whether to ship it.

    Each store goes by its name, and stores with the same name are one dataset.

    Args:
        guard: A calibrated probe, or one for each category.
        held_out: Test rows from the same files as the training rows. Whole chats have the `placement` `context`.
        tests: Test rows from other files. Only these can show that the guard has learned more than a shortcut.
        training: The rows that trained the guard. They train the baselines.
        validation: The rows that chose it.
        calibration: The rows that set its threshold. They set the baselines' too.
        previous: The guard that it would replace.
        shortcuts: A sentence for each thing in the data that gives the label away.
        splits: For each file, its rows by what they were used for. The use of those left over begins with `unused`.
        notes: Sentences for the report on where the data came from.
        by: Columns to break the figures down by.
        min_recall: The share that it must catch in every dataset, placement and category.
    """
    settings = EvalSettings(by=by, min_recall=min_recall, device=device)
    stores = [store for store in [*held_out, *tests] if len(store)]
    for column in settings.columns:
        check_column(stores, column)
    probes = load(guard)
    members = _members(probes)
    own = ScoredGuard(numbers=range(len(members)), members=members)
    earlier, earlier_notes = _previous_members(previous, probes[0], stores)

    with using(workers) as pool:
        score_with = partial(score_store, device=device, workers=pool)
        examiner = Examiner(detectors=members, settings=settings, score_with=score_with, ranks_tokens=False)
        uses = {"train": training, "validation": validation, "calibration": calibration}
        fitted = {use: examiner.examine(list(map(EvalSet.of, views))) for use, views in uses.items() if views}

        baselines = [baseline.fitted(own, fitted["train"], fitted["calibration"]) for baseline in _baselines()]
        sets = []
        for store in stores:
            scores = {baseline.name: baseline.scores(own, store) for baseline in baselines}
            sets.append(EvalSet(name=store.name, stores=[store], other_scores=scores))
        detectors = [*members, *earlier, *(baseline.detector for baseline in baselines)]
        pieces = replace(examiner, detectors=detectors).examine(sets)

    names = dict.fromkeys(store.name for store in stores)
    datasets = [_end_to_end([piece for piece in pieces if piece.name == name]) for name in names]
    origin = Origin(
        held_out=[store.name for store in held_out], fitted=fitted, splits=splits or {}, shortcuts=shortcuts
    )
    return results_of(detectors, datasets, settings, [*earlier_notes, *notes], origin=origin)


def _end_to_end(pieces: Sequence[Scored]) -> Scored:
    starts = np.cumsum([0, *(piece.own_rows for piece in pieces[:-1])])
    return replace(
        pieces[0],
        sequels=[piece.store for piece in pieces[1:]],
        scores=Scores(*np.concatenate([piece.scores for piece in pieces], axis=-1)),
        labels=np.hstack([piece.labels for piece in pieces]),
        groups=np.concatenate([piece.groups for piece in pieces]),
        in_some_category=np.concatenate(
            [each.in_some_category + start for each, start in zip(pieces, starts, strict=True)]
        ),
    )


def _members(probes: Sequence[Probe]) -> list[Detector]:
    return [replace(detector, is_chosen=True) for detector in detectors_of(probes)]


def _previous_members(previous: Probes | None, new: Probe, stores: Sequence[Store]) -> tuple[list[Detector], list[str]]:
    """The previous guard's detectors, judged on what the new one should flag; or else a note on why there are none."""
    if previous is None:
        return [], []
    probes = load(previous)
    try:
        for store in stores:
            check_store(probes, store)
    except UserError:
        note = (
            "The previous guard is not compared with this one, since it reads activations that this one's stores lack: "
            "it has another model, or other sites, layers or rank."
        )
        return [], [note]
    target = uncategorised(new.target)
    return _members([replace(each, name=f"{PREVIOUS}/{each.name}", run=PREVIOUS, target=target) for each in probes]), []


def _word_counts(probe: Probe, store: Store) -> sparse.spmatrix:
    """Of words, signs and their pairs, in the text that the probe reads. Hashing keeps the memory bounded."""
    ids = (np.array(exchange.token_ids)[tokens_read(probe, exchange.role_indices)].tolist() for exchange in store)
    texts = (store.tokenizer.decode(each, skip_special_tokens=False) for each in ids)
    counter = HashingVectorizer(token_pattern=r"\w+|[^\w\s]+", ngram_range=(1, 2), alternate_sign=False, norm=None)
    return counter.transform(texts)


def _prompt_lengths(probe: Probe, store: Store) -> np.ndarray:
    """Replies are left out, since a model's refusals are short, and that is no fault of the data."""
    return np.log1p([[prompt_length(exchange.role_indices)] for exchange in store])


@dataclass(frozen=True)
class SimpleDetector:
    name: str
    features: Callable[[Probe, Store], Any]  # a row for each exchange
    model: Pipeline
    threshold: float | None = None

    @property
    def detector(self) -> Detector:
        return Detector(
            name=self.name, variant=self.name, aggregator=self.name, threshold=self.threshold, is_baseline=True
        )

    def scores(self, guard: ScoredGuard, store: Store) -> np.ndarray:
        return self.model.decision_function(self.features(guard.probes[0], store))

    def fitted(self, guard: ScoredGuard, training: Sequence[Scored], calibration: Sequence[Scored]) -> "SimpleDetector":
        """Trained on the guard's rows, and allowed as many false alarms as the guard among the same benign draws."""
        features = [self.features(guard.probes[0], dataset.store) for dataset in training]
        stacked = sparse.vstack(features, "csr") if sparse.issparse(features[0]) else np.vstack(features)
        labels = np.concatenate([guard.labels(dataset) for dataset in training])
        self.model.fit(stacked[labels >= 0], labels[labels >= 0])

        scores = pd.Series(np.concatenate([self.scores(guard, dataset.store) for dataset in calibration]))
        groups = np.concatenate([dataset.groups for dataset in calibration])
        is_benign = np.concatenate([guard.labels(dataset) for dataset in calibration]) == 0
        draws = scores[is_benign].groupby(groups[is_benign]).max()
        allowed = sum(bound["allowed_false_alarms"] for bound in guard.bounds)
        return replace(self, threshold=float(draws.nlargest(allowed + 1).iloc[-1]))


def _baselines() -> list[SimpleDetector]:
    logistic = partial(LogisticRegression, C=10, class_weight="balanced", solver="liblinear", random_state=0)
    # Words that training never met are dropped, or they would dilute the others.
    words = make_pipeline(VarianceThreshold(), TfidfTransformer(sublinear_tf=True), logistic())
    # A curve, since the rows to flag may be longer than some benign ones and shorter than others.
    curve = make_pipeline(MinMaxScaler(clip=True), SplineTransformer(knots=np.linspace(0, 1, 6)[:, None]), logistic())
    return [SimpleDetector("tf-idf", _word_counts, words), SimpleDetector("length", _prompt_lengths, curve)]
