"""The libraries that are installed, and the optional ones that may not be."""

import importlib
from importlib.metadata import version
from types import ModuleType

import actcache
from actcache.errors import UserError


def library_versions() -> dict[str, str]:
    """What stores and studies record of the code that made them."""
    versions = {name: version(name) for name in ("torch", "transformers", "zarr", "numpy")}
    return versions | {"actcache": actcache.__version__}


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs the '{extra}' extra ({error.name} is not installed). "
            f"In actcache's checkout, run: pip install '.[{extra}]'"
        ) from error
