from .categories import SPAN_COLUMNS as SPAN_COLUMNS, category_targets as category_targets
from .clusters import clusters_of as clusters_of, independent_draws as independent_draws
from .config import LabelSettings as LabelSettings
from .leaks import (
    source_rows as source_rows,
    without_telling_replies as without_telling_replies,
)
from .overlap import Seen as Seen, overlap_warnings as overlap_warnings
from .shortcuts import find_shortcuts as find_shortcuts
from .split import split_rows as split_rows
from .targets import (
    check_target as check_target,
    joined_labels as joined_labels,
    row_labels as row_labels,
    target_to_judge as target_to_judge,
    token_labels as token_labels,
    uncategorised as uncategorised,
)
from .views import joined as joined, joined_column as joined_column, select_rows as select_rows
