"""Dividing one file's rows among training, validation, calibration and test."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from actcache import UserError
from actcache.data import Row, prompt_of
from actcache.support import log
from probes.calibration import negatives_needed
from probes.labels import Seen, clusters_of, independent_draws, split_rows

TEST_SHARE = 0.2
VALIDATION_SHARE = 0.1
CALIBRATION_SHARES = (0.25, 0.3, 0.35, 0.4, 0.45, 0.5)  # of the benign rows; the first that is enough is taken


@dataclass(frozen=True)
class Splits:
    """Numbers of rows in the file."""

    train: list[int]
    validation: list[int]
    calibration: list[int]
    test: list[int]

    def __str__(self) -> str:
        return (
            f"The data was split by group: {len(self.train):,} rows for training, {len(self.validation):,} to choose "
            f"the probe, {len(self.calibration):,} benign ones to set its threshold, and {len(self.test):,} to test it."
        )


def split(rows: Sequence[Row], extra_benign: Sequence[Row], fpr: float, confidence: float, seed: int) -> Splits:
    """Rows with one `group` or one prompt stay together. Refuses data that cannot support the bound.

    `extra_benign` must be `unrelated` to the rows.
    """
    prompts = [replace(prompt_of(row), id=str(number)) for number, row in enumerate(rows)]
    needed = negatives_needed(fpr, confidence)

    for share in CALIBRATION_SHARES:
        sides = _deal(prompts, share, seed)
        found = independent_draws([*sides["calibration"], *map(prompt_of, extra_benign)])
        if found >= needed:
            _check_both_classes(sides)
            return Splits(**{name: sorted(int(prompt.id) for prompt in side) for name, side in sides.items()})

    advice = f"Add at least {needed - found:,} more benign rows with --benign FILE"
    if found:
        lowest_percent = math.ceil(100 * (1 - (1 - confidence) ** (1 / found)))
        advice += f", or pass --fpr {lowest_percent / 100:g}"
    raise UserError(
        f"Bounding the false-positive rate by {fpr:g} with {confidence:.0%} confidence takes {needed:,} benign rows, "
        f"each with a prompt and a group of its own, and this data can spare {found:,}. {advice}."
    )


def _deal(prompts: list[Row], calibration_share: float, seed: int) -> dict[str, list[Row]]:
    """Calibration needs only benign rows, so its positives train, unless they are in a group with one of those."""
    shares = {
        "train": 1 - TEST_SHARE - VALIDATION_SHARE - calibration_share,
        "calibration": calibration_share,
        "validation": VALIDATION_SHARE,
        "test": TEST_SHARE,
    }
    sides = split_rows(prompts, shares, seed)
    dealt = sides["calibration"]
    if dealt:
        groups = clusters_of(dealt)
        is_tied = np.isin(groups, groups[[prompt.label == 0 for prompt in dealt]])
        sides["train"] += compress(dealt, ~is_tied)
        sides["calibration"] = [prompt for prompt in dealt if prompt.label == 0]
    return sides


def unrelated(extra_benign: Sequence[Row], rows: Sequence[Row]) -> list[Row]:
    """The extra rows that share no prompt or group with the data, which trains and tests the probe."""
    is_related = Seen.of(rows).among(extra_benign)
    if is_related.any():
        log.warning(f"Left out {is_related.sum():,} rows of --benign that share a prompt or a group with the data.")
    return list(compress(extra_benign, ~is_related))


def _check_both_classes(sides: dict[str, list[Row]]) -> None:
    for name in ("train", "validation", "test"):
        if {prompt.label for prompt in sides[name]} != {0, 1}:
            raise UserError(f"There are too few rows or groups of each class to fill the {name} split. Add more.")
