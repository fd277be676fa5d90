"""What a probe is asked to flag."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """How the rows of a store get their labels. `Target()` is the store's own label.

    `probes.labels.row_labels` and `probes.labels.token_labels` apply it to a store.
    """

    column: str | None = None  # read the label from this column instead
    positive: tuple[str, ...] = ()  # the values of `column` to flag; without any, a usual pair such as no and yes
    category_column: str | None = None  # each cell holds one category or a list of them
    category: str | None = None  # flag the rows, or the spans, of this category
    left_out: tuple[str, str] | None = None  # a column and a value, whose rows count as unlabelled
