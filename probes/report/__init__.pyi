from .explanation import explain as explain
from .plots import grouped_bars as grouped_bars
from .tables import METRIC_NAMES as METRIC_NAMES, Section as Section, spread as spread, terminal as terminal
