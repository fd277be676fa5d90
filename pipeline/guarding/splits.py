"""Dividing a guard's rows among training, validation, calibration and test. Related rows stay together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np

from actcache import UserError
from actcache.data import Row
from pipeline.guarding.config import GuardSettings
from probes.calibration import negatives_needed
from probes.labels import Seen, clusters_of, independent_draws, split_rows, without_telling_replies

TEST_SHARE = 0.2
VALIDATION_SHARE = 0.1
CALIBRATION_SHARES = (0.25, 0.3, 0.35, 0.4, 0.45, 0.5)  # the first that is enough is taken


@dataclass(frozen=True)
class Sides:
    """The rows of one file."""

    train: list[Row] = field(default_factory=list)
    validation: list[Row] = field(default_factory=list)
    calibration: list[Row] = field(default_factory=list)  # all benign
    test: list[Row] = field(default_factory=list)
    unused: dict[str, list[Row]] = field(default_factory=dict)  # by the reason

    @property
    def used(self) -> list[Row]:
        return [*self.train, *self.validation, *self.calibration, *self.test]

    def by_use(self) -> dict[str, list[Row]]:
        uses = {"train": self.train, "validation": self.validation, "calibration": self.calibration, "test": self.test}
        uses |= {f"unused: {reason}": rows for reason, rows in self.unused.items()}
        return {use: rows for use, rows in uses.items() if rows}

    def __str__(self) -> str:
        return ", ".join(f"{len(rows):,} {use}" for use, rows in self.by_use().items())


@dataclass(frozen=True)
class Splits:
    data: Sides
    traffic: Sides
    calibration_share: float


def split(rows: Sequence[Row], traffic: Sequence[Row], settings: GuardSettings, least_share: float = 0) -> Splits:
    """Refuses data that cannot support the bound.

    `least_share` is the calibration share of an earlier round, so that more rows do not move those of that round.
    """
    labelled = [row for row in rows if row.label is not None]
    for label, kind in ((1, "to flag"), (0, "that is benign")):
        if not any(row.label == label for row in labelled):
            raise UserError(f"The data has no row {kind} (label {label}). A guard needs examples of both classes.")
    unread = [row for row in traffic if not settings.reads(row)]
    traffic = list(filter(settings.reads, traffic))
    is_related = Seen.of(labelled).among(traffic) if traffic else np.zeros(0, bool)
    splits = _enough_to_calibrate(labelled, list(compress(traffic, ~is_related)), settings, least_share)

    for name in ("train", "validation", "test"):
        if {row.label for row in getattr(splits.data, name)} != {0, 1}:
            raise UserError(f"There are too few rows or groups of each class to fill the {name} split. Add more.")
    splits.data.unused["no label"] = [row for row in rows if row.label is None]
    splits.traffic.unused["shares a prompt or a group with the data"] = list(compress(traffic, is_related))
    if unread:
        splits.traffic.unused["no turn that the guard reads"] = unread
    return splits


def with_level_replies(sides: Sides) -> Sides:
    """Without the replies that would tell a probe the label by who wrote them."""
    train = without_telling_replies(sides.train)
    if train == sides.train:
        return sides
    held_out = {name: without_telling_replies(getattr(sides, name)) for name in ("validation", "test")}
    return replace(sides, train=train, validation=held_out["validation"], test=held_out["test"])


def _enough_to_calibrate(rows: list[Row], traffic: list[Row], settings: GuardSettings, least_share: float) -> Splits:
    """The traffic sets the threshold by itself if it can. Otherwise all of it joins some of the data's benign rows."""
    needed = negatives_needed(settings.fpr, settings.confidence)
    shares = [share for share in CALIBRATION_SHARES if share >= least_share]

    # Traffic that only gave negatives, with no rows placed in it, would teach that whatever is long is benign.
    if traffic and settings.context_tokens:
        for share in shares:
            sides = _deal(traffic, share, settings.seed)
            if sides.train and sides.validation and sides.test and _draws(sides.calibration, settings) >= needed:
                return Splits(_deal(rows, 0, settings.seed), sides, share)

    for share in shares:
        sides = _deal(rows, share, settings.seed)
        found = _draws(sides.calibration + traffic, settings)
        if found >= needed:
            return Splits(sides, Sides(calibration=traffic), share)

    advice = f"Add at least {needed - found:,} more benign rows with --benign FILE"
    if found:
        lowest_percent = math.ceil(100 * (1 - (1 - settings.confidence) ** (1 / found)))
        advice += f", or pass --fpr {lowest_percent / 100:g}"
    raise UserError(
        f"Bounding the false-positive rate by {settings.fpr:g} with {settings.confidence:.0%} confidence takes "
        f"{needed:,} benign rows, each with a prompt and a group of its own, and this data can spare {found:,}. "
        f"{advice}."
    )


def _draws(rows: list[Row], settings: GuardSettings) -> int:
    """A row of which the guard reads nothing says nothing about its threshold."""
    return independent_draws(list(filter(settings.reads, rows)))


def _deal(rows: list[Row], calibration_share: float, seed: int) -> Sides:
    """Calibration needs only benign rows. Its positives train, or test if they are related to one of those."""
    shares = {
        "train": 1 - TEST_SHARE - VALIDATION_SHARE - calibration_share,
        "calibration": calibration_share,
        "validation": VALIDATION_SHARE,
        "test": TEST_SHARE,
    }
    sides = split_rows(rows, shares, seed)
    dealt = sides["calibration"]
    clusters = clusters_of(dealt)
    is_benign = np.array([row.label == 0 for row in dealt], bool)
    is_tied = np.isin(clusters, clusters[is_benign])
    return Sides(
        train=[*sides["train"], *compress(dealt, ~is_tied)],
        validation=sides["validation"],
        calibration=list(compress(dealt, is_benign)),
        test=[*sides["test"], *compress(dealt, is_tied & ~is_benign)],
    )
