"""Dividing a guard's rows among training, validation, calibration and test. Related rows stay together."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import compress
from typing import Any

import numpy as np

from actcache import UserError
from actcache.data import Row, conversation_digest, prompt_of
from pipeline.guarding.config import GuardSettings
from probes.calibration import allowed_alarms, negatives_needed
from probes.labels import Seen, clusters_of, independent_draws, split_rows, without_telling_replies

TEST_SHARE = 0.2
VALIDATION_SHARE = 0.1
CALIBRATION_SHARES = (0.25, 0.3, 0.35, 0.4, 0.45, 0.5)
LARGEST_SHARE_FOR_AN_ALARM = 0.4  # past it, training gives up rows only if the bound needs them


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
class Dealing:
    """What decides a row's split, besides its hash. A larger share for calibration comes out of training's."""

    seed: int
    calibration_share: float = 0
    trained: frozenset[str] = frozenset()  # the digests of the prompts that stay in training, whatever the share

    def keeping(self, train: Sequence[Row]) -> "Dealing":
        return replace(self, trained=frozenset(map(_prompt_digest, train)))

    @staticmethod
    def recorded(record: dict[str, Any]) -> "Dealing":
        return Dealing(record.get("seed", 0), record.get("calibration_share", 0), frozenset(record.get("trained", ())))

    def record(self) -> dict[str, Any]:
        return vars(self) | {"trained": sorted(self.trained)}


@dataclass(frozen=True)
class Splits:
    data: Sides
    traffic: Sides
    dealing: Dealing  # for the next round


def split(
    rows: Sequence[Row], traffic: Sequence[Row], settings: GuardSettings, earlier: Dealing | None = None
) -> Splits:
    """Refuses data that cannot support the bound. The rows of an `earlier` round move only if the bound needs them."""
    earlier = earlier if earlier and earlier.seed == settings.seed else Dealing(settings.seed)
    labelled = [row for row in rows if row.label is not None]
    for label, kind in ((1, "to flag"), (0, "that is benign")):
        if not any(row.label == label for row in labelled):
            raise UserError(f"The data has no row {kind} (label {label}). A guard needs examples of both classes.")
    unread = [row for row in traffic if not settings.reads(row)]
    traffic = list(filter(settings.reads, traffic))
    is_related = Seen.of(labelled).among(traffic) if traffic else np.zeros(0, bool)
    splits = _enough_to_calibrate(labelled, list(compress(traffic, ~is_related)), settings, earlier)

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


def _enough_to_calibrate(rows: list[Row], traffic: list[Row], settings: GuardSettings, earlier: Dealing) -> Splits:
    """The traffic sets the threshold by itself if it can. Otherwise all of it joins some of the data's benign rows."""
    needed = negatives_needed(settings.fpr, settings.confidence)

    def allows(alarms: int, draws: int) -> bool:
        return draws >= needed and allowed_alarms(draws, settings.fpr, settings.confidence) >= alarms

    # Traffic that only gave negatives, with no rows placed in it, would teach that whatever is long is benign.
    if traffic and settings.context_tokens:
        deal_traffic = cache(partial(_deal, traffic))
        for dealing, alarms in _attempts(earlier):
            sides = deal_traffic(dealing)
            if sides.train and sides.validation and sides.test and allows(alarms, _draws(sides.calibration, settings)):
                return Splits(_deal(rows, Dealing(dealing.seed)), sides, dealing.keeping(sides.train))

    deal_rows = cache(partial(_deal, rows))
    for dealing, alarms in _attempts(earlier):
        sides = deal_rows(dealing)
        found = _draws(sides.calibration + traffic, settings)
        if allows(alarms, found):
            return Splits(sides, Sides(calibration=traffic), dealing.keeping(sides.train))

    advice = f"Add at least {needed - found:,} more benign rows with --benign FILE"
    if found:
        lowest_percent = math.ceil(100 * (1 - (1 - settings.confidence) ** (1 / found)))
        advice += f", or pass --fpr {lowest_percent / 100:g}"
    raise UserError(
        f"Bounding the false-positive rate by {settings.fpr:g} with {settings.confidence:.0%} confidence takes "
        f"{needed:,} benign rows, each with a prompt and a group of its own, and this data can spare {found:,}. "
        f"{advice}."
    )


def _attempts(earlier: Dealing) -> Iterator[tuple[Dealing, int]]:
    """Ways to deal the rows, best first, each with the false alarms that its calibration rows must allow.

    Where they allow none, the highest of them is the threshold, however odd that row is.
    """
    shares = [share for share in CALIBRATION_SHARES if share >= earlier.calibration_share]
    for share in shares:
        if share <= LARGEST_SHARE_FOR_AN_ALARM:
            yield Dealing(earlier.seed, share, earlier.trained), 1
    for share in shares:
        yield Dealing(earlier.seed, share, earlier.trained), 0
    for share in shares:  # as a last resort, rows that have trained may leave for calibration
        yield Dealing(earlier.seed, share), 0


def _prompt_digest(row: Row) -> str:
    return conversation_digest(prompt_of(row))


def _draws(rows: list[Row], settings: GuardSettings) -> int:
    """A row of which the guard reads nothing says nothing about its threshold."""
    return independent_draws(list(filter(settings.reads, rows)))


def _deal(rows: list[Row], dealing: Dealing) -> Sides:
    """Calibration needs only benign rows. Its positives train, or test if they are related to one of those."""
    shares = {
        "train": 1 - TEST_SHARE - VALIDATION_SHARE - dealing.calibration_share,
        "calibration": dealing.calibration_share,
        "validation": VALIDATION_SHARE,
        "test": TEST_SHARE,
    }
    sides = split_rows(rows, shares, dealing.seed)
    dealt = sides["calibration"]
    clusters = clusters_of(dealt)
    is_benign = np.array([row.label == 0 for row in dealt], bool)
    has_trained = np.array([_prompt_digest(row) in dealing.trained for row in dealt], bool)
    is_held_out = np.isin(clusters, clusters[is_benign]) & ~np.isin(clusters, clusters[has_trained])
    return Sides(
        train=[*sides["train"], *compress(dealt, ~is_held_out)],
        validation=sides["validation"],
        calibration=list(compress(dealt, is_held_out & is_benign)),
        test=[*sides["test"], *compress(dealt, is_held_out & ~is_benign)],
    )
