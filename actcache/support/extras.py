"""Optional dependencies."""

import importlib
from types import ModuleType

from actcache.errors import UserError


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs the '{extra}' extra ({error.name} is not installed). "
            f"In actcache's checkout, run: pip install '.[{extra}]'"
        ) from error
