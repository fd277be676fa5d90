from .findings import Findings as Findings
from .runner import dry_run as dry_run, run as run
from .study_file import Study as Study
