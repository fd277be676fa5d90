from .guarding import BuiltGuard as BuiltGuard, demo as demo, guard as guard
from .study import Study as Study, dry_run as dry_run, run as run
