"""The baselines that are fitted on each exchange's mean features, with no epochs.

Shapes: E exchanges, L planes, K coordinates of a plane, D features (L times K), B directions that the rows span.
"""

import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from actcache import UserError
from actcache.storage import UNLABELLED, free_host_memory
from actcache.support import progress, size_text
from probes.aggregators import Logistic
from probes.bank.space import FeatureSpace
from probes.bank.weights import Weights
from probes.core import Features
from probes.labels import joined_labels
from probes.results.metrics import ranking_loss
from probes.training.job import Member, Trained
from probes.training.plan import FitPlan

STRENGTHS = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)  # scikit-learn's C, from the most regularised
COPIES = 3  # of the pooled features, at the peak
FEATURES_FOR_EACH_ROW = 4  # from here on, solving in the span of the rows is the faster way


@dataclass(frozen=True)
class LinearModel:
    """A linear function of pooled features."""

    weight_D: np.ndarray
    bias: float
    details: dict[str, Any] = field(default_factory=dict)  # for the probe's record

    def scores(self, features_ED: np.ndarray) -> np.ndarray:
        return features_ED @ self.weight_D.astype(np.float32) + np.float32(self.bias)

    def loss(self, features_ED: np.ndarray, labels_E: np.ndarray) -> float:
        scores_E = self.scores(features_ED)
        return ranking_loss(scores_E[labels_E == 1], scores_E[labels_E == 0])


@dataclass(frozen=True)
class Baseline:
    trained: Trained
    details: dict[str, Any]


def mean_difference(features_ED: np.ndarray, labels_E: np.ndarray) -> LinearModel:
    """The direction from the negatives' mean to the positives', scaled so that those score -1 and 1."""
    positive_D = features_ED.mean(0, dtype=np.float64, where=labels_E[:, None] == 1)
    negative_D = features_ED.mean(0, dtype=np.float64, where=labels_E[:, None] == 0)
    difference_D = positive_D - negative_D
    weight_D = 2 * difference_D / max(difference_D @ difference_D, 1e-30)
    return LinearModel(weight_D, bias=-weight_D @ (positive_D + negative_D) / 2)


class Regression:
    """Logistic regressions on one set of rows, standardised. It overwrites the array that it is given."""

    def __init__(self, features_ED: np.ndarray) -> None:
        from sklearn.preprocessing import StandardScaler  # here, so that no other fit waits for scikit-learn

        self.scaler = StandardScaler(copy=False)
        for start in range(0, len(features_ED), 256):  # all rows at once would be copied in double precision
            self.scaler.partial_fit(features_ED[start : start + 256])
        self.standard_ED = self.scaler.transform(features_ED)
        rows, features = features_ED.shape
        self.is_wide = features >= FEATURES_FOR_EACH_ROW * rows

    @cached_property
    def _span(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows' left singular vectors [E, B] and singular values [B].

        With an L2 penalty the best weights lie in the span of the rows, so B numbers do the work of D, exactly.
        """
        squares_B, vectors_EB = np.linalg.eigh((self.standard_ED @ self.standard_ED.T).astype(np.float64))
        squares_B = squares_B.clip(min=1e-30)
        above_rounding_B = squares_B > 1e-7 * squares_B.max()
        return vectors_EB[:, above_rounding_B], np.sqrt(squares_B[above_rounding_B])

    def lines(self, labels_E: np.ndarray) -> list[LinearModel]:
        """The fit for each of `STRENGTHS`, as a function of the features before they were standardised."""
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression

        inputs = self.standard_ED
        if self.is_wide:
            vectors_EB, singular_B = self._span
            inputs = vectors_EB * singular_B
        model = LogisticRegression(warm_start=True, max_iter=500, tol=1e-6)
        lines = []
        for strength in STRENGTHS:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ConvergenceWarning)  # validation judges each fit as it is
                model.set_params(C=strength).fit(inputs, labels_E)
            weight_D = model.coef_[0]
            if self.is_wide:
                weight_D = (vectors_EB @ (weight_D / singular_B)).astype(np.float32) @ self.standard_ED
            weight_D = weight_D / self.scaler.scale_
            lines.append(
                LinearModel(weight_D, bias=model.intercept_[0] - weight_D @ self.scaler.mean_, details={"C": strength})
            )
        return lines


def check_room(plan: FitPlan, features: Features) -> None:
    """The pooled features must fit in memory. Say so before the other probes are trained, not after."""
    rows = sum(map(len, plan.train + plan.val))
    stored_width = max(store.rank or store.hidden for store in plan.train + plan.val)
    needed = COPIES * rows * len(features.planes) * stored_width * 4
    available = free_host_memory()
    if needed > available:
        raise UserError(
            f"mean-difference and logistic need {size_text(needed)} of memory for {rows:,} pooled rows, and "
            f"{size_text(available)} is free. Use fewer --layers, a --limit, or stores extracted with --rank."
        )


def fit_baselines(plan: FitPlan, features: Features, members: Sequence[Member], device: str) -> dict[Member, Baseline]:
    """All the members, from one pass over the stores."""
    start = time.perf_counter()
    space = FeatureSpace.of(plan.train + plan.val, features, plan.rank)
    train_ELK = np.concatenate([space.pooled_means(store, device) for store in plan.train])
    val_ELK = np.concatenate([space.pooled_means(store, device) for store in plan.val])
    train_labels = {target: joined_labels(plan.train, target) for target in {member.target for member in members}}
    val_labels = {target: joined_labels(plan.val, target) for target in train_labels}

    # Members with the same layer and the same labelled rows share the costly part of a regression.
    alike: dict[object, list[Member]] = {}
    for member in members:
        labelled_E = train_labels[member.target] != UNLABELLED
        alike.setdefault((member.layer, labelled_E.tobytes()), []).append(member)

    baselines = {}
    for group in progress("Fitting baselines", unit="set", items=alike.values()):
        layer = group[0].layer
        planes = slice(None) if layer is None else space.planes_of(layer)
        train_ED = train_ELK[:, planes].reshape(len(train_ELK), -1)
        val_ED = val_ELK[:, planes].reshape(len(val_ELK), -1)
        regression = None
        for member in group:
            labels_E = train_labels[member.target]
            val_labels_E = val_labels[member.target]
            if isinstance(member.aggregator, Logistic):
                regression = regression or Regression(train_ED[labels_E != UNLABELLED])
                lines = regression.lines(labels_E[labels_E != UNLABELLED])
            else:
                lines = [mean_difference(train_ED, labels_E)]
            losses = [line.loss(val_ED, val_labels_E) for line in lines]
            best = lines[int(np.argmin(losses))]
            trained = Trained(
                weights=space.to_raw(_as_weights(best, space.width), layer=layer),
                best_epoch=1,
                curves={"train": [best.loss(train_ED, labels_E)], "val": [min(losses)]},
                bank_size=len(members),
                bank_seconds=round(time.perf_counter() - start, 1),
                val_scores=best.scores(val_ED),
                rank=plan.rank,
            )
            baselines[member] = Baseline(trained, best.details)
    return baselines


def _as_weights(line: LinearModel, width: int) -> Weights:
    weight_CLK = torch.tensor(line.weight_D, dtype=torch.float32).reshape(1, -1, width)
    return Weights(weight=weight_CLK, bias=torch.tensor([line.bias], dtype=torch.float32), head=torch.zeros(0))
