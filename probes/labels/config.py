"""The options that choose a label, shared by `fit`, `eval` and `calibrate`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from actcache.support import setting
from probes.core import Target


@dataclass(frozen=True, kw_only=True)
class LabelSettings:
    """Which column says what to flag. With neither setting, the stores' own labels do."""

    label_column: str | None = setting(None, "Read the labels from this column of the stores.", metavar="COLUMN")
    positive: str | int | Sequence[str | int] = setting(
        (), "The label value to flag; other values are 0. Repeatable.", metavar="VALUE", multiple=True
    )

    def applied_to(self, target: Target) -> Target:
        """The target with these settings in place of its own. It is unchanged if neither was given."""
        given = [self.positive] if isinstance(self.positive, str | int) else self.positive or ()
        positive = tuple(str(value) for value in given)
        if self.label_column is not None:
            return replace(target, column=self.label_column, positive=positive)
        if positive:
            return replace(target, positive=positive)
        return target
