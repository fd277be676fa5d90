from .page import guard_files as guard_files, report_page as report_page
from .plots import grouped_bars as grouped_bars
from .sections import METRIC_NAMES as METRIC_NAMES, Section as Section, spread as spread, wrapped as wrapped
from .text import terminal as terminal
from .verdicts import verdict as verdict
