from .study import Study as Study, dry_run as dry_run, run as run
from .tour import demo as demo
