from .building import BuiltGuard as BuiltGuard, guard as guard
from .demo_guard import demo as demo
from .settings import GuardSettings as GuardSettings
