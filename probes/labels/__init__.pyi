from .categories import category_targets as category_targets
from .overlap import conflict_warning as conflict_warning, overlap_warning as overlap_warning
from .settings import LabelSettings as LabelSettings
from .splitting import (
    deal as deal,
    groups as groups,
    row_groups as row_groups,
    split_rows as split_rows,
)
from .targets import (
    check_target as check_target,
    joined_labels as joined_labels,
    row_labels as row_labels,
    target_to_judge as target_to_judge,
    token_labels as token_labels,
    uncategorised as uncategorised,
)
from .views import joined as joined, joined_column as joined_column, select_rows as select_rows
