from .config import Study as Study
from .findings import Findings as Findings
from .runner import dry_run as dry_run, run as run
