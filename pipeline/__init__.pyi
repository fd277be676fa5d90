from .guarding.demo import demo as demo
from .guarding.guard import BuiltGuard as BuiltGuard, guard as guard
from .study import Study as Study, dry_run as dry_run, run as run
